"""The agent that does a server's chores on a host, and the server's clients of it.

An agent inspects its machine, opens the checkpoints, locks cores and kills old ranks. It is a Ray
actor on each host of a shared cluster, and a plain object in the server on a private one.
"""

import contextlib
import fcntl
import os
import signal
import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import psutil
import ray

from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.checkpoints import Checkpoints, hash_checkpoints, open_checkpoints
from truedraft_cluster.placement.machine import Host, Machine, inspect_machine
from truedraft_cluster.runtime.actors import NODE_LABEL, result_of, spawn
from truedraft_cluster.runtime.head import RayNode
from truedraft_cluster.runtime.janitor import SHARED_MEMORY
from truedraft_cluster.runtime.waiting import START_SECONDS, CancelScope, in_thread
from truedraft_workers.loader.fingerprint import check_weights
from truedraft_workers.ops import kernel_sets
from truedraft_workers.utils.host import ProcessId, is_alive, is_working, this_process
from truedraft_workers.utils.startup import Progress, SetupError, no_progress

_EXIT_SECONDS = 60
_LOCK_SECONDS = 10
"""How long to wait for a core, since the actors of a killed server take a moment to exit."""
_RAY_LOGS = ("python-core-worker-*_{}.log*", "worker-*-{}.*", "*events/event_*_{}.log")
_AGENT_THREADS = 16
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class HostInfo:
    machine: Machine
    boot_id: str
    """Containers on one machine have the same boot id."""
    versions: dict[str, str]


def software_versions() -> dict[str, str]:
    """The versions that all hosts must have in common."""
    return {
        "truedraft": version("truedraft"),
        "numerics version": str(kernel_sets.NUMERICS_VERSION),
    }


class HostAgent:
    def __init__(self, ray_folder: Path, job_id: str) -> None:
        self._job_id = job_id
        self._ray_folder = ray_folder
        self._progress: dict[str, tuple[int, int]] = {}
        self._core_locks: IO[bytes] | None = None
        self._checkpoints: Checkpoints | None = None

    def identify(self) -> ProcessId:
        return this_process()

    def inspect(self) -> HostInfo:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        return HostInfo(inspect_machine(), boot_id, software_versions())

    def open(self, options: EngineOptions) -> Checkpoints:
        """The agent keeps a reference to the checkpoints, which keeps their files open."""
        self._checkpoints = hash_checkpoints(open_checkpoints(options, self._report), self._report)
        return self._checkpoints

    def check(self, checkpoints: Checkpoints) -> None:
        for checkpoint in filter(None, checkpoints):
            check_weights(checkpoint)

    def take_progress(self) -> dict[str, tuple[int, int]]:
        reports, self._progress = self._progress, {}
        return reports.copy()

    def lock_cores(self, cores: Collection[int]) -> None:
        """Locks one byte of a file for each core. The kernel unlocks them if this process dies."""
        self._core_locks = self._core_locks or (self._ray_folder / "truedraft-cores").open("ab")
        deadline = time.monotonic() + _LOCK_SECONDS
        for core in sorted(cores):
            while not _lock_byte(self._core_locks, core):
                if time.monotonic() > deadline:
                    raise SetupError(
                        f"another server on this Ray cluster has pinned CPU {core}; "
                        "give each server its own with --cpu-bind"
                    )
                time.sleep(0.1)

    def is_working(self, process: ProcessId) -> bool:
        return is_working(process)

    def kill(self, processes: Sequence[ProcessId]) -> None:
        """Returns once their memory is free. Ray's own kill would wait for a stopped process."""
        for process in filter(is_alive, processes):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        deadline = time.monotonic() + _EXIT_SECONDS
        for process in processes:
            while is_alive(process):
                if time.monotonic() > deadline:
                    raise SetupError(f"process {process.pid} was killed and has not ended")
                time.sleep(0.01)
        self._remove_logs({process.pid for process in processes})

    def remove_rendezvous_files(self, prefix: str) -> None:
        for folder in (SHARED_MEMORY, self._ray_folder):
            _remove(folder, f"{prefix}*")

    def _remove_logs(self, ended: set[int]) -> None:
        """Also removes the logs of this server's processes that died before they gave their ids."""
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


class AgentClient:
    """Calls an agent in this process, for the only host of a private cluster."""

    suffix = ""
    """What messages add to the name of a process on this host."""

    def __init__(self, node: RayNode) -> None:
        self.node = node
        self.name = f"host {node.address}"
        self._agent: Any = self._start_agent()
        self._dying: set[ProcessId] = set()
        self._lock = threading.Lock()

    def submit(self, method: str, *arguments: object) -> Future[Any]:
        return in_thread(getattr(self._agent, method), *arguments)

    def call(
        self, scope: CancelScope, method: str, *arguments: object, progress: Progress = no_progress
    ) -> Any:
        """Waits for as long as the agent answers polls, since a download can take hours."""
        future = self.submit(method, *arguments)
        while not scope.wait([future], _POLL_SECONDS):
            poll = self.submit("take_progress")
            if not scope.wait([poll], START_SECONDS):
                raise SetupError(f"{self.name} stopped answering")
            for label, (done, total) in result_of(self.name, poll).items():
                progress(f"{label}{self.suffix}", done, total)
        return result_of(self.name, future, prefix=f"{self.name}: ")

    def kill(self, processes: list[ProcessId]) -> Future[None]:
        """The host may be out of reach for now, so `clean_up` kills the processes again."""
        with self._lock:
            self._dying.update(processes)
        return self.submit("kill", processes)

    def clean_up(self, scope: CancelScope, prefix: str | None = None) -> None:
        """Waits for killed processes to exit, and removes rendezvous files with that prefix."""
        with self._lock:
            processes = list(self._dying)
        self.call(scope, "kill", processes)
        if prefix:
            self.call(scope, "remove_rendezvous_files", prefix)
        with self._lock:
            self._dying.difference_update(processes)

    def _start_agent(self) -> Any:
        return HostAgent(self.node.folder, ray.get_runtime_context().get_job_id())


class RemoteAgentClient(AgentClient):
    """Calls an agent actor. Even the server's own node needs one: it may be another container."""

    host: Host
    boot_id: str

    def __init__(self, node: RayNode) -> None:
        super().__init__(node)
        self.suffix = f" on {node.address}"
        self._process: ProcessId | None = None
        self._ping: Future[ProcessId] | None = None
        self._silent_seconds = 0.0

    def submit(self, method: str, *arguments: object) -> Future[Any]:
        future: Future[Any] = getattr(self._agent, method).remote(*arguments).future()
        return future

    def inspect(
        self,
        scope: CancelScope,
        options: EngineOptions,
        progress: Progress = no_progress,
        opened: Checkpoints | None = None,
    ) -> Host:
        """Sets `host` and `boot_id`. The host opens the checkpoints, unless they are given."""
        info: HostInfo = self.call(scope, "inspect")
        for what, ours in software_versions().items():
            if (theirs := info.versions.get(what)) != ours:
                raise SetupError(f"{self.name} has {what} {theirs}, and the server's host {ours}")
        opened = opened or self.call(scope, "open", options, progress=progress)
        self.host = Host(self.node.id, self.node.address, info.machine, *opened)
        self.boot_id = info.boot_id
        return self.host

    def is_responsive(self, scope: CancelScope) -> bool:
        """Pings the agent briefly, and restarts one that died or froze. It is not thread-safe.

        Raises `SetupError` if the agent could not even start.
        """
        self._ping = ping = self._ping or self.submit("identify")
        if scope.wait([ping], _POLL_SECONDS):
            self._ping, self._silent_seconds = None, 0.0
            if not ping.exception():
                self._process = ping.result()
                return True
            had_started = self._process is not None
            self._restart_agent()
            if not had_started:
                result_of(f"the host agent{self.suffix}", ping)
        else:
            self._silent_seconds += _POLL_SECONDS
            if self._silent_seconds > START_SECONDS:
                self._restart_agent()
        return False

    def _restart_agent(self) -> None:
        ray.kill(self._agent)
        self._agent = self._start_agent()
        if self._process:
            self.kill([self._process])
        self._process, self._ping, self._silent_seconds = None, None, 0.0

    def _start_agent(self) -> Any:
        return spawn(
            HostAgent,
            self.node.folder,
            ray.get_runtime_context().get_job_id(),
            num_cpus=0,
            max_concurrency=_AGENT_THREADS,
            label_selector={NODE_LABEL: self.node.id},
        )
