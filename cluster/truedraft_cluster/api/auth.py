"""Who may call the server, and the TLS files. Both protocols share them."""

import hashlib
import hmac
import ipaddress
import re
import ssl
from collections.abc import Mapping
from pathlib import Path

from truedraft_cluster.config import ListenOptions, Tls
from truedraft_cluster.protocol.errors import RequestError
from truedraft_workers.utils.startup import SetupError

# Only these characters survive unchanged in both an HTTP header and gRPC metadata.
_USABLE_KEY = re.compile(r"[!-~]{1,4096}")
_AUTHORITY = re.compile(r"(\[[0-9a-f:.]+\]|[a-z0-9_.-]+?)\.?(?::[0-9]*)?")


class AuthenticationError(RequestError):
    """The API key is missing or wrong."""

    summary = None


class ForeignHostError(RequestError):
    """The request calls the server by a name that is not its own."""

    summary = None


class ForeignOriginError(RequestError):
    """A web page that is not allowed has sent the request."""

    summary = None


class Access:
    """Judges a request by its headers, each of which is None if it is absent."""

    def __init__(self, listen: ListenOptions, ip: str) -> None:
        self.listen = listen
        self._digests = [_digest(key) for key in listen.api_keys]
        self._names = {listen.host.lower(), *listen.allowed_hosts} - {"", "0.0.0.0", "::", "[::]"}
        self._is_exposed = not ipaddress.ip_address(ip).is_loopback
        # Beyond loopback, only the operator knows the server's names.
        unnamed = self._is_exposed and not listen.allowed_hosts
        self._any_host = bool(listen.api_keys) or unnamed or "*" in listen.allowed_hosts

    def admit(self, headers: Mapping[str, str], is_probe: bool, host: str | None = None) -> str:
        """Returns the caller's tenant. Probes need no key unless the server is private."""
        if not self.knows_host(host):
            raise ForeignHostError(
                "the Host header does not name this machine: see --allowed-hosts"
            )
        if not self.admits_origin(headers.get("origin")):
            raise ForeignOriginError(
                "the request comes from a foreign web page: see --allowed-origins"
            )
        tenant = self.tenant(headers.get("authorization"))
        # Anthropic's clients may send both headers, with a placeholder in one.
        if tenant is None and "x-api-key" in headers:
            tenant = self.tenant(f"Bearer {headers['x-api-key']}")
        if tenant is None and (self.listen.private or not is_probe):
            problem = "wrong" if "authorization" in headers or "x-api-key" in headers else "missing"
            raise AuthenticationError(
                f"the API key is {problem}: "
                "send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            )
        return tenant or ""

    def tenant(self, authorization: str | None) -> str | None:
        """None unless the header is `Bearer KEY`. A server without keys has one tenant, ""."""
        if not self._digests:
            return ""
        scheme, _, key = (authorization or "").strip().partition(" ")
        offered = _digest(key.lstrip(" "))
        matches = sum(hmac.compare_digest(offered, digest) for digest in self._digests)
        if not matches or scheme.lower() != "bearer":
            return None
        # A private server's key is new at each start, and its prefixes on disk must outlive it.
        return "private" if self.listen.private else offered.hex()

    def knows_host(self, host: str | None) -> bool:
        """Guards against DNS rebinding, where a foreign page's name resolves to this server."""
        if host is None or self._any_host or self._is_own(host):
            return True
        # Probes and Prometheus call a server by its address, which no page can make its own.
        return self._is_exposed and _address(_name(host)) is not None

    def shares_with(self, origin: str | None) -> bool:
        """Whether that page may read answers, under CORS."""
        return origin is not None and not {"*", origin}.isdisjoint(self.listen.allowed_origins)

    def admits_origin(self, origin: str | None) -> bool:
        """Any page can make a browser send a request. None can make it send a key."""
        if origin is None or self._digests or self.shares_with(origin):
            return True
        scheme, _, authority = origin.partition("://")
        return scheme in ("http", "https") and self._is_own(authority)

    def _is_own(self, authority: str) -> bool:
        name = _name(authority)
        if address := _address(name):
            return address.is_loopback or name in self._names
        return name in self._names or name.rpartition(".")[2] == "localhost"


def _name(authority: str) -> str:
    """The host without its port, or "" if it is malformed."""
    found = _AUTHORITY.fullmatch(authority.lower())
    return found[1] if found else ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return None


def check_security(listen: ListenOptions, ip: str) -> None:
    """Raises `SetupError` for unusable keys or TLS files, or an exposed server without a key."""
    if not all(map(_USABLE_KEY.fullmatch, listen.api_keys)):
        raise SetupError("an API key must be 1 to 4096 printable ASCII characters, without spaces")
    if listen.tls is not None:
        _check_tls(listen.tls)
    if not (
        listen.api_keys or listen.allow_unauthenticated or ipaddress.ip_address(ip).is_loopback
    ):
        raise SetupError(
            f"anyone who can reach {ip} could use this server: give it a key with --api-key or "
            "TRUEDRAFT_API_KEY, or give --allow-unauthenticated"
        )


def read_tls(tls: Tls) -> tuple[bytes, bytes]:
    """The private key and the certificate chain. Raises `SetupError`."""
    return _read(tls.private_key, "key"), _read(tls.certificate_chain, "certificate")


def _digest(key: str) -> bytes:
    """Comparing digests hides the key's length too."""
    return hashlib.sha256(f"truedraft tenant {key}".encode(errors="surrogatepass")).digest()


def _read(path: Path, what: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise SetupError(f"cannot read the TLS {what} {path}: {cause}") from None


def _check_tls(tls: Tls) -> None:
    def refuse_to_prompt() -> bytes:
        raise SetupError(f"the TLS key {tls.private_key} is encrypted: remove its passphrase")

    key, chain = read_tls(tls)
    if b"CERTIFICATE-----" not in chain:
        raise SetupError(f"the TLS certificate {tls.certificate_chain} has no PEM certificate")
    if b"PRIVATE KEY-----" not in key:
        raise SetupError(f"the TLS key {tls.private_key} has no PEM private key")
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tls.certificate_chain, tls.private_key, refuse_to_prompt)
    except ssl.SSLError as error:
        raise SetupError(
            f"cannot use the TLS certificate {tls.certificate_chain} with the key "
            f"{tls.private_key}: {_tls_cause(error)}"
        ) from None


def _tls_cause(error: ssl.SSLError) -> str:
    match error.reason:
        case "KEY_VALUES_MISMATCH" | "KEY_TYPE_MISMATCH" | "NO_CERTIFICATE_ASSIGNED":
            return "they do not belong together"
        case str(reason):
            return reason.lower().replace("_", " ")
        case _:
            return "one of them is damaged"
