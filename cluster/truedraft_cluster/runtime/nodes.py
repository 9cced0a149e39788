"""Ray nodes that run by themselves, for servers to use. Call these within `ray_environment`."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from ray._private.node import Node
from ray._private.parameter import RayParams

from truedraft_cluster.runtime import patches
from truedraft_cluster.runtime.addresses import Address
from truedraft_cluster.runtime.footprint import Footprint
from truedraft_cluster.runtime.head import Head, Membership, UnreachableError
from truedraft_cluster.runtime.signals import deferred_signals
from truedraft_workers.errors import SetupError

_LOOK_SECONDS = 0.5
_HEAD_SECONDS = 15

logger = logging.getLogger(__name__)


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
        membership = Membership(head, node_id, _HEAD_SECONDS)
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
            object_store_memory=patches.OBJECT_STORE_BYTES,
            include_dashboard=False,
            temp_dir=str(footprint.ray_folder),
            **settings,
        )
        try:
            with patches.starting(footprint):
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
