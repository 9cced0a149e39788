"""The addresses and sockets of the two ports, and the event loop that serves them.

HTTP connections are bounded at the socket, so that one counts from before its TLS handshake.
"""

import asyncio
import errno
import fcntl
import os
import resource
import socket
import struct
import termios
import threading
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import psutil

from truedraft_cluster.config import ListenOptions
from truedraft_cluster.protocol import limits
from truedraft_workers.utils.startup import SetupError

# By default a blocked write goes on only once a third of the send buffer, which is megabytes, has
# drained. With this low-water mark a slow reader's progress shows much sooner.
_UNSENT_BYTES = 2**17
_SPARE_FILES = 128

_T = TypeVar("_T")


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


class Connection(socket.socket):
    """An HTTP connection. Until a whole request has come, a newer one may take its place."""

    def __init__(self, listener: "Listener", accepted: socket.socket, peer: Any) -> None:
        super().__init__(fileno=accepted.detach())
        self._listener = listener
        self._ends = self.getsockname()[:2], peer[:2]
        self._timer: asyncio.TimerHandle | None = None
        listener.connections[self._ends] = self
        self._requests = 0
        self._expect_request()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Wraps a request from its headers on. The next one may begin before this one has ended."""
        self._stop_timer()
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            if not self._requests and self.fileno() >= 0:
                self._expect_request()

    def keep(self) -> None:
        """Call it once the whole request has come. The connection is then no longer idle."""
        self._stop_timer()
        self._listener.waiting.pop(self, None)

    def hang_up(self) -> None:
        self.keep()
        _shut_down(self)

    def close(self) -> None:
        self.keep()
        if self._listener.connections.get(self._ends) is self:
            del self._listener.connections[self._ends]
        super().close()

    def _expect_request(self) -> None:
        self._listener.waiting.pop(self, None)
        self._listener.waiting[self] = None
        self._timer = asyncio.get_running_loop().call_later(limits.IDLE_SECONDS, self._time_out)

    def _time_out(self) -> None:
        """A slow reader may still be taking the end of its answer from the buffers."""
        unsent = any(fcntl.ioctl(self, termios.TIOCOUTQ, bytes(4)))
        seconds = limits.SLOW_READER_SECONDS if unsent else 0
        self._timer = asyncio.get_running_loop().call_later(seconds, self.hang_up)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()


class Listener(socket.socket):
    def __init__(self, listening: socket.socket) -> None:
        super().__init__(fileno=listening.detach())
        self.connections: dict[tuple[Any, Any], Connection] = {}
        """The key is the server's address and the client's."""
        self.waiting: dict[Connection, None] = {}
        """The connections that have not sent a whole request, oldest first."""
        # Connections inherit both. asyncio sets the first only on sockets that name their protocol.
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)

    def accept(self) -> tuple[socket.socket, Any]:
        accepted, peer = super().accept()
        connection = Connection(self, accepted, peer)
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(self.connections) > min(limits.MAX_CONNECTIONS, files - _SPARE_FILES):
            next(iter(self.waiting)).hang_up()
        return connection, peer


def hang_up_on(peer: str, port: int) -> None:
    """Closes the connection of a gRPC client, as `context.peer()` names it. This blocks.

    gRPC for Python cannot cancel a call from the server's side, and keeps what it could not send.
    """
    _, _, address = peer.replace("%5B", "").replace("%5D", "").partition(":")
    for each in psutil.Process().net_connections("tcp"):
        if each.raddr and each.laddr.port == port:
            remote = f"{each.raddr.ip.removeprefix('::ffff:')}:{each.raddr.port}"
            if remote == address:
                with suppress(OSError), socket.socket(fileno=os.dup(each.fd)) as connection:
                    if connection.getpeername()[:2] == tuple(each.raddr):
                        _shut_down(connection)


def _shut_down(connection: socket.socket) -> None:
    """The socket's owner sees the end and closes it. The kernel then drops what is unsent."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.shutdown(socket.SHUT_RDWR)


class LoopThread:
    """An event loop beside the main thread, which stays free for start-up and signals.

    Leaving its block cancels whatever still runs on the loop.
    """

    def __init__(self) -> None:
        self._loop: Future[asyncio.AbstractEventLoop] = Future()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._idle()), name="front-door", daemon=True
        )

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._loop.result().call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    @contextmanager
    def within(self, manager: AbstractAsyncContextManager[_T]) -> Iterator[_T]:
        """Enters and leaves `manager` on the loop.

        It is not shown the block's exception: a `KeyboardInterrupt` there would stop the loop.
        """
        value = self.start(manager.__aenter__()).result()
        try:
            yield value
        finally:
            self.start(manager.__aexit__(None, None, None)).result()

    def start(self, awaitable: Awaitable[_T]) -> Future[_T]:
        async def run() -> _T:
            return await awaitable

        return asyncio.run_coroutine_threadsafe(run(), self._loop.result())

    async def _idle(self) -> None:
        self._loop.set_result(asyncio.get_running_loop())
        await self._stopping.wait()
