"""A Ray cluster of one node that only this process uses, and that ends with it."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import ray
from ray._private import ray_constants, services, utils, worker
from ray._private.node import Node
from ray.job_config import JobConfig

from truedraft_cluster.runtime.processes import Daemons
from truedraft_cluster.runtime.signals import deferred_signals
from truedraft_workers.errors import SetupError
from truedraft_workers.spec import Transport

_OBJECT_STORE_BYTES = 80 * 2**20
"""About the least that Ray allows. Only plans and updates pass through it."""

_MAX_TEMP_ROOT_BYTES = 20
"""A Unix socket's path has at most 107 bytes, and our folder and Ray's names take the rest."""


@dataclass(frozen=True)
class Scratch:
    """The files of one cluster."""

    folder: Path

    def meeting_path(self, transport: Transport) -> Path:
        if transport == "shm":
            return Path("/dev/shm") / self.folder.name
        return self.folder / "meeting"

    def remove(self) -> None:
        self.meeting_path("shm").unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def private_ray(cpus: int) -> Iterator[Scratch]:
    """Enter it on the main thread, within `ray_environment`.

    If this process is killed outright, the kernel kills the daemons, and the workers follow.
    """
    if ray.is_initialized():
        raise SetupError("this process already uses Ray, and an engine needs a cluster of its own")
    daemons = Daemons()
    scratch = None
    try:
        with deferred_signals():
            scratch = Scratch(_make_temp_folder())
            _start(cpus, scratch, daemons)
        yield scratch
    finally:
        with deferred_signals():
            try:
                ray.shutdown()
            finally:
                daemons.kill()
                if scratch:
                    scratch.remove()


def _make_temp_folder() -> Path:
    root = tempfile.gettempdir()
    if len(root.encode()) > _MAX_TEMP_ROOT_BYTES:
        root = "/tmp"
    try:
        return Path(tempfile.mkdtemp(prefix="truedraft-", dir=root))
    except OSError as error:
        raise SetupError(f"cannot make a folder for Ray in {root}: {error.strerror}") from error


def _start(cpus: int, scratch: Scratch, daemons: Daemons) -> None:
    try:
        with _patched_ray(daemons):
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
                _temp_dir=str(scratch.folder),
            )
    except Exception as error:
        raise SetupError(f"Ray did not start: {error}".splitlines()[0]) from error


@contextmanager
def _patched_ray(daemons: Daemons) -> Iterator[None]:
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
        (services, "ConsolePopen", daemons.start),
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
