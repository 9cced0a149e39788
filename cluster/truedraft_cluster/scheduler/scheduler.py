"""Decides which sequences run in a round, and how many rows each gets."""

from collections import deque

from truedraft_cluster.scheduler.block_manager import BlockManager
from truedraft_cluster.scheduler.image_cache import ImageCache
from truedraft_cluster.scheduler.metrics import Metrics
from truedraft_cluster.scheduler.prefill_pacer import PrefillPacer, TimeBudget
from truedraft_cluster.scheduler.sequence import Sequence
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.protocol.plan import Step, TowerStep
from truedraft_workers.protocol.rank_config import Limits


class Scheduler:
    """Continuous batching, first come first served, with preemption by recomputation.

    `running` followed by `waiting` is in order of arrival, and a sequence is preempted only for
    the sake of one before it. So the first advances in every round, unless its grammar is
    throttled, and none starves. Only a prompt that waits for another's images is ever overtaken.
    """

    def __init__(self, limits: Limits, block_manager: BlockManager, metrics: Metrics) -> None:
        self._limits = limits
        self._blocks = block_manager
        self._metrics = metrics
        self.images = ImageCache()
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()

    @property
    def idle(self) -> bool:
        return not (self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        place = len(self.waiting)
        if sequence.request.emitted:
            # The time that its replay took must not put a stream behind later arrivals.
            arrived_at = sequence.output.arrived_at
            while place and self.waiting[place - 1].output.arrived_at > arrived_at:
                place -= 1
        self.waiting.insert(place, sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self._blocks.free(sequence)

    def schedule(self, pacer: PrefillPacer | None = None) -> dict[Sequence, Step]:
        """Pages go to running sequences, then to new ones, and only then to drafts."""
        self._grow_running()
        decoding = [sequence for sequence in self.running if sequence.prefilled]
        prefills = {}
        if self.waiting or len(decoding) < len(self.running):
            streams = [(len(sequence.tokens), sequence.width) for sequence in decoding]
            prefills = self._schedule_prefills(pacer.budget(streams) if pacer else None)
        unpaused = [sequence for sequence in decoding if not sequence.throttle.is_paused]
        chosen = unpaused if unpaused or prefills else decoding
        widest = self._limits.widest_among(len(chosen))
        return {sequence: self._decode_step(sequence, widest) for sequence in chosen} | prefills

    def schedule_tower(self) -> TowerStep | None:
        """Works only for the first prompt that has images left, so none is evicted before use."""
        for sequence in self.running:
            if image := sequence.next_image:
                key = sequence.image_key(image)
                return None if key in self.images else self.images.encode(key, image)
        return None

    def _grow_running(self) -> None:
        """Finds a slot for each sequence's newest token, and preempts the youngest if it must."""
        covered = 0
        while covered < len(self.running):
            sequence = self.running[covered]
            if self._blocks.allocatable_positions(sequence) >= len(sequence.tokens):
                self._blocks.allocate(sequence, len(sequence.tokens))
                covered += 1
            else:
                youngest = self.running.pop()
                self._blocks.free(youngest)
                self.waiting.appendleft(youngest)
                self._metrics.preemptions.inc()

    def _schedule_prefills(self, time: TimeBudget | None) -> dict[Sequence, Step]:
        """Chunked prefill: unfinished prompts and then new ones share the round's tokens and time.

        A prompt that waits for the vision tower takes none of them, and holds up no other.
        """
        steps = {}
        budget = self._limits.prefill_tokens
        filling: set[bytes] = set()
        delayed: set[bytes] = set()
        unfinished = (sequence for sequence in tuple(self.running) if not sequence.prefilled)
        while budget > 0 and (sequence := next(unfinished, None) or self._admit(filling, delayed)):
            start = sequence.processed
            end = sequence.chunk_end(budget, self.images)
            fitting = time.rows_for(start, end - start) if time and end > start else budget
            if fitting < end - start:
                budget = fitting
                end = sequence.chunk_end(budget, self.images) if budget else start
            if sequence.next_image and end < len(sequence.tokens):
                delayed.update(self._blocks.pending_keys(sequence, len(sequence.tokens)))
            if end > start:
                steps[sequence] = step = self._step(sequence, end, 0)
                filling.update(self._blocks.pending_keys(sequence, end))
                budget -= end - start
                if time:
                    time.spend(start, end - start)
                if step.image:
                    self.images.use(step.image_key)
        return steps

    def _admit(self, filling: set[bytes], delayed: set[bytes]) -> Sequence | None:
        """Starts the first waiting sequence, with pages for its whole prefill, if there is room.

        It waits for pages that are on disk, and for those that others are `filling`, so equal
        prompts are prefilled once. One that waits for pages `delayed` by images is passed over.
        """
        if len(self.running) == self._limits.sequences:
            return None
        blocks = self._blocks
        for sequence in self.waiting:
            if not delayed or delayed.isdisjoint(self._reusable_keys(sequence)):
                break
        else:
            return None
        # Without a spare page for each of the others, it would be preempted almost at once.
        headroom = PAGE_TOKENS * sum(other.may_grow for other in self.running)
        blocks.match_prefix(sequence)
        fits = blocks.allocatable_positions(sequence) >= len(sequence.tokens) + headroom
        waits = not fits or filling.intersection(self._reusable_keys(sequence))
        if waits or (blocks.disk and blocks.disk.holds_back(sequence)):
            blocks.free(sequence)
            return None
        blocks.admit(sequence)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return sequence

    def _reusable_keys(self, sequence: Sequence) -> list[bytes]:
        return self._blocks.pending_keys(sequence, sequence.skippable_positions)

    def _decode_step(self, sequence: Sequence, widest: int) -> Step:
        end = len(sequence.tokens)
        # A draft past the peak could not be committed, and might leave the context.
        room = min(sequence.peak_positions, self._blocks.allocatable_positions(sequence)) - end
        width = min(sequence.width, room, widest)
        self._blocks.allocate(sequence, end + width)
        return self._step(sequence, end, width)

    def _step(self, sequence: Sequence, end: int, width: int) -> Step:
        return sequence.step(end, width, *self._blocks.prepare(sequence, end, width))
