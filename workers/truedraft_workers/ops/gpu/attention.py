"""The GPU ops that keep or read a cache: paged attention, latent attention and recurrent layers."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from truedraft_workers.config.attention import NO_WINDOW, Window
from truedraft_workers.config.kv_cache import KvStore
from truedraft_workers.config.sharding import BLOCK_DEPTH, heads_read_by
from truedraft_workers.ops.gpu.device import Grid
from truedraft_workers.ops.gpu.discovery import ATTENTION_SPLITS, SCORED_ROWS, split_floats
from truedraft_workers.ops.gpu.kernels import attention, latent_attention, recurrent
from truedraft_workers.ops.gpu.kernels.common import COLUMNS, ROWS
from truedraft_workers.ops.gpu.kernels.matmul import BLOCKS_AT_ONCE
from truedraft_workers.ops.gpu.program import GpuRecorder, ceil_div, lanes_for
from truedraft_workers.ops.operands import (
    ChosenGroups,
    Count,
    DeltaInputs,
    Entries,
    HeadNorms,
    KvPages,
    Layout,
    NgramHashing,
    RowPages,
    Rows,
    Slots,
    require,
    window_limits,
)

_TILE_ELEMENTS = 8192
"""The size of a tile of 16-bit keys that fits in shared memory beside the values and queries."""
_RUNS_AT_ONCE = 16


class AttentionOps(GpuRecorder):
    def rope_angles(
        self, positions: torch.Tensor, frequencies: torch.Tensor, out: Rows, back: int = 0
    ) -> None:
        half = len(frequencies)
        grid = ROWS.value, ceil_div(half, attention.ANGLES_AT_ONCE.value), 1
        operands = self._mirror(positions), back, self._constant(frequencies), out, half
        self._launch(attention.rope_angles, out.count, grid, *operands)

    def rotate_pairs(
        self, x: Rows, head_dim: int, offset: int, angles: Rows, *, backwards: bool = False
    ) -> None:
        heads, half = x.width // head_dim, angles.width // 2
        grid = ROWS.value, ceil_div(heads * half, COLUMNS.value), 1
        operands = x, heads, head_dim, offset, angles, half, -1.0 if backwards else 1.0
        self._launch(attention.rotate_pairs, x.count, grid, *operands)

    def rope_and_cache(
        self,
        q: Rows,
        k: Rows,
        v: Rows,
        norms: HeadNorms | None,
        angles: Rows,
        layout: Layout,
        cache: KvPages,
    ) -> None:
        gains = (norms.q, norms.k) if norms else (None, None)
        self._launch(
            attention.rope_and_cache,
            k.count,
            (ROWS.value, (q.width + k.width) // cache.head_dim, 1),
            *(q, k, v, *map(self._constant, gains), float(norms.eps) if norms else 0.0),
            *(angles, angles.width // 2, self._layout(layout), self._pages(layout, cache.windowed)),
            *(cache.tensor, cache.tensor.shape[1], cache.head_dim),
            PADDED=_padded(cache),
            LANES=lanes_for(cache.head_dim),
        )

    def attention(
        self,
        q: Rows,
        layout: Layout,
        cache: KvPages,
        heads: range,
        group: int,
        scale: float,
        out: Rows,
        window: Window = NO_WINDOW,
        cap: float | None = None,
        sinks: torch.Tensor | None = None,
        chosen: ChosenGroups | None = None,
    ) -> None:
        require(sinks is None or len(sinks) == len(heads), "attention")
        indices, group_tokens = chosen or (None, 1)
        size, kv_heads, lanes = cache.head_dim, cache.tensor.shape[1], lanes_for(cache.head_dim)
        partials = self.scratch("attention splits", q.count, split_floats(len(heads), size)).tensor
        elements = _TILE_ELEMENTS // (2 if cache.tensor.dtype == torch.float32 else 1)
        constants = {
            "ANCHORED": window.anchored,
            "PADDED": _padded(cache),
            "LANES": lanes,
            "KEYS": min(max(elements // lanes, 16), 128),
        }
        programs = kv_heads * ceil_div(group, attention.QUERIES.value) if heads else 0
        longest = max(1, attention.QUERIES.value // group)
        runs = self._program.input(
            ("runs", layout.position.data_ptr(), q.count, longest),
            partial(_runs, layout, q.count, longest),
            (q.count.capacity + 2,),
            torch.int32,
        )

        def sizing(rows: int) -> tuple[Grid, dict[str, Any]]:
            return (programs, ATTENTION_SPLITS, min(rows, _RUNS_AT_ONCE)), constants

        self._launch_sized(
            attention.attend,
            q.count,
            sizing,
            *(runs, q, len(heads), group, heads.start % group, float(scale)),
            float(cap) if cap else None,
            *((None,) * 3 if indices is None else (indices, indices.shape[1], group_tokens)),
            *(self._layout(layout), self._pages(layout, cache.windowed)),
            *(*window_limits(window), cache.first_slot, cache.tensor, kv_heads, size, partials),
        )
        grid = 1, ceil_div(len(heads), attention.MERGED_HEADS.value), 1
        operands = partials, len(heads), size, self._constant(sinks), out
        self._launch(attention.merge_splits, q.count, grid, *operands, result=out, LANES=lanes)

    def store_rows(self, x: Rows, layout: Layout, cache: RowPages) -> None:
        grid = ROWS.value, ceil_div(x.width, BLOCKS_AT_ONCE.value * BLOCK_DEPTH), 1
        pool = *self._pool(cache, layout), _stride(cache), cache.every
        self._launch(
            latent_attention.store_rows, x.count, grid, x, x.width, self._layout(layout), *pool
        )

    def hash_ngrams(
        self,
        tokens: torch.Tensor,
        count: Count,
        layout: Layout,
        recent: RowPages,
        hashing: NgramHashing,
    ) -> torch.Tensor:
        ids = self._shared("n-gram ids", (len(hashing.sizes), count.capacity), torch.int32)
        cached = self._layout(layout), *self._pool(recent, layout), _stride(recent)
        self._launch(latent_attention.store_tokens, count, (1, 1, 1), self._mirror(tokens), *cached)
        self._launch(
            latent_attention.hash_ngrams,
            count,
            (1, 1, 1),
            *(*cached, hashing.longest, hashing.heads, hashing.end_token),
            *map(self._constant, (hashing.multipliers, hashing.sizes, hashing.offsets)),
            *(hashing.part_ids, hashing.part_stride, ids, count.capacity),
            HEADS=lanes_for(hashing.heads),
        )
        return ids

    def compress(self, tokens: RowPages, layout: Layout, bias: torch.Tensor, out: Rows) -> None:
        ratio, gates = bias.shape
        self._launch(
            latent_attention.compress,
            out.count,
            (1, ceil_div(out.width, latent_attention.COMPRESSED_AT_ONCE.value), 1),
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
            latent_attention.select_entries,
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
            (1, ceil_div(heads, latent_attention.TILE_HEADS.value), value_tiles),
            *(q, heads, keys.width, self._layout(layout)),
            *(*self._pool(in_place, layout), *self._pool(displaced, layout)),
            *(_stride(keys), keys.every, keys.first_slot),
            *(selection, 0 if selection is None else selection.shape[1]),
            *(*self._pool(recent, layout), *window_limits(window), (recent or keys).first_slot),
            *(self._constant(sinks), float(scale), out, value_dim),
            ANCHORED=window.anchored,
        )

    def convolve_history(
        self,
        x: Rows,
        weights: torch.Tensor,
        layout: Layout,
        slots: Slots,
        pool: torch.Tensor,
        out: Rows,
        silu: bool = True,
    ) -> None:
        # The new history may overwrite the one that other rows read, so it is written last.
        for targets, outputs in ((slots.snapshot, [out]), (slots.keep, [None, 0])):
            self._launch(
                recurrent.convolve_history,
                x.count,
                (1, ceil_div(x.width, COLUMNS.value), 1),
                *(x, x.width, self._constant(weights), len(weights), self._layout(layout)),
                *(pool, pool.shape[1], self._mirror(slots.source), self._mirror(targets)),
                *outputs,
                TAPS=lanes_for(len(weights), least=2),
                SILU=silu,
            )

    def delta_rule(
        self,
        inputs: DeltaInputs,
        a_log: torch.Tensor,
        dt_bias: torch.Tensor,
        heads: range,
        group: int,
        layout: Layout,
        slots: Slots,
        pool: torch.Tensor,
        out: Rows,
    ) -> None:
        key_dim = inputs.k.width // len(heads_read_by(heads, group))
        value_dim = inputs.v.width // len(heads)
        self._launch(
            recurrent.delta_rule,
            inputs.v.count,
            (1, len(heads), ceil_div(value_dim, recurrent.STRIP.value)),
            *(*inputs, self._constant(a_log), self._constant(dt_bias)),
            *(key_dim, value_dim, group, heads.start % group, self._layout(layout)),
            *(pool, pool.shape[1], *map(self._mirror, (slots.source, slots.keep, slots.snapshot))),
            out,
            LANES=lanes_for(key_dim),
        )

    def _pool(self, cache: RowPages | None, layout: Layout) -> tuple[torch.Tensor | None, ...]:
        return (cache.tensor, self._pages(layout, cache.windowed)) if cache else (None, None)


def _runs(layout: Layout, count: Count, longest: int) -> NDArray[np.int32]:
    """The runs of rows that see the same slots, as `attend` takes them."""
    rows = np.arange(count.get())
    table, visible, position = (
        each.numpy()[: len(rows)] for each in (layout.table, layout.visible, layout.position)
    )
    is_aside, is_first = visible <= position, rows == 0
    is_first[1:] = (table[1:] != table[:-1]) | is_aside[1:] | is_aside[:-1]
    firsts = rows[(rows - np.maximum.accumulate(rows * is_first)) % longest == 0]
    return np.array([len(firsts), *firsts.tolist(), len(rows)], np.int32)


def _padded(cache: KvPages) -> int:
    return KvStore(1, cache.head_dim).padded_head_dim


def _stride(cache: RowPages) -> int:
    return cache.tensor.shape[2]
