"""The round: plan, run, commit."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from tokenizers import Tokenizer

from truedraft_cluster.coordinator.commit import Committer
from truedraft_cluster.coordinator.detokenizer import Detokenizer
from truedraft_cluster.coordinator.pages import PagePool
from truedraft_cluster.coordinator.scheduler import Batch, Scheduler
from truedraft_cluster.coordinator.sequence import Sequence
from truedraft_cluster.coordinator.tuner import Tuner
from truedraft_cluster.messages import Request, Update
from truedraft_cluster.metrics import Ending, Metrics
from truedraft_workers.plan import Plan, RoundResult, pages_for
from truedraft_workers.prices import PassCosts
from truedraft_workers.spec import Limits


class Ranks(Protocol):
    """All the ranks of a replica, as one."""

    def run(self, plan: Plan) -> RoundResult: ...


class Coordinator:
    """One thread runs the rounds. Others may call `send` at any time, also during a round."""

    def __init__(
        self,
        ranks: Ranks,
        limits: Limits,
        tokenizer: Tokenizer,
        eos_token_ids: frozenset[int],
        has_drafter: bool,
        clock: Callable[[], float] = time.monotonic,
        looks_up: bool = False,
    ) -> None:
        """`has_drafter` says whether there is one that needs a pool of its own."""
        self._ranks = ranks
        self._limits = limits
        self._tokenizer = tokenizer
        self._clock = clock
        self._eos_token_ids = eos_token_ids
        self._looks_up = looks_up
        self._tuner: Tuner | None = None
        kinds = ("target", "draft") if has_drafter else ("target",)
        self.pools = {kind: PagePool(limits.pages) for kind in kinds}
        self.metrics = Metrics()
        self._scheduler = Scheduler(limits)
        self._committer = Committer(self.metrics)
        self._sequences: dict[str, Sequence] = {}
        self._refusals: list[Update] = []
        self._changed = threading.Condition()

        self.metrics.running_requests.set_function(lambda: len(self._scheduler.running))
        self.metrics.queued_requests.set_function(lambda: len(self._scheduler.queued))
        for kind, pool in self.pools.items():
            self.metrics.watch_pool(kind, pool)

    @property
    def idle(self) -> bool:
        return not (self._sequences or self._refusals)

    def adapt(self, costs: PassCosts) -> None:
        """From now on the width is only a ceiling, and rounds draft as much as pays."""
        self._tuner = Tuner(costs)

    def wait_for_work(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.idle)

    def send(self, arrivals: Iterable[Request] = (), cancelled: Iterable[str] = ()) -> None:
        """Adds the arrivals, then cancels. A cancelled request gets no further update."""
        with self._changed:
            for request in arrivals:
                self._add(request)
            for request_id in cancelled:
                # A round in flight may still write to its pages. None is reused before it ends.
                if sequence := self._sequences.get(request_id):
                    self._end(sequence, "cancelled")
            self._changed.notify()

    def run_round(self) -> list[Update]:
        started_at = self._clock()
        with self._changed:
            updates, self._refusals = self._refusals, []
            batch = self._plan(started_at)
        if not batch.steps:
            return updates
        steps = tuple(batch.steps.values())
        result = self._ranks.run(Plan(steps, self._tuner.prices(steps) if self._tuner else None))
        with self._changed:
            updates += self._commit(batch, result)
        if self._tuner:
            self._tuner.observe(steps, result, self._clock() - started_at)
        self.metrics.record_round(result, self._clock() - started_at)
        return updates

    def _add(self, request: Request) -> None:
        stop_ids = frozenset() if request.ignore_eos else self._eos_token_ids
        detokenizer = Detokenizer(self._tokenizer)
        sequence = Sequence(
            request, self.pools, detokenizer, self._clock(), stop_ids, self._looks_up
        )
        positions = sequence.peak_positions
        if positions > self._limits.context_length or pages_for(positions) > self._limits.pages:
            # It could never finish, and would hold up everyone behind it.
            error = f"the request needs {positions} positions, more than the replica can hold"
            self._refusals.append(Update(request.id, error=error))
            self.metrics.record_ending("error")
        else:
            self._sequences[request.id] = sequence
            self._scheduler.add(sequence)

    def _plan(self, now: float) -> Batch:
        batch = self._scheduler.schedule()
        self.metrics.preemptions.inc(batch.preemptions)
        for sequence in batch.steps:
            if sequence.admitted_at is None:
                sequence.admitted_at = now
                self.metrics.queue_time.observe(max(0.0, now - sequence.arrived_at))
        return batch

    def _commit(self, batch: Batch, result: RoundResult) -> list[Update]:
        now = self._clock()
        updates = []
        for (sequence, step), outcome in zip(batch.steps.items(), result.steps, strict=True):
            if sequence.ended:
                continue
            if step.samples:
                update = self._committer.commit(sequence, outcome, now)
                updates.append(update)
                if update.finish or update.error:
                    self._end(sequence, update.finish.reason if update.finish else "error")
                    continue
            sequence.keep(outcome.target_length, outcome.draft_length)
        return updates

    def _end(self, sequence: Sequence, ending: Ending) -> None:
        sequence.ended = True
        del self._sequences[sequence.request.id]
        self._scheduler.remove(sequence)
        self.metrics.record_ending(ending)
