"""A replica's engine loop. Each round schedules a plan, has the ranks execute it, and commits.

The coordinator owns every request and every KV page. The ranks get an immutable plan, and return
tokens and timings.
"""

import math
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Protocol

from tokenizers import Tokenizer

from truedraft_cluster.protocol.engine import (
    EngineRequest,
    FinishReason,
    ReplicaInfo,
    ReplicaLostError,
    Update,
)
from truedraft_cluster.scheduler.block_manager import BlockManager
from truedraft_cluster.scheduler.block_pool import DRAFT_RECURRENT, RECURRENT, BlockTables
from truedraft_cluster.scheduler.grammar_throttle import charge_round
from truedraft_cluster.scheduler.metrics import Metrics
from truedraft_cluster.scheduler.output_processor import OutputProcessor, Replay, advance_replays
from truedraft_cluster.scheduler.prefill_pacer import PrefillPacer
from truedraft_cluster.scheduler.scheduler import Scheduler
from truedraft_cluster.scheduler.sequence import Output, Sequence
from truedraft_cluster.scheduler.width_tuner import WidthTuner
from truedraft_workers.protocol.cost_model import PassCosts
from truedraft_workers.protocol.plan import Plan, RoundResult, Step, StepResult, pages_for
from truedraft_workers.protocol.rank_config import Limits


class Ranks(Protocol):
    """All the ranks of a replica, as one."""

    def run(self, plan: Plan) -> RoundResult:
        """A plan that only releases grammars or runs the vision tower has no steps."""

    def prepare_grammar(
        self, key: str, grammar: str, emitted: tuple[int, ...] = ()
    ) -> Future[str | None]:
        """Starts compiling on every rank. The future gives an error or None once all are done.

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
        step_timeout_seconds: float = math.inf,
    ) -> None:
        """`has_drafter` says whether there is a drafter that needs a KV pool of its own.

        A `lockstep` drafter reads the target's hidden states, so its cache can never lag behind the
        target's. With `looks_up`, prompt lookup may propose drafts.
        """
        self._ranks = ranks
        self._limits = limits
        self._tokenizer = tokenizer
        self._clock = clock
        self._eos_token_ids = eos_token_ids
        # A replica that decodes plainly has only lookup for a request that wants drafts.
        self._looks_up = looks_up or not (has_drafter or limits.width)
        self._prefix_cache = prefix_cache
        self._step_timeout_seconds = step_timeout_seconds
        self._tuner: WidthTuner | None = None
        self._pacer: PrefillPacer | None = None
        self.metrics = Metrics()
        self._block_manager = BlockManager(limits, has_drafter, lockstep, prefix_cache)
        self.pools = self._block_manager.pools
        self._scheduler = Scheduler(limits, self._block_manager, self.metrics)
        self._outputs = OutputProcessor(self.metrics)
        self._grammars = _GrammarTracker()
        self._sequences: dict[str, Sequence] = {}
        self._replays: dict[Sequence, Replay] = {}
        self._updates: list[Update] = []
        self._changed = threading.Condition()
        self._retired = False

        running = self._scheduler.running
        self.metrics.running_requests.set_function(lambda: len(running))
        self.metrics.queued_requests.set_function(lambda: len(self._sequences) - len(running))
        for kind, pool in self.pools.items():
            if kind == RECURRENT:
                self.metrics.watch_states(pool)
            elif kind != DRAFT_RECURRENT:
                self.metrics.watch_pool(kind, pool)

    @property
    def idle(self) -> bool:
        return not (self._sequences or self._has_work())

    def describe(self, info: ReplicaInfo) -> None:
        """Takes what the ranks reported when they had loaded."""
        self.metrics.describe(info)
        if info.rank.costs:
            self.adapt(info.rank.costs)
        if costs := info.rank.costs or info.rank.rough_costs:
            self.pace(costs)

    def pace(self, costs: PassCosts) -> None:
        """Sizes chunks of prefill by time. Without it, each has the most rows that limits allow."""
        self._pacer = PrefillPacer(costs, self._step_timeout_seconds)

    def adapt(self, costs: PassCosts) -> None:
        """Turns on `--width auto`: the width becomes a ceiling, and a cost model picks drafts."""
        self._tuner = WidthTuner(costs)

    def wait_for_work(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._retired or self._has_work())

    def retire(self) -> None:
        """Wakes `wait_for_work`, and makes later calls return at once."""
        with self._changed:
            self._retired = True
            self._changed.notify_all()

    def send(self, arrivals: Iterable[EngineRequest] = (), cancelled: Iterable[str] = ()) -> None:
        """Adds the arrivals, then cancels. An abort comes in the next round or after a replay."""
        sequences = [self._sequence_of(request) for request in arrivals]
        with self._changed:
            for sequence in sequences:
                self._sequences[sequence.request.id] = sequence
                if sequence.request.emitted:
                    self._replays[sequence] = Replay(sequence)
                else:
                    self._add(sequence)
            for request_id in cancelled:
                if victim := self._sequences.get(request_id):
                    self._cancel(victim)
            self._changed.notify()
        self._prepare_grammars(each for each in sequences if not each.request.emitted)

    def run_round(self) -> list[Update]:
        """Schedules, executes and commits. The lock is not held while the ranks work."""
        self._advance_replays()
        started_at = self._clock()
        with self._changed:
            batch = self._schedule(started_at)
            tower = self._scheduler.schedule_tower()
            released = self._grammars.take_released()
        if (steps := tuple(batch.values())) or tower:
            tuner = self._tuner if steps else None
            cost_model = tuner.cost_model(steps) if tuner else None
            result = self._ranks.run(Plan(steps, cost_model, released, tower))
            with self._changed:
                if result.encoded:
                    self._scheduler.images.finish()
                self._commit(dict(zip(batch, result.steps, strict=True)), started_at)
            seconds = self._clock() - started_at - result.tower_seconds
            if tuner:
                tuner.observe(steps, result, seconds)
            if self._pacer:
                self._pacer.observe(steps, result, seconds)
            self.metrics.record_round(result, seconds, steps)
        elif released:
            self._ranks.run(Plan((), released_grammars=released))
        with self._changed:
            updates, self._updates = self._updates, []
        return updates

    def audit(self) -> list[str]:
        """Lists leaks and other faults: each page must be exactly one of free, cached and held."""
        with self._changed:
            return self._block_manager.audit(self._sequences.values())

    def _schedule(self, now: float) -> dict[Sequence, Step]:
        for sequence, error in self._grammars.take_compiled():
            if error is None:
                self._start(sequence)
            else:
                self._end(sequence, error=error)
        batch = self._scheduler.schedule(self._pacer)
        for sequence in self._scheduler.running:
            if not sequence.admitted:
                sequence.admitted = True
                prompt_tokens = len(sequence.request.prompt_ids)
                sequence.output.cached_tokens = min(sequence.processed, prompt_tokens)
                self.metrics.queue_time.observe(max(0.0, now - sequence.output.arrived_at))
        return batch

    def _commit(self, results: dict[Sequence, StepResult], started_at: float) -> None:
        now = self._clock()
        for sequence, result in results.items():
            if sequence.ended:  # It was cancelled during the round.
                continue
            update = self._outputs.commit(sequence, result, now)
            if not (update and update.error):
                self._block_manager.commit(sequence, result)
            if update:
                self._report(sequence, update)
        running = self._scheduler.running
        if throttles := [each.throttle for each in running if each.grammar_key is not None]:
            ran = {sequence.throttle: result for sequence, result in results.items()}
            charge_round(throttles, ran, now - started_at)

    def _has_work(self) -> bool:
        waits = bool(self._updates or self._replays)
        return waits or self._grammars.has_work or not self._scheduler.idle

    def _sequence_of(self, request: EngineRequest) -> Sequence:
        if request.emitted:  # The prompt's logprobs were sent with its first token.
            request = replace(request, prompt_logprobs=None)
        output = Output(request, self._tokenizer, self._eos_token_ids, self._clock())
        tables = BlockTables(self.pools, self._limits)
        return Sequence(request, tables, output, self._limits, self._looks_up, self._prefix_cache)

    def _add(self, sequence: Sequence) -> None:
        positions = sequence.peak_positions
        if positions > self._limits.context_length or pages_for(positions) > self._limits.pages:
            # It could never finish, and would hold up everyone behind it.
            error = f"the request needs {positions} positions, more than the replica can hold"
            self._end(sequence, error=error)
        elif sequence.request.grammar is not None:
            self._grammars.expect(sequence)
        else:
            self._start(sequence)

    def _start(self, sequence: Sequence) -> None:
        if reason := sequence.output.reason:
            self._end(sequence, reason)
        else:
            self._scheduler.add(sequence)

    def _cancel(self, sequence: Sequence) -> None:
        if sequence in self._replays:
            self._replays[sequence].cancelled = True
        else:
            # A round in flight may still write to its pages. None is reused before it ends.
            self._end(sequence, "abort")

    def _advance_replays(self) -> None:
        with self._changed:
            done = advance_replays(self._replays)
            for each in done:
                self._updates.append(each.update())
                if each.error:
                    self._end(each.sequence, error=each.error)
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
            self._grammars.mark_compiled(sequence, call)
            self._changed.notify()

    def _end(
        self, sequence: Sequence, reason: FinishReason | None = None, error: str | None = None
    ) -> None:
        self._report(sequence, self._outputs.end(sequence, reason, error))

    def _report(self, sequence: Sequence, update: Update) -> None:
        """Queues an update. Every request ends here, with its last one."""
        self._updates.append(update)
        if not (update.finish or update.error):
            return
        sequence.ended = True
        del self._sequences[sequence.request.id]
        self._scheduler.remove(sequence)
        self._grammars.release(sequence)
        self.metrics.record_ending(update.finish.reason if update.finish else "error")


class _GrammarTracker:
    """Which grammars the ranks are compiling or may drop. The coordinator's lock guards it."""

    def __init__(self) -> None:
        self._keys = map(str, count())
        self._compiling: set[Sequence] = set()
        self._compiled: list[tuple[Sequence, Future[str | None]]] = []
        self._released: list[str] = []

    @property
    def has_work(self) -> bool:
        return bool(self._compiled or self._released)

    def expect(self, sequence: Sequence) -> None:
        """Gives the grammar a unique key, since a request's id may be used again."""
        sequence.grammar_key = next(self._keys)
        self._compiling.add(sequence)

    def mark_compiled(self, sequence: Sequence, compiled: Future[str | None]) -> None:
        self._compiled.append((sequence, compiled))

    def take_compiled(self) -> Iterator[tuple[Sequence, str | None]]:
        """Yields the live sequences whose grammars are ready, each with any error."""
        done, self._compiled = self._compiled, []
        for sequence, compiled in done:
            self._compiling.remove(sequence)
            if sequence.ended:
                self.release(sequence)
            else:
                yield sequence, _error_of(compiled)

    def release(self, sequence: Sequence) -> None:
        """A grammar is released only once it is compiled, or the ranks would keep it forever."""
        if sequence.grammar_key is not None and sequence not in self._compiling:
            self._released.append(sequence.grammar_key)

    def take_released(self) -> tuple[str, ...]:
        released, self._released = tuple(self._released), []
        return released


def _error_of(compiled: Future[str | None]) -> str | None:
    try:
        return compiled.result()
    except ReplicaLostError:
        raise
    except Exception as error:
        return f"the grammar could not be prepared: {error!r}"


class RoundLoop:
    """Runs rounds on a thread and buffers their updates, so none waits for the front door."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._updates: list[Update] = []
        self._changed = threading.Condition()
        self.lost: ReplicaLostError | None = None
        self.round: int | None = None
        """The number of the round under way, by which the watchdog tells one that never ends."""
        self._rounds = threading.Thread(target=self._run, name="rounds", daemon=True)
        self._rounds.start()

    def receive(self) -> list[Update] | ReplicaLostError:
        """Waits for updates. A loss is returned only after the updates of all completed rounds."""
        with self._changed:
            self._changed.wait_for(lambda: self._updates or self.lost)
            if self.lost and not self._updates:
                return self.lost
            updates, self._updates = self._updates, []
            return updates

    def stop(self, cause: str) -> None:
        """Returns once no round is under way, and none will start."""
        self._record_loss(ReplicaLostError(cause))
        self._coordinator.retire()
        self._rounds.join()

    def _record_loss(self, loss: ReplicaLostError) -> None:
        """Keeps only the first loss, since later ones follow from it."""
        with self._changed:
            self.lost = self.lost or loss
            self._changed.notify_all()

    def _run(self) -> None:
        numbers = count(1)
        try:
            while not self.lost:
                self._coordinator.wait_for_work()
                self.round = next(numbers)
                try:
                    updates = self._coordinator.run_round()
                finally:
                    self.round = None
                if updates:
                    with self._changed:
                        self._updates += updates
                        self._changed.notify_all()
        except ReplicaLostError as error:
            self._record_loss(error)
        except BaseException as error:  # a panic in the tokenizer is not an Exception
            loss = ReplicaLostError(f"the coordinator failed: {error!r}")
            loss.add_note(traceback.format_exc())
            self._record_loss(loss)
