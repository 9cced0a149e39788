"""Attention over vectors that all heads share."""

import torch

from truedraft_workers.ops.gpu.kernels import indexer, latent_attention, row_pages
from truedraft_workers.ops.gpu.kernels.attention import TILE_HEADS
from truedraft_workers.ops.gpu.kernels.tiles import ROWS
from truedraft_workers.ops.gpu.kernels.weights import BLOCKS_AT_ONCE
from truedraft_workers.ops.gpu.recorder import GpuRecorder, ceil_div, lanes_for, limits_of
from truedraft_workers.ops.gpu.sizes import SCORED_ROWS
from truedraft_workers.ops.operands import Entries, Layout, RowPages, Rows
from truedraft_workers.ops.quantizer import BLOCK_DEPTH
from truedraft_workers.parts.positions import NO_WINDOW, Window


class LatentOps(GpuRecorder):
    def store_rows(self, x: Rows, layout: Layout, cache: RowPages) -> None:
        grid = ROWS.value, ceil_div(x.width, BLOCKS_AT_ONCE.value * BLOCK_DEPTH), 1
        pool = *self._pool(cache, layout), _stride(cache), cache.every
        self._launch(row_pages.store_rows, x.count, grid, x, x.width, self._layout(layout), *pool)

    def compress(self, tokens: RowPages, layout: Layout, bias: torch.Tensor, out: Rows) -> None:
        ratio, gates = bias.shape
        self._launch(
            row_pages.compress,
            out.count,
            (1, ceil_div(out.width, row_pages.COMPRESSED_AT_ONCE.value), 1),
            *(self._layout(layout), *self._pool(tokens, layout), _stride(tokens)),
            *(ratio, self._constant(bias), gates, out, out.width),
            TOKENS=lanes_for(gates // out.width * ratio, least=2),
        )

    def select_entries(
        self,
        q: Rows,
        weights: Rows,
        layout: Layout,
        entries: Entries,
        chosen: int,
        most_positions: int,
    ) -> torch.Tensor:
        keys = entries.in_place
        most_entries = most_positions // keys.every + 1
        selected = min(chosen, most_entries)
        scores = self._shared("index scores", (SCORED_ROWS, most_entries), torch.float32)
        selection = self._shared("selection", (q.count.capacity, selected), torch.int32)
        self._launch(
            indexer.select_entries,
            q.count,
            (1, 1, 1),
            *(q, weights, weights.width, keys.width, self._layout(layout)),
            *(*self._pool(keys, layout), *self._pool(entries.displaced, layout)),
            *(_stride(keys), keys.every, scores, most_entries, selection, selected),
            most=SCORED_ROWS,
        )
        return selection

    def latent_attention(
        self,
        q: Rows,
        heads: int,
        layout: Layout,
        scale: float,
        out: Rows,
        *,
        entries: Entries | None = None,
        selection: torch.Tensor | None = None,
        recent: RowPages | None = None,
        window: Window = NO_WINDOW,
        sinks: torch.Tensor | None = None,
    ) -> None:
        in_place, displaced = (entries.in_place, entries.displaced) if entries else (None, None)
        keys, value_dim = in_place or recent, out.width // heads
        assert keys is not None, "there is nothing to attend to"
        value_tiles = ceil_div(value_dim, latent_attention.VALUE_COLUMNS.value)
        self._launch(
            latent_attention.latent_attention,
            q.count,
            (1, ceil_div(heads, TILE_HEADS.value), value_tiles),
            *(q, heads, keys.width, self._layout(layout)),
            *(*self._pool(in_place, layout), *self._pool(displaced, layout)),
            *(_stride(keys), keys.every, keys.first_slot),
            *(selection, 0 if selection is None else selection.shape[1]),
            *(*self._pool(recent, layout), *limits_of(window), (recent or keys).first_slot),
            *(self._constant(sinks), float(scale), out, value_dim),
            ANCHORED=window.anchored,
        )

    def _pool(self, cache: RowPages | None, layout: Layout) -> tuple[torch.Tensor | None, ...]:
        return (cache.tensor, self._pages(layout, cache.windowed)) if cache else (None, None)


def _stride(cache: RowPages) -> int:
    return cache.tensor.shape[2]
