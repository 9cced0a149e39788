"""Rotary embeddings and paged attention."""

import torch

from truedraft_workers.ops.gpu.kernels import attention, rope
from truedraft_workers.ops.gpu.kernels.tiles import COLUMNS, ROWS
from truedraft_workers.ops.gpu.recorder import GpuRecorder, ceil_div, lanes_for, limits_of
from truedraft_workers.ops.gpu.sizes import ATTENTION_SPLITS, split_floats
from truedraft_workers.ops.operands import HeadNorms, KvPages, Layout, Rows
from truedraft_workers.parts.positions import NO_WINDOW, Window
from truedraft_workers.parts.stores import KvStore

_TILE_ELEMENTS = 8192
"""Of 16-bit keys, so that they fit in shared memory beside the values and the queries."""


class AttentionOps(GpuRecorder):
    def rope_angles(
        self, positions: torch.Tensor, frequencies: torch.Tensor, out: Rows, back: int = 0
    ) -> None:
        half = len(frequencies)
        grid = ROWS.value, ceil_div(half, rope.ANGLES_AT_ONCE.value), 1
        operands = self._mirror(positions), back, self._constant(frequencies), out, half
        self._launch(rope.rope_angles, out.count, grid, *operands)

    def rotate_pairs(
        self, x: Rows, head_dim: int, offset: int, angles: Rows, *, backwards: bool = False
    ) -> None:
        heads, half = x.width // head_dim, angles.width // 2
        grid = ROWS.value, ceil_div(heads * half, COLUMNS.value), 1
        operands = x, heads, head_dim, offset, angles, half, -1.0 if backwards else 1.0
        self._launch(rope.rotate_pairs, x.count, grid, *operands)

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
            rope.rope_and_cache,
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
    ) -> None:
        size, kv_heads, lanes = cache.head_dim, cache.tensor.shape[1], lanes_for(cache.head_dim)
        partials = self.scratch("attention splits", q.count, split_floats(len(heads), size)).tensor
        elements = _TILE_ELEMENTS // (2 if cache.tensor.dtype == torch.float32 else 1)
        self._launch(
            attention.attend,
            q.count,
            (1, kv_heads * ceil_div(group, attention.TILE_HEADS.value), ATTENTION_SPLITS),
            *(q, len(heads), group, heads.start % group, float(scale)),
            *(self._layout(layout), self._pages(layout, cache.windowed)),
            *(*limits_of(window), cache.first_slot, cache.tensor, kv_heads, size, partials),
            ANCHORED=window.anchored,
            PADDED=_padded(cache),
            LANES=lanes,
            KEYS=min(max(elements // lanes, 16), 128),
        )
        grid = 1, ceil_div(len(heads), attention.MERGED_HEADS.value), 1
        operands = partials, len(heads), size, out
        self._launch(attention.merge_splits, q.count, grid, *operands, LANES=lanes)


def _padded(cache: KvPages) -> int:
    return KvStore(1, cache.head_dim).padded_head_dim
