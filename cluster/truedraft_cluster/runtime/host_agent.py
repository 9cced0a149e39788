"""What a server needs done on a host, apart from computing. On a cluster it is a Ray actor."""

import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import IO

import psutil

from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.drafters import open_drafter
from truedraft_cluster.placement.machine import Machine, inspect_machine
from truedraft_cluster.runtime.janitor import SHARED_MEMORY
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.loader.fingerprint import check_weights, with_digests
from truedraft_workers.ops import kernel_sets
from truedraft_workers.utils import host
from truedraft_workers.utils.host import ProcessId
from truedraft_workers.utils.startup import Progress, SetupError

SCOUT_THREADS = 16

Checkpoints = tuple[Checkpoint, Checkpoint | None]
"""The target and the drafter."""

_EXIT_SECONDS = 60
_CLAIM_SECONDS = 10
"""The actors of a server that was killed take a moment to go."""

_RAY_LOGS = ("python-core-worker-*_{}.log*", "worker-*-{}.*", "*events/event_*_{}.log")


@dataclass(frozen=True)
class Survey:
    machine: Machine
    boot_id: str
    """The same for containers on one machine."""
    software: dict[str, str]


def software() -> dict[str, str]:
    """What all hosts must have in common."""
    return {
        "truedraft": version("truedraft"),
        "numerics version": str(kernel_sets.NUMERICS_VERSION),
    }


def open_checkpoints(options: EngineOptions, progress: Progress) -> Checkpoints:
    target = open_checkpoint(options.model, options.revision, progress)
    return target, open_drafter(options, target, partial(open_checkpoint, progress=progress))


def hash_checkpoints(checkpoints: Checkpoints, progress: Progress) -> Checkpoints:
    target, draft = checkpoints
    return with_digests(target, progress), draft and with_digests(draft, progress)


class HostAgent:
    def __init__(self, ray_folder: Path, job_id: str) -> None:
        self._job_id = job_id
        self._ray_folder = ray_folder
        self._progress: dict[str, tuple[int, int]] = {}
        self._claims: IO[bytes] | None = None
        self._checkpoints: Checkpoints | None = None

    def identify(self) -> ProcessId:
        return host.this_process()

    def survey(self) -> Survey:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        return Survey(inspect_machine(), boot_id, software())

    def open(self, options: EngineOptions) -> Checkpoints:
        """They are remembered, because that keeps their files open."""
        self._checkpoints = hash_checkpoints(open_checkpoints(options, self._report), self._report)
        return self._checkpoints

    def check(self, checkpoints: Checkpoints) -> None:
        for checkpoint in filter(None, checkpoints):
            check_weights(checkpoint)

    def take_progress(self) -> dict[str, tuple[int, int]]:
        reports, self._progress = self._progress, {}
        return reports.copy()

    def claim(self, cores: Collection[int]) -> None:
        """Locks a byte for each core, in a file of this node. The locks end with this process."""
        self._claims = self._claims or (self._ray_folder / "truedraft-cores").open("ab")
        deadline = time.monotonic() + _CLAIM_SECONDS
        for core in sorted(cores):
            while not _lock_byte(self._claims, core):
                if time.monotonic() > deadline:
                    raise SetupError(
                        f"another server on this Ray cluster has pinned CPU {core}; "
                        "give each server its own with --cpu-bind"
                    )
                time.sleep(0.1)

    def is_working(self, subject: ProcessId) -> bool:
        return host.is_working(subject)

    def end(self, victims: Sequence[ProcessId]) -> None:
        """Returns once their memory is free. Ray would ask first, and wait for a stopped one."""
        for victim in filter(host.is_alive, victims):
            with contextlib.suppress(ProcessLookupError):
                os.kill(victim.pid, signal.SIGKILL)
        deadline = time.monotonic() + _EXIT_SECONDS
        for victim in victims:
            while host.is_alive(victim):
                if time.monotonic() > deadline:
                    raise SetupError(f"process {victim.pid} was killed and has not ended")
                time.sleep(0.01)
        self._remove_logs({victim.pid for victim in victims})

    def remove_meetings(self, prefix: str) -> None:
        for folder in (SHARED_MEMORY, self._ray_folder):
            _remove(folder, f"{prefix}*")

    def _remove_logs(self, ended: set[int]) -> None:
        """Also of this server's processes that ended before they could say who they were."""
        folder = self._ray_folder / "logs"
        for path in folder.glob(f"worker-*-{self._job_id}-*.out"):
            pid = int(path.stem.rpartition("-")[2])
            if pid in ended or not psutil.pid_exists(pid):
                for log in _RAY_LOGS:
                    _remove(folder, log.format(pid))

    def _report(self, label: str, done: int, total: int) -> None:
        self._progress[label] = (done, total)


def _remove(folder: Path, pattern: str) -> None:
    for path in folder.glob(pattern):
        path.unlink(missing_ok=True)


def _lock_byte(file: IO[bytes], offset: int) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except (BlockingIOError, PermissionError):
        return False
    return True
