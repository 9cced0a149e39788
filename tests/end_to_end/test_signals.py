"""However a command ends, it leaves no process, shared memory or temporary file."""

import os
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.server import ServerProcess, started, wait_until
from tests.support.tiny import save_tiny
from truedraft import UnavailableError

SERVE = ("serve", "--grpc-port", 0, "--http-port", 0)
STATUS = {signal.SIGINT: 130, signal.SIGTERM: 0}


@pytest.fixture
def env():
    """Checks afterwards that no files were left."""
    shared_before = set(os.listdir("/dev/shm"))
    # Not under `tmp_path`, which is too long a place for Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield {"TMPDIR": folder}
        assert os.listdir(folder) == []
    assert set(os.listdir("/dev/shm")) <= shared_before


def session_of(process):
    """Every live process that the command started, even one that has lost its parent."""
    members = []
    for other in psutil.process_iter(["cmdline", "status"]):
        with suppress(ProcessLookupError):
            if os.getsid(other.pid) == process.pid and other.info["status"] != "zombie":
                members.append(other)
    return members


def named(process, name):
    return [other for other in session_of(process) if name in " ".join(other.info["cmdline"] or ())]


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
    "starting Ray": lambda process: named(process, "gcs_server"),
    "loading": lambda process: named(process, "ray::RankActor"),
}


@pytest.mark.parametrize("number", STATUS, ids=lambda number: number.name)
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_signal_during_the_start(target, env, moment, number):
    with started(*SERVE, "--model", target, "--tp", 2, env=env) as process:
        wait_until(lambda: MOMENTS[moment](process))
        signal_until_exit(process, number)
        assert session_of(process) == []
        assert process.returncode == STATUS[number]
        assert all(line.startswith(("Loading", "warning: ")) for line in process.stderr)


@pytest.mark.parametrize("number", STATUS, ids=lambda number: number.name)
def test_a_signal_while_serving(target, env, number):
    with started(*SERVE, "--model", target, "--tp", 2, env=env) as process:
        server = ServerProcess(process)
        assert os.listdir(env["TMPDIR"]) and len(named(process, "ray::RankActor")) == 2
        with server.client() as client, client.stream("Go on", ignore_eos=True) as stream:
            next(stream)
            signal_until_exit(process, number)
            assert session_of(process) == []
            with pytest.raises(UnavailableError):
                list(stream)
        assert server.wait() == STATUS[number]
        assert server.log[-1].startswith("Serving")


def test_ctrl_c_stops_a_chats_answer_and_spares_its_private_server(tmp_path, env):
    endless = save_tiny(tmp_path, eos_token_id=None, vocab_size=256, max_position_embeddings=2**16)
    with started("chat", "--model", endless, "--temperature", 1, env=env) as process:
        process.stdin.write("Hello\n")
        process.stdin.flush()
        assert process.stdout.read(1)
        os.killpg(process.pid, signal.SIGINT)
        # Only a server that is still there can say that this is too long.
        _, errors = process.communicate("x" * 2**16 + "\n")
        assert process.returncode == 0 and "too long" in errors.splitlines()[-1]
        assert session_of(process) == []


def test_a_rank_that_dies_ends_the_server_with_one_line(target, env):
    with started(*SERVE, "--model", target, env=env) as process:
        server = ServerProcess(process)
        (rank,) = named(process, "ray::RankActor")
        rank.kill()
        assert server.wait() == 1
        assert server.log[-2].startswith("Serving") and "rank 0 died" in server.log[-1]
        assert session_of(process) == []
