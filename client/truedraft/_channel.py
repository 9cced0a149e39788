"""The constructor that both clients share: it checks the address, the key and TLS."""

import abc
import ipaddress
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from truedraft._errors import USE_THE_GRPC_PORT, InvalidRequestError
from truedraft._values import flag, optional, seconds, text, uint32, wrong_type

_RootCertificates = bytes | str | os.PathLike[str]

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\s\]]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})")
_USABLE_KEY = re.compile(r"[!-~]{1,4096}")
KEY_VARIABLE = "TRUEDRAFT_API_KEY"
_INSECURE_VARIABLE = "TRUEDRAFT_ALLOW_INSECURE_KEY"
# A signal that the kernel hands to another thread is acted on only once the main thread wakes.
SIGNAL_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class ChannelSettings:
    address: str
    options: list[tuple[str, int]]
    credentials: grpc.ChannelCredentials | None
    metadata: tuple[tuple[str, str], ...] = field(repr=False)
    max_retries: int
    resume_seconds: float


class BaseClient(abc.ABC):
    """`Client` documents the arguments."""

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        api_key: str | None = None,
        tls: bool = False,
        root_certificates: _RootCertificates | None = None,
        max_retries: int = 2,
        resume_timeout: float = 120.0,
        allow_insecure_key: bool | None = None,
    ) -> None:
        host = _host(address)
        credentials = _credentials(flag("tls", tls), root_certificates)
        metadata = _metadata(api_key)
        allowed = optional(flag, "allow_insecure_key", allow_insecure_key)
        if metadata and credentials is None:
            check_key_without_tls(host, allowed, KEY_VARIABLE if api_key is None else "the API key")
        retries = uint32("max_retries", max_retries)
        resume = seconds("resume_timeout", resume_timeout)
        options = _channel_options(host)
        self._connect(ChannelSettings(address, options, credentials, metadata, retries, resume))

    @abc.abstractmethod
    def _connect(self, settings: ChannelSettings) -> None: ...


def check_key_without_tls(host: str, allowed: bool | None, key_name: str) -> None:
    """Raises unless a key may go to `host` in the clear. None leaves it to the environment."""
    if allowed is None:
        allowed = os.environ.get(_INSECURE_VARIABLE, "").lower() in ("1", "true")
    if not (allowed or _is_this_machine(host)):
        raise InvalidRequestError(
            f"{key_name} would go to {host} without TLS, for all on the way to read: use TLS, "
            f"or allow that with {_INSECURE_VARIABLE}=1 "
            "(allow_insecure_key=True in the SDK, --allow-insecure-key in a command)"
        )


def _host(address: str) -> str:
    parts = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if parts is None or not 0 < int(parts["port"]) < 2**16:
        is_url = str(address).lower().startswith(("http://", "https://"))
        raise InvalidRequestError(
            f"the server address must be HOST:PORT, such as 127.0.0.1:50051, not {address!r}"
            + (f", which is an HTTP URL: {USE_THE_GRPC_PORT}" if is_url else "")
        )
    return parts["ipv6"] or parts["host"]


def _channel_options(host: str) -> list[tuple[str, int]]:
    return [
        # A proxy named in the environment would reach its own loopback, and be shown the key.
        ("grpc.enable_http_proxy", int(not _is_this_machine(host.rstrip(".")))),
        # A long traced answer is over gRPC's default of 4 MiB.
        ("grpc.max_receive_message_length", -1),
        # Notice a restarted server soon, and inherit no other client's back-off. Until gRPC
        # reconnects, a retry fails without having tried.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 2000),
        ("grpc.use_local_subchannel_pool", 1),
        # Ping for as long as a call is silent. A server with gRPC's default policy hangs up on
        # pings that are under five minutes apart, or that come outside calls.
        ("grpc.keepalive_time_ms", 310_000),
        ("grpc.keepalive_permit_without_calls", 0),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def _is_this_machine(host: str) -> bool:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"  # What any other name means is up to a DNS server.
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return ip.is_loopback or ip.is_unspecified


def _metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    name = KEY_VARIABLE if api_key is None else "api_key"
    key = os.environ.get(KEY_VARIABLE, "") if api_key is None else text(name, api_key)
    if not key:
        return ()
    if not _USABLE_KEY.fullmatch(key):
        raise InvalidRequestError(
            f"{name} must be 1 to 4096 printable ASCII characters, without spaces"
        )
    return (("authorization", f"Bearer {key}"),)


def _credentials(tls: bool, roots: _RootCertificates | None) -> grpc.ChannelCredentials | None:
    if roots is None:
        return grpc.ssl_channel_credentials() if tls else None
    pem = _read_roots(roots)
    # Given bad roots, gRPC would only say later that the server is unavailable.
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=pem.decode("ascii", errors="ignore"))
    except (ssl.SSLError, ValueError):
        source = "root_certificates" if isinstance(roots, bytes) else os.fspath(roots)
        raise InvalidRequestError(f"{source} has no PEM certificate") from None
    return grpc.ssl_channel_credentials(pem)


def _read_roots(roots: _RootCertificates) -> bytes:
    if isinstance(roots, bytes):
        return roots
    if not isinstance(roots, str | os.PathLike):
        raise wrong_type("root_certificates", "PEM bytes or a path", roots)
    if isinstance(roots, str) and "-----BEGIN" in roots:
        raise InvalidRequestError("root_certificates must be a path, or PEM as bytes")
    try:
        return Path(roots).read_bytes()
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise InvalidRequestError(f"cannot read the root certificates {roots}: {cause}") from None
