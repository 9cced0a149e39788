"""What surrounds every route: the API key, the limit on bodies, and the reporting of failures."""

import asyncio
from contextlib import suppress
from http import HTTPStatus

from fastapi import Response
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from truedraft_cluster.frontdoor.http import wire
from truedraft_cluster.frontdoor.http.errors import HttpError, as_http_error
from truedraft_cluster.frontdoor.limits import MAX_BODY_BYTES
from truedraft_cluster.frontdoor.security import is_authorized

_OPEN_PATHS = ("/health", "/live", "/metrics")
_LINGER_SECONDS = 5


class Guard:
    def __init__(self, app: ASGIApp, api_keys: tuple[str, ...]) -> None:
        self._app = app
        self._api_keys = api_keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        exchange = _Exchange(headers, receive, send)
        try:
            self._admit(scope["path"], headers)
            await self._app(scope, exchange.receive, exchange.send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await exchange.fail(as_http_error(error))

    def _admit(self, path: str, headers: Headers) -> None:
        if not (path in _OPEN_PATHS or is_authorized(headers.get("authorization"), self._api_keys)):
            raise HttpError(
                HTTPStatus.UNAUTHORIZED,
                "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        _check_size(int(headers.get("content-length", 0)))


class _Exchange:
    """One request and its response, watched for how far each has got."""

    def __init__(self, headers: Headers, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._body_bytes = 0
        self._more_body = (
            "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        )
        self._responding = False

    async def receive(self) -> Message:
        message = await self._next_message()
        self._body_bytes += len(message.get("body", b""))
        _check_size(self._body_bytes)
        return message

    async def send(self, message: Message) -> None:
        self._responding = True
        await self._send(message)

    async def fail(self, error: HttpError) -> None:
        if self._responding:  # Only a stream can fail after it has begun.
            last = wire.encode_events([error.body()]) + wire.END_OF_STREAM
            await self._send(wire.body_part(last, more=False))
            return
        body = wire.encode(error.body())
        closing = {"Connection": "close"} if self._more_body else {}
        response = Response(body, error.status, {**error.headers, **closing}, "application/json")
        await self._send(
            {"type": "http.response.start", "status": error.status, "headers": response.raw_headers}
        )
        await self._send(wire.body_part(body, more=True))
        await self._discard_body()
        await self._send(wire.body_part(b"", more=False))

    async def _next_message(self) -> Message:
        message = await self._receive()
        self._more_body = message.get("more_body", False)
        return message

    async def _discard_body(self) -> None:
        """Most clients write all before they read. Closing on them would hide the refusal."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while self._more_body:
                    await self._next_message()


def _check_size(body_bytes: int) -> None:
    if body_bytes > MAX_BODY_BYTES:
        raise HttpError(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB",
            code="request_too_large",
        )
