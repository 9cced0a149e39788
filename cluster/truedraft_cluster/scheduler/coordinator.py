"""A replica's engine loop. Each round schedules a plan, has the ranks execute it, and commits.

The coordinator owns every request and every KV page. The ranks get an immutable plan, and return
tokens and timings.
"""

import math
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count, islice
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
from truedraft_cluster.scheduler.block_tables import BlockTables
from truedraft_cluster.scheduler.grammar_throttle import charge_round
from truedraft_cluster.scheduler.grammar_tracker import GrammarTracker
from truedraft_cluster.scheduler.metrics import Metrics
from truedraft_cluster.scheduler.output_processor import OutputProcessor, Replay, advance_replays
from truedraft_cluster.scheduler.prefill_pacer import PrefillPacer
from truedraft_cluster.scheduler.scheduler import Scheduler
from truedraft_cluster.scheduler.sequence import Output, Sequence
from truedraft_cluster.scheduler.width_tuner import WidthTuner
from truedraft_workers.config.kv_cache import DRAFT_RECURRENT, RECURRENT
from truedraft_workers.protocol.cost_model import PassCosts
from truedraft_workers.protocol.plan import Plan, RoundResult, Step, StepResult, pages_for
from truedraft_workers.protocol.rank_config import Limits


class Ranks(Protocol):
    """All the ranks of a replica, as one."""

    def run(self, plan: Plan) -> RoundResult:
        """A plan may have no steps."""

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
        disk_cache: bool = False,
    ) -> None:
        """`has_drafter` says whether there is a drafter that needs a KV pool of its own.

        A `lockstep` drafter reads the target's hidden states, so its cache can never lag behind the
        target's. With `looks_up`, prompt lookup may propose drafts. With `disk_cache`, the ranks
        have a folder for the prefix cache.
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
        self._step_timeout_seconds = step_timeout_seconds
        self._tuner: WidthTuner | None = None
        self._pacer: PrefillPacer | None = None
        self.metrics = Metrics()
        self._block_manager = BlockManager(limits, has_drafter, prefix_cache, disk_cache)
        self._disk = self._block_manager.disk
        self.pools = self._block_manager.pools
        self._scheduler = Scheduler(limits, self._block_manager, self.metrics)
        self._outputs = OutputProcessor(self.metrics)
        self._grammars = GrammarTracker()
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
            if self._disk:
                self._disk.begin_round()
            batch = self._schedule(started_at)
            tower = self._scheduler.schedule_tower()
            next_up = islice(self._scheduler.waiting, self._limits.sequences)
            disk = self._disk.plan(next_up) if self._disk else None
            released = self._grammars.take_released()
        if (steps := tuple(batch.values())) or tower or disk:
            tuner = self._tuner if steps else None
            cost_model = tuner.cost_model(steps) if tuner else None
            result = self._ranks.run(Plan(steps, cost_model, released, tower, disk))
            with self._changed:
                if result.encoded:
                    self._scheduler.images.finish()
                if self._disk and disk and result.disk:
                    self._disk.commit(result.disk)
                    self.metrics.record_disk(disk, result.disk)
                self._commit(dict(zip(batch, result.steps, strict=True)), started_at)
            seconds = self._clock() - started_at - result.tower_seconds
            seconds -= result.disk.seconds if result.disk else 0.0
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

    def flush(self) -> None:
        """Aborts running requests, and waits until all is on disk. No round may be under way."""
        if not self._disk:
            return
        with self._changed:
            for sequence in tuple(self._scheduler.running):
                self._cancel(sequence)
            self._disk.begin_round()
            step = self._disk.plan((), flush=True)
        if step and (result := self._ranks.run(Plan((), disk=step)).disk):
            self.metrics.record_disk(step, result)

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
        waits = bool(self._updates or self._replays or (self._disk and self._disk.has_work))
        return waits or self._grammars.has_work or not self._scheduler.idle

    def _sequence_of(self, request: EngineRequest) -> Sequence:
        if request.emitted:  # The prompt's logprobs were sent with its first token.
            request = replace(request, prompt_logprobs=None)
        output = Output(request, self._tokenizer, self._eos_token_ids, self._clock())
        tables = BlockTables(self.pools, self._limits, self._lockstep)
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


class RoundLoop:
    """Runs rounds on a thread and buffers their updates, so none waits for the front door."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._updates: list[Update] = []
        self._changed = threading.Condition()
        self.lost: ReplicaLostError | None = None
        self._ended_well = False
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
        """Returns once no round is under way, none will start, and prefixes are on disk."""
        self._record_loss(stopped := ReplicaLostError(cause))
        self._coordinator.retire()
        self._rounds.join()
        if self.lost is stopped and self._ended_well:
            with suppress(ReplicaLostError):
                self._coordinator.flush()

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
            self._ended_well = True
        except ReplicaLostError as error:
            self._record_loss(error)
        except BaseException as error:  # a panic in the tokenizer is not an Exception
            loss = ReplicaLostError(f"the coordinator failed: {error!r}")
            loss.add_note(traceback.format_exc())
            self._record_loss(loss)
