"""What every transport calls."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from transformers import PreTrainedTokenizerFast

from truedraft_cluster.engine import Engine
from truedraft_cluster.fleet.fleet import Fleet
from truedraft_cluster.frontdoor.dispatcher import Dispatcher, Ticket
from truedraft_cluster.frontdoor.errors import InvalidRequestError, RefusalLog, UnavailableError
from truedraft_cluster.frontdoor.formats.detect import detect_formats
from truedraft_cluster.frontdoor.generation import Generation, follow
from truedraft_cluster.frontdoor.grammars.check import GrammarChecker
from truedraft_cluster.frontdoor.lanes import Budget, Lanes
from truedraft_cluster.frontdoor.limits import MAX_BATCH
from truedraft_cluster.frontdoor.memory import ID_BYTES, Account, Memory
from truedraft_cluster.frontdoor.prompts import PromptEncoder
from truedraft_cluster.frontdoor.request import Chat, GenerationRequest
from truedraft_cluster.frontdoor.resolver import Resolved, Resolver, check_admissible
from truedraft_cluster.frontdoor.sampling import choose_seed
from truedraft_cluster.frontdoor.vocabulary import Vocabulary
from truedraft_cluster.options import ServiceOptions

__all__ = ["FrontDoor", "Generation", "Service"]

_SHUTTING_DOWN = "the server is shutting down"

_T = TypeVar("_T")


class Service:
    """An engine with what it takes to put requests to it. Every refusal is a `RequestError`."""

    def __init__(
        self, engine: Engine, tokenizer: PreTrainedTokenizerFast, options: ServiceOptions
    ) -> None:
        self.fleet = Fleet(engine.replicas, engine.rebuild, options)
        info, defaults = self.fleet.info, engine.target.generation
        vocab_size = engine.target.config.vocab_size
        self.engine = engine
        self.model_name = options.model_name or engine.target.name
        self.formats = detect_formats(tokenizer, options.tool_format, options.reasoning_format)
        self.prompts = PromptEncoder(tokenizer, vocab_size, info.context_length)
        self.dispatcher = Dispatcher(self.fleet, options.log_requests)
        self.vocabulary = Vocabulary(tokenizer, vocab_size)
        self._resolver = Resolver(
            tokenizer, self.prompts, self.vocabulary, self.formats, defaults, info
        )
        self._lanes = Lanes()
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
                with _blaming(index, requests):
                    place = self.dispatcher.admit(request.n, request.request_id, account, stream)
                    tickets.append(places.enter_context(place))
            # One at a time, so that a large batch takes turns with everyone else.
            outcomes: list[Resolved | None] = []
            for index, ticket in enumerate(tickets):
                with _blaming(index, requests):
                    resolve = partial(self._resolve, requests[index], ticket, seeds[index])
                    outcomes.append(await ticket.unless_ended(resolve))
            generations = []
            for ticket, seed, resolved in zip(tickets, seeds, outcomes, strict=True):
                if resolved:
                    self.dispatcher.submit(ticket, resolved.choices)
                generations.append(follow(ticket, seed, resolved, self.fleet.info.rank))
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
        self._lanes.close()
        self._grammars.close()

    async def _resolve(self, request: GenerationRequest, ticket: Ticket, seed: int) -> Resolved:
        resolve = partial(self._resolver.resolve, request, ticket.choice_ids, seed)
        resolved = await self._lanes.run(resolve)
        first, account = resolved.choices[0], ticket.account
        ids = len(first.prompt_ids) + len(first.prediction)
        ids += sum(len(choice.emitted) for choice in resolved.choices)
        account.take(account.memory.requests, ID_BYTES * ids + len(first.grammar or ""))
        if first.grammar is not None:
            await self._grammars.check(first.grammar)
        return resolved

    async def _queued(self, work: Callable[[Budget], _T]) -> _T:
        with self.dispatcher.admit() as ticket:
            result = await ticket.unless_ended(partial(self._lanes.run, work))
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
        with _blaming(index, requests):
            check_admissible(request)
            seeds.append(choose_seed(request.seed))
    if (choices := sum(request.n for request in requests)) > MAX_BATCH:
        raise InvalidRequestError(f"the batch has {choices} choices, over the limit of {MAX_BATCH}")
    return seeds


@contextmanager
def _blaming(index: int, requests: Sequence[GenerationRequest]) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        if len(requests) == 1:
            raise
        raise type(error)(f"requests[{index}]: {error}") from None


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
        return self._closed_reason or self.service().fleet.outage

    async def watch(self, on_serving: Callable[[bool], Awaitable[None]]) -> None:
        """Tells `on_serving` whether there is no trouble, now and at every change."""
        self._watchers.append(on_serving)
        await on_serving(self.trouble is None)

    @asynccontextmanager
    async def opened(self, service: Service) -> AsyncIterator[Future[None]]:
        """Serves within the block. The future ends when serving does, with the cause if any."""
        ended: Future[None] = Future()
        self._service, self._closed_reason = service, None
        service.fleet.on_change = self._changed.set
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
            await service.fleet.run()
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
