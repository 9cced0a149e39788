"""What every transport calls."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass

from transformers import PreTrainedTokenizerFast

from truedraft_cluster.engine import Engine
from truedraft_cluster.frontdoor.dispatcher import Dispatcher
from truedraft_cluster.frontdoor.errors import UnavailableError
from truedraft_cluster.frontdoor.prompts import PromptEncoder
from truedraft_cluster.frontdoor.request import GenerationRequest
from truedraft_cluster.frontdoor.resolver import Resolver
from truedraft_cluster.messages import ReplicaLostError, Request, Update
from truedraft_workers.spec import RankInfo


@dataclass(frozen=True, slots=True)
class Generation:
    request: Request
    rank: RankInfo
    """Says whose arithmetic gives the answer."""
    updates: AsyncIterator[Update]


class Service:
    """An engine with what it takes to put requests to it."""

    def __init__(self, engine: Engine, tokenizer: PreTrainedTokenizerFast) -> None:
        context_length = engine.replica.info.context_length
        self.engine = engine
        self.prompts = PromptEncoder(tokenizer, engine.target.config.vocab_size, context_length)
        self.dispatcher = Dispatcher(engine.replica)
        self._resolver = Resolver(self.prompts, engine.target.generation, context_length)

    @asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[Generation]:
        """Starts a request, which leaving the block cancels. Raises a `RequestError`."""
        # Admission comes first, so that it bounds the backlog of tokenizing too.
        with self.dispatcher.admit() as ticket:
            resolved = await asyncio.to_thread(self._resolver.resolve, ticket.id, request)
            self.dispatcher.submit(resolved)
            yield Generation(resolved, self.engine.replica.info.rank, ticket.updates())

    async def metrics(self) -> bytes:
        try:
            return await self.engine.replica.metrics()
        except ReplicaLostError as error:
            raise UnavailableError(str(error)) from None


class FrontDoor:
    """Outlives its service, so that the listeners can answer while the model loads."""

    def __init__(self) -> None:
        self._service: Service | None = None
        self._closed_reason = "the model is still loading"
        self._watchers: list[Callable[[bool], Awaitable[None]]] = []

    def service(self) -> Service:
        """Raises `UnavailableError`, with the reason, unless requests can be served."""
        if self._service is None:
            raise UnavailableError(self._closed_reason)
        return self._service

    async def watch(self, on_serving: Callable[[bool], Awaitable[None]]) -> None:
        """Tells `on_serving` whether requests can be served, now and at every change."""
        self._watchers.append(on_serving)
        await on_serving(self._service is not None)

    @asynccontextmanager
    async def opened(self, service: Service) -> AsyncIterator[Future[None]]:
        """Serves within the block. The future ends when serving does, with the cause if any."""
        ended: Future[None] = Future()
        self._service = service
        await self._tell_watchers()
        dispatching = asyncio.create_task(self._dispatch(service, ended))
        try:
            yield ended
        finally:
            await self._close("the server is shutting down")
            dispatching.cancel()
            await asyncio.wait([dispatching])
            if not ended.done():
                ended.set_result(None)

    async def _dispatch(self, service: Service, ended: Future[None]) -> None:
        try:
            await service.dispatcher.run()
        except Exception as error:  # Whatever it was, no request could ever end now.
            await self._close(str(error))
            ended.set_exception(error)

    async def _close(self, reason: str) -> None:
        if self._service is not None:
            self._service.dispatcher.fail_all(reason)
            self._service, self._closed_reason = None, reason
            await self._tell_watchers()

    async def _tell_watchers(self) -> None:
        for on_serving in self._watchers:
            await on_serving(self._service is not None)
