"""Carries requests to a replica in batches, and sorts its updates back out by request."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from truedraft_cluster.frontdoor.errors import GenerationError, OverloadedError, UnavailableError
from truedraft_cluster.messages import Replica, Request, Update

MAX_QUEUED_REQUESTS = 1024
"""Requests that may wait, beyond those that the replica runs at once."""

logger = logging.getLogger(__name__)


class Ticket:
    """An admitted request's inbox. It is unbounded, so that a slow reader holds up nobody."""

    def __init__(self) -> None:
        self.id = uuid.uuid4().hex
        self.submitted = False
        self.inbox: asyncio.Queue[Update | UnavailableError] = asyncio.Queue()

    async def updates(self) -> AsyncIterator[Update]:
        """Ends after the update that has `finish`, or raises a `RequestError`."""
        while True:
            update = await self.inbox.get()
            if isinstance(update, UnavailableError):
                raise update
            if update.error is not None:
                raise GenerationError(update.error)
            yield update
            if update.finish is not None:
                return


class Dispatcher:
    """Lives on one event loop. Nothing moves unless `run` is running."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._unfinished: dict[str, Ticket] = {}
        self._arrivals: list[Request] = []
        self._cancelled: list[str] = []
        self._has_outgoing = asyncio.Event()

    @contextmanager
    def admit(self) -> Iterator[Ticket]:
        """Holds a place in the queue. Leaving before the request has ended cancels it."""
        running = self._replica.info.max_running_requests
        if len(self._unfinished) >= running + MAX_QUEUED_REQUESTS:
            raise OverloadedError(
                f"the queue is full: the server runs {running} requests at once and lets "
                f"{MAX_QUEUED_REQUESTS} more wait"
            )
        ticket = Ticket()
        self._unfinished[ticket.id] = ticket
        try:
            yield ticket
        finally:
            if self._unfinished.pop(ticket.id, None) and ticket.submitted:
                self._cancelled.append(ticket.id)
                self._has_outgoing.set()

    def submit(self, request: Request) -> None:
        """Sends the request whose id is its ticket's, unless the ticket has already ended."""
        if ticket := self._unfinished.get(request.id):
            ticket.submitted = True
            self._arrivals.append(request)
            self._has_outgoing.set()

    def fail_all(self, reason: str) -> None:
        for ticket in self._unfinished.values():
            ticket.inbox.put_nowait(UnavailableError(reason))
        self._unfinished.clear()

    async def run(self) -> None:
        """Runs until it is cancelled, or raises what the replica raises."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._send_batches())
                tasks.create_task(self._deliver_updates())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _send_batches(self) -> None:
        # One call at a time, so that a cancellation can never overtake its arrival.
        while True:
            await self._has_outgoing.wait()
            self._has_outgoing.clear()
            arrivals, self._arrivals = self._arrivals, []
            cancelled, self._cancelled = self._cancelled, []
            await self._replica.send(arrivals, cancelled)

    async def _deliver_updates(self) -> None:
        while True:
            for update in await self._replica.receive():
                # A cancelled request's updates go on until the replica hears of it.
                if ticket := self._unfinished.get(update.request_id):
                    ticket.inbox.put_nowait(update)
                if update.error is not None:
                    logger.warning("request %s failed: %s", update.request_id, update.error)
                if update.finish is not None or update.error is not None:
                    self._unfinished.pop(update.request_id, None)
