"""Admits requests to the queue, and routes the replicas' updates back to their requests."""

import asyncio
import logging
import reprlib
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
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
from truedraft_cluster.protocol.outputs import join_updates
from truedraft_cluster.replicas.client import aborted
from truedraft_cluster.replicas.pool import ReplicaPool

_JOINED_UPDATES = 32

_T = TypeVar("_T")

logger = logging.getLogger(__name__)


class RequestHandle:
    """Queues an admitted request's updates. Its `account` bounds what a slow reader piles up."""

    def __init__(self, choices: int, name: str | None, account: Account, stream: bool) -> None:
        key = uuid.uuid4().hex
        self.name = name or key
        # These are not made from the client's name, whose last use may still have updates coming.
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
            update = join_updates(self._unjoined.pop(choice))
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
        """Yields each with its choice. Ends when all have finished, or raises a `RequestError`."""
        unfinished = len(self.choice_ids)
        while unfinished:
            if not self.inbox.empty():
                await asyncio.sleep(0)  # Otherwise a backlog would hold up the event loop.
            item = await self.inbox.get()
            if isinstance(item, RequestError):
                raise item
            if self._stream:
                self.account.hold_output(-weigh_update(item[1]))
            yield item
            unfinished -= item[1].finish is not None


class Dispatcher:
    """Keeps the requests that are in flight. It lives on the replica pool's event loop."""

    def __init__(self, replica_pool: ReplicaPool, log_requests: bool = False) -> None:
        self._replica_pool = replica_pool
        replica_pool.tracker.listener = self._receive
        self._log_requests = log_requests
        self._unfinished: dict[str, tuple[RequestHandle, int]] = {}
        self._named: dict[tuple[str, str], RequestHandle] = {}
        """By tenant and name."""
        self._open_requests = 0
        self._emptied = asyncio.Event()
        self._closed_reason: str | None = None

    @contextmanager
    def admit(
        self,
        choices: int = 1,
        name: str | None = None,
        account: Account | None = None,
        stream: bool = True,
    ) -> Iterator[RequestHandle]:
        """Reserves a queue slot for each choice. Leaving the block cancels unfinished ones."""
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
        handle = RequestHandle(choices, name, account, stream)
        self._named[account.tenant, handle.name] = handle
        self._unfinished |= {id_: (handle, index) for index, id_ in enumerate(handle.choice_ids)}
        self._open_requests += 1
        self._emptied.clear()
        try:
            yield handle
        finally:
            self._end(handle)
            handle.discard()
            self._open_requests -= 1
            if not self._open_requests:
                self._emptied.set()

    def submit(self, handle: RequestHandle, choices: Sequence[EngineRequest]) -> None:
        """Sends the requests that have the handle's `choice_ids`, unless it has already ended."""
        if self._replica_pool.refusal and not handle.ended.is_set():
            self._fail(handle, UnavailableError(self._replica_pool.refusal))
        if not handle.ended.is_set():
            handle.submitted = True
            for request in choices:
                self._replica_pool.tracker.submit(request, handle.name)

    def abort(self, name: str, tenant: str) -> bool:
        """Whether such a request was in flight. Its choices end with the reason `abort`."""
        handle = self._named.get((tenant, name))
        if handle is None:
            return False
        if handle.submitted:
            self._cancel_in_replica(handle)
        else:
            for choice_id in handle.choice_ids:
                self._deliver(aborted(choice_id))
        return True

    def fail_all(self, reason: str) -> None:
        """Fails the open requests, and refuses later ones."""
        self._closed_reason = reason
        for handle in list(self._named.values()):
            self._fail(handle, UnavailableError(reason))

    async def drain(self, reason: str) -> None:
        """Refuses new requests, and waits until the others have been read to their end."""
        self._closed_reason = reason
        if self._open_requests:
            await self._emptied.wait()

    def _receive(self, choice_id: str, outcome: Update | ReplicaLostError) -> None:
        # A cancelled request's updates go on until the replica hears of it.
        if choice_id not in self._unfinished:
            return
        if isinstance(outcome, Update):
            self._deliver(outcome)
        else:
            self._fail(self._unfinished[choice_id][0], UnavailableError(str(outcome)))

    def _deliver(self, update: Update) -> None:
        handle, choice = self._unfinished[update.request_id]
        if update.finish is not None or update.error is not None:
            del self._unfinished[update.request_id]
        if update.error is not None:
            _log(logging.WARNING, handle, f"failed: {update.error}")
            self._fail(handle, GenerationError(update.error))
            return
        if self._log_requests and (finish := update.finish):
            stats = {
                "choice": choice,
                "reason": finish.reason,
                "completion_tokens": finish.completion_tokens,
                "cached_tokens": finish.cached_tokens,
                "ttft_seconds": round(finish.ttft_seconds, 3),
                "decode_seconds": round(finish.decode_seconds, 3),
            }
            shown = ", ".join(f"{name} {value}" for name, value in stats.items())
            _log(logging.INFO, handle, f"ended: {shown}", **stats)
        handle.put(choice, update)
        if update.finish is not None and not self._open_choices(handle):
            self._end(handle)

    def _fail(self, handle: RequestHandle, failure: RequestError) -> None:
        handle.failure = failure
        handle.inbox.put_nowait(failure)
        self._end(handle)

    def _end(self, handle: RequestHandle) -> None:
        if handle.ended.is_set():
            return
        handle.ended.set()
        if self._log_requests and self._open_choices(handle):
            cause = "was cancelled" if handle.submitted else "never started"
            _log(logging.INFO, handle, "was cut short" if handle.failure else cause)
        if handle.submitted:
            self._cancel_in_replica(handle)
        del self._named[handle.account.tenant, handle.name]
        for choice_id in self._open_choices(handle):
            del self._unfinished[choice_id]

    def _cancel_in_replica(self, handle: RequestHandle) -> None:
        for choice_id in self._open_choices(handle):
            self._replica_pool.tracker.cancel(choice_id)

    def _open_choices(self, handle: RequestHandle) -> list[str]:
        return [choice_id for choice_id in handle.choice_ids if choice_id in self._unfinished]


def _log(level: int, handle: RequestHandle, event: str, **fields: object) -> None:
    # Quoted and escaped, because a client chose the name.
    extra = {"request_id": handle.name, **fields}
    logger.log(level, "request %a %s", handle.name, event, extra=extra)
