import io
import signal
from types import SimpleNamespace

import pytest

from tests.cli.fakes import FakeClient
from tests.support.server import untimed
from truedraft_cli import app, connection, output
from truedraft_cli.commands import serve
from truedraft_workers.utils.startup import SetupError


@pytest.fixture
def truedraft(capsys, monkeypatch):
    """Runs a command line in this process."""

    def run(*arguments, stdin=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()), "utf-8"))
        status = app.run([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        errors = [untimed(line) for line in stderr.splitlines()]
        return SimpleNamespace(status=status, stdout=stdout, stderr=stderr, errors=errors)

    yield run
    output.set_up()  # A later test may print without running a command.


@pytest.fixture
def client(monkeypatch):
    """What `--server` reaches."""
    fake = FakeClient()
    monkeypatch.setattr(connection, "Client", lambda address, **settings: fake)
    return fake


@pytest.fixture
def launches(monkeypatch):
    """Every attempt to start a server in this process. All of them fail."""
    attempts = []

    def refuse(engine, listen, service):
        attempts.append(SimpleNamespace(engine=engine, listen=listen, service=service))
        raise SetupError("no such\n  model")

    monkeypatch.setattr(connection, "running_server", refuse)
    monkeypatch.setattr(serve, "running_server", refuse)
    return attempts


@pytest.fixture(autouse=True)
def no_api_key(monkeypatch):
    monkeypatch.delenv("TRUEDRAFT_API_KEY", raising=False)


@pytest.fixture
def signal_handlers():
    """Puts the handlers back after the test."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.getsignal(number) for number in numbers}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture(autouse=True)
def untimed_output():
    """A server's command that ran earlier in this process has turned the log's times on."""
    output.set_up()
