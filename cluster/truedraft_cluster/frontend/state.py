"""Whether the server is loading, serving, draining or stopped, which both listeners share."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager

from truedraft_cluster.frontend.memory import Memory
from truedraft_cluster.frontend.process_pool import ROOT
from truedraft_cluster.frontend.service import Service
from truedraft_cluster.protocol.errors import RefusalLog, UnavailableError

_SHUTTING_DOWN = "the server is shutting down"


class ServerState:
    """It exists before the `Service` does, so that the listeners can answer during the load."""

    def __init__(self) -> None:
        self._service: Service | None = None
        self._closed_reason: str | None = "the model is still loading"
        self._watchers: list[Callable[[bool], Awaitable[None]]] = []
        self._changed = asyncio.Event()
        self.draining = asyncio.Event()
        self.memory = Memory()
        self.refusals = RefusalLog()
        ROOT.start()

    def service(self) -> Service:
        """Raises `UnavailableError` before and after serving, but not in a recovery or a drain."""
        if self._service is None:
            raise UnavailableError(str(self._closed_reason))
        return self._service

    @property
    def not_ready_reason(self) -> str | None:
        """Why the server is not ready for requests, or None if it is."""
        return self._closed_reason or self.service().replica_pool.outage

    async def watch(self, on_serving: Callable[[bool], Awaitable[None]]) -> None:
        """Tells `on_serving` whether the server is ready, now and at every change."""
        self._watchers.append(on_serving)
        await on_serving(self.not_ready_reason is None)

    @asynccontextmanager
    async def serving(self, service: Service) -> AsyncIterator[Future[None]]:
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
        except Exception as error:  # Without the pool, no open request would ever end.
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
            await on_serving(self.not_ready_reason is None)
