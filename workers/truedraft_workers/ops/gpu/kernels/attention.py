"""Paged attention and rotary embeddings.

A program handles a run: consecutive rows of one sequence, which share its reads of the cache. A row
on a tree's side branch is a run of its own, since its ancestors can be anywhere.

Keys form fixed tiles of logical positions. Tile t goes to split t % SPLITS, each split takes its
tiles in order, and one fixed tree merges the splits. A key that a row does not see adds an exact
zero, so a row's bits do not depend on its run.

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
    await_previous,
    capped,
    dot,
    field,
    fields,
    helper,
    kernel,
    own_rows,
    own_tile,
    pages_at,
    put,
    put_rounded,
    slots_of,
    start_next,
    to_bf16,
    to_int8,
    weigh,
    window_of,
)

SPLITS = tl.constexpr(ATTENTION_SPLITS)
QUERIES = tl.constexpr(16)
"""A tile has this many heads, over all the rows of its run."""
MERGED_HEADS = tl.constexpr(4)
ANGLES_AT_ONCE = tl.constexpr(16)
_LARGEST = tl.constexpr(2.0**127)
"""What is below this stays finite in bf16."""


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
def _read_vectors(
    cache: tl.tensor,
    halves: tl.tensor,
    slots: tl.tensor,
    read: tl.tensor,
    PADDED: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A vector in each row, and a row of their scales."""
    lanes, scales = tl.arange(0, LANES)[None, :], 1.0
    places = _vectors_at(cache, halves, slots, PADDED)[:, None] + lanes
    if cache.dtype.element_ty == tl.int8:
        scales = tl.load(_scales_of(cache, halves, slots, PADDED), read, other=0.0)[None, :]
    return tl.load(places, read[:, None] & (lanes < PADDED), other=0.0), scales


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


@helper
def _is_chosen(lists: tl.tensor, size: tl.tensor, groups: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """A binary search in each row's rising list, if it has more `whole` groups than fit there."""
    asks = (whole > size) & (groups < whole)
    low, left = tl.zeros(asks.shape, tl.int32), size
    while left > 1:
        middle = low + left // 2
        low = tl.where(tl.load(lists + middle, asks, other=0) <= groups, middle, low)
        left -= left // 2
    return ~asks | (tl.load(lists + low, asks, other=0) == groups)


@kernel("cache", overlaps=True)
def attend(
    count: tl.tensor,
    runs: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    q_heads: tl.tensor,
    group: tl.tensor,
    group_offset: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    selection: tl.tensor,
    selected: tl.tensor,
    group_tokens: tl.tensor,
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
    """`runs` has their number, and then the first row of each and the end of the last.

    `partials` is [rows, heads, splits], and each has its total, its peak and then its sums.
    """
    start_next()
    kv_head, split = tl.program_id(0) % kv_heads, tl.program_id(1)
    each_row, places = tl.minimum(group, QUERIES), tl.arange(0, QUERIES)[:, None]
    members = tl.program_id(0) // kv_heads * each_row + places % each_row
    heads, lanes = kv_head * group - group_offset + members, tl.arange(0, LANES)[None, :]
    is_head, run_count = (members < group) & (heads >= 0) & (heads < q_heads), tl.load(runs)
    await_previous()
    for run in range(tl.program_id(2), run_count, tl.num_programs(2)):
        row, stop = tl.load(runs + 1 + run), tl.load(runs + 2 + run)
        own = is_head & (row + places // each_row < stop)
        rows = tl.minimum(row + places // each_row, stop - 1).to(tl.int64)
        results = partials + ((rows * q_heads + heads) * SPLITS + split) * (head_dim + 2)
        begins, ends = window_of(layout, row, rows, behind, ahead, first_slot, ANCHORED)
        begin, end, table = tl.min(begins), tl.max(ends), field(layout, row, TABLE)
        start = (begin // KEYS + (split + SPLITS - begin // KEYS % SPLITS) % SPLITS) * KEYS
        total = tl.zeros((QUERIES, 1), tl.float32)
        if start < end:
            own_lanes = own & (lanes < head_dim)
            queries = tl.load(q + rows * q_stride + heads * head_dim + lanes, own_lanes, other=0.0)
            peak = tl.full((QUERIES, 1), -INFINITY, tl.float32)
            sums = tl.zeros((QUERIES, LANES), tl.float32)
            for first in range(start, end, SPLITS * KEYS):
                positions = first + tl.arange(0, KEYS)
                read = (positions >= begin) & (positions < end)
                slots = slots_of(layout, row, positions, first + KEYS)
                halves = (pages_at(pages, table, slots, read) * kv_heads + kv_head) * 2
                keys, key_scales = _read_vectors(cache, halves, slots, read, PADDED, LANES)
                values, scales = _read_vectors(cache, halves + 1, slots, read, PADDED, LANES)
                scores = dot(queries, tl.trans(keys), tl.zeros((QUERIES, KEYS), tl.float32))
                seen = (positions[None, :] >= begins) & (positions[None, :] < ends)
                scores = scores * scale * key_scales
                if selection is not None:
                    lists, groups = selection + rows * selected, positions[None, :] // group_tokens
                    seen &= _is_chosen(lists, selected, groups, ends // group_tokens)
                if cap is not None:
                    scores = capped(scores, cap)
                scores = tl.where(seen, scores, -INFINITY)
                weights, shrink, peak, total = weigh(scores, peak, total)
                sums = dot(weights * scales, values, sums * shrink)
            tl.store(results + 1, peak, own)
            tl.store(results + 2 + lanes, sums, own_lanes)
        tl.store(results, total, own)


@kernel(overlaps=True)
def merge_splits(
    count: tl.tensor,
    partials: tl.tensor,
    q_heads: tl.tensor,
    head_dim: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rounded: tl.tensor,
    rounded_stride: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    start_next()
    row, rows = tl.program_id(0).to(tl.int64), tl.load(count)
    await_previous()
    if row >= rows:
        return
    heads = (tl.program_id(1) * MERGED_HEADS + tl.arange(0, MERGED_HEADS))[:, None, None]
    splits, lanes = tl.arange(0, SPLITS)[None, :, None], tl.arange(0, LANES)[None, None, :]
    results = partials + ((row * q_heads + heads) * SPLITS + splits) * (head_dim + 2)
    totals = tl.load(results, heads < q_heads, other=0.0)
    has_keys = totals != 0.0
    peaks = tl.load(results + 1, has_keys, other=-INFINITY)
    peak = tl.max(peaks, 1, keep_dims=True)
    shares = tl.exp(peaks - peak)
    sums = tl.load(results + 2 + lanes, has_keys & (lanes < head_dim), other=0.0)
    mixed = tl.sum(sums * shares, 1, keep_dims=True)
    total = tl.sum(totals * shares, 1, keep_dims=True)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + heads, heads < q_heads, other=0.0) - peak)
    mixed /= total
    columns, mask = heads * head_dim + lanes, (heads < q_heads) & (lanes < head_dim)
    tl.store(out + row * out_stride + columns, mixed, mask)
    put_rounded(rounded, rounded_stride, row, columns, mixed, mask)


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


@kernel("cache", overlaps=True)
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
    start_next()
    rows, used = own_rows(count, ROWS)
    head, own_angles = tl.program_id(1), angles + rows * angles_stride
    slots = fields(layout, rows, used, SLOT)
    own_pages = pages_at(pages, fields(layout, rows, used, TABLE), slots, used)
    await_previous()
    if head >= kv_heads:
        queries = q + rows * q_stride + (head - kv_heads) * head_dim
        _rotate(queries, used, head_dim, q_norm, eps, own_angles, half, LANES)
    else:
        raw_keys = k + rows * k_stride + head * head_dim
        keys = _rotate(raw_keys, used, head_dim, k_norm, eps, own_angles, half, LANES)
        lanes = tl.arange(0, LANES)[None, :]
        places = v + rows * v_stride + head * head_dim + lanes
        values = tl.load(places, used & (lanes < head_dim), other=0.0)
        # A run multiplies by zero the values that a row does not see, so the key takes any NaN.
        is_finite = tl.sum(tl.where(tl.abs(values) < _LARGEST, 0, 1), 1, keep_dims=True) == 0
        keys, values = tl.where(is_finite, keys, float("nan")), tl.where(is_finite, values, 0.0)
        halves = (own_pages * kv_heads + head) * 2
        _write_vectors(cache, halves, slots, used, keys, PADDED)
        _write_vectors(cache, halves + 1, slots, used, values, PADDED)
