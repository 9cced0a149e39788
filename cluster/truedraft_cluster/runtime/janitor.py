"""Owns the processes and files of a Ray node, and removes them however its parent ends.

Ray's agents would outlive a parent that is killed outright. So this file also runs as a script, the
janitor, which cleans up when its standard input closes. That input lists the process groups, and
the arguments are the prefixes of the paths. The script must not import Ray or torch.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import psutil

from truedraft_workers.utils.startup import SetupError

SHARED_MEMORY = Path("/dev/shm")

_EXIT_TIMEOUT_SECONDS = 30
_MAX_TEMP_ROOT_BYTES = 20
"""A Unix socket's path has at most 107 bytes, and our folder and Ray's names take the rest."""
_DAEMON_ENVIRONMENT = {
    "RAY_BACKEND_LOG_LEVEL": "warning",
    # Libraries would start a thread for every core in every process. Ranks set their own count.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class _Daemon(subprocess.Popen[bytes]):
    """Leads a process group, so that a signal to ours, such as Ctrl-C, does not reach it."""

    def __init__(self, command: list[str], *, env: dict[str, str], **options: Any) -> None:
        self.name = Path(command[0]).name
        options["stdin"] = options.get("stdin") or subprocess.DEVNULL
        super().__init__(command, env=env | _DAEMON_ENVIRONMENT, process_group=0, **options)

    def terminate(self) -> None:
        """Kills the whole group. It has nothing to save, and a rank may be deep in a round."""
        _kill_group(self.pid)


class LocalNode:
    """The daemons and files of this process's Ray node. The janitor backs up `remove`."""

    def __init__(self) -> None:
        self.folder = _make_temp_folder()
        self.ray_folder = self.folder / "r"
        """Ray opens it to all users, and its sockets ask for no token. `folder` keeps them out."""
        self._paths = [self.folder, SHARED_MEMORY / self.folder.name]
        self._daemons: list[_Daemon] = []
        janitor_input, self._to_janitor = os.pipe()
        self._janitor = _Daemon(
            [sys.executable, "-P", __file__, *map(str, self._paths)],
            env=dict(os.environ),
            stdin=janitor_input,
            stdout=subprocess.DEVNULL,
        )
        os.close(janitor_input)

    def start_daemon(self, command: list[str], **options: Any) -> _Daemon:
        daemon = _Daemon(command, **options)
        self._daemons.append(daemon)
        os.write(self._to_janitor, b"%d\n" % daemon.pid)
        return daemon

    def loss(self) -> str | None:
        """Describes the first daemon that has ended, if one has."""
        for daemon in self._daemons:
            if (status := daemon.poll()) is not None:
                how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
                return f"its {daemon.name} process {how}"
        return None

    def remove(self) -> None:
        _clean_up([daemon.pid for daemon in self._daemons], self._paths)
        for daemon in self._daemons:
            daemon.poll()
        self._janitor.kill()
        self._janitor.wait()
        os.close(self._to_janitor)


def _make_temp_folder() -> Path:
    root = tempfile.gettempdir()
    if len(os.fsencode(root)) > _MAX_TEMP_ROOT_BYTES:
        root = "/tmp"
    try:
        return Path(tempfile.mkdtemp(prefix="truedraft-", dir=root))
    except OSError as error:
        raise SetupError(f"cannot make a folder for Ray in {root}: {error.strerror}") from error


def _clean_up(groups: Collection[int], prefixes: Collection[Path]) -> None:
    """Returns once the processes are gone and have given their memory back."""
    for group in groups:
        _kill_group(group)
    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    # The kernel has no way to wait for a process that is not one's child.
    while any(_runs_in(pid, groups) for pid in psutil.pids()) and time.monotonic() < deadline:
        time.sleep(0.01)
    for path in [path for each in prefixes for path in each.parent.glob(f"{each.name}*")]:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _runs_in(pid: int, groups: Collection[int]) -> bool:
    try:
        if os.getpgid(pid) not in groups:
            return False
        process = psutil.Process(pid)
        # A process shows as a zombie once its first thread has ended.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except (OSError, psutil.Error):
        return False


if __name__ == "__main__":
    _clean_up([int(line) for line in sys.stdin], [Path(name) for name in sys.argv[1:]])
