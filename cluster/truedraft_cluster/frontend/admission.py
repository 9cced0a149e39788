"""Admits requests to the fleet, and sorts its updates back out by request."""

import asyncio
import logging
import reprlib
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from truedraft_cluster.frontend.memory import UPDATE_BYTES, Account, Memory, weigh_update
from truedraft_cluster.protocol.engine import EngineRequest, ReplicaLostError, Update
from truedraft_cluster.protocol.errors import (
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    RequestError,
    UnavailableError,
)
from truedraft_cluster.protocol.limits import MAX_QUEUED_REQUESTS
from truedraft_cluster.replicas.member import aborted
from truedraft_cluster.replicas.pool import ReplicaPool

_JOINED_UPDATES = 32

_T = TypeVar("_T")

logger = logging.getLogger(__name__)


class Ticket:
    """An admitted request's inbox. A slow reader holds up nobody: its `account` bounds it."""

    def __init__(self, choices: int, name: str | None, account: Account, stream: bool) -> None:
        key = uuid.uuid4().hex
        self.name = name or key
        # Never the client's name, whose last use may still have updates on their way.
        self.choice_ids = (key, *(f"{key}-{index}" for index in range(1, choices)))
        self.account = account
        self.submitted = False
        self.ended = asyncio.Event()
        self.failure: RequestError | None = None
        self.inbox: asyncio.Queue[tuple[int, Update] | RequestError] = asyncio.Queue()
        self._stream = stream
        self._unjoined: dict[int, list[Update]] = {}

    def put(self, choice: int, update: Update) -> None:
        """A unary answer is kept to its end, so its updates are joined to take less room."""
        self.account.hold_output(weigh_update(update))
        if not self._stream:
            updates = self._unjoined.setdefault(choice, [])
            updates.append(update)
            if update.finish is None and len(updates) < _JOINED_UPDATES:
                return
            update = _joined(self._unjoined.pop(choice))
            self.account.hold_output(UPDATE_BYTES * (1 - len(updates)))
        self.inbox.put_nowait((choice, update))

    def discard(self) -> None:
        """Suspended readers would keep the unread updates until the collector found them."""
        self._unjoined.clear()
        while not self.inbox.empty():
            self.inbox.get_nowait()

    async def unless_ended(self, work: Callable[[], Coroutine[Any, Any, _T]]) -> _T | None:
        """The result of `work`, or None once the request is aborted. Raises its failure."""
        if not self.ended.is_set():
            working = asyncio.create_task(work())
            ending = asyncio.create_task(self.ended.wait())
            try:
                await asyncio.wait([working, ending], return_when=asyncio.FIRST_COMPLETED)
                if working.done():
                    return working.result()
            finally:
                ending.cancel()
                if not working.cancel() and not working.cancelled():
                    working.exception()  # Or asyncio would log it, and it may quote the prompt.
        if self.failure:
            raise self.failure
        return None

    async def updates(self) -> AsyncIterator[tuple[int, Update]]:
        """Each with its choice. Ends when all have finished, or raises a `RequestError`."""
        unfinished = len(self.choice_ids)
        while unfinished:
            if not self.inbox.empty():
                await asyncio.sleep(0)  # A reader that catches up would never let go of the loop.
            item = await self.inbox.get()
            if isinstance(item, RequestError):
                raise item
            if self._stream:
                self.account.hold_output(-weigh_update(item[1]))
            yield item
            unfinished -= item[1].finish is not None


def _joined(updates: list[Update]) -> Update:
    lists: dict[str, Any] = {
        name: tuple(item for update in updates for item in getattr(update, name))
        for name in ("token_ids", "pieces", "trace", "logprobs", "prompt_logprobs")
    }
    return replace(updates[-1], text="".join(update.text for update in updates), **lists)


class Dispatcher:
    """Lives on the fleet's event loop."""

    def __init__(self, replica_pool: ReplicaPool, logs_requests: bool = False) -> None:
        self._replica_pool = replica_pool
        self._logs_requests = logs_requests
        replica_pool.ledger.listener = self._receive
        self._unfinished: dict[str, tuple[Ticket, int]] = {}
        self._named: dict[tuple[str, str], Ticket] = {}
        """By tenant and name."""
        self._places = 0
        self._emptied = asyncio.Event()
        self._closed_reason: str | None = None

    @contextmanager
    def admit(
        self,
        choices: int = 1,
        name: str | None = None,
        account: Account | None = None,
        stream: bool = True,
    ) -> Iterator[Ticket]:
        """Holds a place in the queue for each choice. Leaving cancels those that have not ended."""
        account = account or Account(Memory())
        if reason := self._closed_reason or self._replica_pool.refusal:
            raise UnavailableError(reason)
        if (account.tenant, name) in self._named:
            raise InvalidRequestError(
                f"request_id {reprlib.repr(name)} is already in flight", param="request_id"
            )
        running = self._replica_pool.max_running_requests
        if len(self._unfinished) + choices > running + MAX_QUEUED_REQUESTS:
            raise OverloadedError(
                f"the queue is full: the server runs {running} requests at once and lets "
                f"{MAX_QUEUED_REQUESTS} more wait"
            )
        ticket = Ticket(choices, name, account, stream)
        self._named[account.tenant, ticket.name] = ticket
        self._unfinished |= {id_: (ticket, index) for index, id_ in enumerate(ticket.choice_ids)}
        self._places += 1
        self._emptied.clear()
        try:
            yield ticket
        finally:
            self._end(ticket)
            ticket.discard()
            self._places -= 1
            if not self._places:
                self._emptied.set()

    def submit(self, ticket: Ticket, choices: Sequence[EngineRequest]) -> None:
        """Sends the requests that have the ticket's `choice_ids`, unless it has already ended."""
        if self._replica_pool.refusal and not ticket.ended.is_set():
            self._fail(ticket, UnavailableError(self._replica_pool.refusal))
        if not ticket.ended.is_set():
            ticket.submitted = True
            for request in choices:
                self._replica_pool.ledger.submit(request, ticket.name)

    def abort(self, name: str, tenant: str) -> bool:
        """Whether such a request was in flight. Its choices end with the reason `abort`."""
        ticket = self._named.get((tenant, name))
        if ticket is None:
            return False
        if ticket.submitted:
            self._cancel_in_replica(ticket)
        else:
            for choice_id in ticket.choice_ids:
                self._deliver(aborted(choice_id))
        return True

    def fail_all(self, reason: str) -> None:
        """Later requests too."""
        self._closed_reason = reason
        for ticket in list(self._named.values()):
            self._fail(ticket, UnavailableError(reason))

    async def drain(self, reason: str) -> None:
        """Refuses new requests, and waits until the others have been read to their end."""
        self._closed_reason = reason
        if self._places:
            await self._emptied.wait()

    def _receive(self, choice_id: str, news: Update | ReplicaLostError) -> None:
        # A cancelled request's updates go on until the replica hears of it.
        if choice_id not in self._unfinished:
            return
        if isinstance(news, Update):
            self._deliver(news)
        else:
            self._fail(self._unfinished[choice_id][0], UnavailableError(str(news)))

    def _deliver(self, update: Update) -> None:
        ticket, choice = self._unfinished[update.request_id]
        if update.finish is not None or update.error is not None:
            del self._unfinished[update.request_id]
        if update.error is not None:
            _log(logging.WARNING, ticket, f"failed: {update.error}")
            self._fail(ticket, GenerationError(update.error))
            return
        if self._logs_requests and (finish := update.finish):
            figures = {
                "choice": choice,
                "reason": finish.reason,
                "completion_tokens": finish.completion_tokens,
                "cached_tokens": finish.cached_tokens,
                "ttft_seconds": round(finish.ttft_seconds, 3),
                "decode_seconds": round(finish.decode_seconds, 3),
            }
            shown = ", ".join(f"{name} {value}" for name, value in figures.items())
            _log(logging.INFO, ticket, f"ended: {shown}", **figures)
        ticket.put(choice, update)
        if update.finish is not None and not self._open_choices(ticket):
            self._end(ticket)

    def _fail(self, ticket: Ticket, failure: RequestError) -> None:
        ticket.failure = failure
        ticket.inbox.put_nowait(failure)
        self._end(ticket)

    def _end(self, ticket: Ticket) -> None:
        if ticket.ended.is_set():
            return
        ticket.ended.set()
        if self._logs_requests and self._open_choices(ticket):
            cause = "was cancelled" if ticket.submitted else "never started"
            _log(logging.INFO, ticket, "was cut short" if ticket.failure else cause)
        if ticket.submitted:
            self._cancel_in_replica(ticket)
        del self._named[ticket.account.tenant, ticket.name]
        for choice_id in self._open_choices(ticket):
            del self._unfinished[choice_id]

    def _cancel_in_replica(self, ticket: Ticket) -> None:
        for choice_id in self._open_choices(ticket):
            self._replica_pool.ledger.cancel(choice_id)

    def _open_choices(self, ticket: Ticket) -> list[str]:
        return [choice_id for choice_id in ticket.choice_ids if choice_id in self._unfinished]


def _log(level: int, ticket: Ticket, event: str, **fields: object) -> None:
    # Quoted and escaped, because a client chose the name.
    extra = {"request_id": ticket.name, **fields}
    logger.log(level, "request %a %s", ticket.name, event, extra=extra)
