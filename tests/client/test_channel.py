"""Keys and TLS. Tests that name another host have stand-ins for channels, and never connect."""

from dataclasses import replace
from unittest import mock

import pytest

import truedraft
from tests.support.scripted import ANY_PORTS, scripted_server
from tests.support.tls import make_tls
from truedraft import _retries

REMOTE = ["192.0.2.1", "[2001:db8::1]", "llm.invalid", "127.0.0.1.invalid", "localhost.invalid"]
LOCAL = ["127.0.0.1", "127.8.0.1", "[::1]", "[::ffff:127.0.0.1]", "LocalHost", "0.0.0.0"]


@pytest.fixture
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
def test_a_key_leaves_the_machine_with_tls_or_when_allowed(kind, channel, monkeypatch):
    def sends_key(**settings):
        return bool(kind("llm.invalid:1", **settings)._connection.settings.metadata)

    assert not sends_key()
    assert sends_key(api_key="sesame", tls=True)
    assert sends_key(api_key="sesame", allow_insecure_key=True)
    monkeypatch.setenv("TRUEDRAFT_ALLOW_INSECURE_KEY", "1")
    assert sends_key(api_key="sesame")
    with pytest.raises(truedraft.InvalidRequestError, match="without TLS"):
        sends_key(api_key="sesame", allow_insecure_key=False)


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """The address, and the authority's path."""
    tls, authority = make_tls(tmp_path_factory.mktemp("tls"))
    with scripted_server(listen=replace(ANY_PORTS, api_keys=("key",), tls=tls)) as served:
        yield served.address, authority


def test_a_client_with_the_authority_and_the_key_is_served(secured, connect):
    address, authority = secured

    for roots in (authority, str(authority), authority.read_bytes()):
        client = connect(address, api_key="key", root_certificates=roots)
        assert client.generate("hi").text == "aé!"
        assert list(client.stream("hi"))[-1].completion.text == "aé!"
    with pytest.raises(truedraft.AuthenticationError):
        connect(address, api_key="other", tls=True, root_certificates=authority).info()


def test_nobody_talks_without_tls_or_without_trust(secured, connect, tmp_path):
    _, stranger = make_tls(tmp_path)

    for options in ({}, {"tls": True}, {"root_certificates": stranger}):
        with pytest.raises(truedraft.UnavailableError):
            connect(secured[0], api_key="key", max_retries=0, **options).info()


@pytest.mark.parametrize("secure", [False, True])
def test_the_http_port_is_named_as_the_cause_at_once(connect, secure, tmp_path, monkeypatch):
    tls, authority = make_tls(tmp_path) if secure else (None, None)
    # A retry would fail on this.
    monkeypatch.setattr(_retries, "_JITTER", None)
    with scripted_server(listen=replace(ANY_PORTS, tls=tls)) as served:
        client = connect(served.server.http_address, root_certificates=authority)
        for call in (
            client.info,
            lambda: client.generate_batch(["hi"]),
            lambda: next(client.stream("hi")),
        ):
            with pytest.raises(truedraft.UnavailableError, match=r"speaks HTTP.* gRPC port"):
                call()


def test_a_url_is_named_as_the_cause():
    with pytest.raises(truedraft.InvalidRequestError, match=r"an HTTP URL: .* gRPC port"):
        truedraft.Client("http://127.0.0.1:8000/v1")


def test_a_client_that_asks_for_tls_never_falls_back(served, connect):
    with pytest.raises(truedraft.UnavailableError):
        connect(served.address, tls=True, max_retries=0).info()
