"""Bounds the HTTP port's connections, and hangs up on clients of either port.

It works on sockets, so that a connection counts from before its TLS handshake.
"""

import asyncio
import fcntl
import os
import resource
import socket
import struct
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from truedraft_cluster.frontdoor import limits

# A write then ends as soon as the client has taken this much, and not a third of a buffer of MiBs.
_UNSENT_BYTES = 2**17
_SPARE_FILES = 128


class Connection(socket.socket):
    """An HTTP client's. Until a whole request has come, it may have to give way to a newer one."""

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
        """From a request's headers on. The next request may begin before this one has wound up."""
        self._stop_timer()
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            if not self._requests and self.fileno() >= 0:
                self._expect_request()

    def keep(self) -> None:
        """The request has all come."""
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
        """By the server's address and the client's."""
        self.waiting: dict[Connection, None] = {}
        """Those without a whole request, oldest first."""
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
    """For a gRPC client, as `context.peer()` names it. Blocks.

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
    """Its owner sees the end and closes it. The kernel then drops what is unsent."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.shutdown(socket.SHUT_RDWR)
