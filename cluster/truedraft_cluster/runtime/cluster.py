"""Starts or joins a Ray cluster, and runs the nodes of `truedraft head` and `truedraft worker`.

Import and call this within `ray_environment`. It patches private names for what Ray has no option
for, which is why Ray's version is pinned.
"""

import logging
import os
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import ray
from ray._private import ray_constants, services, utils, worker
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import AuthenticationTokenLoader, persist_port  # type: ignore[attr-defined]
from ray.job_config import JobConfig

from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_cluster.runtime.environment import Address, is_own
from truedraft_cluster.runtime.head import Head, Membership, RayNode, UnreachableError
from truedraft_cluster.runtime.janitor import LocalNode
from truedraft_cluster.runtime.waiting import CancelScope, deferred_signals, in_thread
from truedraft_workers.utils.startup import SetupError

logger = logging.getLogger(__name__)

JOIN_SECONDS = 30
"""How long to wait for the head and for this host's node, which may start with the server."""

_OBJECT_STORE_BYTES = 80 * 2**20
"""This is about the least that Ray allows. Only plans and updates pass through the store."""
_SERVER_TIMEOUT_SECONDS = 30
"""How long the head may be silent. After 60 seconds, Ray would end a server without a word."""
_POLL_SECONDS = 0.5
_WORKER_TIMEOUT_SECONDS = 15
_AGENT_FLAGS = ("--dashboard_agent_command", "--runtime_env_agent_command")
_AGENT_PORTS = ("dashboard_agent_listen", "metrics_agent", "metrics_export", "runtime_env_agent")


class Cluster:
    """This process's connection to Ray."""

    def __init__(self, head: Head, name: str, find_loss: Callable[[], str | None]) -> None:
        self.head = head
        self.node: RayNode = head.nodes()[ray.get_runtime_context().get_node_id()]
        self.name = name
        """No other engine has this name. The names of the engine's files start with it."""
        self.scope = CancelScope()
        """It is cancelled with a `ReplicaLostError` if Ray is lost, which no rebuild can mend."""
        self._find_loss = find_loss

    def check_health(self) -> None:
        if cause := self._find_loss():
            self.scope.cancel(ReplicaLostError(f"the Ray cluster is lost: {cause}"))

    @contextmanager
    def watched(self) -> Iterator["Cluster"]:
        stopped = threading.Event()

        def watch_ray() -> None:
            while not (stopped.wait(_POLL_SECONDS) or self.scope.error):
                self.check_health()

        in_thread(watch_ray)
        try:
            yield self
        finally:
            stopped.set()


@contextmanager
def own_cluster(address: Address | None) -> Iterator[Cluster]:
    """Starts a head, which is on loopback if there is no address. Enter it on the main thread."""
    _prepare()
    local_node = None
    try:
        with deferred_signals():
            local_node = LocalNode()
            if address:
                os.environ["RAY_GCS_SERVER_PORT"] = str(address.port)
            with _patched_for_start(local_node):
                bound = _init(
                    address="local",
                    _node_ip_address=address and address.host,
                    _temp_dir=str(local_node.ray_folder),
                    **_node_settings(),
                )
            cluster = Cluster(Head(bound), local_node.folder.name, local_node.loss)
        with cluster.watched():
            yield cluster
    finally:
        with deferred_signals():
            try:
                ray.shutdown()
            finally:
                if local_node:
                    local_node.remove()


@contextmanager
def joined_cluster(address: Address) -> Iterator[Cluster]:
    """Connects through the node that this host already runs. Enter it on the main thread."""
    _prepare()
    head, node = _find_own_node(address)
    try:
        with deferred_signals():
            # Ray would look for the node's process, which a container may not see.
            with _patched(), patch.object(services, "find_node_ids", lambda: {node.id}):
                _init(address=str(head.address))
            name = f"truedraft-{secrets.token_hex(4)}"
            cluster = Cluster(head, name, Membership(head, node.id, _SERVER_TIMEOUT_SECONDS).loss)
        with cluster.watched():
            yield cluster
    finally:
        with deferred_signals():
            ray.shutdown()


def _prepare() -> None:
    if ray.is_initialized():
        raise SetupError("this process already uses Ray, and an engine needs a cluster of its own")
    # Ray keeps the first token that it reads, and this process may have had another cluster.
    AuthenticationTokenLoader.instance().reset_cache()


def _node_settings() -> dict[str, Any]:
    return {
        "num_cpus": len(os.sched_getaffinity(0)),
        "num_gpus": 0,
        "object_store_memory": _OBJECT_STORE_BYTES,
        "include_dashboard": False,
    }


def _init(**settings: Any) -> Address:
    try:
        ray.init(
            log_to_driver=False,
            logging_level=logging.CRITICAL,
            # Otherwise workers import from the current directory before anywhere else.
            job_config=JobConfig(_client_job=True),
            **settings,
        )
    except Exception as error:
        raise SetupError(f"Ray did not start: {error}".splitlines()[0]) from error
    host, _, port = ray.get_runtime_context().gcs_address.rpartition(":")
    return Address(host.strip("[]"), int(port))


def _find_own_node(address: Address) -> tuple[Head, RayNode]:
    deadline = time.monotonic() + JOIN_SECONDS
    reported = None
    while True:
        try:
            head = Head(address)
            nodes = [n for n in head.nodes().values() if _listens(n.socket) and is_own(n.address)]
            if nodes:
                return head, max(nodes, key=lambda node: node.is_head)
            raise UnreachableError(
                f"this host has not joined the Ray cluster at {address}; "
                f"run `truedraft worker --ray-address {address}` here first"
            )
        except UnreachableError as error:
            if time.monotonic() >= deadline:
                raise
            if reported != str(error):
                logger.info("Waiting: %s", reported := str(error))
        time.sleep(_POLL_SECONDS)


def _listens(path: Path) -> bool:
    """A node that was killed leaves its socket behind, and stays on the head's list for a while."""
    return f" {path}\n" in Path("/proc/net/unix").read_text(errors="replace") and path.is_socket()


def run_head(address: Address) -> NoReturn:
    logging.getLogger("ray").setLevel(logging.CRITICAL)
    with _start_node(address.host, head=True, gcs_server_port=address.port) as (local_node, _):
        logger.info("Ray head on %s", address)
        while not (cause := local_node.loss()):
            time.sleep(_POLL_SECONDS)
        raise SetupError(f"the Ray head is lost: {cause}")


def run_worker(head_address: Address, ip: str | None) -> NoReturn:
    """Without an `ip`, the node uses the address from which it reaches the head."""
    logging.getLogger("ray").setLevel(logging.CRITICAL)
    reported = None
    while True:
        try:
            head = Head(head_address)
            logger.warning("left the cluster: %s", _run_worker_node(head, ip or head.local_ip))
            reported = None
        except UnreachableError as error:
            if reported != str(error):
                logger.info("Waiting: %s", reported := str(error))
        time.sleep(_POLL_SECONDS)


def _run_worker_node(head: Head, ip: str) -> str:
    """Runs a node until it is no longer in the cluster, and returns the reason."""
    if not any(node.is_head for node in head.nodes().values()):
        raise UnreachableError(f"{head.name} is still starting")
    with _start_node(ip, head=False, gcs_address=str(head.address)) as (local_node, node_id):
        logger.info("Joined the Ray cluster at %s as %s", head.address, ip)
        membership = Membership(head, node_id, _WORKER_TIMEOUT_SECONDS)
        while not (cause := membership.loss() or local_node.loss()):
            time.sleep(_POLL_SECONDS)
        return cause


@contextmanager
def _start_node(ip: str, head: bool, **settings: Any) -> Iterator[tuple[LocalNode, str]]:
    local_node = None
    try:
        with deferred_signals():
            local_node = LocalNode()
        parameters = RayParams(
            node_ip_address=ip, temp_dir=str(local_node.ray_folder), **_node_settings(), **settings
        )
        try:
            with _patched_for_start(local_node):
                node = Node(parameters, head=head, shutdown_at_exit=False)
        except Exception as error:
            # A worker tries again, since its head may have gone just now.
            failure = SetupError if head else UnreachableError
            raise failure(f"Ray did not start: {error}".splitlines()[0]) from error
        yield local_node, node.node_id
    finally:
        if local_node:
            with deferred_signals():
                local_node.remove()


@contextmanager
def _patched_for_start(local_node: LocalNode) -> Iterator[None]:
    def start_daemon(command: list[str], **options: Any) -> object:
        return local_node.start_daemon(_without_agents(command), **options)

    with (
        _patched(),
        # The dashboard asks cloud metadata services about the host, even when it is turned off.
        patch.object(Node, "start_api_server", _skip),
        # An autoscaler and a log forwarder, each a process with nothing to do here.
        patch.multiple(Node, start_monitor=_skip, start_log_monitor=_skip),
        patch.object(services, "ConsolePopen", start_daemon),
    ):
        yield


def _without_agents(command: list[str]) -> list[str]:
    """A raylet waits seconds for two agents that nothing here calls. It gets idle ones instead."""
    flags = dict(each.partition("=")[::2] for each in command)
    if _AGENT_FLAGS[0] not in flags:
        return command
    for name in _AGENT_PORTS:  # An agent reports -1 for a port that it lacks.
        persist_port(flags["--session_dir"], flags["--node_id"], f"{name}_port", -1)
    idle = subprocess.list2cmdline([sys.executable, "-ISc", "import signal; signal.pause()"])
    others = [each for each in command if not each.startswith(_AGENT_FLAGS)]
    return [*others, *(f"{flag}={idle}" for flag in _AGENT_FLAGS)]


@contextmanager
def _patched() -> Iterator[None]:
    with (
        # This would print a worker's death to standard output.
        patch.object(worker, "listen_error_messages", _skip),
        patch.object(utils, "set_sigterm_handler", _skip),
        # Ray must not go looking for an address, even if it was imported before its environment.
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


def _skip(*args: object, **kwargs: object) -> None:
    """Stands in for a part of Ray that must not run."""
