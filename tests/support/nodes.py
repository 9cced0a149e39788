"""The commands that make up a cluster, run as subprocesses."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import psutil

from tests.support.server import PATIENCE_SECONDS, untimed, wait_until

TOKEN = {"RAY_AUTH_TOKEN": "a-secret-for-tests"}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def spawned(*arguments, host=None, env=TOKEN, cwd=None):
    """Yields the process, whose `stderr` has both streams. `host` is a `NetHost`."""
    command = [sys.executable, "-m", "truedraft_cli", *map(str, arguments)]
    with subprocess.Popen(
        [*(host.prefix if host else ()), *command],
        env=os.environ | env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        process.stderr = process.stdout
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE_SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


class Command:
    def __init__(self, process):
        self.process = process
        self.log = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stderr:
            self.log.append(untimed(line))

    def wait_for(self, text, times=1):
        def seen():
            running = self._reader.is_alive()
            found = sum(text in line for line in self.log) >= times
            assert found or running, self.log
            return found

        wait_until(seen)

    def wait(self):
        status = self.process.wait(PATIENCE_SECONDS)
        self._reader.join(PATIENCE_SECONDS)
        return status

    def stop(self):
        self.process.terminate()
        return self.wait()

    def children(self, title=""):
        return descendants(self.process.pid, title)


@contextmanager
def running(*arguments, **settings):
    with spawned(*arguments, **settings) as process:
        command = Command(process)
        try:
            yield command
        finally:
            command.stop()


def living(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def descendants(pid, title=""):
    """The living ones whose command lines start with the title."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if (words := child.cmdline()) and os.path.basename(words[0]).startswith(title):
                found.append(child)
    return found
