"""What is refused before any process starts, and before a host is used."""

import json
import math
import socket
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.nodes import free_address
from truedraft_cluster.config import ClusterOptions, EngineOptions
from truedraft_cluster.engine import start_engine
from truedraft_cluster.runtime import cluster, environment, head, host_agent
from truedraft_cluster.runtime.environment import Address
from truedraft_workers.utils.startup import SetupError


def refusal(**settings):
    options = EngineOptions("never opened", cluster=ClusterOptions(**settings))
    with (
        mock.patch("truedraft_cluster.engine.check_for_cluster"),
        pytest.raises(SetupError) as error,
        start_engine(options),
    ):
        pytest.fail("the engine started")
    return str(error.value)


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "secret")
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH", raising=False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ray_address": "a:1", "ray_head": "a"}, "keep one"),
        ({"hosts": 2}, "--hosts needs a cluster"),
        ({"hosts": 0, "ray_head": "127.0.0.1"}, "--hosts must be at least 1"),
        ({"step_timeout_seconds": math.nan}, "--step-timeout must be from 1 to 86400"),
        ({"step_timeout_seconds": math.inf}, "--step-timeout must be from"),
        ({"heartbeat_timeout_seconds": 0}, "--heartbeat-timeout must be from"),
        ({"ray_address": ""}, "--ray-address must be HOST or HOST:PORT"),
        ({"ray_address": "auto"}, "--ray-address must be HOST or HOST:PORT"),
        ({"ray_address": "ray://head:10001"}, "--ray-address must be HOST or HOST:PORT"),
        ({"ray_head": "127.0.0.1:0"}, "--ray-head needs a port from 1 to 65535"),
        ({"ray_head": "127.0.0.1:65536"}, "--ray-head needs a port from 1 to 65535"),
        ({"ray_head": "0.0.0.0"}, "the address at which other hosts reach this one"),
        ({"ray_head": "192.0.2.1"}, "192.0.2.1 is not an address of this host"),
    ],
)
def test_bad_options_are_refused(settings, message):
    assert message in refusal(**settings)


def test_ray_is_not_imported_before_its_environment_is_set():
    code = (
        "import sys, truedraft_cli.commands.serve\n"
        "import truedraft_cluster.server, truedraft_cluster.training.run\n"
        "assert 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_addresses_are_names_or_numbers_with_a_default_port():
    texts = ("head.svc", "10.0.0.1:7", "[::1]:7")
    parsed = [environment.parse_address("--flag", text) for text in texts]
    assert parsed == [Address("head.svc", 6379), Address("10.0.0.1", 7), Address("::1", 7)]
    assert str(parsed[2]) == texts[2]


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        message = refusal(ray_head=f"127.0.0.1:{taken.getsockname()[1]}")
    assert message.endswith("Address already in use")


def test_a_cluster_needs_a_usable_token(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_AUTH_TOKEN", " ")
    assert "must hold one word" in refusal(ray_head=free_address())
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    assert "a cluster needs a token" in refusal(ray_head=free_address())
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    assert "No such file" in refusal(ray_head=free_address())
    (tmp_path / "token").write_text("secret\n")
    assert environment.read_token() == "secret"


def test_a_head_that_is_not_there_and_a_host_that_has_not_joined(monkeypatch):
    monkeypatch.setattr(cluster, "JOIN_SECONDS", 0)
    address = free_address()
    expected = f"cannot reach the Ray head at {address}: Connection refused"
    assert refusal(ray_address=address) == expected
    monkeypatch.setattr(cluster, "Head", lambda address: SimpleNamespace(nodes=dict))
    assert refusal(ray_address=address).startswith("this host has not joined the Ray cluster")


def test_a_head_with_another_ray_is_refused(monkeypatch):
    metadata = json.dumps({"ray_version": "2.0.0"})
    reply = SimpleNamespace(cluster_id=b"1", value=metadata)
    monkeypatch.setattr(head.Head, "_call", lambda *_: reply)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        message = refusal(ray_address=f"127.0.0.1:{listener.getsockname()[1]}")
    assert "runs Ray 2.0.0, and this host 2." in message


@pytest.mark.parametrize("what", host_agent.software_versions())
def test_a_host_with_other_software_is_named(what):
    info = host_agent.HostInfo(None, "", host_agent.software_versions() | {what: "other"})
    client = SimpleNamespace(name="host 10.0.0.2", call=lambda *_: info)
    with pytest.raises(SetupError, match=f"^host 10.0.0.2 has {what} other, and the server's"):
        host_agent.RemoteAgentClient.inspect(client, None, None)
