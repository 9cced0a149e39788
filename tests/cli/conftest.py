import io
import signal
from types import SimpleNamespace

import pytest

from tests.cli.fakes import FakeClient
from truedraft_cli import app, connection


@pytest.fixture
def truedraft(capsys, monkeypatch):
    """Runs a command line in this process."""

    def run(*arguments, stdin=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        status = app.run([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(status=status, stdout=stdout, errors=stderr.splitlines())

    return run


@pytest.fixture
def client(monkeypatch):
    """What `--server` reaches."""
    fake = FakeClient()
    monkeypatch.setattr(connection, "Client", lambda address: fake)
    return fake


@pytest.fixture
def signal_handlers():
    """Puts the handlers back after the test."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.getsignal(number) for number in numbers}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)
