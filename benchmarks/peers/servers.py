"""Starts a peer's server, measures what it holds while idle, and stops it."""

import ctypes
import os
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2
import psutil

from benchmarks.peers.settings import HOST, Command
from truedraft_workers.utils.startup import SetupError

KEY_VARIABLE = "PEERS_API_KEY"
_KEY_VARIABLES = (KEY_VARIABLE, "LLAMA_API_KEY", "VLLM_API_KEY")
_STOP_SECONDS = 15
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Server:
    name: str
    port: int
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}/v1"

    def wait_until_ready(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._healthy():
            self.check_alive()
            if time.monotonic() > deadline:
                raise SetupError(f"{self.name} is not ready after {seconds:g} s; see {self.log}")
            time.sleep(0.25)

    def check_alive(self) -> None:
        if (status := self.process.poll()) is not None:
            raise SetupError(f"{self.name} exited with status {status}; see {self.log}")

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._processes())

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._processes())

    def _processes(self) -> list[psutil.Process]:
        self.check_alive()
        leader = psutil.Process(self.process.pid)
        return [leader, *leader.children(recursive=True)]

    def _healthy(self) -> bool:
        try:
            return httpx2.get(f"http://{HOST}:{self.port}/health", trust_env=False).is_success
        except httpx2.HTTPError:
            return False


@contextmanager
def started(name: str, command: Command, log: Path, key: str) -> Iterator[Server]:
    """Runs the server in a process group of its own, all of which ends with the block."""
    port = _free_port()
    arguments = [*command.arguments, "--host", HOST, "--port", str(port)]
    variables = [f"{each}={value}" for each, value in command.environment.items()]
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text(shlex.join(["env", *variables, *arguments]) + "\n")
    environment = command.environment | dict.fromkeys(_KEY_VARIABLES, key)  # Kept out of the log.
    with log.open("ab") as output:
        process = subprocess.Popen(
            arguments,
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            process_group=0,
            preexec_fn=end_with_parent,
        )
    try:
        # ik_llama.cpp takes no key from the environment, and other users can read a command line.
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(key.encode())
        yield Server(name, port, process, log)
    finally:
        try:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def end_with_parent() -> None:
    """Covers the one exit that runs no clean-up: a SIGKILL, as when memory runs out."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])
