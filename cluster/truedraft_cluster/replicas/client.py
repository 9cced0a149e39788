"""The front door's client of one replica, and what it keeps to resume a request on another."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from truedraft_cluster.protocol.engine import (
    EngineRequest,
    Finish,
    Replica,
    SpecStats,
    Update,
)

CLEARING_ROUNDS = 16
"""A request that runs for this many rounds is no longer blamed for earlier losses."""

_NO_PASSES = SpecStats(0, 0, 0, 0.0, 0.0, ())


def aborted(request_id: str, completion_tokens: int = 0) -> Update:
    """The last update of a request that was on no replica when it was cancelled."""
    return Update(request_id, finish=Finish("abort", completion_tokens, _NO_PASSES, 0.0, 0.0, None))


class TrackedRequest:
    """A request with all the output that its caller has been given, from which it can resume."""

    def __init__(self, request: EngineRequest, name: str, order: int) -> None:
        self.request = request
        self.name = name
        """What the client and the log call it."""
        self.order = order
        self.emitted = list(request.emitted)
        self._digests = list(request.emitted_digests)
        self.runs = 0
        self.losses = 0
        """How many replicas were lost with it since it was last cleared."""
        self.isolated_losses = 0
        """How many of those it was running on alone."""
        self.lost_at = 0.0
        self.confirmed = False
        """Whether its latest replica has confirmed that it has it."""
        self.rounds = 0
        """The rounds that gave it tokens on its latest replica."""
        self.cancelled = False
        self._has_updated = False
        self._cached_tokens = 0
        self._arrived_at = time.monotonic()
        self._first_token_at: float | None = None

    def start(self) -> EngineRequest:
        """Begins a run, and returns the request for a replica that knows nothing of it."""
        self.runs += 1
        self.rounds, self.confirmed = 0, False
        emitted, digests = tuple(self.emitted), tuple(self._digests)
        return replace(self.request, emitted=emitted, emitted_digests=digests)

    def record(self, update: Update) -> Update | None:
        """Returns the update as the caller should get it, or None if the caller has had it."""
        is_first, self._has_updated = not self._has_updated, True
        if update.replayed:
            return update if is_first else None
        if update.prefill:
            return update if self._first_token_at is None else None
        self.emitted += update.token_ids
        self._digests += (position.digest for position in update.trace)
        self.rounds += 1
        if self.rounds == CLEARING_ROUNDS:
            self.losses = self.isolated_losses = 0
        if self._first_token_at is None and update.token_ids:
            self._first_token_at, self._cached_tokens = time.monotonic(), update.cached_tokens
        return update if self.runs == 1 else self._over_all_runs(update)

    def _over_all_runs(self, update: Update) -> Update:
        """Corrects a resumed request's figures, since a replica's cover only its own run."""
        finish = update.finish
        if finish and self._first_token_at is not None:
            finish = replace(
                finish,
                cached_tokens=self._cached_tokens,
                ttft_seconds=self._first_token_at - self._arrived_at,
                decode_seconds=time.monotonic() - self._first_token_at,
            )
        return replace(update, cached_tokens=self._cached_tokens, finish=finish)


class ReplicaClient:
    """Sends requests to a replica in batches, and receives their updates, while `run` runs."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.requests: dict[str, TrackedRequest] = {}
        """The requests whose last update has not come, by id."""
        self.opened_at = time.monotonic()
        self._arrivals: list[EngineRequest] = []
        self._cancelled: list[str] = []
        self._has_outgoing = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return len(self.requests) >= self.replica.info.max_running_requests

    def start(self, tracked: TrackedRequest) -> None:
        self.requests[tracked.request.id] = tracked
        self._arrivals.append(tracked.start())
        self._has_outgoing.set()

    def cancel(self, tracked: TrackedRequest) -> None:
        self._cancelled.append(tracked.request.id)
        self._has_outgoing.set()

    async def run(self, on_updates: Callable[[list[Update]], None]) -> None:
        """Runs until it is cancelled, or raises what the replica raises."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._send_batches())
                while True:
                    on_updates(await self.replica.receive())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _send_batches(self) -> None:
        # One call at a time, so that a cancellation can never overtake its arrival.
        while True:
            await self._has_outgoing.wait()
            self._has_outgoing.clear()
            arrivals, self._arrivals = self._arrivals, []
            cancelled, self._cancelled = self._cancelled, []
            sent = [self.requests[request.id] for request in arrivals]
            await self.replica.send(arrivals, cancelled)
            for tracked in sent:
                tracked.confirmed = True
