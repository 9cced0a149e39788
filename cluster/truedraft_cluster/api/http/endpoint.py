"""The course of a call that generates, whatever its protocol.

The deltas of all the prompts in a call, as one sequence.
"""

import asyncio
import io
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from itertools import accumulate
from typing import Protocol, TypeVar

from fastapi import Request
from starlette.types import Receive, Scope, Send

from truedraft_cluster.api.http import errors
from truedraft_cluster.api.http.body import Body, Fields, read_object
from truedraft_cluster.api.http.errors import refusal
from truedraft_cluster.frontend import executors
from truedraft_cluster.frontend.memory import UPDATE_BYTES, Account, weigh, weigh_update
from truedraft_cluster.frontend.service import FrontDoor, Generation, Service
from truedraft_cluster.protocol.errors import InvalidRequestError, log_ignored
from truedraft_cluster.protocol.json_input import parse_json
from truedraft_cluster.protocol.outputs import Delta, ToolCallDelta, join_deltas
from truedraft_cluster.protocol.request import GenerationRequest
from truedraft_workers.protocol.plan import Logprob

# A logprob takes about as long to write as this many token ids.
_LOGPROB_SIZE = 8


@dataclass(frozen=True, slots=True)
class Part:
    prompt: int
    index: int
    """Of the choice, among all those of the call."""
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


def runnable(request: GenerationRequest) -> GenerationRequest:
    """Scoring a prompt takes a run of one token, which `merged` then leaves out."""
    return replace(request, max_tokens=1) if request.max_tokens == 0 else request


@asynccontextmanager
async def merged(
    requests: Sequence[GenerationRequest],
    generations: Sequence[Generation],
    hold: Callable[[int], None],
) -> AsyncIterator[AsyncIterator[Part]]:
    """Yields the parts as they arrive. They end with the last choice, or with the first error.

    `hold` is told how many bytes begin to wait here, or cease to.
    """
    inbox: asyncio.Queue[Part | Exception] = asyncio.Queue()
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

    async def read() -> AsyncIterator[Part]:
        unfinished = starts[-1]
        while unfinished:
            part = await inbox.get()
            if isinstance(part, Exception):
                raise part
            waiting[part.index] -= 1
            hold(-_weigh(part))
            unfinished -= part.delta.update.finish is not None
            yield replace(part, overtaken=True) if waiting[part.index] else part

    tasks = [asyncio.create_task(forward(prompt)) for prompt in range(len(generations))]
    try:
        yield read()
    finally:
        for task in tasks:
            task.cancel()
        while not inbox.empty():  # Or they would stay until the collector found them.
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
            if delta.choice != 0:  # Only choice 0 brings them, so the others wait for it.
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


def whole_choices(parts: Sequence[Part]) -> list[Part]:
    """One part for each choice, in order, so that the code for streams writes unary answers too."""
    choices: dict[int, list[Part]] = {}
    for part in parts:
        choices.setdefault(part.index, []).append(part)
    return [
        replace(own[0], delta=_join([part.delta for part in own]), overtaken=False)
        for _, own in sorted(choices.items())
    ]


def _join(deltas: Sequence[Delta]) -> Delta:
    choice = join_deltas(deltas)
    update = replace(
        deltas[-1].update,
        token_ids=choice.token_ids,
        text=choice.text,
        pieces=tuple(piece for delta in deltas for piece in delta.update.pieces),
        logprobs=choice.logprobs,
        prompt_logprobs=choice.prompt_logprobs,
    )
    calls = tuple(
        ToolCallDelta(index, call.arguments, call.id, call.name)
        for index, call in enumerate(choice.tool_calls)
    )
    return Delta(
        choice.index, update, choice.content, choice.reasoning, calls, choice.reasoning_tokens
    )


_T = TypeVar("_T")

# Up to this, the work takes about a millisecond, and a thread would only add delay.
_SMALL_SIZE = 2**12

_WRITE_BYTES = 2**16


class Reply(Protocol):
    """Writes one call's answer. Its methods may run on any thread, but never at once."""

    def size(self, part: Part) -> int:
        """Roughly how many values the part's events have."""

    def events(self, part: Part) -> list[errors.Json]: ...

    def last_events(self) -> list[errors.Json]: ...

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
        return body, weigh(body.value) if len(data) > executors.INLINE_BYTES else 0

    body, size = await executors.parse(len(data), parse)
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
        await self.send(errors.STREAM_START)
        async for part in parts:
            if self.cumulative:
                self.account.hold_output(weigh_update(part.delta.update) - UPDATE_BYTES)
            await self._write(await _events(reply, part))
        last = errors.encode_events(reply.last_events()) + errors.END_OF_STREAM
        await self.send(errors.body_part(last, more=False))

    async def _respond(self, body: bytes) -> None:
        self.account.release(self.account.memory.answers)  # Only the bytes are left of it.
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self.send(
            {"type": "http.response.start", "status": HTTPStatus.OK, "headers": headers}
        )
        await self._write(body)
        await self.send(errors.body_part(b"", more=False))

    async def _write(self, data: bytes) -> None:
        self.account.hold_output(len(data))
        for start in range(0, len(data), _WRITE_BYTES):
            await self.send(errors.body_part(data[start : start + _WRITE_BYTES], more=True))
            # Sending waits only for a slow reader. Others need a turn while a fast one catches up.
            await asyncio.sleep(0)
        self.account.hold_output(-len(data))


async def _events(reply: Reply, part: Part) -> bytes:
    large = reply.size(part) > _SMALL_SIZE
    return await executors.write(lambda: errors.encode_events(reply.events(part), large), large)


async def _whole(reply: Reply, arriving: AsyncIterator[Part]) -> bytes:
    parts, size = [], 0
    async for part in arriving:
        parts.append(part)
        size += reply.size(part)
    large = size > _SMALL_SIZE
    return await executors.write(
        lambda: errors.encode(reply.whole(whole_choices(parts)), large), large
    )
