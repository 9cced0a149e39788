"""However a command ends, it leaves no process, shared memory or temporary file."""

import json
import os
import re
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.server import PATIENCE_SECONDS, ServerProcess, started, untimed, wait_until
from tests.support.tiny import save_tiny
from truedraft import UnavailableError

SERVE = ("serve", "--grpc-port", 0, "--http-port", 0)
STATUS = {signal.SIGINT: 130, signal.SIGTERM: 0}


@pytest.fixture
def env():
    """Checks afterwards that no files were left. Those of other programs do not count."""
    # Not under `tmp_path`, which is too long a place for Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        with names_seen_in(folder) as names:
            yield {"TMPDIR": folder}
        assert os.listdir(folder) == []
    # A server's shared memory is named after its temporary folder.
    assert not [name for name in os.listdir("/dev/shm") if name.startswith(tuple(names))]


@contextmanager
def names_seen_in(folder):
    names, done = set(), threading.Event()

    def watch():
        while not done.wait(0.02):
            names.update(os.listdir(folder))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield names
    finally:
        done.set()
        watcher.join()


def session_of(process, name=""):
    """Every live process that the command started, even one that has lost its parent."""
    members = []
    for pid in psutil.pids():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getsid(pid) == process.pid:
                member = psutil.Process(pid)
                if member.status() != "zombie" and name in " ".join(member.cmdline()):
                    members.append(member)
    return members


def shared_memory_of(process):
    """The files that the command has mapped, whether or not they still have their names."""
    maps = "".join(Path(f"/proc/{member.pid}/maps").read_text() for member in session_of(process))
    return {Path(name) for name in re.findall(r"/dev/shm/\S+", maps)}


def handles_sigterm(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    caught = int(status.split("SigCgt:")[1].split()[0], 16)
    return caught >> (signal.SIGTERM - 1) & 1


def signal_until_exit(process, number):
    """Again and again, as an impatient user does. A terminal sends Ctrl-C to the whole group."""
    send = os.killpg if number == signal.SIGINT else os.kill
    wait_until(lambda: process.poll() is not None or send(process.pid, number))


MOMENTS = {
    "importing": handles_sigterm,
    "starting Ray": lambda process: session_of(process, "gcs_server"),
    "loading": lambda process: session_of(process, "ray::RankActor"),
}


@pytest.mark.parametrize(
    "number",
    [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.full)],
    ids=lambda number: number.name,
)
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_signal_during_the_start(target, env, moment, number):
    with started(*SERVE, "--model", target, "--tp", 2, env=env) as process:
        wait_until(lambda: MOMENTS[moment](process))
        signal_until_exit(process, number)
        assert session_of(process) == []
        assert process.returncode == STATUS[number]
        assert all(untimed(line).startswith(("Loading", "warning: ")) for line in process.stderr)


@pytest.mark.full
@pytest.mark.parametrize("number", STATUS, ids=lambda number: number.name)
def test_a_signal_while_serving(target, env, number):
    with started(*SERVE, "--model", target, "--tp", 2, env=env) as process:
        server = ServerProcess(process)
        assert len(session_of(process, "ray::RankActor")) == 2
        shared = shared_memory_of(process)
        (own_name,) = os.listdir(env["TMPDIR"])
        assert any(path.name.startswith(own_name) for path in shared)
        with server.client() as client, client.stream("Go on", ignore_eos=True) as stream:
            next(stream)
            signal_until_exit(process, number)
            assert session_of(process) == []
            with pytest.raises(UnavailableError):
                list(stream)
        assert server.wait() == STATUS[number]
        *_, last = (line for line in server.log if not line.endswith("server is shutting down"))
        assert last.startswith("Serving")
        assert not any(path.exists() for path in shared)


def test_ctrl_c_stops_a_chats_answer_and_spares_its_private_server(tmp_path, env):
    endless = save_tiny(tmp_path, eos_token_id=None, vocab_size=256, max_position_embeddings=2**16)
    with started("chat", "--model", endless, "--temperature", 1, env=env) as process:
        process.stdin.write("Hello\n")
        process.stdin.flush()
        assert process.stdout.read(1)
        os.killpg(process.pid, signal.SIGINT)
        # Only a server that is still there can say that this is too long.
        _, errors = process.communicate("x" * 2**16 + "\n")
        assert process.returncode == 1 and "too long" in errors.splitlines()[-1]
        assert session_of(process) == []


def test_sigterm_lets_an_open_stream_finish_and_the_log_can_be_json(target, env):
    flags = ("--log-format", "json", "--log-requests", "--drain-timeout", PATIENCE_SECONDS)
    request = {"max_tokens": 200, "ignore_eos": True, "temperature": 1, "seed": 1}
    with started(*SERVE, "--model", target, *flags, env=env) as process:
        server = ServerProcess(process)
        (rank,) = session_of(process, "ray::RankActor")
        with server.client() as client:
            whole = client.generate("Go on", **request).token_ids
            rank.suspend()
            with ThreadPoolExecutor() as pool:
                last = pool.submit(client.generate, "Go on", request_id="last", **request)
                wait_until(lambda: server.metric("truedraft_running_requests"))
                process.terminate()
                wait_until(lambda: not server.is_healthy())
                rank.kill()  # Even a recovery is part of the drain.
                assert last.result().token_ids == whole
        assert server.wait() == 0
        assert session_of(process) == []
    entries = [json.loads(line) for line in server.log]
    assert all({"time", "level", "message"} <= entry.keys() for entry in entries)
    (loss,) = (entry for entry in entries if entry["level"] == "error")
    assert "rank 0 died" in loss["message"] and loss["replica"] == 0
    resumed, ended = (entry for entry in entries if entry.get("request_id") == "last")
    assert "will go on" in resumed["message"] and ended["completion_tokens"] == 200
