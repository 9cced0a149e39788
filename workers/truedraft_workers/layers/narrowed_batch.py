"""The rows of a pass that go on to the model's end, once nothing more is to be cached.

Later tokens read only what the layers cache. So a prompt's rows can stop at the keys and values of
the last layer that caches any, which in the small Gemma 4 models is under half of the way.
"""

from copy import copy
from dataclasses import replace

import numpy as np
import torch

from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.layers.batch import Batch, Feed
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Count, Rows


class NarrowedBatch(Batch):
    """Follows `whole`, and computes only its outputs. The other rows remain as ancestors."""

    def __init__(self, whole: Batch, *, page_ends: bool) -> None:
        """`page_ends` also keeps the last row that the pass has in each page."""
        super().__init__(whole.limits, whole.rope_axes)
        tables = whole.layout
        self.layout = replace(
            self.layout,
            pages=tables.pages,
            window_pages=tables.window_pages,
            entries=tables.entries,
        )
        self.outputs = whole.outputs
        self.to_cache = copy(whole)
        """`whole` if a row is left out here, and otherwise empty, as it is in decoding."""
        self.to_cache.rows = Count(whole.limits.rows)
        self._whole, self._page_ends = whole, page_ends
        self._every_row = np.arange(whole.limits.rows, dtype=np.int32)
        self._sources = torch.zeros(whole.limits.rows, dtype=torch.int32)
        self.places = torch.zeros_like(self._sources)
        """Where each row of `whole` is here. One that was left out has another's place."""
        self._source_array, self._place_array = self._sources.numpy(), self.places.numpy()
        whole.followers.append(self._follow)

    def narrow(self, ops: Ops, x: Rows, scratch: str) -> Rows:
        out = ops.scratch(scratch, self.rows, x.width)
        ops.select_rows(x, self._sources, out)
        return out

    def _follow(self, feed: Feed) -> None:
        total, computed = len(feed.tokens), feed.computed_rows
        used = max(total, len(feed.output_rows))
        self._by_row[:, :used] = self._whole._by_row[:, :used]
        if len(set(feed.output_rows)) >= computed:
            self.rows.set(computed)
            self._source_array[:computed] = self._place_array[:computed] = self._every_row[
                :computed
            ]
        else:
            self._leave_out(total, computed)
        self.to_cache.rows.set(computed if self.rows.get() < computed else 0)
        self._load_rope(feed)

    def _leave_out(self, total: int, computed: int) -> None:
        arrays, kept = self._arrays, np.zeros(total, bool)
        kept[arrays["output_rows"][: self.outputs.get()]] = True
        if self._page_ends:
            kept |= arrays["position"][:total] % PAGE_TOKENS == PAGE_TOKENS - 1
            kept[:computed] |= np.diff(arrays["table"][:computed], append=-1) != 0
        kept[computed:] = False
        self.rows.set(int(kept.sum()))
        self._source_array[:total] = self._move_last(~kept)
        self._place_array[:total] = (kept.cumsum() - 1).clip(0)
