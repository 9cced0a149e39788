"""A server in a child process, on free ports of loopback, which ends when this process does.

The child is the command `serve-privately`. It writes lines of JSON: its log, and once it is ready,
its addresses. A child keeps Ray, the signal handlers and the imports out of the caller's process.
"""

import json
import logging
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any

from truedraft._channel import KEY_VARIABLE, SIGNAL_POLL_SECONDS
from truedraft._errors import StartError

COMMAND = "serve-privately"
STOP_SECONDS = 60

_PACKAGE = "truedraft_cli"
_NOT_INSTALLED = (
    "starting a server needs truedraft's server, and only its SDK is installed. Neither is on "
    "PyPI: in a clone of the repository, run `pip uninstall truedraft-client` and then "
    "`pip install .`. To use a server that runs elsewhere, call truedraft.Client(ADDRESS)"
)


class PrivateServer:
    """`flags` are those of `serve`, less where it listens.

    Another thread calls `log` with the `logging` level and the message of each line.
    """

    def __init__(self, flags: Iterable[str], log: Callable[[int, str], None]) -> None:
        if find_spec(_PACKAGE) is None:
            raise StartError(_NOT_INSTALLED)
        self.key = secrets.token_hex()
        self.grpc_address = self.http_address = ""
        self._log = log
        self._owner = os.getpid()
        self._closing = False
        self._failure = ""
        self._settled = threading.Event()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", _PACKAGE, COMMAND, "--log-interval=0", *flags],
            env=os.environ | {KEY_VARIABLE: self.key},  # Other users can read a command line.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches only the parent, which decides what stops.
        )
        threading.Thread(target=self._relay, name="truedraft-server-log", daemon=True).start()

    def wait_until_ready(self) -> None:
        """Raises `StartError` with the server's own cause."""
        while not self._settled.wait(SIGNAL_POLL_SECONDS):
            pass
        if not self.grpc_address:
            raise StartError(self._failure)

    def close(self) -> None:
        """Returns once the server has ended. In a fork of its owner, this does nothing."""
        if os.getpid() != self._owner:
            return
        assert self._process.stdin is not None
        self._closing = True
        self._process.terminate()
        try:
            self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process.stdin.close()

    def _relay(self) -> None:
        """Passes the log on. An error before the server is ready is held, as the likely cause."""
        assert self._process.stdout is not None
        error = last_words = ""
        try:
            with self._process.stdout as lines:
                for line in filter(None, map(str.rstrip, lines)):
                    entry = _log_entry(line)
                    if entry is None:
                        last_words = f": {line}"  # As at the end of a traceback.
                        self._log(logging.WARNING, line)
                    elif entry["level"] == "ready":
                        self.grpc_address, self.http_address = entry["message"].split()
                        error = last_words = ""
                        self._settled.set()
                    elif entry["level"] == "error" and not self.grpc_address:
                        error = entry["message"]
                    else:
                        self._log(_level(entry["level"]), entry["message"])
            status = self._process.wait()
            how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
            self._failure = error or f"the server {how} before it was ready{last_words}"
            if self.grpc_address and not self._closing:
                self._log(logging.ERROR, f"the server {how}")
        finally:
            self._settled.set()


def ready_line(grpc_address: str, http_address: str) -> str:
    """What the child writes. The first newline ends whatever a library has left unfinished."""
    return f"\n{json.dumps({'level': 'ready', 'message': f'{grpc_address} {http_address}'})}\n"


def _log_entry(line: str) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) and {"level", "message"} <= entry.keys() else None


def _level(name: str) -> int:
    return logging.getLevelNamesMapping().get(name.upper(), logging.WARNING)
