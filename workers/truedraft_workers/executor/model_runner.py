"""A causal model with its cache and its recorded pass. Targets and drafter models both are one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from truedraft_workers.layers.batch import Batch, Feed
from truedraft_workers.layers.decoder import Decoder
from truedraft_workers.layers.kv_cache import KvCache
from truedraft_workers.ops.interface import Ops
from truedraft_workers.protocol.plan import State
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.sampling.logits_processor import WholeRows
from truedraft_workers.sampling.sampler import Pick, Sampler


class Accepted(NamedTuple):
    """A path through a sequence's drafts, which takes the positions from `start` on."""

    state: State
    start: int
    first_row: int
    guesses: Sequence[int]
    """Each one's place among the sequence's drafts, whose rows follow from `first_row`."""


class ModelRunner:
    def __init__(
        self,
        ops: Ops,
        model: Decoder,
        limits: Limits,
        taps: Sequence[int] = (),
        ids_below: int | None = None,
        cache: KvCache | None = None,
    ) -> None:
        """`ids_below` keeps the picks within another model's smaller vocabulary."""
        self.ops = ops
        self.model = model
        self.cache = cache or KvCache(ops, model.stack, limits)
        self._batch = batch = Batch(limits)
        ids = min(ids_below or model.config.vocab_size, model.config.vocab_size)
        shards = [range(min(s.start, ids), min(s.stop, ids)) for s in model.lm_head.shards]
        own = shards[ops.comm.index]
        with ops.record() as self._forward:
            self._logits, self.tapped = model.forward(ops, batch, self.cache, taps)
            self._sampler = Sampler(ops, self._logits, own, batch.temperature, batch.noise_key)
        recurs = model.stack.is_recurrent
        self._recurrence = _Recurrence(ops, model, limits, self.cache) if recurs else None
        self.whole = WholeRows(ops, self._logits, shards)
        with ops.record() as self._gather_logits:
            ops.all_gather(self._logits, model.lm_head.shards)

    def run(self, feed: Feed) -> list[Pick]:
        """A pick for each of the feed's outputs."""
        self._batch.load(feed)
        self._forward.run()
        return self._sampler.picks()

    def choices(self, feed: Feed) -> list[list[Pick]]:
        """The best few picks for each output."""
        self._batch.load(feed)
        self._forward.run()
        return self._sampler.choices()

    def keep(self, accepted: Sequence[Accepted]) -> None:
        """Commits drafts of the last pass, in every kind of state."""
        for state, start, _, guesses in accepted:
            self.cache.keep(state, start, [start + guess for guess in guesses])
        if self._recurrence:
            self._recurrence.advance(accepted)

    def logits(self) -> NDArray[np.float32]:
        """The last run's whole rows of logits, valid until the next. Every rank must ask."""
        self._gather_logits.run()
        memory = self.ops.memory
        return memory.fetch(memory.array(self._logits.used()))


class _Recurrence:
    """A pass leaves recurrent states before the drafts. This takes them through accepted ones."""

    def __init__(self, ops: Ops, model: Decoder, limits: Limits, cache: KvCache) -> None:
        self._batch = Batch(replace(limits, window=None))
        self._rows = torch.zeros(limits.rows, dtype=torch.int32)
        with ops.record() as self._advance:
            model.advance(ops, self._rows, self._batch, cache)

    def advance(self, accepted: Sequence[Accepted]) -> None:
        feed, rows = Feed(), []
        for state, start, first_row, guesses in accepted:
            if slots := state.recurrence:
                own = State(state.pages, start, recurrence=replace(slots, source=slots.own))
                feed.resume(own, start, [0] * len(guesses))
                rows += [first_row + guess for guess in guesses]
        if rows:
            self._rows.numpy()[: len(rows)] = rows
            self._batch.load(feed)
            self._advance.run()
