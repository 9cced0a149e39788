"""A client of the Ray head, for listing its nodes and noticing that it is gone.

It uses plain gRPC, because Ray's own client retries at length, ignores signals meanwhile, and
writes to standard error.
"""

import json
import platform
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import ray
from ray._private.grpc_utils import init_grpc_channel
from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc

from truedraft_cluster.runtime.environment import Address, resolve
from truedraft_workers.utils.startup import SetupError

_CALL_SECONDS = 5
_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 1000)]

_messages: Any = gcs_service_pb2


class UnreachableError(SetupError):
    """The head cannot be used now, but a later try may succeed."""


@dataclass(frozen=True)
class RayNode:
    id: str
    address: str
    cpus: float
    folder: Path
    """Ray's session folder on that node."""
    socket: Path
    is_head: bool


class Head:
    def __init__(self, address: Address) -> None:
        """Resolves the name anew. A wrong token or version raises a plain `SetupError`."""
        self.name = f"the Ray head at {address}"
        try:
            self.address = Address(resolve(address.host), address.port)
            self.local_ip = self._probe()
        except OSError as error:
            raise UnreachableError(
                f"cannot reach {self.name}: {error.strerror or error}"
            ) from error
        self._channel = init_grpc_channel(str(self.address), _CHANNEL_OPTIONS)
        self._nodes = gcs_service_pb2_grpc.NodeInfoGcsServiceStub(self._channel)
        self._headers: list[tuple[str, str]] = []
        cluster = self._call(self._nodes.GetClusterId, _messages.GetClusterIdRequest())
        self._headers.append(("ray_cluster_id", cluster.cluster_id.hex()))
        self._check_versions()

    def nodes(self) -> dict[str, RayNode]:
        """The living nodes, by id."""
        reply = self._call(self._nodes.GetAllNodeInfo, _messages.GetAllNodeInfoRequest())
        return {
            record.node_id.hex(): RayNode(
                id=record.node_id.hex(),
                address=record.node_manager_address,
                cpus=record.resources_total.get("CPU", 0),
                folder=Path(record.session_dir),
                socket=Path(record.raylet_socket_name),
                is_head=record.is_head_node,
            )
            for record in reply.node_info_list
            if record.state == record.ALIVE
        }

    def has_ended(self) -> bool:
        """A refused connection proves that the head has ended, and is not merely cut off."""
        try:
            self._probe()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    def _probe(self) -> str:
        """Opens a connection to the head, and returns this host's address on that route."""
        with socket.create_connection((self.address.host, self.address.port), 2) as probe:
            return str(probe.getsockname()[0])

    def _call(self, method: Any, request: object) -> Any:
        try:
            return method(request, timeout=_CALL_SECONDS, metadata=self._headers)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAUTHENTICATED:
                raise UnreachableError(f"{self.name} does not answer") from error
            if self._headers:
                raise UnreachableError(f"{self.name} has been replaced") from error
            raise SetupError(
                f"{self.name} refused this host's token; RAY_AUTH_TOKEN must be the head's"
            ) from error

    def _check_versions(self) -> None:
        store = gcs_service_pb2_grpc.InternalKVGcsServiceStub(self._channel)
        request = _messages.InternalKVGetRequest(namespace=b"cluster", key=b"CLUSTER_METADATA")
        if not (metadata := self._call(store.InternalKVGet, request).value):
            raise UnreachableError(f"{self.name} is still starting")
        for what, ours in (("Ray", ray.__version__), ("Python", platform.python_version())):
            if (theirs := json.loads(metadata)[f"{what.lower()}_version"]) != ours:
                raise SetupError(f"{self.name} runs {what} {theirs}, and this host {ours}")


class Membership:
    """Checks whether a node still belongs to its cluster."""

    def __init__(self, head: Head, node_id: str, timeout_seconds: float) -> None:
        self._head = head
        self._node_id = node_id
        self._timeout_seconds = timeout_seconds
        self._silent_seconds = 0.0
        self._checked_at = time.monotonic()

    def loss(self) -> str | None:
        try:
            nodes = self._head.nodes()
        except UnreachableError as error:
            if self._head.has_ended():
                return f"{self._head.name} has ended"
            # A longer gap means that this process was suspended.
            self._silent_seconds += min(time.monotonic() - self._checked_at, 2 * _CALL_SECONDS)
            return str(error) if self._silent_seconds > self._timeout_seconds else None
        finally:
            self._checked_at = time.monotonic()
        self._silent_seconds = 0.0
        return None if self._node_id in nodes else f"{self._head.name} has given this host up"
