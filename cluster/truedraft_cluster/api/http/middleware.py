"""What surrounds every route: who may call, how long they may take, and how failures are sent."""

import asyncio
import time
from contextlib import suppress
from http import HTTPStatus

from fastapi import Response
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from truedraft_cluster.api.auth import Access
from truedraft_cluster.api.http.endpoint import body_part
from truedraft_cluster.api.http.errors import HttpError, as_http_error, speaks_anthropic
from truedraft_cluster.api.http.streams import Stream, encode
from truedraft_cluster.api.listeners import Connection, Listener
from truedraft_cluster.frontend.memory import Account
from truedraft_cluster.frontend.state import ServerState
from truedraft_cluster.protocol import limits
from truedraft_cluster.protocol.errors import StalledError

_PROBES = ("/health", "/live", "/metrics")
_LINGER_SECONDS = 5
# An upload that takes over `STALL_SECONDS` for this much counts as stalled.
_PROGRESS_BYTES = 2**15


class Guard:
    """ASGI middleware. It puts the call's `Account` in the scope, where the routes find it."""

    def __init__(
        self, app: ASGIApp, paths: set[str], state: ServerState, access: Access, listener: Listener
    ) -> None:
        self._app = app
        self._paths = paths
        self._state = state
        self._access = access
        self._listener = listener
        self._with_cors = CORSMiddleware(
            self._serve,
            allow_origins=access.listen.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "x-should-retry"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = self._listener.connections.get((scope["server"], scope["client"]))
        if connection is None:  # The client has left already.
            await Response(status_code=HTTPStatus.BAD_REQUEST)(scope, receive, send)
            return
        headers = Headers(scope=scope)
        shared = self._access.shares_with(headers.get("origin"))
        scope["connection"] = connection
        cors = shared and self._access.knows_host(headers.get("host"))
        with connection.serving():
            await (self._with_cors if cors else self._serve)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        exchange = _Exchange(headers, receive, send, scope["connection"])
        try:
            tenant = self._access.admit(headers, path in _PROBES, headers.get("host"))
            _check_size(int(headers.get("content-length", 0)))
            account = scope["account"] = Account(self._state.memory, tenant)
            async with account:
                exchange.account = account
                await self._app(scope, exchange.receive, exchange.send)
            return
        except ClientDisconnect:
            return
        except Exception as error:
            failure, stalled = as_http_error(error), isinstance(error, StalledError)
            route = path if path in self._paths else "an HTTP request"
            self._state.refusals.write(route, int(failure.status), failure)
        # A client that has stopped reading would never get the error, so it is only hung up on.
        with suppress(StalledError):
            if not (stalled and exchange.responding):
                async with Account(self._state.memory) as exchange.account:
                    if await exchange.fail(failure, speaks_anthropic(path, headers)):
                        return
        await exchange.hang_up()


class _Exchange:
    """One request and its response, watched for how far each has got."""

    account: Account

    def __init__(
        self, headers: Headers, receive: Receive, send: Send, connection: Connection
    ) -> None:
        self._receive = receive
        self._send = send
        self._connection = connection
        self._body_bytes = 0
        self._more_body = (
            "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        )
        self._seconds_left = limits.UPLOAD_SECONDS
        self._progressed_at = time.monotonic()
        self._stream: Stream | None = None
        self.responding = False

    async def receive(self) -> Message:
        if not self._more_body:
            return await self._receive()
        started_at = time.monotonic()
        with self.account.waiting(
            self._seconds_left, "the body stopped arriving", self._progressed_at
        ):
            message = await self._next_message()
        size, now = len(message.get("body", b"")), time.monotonic()
        earned = size / limits.MIN_UPLOAD_RATE - (now - started_at)
        self._seconds_left = min(self._seconds_left + earned, limits.UPLOAD_SECONDS)
        if self._body_bytes % _PROGRESS_BYTES + size >= _PROGRESS_BYTES:
            self._progressed_at = now
        self._body_bytes += size
        _check_size(self._body_bytes)
        self.account.take(self.account.memory.uploads, size)
        return message

    async def send(self, message: Message) -> None:
        if not self.responding:
            self.responding, self._stream = True, message.pop("stream", None)
        with self.account.sending(limits.READER_SECONDS):
            await self._send({**message})  # A copy, because CORS adds its headers in place.

    async def fail(self, error: HttpError, as_anthropic: bool) -> bool:
        """Whether the client could be told. In the middle of a unary answer it cannot."""
        if self.responding:
            if self._stream:
                await self.send(body_part(self._stream.failure(error), more=False))
            return self._stream is not None
        body = encode(error.anthropic_body() if as_anthropic else error.body())
        closing = {"Connection": "close"} if self._more_body else {}
        response = Response(body, error.status, {**error.headers, **closing}, "application/json")
        await self.send(
            {"type": "http.response.start", "status": error.status, "headers": response.raw_headers}
        )
        await self.send(body_part(body, more=True))
        await self._discard_body()
        await self.send(body_part(b"", more=False))
        return True

    async def hang_up(self) -> None:
        """Waits for uvicorn to notice, or it would log the unfinished response as our fault."""
        self._connection.hang_up()
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def _next_message(self) -> Message:
        message = await self._receive()
        self._more_body = message.get("more_body", False)
        if not self._more_body:
            self._connection.keep()
        return message

    async def _discard_body(self) -> None:
        """Most clients write all before they read. Closing on them would hide the refusal."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while self._more_body:
                    await self._next_message()


def _check_size(body_bytes: int) -> None:
    if body_bytes > limits.MAX_BODY_BYTES:
        raise HttpError(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"the body is over the limit of {limits.MAX_BODY_BYTES // 2**20} MiB",
            code="request_too_large",
            loggable="the body is too large",
        )
