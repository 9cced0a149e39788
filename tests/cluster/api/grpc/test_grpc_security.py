"""The key, TLS and keepalive on the gRPC port, and the checks that both ports share."""

import socket
from dataclasses import replace

import grpc
import pytest
from cryptography.hazmat.primitives import serialization
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import truedraft
from tests.support.scripted import ANY_PORTS, PATIENCE_SECONDS, scripted_server
from tests.support.tls import make_tls
from truedraft.v1 import generation_pb2 as pb
from truedraft_cluster.api.auth import Access, check_security
from truedraft_cluster.config import Tls
from truedraft_workers.utils.startup import SetupError

KEY = "s3cret-key"
SERVICE = pb.DESCRIPTOR.services_by_name["GenerationService"]


@pytest.fixture(autouse=True)
def no_key_in_the_environment(monkeypatch):
    monkeypatch.delenv("TRUEDRAFT_API_KEY", raising=False)


@pytest.fixture(scope="module")
def guarded():
    with scripted_server(listen=replace(ANY_PORTS, api_keys=(KEY,))) as served:
        yield served


@pytest.fixture
def channel(guarded):
    with grpc.insecure_channel(guarded.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


def tenant_of(header, *keys):
    return Access(replace(ANY_PORTS, api_keys=keys), "127.0.0.1").tenant(header)


@pytest.mark.parametrize("header", [f"Bearer {KEY}", f"bearer  {KEY} "])
def test_the_key_is_a_bearer_token(header):
    assert tenant_of(header, KEY)


@pytest.mark.parametrize(
    "header",
    [
        None,
        "",
        "Bearer",
        KEY,
        f"Basic {KEY}",
        f"Bearer {KEY}x",
        f"Bearer {KEY[:-1]}",
        "Bearer é\udc80",
    ],
)
def test_nothing_else_is_authorized_unless_there_is_no_key(header):
    assert tenant_of(header, KEY) is None
    assert tenant_of(header) == ""


@pytest.mark.parametrize("method", list(SERVICE.methods_by_name))
@pytest.mark.parametrize(
    ("metadata", "problem"), [((), "missing"), ([("authorization", "Bearer other")], "wrong")]
)
def test_every_method_needs_the_key(channel, method, metadata, problem):
    with pytest.raises(grpc.RpcError, match=f"the API key is {problem}") as refusal:
        list(channel.unary_stream(f"/{SERVICE.full_name}/{method}")(b"", metadata=metadata))

    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_health_is_open_and_reflection_is_not(channel):
    checked = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())

    assert checked.status == health_pb2.HealthCheckResponse.SERVING
    with pytest.raises(grpc.RpcError, match="the API key is missing"):
        ProtoReflectionDescriptorDatabase(channel).get_services()


def test_the_sdk_takes_its_key_from_the_argument_or_else_the_environment(
    guarded, monkeypatch, caplog
):
    def text(**key):
        with truedraft.Client(guarded.address, **key) as client:
            return list(client.stream("hi"))[-1].completion.text

    assert text(api_key=KEY) == "aé!"
    with pytest.raises(truedraft.AuthenticationError, match="missing"):
        text()
    monkeypatch.setenv("TRUEDRAFT_API_KEY", KEY)
    assert text() == "aé!"
    for key, problem in (("other", "wrong"), ("", "missing")):
        with pytest.raises(truedraft.AuthenticationError, match=problem):
            text(api_key=key)
    assert not caplog.records


@pytest.mark.parametrize("key", ["", "two words", "line\n", "clé"])
def test_a_key_that_no_header_can_carry_stops_the_start(key):
    with (
        pytest.raises(SetupError, match="printable ASCII"),
        scripted_server(listen=replace(ANY_PORTS, api_keys=(key,))),
    ):
        pass


@pytest.mark.parametrize("ip", ["0.0.0.0", "::", "192.0.2.1"])
def test_beyond_loopback_a_server_needs_a_key_or_leave_to_go_without(ip):
    with pytest.raises(SetupError, match=r"--api-key.*--allow-unauthenticated"):
        check_security(ANY_PORTS, ip)
    check_security(replace(ANY_PORTS, api_keys=(KEY,)), ip)
    check_security(replace(ANY_PORTS, allow_unauthenticated=True), ip)


@pytest.mark.parametrize("ip", ["127.0.0.1", "127.0.0.2", "::1"])
def test_on_loopback_it_needs_neither(ip, caplog):
    check_security(ANY_PORTS, ip)

    assert not caplog.records


def test_unusable_tls_files_are_named_with_the_cause(tmp_path):
    (tls, _), (other, _) = make_tls(tmp_path / "one"), make_tls(tmp_path / "other")
    certificate, key = tls.certificate_chain, tls.private_key
    locked, damaged = tmp_path / "locked.pem", tmp_path / "damaged.pem"
    locked.write_bytes(
        serialization.load_pem_private_key(key.read_bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"passphrase"),
        )
    )
    damaged.write_bytes(certificate.read_bytes()[:200])

    for files, cause in [
        ((tmp_path / "gone.pem", key), "certificate .*gone.pem: no such file"),
        ((certificate, tmp_path), "cannot read the TLS key .*is a directory"),
        ((key, certificate), "key.pem has no PEM certificate"),
        ((certificate, certificate), "certificate.pem has no PEM private key"),
        ((certificate, other.private_key), "do not belong together"),
        ((certificate, locked), "locked.pem is encrypted"),
        ((damaged, key), "damaged.pem .* is damaged"),
    ]:
        with pytest.raises(SetupError, match=cause):
            check_security(replace(ANY_PORTS, tls=Tls(*files)), "127.0.0.1")


def frame(kind, payload=b"", flags=0):
    """An HTTP/2 frame of the connection itself."""
    return len(payload).to_bytes(3) + bytes([kind, flags, 0, 0, 0, 0]) + payload


def test_the_server_pings_a_silent_client_and_puts_up_with_its_pings():
    settings, ping, goaway, ack = 4, 6, 7, 1
    with scripted_server(listen=replace(ANY_PORTS, keepalive_seconds=0.1)) as served:
        host, port = served.address.split(":")
        # Far less than the default silence, so only the option can bring the pings about.
        with socket.create_connection((host, port), PATIENCE_SECONDS / 2) as connection:
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings))
            connection.sendall(frame(ping, bytes(8)) * 10)
            incoming, pings, pongs = connection.makefile("rb"), 0, 0
            while pings < 4 or pongs < 10:
                head = incoming.read(9)
                kind, flags, payload = head[3], head[4], incoming.read(int.from_bytes(head[:3]))
                assert kind != goaway, payload
                if kind in (settings, ping) and flags != ack:
                    connection.sendall(frame(kind, payload if kind == ping else b"", ack))
                pings += (kind, flags) == (ping, 0)
                pongs += (kind, flags) == (ping, ack)
