"""One place in the fleet: its replica, and the requests that it has to try alone.

Carries requests to one replica in batches, and its updates back.

What it takes to go on with a request on another replica.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from truedraft_cluster.protocol.engine import (
    EngineRequest,
    Finish,
    Replica,
    ReplicaLostError,
    SpecStats,
    Update,
)

Listener = Callable[[str, Update | ReplicaLostError], None]
"""Gets a request's id with each update, or with the reason why no replica can finish it."""

CLEARING_ROUNDS = 16
"""A request that a replica survives for this many rounds did not cause the losses before them."""

_NO_PASSES = SpecStats(0, 0, 0, 0.0, 0.0, ())


def aborted(request_id: str, completion_tokens: int = 0) -> Update:
    """The last update of a request that was on no replica when it was cancelled."""
    return Update(request_id, finish=Finish("abort", completion_tokens, _NO_PASSES, 0.0, 0.0, None))


class Job:
    """A request, with all the output that its client has been given."""

    def __init__(self, request: EngineRequest, name: str, order: int) -> None:
        self.request = request
        self.name = name
        """What the client and the log call it."""
        self.order = order
        self.emitted = list(request.emitted)
        self._digests = list(request.emitted_digests)
        self.runs = 0
        self.losses = 0
        """Replicas that were lost with it, since it was last cleared."""
        self.lone_losses = 0
        """Those of them that it had to itself, on trial."""
        self.lost_at = 0.0
        self.arrived = False
        """Whether its latest replica has confirmed that it has it."""
        self.rounds = 0
        """That gave it tokens, in its latest run."""
        self.cancelled = False
        self._has_updated = False
        self._cached_tokens = 0
        self._arrived_at = time.monotonic()
        self._first_token_at: float | None = None

    def start(self) -> EngineRequest:
        """The request for a replica that knows nothing of it."""
        self.runs += 1
        self.rounds, self.arrived = 0, False
        emitted, digests = tuple(self.emitted), tuple(self._digests)
        return replace(self.request, emitted=emitted, emitted_digests=digests)

    def take(self, update: Update) -> Update | None:
        """The update as the client should get it, unless the client has had it already."""
        is_first, self._has_updated = not self._has_updated, True
        if update.replayed:
            return update if is_first else None
        self.emitted += update.token_ids
        self._digests += (position.digest for position in update.trace)
        self.rounds += 1
        if self.rounds == CLEARING_ROUNDS:
            self.losses = self.lone_losses = 0
        if self._first_token_at is None and update.token_ids:
            self._first_token_at, self._cached_tokens = time.monotonic(), update.cached_tokens
        return update if self.runs == 1 else self._over_all_runs(update)

    def _over_all_runs(self, update: Update) -> Update:
        """A replica's figures cover only its own run."""
        finish = update.finish
        if finish and self._first_token_at is not None:
            finish = replace(
                finish,
                cached_tokens=self._cached_tokens,
                ttft_seconds=self._first_token_at - self._arrived_at,
                decode_seconds=time.monotonic() - self._first_token_at,
            )
        return replace(update, cached_tokens=self._cached_tokens, finish=finish)


class Link:
    """It lasts as long as its replica. Nothing moves unless `run` is running."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.jobs: dict[str, Job] = {}
        """Those whose last update has not come."""
        self.opened_at = time.monotonic()
        self._arrivals: list[EngineRequest] = []
        self._cancelled: list[str] = []
        self._has_outgoing = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return len(self.jobs) >= self.replica.info.max_running_requests

    def start(self, job: Job) -> None:
        self.jobs[job.request.id] = job
        self._arrivals.append(job.start())
        self._has_outgoing.set()

    def cancel(self, job: Job) -> None:
        self._cancelled.append(job.request.id)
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
            jobs = [self.jobs[request.id] for request in arrivals]
            await self.replica.send(arrivals, cancelled)
            for job in jobs:
                job.arrived = True


LOSSES_BEFORE_TRIAL = 2
"""One loss says nothing about the requests: any process can be killed."""
MOST_LONE_LOSSES = 3
"""For a request that gets a little further each time. One that gets nowhere is blamed at once."""


@dataclass(eq=False)
class Member:
    """After a rebuild it runs each suspect alone, and takes other work only when none is left."""

    index: int
    link: Link | None
    """None while the replica is down."""
    suspects: list[Job] = field(default_factory=list)
    on_trial: Job | None = None
    dismissed: bool = False
    """The job on trial was cleared, and has been cancelled to make way for the next."""

    @property
    def is_open(self) -> bool:
        return not (self.suspects or self.on_trial)

    def advance_trials(self) -> None:
        link, job = self.link, self.on_trial
        if link is None:
            return
        if job and job.request.id in link.jobs:
            if job.losses or self.dismissed:
                return
            if self.suspects:
                self.dismissed = True
                link.cancel(job)
                return
        self.on_trial, self.dismissed = self.suspects.pop() if self.suspects else None, False
        if self.on_trial:
            link.start(self.on_trial)

    def lose(self) -> tuple[list[Job], Job | None]:
        """Gives the jobs that may go on anywhere, and the one that was shown to be the cause."""
        assert self.link
        jobs, alone, opened_at = list(self.link.jobs.values()), self.on_trial, self.link.opened_at
        self.link, self.on_trial, self.dismissed = None, None, False
        if alone and alone.losses:
            alone.lone_losses += 1
            if not alone.rounds or alone.lone_losses >= MOST_LONE_LOSSES:
                return self.release_suspects(), alone
        for job in jobs:
            # Otherwise it was sent to a replica that had gone with its last, as on a lost host.
            if job.arrived or job.lost_at < opened_at:
                job.losses += 1
            job.lost_at = time.monotonic()
        suspects = [job for job in jobs if job.losses >= LOSSES_BEFORE_TRIAL and not job.cancelled]
        # They are tried from the end: the newest first, since the others had run without harm.
        self.suspects = suspects + self.suspects
        return [job for job in jobs if job not in suspects], None

    def release_suspects(self) -> list[Job]:
        """One more loss makes them suspects again."""
        released, self.suspects = self.suspects, []
        return released
