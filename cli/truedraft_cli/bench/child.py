"""A private server as a child process, because a process holds one engine.

Run as a program, this is that child. It stops when its standard input closes, so that it also
ends with a parent that is killed outright.
"""

import os
import queue
import re
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from truedraft import Client
from truedraft_cli import output
from truedraft_cli.access_flags import KEY_VARIABLE
from truedraft_cli.answers import SIGNAL_POLL_SECONDS
from truedraft_cli.bench import web
from truedraft_cli.connection import private_listener, running_server
from truedraft_cli.engine_flags import EngineFlags
from truedraft_cli.errors import CommandError
from truedraft_cli.flag_groups import with_flag_groups
from truedraft_cli.main import main
from truedraft_cli.serve_flags import ServeFlags
from truedraft_cluster.runtime.signals import deferred_signals

_COMMAND = "serve-privately"
_READY = re.compile(r"gRPC on (\S+), HTTP on (\S+)$")
_STOP_SECONDS = 60


@dataclass(frozen=True)
class Child:
    grpc_address: str
    http_address: str
    key: str = field(repr=False)

    def client(self, **settings: Any) -> Client:
        return Client(self.grpc_address, api_key=self.key, **settings)

    def metrics(self) -> str:
        return web.get(f"http://{self.http_address}/metrics", self.key).decode()


@contextmanager
def child_server(name: str, flags: list[str]) -> Iterator[Child]:
    """Yields a server that is ready. `flags` are those of `serve`, less where it listens."""
    key = secrets.token_hex()
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, _COMMAND, "--log-interval=0", *flags],
        env=os.environ | {KEY_VARIABLE: key},  # Other users can read a command line.
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,  # Ctrl-C reaches only the parent, which stops things in order.
    )
    assert process.stdin is not None and process.stderr is not None
    try:
        outcomes: queue.SimpleQueue[tuple[str, str] | str] = queue.SimpleQueue()
        threading.Thread(target=_relay, args=(name, process.stderr, outcomes), daemon=True).start()
        outcome = None
        while outcome is None:
            with suppress(queue.Empty):
                outcome = outcomes.get(timeout=SIGNAL_POLL_SECONDS)
        if isinstance(outcome, str):
            raise CommandError(outcome)
        yield Child(*outcome, key)
    finally:
        with deferred_signals():
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            process.stdin.close()


def _relay(
    name: str, log: Iterable[str], outcomes: "queue.SimpleQueue[tuple[str, str] | str]"
) -> None:
    """Reports the addresses, or why there are none, and passes the other lines on."""
    ready = None
    for line in log:
        if not ready and (ready := _READY.search(line)):
            outcomes.put((ready[1], ready[2]))
        elif not ready and line.startswith("error: "):
            outcomes.put(line.removeprefix("error: ").strip())
        else:
            output.note(f"{name}: {line}")
    outcomes.put("the server ended before it was ready")


@with_flag_groups
def _serve(serving: ServeFlags, engine: EngineFlags) -> None:
    options = replace(engine.options(), replicas=serving.replicas)
    listen = private_listener(os.environ.pop(KEY_VARIABLE))
    output.show_server_log()
    with running_server(options, listen, serving.service_options()) as server:
        output.note(f"gRPC on {server.grpc_address}, HTTP on {server.http_address}")
        server.wait()


def _stop_with_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    from truedraft_cli.app import app  # It imports this module.

    app.command(_COMMAND)(_serve)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    sys.exit(main())
