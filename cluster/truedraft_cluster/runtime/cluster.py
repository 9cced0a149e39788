"""This process's connection to Ray: to a head of its own, which ends with it, or to another's."""

import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.job_config import JobConfig

from truedraft_cluster.messages import ReplicaLostError
from truedraft_cluster.runtime import patches
from truedraft_cluster.runtime.addresses import Address, is_own
from truedraft_cluster.runtime.footprint import Footprint
from truedraft_cluster.runtime.head import Head, Membership, RayNode, UnreachableError
from truedraft_cluster.runtime.signals import deferred_signals
from truedraft_cluster.runtime.waiting import Alarm, in_thread
from truedraft_workers.errors import SetupError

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
            with patches.starting(footprint):
                bound = _init(
                    address="local",
                    num_cpus=len(os.sched_getaffinity(0)),
                    num_gpus=0,
                    object_store_memory=patches.OBJECT_STORE_BYTES,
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
            with patches.connecting(node.id):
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
    patches.forget_token()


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
