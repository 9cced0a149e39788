"""Tracks where every request is, moves it off a lost replica, and finds one that causes losses.

A request that is lost twice becomes a suspect, and runs alone on its rebuilt replica. If that
replica goes down too, the request fails and the others go on. Nothing here waits, so tests can
drive it step by step.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

from truedraft_cluster.protocol.engine import EngineRequest, ReplicaLostError, Update
from truedraft_cluster.replicas.client import ReplicaClient, TrackedRequest, aborted
from truedraft_cluster.replicas.metrics import AcceptanceMonitor, PoolMetrics
from truedraft_cluster.replicas.router import Router

logger = logging.getLogger(__name__)

Listener = Callable[[str, Update | ReplicaLostError], None]
"""Gets a request's id with each update, or with the reason why no replica can finish it."""

_LOSSES_BEFORE_ISOLATION = 2
"""One loss says nothing about the requests, since any process can be killed."""
_MAX_ISOLATED_LOSSES = 3
"""The limit for a suspect that gets a little further each time. One that does not fails at once."""


@dataclass(eq=False)
class ReplicaSlot:
    """A replica's place in the pool. It runs each suspect alone before it takes other work."""

    index: int
    client: ReplicaClient | None
    """None while the replica is down."""
    suspects: list[TrackedRequest] = field(default_factory=list)
    isolated: TrackedRequest | None = None
    yielding: bool = False
    """Whether the isolated request was cleared, and is being aborted to make way for the next."""

    @property
    def is_open(self) -> bool:
        return not (self.suspects or self.isolated)

    def isolate_next(self) -> None:
        """Starts the next suspect, once the isolated one has ended or been cleared."""
        client, tracked = self.client, self.isolated
        if client is None:
            return
        if tracked and tracked.request.id in client.requests:
            if tracked.losses or self.yielding:
                return
            if self.suspects:
                self.yielding = True
                client.cancel(tracked)
                return
        self.isolated, self.yielding = self.suspects.pop() if self.suspects else None, False
        if self.isolated:
            client.start(self.isolated)

    def lose(self) -> tuple[list[TrackedRequest], TrackedRequest | None]:
        """Returns the requests that may resume anywhere, and the one shown to be the cause."""
        assert self.client
        requests, opened_at = list(self.client.requests.values()), self.client.opened_at
        isolated = self.isolated
        self.client, self.isolated, self.yielding = None, None, False
        if isolated and isolated.losses:
            isolated.isolated_losses += 1
            if not isolated.rounds or isolated.isolated_losses >= _MAX_ISOLATED_LOSSES:
                return self.release_suspects(), isolated
        for tracked in requests:
            # A request is not blamed again for a replica that died with its last, as on one host.
            if tracked.confirmed or tracked.lost_at < opened_at:
                tracked.losses += 1
            tracked.lost_at = time.monotonic()
        suspects = [r for r in requests if r.losses >= _LOSSES_BEFORE_ISOLATION and not r.cancelled]
        # The newest is isolated first, since the others had been running without harm.
        self.suspects = suspects + self.suspects
        return [tracked for tracked in requests if tracked not in suspects], None

    def release_suspects(self) -> list[TrackedRequest]:
        """Gives up on isolating them. One more loss makes them suspects again."""
        released, self.suspects = self.suspects, []
        return released


class RequestTracker:
    """Each request is waiting here, or among a slot's suspects, or on a replica."""

    def __init__(self, slots: Sequence[ReplicaSlot], metrics: PoolMetrics) -> None:
        self.listener: Listener = lambda *_: None
        self._slots = slots
        self._metrics = metrics
        self._router = Router()
        self._acceptance_monitor = AcceptanceMonitor()
        self._requests: dict[str, TrackedRequest] = {}
        self._waiting: list[TrackedRequest] = []
        self._order = count()
        metrics.waiting.set_function(
            lambda: len(self._waiting) + sum(len(slot.suspects) for slot in slots)
        )

    def submit(self, request: EngineRequest, name: str) -> None:
        tracked = self._requests[request.id] = TrackedRequest(request, name, next(self._order))
        self._waiting.append(tracked)
        self.dispatch()

    def cancel(self, request_id: str) -> None:
        """The request gets a last update, whose reason is `abort`, after this call."""
        if (tracked := self._requests.get(request_id)) is None or tracked.cancelled:
            return
        tracked.cancelled = True
        for slot in self._slots:
            if slot.client and request_id in slot.client.requests:
                slot.client.cancel(tracked)
                return
        for requests in (self._waiting, *(slot.suspects for slot in self._slots)):
            if tracked in requests:
                requests.remove(tracked)
        asyncio.get_running_loop().call_soon(self._requeue, [tracked])

    def deliver(self, slot: ReplicaSlot, client: ReplicaClient, updates: Iterable[Update]) -> None:
        yielding = []
        for update in updates:
            if (tracked := client.requests.get(update.request_id)) is None:
                continue
            self._acceptance_monitor.observe(tracked.request, update)
            is_last = update.finish is not None or update.error is not None
            if is_last:
                del client.requests[update.request_id]
            is_abort = update.finish is not None and update.finish.reason == "abort"
            if is_abort and slot.yielding and not tracked.cancelled:
                yielding.append(tracked)
            elif passed := tracked.record(update):
                if is_last:
                    del self._requests[update.request_id]
                self.listener(update.request_id, passed)
        self._requeue(yielding)

    def lose(self, slot: ReplicaSlot, cause: str) -> None:
        assert slot.client
        interrupted = list(slot.client.requests.values())
        freed, culprit = slot.lose()
        if culprit:
            self._metrics.crashing.inc()
            error = f"it brought a replica down while running alone: {cause}"
            self._end(culprit, Update(culprit.request.id, error=error))
        for tracked in interrupted:
            if tracked is not culprit and not tracked.cancelled:
                self._metrics.resumed.inc()
                logger.info(
                    "request %a will go on after %d tokens",
                    tracked.name,
                    len(tracked.emitted),
                    extra={"request_id": tracked.name, "replica": slot.index},
                )
        self._requeue(freed)

    def release_suspects(self, slot: ReplicaSlot) -> None:
        self._requeue(slot.release_suspects())

    def fail_all(self, cause: str) -> None:
        """Fails every request. Call it only when no replica is up."""
        requests, self._waiting = self._waiting, []
        for slot in self._slots:
            requests += slot.release_suspects()
        for tracked in requests:
            self._end(tracked, ReplicaLostError(cause))

    def dispatch(self) -> None:
        """Sends waiting requests to replicas, in order of arrival.

        A resumed request waits for room here, and not in a replica's queue. So a second loss makes
        suspects only of those that ran, and a rebuilt replica gets its share.
        """
        for slot in self._slots:
            slot.isolate_next()
        clients = [slot.client for slot in self._slots if slot.client and slot.is_open]
        while clients and self._waiting:
            if self._waiting[0].runs and all(client.is_full for client in clients):
                return
            tracked = self._waiting.pop(0)
            request = tracked.request
            client = self._router.choose(request, clients) if self._slots[1:] else clients[0]
            client.start(tracked)

    def _requeue(self, requests: Sequence[TrackedRequest]) -> None:
        for tracked in requests:
            if tracked.cancelled:
                self._end(tracked, aborted(tracked.request.id, len(tracked.emitted)))
            else:
                self._waiting.append(tracked)
        if requests:
            self._waiting.sort(key=lambda tracked: tracked.order)
        self.dispatch()

    def _end(self, tracked: TrackedRequest, ending: Update | ReplicaLostError) -> None:
        if self._requests.pop(tracked.request.id, None):
            self.listener(tracked.request.id, ending)
