"""The prompts of a run, and the samples that the workers generate from them."""

import hashlib
import json
import logging
import random
from collections.abc import Sequence
from dataclasses import replace

from truedraft_cluster.frontend.tokenizer import PromptEncoder
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.request import Chat, Message
from truedraft_cluster.training.state import OutputDir, TrainerState
from truedraft_cluster.training.worker_group import WorkerGroup
from truedraft_workers.training.job import Job, Prompt, Shard
from truedraft_workers.training.worker import Worker
from truedraft_workers.utils.startup import SetupError

Content = str | list[dict[str, str]]
RawPrompts = Sequence[tuple[str, Content]]
"""Each prompt comes with its origin, for warnings."""

_MAX_HELD_OUT = 64
_HELD_OUT_EVERY = 8
_MAX_WARNINGS = 5

_GENERATION_SHARE = 0.3
_SLICE_SECONDS = 10.0
_SHARD_BYTES = 256 << 20
_BATCHES_IN_FLIGHT = 4

logger = logging.getLogger(__name__)


class PromptSet:
    """The prompts in a fixed random order, tokenized as the server would and only when needed."""

    def __init__(
        self,
        prompts: RawPrompts,
        encoder: PromptEncoder,
        raw: bool,
        max_tokens: int,
        context_length: int,
        seed: int,
    ) -> None:
        # A repeated prompt would get the same answer, and could be both held out and trained on.
        distinct: dict[bytes, tuple[str, Content]] = {}
        for origin, content in prompts:
            if isinstance(content, str) and not raw:
                content = [{"role": "user", "content": content}]
            key = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).digest()
            distinct.setdefault(key, (origin, content))
        if len(distinct) < 2:
            raise SetupError("--prompts needs at least 2 different prompts, as some are held out")
        if not (raw or encoder.has_chat_template):
            raise SetupError("the model has no chat template; give --raw")
        self.digest = hashlib.sha256(b"".join(distinct)).hexdigest()
        self._prompts = list(distinct.values())
        random.Random(seed).shuffle(self._prompts)
        self._encoder, self._max_tokens, self._context_length = encoder, max_tokens, context_length
        self.skipped = 0

    def __len__(self) -> int:
        return len(self._prompts)

    def get(self, index: int) -> Prompt | None:
        """Returns None for a prompt that the model cannot take, which must not end a long run."""
        origin, content = self._prompts[index]
        prompt = content if isinstance(content, str) else Chat([*map(_message, content)])
        try:
            tokens = self._encoder.encode(prompt).ids
        except InvalidRequestError as error:
            self.skipped += 1
            if self.skipped <= _MAX_WARNINGS:
                logger.warning("%s is skipped: %s", origin, error)
            return None
        max_length = min(len(tokens) + self._max_tokens, self._context_length)
        # Held-out prompts come early, but among the others, so that even a short run has both.
        held_out = index % _HELD_OUT_EVERY == 1 and index < _MAX_HELD_OUT * _HELD_OUT_EVERY
        return Prompt(index, tokens, max_length, held_out)


def _message(message: dict[str, str]) -> Message:
    return Message(message["role"], message["content"])


class Dataset:
    """Has the workers generate samples for a share of the time, within the disk limit.

    Generation comes before training. If it fills the disk limit, the rest of its share is spread
    over the run, and new samples replace the oldest.
    """

    def __init__(
        self,
        workers: WorkerGroup,
        job: Job,
        prompts: PromptSet,
        folder: OutputDir,
        state: TrainerState,
        budget_seconds: float,
        disk_bytes: int,
    ) -> None:
        self._workers, self._prompts, self._folder, self._state = workers, prompts, folder, state
        self._share_seconds = _GENERATION_SHARE * (budget_seconds - state.loading_seconds)
        self._shard_bytes = max(1, min(_SHARD_BYTES, disk_bytes // (8 * workers.size)))
        self._room_bytes = disk_bytes - workers.size * self._shard_bytes
        self._max_in_flight = _BATCHES_IN_FLIGHT * job.limits.sequences
        self._in_flight: list[set[int]] = [set() for _ in range(workers.size)]
        self._to_retry = list(state.unanswered)

    def shards(self, held_out: bool) -> list[Shard]:
        return [shard for shard in self._state.shards if shard.held_out == held_out]

    @property
    def has_both_splits(self) -> bool:
        return bool(self.shards(held_out=False) and self.shards(held_out=True))

    @property
    def is_complete(self) -> bool:
        state = self._state
        if state.asked == len(self._prompts) and not state.unanswered:
            return True
        return self.has_both_splits and state.answering_seconds >= self._share_seconds

    def needs_samples(self, seconds: float) -> bool:
        if self.is_complete:
            return False
        state = self._state
        is_filling = state.training_from is None and self._stored_bytes() <= self._room_bytes
        is_behind = state.answering_seconds < _GENERATION_SHARE * (seconds - state.loading_seconds)
        return is_filling or is_behind or not self.has_both_splits

    def generate(self) -> None:
        """Generates for a few seconds, which the caller adds to the state."""
        state = self._state
        self._evict()
        left = self._share_seconds - state.answering_seconds
        seconds, is_last = max(0.0, min(_SLICE_SECONDS, left)), left <= _SLICE_SECONDS
        results = self._workers.execute(
            Worker.generate,
            self._assign_prompts(),
            seconds,
            self._shard_bytes,
            is_last,
            state.next_shard,
        )
        state.next_shard += 2 * len(results)
        for in_flight, result in zip(self._in_flight, results, strict=True):
            in_flight.difference_update(result.finished)
            # All evaluations must use the same samples, so late held-out ones are trained on.
            state.shards += [
                replace(shard, held_out=False) if state.curve else shard for shard in result.shards
            ]
            state.answers += len(result.finished)
            state.answer_tokens += sum(shard.tokens for shard in result.shards)
        state.unanswered = sorted(set(self._to_retry).union(*self._in_flight))

    def _assign_prompts(self) -> list[list[Prompt]]:
        state = self._state
        assigned: list[list[Prompt]] = [[] for _ in self._in_flight]
        while self._to_retry or state.asked < len(self._prompts):
            worker = min(range(len(assigned)), key=lambda each: len(self._in_flight[each]))
            if len(self._in_flight[worker]) >= self._max_in_flight:
                break
            if self._to_retry:
                index = self._to_retry.pop(0)
            else:
                index, state.asked = state.asked, state.asked + 1
            if prompt := self._prompts.get(index):
                assigned[worker].append(prompt)
                self._in_flight[worker].add(index)
        return assigned

    def _stored_bytes(self) -> int:
        return sum(shard.size_bytes for shard in self.shards(held_out=False))

    def _evict(self) -> None:
        before = len(self._state.shards)
        while self._stored_bytes() > self._room_bytes and len(self.shards(held_out=False)) > 1:
            self._state.shards.remove(self.shards(held_out=False)[0])
        if len(self._state.shards) < before:
            self._folder.commit(self._state)
