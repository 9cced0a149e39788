"""Handles a request to any route that generates, in any of the APIs or "dialects".

A dialect supplies a `CallBody`, which turns a body into requests, and a `Reply`, which turns their
output into JSON. This module reads the body, runs the requests, and writes that JSON out, whole or
as server-sent events.
"""

import asyncio
import io
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from http import HTTPStatus
from itertools import accumulate
from typing import Protocol, TypeVar

from fastapi import Request
from starlette.types import Message, Receive, Scope, Send

from truedraft_cluster.api.http import streams
from truedraft_cluster.api.http.body import Fields, read_fields
from truedraft_cluster.api.http.errors import naming_fields
from truedraft_cluster.api.http.options import Options
from truedraft_cluster.api.http.streams import Stream, encode
from truedraft_cluster.frontend import executors
from truedraft_cluster.frontend.memory import UPDATE_BYTES, Account, weigh, weigh_update
from truedraft_cluster.frontend.service import Generation, Service
from truedraft_cluster.frontend.state import ServerState
from truedraft_cluster.protocol.errors import log_ignored
from truedraft_cluster.protocol.json_input import parse_json
from truedraft_cluster.protocol.outputs import Delta, join_deltas
from truedraft_cluster.protocol.request import GenerationRequest
from truedraft_workers.protocol.plan import Logprob

_STREAM_START: Message = {
    "type": "http.response.start",
    "status": 200,
    "headers": [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"cache-control", b"no-cache"),
        # Otherwise nginx holds events back until it has a buffer full.
        (b"x-accel-buffering", b"no"),
    ],
}

# A logprob and an empty choice take about as long to write as this many token ids.
_LOGPROB_SIZE = 8
_CHOICE_SIZE = 64
# Up to this size, writing takes about a millisecond, and a thread would only add delay.
_SMALL_SIZE = 2**12
_WRITE_BYTES = 2**16

_T = TypeVar("_T")
_Fields = TypeVar("_Fields", bound=Fields)

Json = streams.Json


@dataclass(frozen=True, slots=True)
class Part:
    """A delta, with its place in a call that may have several prompts."""

    prompt: int
    index: int
    """The choice's index among all those of the call."""
    delta: Delta
    first: bool
    """The first part of every choice has the prompt's logprobs, if they were asked for."""
    overtaken: bool = False
    """Whether the choice's next part is already waiting."""

    @property
    def size(self) -> int:
        """Roughly how many values it takes to write."""
        update = self.delta.update
        scored = (logprobs for logprobs in (update.logprobs, update.prompt_logprobs) if logprobs)
        entries = sum(len(logprobs) * (1 + len(logprobs[0].top)) for logprobs in scored)
        return len(update.token_ids) + _LOGPROB_SIZE * entries


class Reply(Protocol):
    """Writes one call's answer. Its methods may run on any thread, but never at once.

    Its events are framed as a plain `Stream`, unless it is a `Stream` itself.
    """

    def size(self, part: Part) -> int:
        """Roughly how many values the part's events have."""

    def events(self, part: Part) -> list[Json]: ...

    def last_events(self) -> list[Json]: ...

    def whole(self, choices: Sequence[Part]) -> object: ...


@dataclass(frozen=True)
class Call:
    requests: Sequence[GenerationRequest]
    """One for each prompt. A `max_tokens` of 0 only scores the prompt."""
    stream: bool
    paths: Mapping[str, str]
    """Where the body has each field of the requests, so that a refusal can name it."""
    reply: Callable[[Service, Sequence[Generation]], Reply]
    cumulative: bool = False
    """Whether each event repeats what came before, so that all of it stays in memory."""


class CallBody(Options):
    @abstractmethod
    def to_call(self, model_name: str) -> Call:
        """Refuses with `FieldError` or `HttpError`."""


class GenerationRoute:
    """An ASGI application, so that one task holds a request from its admission to its end."""

    def __init__(self, state: ServerState, body: type[CallBody]) -> None:
        self._state = state
        self._body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, request = self._state.service(), Request(scope, receive)
        call = await read_body(request, self._body, lambda body: body.to_call(service.model_name))
        await answer(service, call, scope, receive, send)


async def answer(service: Service, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
    with naming_fields(call.paths):
        await _until_disconnected(_Writer(send, scope["account"], call).answer(service), receive)


async def start_stream(send: Send, stream: Stream) -> None:
    """From here on, the guard reports a failure in the stream's own way."""
    await send({**_STREAM_START, "stream": stream})


async def read_body(request: Request, model: type[_Fields], convert: Callable[[_Fields], _T]) -> _T:
    """`convert` must return plain values, because the fields of a model cannot be weighed."""
    # `request.body()` would keep the bytes for as long as the request lives.
    received = io.BytesIO()
    async for chunk in request.stream():
        received.write(chunk)
    data = received.getvalue()

    def parse() -> tuple[_T, set[str], int]:
        value, ignored = read_fields(parse_json(data, "the body"), model, convert)
        return value, ignored, weigh(value) if len(data) > executors.INLINE_BYTES else 0

    value, ignored, size = await executors.parse(len(data), parse)
    account: Account = request.scope["account"]
    account.release(account.memory.uploads)
    account.take(account.memory.requests, size)
    log_ignored(ignored)
    return value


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
    call: Call

    async def answer(self, service: Service) -> None:
        call = self.call
        requests = [_runnable(request) for request in call.requests]
        # A unary answer has been counted already, and stays so until it is written.
        hold = self.account.hold_output if call.stream else lambda _: None
        async with (
            service.generate_all(requests, self.account, call.stream) as generations,
            _merged(call, generations, hold) as parts,
        ):
            if call.stream:
                await self._stream(call.reply(service, generations), parts)
            else:
                await self._respond(await _whole(call.reply(service, generations), parts))

    async def _stream(self, reply: Reply, parts: AsyncIterator[Part | None]) -> None:
        stream = reply if isinstance(reply, Stream) else Stream()
        await start_stream(self.send, stream)
        await self._write(stream.opening())
        silent = True
        async for part in parts:
            if part is None:
                if silent:
                    await self._write(stream.keep_alive())
                silent = True
                continue
            if self.call.cumulative:
                self.account.hold_output(weigh_update(part.delta.update) - UPDATE_BYTES)
            # A part may have no events, as when the parser holds back a tool call.
            if events := await _events(stream, reply, part):
                silent = False
                await self._write(events)
        last = stream.frame(reply.last_events()) + stream.ending()
        await self.send(body_part(last, more=False))

    async def _respond(self, body: bytes) -> None:
        self.account.release(self.account.memory.answers)  # Only the bytes are left of it.
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self.send(
            {"type": "http.response.start", "status": HTTPStatus.OK, "headers": headers}
        )
        await self._write(body)
        await self.send(body_part(b"", more=False))

    async def _write(self, data: bytes) -> None:
        self.account.hold_output(len(data))
        for start in range(0, len(data), _WRITE_BYTES):
            await self.send(body_part(data[start : start + _WRITE_BYTES], more=True))
            # Sending waits only for a slow reader. Others need a turn while a fast one catches up.
            await asyncio.sleep(0)
        self.account.hold_output(-len(data))


async def _events(stream: Stream, reply: Reply, part: Part) -> bytes:
    large = reply.size(part) > _SMALL_SIZE
    return await executors.write(lambda: stream.frame(reply.events(part), large), large)


async def _whole(reply: Reply, arriving: AsyncIterator[Part | None]) -> bytes:
    parts, size = [], 0
    async for part in arriving:
        assert part is not None, "only a stream has ticks"
        parts.append(part)
        size += reply.size(part) + (_CHOICE_SIZE if part.first else 0)
    large = size > _SMALL_SIZE
    return await executors.write(lambda: encode(reply.whole(_whole_choices(parts)), large), large)


def _runnable(request: GenerationRequest) -> GenerationRequest:
    """Scoring a prompt takes a run of one token, which `_Numbering` then leaves out."""
    return replace(request, max_tokens=1) if request.max_tokens == 0 else request


@asynccontextmanager
async def _merged(
    call: Call, generations: Sequence[Generation], hold: Callable[[int], None]
) -> AsyncIterator[AsyncIterator[Part | None]]:
    """Yields the parts as they arrive. They end with the last choice, or with the first error.

    A stream also gets a tick, which is None, whenever a keep-alive may be due.
    `hold` is told the bytes of each part that is queued here, and minus that when it leaves.
    """
    requests = call.requests
    inbox: asyncio.Queue[Part | Exception | None] = asyncio.Queue()
    waiting: Counter[int] = Counter()
    starts = list(accumulate((request.n for request in requests), initial=0))

    async def forward(prompt: int) -> None:
        numbering = _Numbering(prompt, starts[prompt], requests[prompt])
        try:
            async for delta in generations[prompt].deltas:
                for part in numbering.push(delta):
                    waiting[part.index] += 1
                    hold(_weigh(part))
                    inbox.put_nowait(part)
        except Exception as error:
            inbox.put_nowait(error)

    async def start() -> None:
        async for prompt in executors.in_turns(range(len(generations))):
            tasks.append(asyncio.create_task(forward(prompt)))

    async def tick() -> None:
        while True:
            await asyncio.sleep(streams.KEEP_ALIVE_SECONDS)
            inbox.put_nowait(None)

    async def read() -> AsyncIterator[Part | None]:
        unfinished = starts[-1]
        while unfinished:
            part = await inbox.get()
            if isinstance(part, Exception):
                raise part
            if part is None:
                yield None
                continue
            waiting[part.index] -= 1
            hold(-_weigh(part))
            unfinished -= part.delta.update.finish is not None
            yield replace(part, overtaken=True) if waiting[part.index] else part

    tasks = [asyncio.create_task(start())]
    if call.stream:
        tasks.append(asyncio.create_task(tick()))
    try:
        yield read()
    finally:
        for task in tasks:
            task.cancel()
        while not inbox.empty():  # Otherwise the parts would wait for the garbage collector.
            inbox.get_nowait()


def _weigh(part: Part) -> int:
    update = part.delta.update
    shares_prompt = part.first and part.delta.choice
    return weigh_update(replace(update, prompt_logprobs=()) if shares_prompt else update)


class _Numbering:
    """Makes one prompt's deltas into parts."""

    def __init__(self, prompt: int, first_index: int, request: GenerationRequest) -> None:
        self._prompt = prompt
        self._first_index = first_index
        self._scores_only = request.max_tokens == 0
        self._prompt_logprobs: tuple[Logprob, ...] | None = (
            () if request.prompt_logprobs is None else None
        )
        self._held: list[Delta] = []
        self._started: set[int] = set()

    def push(self, delta: Delta) -> Iterator[Part]:
        if not (delta.update.token_ids or delta.update.text or delta.update.finish):
            return
        self._held.append(_without_output(delta) if self._scores_only else delta)
        if self._prompt_logprobs is None:
            if delta.choice != 0:  # Only choice 0 has the prompt's logprobs, so others wait.
                return
            self._prompt_logprobs = delta.update.prompt_logprobs
        held, self._held = self._held, []
        for each in held:
            first = each.choice not in self._started
            if first:
                self._started.add(each.choice)
                update = replace(each.update, prompt_logprobs=self._prompt_logprobs)
                each = replace(each, update=update)
            yield Part(self._prompt, self._first_index + each.choice, each, first)


def _without_output(delta: Delta) -> Delta:
    finish = delta.update.finish
    if finish is not None and finish.reason != "abort":
        finish = replace(finish, reason="length", completion_tokens=0, matched_stop=None)
    update = replace(delta.update, token_ids=(), text="", pieces=(), logprobs=(), finish=finish)
    return Delta(delta.choice, update, content="")


def _whole_choices(parts: Sequence[Part]) -> list[Part]:
    """One part for each choice, in order, so that the code for streams writes unary answers too."""
    choices: dict[int, list[Part]] = {}
    for part in parts:
        choices.setdefault(part.index, []).append(part)
    return [
        replace(own[0], delta=join_deltas([part.delta for part in own]), overtaken=False)
        for _, own in sorted(choices.items())
    ]


def body_part(data: bytes, more: bool) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}
