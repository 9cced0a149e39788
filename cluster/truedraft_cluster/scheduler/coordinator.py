"""The round: plan, run, commit.

Runs a coordinator's rounds for as long as there is work, and keeps their updates.
"""

import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Protocol

from tokenizers import Tokenizer

from truedraft_cluster.protocol.engine import EngineRequest, ReplicaLostError, Update
from truedraft_cluster.scheduler import output_processor
from truedraft_cluster.scheduler import sequence as pacing
from truedraft_cluster.scheduler.block_manager import RECURRENT, BlockManager, make_pools
from truedraft_cluster.scheduler.metrics import Metrics
from truedraft_cluster.scheduler.output_processor import OutputProcessor
from truedraft_cluster.scheduler.scheduler import Batch, Grammars, Scheduler
from truedraft_cluster.scheduler.sequence import Drafting, Output, Sequence
from truedraft_cluster.scheduler.width_tuner import WidthTuner
from truedraft_workers.protocol.cost_model import PassCosts
from truedraft_workers.protocol.plan import Plan, RoundResult, pages_for
from truedraft_workers.protocol.rank_config import Limits


class Ranks(Protocol):
    """All the ranks of a replica, as one."""

    def run(self, plan: Plan) -> RoundResult:
        """A plan that only releases grammars has no steps."""

    def prepare_grammar(
        self, key: str, grammar: str, emitted: tuple[int, ...] = ()
    ) -> Future[str | None]:
        """Returns at once. Resolves to an error or None when no rank is compiling it any more.

        The grammar starts after the `emitted` ids, and it is an error if it forbids them.
        """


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
        lockstep: bool = False,
        prefix_cache: bool = True,
    ) -> None:
        """`has_drafter` says whether there is one that needs a pool of its own.

        In `lockstep` that pool must always be as far on as the target's, whose states fill it.
        """
        self._ranks = ranks
        self._limits = limits
        self._tokenizer = tokenizer
        self._clock = clock
        self._eos_token_ids = eos_token_ids
        # A replica that decodes plainly has only lookup for a request that wants drafts.
        self._looks_up = looks_up or not (has_drafter or limits.width)
        self._lockstep = lockstep
        self._prefix_cache = prefix_cache
        self._tuner: WidthTuner | None = None
        self.pools = make_pools(limits, has_drafter)
        self.metrics = Metrics()
        self._scheduler = Scheduler(limits)
        self._committer = OutputProcessor(self.metrics)
        self._grammars = Grammars()
        self._sequences: dict[str, Sequence] = {}
        self._replays: dict[Sequence, output_processor.Replay] = {}
        self._updates: list[Update] = []
        self._changed = threading.Condition()
        self._retired = False

        running = self._scheduler.running
        self.metrics.running_requests.set_function(lambda: len(running))
        self.metrics.queued_requests.set_function(lambda: len(self._sequences) - len(running))
        for kind, pool in self.pools.items():
            if kind == RECURRENT:
                self.metrics.watch_states(pool)
            else:
                self.metrics.watch_pool(kind, pool)

    @property
    def idle(self) -> bool:
        return not (self._sequences or self._has_work())

    def adapt(self, costs: PassCosts) -> None:
        """From now on the width is only a ceiling, and rounds draft as much as pays."""
        self._tuner = WidthTuner(costs)

    def wait_for_work(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._retired or self._has_work())

    def retire(self) -> None:
        """From now on nothing waits for work."""
        with self._changed:
            self._retired = True
            self._changed.notify_all()

    def send(self, arrivals: Iterable[EngineRequest] = (), cancelled: Iterable[str] = ()) -> None:
        """Adds the arrivals, then cancels. The next round has each `abort`, unless it replays."""
        sequences = [self._sequence_of(request) for request in arrivals]
        with self._changed:
            for sequence in sequences:
                self._sequences[sequence.request.id] = sequence
                if sequence.request.emitted:
                    self._replays[sequence] = output_processor.Replay(sequence)
                else:
                    self._add(sequence)
            for request_id in cancelled:
                if victim := self._sequences.get(request_id):
                    self._cancel(victim)
            self._changed.notify()
        self._prepare_grammars(each for each in sequences if not each.request.emitted)

    def run_round(self) -> list[Update]:
        self._advance_replays()
        started_at = self._clock()
        with self._changed:
            batch = self._plan(started_at)
            released = self._grammars.take_released()
        if batch.steps:
            self._run(batch, released, started_at)
        elif released:
            self._ranks.run(Plan((), released_grammars=released))
        with self._changed:
            updates, self._updates = self._updates, []
        return updates

    def audit(self) -> list[str]:
        """What is wrong with the pools. Each page must be exactly one of free, cached and held."""
        with self._changed:
            tables = [each.holdings.tables for each in self._sequences.values()]
            return [
                f"{kind}: {fault}"
                for kind, pool in self.pools.items()
                for fault in pool.audit([each[kind].holding() for each in tables])
            ]

    def _has_work(self) -> bool:
        waits = bool(self._updates or self._replays)
        return waits or self._grammars.has_work or not self._scheduler.idle

    def _sequence_of(self, request: EngineRequest) -> Sequence:
        if request.emitted:  # They came with the first token.
            request = replace(request, prompt_logprobs=None)
        output = Output(request, self._tokenizer, self._eos_token_ids, self._clock())
        drafting = Drafting(request, self._limits, self._looks_up)
        holdings = BlockManager(self.pools, self._limits, self._lockstep)
        return Sequence(request, holdings, output, drafting, self._prefix_cache)

    def _add(self, sequence: Sequence) -> None:
        positions = sequence.peak_positions
        if positions > self._limits.context_length or pages_for(positions) > self._limits.pages:
            # It could never finish, and would hold up everyone behind it.
            error = f"the request needs {positions} positions, more than the replica can hold"
            self._report(sequence, self._committer.fail(sequence, error))
        elif sequence.request.grammar is not None:
            self._grammars.expect(sequence)
        else:
            self._start(sequence)

    def _start(self, sequence: Sequence) -> None:
        if reason := sequence.output.reason:
            self._report(sequence, self._committer.end(sequence, reason))
        else:
            self._scheduler.add(sequence)

    def _cancel(self, sequence: Sequence) -> None:
        if sequence in self._replays:
            self._replays[sequence].cancelled = True
        else:
            # A round in flight may still write to its pages. None is reused before it ends.
            self._report(sequence, self._committer.end(sequence, "abort"))

    def _advance_replays(self) -> None:
        with self._changed:
            done = output_processor.advance(self._replays)
            for each in done:
                self._updates.append(each.update())
                if each.error:
                    self._report(each.sequence, self._committer.fail(each.sequence, each.error))
                elif each.cancelled:
                    self._cancel(each.sequence)
                else:
                    self._add(each.sequence)
        self._prepare_grammars(each.sequence for each in done)

    def _prepare_grammars(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            key, request = sequence.grammar_key, sequence.request
            if key is not None and request.grammar is not None:
                call = self._ranks.prepare_grammar(key, request.grammar, request.emitted)
                call.add_done_callback(partial(self._on_compiled, sequence))

    def _on_compiled(self, sequence: Sequence, call: Future[str | None]) -> None:
        with self._changed:
            self._grammars.answer(sequence, call)
            self._changed.notify()

    def _plan(self, now: float) -> Batch:
        for sequence, error in self._grammars.take_answers():
            if error is None:
                self._start(sequence)
            else:
                self._report(sequence, self._committer.fail(sequence, error))
        batch = self._scheduler.schedule()
        self.metrics.preemptions.inc(batch.preemptions)
        for sequence in batch.steps:
            if not sequence.admitted:
                sequence.admitted = True
                prompt_tokens = len(sequence.request.prompt_ids)
                sequence.output.cached_tokens = min(sequence.processed, prompt_tokens)
                self.metrics.queue_time.observe(max(0.0, now - sequence.output.arrived_at))
        return batch

    def _run(self, batch: Batch, released_grammars: tuple[str, ...], started_at: float) -> None:
        steps = tuple(batch.steps.values())
        cost_model = self._tuner.cost_model(steps) if self._tuner else None
        result = self._ranks.run(Plan(steps, cost_model, released_grammars))
        with self._changed:
            self._commit(batch, result, started_at)
        if self._tuner:
            self._tuner.observe(steps, result, self._clock() - started_at)
        self.metrics.record_round(result, self._clock() - started_at, steps)

    def _commit(self, batch: Batch, result: RoundResult, started_at: float) -> None:
        now = self._clock()
        outcomes = dict(zip(batch.steps, result.steps, strict=True))
        for sequence, outcome in outcomes.items():
            if sequence.ended:
                continue
            update = self._committer.commit(sequence, outcome, now)
            if not (update and update.error):
                sequence.keep(outcome.target_length, outcome.draft_length)
            if update:
                self._report(sequence, update)
        if paces := [each.pace for each in self._scheduler.running if each.grammar_key is not None]:
            ran = {sequence.pace: outcome for sequence, outcome in outcomes.items()}
            pacing.settle(paces, ran, now - started_at)

    def _report(self, sequence: Sequence, update: Update) -> None:
        """Every request ends here, with its last update."""
        self._updates.append(update)
        if not (update.finish or update.error):
            return
        sequence.ended = True
        del self._sequences[sequence.request.id]
        self._scheduler.remove(sequence)
        self._grammars.release(sequence)
        self.metrics.record_ending(update.finish.reason if update.finish else "error")


class RoundLoop:
    """The next round never waits for the front door to fetch the last one's updates."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._updates: list[Update] = []
        self._changed = threading.Condition()
        self.lost: ReplicaLostError | None = None
        self._rounds = threading.Thread(target=self._run, name="rounds", daemon=True)
        self._rounds.start()

    def receive(self) -> list[Update] | ReplicaLostError:
        """Waits for updates. Those of rounds that were completed come before a loss."""
        with self._changed:
            self._changed.wait_for(lambda: self._updates or self.lost)
            if self.lost and not self._updates:
                return self.lost
            updates, self._updates = self._updates, []
            return updates

    def lose(self, cause: str) -> None:
        self._keep(ReplicaLostError(cause))

    def stop(self, cause: str) -> None:
        """Returns once no round is under way, and none will start."""
        self.lose(cause)
        self._coordinator.retire()
        self._rounds.join()

    def _keep(self, loss: ReplicaLostError) -> None:
        """Only the first, since later ones follow from it."""
        with self._changed:
            self.lost = self.lost or loss
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            while not self.lost:
                self._coordinator.wait_for_work()
                if updates := self._coordinator.run_round():
                    with self._changed:
                        self._updates += updates
                        self._changed.notify_all()
        except ReplicaLostError as error:
            self._keep(error)
        except BaseException as error:  # a panic in the tokenizer is not an Exception
            loss = ReplicaLostError(f"the coordinator failed: {error!r}")
            loss.add_note(traceback.format_exc())
            self._keep(loss)
