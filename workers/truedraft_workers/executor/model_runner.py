"""Records a model's forward pass once, and replays it for each batch. Draft models use it too."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from truedraft_workers.config.checkpoint import Vision
from truedraft_workers.layers.batch import Batch, Feed
from truedraft_workers.layers.decoder import Decoder
from truedraft_workers.layers.kv_cache import KvCache
from truedraft_workers.ops.interface import Ops
from truedraft_workers.protocol.plan import NO_TOKEN, CacheState
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.sampling.logits_processor import WholeRows
from truedraft_workers.sampling.sampler import Pick, Sampler


class Accepted(NamedTuple):
    """The accepted path through a sequence's drafts, which takes the positions from `start` on."""

    state: CacheState
    start: int
    first_row: int
    drafts: Sequence[int]
    """Their indices among the sequence's drafts, whose rows follow from `first_row`."""


class ModelRunner:
    def __init__(
        self,
        ops: Ops,
        model: Decoder,
        limits: Limits,
        taps: Sequence[int] = (),
        ids_below: int | None = None,
        cache: KvCache | None = None,
        vision: Vision | None = None,
    ) -> None:
        """`taps` are the hidden states to leave in `tapped`, for a drafter to read.

        `ids_below` keeps the sampled tokens within another model's smaller vocabulary.
        `vision` allows images in a feed. It makes the embedding lookup a program of its own, which
        a text-only model need not pay for.
        """
        self.ops = ops
        self.model = model
        self.limits = limits
        self.cache = cache or KvCache(ops, model.stack, limits)
        self._batch = batch = Batch(limits, vision.rope_axes if vision else ())
        ids = min(ids_below or model.config.vocab_size, model.config.vocab_size)
        shards = [range(min(s.start, ids), min(s.stop, ids)) for s in model.lm_head.shards]
        own = shards[ops.comm.index]
        self._input = _MixedInput(ops, model, batch) if vision else None
        with ops.record() as program:
            embeddings = self._input.embeddings if self._input else model.embed(ops, batch)
            self._logits, self.tapped = model.forward(ops, embeddings, batch, self.cache, taps)
            self._sampler = Sampler(ops, program, self._logits, own)
        recurs = model.stack.is_recurrent
        self._recurrence = _RecurrentStates(ops, model, limits, self.cache) if recurs else None
        self.whole_rows = WholeRows(ops, self._logits, shards)
        with ops.record() as self._gather_logits:
            ops.all_gather(self._logits, model.lm_head.shards)

    def run(self, feed: Feed) -> list[Pick]:
        """Runs a pass, and returns the sampled token of each of the feed's outputs."""
        return [best[0] if best else Pick(NO_TOKEN, 0.0) for best in self.choices(feed)]

    def choices(self, feed: Feed) -> list[list[Pick]]:
        """Runs a pass, and returns the best few tokens of each output."""
        self._batch.load(feed)
        if self._input:
            self._input.fill(feed)
        elif feed.embeddings:
            raise ValueError("this model runner takes only token ids")
        return self._sampler.run(feed.samplings)

    def keep(self, accepted: Sequence[Accepted]) -> None:
        """Commits the accepted drafts of the last pass, in every kind of state."""
        for state, start, _, drafts in accepted:
            self.cache.keep(state, start, [start + draft for draft in drafts])
        if self._recurrence:
            self._recurrence.advance(accepted)

    def logits(self) -> NDArray[np.float32]:
        """The last run's whole rows of logits, valid until the next. Every rank must ask."""
        self._gather_logits.run()
        memory = self.ops.memory
        return memory.fetch(memory.array(self._logits.used()))


class _MixedInput:
    """Looks up every row's token, and then overwrites the rows that bring their own embeddings."""

    def __init__(self, ops: Ops, model: Decoder, batch: Batch) -> None:
        with ops.record() as self._look_up:
            self.embeddings = model.embed(ops, batch)
        self._array = ops.memory.array(self.embeddings.tensor)

    def fill(self, feed: Feed) -> None:
        if feed.embeddings and feed.cached_rows:
            raise ValueError("a pass with cached rows, which are moved, takes only token ids")
        self._look_up.run()
        for rows, values in feed.embeddings:
            self._array[rows.start : rows.stop] = values


class _RecurrentStates:
    """A pass stores recurrent states as of before the drafts. This adds the accepted ones."""

    def __init__(self, ops: Ops, model: Decoder, limits: Limits, cache: KvCache) -> None:
        self._batch = Batch(replace(limits, window=None))
        self._rows = torch.zeros(limits.rows, dtype=torch.int32)
        with ops.record() as self._advance:
            model.advance(ops, self._rows, self._batch, cache)

    def advance(self, accepted: Sequence[Accepted]) -> None:
        feed, rows = Feed(), []
        for state, start, first_row, drafts in accepted:
            if slots := state.recurrence:
                own = CacheState(state.pages, start, recurrence=replace(slots, source=slots.own))
                feed.resume(own, start, [0] * len(drafts))
                rows += [first_row + draft for draft in drafts]
        if rows:
            self._rows.numpy()[: len(rows)] = rows
            self._batch.load(feed)
            self._advance.run()
