"""This process's connection to Ray: to a head of its own, which ends with it, or to another's.

What Ray has no option for. These names are private, so Ray's version is pinned.

Ray nodes that run by themselves, for servers to use. Call these within `ray_environment`.
"""

import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import ray
from ray._private import ray_constants, services, utils, worker
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.job_config import JobConfig

from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_cluster.runtime.environment import Address, is_own
from truedraft_cluster.runtime.head import Head, Membership, RayNode, UnreachableError
from truedraft_cluster.runtime.janitor import Footprint
from truedraft_cluster.runtime.waiting import Alarm, deferred_signals, in_thread
from truedraft_workers.utils.startup import SetupError

OBJECT_STORE_BYTES = 80 * 2**20
"""About the least that Ray allows. Only plans and updates pass through it."""


def forget_token() -> None:
    """Ray keeps the first token that it reads, and this process may have had another cluster."""
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def starting(footprint: Footprint) -> Iterator[None]:
    """For starting a node."""
    with _patched(
        # The dashboard asks cloud metadata services about the host, even when it is turned off.
        (Node, "start_api_server", _skip),
        # An autoscaler and a log forwarder, each a process with nothing to do here.
        (Node, "start_monitor", _skip),
        (Node, "start_log_monitor", _skip),
        (services, "ConsolePopen", footprint.start_daemon),
    ):
        yield


@contextmanager
def connecting(node_id: str) -> Iterator[None]:
    """For using a running node. Ray would look for its process, which a container may not see."""
    with _patched((services, "find_node_ids", lambda: {node_id})):
        yield


@contextmanager
def _patched(*further: tuple[object, str, object]) -> Iterator[None]:
    patches = [
        *further,
        # It prints a worker's death to standard output.
        (worker, "listen_error_messages", _skip),
        (utils, "set_sigterm_handler", _skip),
        # Ray must not go looking for an address, even if it was imported before its environment.
        (ray_constants, "ENABLE_RAY_CLUSTER", False),
    ]
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in patches]
    try:
        for owner, name, value in patches:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in originals:
            setattr(owner, name, value)


def _skip(*args: object, **kwargs: object) -> None:
    """Stands in for a part of Ray that must not run."""


JOIN_SECONDS = 30
"""A server may be started together with its head and its host's worker."""

_HEAD_SECONDS = 30
"""After 60, Ray would end this process without a word."""

_LOOK_SECONDS = 0.5

logger = logging.getLogger(__name__)


class Cluster:
    def __init__(self, head: Head, name: str, find_loss: Callable[[], str | None]) -> None:
        self.head = head
        self.node: RayNode = head.nodes()[ray.get_runtime_context().get_node_id()]
        self.name = name
        """Of no other engine. The names of its files start with it."""
        self.alarm = Alarm()
        """Rings with a `ReplicaLostError` if Ray is lost, which nothing here can mend."""
        self._find_loss = find_loss

    def look(self) -> None:
        if cause := self._find_loss():
            self.alarm.ring(ReplicaLostError(f"the Ray cluster is lost: {cause}"))

    @contextmanager
    def watched(self) -> Iterator["Cluster"]:
        over = threading.Event()

        def watch_ray() -> None:
            while not (over.wait(_LOOK_SECONDS) or self.alarm.error):
                self.look()

        in_thread(watch_ray)
        try:
            yield self
        finally:
            over.set()


@contextmanager
def own_cluster(address: Address | None) -> Iterator[Cluster]:
    """Private and on loopback, without an address. Enter it on the main thread."""
    _prepare()
    footprint = None
    try:
        with deferred_signals():
            footprint = Footprint()
            if address:
                os.environ["RAY_GCS_SERVER_PORT"] = str(address.port)
            with starting(footprint):
                bound = _init(
                    address="local",
                    num_cpus=len(os.sched_getaffinity(0)),
                    num_gpus=0,
                    object_store_memory=OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    _node_ip_address=address and address.host,
                    _temp_dir=str(footprint.ray_folder),
                )
            cluster = Cluster(Head(bound), footprint.folder.name, footprint.loss)
        with cluster.watched():
            yield cluster
    finally:
        with deferred_signals():
            try:
                ray.shutdown()
            finally:
                if footprint:
                    footprint.remove()


@contextmanager
def joined_cluster(address: Address) -> Iterator[Cluster]:
    """Enter it on the main thread."""
    _prepare()
    head, node = _find_own_node(address)
    try:
        with deferred_signals():
            with connecting(node.id):
                _init(address=str(head.address))
            name = f"truedraft-{secrets.token_hex(4)}"
            cluster = Cluster(head, name, Membership(head, node.id, _HEAD_SECONDS).loss)
        with cluster.watched():
            yield cluster
    finally:
        with deferred_signals():
            ray.shutdown()


def _prepare() -> None:
    if ray.is_initialized():
        raise SetupError("this process already uses Ray, and an engine needs a cluster of its own")
    forget_token()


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
        time.sleep(_LOOK_SECONDS)


def _listens(path: Path) -> bool:
    """A node that was killed leaves its socket behind, and stays on the head's list for a while."""
    return f" {path}\n" in Path("/proc/net/unix").read_text(errors="replace") and path.is_socket()


_NODES_HEAD_SECONDS = 15


def run_head(address: Address) -> NoReturn:
    logging.getLogger("ray").setLevel(logging.CRITICAL)
    with _node(address.host, head=True, gcs_server_port=address.port) as (footprint, _):
        logger.info("Ray head on %s", address)
        while not (cause := footprint.loss()):
            time.sleep(_LOOK_SECONDS)
        raise SetupError(f"the Ray head is lost: {cause}")


def run_worker(head_address: Address, ip: str | None) -> NoReturn:
    """Without an `ip`, it uses the one from which it reaches the head."""
    logging.getLogger("ray").setLevel(logging.CRITICAL)
    reported = None
    while True:
        try:
            head = Head(head_address)
            logger.warning("left the cluster: %s", _work_for(head, ip or head.local_ip))
            reported = None
        except UnreachableError as error:
            if reported != str(error):
                logger.info("Waiting: %s", reported := str(error))
        time.sleep(_LOOK_SECONDS)


def _work_for(head: Head, ip: str) -> str:
    """Gives the reason why it stopped."""
    if not any(node.is_head for node in head.nodes().values()):
        raise UnreachableError(f"{head.name} is still starting")
    with _node(ip, head=False, gcs_address=str(head.address)) as (footprint, node_id):
        logger.info("Joined the Ray cluster at %s as %s", head.address, ip)
        membership = Membership(head, node_id, _NODES_HEAD_SECONDS)
        while not (cause := membership.loss() or footprint.loss()):
            time.sleep(_LOOK_SECONDS)
        return cause


@contextmanager
def _node(ip: str, head: bool, **settings: Any) -> Iterator[tuple[Footprint, str]]:
    footprint = None
    try:
        with deferred_signals():
            footprint = Footprint()
        parameters = RayParams(
            node_ip_address=ip,
            num_cpus=len(os.sched_getaffinity(0)),
            num_gpus=0,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            temp_dir=str(footprint.ray_folder),
            **settings,
        )
        try:
            with starting(footprint):
                node = Node(parameters, head=head, shutdown_at_exit=False)
        except Exception as error:
            # A worker tries again, since its head may have gone just now.
            failure = SetupError if head else UnreachableError
            raise failure(f"Ray did not start: {error}".splitlines()[0]) from error
        yield footprint, node.node_id
    finally:
        if footprint:
            with deferred_signals():
                footprint.remove()
