"""What every transport calls.

A request in flight, as a transport reads it.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from transformers import PreTrainedTokenizerFast

from truedraft_cluster.config import ServiceOptions
from truedraft_cluster.engine import Engine
from truedraft_cluster.frontend.admission import Dispatcher, Ticket
from truedraft_cluster.frontend.executors import Budget, Executors
from truedraft_cluster.frontend.input_processor import (
    InputProcessor,
    Resolved,
    check_admissible,
    choose_seed,
)
from truedraft_cluster.frontend.memory import ID_BYTES, Account, Memory
from truedraft_cluster.frontend.resume import out_of_context
from truedraft_cluster.frontend.tokenizer import PromptEncoder, Vocabulary
from truedraft_cluster.protocol.errors import (
    InvalidRequestError,
    RefusalLog,
    UnavailableError,
    blaming,
)
from truedraft_cluster.protocol.limits import MAX_BATCH
from truedraft_cluster.protocol.outputs import Choice, Delta, join_deltas
from truedraft_cluster.protocol.request import Chat, GenerationRequest
from truedraft_cluster.replicas.pool import ReplicaPool
from truedraft_cluster.structured.detect import detect_formats
from truedraft_cluster.structured.grammar_check import GrammarChecker
from truedraft_workers.protocol.rank_config import RankInfo

_LONG_REPLAY_TOKENS = 1024
"""Parsing more than this at once would hold up the event loop."""


@dataclass(frozen=True, slots=True)
class Generation:
    id: str
    """The client's `request_id`, or else one that the server made. Either can abort it."""
    seed: int
    prompt_ids: tuple[int, ...]
    """Empty if the request was aborted before it had been tokenized."""
    rank: RankInfo
    """Says whose arithmetic gives the answer."""
    parsed: bool
    """Whether reasoning or tool calls are being split out of the text."""
    deltas: AsyncIterator[Delta]
    """Of all choices. It ends when all have finished, or raises a `RequestError`.

    A resumed choice starts with a replayed update, which its client has had already.
    """
    max_tokens: int = 0
    resume_key: str = ""
    """Empty if the answer cannot be resumed."""
    warnings: tuple[str, ...] = ()
    """What the request asked for and the answer is not held to."""

    async def choices(self) -> list[Choice]:
        """Waits for the whole answer, instead of iterating over `deltas`."""
        unfinished: dict[int, list[Delta]] = {}
        choices = []
        async for delta in self.deltas:
            unfinished.setdefault(delta.choice, []).append(delta)
            if delta.update.finish:
                choices.append(join_deltas(unfinished.pop(delta.choice)))
        return sorted(choices, key=lambda choice: choice.index)


def follow(ticket: Ticket, seed: int, resolved: Resolved | None, rank: RankInfo) -> Generation:
    """A request that was aborted early is not `resolved`."""
    if resolved is None:
        endings = (Delta(place, update, "") async for place, update in ticket.updates())
        return Generation(ticket.name, seed, (), rank, False, endings)
    first, deltas = resolved.choices[0], _deltas(ticket, seed, resolved)
    key = resolved.resume_key if rank.exact else ""
    return Generation(
        id=ticket.name,
        seed=seed,
        prompt_ids=first.prompt_ids,
        rank=rank,
        parsed=resolved.shape.parsed,
        deltas=deltas,
        max_tokens=resolved.max_tokens,
        resume_key=key,
        warnings=resolved.warnings,
    )


async def _deltas(ticket: Ticket, seed: int, resolved: Resolved) -> AsyncIterator[Delta]:
    # From the seed, so that the ids of tool calls repeat with a request, as all else does.
    parser = resolved.shape.parser(str(seed), resolved.skip_special_tokens)
    async for place, update in ticket.updates():
        request = resolved.choices[place]
        index, finish = request.sampling.choice, update.finish
        # Even a stop there may be one that the limit's flush of held text brought about.
        if finish and finish.completion_tokens == request.max_tokens < resolved.max_tokens:
            raise out_of_context(len(request.prompt_ids) + request.max_tokens)
        if len(update.token_ids) > _LONG_REPLAY_TOKENS:
            yield await asyncio.to_thread(parser.feed, index, update)
        else:
            yield parser.feed(index, update)


__all__ = ["FrontDoor", "Generation", "Service"]

_SHUTTING_DOWN = "the server is shutting down"

_T = TypeVar("_T")


class Service:
    """An engine with what it takes to put requests to it. Every refusal is a `RequestError`."""

    def __init__(
        self, engine: Engine, tokenizer: PreTrainedTokenizerFast, options: ServiceOptions
    ) -> None:
        self.replica_pool = ReplicaPool(engine.replicas, engine.rebuild, options)
        info, defaults = self.replica_pool.info, engine.target.generation
        vocab_size = engine.target.config.vocab_size
        self.engine = engine
        self.model_name = options.model_name or engine.target.name
        self.formats = detect_formats(tokenizer, options.tool_format, options.reasoning_format)
        self.prompts = PromptEncoder(tokenizer, vocab_size, info.context_length)
        self.dispatcher = Dispatcher(self.replica_pool, options.log_requests)
        self.vocabulary = Vocabulary(tokenizer, vocab_size)
        self._input_processor = InputProcessor(
            tokenizer, self.prompts, self.vocabulary, self.formats, defaults, info
        )
        self._executors = Executors()
        self._grammars = GrammarChecker(
            tokenizer.backend_tokenizer.to_str(), vocab_size, defaults.eos_token_ids
        )

    @asynccontextmanager
    async def generate(
        self, request: GenerationRequest, account: Account | None = None, stream: bool = True
    ) -> AsyncIterator[Generation]:
        """Starts all the choices of a request, which leaving the block cancels."""
        async with self.generate_all([request], account, stream) as [generation]:
            yield generation

    @asynccontextmanager
    async def generate_all(
        self,
        requests: Sequence[GenerationRequest],
        account: Account | None = None,
        stream: bool = True,
    ) -> AsyncIterator[list[Generation]]:
        """Starts all of them, or none. Of several, a refusal names the one at fault.

        They are the `account`'s tenant's. Unless they `stream`, a delta may hold many rounds.
        """
        if account:
            requests = [replace(request, tenant=account.tenant) for request in requests]
        seeds = _check_batch(requests)
        with ExitStack() as places:
            # Admission comes first, so that it bounds the backlog of tokenizing too.
            tickets: list[Ticket] = []
            for index, request in enumerate(requests):
                with _naming_index(index, requests):
                    place = self.dispatcher.admit(request.n, request.request_id, account, stream)
                    tickets.append(places.enter_context(place))
            # One at a time, so that a large batch takes turns with everyone else.
            outcomes: list[Resolved | None] = []
            for index, ticket in enumerate(tickets):
                with _naming_index(index, requests):
                    resolve = partial(self._resolve, requests[index], ticket, seeds[index])
                    outcomes.append(await ticket.unless_ended(resolve))
            generations = []
            for ticket, seed, resolved in zip(tickets, seeds, outcomes, strict=True):
                if resolved:
                    self.dispatcher.submit(ticket, resolved.choices)
                generations.append(follow(ticket, seed, resolved, self.replica_pool.info.rank))
            yield generations

    def abort(self, request_id: str, tenant: str = "") -> bool:
        """Whether the tenant had it in flight. Its choices end with the reason `abort`."""
        return self.dispatcher.abort(request_id, tenant)

    async def tokenize(self, prompt: str | Chat, add_special_tokens: bool) -> tuple[int, ...]:
        return await self._queued(partial(self.prompts.tokenize, prompt, add_special_tokens))

    async def detokenize(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        return await self._queued(partial(self.vocabulary.decode, ids, skip_special_tokens))

    def token_bytes(self, token_id: int) -> bytes:
        return self.vocabulary.token_bytes(token_id)

    def close(self) -> None:
        self._executors.close()
        self._grammars.close()

    async def _resolve(self, request: GenerationRequest, ticket: Ticket, seed: int) -> Resolved:
        resolve = partial(self._input_processor.resolve, request, ticket.choice_ids, seed)
        resolved = await self._executors.run(resolve)
        first, account = resolved.choices[0], ticket.account
        ids = len(first.prompt_ids) + len(first.prediction)
        ids += sum(len(choice.emitted) for choice in resolved.choices)
        account.take(account.memory.requests, ID_BYTES * ids + len(first.grammar or ""))
        if first.grammar is not None:
            with blaming("constraint" if request.constraint else "tools"):
                await self._grammars.check(first.grammar)
        return resolved

    async def _queued(self, work: Callable[[Budget], _T]) -> _T:
        with self.dispatcher.admit() as ticket:
            result = await ticket.unless_ended(partial(self._executors.run, work))
        assert result is not None, "nobody knows the name by which to abort it"
        return result


def _check_batch(requests: Sequence[GenerationRequest]) -> list[int]:
    """Returns each request's seed."""
    if not requests:
        raise InvalidRequestError("the batch is empty")
    if len(requests) > MAX_BATCH:
        raise InvalidRequestError(
            f"the batch has {len(requests)} requests, over the limit of {MAX_BATCH}"
        )
    seeds = []
    for index, request in enumerate(requests):
        with _naming_index(index, requests):
            check_admissible(request)
            seeds.append(choose_seed(request.seed))
    if (choices := sum(request.n for request in requests)) > MAX_BATCH:
        raise InvalidRequestError(f"the batch has {choices} choices, over the limit of {MAX_BATCH}")
    return seeds


@contextmanager
def _naming_index(index: int, requests: Sequence[GenerationRequest]) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        if len(requests) == 1:
            raise
        raise type(error)(f"requests[{index}]: {error}", param=error.param) from None


class FrontDoor:
    """Outlives its service, so that the listeners can answer while the model loads."""

    def __init__(self) -> None:
        self._service: Service | None = None
        self._closed_reason: str | None = "the model is still loading"
        self._watchers: list[Callable[[bool], Awaitable[None]]] = []
        self._changed = asyncio.Event()
        self.draining = asyncio.Event()
        self.memory = Memory()
        self.refusals = RefusalLog()

    def service(self) -> Service:
        """Raises `UnavailableError` before and after serving, but not in a recovery or a drain."""
        if self._service is None:
            raise UnavailableError(str(self._closed_reason))
        return self._service

    @property
    def trouble(self) -> str | None:
        """Why requests had better go elsewhere, if so."""
        return self._closed_reason or self.service().replica_pool.outage

    async def watch(self, on_serving: Callable[[bool], Awaitable[None]]) -> None:
        """Tells `on_serving` whether there is no trouble, now and at every change."""
        self._watchers.append(on_serving)
        await on_serving(self.trouble is None)

    @asynccontextmanager
    async def opened(self, service: Service) -> AsyncIterator[Future[None]]:
        """Serves within the block. The future ends when serving does, with the cause if any."""
        ended: Future[None] = Future()
        self._service, self._closed_reason = service, None
        service.replica_pool.on_change = self._changed.set
        await self._tell_watchers()
        tasks = [asyncio.create_task(each) for each in (self._run(service, ended), self._relay())]
        try:
            yield ended
        finally:
            await self._close(_SHUTTING_DOWN)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            service.close()
            if not ended.done():
                ended.set_result(None)

    async def drain(self) -> None:
        """Takes no more requests, and waits for those that are open."""
        if service := self._service:
            self._closed_reason = _SHUTTING_DOWN
            self._changed.set()
            self.draining.set()
            await service.dispatcher.drain(_SHUTTING_DOWN)

    async def _run(self, service: Service, ended: Future[None]) -> None:
        try:
            await service.replica_pool.run()
        except Exception as error:  # Whatever it was, no request could ever end now.
            await self._close(str(error))
            ended.set_exception(error)

    async def _close(self, reason: str) -> None:
        if self._service is not None:
            self._service.dispatcher.fail_all(reason)
            self._service, self._closed_reason = None, reason
            await self._tell_watchers()

    async def _relay(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            await self._tell_watchers()

    async def _tell_watchers(self) -> None:
        for on_serving in self._watchers:
            await on_serving(self.trouble is None)
