"""Paged attention and rotary embeddings.

A program handles one row, so that the ancestors of a draft token can be anywhere in the cache. Keys
form fixed tiles of logical positions. Tile t goes to split t % SPLITS, each split takes its tiles
in order, and one fixed tree merges the splits.

A layer's cache is [page][head][keys, values][16 tokens][padded head size]. In int8, each group of
16 vectors is followed by its fp32 scales.
"""

import triton.language as tl

from truedraft_workers.ops.gpu.discovery import ATTENTION_SPLITS
from truedraft_workers.ops.gpu.kernels.common import (
    INFINITY,
    PAGE_TOKENS,
    ROWS,
    SLOT,
    TABLE,
    dot,
    field,
    fields,
    helper,
    kernel,
    own_rows,
    own_tile,
    pages_at,
    put,
    slots_of,
    to_bf16,
    to_int8,
    weigh,
    window_of,
)

SPLITS = tl.constexpr(ATTENTION_SPLITS)
TILE_HEADS = tl.constexpr(16)
MERGED_HEADS = tl.constexpr(4)
ANGLES_AT_ONCE = tl.constexpr(16)


@helper
def _vectors_at(
    cache: tl.tensor, halves: tl.tensor, slots: tl.tensor, PADDED: tl.constexpr
) -> tl.tensor:
    """A half is one head's keys, or its values, in one page."""
    HALF: tl.constexpr = PAGE_TOKENS * (PADDED + 4 * (cache.dtype.element_ty == tl.int8))
    return cache + halves * HALF + slots % PAGE_TOKENS * PADDED


@helper
def _scales_of(
    cache: tl.tensor, halves: tl.tensor, slots: tl.tensor, PADDED: tl.constexpr
) -> tl.tensor:
    floats = cache.to(tl.pointer_type(tl.float32))
    return floats + (halves * (PADDED + 4) + PADDED) * (PAGE_TOKENS // 4) + slots % PAGE_TOKENS


@helper
def _write_vectors(
    cache: tl.tensor,
    halves: tl.tensor,
    slots: tl.tensor,
    used: tl.tensor,
    vectors: tl.tensor,
    PADDED: tl.constexpr,
) -> None:
    """`vectors` has one in each row, padded with zeros."""
    if cache.dtype.element_ty == tl.int8:
        vectors, scales = to_int8(vectors, 1)
        tl.store(_scales_of(cache, halves, slots, PADDED), scales, used)
    elif cache.dtype.element_ty == tl.bfloat16:
        vectors = to_bf16(vectors)
    lanes = tl.arange(0, vectors.shape[1])[None, :]
    tl.store(_vectors_at(cache, halves, slots, PADDED) + lanes, vectors, used & (lanes < PADDED))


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
        keys = tl.load(_vectors_at(cache, halves, slots, PADDED)[:, None] + lanes, held, other=0.0)
        scores = dot(queries, tl.trans(keys), tl.zeros((TILE_HEADS, KEYS), tl.float32)) * scale
        if cache.dtype.element_ty == tl.int8:
            scores *= tl.load(_scales_of(cache, halves, slots, PADDED), seen, other=0.0)[None, :]
        scores = tl.where(seen[None, :], scores, -INFINITY)
        weights, shrink, peak, total = weigh(scores, peak, total)
        halves += 1
        if cache.dtype.element_ty == tl.int8:
            weights *= tl.load(_scales_of(cache, halves, slots, PADDED), seen, other=0.0)[None, :]
        values = tl.load(
            _vectors_at(cache, halves, slots, PADDED)[:, None] + lanes, held, other=0.0
        )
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


@kernel()
def rope_angles(
    count: tl.tensor,
    positions: tl.tensor,
    back: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    half: tl.tensor,
) -> None:
    rows, used = own_rows(count, ROWS)
    columns = (tl.program_id(1) * ANGLES_AT_ONCE + tl.arange(0, ANGLES_AT_ONCE))[None, :]
    steps = tl.maximum(tl.load(positions + rows, used, other=0) - back, 0).to(tl.float32)
    angles = steps * tl.load(frequencies + columns, columns < half, other=0.0)
    places, mask = out + rows * out_stride + columns, used & (columns < half)
    tl.store(places, tl.cos(angles), mask)
    tl.store(places + half, tl.sin(angles), mask)


@kernel()
def rotate_pairs(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    heads: tl.tensor,
    head_dim: tl.tensor,
    offset: tl.tensor,
    angles: tl.tensor,
    angles_stride: tl.tensor,
    half: tl.tensor,
    direction: tl.tensor,
) -> None:
    rows, pairs, _, mask = own_tile(count, heads * half)
    own_angles = angles + rows * angles_stride + pairs % half
    cosine = tl.load(own_angles, mask, other=0.0)
    sine = tl.load(own_angles + half, mask, other=0.0) * direction
    places = x + rows * x_stride + pairs // half * head_dim + offset + pairs % half * 2
    low, high = tl.load(places, mask, other=0.0), tl.load(places + 1, mask, other=0.0)
    put(places, tl.fma(low, cosine, -(high * sine)), mask, False)
    tl.store(places + 1, tl.fma(high, cosine, low * sine), mask)


@helper
def _rotate(
    heads: tl.tensor,
    used: tl.tensor,
    head_dim: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    half: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Normalizes and rotates one head of each row in place, and returns the result too."""
    lanes = tl.arange(0, LANES)[None, :]
    is_low, turns, held = lanes < half, lanes < 2 * half, lanes < head_dim
    partners, pairs = lanes + tl.where(is_low, half, -half), tl.where(is_low, lanes, lanes - half)
    own = tl.load(heads + lanes, used & held, other=0.0)
    other = tl.load(heads + partners, used & turns, other=0.0)
    if norm is not None:
        scale = 1.0 / tl.sqrt_rn(tl.sum(own * own, 1, keep_dims=True) / head_dim + eps)
        own = own * scale * tl.load(norm + lanes, held, other=0.0)
        other = other * scale * tl.load(norm + partners, turns, other=0.0)
    straight = own * tl.load(angles + pairs, used & turns, other=1.0)
    across = other * tl.load(angles + half + pairs, used & turns, other=0.0)
    rotated = tl.where(is_low, straight - across, straight + across)
    put(heads + lanes, rotated, used & held, False)
    return rotated


@kernel("cache")
def rope_and_cache(
    count: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    angles_stride: tl.tensor,
    half: tl.tensor,
    layout: tl.tensor,
    pages: tl.tensor,
    cache: tl.tensor,
    kv_heads: tl.tensor,
    head_dim: tl.tensor,
    PADDED: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """The grid's second axis has the KV heads, and then the query heads."""
    rows, used = own_rows(count, ROWS)
    head, own_angles = tl.program_id(1), angles + rows * angles_stride
    if head >= kv_heads:
        queries = q + rows * q_stride + (head - kv_heads) * head_dim
        _rotate(queries, used, head_dim, q_norm, eps, own_angles, half, LANES)
    else:
        raw_keys = k + rows * k_stride + head * head_dim
        keys = _rotate(raw_keys, used, head_dim, k_norm, eps, own_angles, half, LANES)
        lanes = tl.arange(0, LANES)[None, :]
        places = v + rows * v_stride + head * head_dim + lanes
        values = tl.load(places, used & (lanes < head_dim), other=0.0)
        slots = fields(layout, rows, used, SLOT)
        own_pages = pages_at(pages, fields(layout, rows, used, TABLE), slots, used)
        halves = (own_pages * kv_heads + head) * 2
        _write_vectors(cache, halves, slots, used, keys, PADDED)
        _write_vectors(cache, halves + 1, slots, used, values, PADDED)
