"""The course of a call that generates, whatever its protocol."""

import asyncio
import io
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from typing import Protocol, TypeVar

from fastapi import Request
from starlette.types import Receive, Scope, Send

from truedraft_cluster.frontdoor import lanes
from truedraft_cluster.frontdoor.door import FrontDoor, Generation, Service
from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.http import wire
from truedraft_cluster.frontdoor.http.errors import refusal
from truedraft_cluster.frontdoor.http.fields import Body, Fields, read_object
from truedraft_cluster.frontdoor.http.parts import Part, merged, runnable, whole_choices
from truedraft_cluster.frontdoor.ignored import log_ignored
from truedraft_cluster.frontdoor.json_input import parse_json
from truedraft_cluster.frontdoor.memory import UPDATE_BYTES, Account, weigh, weigh_update
from truedraft_cluster.frontdoor.request import GenerationRequest

_T = TypeVar("_T")

# Up to this, the work takes about a millisecond, and a thread would only add delay.
_SMALL_SIZE = 2**12

_WRITE_BYTES = 2**16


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
    # Not `request.body()`, which keeps the bytes for as long as the request lives.
    received = io.BytesIO()
    async for chunk in request.stream():
        received.write(chunk)
    data = received.getvalue()

    def parse() -> tuple[Body[_T], int]:
        body = read_object(parse_json(data, "the body"), read)
        return body, weigh(body.value) if len(data) > lanes.INLINE_BYTES else 0

    body, size = await lanes.parse(len(data), parse)
    account: Account = request.scope["account"]
    account.release(account.memory.uploads)
    account.take(account.memory.requests, size)
    log_ignored(body.ignored)
    return replace(body, ignored=())


class Endpoint:
    """An ASGI application, so that one task holds a request from its admission to its end.

    If its streams are `cumulative`, each event repeats what came before, so all of that is kept.
    """

    def __init__(
        self, door: FrontDoor, read: Callable[[str, Fields], Call], cumulative: bool = False
    ) -> None:
        self._door = door
        self._read = read
        self._cumulative = cumulative

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._door.service()
        body = await read_body(Request(scope, receive), partial(self._read, service.model_name))
        writer = _Writer(send, scope["account"], self._cumulative)
        try:
            await _until_disconnected(writer.answer(service, body.value), receive)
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


@dataclass(frozen=True)
class _Writer:
    send: Send
    account: Account
    cumulative: bool

    async def answer(self, service: Service, call: Call) -> None:
        requests = [runnable(request) for request in call.requests]
        # A unary answer has been counted already, and stays so until it is written.
        hold = self.account.hold_output if call.stream else lambda _: None
        async with (
            service.generate_all(requests, self.account, call.stream) as generations,
            merged(call.requests, generations, hold) as parts,
        ):
            if call.stream:
                await self._stream(call.reply(service, generations), parts)
            else:
                await self._respond(await _whole(call.reply(service, generations), parts))

    async def _stream(self, reply: Reply, parts: AsyncIterator[Part]) -> None:
        await self.send(wire.STREAM_START)
        async for part in parts:
            if self.cumulative:
                self.account.hold_output(weigh_update(part.delta.update) - UPDATE_BYTES)
            await self._write(await _events(reply, part))
        last = wire.encode_events(reply.last_events()) + wire.END_OF_STREAM
        await self.send(wire.body_part(last, more=False))

    async def _respond(self, body: bytes) -> None:
        self.account.release(self.account.memory.answers)  # Only the bytes are left of it.
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self.send(
            {"type": "http.response.start", "status": HTTPStatus.OK, "headers": headers}
        )
        await self._write(body)
        await self.send(wire.body_part(b"", more=False))

    async def _write(self, data: bytes) -> None:
        self.account.hold_output(len(data))
        for start in range(0, len(data), _WRITE_BYTES):
            await self.send(wire.body_part(data[start : start + _WRITE_BYTES], more=True))
            # Sending waits only for a slow reader. Others need a turn while a fast one catches up.
            await asyncio.sleep(0)
        self.account.hold_output(-len(data))


async def _events(reply: Reply, part: Part) -> bytes:
    large = reply.size(part) > _SMALL_SIZE
    return await lanes.write(lambda: wire.encode_events(reply.events(part), large), large)


async def _whole(reply: Reply, arriving: AsyncIterator[Part]) -> bytes:
    parts, size = [], 0
    async for part in arriving:
        parts.append(part)
        size += reply.size(part)
    large = size > _SMALL_SIZE
    return await lanes.write(lambda: wire.encode(reply.whole(whole_choices(parts)), large), large)
