"""The processes and files of one Ray node."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from truedraft_cluster.runtime import janitor
from truedraft_workers.errors import SetupError

SHARED_MEMORY = Path("/dev/shm")

_MAX_TEMP_ROOT_BYTES = 20
"""A Unix socket's path has at most 107 bytes, and our folder and Ray's names take the rest."""

_DAEMON_ENVIRONMENT = {
    "RAY_BACKEND_LOG_LEVEL": "warning",
    # Libraries would start a thread for every core in every process. Ranks set their own count.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class Daemon(subprocess.Popen[bytes]):
    """Leads a process group, so that a signal to ours, such as Ctrl-C, does not reach it."""

    def __init__(self, command: list[str], *, env: dict[str, str], **options: Any) -> None:
        self.name = Path(command[0]).name
        options["stdin"] = options.get("stdin") or subprocess.DEVNULL
        super().__init__(command, env=env | _DAEMON_ENVIRONMENT, process_group=0, **options)

    def terminate(self) -> None:
        """Kills the whole group. It has nothing to save, and a rank may be deep in a round."""
        janitor.kill_group(self.pid)


class Footprint:
    """If this process dies without calling `remove`, the janitor process does the same work."""

    def __init__(self) -> None:
        self.folder = _make_temp_folder()
        self.ray_folder = self.folder / "r"
        """Ray opens it to all users, and its sockets ask for no token. `folder` keeps them out."""
        self._paths = [self.folder, SHARED_MEMORY / self.folder.name]
        self._daemons: list[Daemon] = []
        janitor_input, self._to_janitor = os.pipe()
        self._janitor = Daemon(
            [sys.executable, "-P", janitor.__file__, *map(str, self._paths)],
            env=dict(os.environ),
            stdin=janitor_input,
            stdout=subprocess.DEVNULL,
        )
        os.close(janitor_input)

    def start_daemon(self, command: list[str], **options: Any) -> Daemon:
        daemon = Daemon(command, **options)
        self._daemons.append(daemon)
        os.write(self._to_janitor, b"%d\n" % daemon.pid)
        return daemon

    def loss(self) -> str | None:
        """Which daemon has ended, if one has."""
        for daemon in self._daemons:
            if (status := daemon.poll()) is not None:
                how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
                return f"its {daemon.name} process {how}"
        return None

    def remove(self) -> None:
        janitor.clean_up([daemon.pid for daemon in self._daemons], self._paths)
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
