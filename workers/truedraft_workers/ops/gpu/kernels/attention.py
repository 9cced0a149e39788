"""Paged attention. A program has one row, so that a tree's ancestors can be anywhere.

Keys form fixed tiles of logical positions. Tile t goes to split t % SPLITS, each split takes its
tiles in order, and one fixed tree merges the splits.
"""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.arithmetic import INFINITY, dot, weigh
from truedraft_workers.ops.gpu.kernels.declare import kernel
from truedraft_workers.ops.gpu.kernels.kv_pages import scales_of, vectors_at
from truedraft_workers.ops.gpu.kernels.layout import TABLE, field, pages_at, slots_of, window_of
from truedraft_workers.ops.gpu.sizes import ATTENTION_SPLITS

SPLITS = tl.constexpr(ATTENTION_SPLITS)
TILE_HEADS = tl.constexpr(16)
MERGED_HEADS = tl.constexpr(4)


@kernel("cache")
def attend(
    count: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    q_heads: tl.tensor,
    group: tl.tensor,
    group_offset: tl.tensor,
    scale: tl.tensor,
    layout: tl.tensor,
    pages: tl.tensor,
    behind: tl.tensor,
    ahead: tl.tensor,
    first_slot: tl.tensor,
    cache: tl.tensor,
    kv_heads: tl.tensor,
    head_dim: tl.tensor,
    partials: tl.tensor,
    ANCHORED: tl.constexpr,
    PADDED: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """`partials` is [rows, heads, splits], and each has its total, its peak and then its sums."""
    row, split = tl.program_id(0), tl.program_id(2)
    if row >= tl.load(count):
        return
    kv_head = tl.program_id(1) % kv_heads
    members = (tl.program_id(1) // kv_heads * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    heads = kv_head * group - group_offset + members
    own = (members < group) & (heads >= 0) & (heads < q_heads)
    results = partials + ((row.to(tl.int64) * q_heads + heads) * SPLITS + split) * (head_dim + 2)
    begin, end = window_of(layout, row, behind, ahead, first_slot, ANCHORED)
    start = (begin // KEYS + (split + SPLITS - begin // KEYS % SPLITS) % SPLITS) * KEYS
    if start >= end:
        tl.store(results, 0.0, own)
        return
    lanes, table = tl.arange(0, LANES)[None, :], field(layout, row, TABLE)
    places = q + row.to(tl.int64) * q_stride + heads * head_dim + lanes
    queries = tl.load(places, own & (lanes < head_dim), other=0.0)
    peak = tl.full((TILE_HEADS, 1), -INFINITY, tl.float32)
    total = tl.zeros((TILE_HEADS, 1), tl.float32)
    sums = tl.zeros((TILE_HEADS, LANES), tl.float32)
    for first in range(start, end, SPLITS * KEYS):
        positions = first + tl.arange(0, KEYS)
        seen = (positions >= begin) & (positions < end)
        slots = slots_of(layout, row, positions, first + KEYS)
        halves = (pages_at(pages, table, slots, seen) * kv_heads + kv_head) * 2
        held = seen[:, None] & (lanes < PADDED)
        keys = tl.load(vectors_at(cache, halves, slots, PADDED)[:, None] + lanes, held, other=0.0)
        scores = dot(queries, tl.trans(keys), tl.zeros((TILE_HEADS, KEYS), tl.float32)) * scale
        if cache.dtype.element_ty == tl.int8:
            scores *= tl.load(scales_of(cache, halves, slots, PADDED), seen, other=0.0)[None, :]
        scores = tl.where(seen[None, :], scores, -INFINITY)
        weights, shrink, peak, total = weigh(scores, peak, total)
        halves += 1
        if cache.dtype.element_ty == tl.int8:
            weights *= tl.load(scales_of(cache, halves, slots, PADDED), seen, other=0.0)[None, :]
        values = tl.load(vectors_at(cache, halves, slots, PADDED)[:, None] + lanes, held, other=0.0)
        sums = dot(weights, values, sums * shrink)
    tl.store(results, total, own)
    tl.store(results + 1, peak, own)
    tl.store(results + 2 + lanes, sums, own & (lanes < head_dim))


@kernel()
def merge_splits(
    count: tl.tensor,
    partials: tl.tensor,
    q_heads: tl.tensor,
    head_dim: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    heads = (tl.program_id(1) * MERGED_HEADS + tl.arange(0, MERGED_HEADS))[:, None, None]
    splits, lanes = tl.arange(0, SPLITS)[None, :, None], tl.arange(0, LANES)[None, None, :]
    results = partials + ((row * q_heads + heads) * SPLITS + splits) * (head_dim + 2)
    totals = tl.load(results, heads < q_heads, other=0.0)
    has_keys = totals != 0.0
    peaks = tl.load(results + 1, has_keys, other=-INFINITY)
    shares = tl.exp(peaks - tl.max(peaks, 1, keep_dims=True))
    sums = tl.load(results + 2 + lanes, has_keys & (lanes < head_dim), other=0.0)
    mixed = tl.sum(sums * shares, 1, keep_dims=True) / tl.sum(totals * shares, 1, keep_dims=True)
    places = out + row * out_stride + heads * head_dim + lanes
    tl.store(places, mixed, (heads < q_heads) & (lanes < head_dim))
