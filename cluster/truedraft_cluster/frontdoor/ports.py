"""Where the server listens."""

import errno
import os
import socket
from dataclasses import dataclass

from truedraft_cluster.options import ListenOptions
from truedraft_workers.errors import SetupError


@dataclass(frozen=True)
class Endpoint:
    ip: str
    port: int

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if self._is_ipv6 else f"{self.ip}:{self.port}"

    @property
    def _is_ipv6(self) -> bool:
        return ":" in self.ip

    def listen(self, protocol: str) -> socket.socket:
        try:
            return socket.create_server(
                (self.ip, self.port),
                family=socket.AF_INET6 if self._is_ipv6 else socket.AF_INET,
                # As gRPC does, take IPv4 clients too on the IPv6 wildcard.
                dualstack_ipv6=self.ip == "::" and socket.has_dualstack_ipv6(),
            )
        except OSError as error:
            raise SetupError(f"cannot listen for {protocol} on {self}: {_cause(error)}") from None


def resolve_endpoints(listen: ListenOptions) -> tuple[Endpoint, Endpoint]:
    """The gRPC and HTTP endpoints.

    Both get one IP address: given a name with several, gRPC would settle for those that are free.
    """
    for protocol, port in (("gRPC", listen.grpc_port), ("HTTP", listen.http_port)):
        if not 0 <= port < 2**16:
            raise SetupError(f"the {protocol} port must be from 0 to 65535, not {port}")
    if listen.grpc_port == listen.http_port != 0:
        raise SetupError(f"gRPC and HTTP need different ports, but both have {listen.grpc_port}")
    ip = _resolve(listen.host)
    return Endpoint(ip, listen.grpc_port), Endpoint(ip, listen.http_port)


def _resolve(host: str) -> str:
    name = host[1:-1] if host.startswith("[") and host.endswith("]") else host
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        raise SetupError(f"cannot listen on {host!r}: not an IP address or a known name") from None
    # IPv4 first, so that `localhost` is where clients look by default.
    *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return str(address[0])


def _cause(error: OSError) -> str:
    match error.errno:
        case errno.EADDRINUSE:
            return "the port is already in use"
        case errno.EADDRNOTAVAIL:
            return "that is not an address of this machine"
        case None:
            return str(error)
        case code:
            return os.strerror(code).lower()
