"""The course of a call that generates, whatever its protocol."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Protocol, TypeVar

from fastapi import Request
from starlette.types import Receive, Scope, Send

from truedraft_cluster.frontdoor.door import FrontDoor, Generation, Service
from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.http import wire
from truedraft_cluster.frontdoor.http.errors import refusal
from truedraft_cluster.frontdoor.http.fields import Body, Fields, read_object
from truedraft_cluster.frontdoor.http.parts import Part, merged, runnable, whole_choices
from truedraft_cluster.frontdoor.ignored import log_ignored
from truedraft_cluster.frontdoor.json_input import parse_json
from truedraft_cluster.frontdoor.request import GenerationRequest

_T = TypeVar("_T")

# Up to these, the work takes about a millisecond, and a thread would only add delay.
_SMALL_BODY_BYTES = 2**14
_SMALL_SIZE = 2**12

_WRITE_BYTES = 2**18


class Reply(Protocol):
    """Writes one call's answer. Its methods may run on any thread, but never at once."""

    def size(self, part: Part) -> int:
        """Roughly how many values the part's events have."""

    def events(self, part: Part) -> list[wire.Json]: ...

    def last_events(self) -> list[wire.Json]: ...

    def whole(self, choices: Sequence[Part]) -> object: ...


@dataclass(frozen=True)
class Call:
    requests: Sequence[GenerationRequest]
    """One for each prompt. Here `max_tokens` may be 0."""
    stream: bool
    reply: Callable[[Service, Sequence[Generation]], Reply]


async def read_body(request: Request, read: Callable[[Fields], _T]) -> Body[_T]:
    body = await request.body()

    def parse() -> Body[_T]:
        return read_object(parse_json(body, "the body"), read)

    parsed = await wire.run(parse, large=len(body) > _SMALL_BODY_BYTES)
    log_ignored(parsed.ignored)
    return parsed


class Endpoint:
    """An ASGI application, so that one task holds a request from its admission to its end."""

    def __init__(self, door: FrontDoor, read: Callable[[str, Fields], Call]) -> None:
        self._door = door
        self._read = read

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._door.service()
        body = await read_body(Request(scope, receive), partial(self._read, service.model_name))
        try:
            await _until_disconnected(_answer(service, body.value, send), receive)
        except InvalidRequestError as error:
            raise refusal(error, body.given) from None


async def _until_disconnected(work: Coroutine[None, None, None], receive: Receive) -> None:
    async def cancel_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        working.cancel()

    working = asyncio.create_task(work)
    watching = asyncio.create_task(cancel_on_disconnect())
    try:
        await asyncio.wait([working])
    finally:
        watching.cancel()
        working.cancel()
    if not working.cancelled():
        working.result()


async def _answer(service: Service, call: Call, send: Send) -> None:
    async with (
        service.generate_all([runnable(request) for request in call.requests]) as generations,
        merged(call.requests, generations) as parts,
    ):
        reply = call.reply(service, generations)
        await (_stream if call.stream else _respond)(reply, parts, send)


async def _stream(reply: Reply, parts: AsyncIterator[Part], send: Send) -> None:
    await send(wire.STREAM_START)
    async for part in parts:
        if events := await _events(reply, part):
            await _write(events, send)
    last = wire.encode_events(reply.last_events()) + wire.END_OF_STREAM
    await send(wire.body_part(last, more=False))


async def _events(reply: Reply, part: Part) -> bytes:
    large = reply.size(part) > _SMALL_SIZE
    return await wire.run(lambda: wire.encode_events(reply.events(part), large), large)


async def _respond(reply: Reply, arriving: AsyncIterator[Part], send: Send) -> None:
    parts, size = [], 0
    async for part in arriving:
        parts.append(part)
        size += reply.size(part)
    large = size > _SMALL_SIZE
    body = await wire.run(lambda: wire.encode(reply.whole(whole_choices(parts)), large), large)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": HTTPStatus.OK, "headers": headers})
    await _write(body, send)
    await send(wire.body_part(b"", more=False))


async def _write(data: bytes, send: Send) -> None:
    for start in range(0, len(data), _WRITE_BYTES):
        await send(wire.body_part(data[start : start + _WRITE_BYTES], more=True))
        # Sending waits only for a slow reader. Others need a turn while a fast one catches up.
        await asyncio.sleep(0)
