"""A row's keys form one list, which depends on nothing but the row. The softmax takes it in fixed
chunks, in order. Programs divide rows, heads and the columns of the values."""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.arithmetic import INFINITY, dot, weigh
from truedraft_workers.ops.gpu.kernels.attention import TILE_HEADS
from truedraft_workers.ops.gpu.kernels.declare import helper, kernel
from truedraft_workers.ops.gpu.kernels.layout import window_of
from truedraft_workers.ops.gpu.kernels.row_pages import (
    count_entries,
    entries_at,
    read_entries,
    tokens_at,
)

KEYS = tl.constexpr(32)
VALUE_COLUMNS = tl.constexpr(128)
_KEY_COLUMNS = tl.constexpr(64)


@helper
def score(
    queries: tl.tensor, own: tl.tensor, keys: tl.tensor, seen: tl.tensor, key_dim: tl.tensor
) -> tl.tensor:
    """[heads, keys], from where each head's query starts and where each key does."""
    scores = tl.zeros((TILE_HEADS, KEYS), tl.float32)
    for first in range(0, key_dim, _KEY_COLUMNS):
        columns = first + tl.arange(0, _KEY_COLUMNS)
        q = tl.load(queries + columns[None, :], own & (columns[None, :] < key_dim), other=0.0)
        scores = dot(q, tl.trans(read_entries(keys, seen, columns, key_dim)), scores)
    return scores


@helper
def _absorb(
    queries: tl.tensor,
    own: tl.tensor,
    keys: tl.tensor,
    seen: tl.tensor,
    key_dim: tl.tensor,
    scale: tl.tensor,
    columns: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
) -> tuple[tl.tensor, ...]:
    scores = tl.where(seen[None, :], score(queries, own, keys, seen, key_dim) * scale, -INFINITY)
    weights, shrink, peak, total = weigh(scores, peak, total)
    return peak, total, dot(weights, read_entries(keys, seen, columns, key_dim), sums * shrink)


@kernel()
def latent_attention(
    count: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    q_heads: tl.tensor,
    key_dim: tl.tensor,
    layout: tl.tensor,
    in_place: tl.tensor,
    in_place_pages: tl.tensor,
    displaced: tl.tensor,
    displaced_pages: tl.tensor,
    stride: tl.tensor,
    every: tl.tensor,
    first_entry: tl.tensor,
    selection: tl.tensor,
    selected: tl.tensor,
    recent: tl.tensor,
    recent_pages: tl.tensor,
    behind: tl.tensor,
    ahead: tl.tensor,
    first_slot: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    value_dim: tl.tensor,
    ANCHORED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    heads = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    columns = tl.program_id(2) * VALUE_COLUMNS + tl.arange(0, VALUE_COLUMNS)
    own, queries = heads < q_heads, q + row.to(tl.int64) * q_stride + heads * key_dim
    peak = tl.full((TILE_HEADS, 1), -INFINITY, tl.float32)
    total = tl.zeros((TILE_HEADS, 1), tl.float32)
    sums = tl.zeros((TILE_HEADS, VALUE_COLUMNS), tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + heads, own, other=0.0), total + 1.0
    if in_place is not None:
        begin, end = first_entry, count_entries(layout, row, every)
        if selection is not None:
            chooses = end > selected
            begin, end = tl.where(chooses, 0, begin), tl.minimum(end, selected)
        for first in range(begin, end, KEYS):
            indices = first + tl.arange(0, KEYS)
            seen = indices < end
            if selection is not None:
                places = selection + row.to(tl.int64) * selected + indices
                indices = tl.where(chooses, tl.load(places, seen & chooses, other=0), indices)
            keys = entries_at(
                in_place, in_place_pages, displaced, displaced_pages, stride, every,
                layout, row, indices, seen,
            )  # fmt: skip
            peak, total, sums = _absorb(
                queries, own, keys, seen, key_dim, scale, columns, peak, total, sums
            )
    if recent is not None:
        begin, end = window_of(layout, row, behind, ahead, first_slot, ANCHORED)
        for first in range(begin, end, KEYS):
            positions = first + tl.arange(0, KEYS)
            seen = positions < end
            keys = tokens_at(recent, recent_pages, stride, layout, row, positions, seen)
            peak, total, sums = _absorb(
                queries, own, keys, seen, key_dim, scale, columns, peak, total, sums
            )
    outputs = out + row.to(tl.int64) * out_stride + heads * value_dim + columns[None, :]
    tl.store(outputs, sums / total, own & (columns[None, :] < value_dim))
