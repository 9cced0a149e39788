"""The rows of a pass that go on through the last layers, when those layers cache nothing.

Later tokens read nothing that such a layer computes, so a prompt's rows need not go through it.
That is most of the work of prefill in the small Gemma 4 models.
"""

from dataclasses import replace

import numpy as np
import torch

from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.layers.batch import Batch, Feed
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Rows


class NarrowedBatch(Batch):
    """Follows `whole`, and computes only its outputs. The other rows remain as ancestors."""

    def __init__(self, whole: Batch, *, page_ends: bool) -> None:
        """`page_ends` also keeps the last row that the pass has in each page."""
        super().__init__(whole.limits)
        self._page_ends = page_ends
        self._sources = torch.zeros(whole.limits.rows, dtype=torch.int32)
        self.places = torch.zeros_like(self._sources)
        """Where each row of `whole` is here. One that was left out has another's place."""
        whole.followers.append(self._follow)

    def narrow(self, ops: Ops, x: Rows, scratch: str) -> Rows:
        out = ops.scratch(scratch, self.rows, x.width)
        ops.select_rows(x, self._sources, out)
        return out

    def _follow(self, feed: Feed) -> None:
        computed, kept = np.ones(len(feed.tokens), bool), np.zeros(len(feed.tokens), bool)
        computed[feed.cached_rows], kept[feed.output_rows] = False, True
        if self._page_ends:
            kept |= np.array(feed.position) % PAGE_TOKENS == PAGE_TOKENS - 1
            kept |= np.diff(feed.table, append=-1) != 0
        kept &= computed
        sources = np.flatnonzero(kept[computed])
        self._sources.numpy()[: len(sources)] = sources
        self.places.numpy()[: feed.computed_rows] = (kept[computed].cumsum() - 1).clip(0)
        self.load(replace(feed, cached_rows=np.flatnonzero(~kept).tolist()))
