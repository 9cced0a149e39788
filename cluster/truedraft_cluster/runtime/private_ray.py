"""A Ray cluster of one node that only this process uses, and that ends with it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray._private import ray_constants, services, utils, worker
from ray._private.node import Node
from ray.job_config import JobConfig

from truedraft_cluster.runtime.footprint import Footprint
from truedraft_cluster.runtime.signals import deferred_signals
from truedraft_workers.errors import SetupError

_OBJECT_STORE_BYTES = 80 * 2**20
"""About the least that Ray allows. Only plans and updates pass through it."""


@contextmanager
def private_ray(cpus: int) -> Iterator[Footprint]:
    """Enter it on the main thread, within `ray_environment`."""
    if ray.is_initialized():
        raise SetupError("this process already uses Ray, and an engine needs a cluster of its own")
    footprint = None
    try:
        with deferred_signals():
            footprint = Footprint()
            _start(cpus, footprint)
        yield footprint
    finally:
        with deferred_signals():
            try:
                ray.shutdown()
            finally:
                if footprint:
                    footprint.remove()


def _start(cpus: int, footprint: Footprint) -> None:
    try:
        with _patched_ray(footprint):
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=0,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
                # Otherwise workers import from the current directory before anywhere else.
                job_config=JobConfig(_client_job=True),
                _temp_dir=str(footprint.folder),
            )
    except Exception as error:
        raise SetupError(f"Ray did not start: {error}".splitlines()[0]) from error


@contextmanager
def _patched_ray(footprint: Footprint) -> Iterator[None]:
    """What `ray.init` has no option for. These names are private, so Ray's version is pinned."""
    patches = [
        # The dashboard asks cloud metadata services about the host, even when it is turned off.
        (Node, "start_api_server", _skip),
        # An autoscaler and a log forwarder, each a process with nothing to do here.
        (Node, "start_monitor", _skip),
        (Node, "start_log_monitor", _skip),
        # It prints a worker's death to standard output.
        (worker, "listen_error_messages", _skip),
        (utils, "set_sigterm_handler", _skip),
        (services, "ConsolePopen", footprint.start_daemon),
        # Loopback must hold even if Ray was imported before its environment was set.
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
