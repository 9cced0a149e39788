"""The API key and the TLS files, which both protocols share."""

import hashlib
import hmac
import ipaddress
import re
import ssl
from pathlib import Path

from truedraft_cluster.options import ListenOptions, Tls
from truedraft_workers.errors import SetupError

# What survives unchanged in both an HTTP header and gRPC metadata.
_USABLE_KEY = re.compile(r"[!-~]{1,4096}")


def is_authorized(authorization_header: str | None, api_keys: tuple[str, ...]) -> bool:
    """Whether the header is `Bearer KEY`. Without a key, everyone is authorized."""
    if not api_keys:
        return True
    scheme, _, offered = (authorization_header or "").strip().partition(" ")
    matches = any(hmac.compare_digest(_digest(offered.lstrip(" ")), _digest(k)) for k in api_keys)
    return matches and scheme.lower() == "bearer"


def check_security(listen: ListenOptions, ip: str) -> None:
    """Raises `SetupError` for a key or TLS files that cannot work, and for an open door."""
    if not all(map(_USABLE_KEY.fullmatch, listen.api_keys)):
        raise SetupError("the API key must be 1 to 4096 printable ASCII characters, without spaces")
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
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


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
