"""Where a key may go without TLS. The channels are stand-ins, so nothing connects."""

from unittest import mock

import pytest

import truedraft

REMOTE = ["192.0.2.1", "[2001:db8::1]", "llm.invalid", "127.0.0.1.invalid", "localhost.invalid"]
LOCAL = ["127.0.0.1", "127.8.0.1", "[::1]", "[::ffff:127.0.0.1]", "LocalHost", "0.0.0.0"]


@pytest.fixture(autouse=True)
def channel(monkeypatch):
    monkeypatch.delenv("TRUEDRAFT_API_KEY", raising=False)
    monkeypatch.delenv("TRUEDRAFT_ALLOW_INSECURE_KEY", raising=False)
    with mock.patch("grpc.insecure_channel") as insecure, mock.patch("grpc.secure_channel"):
        yield insecure


@pytest.mark.parametrize("kind", [truedraft.Client, truedraft.AsyncClient])
@pytest.mark.parametrize("host", REMOTE)
def test_a_key_does_not_leave_the_machine_in_the_clear(kind, host, channel, monkeypatch):
    with pytest.raises(truedraft.InvalidRequestError, match="without TLS") as refusal:
        kind(f"{host}:1", api_key="sesame")
    assert "sesame" not in str(refusal.value)
    monkeypatch.setenv("TRUEDRAFT_API_KEY", "sesame")
    monkeypatch.setenv("TRUEDRAFT_ALLOW_INSECURE_KEY", "0")
    with pytest.raises(truedraft.InvalidRequestError, match="TRUEDRAFT_API_KEY"):
        kind(f"{host}:1")
    assert not channel.called


@pytest.mark.parametrize("host", LOCAL)
def test_a_key_goes_to_loopback_and_never_through_a_proxy(host, channel):
    truedraft.Client(f"{host}:1", api_key="sesame")
    assert ("grpc.enable_http_proxy", 0) in channel.call_args.args[1]


@pytest.mark.parametrize("kind", [truedraft.Client, truedraft.AsyncClient])
def test_tls_or_the_callers_word_lets_it_go(kind, monkeypatch):
    def sends_key(**settings):
        return bool(kind("llm.invalid:1", **settings)._connection.settings.metadata)

    assert not sends_key()
    assert sends_key(api_key="sesame", tls=True)
    assert sends_key(api_key="sesame", allow_insecure_key=True)
    monkeypatch.setenv("TRUEDRAFT_ALLOW_INSECURE_KEY", "1")
    assert sends_key(api_key="sesame")
    with pytest.raises(truedraft.InvalidRequestError, match="without TLS"):
        sends_key(api_key="sesame", allow_insecure_key=False)
