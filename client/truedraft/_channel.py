"""How both clients connect."""

import ipaddress
import re

from truedraft._errors import InvalidRequestError

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\s\]]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})")


def channel_options(address: str) -> list[tuple[str, int]]:
    """Checks that `address` is HOST:PORT, and returns the gRPC options for reaching it."""
    parts = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if parts is None or not 0 < int(parts["port"]) < 2**16:
        raise InvalidRequestError(
            f"the server address must be HOST:PORT, such as 127.0.0.1:50051, not {address!r}"
        )
    return [
        # A proxy named in the environment would reach its own loopback, not ours.
        ("grpc.enable_http_proxy", int(not _is_this_machine(parts["ipv6"] or parts["host"]))),
        # A long traced answer is over gRPC's default of 4 MiB.
        ("grpc.max_receive_message_length", -1),
        # Notice a restarted server soon, and inherit no other client's back-off.
        ("grpc.max_reconnect_backoff_ms", 2000),
        ("grpc.use_local_subchannel_pool", 1),
    ]


def _is_this_machine(host: str) -> bool:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().rstrip(".") == "localhost"
    return ip.is_loopback or ip.is_unspecified
