"""Where the commands send a key, and the keys of their own servers."""

from contextlib import contextmanager
from unittest import mock

import psutil
import pytest

import truedraft as sdk
from tests.support.scripted import ScriptedReplica, scripted_engine
from tests.support.tiny import save_tiny
from truedraft_cli import connection
from truedraft_cli.bench import endpoints, servers
from truedraft_cli.output import CommandError


@pytest.fixture
def wires(monkeypatch):
    """Stands in for gRPC's channels and HTTP's connections, which then reach nothing."""
    opened = mock.Mock(side_effect=CommandError("far enough"))
    monkeypatch.setattr("grpc.insecure_channel", opened)
    monkeypatch.setattr("httpx2.HTTPTransport.handle_request", opened)
    monkeypatch.delenv("TRUEDRAFT_ALLOW_INSECURE_KEY", raising=False)
    return opened


@pytest.mark.parametrize(
    "line",
    [
        "generate --server llm.invalid:1 Hi",
        "chat --server llm.invalid:1",
        "bench --server llm.invalid:1 --prompts -",
        "bench --url http://llm.invalid --api-key-env TRUEDRAFT_API_KEY --prompts -",
    ],
)
def test_a_key_leaves_in_the_clear_only_when_told_to(truedraft, wires, monkeypatch, line):
    def error(*more):
        return truedraft(*line.split(), *more, stdin="Hi").errors[0]

    monkeypatch.setenv("TRUEDRAFT_API_KEY", "sesame")
    assert "--allow-insecure-key" in error() and not wires.called
    assert "far enough" in error("--allow-insecure-key")
    monkeypatch.setenv("TRUEDRAFT_ALLOW_INSECURE_KEY", "1")
    assert "far enough" in error()


def check_closed(grpc_address, http_address):
    with sdk.Client(grpc_address) as stranger, pytest.raises(sdk.AuthenticationError):
        stranger.info()
    for path in ("v1/models", "metrics"):
        with pytest.raises(CommandError, match="401"):
            endpoints.get(f"http://{http_address}/{path}")


def test_a_commands_own_server_is_closed_to_others(monkeypatch):
    started, start = [], connection.running_server

    @contextmanager
    def watch(*options):
        with start(*options) as server:
            started.append(server)
            yield server

    monkeypatch.setattr(connection, "running_server", watch)
    with scripted_engine(ScriptedReplica()) as options, connection.private_client(options) as own:
        assert own.generate("hi").text == "aé!"
        check_closed(started[0].grpc_address, started[0].http_address)


@pytest.mark.full
def test_a_child_server_is_closed_to_others_and_shows_them_no_key(tmp_path):
    flags = ["--model", str(save_tiny(tmp_path)), "--kv-cache-tokens=1024"]
    with servers.child_server("child", flags) as server, server.client() as own:
        assert own.generate("hi", max_tokens=2, ignore_eos=True).token_ids
        assert "truedraft_" in server.metrics()
        check_closed(server.grpc_address, server.http_address)
        lines = [" ".join(each.cmdline()) for each in psutil.Process().children(recursive=True)]
        assert lines and not any(server.key in line for line in lines)
