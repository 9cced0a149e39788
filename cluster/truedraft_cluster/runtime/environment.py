"""A Ray cluster's address and token, and the variables that keep Ray private and quiet.

Ray reads some of those variables when it is imported, so this module must not import it.
"""

import ipaddress
import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from truedraft_cluster.config import ClusterOptions
from truedraft_workers.utils.startup import SetupError

_DEFAULT_PORT = 6379
_MAX_SECONDS = 86_400
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>[\w.-]+))(?::(?P<port>[0-9]+))?")
_SETTINGS = {
    # Despite its name, this keeps Ray on loopback on Linux too, unless it is given an address.
    # Without it, Ray connects a socket to 8.8.8.8 to find one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray's native code would take over SIGTERM, and print a stack trace.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    "RAY_ROTATION_MAX_BYTES": str(4 * 2**20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
    "RAY_maximum_gcs_destroyed_actor_cached_count": "100",
    "RAY_worker_niceness": "0",
    # Memory is planned before loading, and Ray would count other programs' against the ranks.
    "RAY_memory_monitor_refresh_ms": "0",
    # Pictures that overflow the object store go through a file. Waiting first would stall streams.
    "RAY_oom_grace_period_s": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Workers then stay in the raylet's process group, and end with it.
    "RAY_process_group_cleanup_enabled": "0",
    # Nothing reads Ray's own records, and keeping them takes time from every round.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
}
_PRIVATE_SETTINGS = {
    # Giving up on the only node could not help, and the server may just have been suspended.
    "RAY_health_check_failure_threshold": str(10**9),
}


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(flag: str, text: str) -> Address:
    match = _ADDRESS.fullmatch(text)
    if not match or text == "auto":
        raise SetupError(f"{flag} must be HOST or HOST:PORT, not {text!r}")
    port = match["port"] or str(_DEFAULT_PORT)
    if len(port) > 5 or not 1 <= int(port) <= 65535:
        raise SetupError(f"{flag} needs a port from 1 to 65535, not {port}")
    return Address(match["ipv6"] or match["host"], int(port))


def check_cluster(options: ClusterOptions) -> None:
    if options.ray_address is not None and options.ray_head is not None:
        raise SetupError("--ray-address joins a cluster and --ray-head starts one; keep one")
    if options.ray_address is not None:
        parse_address("--ray-address", options.ray_address)
    elif options.ray_head is not None:
        parse_address("--ray-head", options.ray_head)
    elif options.hosts is not None:
        raise SetupError("--hosts needs a cluster; give --ray-head or --ray-address")
    if options.hosts is not None and options.hosts < 1:
        raise SetupError(f"--hosts must be at least 1, not {options.hosts}")
    for flag, seconds in (
        ("--step-timeout", options.step_timeout_seconds),
        ("--heartbeat-timeout", options.heartbeat_timeout_seconds),
    ):
        if not 1 <= seconds <= _MAX_SECONDS:
            raise SetupError(f"{flag} must be from 1 to {_MAX_SECONDS} seconds, not {seconds:g}")


def read_token() -> str:
    token, source = os.environ.get("RAY_AUTH_TOKEN"), "RAY_AUTH_TOKEN"
    if token is None and (path := os.environ.get("RAY_AUTH_TOKEN_PATH")):
        source = f"RAY_AUTH_TOKEN_PATH ({path})"
        try:
            token = Path(path).read_text(errors="replace")
        except OSError as error:
            raise SetupError(f"cannot read {source}: {error.strerror}") from error
    if token is None:
        raise SetupError(
            "a cluster needs a token: set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the same secret "
            "on every host, such as one from `openssl rand -hex 32`"
        )
    # The token travels in a header.
    if not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise SetupError(f"{source} must hold one word of printable ASCII")
    return token


def resolve(host: str) -> str:
    """Resolves a name, to an IPv4 address if it has one. Raises `OSError`."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(0, "not a valid name") from error
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def own_ip(flag: str, host: str) -> str:
    try:
        ip = resolve(host)
    except OSError as error:
        raise SetupError(f"{flag}: cannot resolve {host}: {error.strerror}") from error
    if ipaddress.ip_address(ip).is_unspecified:
        raise SetupError(f"{flag} must be the address at which other hosts reach this one")
    if not is_own(ip):
        raise SetupError(f"{flag}: {ip} is not an address of this host")
    return ip


def own_address(flag: str, text: str) -> Address:
    """Parses an address, and checks that a head could listen there."""
    given = parse_address(flag, text)
    address = Address(own_ip(flag, given.host), given.port)
    try:
        _bind(address)
    except OSError as error:
        raise SetupError(f"{flag}: cannot listen on {address}: {error.strerror}") from error
    return address


def is_own(ip: str) -> bool:
    try:
        _bind(Address(ip, 0))
    except OSError:
        return False
    return True


def _bind(address: Address) -> None:
    with socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((address.host, address.port))


@contextmanager
def ray_environment(token: str | None = None) -> Iterator[None]:
    """Sets Ray's variables. Without a token the cluster is private, and the user's are hidden."""
    original = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
    others = original if token else _PRIVATE_SETTINGS
    _set_ray_variables(others | _SETTINGS | {"RAY_AUTH_TOKEN": token or secrets.token_hex(32)})
    try:
        yield
    finally:
        _set_ray_variables(original)


def _set_ray_variables(variables: dict[str, str]) -> None:
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.update(variables)
