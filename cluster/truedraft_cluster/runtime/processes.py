"""Ray's daemons, each in a process group of its own with everything that it starts."""

import contextlib
import os
import signal
import subprocess
import time
from typing import Any

import psutil

_EXIT_TIMEOUT_SECONDS = 30

_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    # Libraries would start a thread for every core in every process. Ranks set their own count.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class Daemon(subprocess.Popen[bytes]):
    """A signal to our own group, such as a terminal's Ctrl-C, does not reach it."""

    def __init__(self, command: list[str], *, env: dict[str, str], **options: Any) -> None:
        options["stdin"] = options.get("stdin") or subprocess.DEVNULL
        super().__init__(command, env=env | _ENVIRONMENT, process_group=0, **options)

    def terminate(self) -> None:
        """Kills the whole group. It has nothing to save, and a rank may be deep in a round."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)


class Daemons:
    def __init__(self) -> None:
        self._started: list[Daemon] = []

    def start(self, command: list[str], **options: Any) -> Daemon:
        self._started.append(Daemon(command, **options))
        return self._started[-1]

    def kill(self) -> None:
        """Returns once they and their children are gone, and have given their memory back."""
        for daemon in self._started:
            daemon.terminate()
        groups = {daemon.pid for daemon in self._started}
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        # The kernel has no way to wait for grandchildren.
        while any(_runs_in(pid, groups) for pid in psutil.pids()) and time.monotonic() < deadline:
            time.sleep(0.01)
        for daemon in self._started:
            daemon.poll()


def _runs_in(pid: int, groups: set[int]) -> bool:
    try:
        if os.getpgid(pid) not in groups:
            return False
        process = psutil.Process(pid)
        # A process shows as a zombie once its first thread has ended.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except (OSError, psutil.Error):
        return False
