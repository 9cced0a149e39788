"""The real `truedraft` command, run as a subprocess."""

import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

from prometheus_client.parser import text_string_to_metric_families

from truedraft import Client

PATIENCE_SECONDS = 300
READY_LINE = re.compile(r"at https?://(?P<http>\S+)/v1 and by gRPC at (?P<grpc>[^\s\"]+)")


def untimed(line):
    """A line of a server's log, without its time and its end."""
    return re.sub(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d ", "", line).rstrip("\n")


def wait_until(condition):
    """Polls until `condition` gives something true, and returns that."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


@contextmanager
def started(*arguments, env=None, **popen_options):
    """Yields the command's process, which leads a process group as it would under a shell."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-m", "truedraft_cli", *map(str, arguments)],
        env={**os.environ, **(env or {})},
        encoding="utf-8",
        start_new_session=True,
        **{**pipes, **popen_options},
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE_SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def run_truedraft(*arguments, env=None, stdin=""):
    with started(*arguments, env=env) as process:
        stdout, stderr = process.communicate(stdin)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


class ServerProcess:
    """A `truedraft serve` that is ready. `log` holds the lines of its stderr so far, untimed."""

    def __init__(self, process):
        self.process = process
        self.log = []
        self._ready = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        ready = self._ready.get(timeout=PATIENCE_SECONDS)
        assert ready, "the server did not start:\n" + "\n".join(self.log)
        self.grpc_address, self.http_address = ready.group("grpc", "http")

    def _read_log(self):
        for line in self.process.stderr:
            self.log.append(untimed(line))
            if ready := READY_LINE.search(line):
                self._ready.put(ready)
        self._ready.put(None)

    def wait(self):
        """Waits for the exit and the end of the log, and returns the exit status."""
        status = self.process.wait(PATIENCE_SECONDS)
        self._reader.join(PATIENCE_SECONDS)
        return status

    def client(self, **settings):
        return Client(self.grpc_address, **{"resume_timeout": 0, **settings})

    def http_get(self, path):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.http_address}{path}", timeout=PATIENCE_SECONDS) as response:
            return response.read().decode()

    def is_healthy(self):
        try:
            return self.http_get("/health") == "ok\n"
        except urllib.error.HTTPError:
            return False

    def samples(self):
        families = text_string_to_metric_families(self.http_get("/metrics"))
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the metric's samples that have these labels."""
        named = [sample for sample in self.samples() if sample.name == name]
        assert named, f"/metrics has no {name}"
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


@contextmanager
def serve(*engine_arguments, env=None):
    """Yields a `ServerProcess` on free ports, as in `serve("--model", folder, "--tp", 2)`."""
    ports = ("--grpc-port", 0, "--http-port", 0)
    with started("serve", *ports, *engine_arguments, env=env) as process:
        server = ServerProcess(process)
        try:
            yield server
        finally:
            process.terminate()
            server.wait()
