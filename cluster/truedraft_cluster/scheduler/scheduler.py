"""Decides who runs in a round, and how far.

Grammars live in the ranks. This keeps track of which are compiling, and which can go.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count

from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_cluster.scheduler.sequence import Sequence
from truedraft_workers.protocol.plan import PAGE_TOKENS, Step
from truedraft_workers.protocol.rank_config import Limits


@dataclass(frozen=True, slots=True)
class Batch:
    steps: dict[Sequence, Step]
    preemptions: int


class Scheduler:
    """Continuous batching, first come first served.

    `running` followed by `queued` is always in order of arrival, and a sequence loses its pages
    only for the sake of an older one. So the oldest advances in every round, unless a slow grammar
    makes it rest, and none starves.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.running: list[Sequence] = []
        self.queued: deque[Sequence] = deque()

    @property
    def idle(self) -> bool:
        return not (self.running or self.queued)

    def add(self, sequence: Sequence) -> None:
        place = len(self.queued)
        if sequence.request.emitted:
            # The time that its replay took must not put a stream behind later arrivals.
            arrived_at = sequence.output.arrived_at
            while place and self.queued[place - 1].output.arrived_at > arrived_at:
                place -= 1
        self.queued.insert(place, sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.queued:
            self.queued.remove(sequence)
        sequence.release()

    def schedule(self) -> Batch:
        """Pages go to running sequences, then to new ones, and only then to drafts."""
        preemptions = self._cover_running()
        prefills = self._prefill_steps()
        decoding = [sequence for sequence in self.running if sequence.prefilled]
        awake = [sequence for sequence in decoding if not sequence.pace.rests]
        chosen = awake if awake or prefills else decoding
        widest = self._limits.widest_among(len(chosen))
        passes = {sequence: self._pass_step(sequence, widest) for sequence in chosen}
        return Batch(passes | prefills, preemptions)

    def _cover_running(self) -> int:
        """Finds a place for each newest token, and returns how many preemptions that took."""
        before, covered = len(self.running), 0
        while covered < len(self.running):
            sequence = self.running[covered]
            if sequence.reachable_positions >= len(sequence.tokens):
                sequence.cover(len(sequence.tokens))
                covered += 1
            else:
                youngest = self.running.pop()
                youngest.release()
                self.queued.appendleft(youngest)
        return before - covered

    def _prefill_steps(self) -> dict[Sequence, Step]:
        steps = {}
        budget = self._limits.prefill_tokens
        filling: set[bytes] = set()
        unfinished = (sequence for sequence in tuple(self.running) if not sequence.prefilled)
        while budget and (sequence := next(unfinished, None) or self._admit(filling)):
            start = sequence.processed
            end = min(len(sequence.tokens), start + budget)
            steps[sequence] = sequence.step(end, width=0)
            filling.update(sequence.keys_until(end))
            budget -= end - start
        return steps

    def _admit(self, filling: set[bytes]) -> Sequence | None:
        """Starts the first queued sequence, with pages for its whole prefill, if there is room.

        It waits a round for pages that others are `filling`, so equal prompts are prefilled once.
        """
        if not self.queued or len(self.running) == self._limits.sequences:
            return None
        sequence = self.queued[0]
        # Without a spare page for each of the others, it would be preempted almost at once.
        headroom = PAGE_TOKENS * sum(other.may_grow for other in self.running)
        sequence.reuse_pages()
        fits = sequence.reachable_positions >= len(sequence.tokens) + headroom
        if not fits or sequence.could_reuse(filling):
            sequence.release()
            return None
        sequence.cover(len(sequence.tokens))
        self.running.append(self.queued.popleft())
        return sequence

    def _pass_step(self, sequence: Sequence, widest: int) -> Step:
        end = len(sequence.tokens)
        # The peak is within the context, and a draft beyond it could not be committed.
        room = min(sequence.peak_positions, sequence.reachable_positions) - end
        width = min(sequence.width, room, widest)
        sequence.cover(end + width)
        return sequence.step(end, width)


class Grammars:
    """The coordinator's lock guards it."""

    def __init__(self) -> None:
        self._keys = map(str, count())
        self._compiling: set[Sequence] = set()
        self._answers: list[tuple[Sequence, Future[str | None]]] = []
        self._released: list[str] = []

    @property
    def has_work(self) -> bool:
        return bool(self._answers or self._released)

    def expect(self, sequence: Sequence) -> None:
        """Gives it a key of its own, which a request's id is not: that may be used again."""
        sequence.grammar_key = next(self._keys)
        self._compiling.add(sequence)

    def answer(self, sequence: Sequence, compiled: Future[str | None]) -> None:
        self._answers.append((sequence, compiled))

    def take_answers(self) -> Iterator[tuple[Sequence, str | None]]:
        """The sequences that need wait no longer, each with any error."""
        answers, self._answers = self._answers, []
        for sequence, compiled in answers:
            self._compiling.remove(sequence)
            if sequence.ended:
                self.release(sequence)
            else:
                yield sequence, _error_of(compiled)

    def release(self, sequence: Sequence) -> None:
        """Not while it compiles: the ranks would pass over the key, and then keep the grammar."""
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
