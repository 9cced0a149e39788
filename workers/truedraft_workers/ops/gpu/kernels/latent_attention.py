"""Latent attention, in which all heads share the cached vectors, with its compressor and indexer.

A row's keys form one list, which depends on nothing but the row. The softmax takes it in fixed
chunks, in order. Programs divide rows, heads and the columns of the values. The cache is laid out
as on the CPU.
"""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.codes import DEPTH
from truedraft_workers.ops.gpu.kernels.common import (
    INFINITY,
    PAGE_TOKENS,
    POSITION,
    ROWS,
    SLOT,
    TABLE,
    VISIBLE,
    dot,
    end_of,
    field,
    fields,
    helper,
    kernel,
    pages_at,
    slots_of,
    to_bf16,
    to_int8,
    weigh,
    window_of,
)
from truedraft_workers.ops.gpu.kernels.matmul import BLOCKS_AT_ONCE
from truedraft_workers.ops.gpu.kernels.sampling import SCORES_AT_ONCE, find_cutoff, survivors

COMPRESSED_AT_ONCE = tl.constexpr(32)
KEYS = tl.constexpr(32)
TILE_HEADS = tl.constexpr(16)
VALUE_COLUMNS = tl.constexpr(128)
_KEY_COLUMNS = tl.constexpr(64)
_INT64_MAX = tl.constexpr(2**63 - 1)


@helper
def _in_slots(
    cache: tl.tensor,
    pages: tl.tensor,
    stride: tl.tensor,
    every: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    in_page = (PAGE_TOKENS + every - 1) // every
    entries = pages_at(pages, table, slots, mask) * in_page + slots % PAGE_TOKENS // every
    return cache + entries * stride


@helper
def _tokens_at(
    cache: tl.tensor,
    pages: tl.tensor,
    stride: tl.tensor,
    layout: tl.tensor,
    row: tl.tensor,
    positions: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    slots = slots_of(layout, row, positions, tl.max(tl.where(mask, positions + 1, 0)))
    return _in_slots(cache, pages, stride, 1, field(layout, row, TABLE), slots, mask)


@helper
def _count_entries(layout: tl.tensor, row: tl.tensor, every: tl.tensor) -> tl.tensor:
    return end_of(layout, row) // every


@helper
def _entries_at(
    in_place: tl.tensor,
    in_place_pages: tl.tensor,
    displaced: tl.tensor,
    displaced_pages: tl.tensor,
    stride: tl.tensor,
    every: tl.tensor,
    layout: tl.tensor,
    row: tl.tensor,
    indices: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    last = (indices + 1) * every - 1
    settled, table = last < field(layout, row, VISIBLE), field(layout, row, TABLE)
    near = _in_slots(in_place, in_place_pages, stride, every, table, last, mask & settled)
    far = _tokens_at(displaced, displaced_pages, stride, layout, row, last, mask & ~settled)
    return tl.where(settled, near, far)


@helper
def _scales_at(entries: tl.tensor, width: tl.tensor) -> tl.tensor:
    return (entries + (width + DEPTH - 1) // DEPTH * DEPTH).to(tl.pointer_type(tl.float32))


@helper
def _read_entries(
    entries: tl.tensor, mask: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """[entries, columns], in bf16 if they are stored so, and otherwise in fp32."""
    held = mask[:, None] & (columns[None, :] < width)
    values = tl.load(entries[:, None] + columns[None, :], held, other=0.0)
    if values.dtype == tl.int8:
        places = _scales_at(entries, width)[:, None] + columns[None, :] // DEPTH
        values = values.to(tl.float32) * tl.load(places, held, other=0.0)
    return values


@kernel()
def store_rows(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    layout: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    stride: tl.tensor,
    every: tl.tensor,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
    blocks = (tl.program_id(1) * BLOCKS_AT_ONCE + tl.arange(0, BLOCKS_AT_ONCE))[None, :, None]
    columns = blocks * DEPTH + tl.arange(0, DEPTH)[None, None, :]
    used = rows < tl.load(count)
    slots = fields(layout, rows, used, SLOT)
    ends_group = (slots == fields(layout, rows, used, POSITION)) & ((slots + 1) % every == 0)
    used &= (every == 1) | ends_group
    entries = _in_slots(cache, pages, stride, every, fields(layout, rows, used, TABLE), slots, used)
    values = tl.load(x + rows * x_stride + columns, used & (columns < width), other=0.0)
    mask = used & (blocks * DEPTH < width)
    if cache.dtype.element_ty == tl.int8:
        values, scales = to_int8(values, 2)
        tl.store(_scales_at(entries, width) + blocks, scales, mask)
    elif cache.dtype.element_ty == tl.bfloat16:
        values = to_bf16(values)
    tl.store(entries + columns, values, mask)


@kernel()
def store_tokens(
    count: tl.tensor,
    tokens: tl.tensor,
    layout: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    stride: tl.tensor,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    slot, table = field(layout, row, SLOT), field(layout, row, TABLE)
    entry = _in_slots(cache, pages, stride, 1, table, slot, slot >= 0)
    tl.store(entry.to(tl.pointer_type(tl.int32)), tl.load(tokens + row))


@kernel()
def hash_ngrams(
    count: tl.tensor,
    layout: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    stride: tl.tensor,
    longest: tl.tensor,
    heads: tl.tensor,
    end_token: tl.tensor,
    multipliers: tl.tensor,
    sizes: tl.tensor,
    offsets: tl.tensor,
    part_ids: tl.tensor,
    part_stride: tl.tensor,
    ids: tl.tensor,
    ids_stride: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    lanes, position = tl.arange(0, HEADS), field(layout, row, POSITION)
    hashes, ended = tl.zeros((HEADS,), tl.int64), lanes < 0
    for back in range(longest):
        ended |= position < back
        at = tl.zeros_like(lanes) + position - back
        entries = _tokens_at(cache, pages, stride, layout, row, at, ~ended)
        tokens = tl.where(ended, end_token, tl.load(entries.to(tl.pointer_type(tl.int32)), ~ended))
        ended |= (tokens == end_token) & (back > 0)
        hashes ^= tokens.to(tl.int64) * tl.load(multipliers + back)
        own, held = (back - 1) * heads + lanes, (lanes < heads) & (back > 0)
        whole = (hashes & _INT64_MAX) % tl.load(sizes + own, held, other=1)
        whole += tl.load(offsets + own, held, other=0)
        padded = whole // part_ids * part_stride + whole % part_ids
        tl.store(ids + own * ids_stride + row, padded.to(tl.int32), held)


@kernel()
def compress(
    count: tl.tensor,
    layout: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    stride: tl.tensor,
    ratio: tl.tensor,
    bias: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    TOKENS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    columns = tl.program_id(1) * COMPRESSED_AT_ONCE + tl.arange(0, COMPRESSED_AT_ONCE)
    end = field(layout, row, POSITION) + 1
    entry = tl.zeros((COMPRESSED_AT_ONCE,), tl.float32)
    if end % ratio == 0:
        positions = end - gates // width * ratio + tl.arange(0, TOKENS)
        seen = (positions >= 0) & (positions < end)
        held = seen[:, None] & (columns[None, :] < width)
        own = tl.where(positions >= end - ratio, gates - width, 0)[:, None] + columns[None, :]
        places = _tokens_at(cache, pages, stride, layout, row, positions, seen)[:, None] + own
        logits = tl.load(places + gates, held, other=-INFINITY)
        logits += tl.load(bias + (positions % ratio * gates)[:, None] + own, held, other=0.0)
        weights = tl.exp(logits - tl.max(logits, 0, keep_dims=True))
        entry = tl.sum(weights * tl.load(places, held, other=0.0), 0) / tl.sum(weights, 0)
    tl.store(out + row.to(tl.int64) * out_stride + columns, entry, columns < width)


@helper
def _score(
    queries: tl.tensor, own: tl.tensor, keys: tl.tensor, seen: tl.tensor, key_dim: tl.tensor
) -> tl.tensor:
    """Returns [heads, keys], given pointers to each head's query and to each key."""
    scores = tl.zeros((TILE_HEADS, KEYS), tl.float32)
    for first in range(0, key_dim, _KEY_COLUMNS):
        columns = first + tl.arange(0, _KEY_COLUMNS)
        q = tl.load(queries + columns[None, :], own & (columns[None, :] < key_dim), other=0.0)
        scores = dot(q, tl.trans(_read_entries(keys, seen, columns, key_dim)), scores)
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
    scores = tl.where(seen[None, :], _score(queries, own, keys, seen, key_dim) * scale, -INFINITY)
    weights, shrink, peak, total = weigh(scores, peak, total)
    return peak, total, dot(weights, _read_entries(keys, seen, columns, key_dim), sums * shrink)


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
        begin, end = first_entry, _count_entries(layout, row, every)
        if selection is not None:
            chooses = end > selected
            begin, end = tl.where(chooses, 0, begin), tl.minimum(end, selected)
        for first in range(begin, end, KEYS):
            indices = first + tl.arange(0, KEYS)
            seen = indices < end
            if selection is not None:
                places = selection + row.to(tl.int64) * selected + indices
                indices = tl.where(chooses, tl.load(places, seen & chooses, other=0), indices)
            keys = _entries_at(
                in_place, in_place_pages, displaced, displaced_pages, stride, every,
                layout, row, indices, seen,
            )  # fmt: skip
            peak, total, sums = _absorb(
                queries, own, keys, seen, key_dim, scale, columns, peak, total, sums
            )
    if recent is not None:
        begin, end = window_of(layout, row, row, behind, ahead, first_slot, ANCHORED)
        for first in range(begin, end, KEYS):
            positions = first + tl.arange(0, KEYS)
            seen = positions < end
            keys = _tokens_at(recent, recent_pages, stride, layout, row, positions, seen)
            peak, total, sums = _absorb(
                queries, own, keys, seen, key_dim, scale, columns, peak, total, sums
            )
    outputs = out + row.to(tl.int64) * out_stride + heads * value_dim + columns[None, :]
    tl.store(outputs, sums / total, own & (columns[None, :] < value_dim))


@helper
def _keep_highest(scores: tl.tensor, count: tl.tensor, wanted: tl.tensor, kept: tl.tensor) -> None:
    lowest, left = find_cutoff(scores, count, wanted.to(tl.int64), None, None)
    written = 0
    for first in range(0, count, SCORES_AT_ONCE):
        indices = first + tl.arange(0, SCORES_AT_ONCE)
        values = tl.load(scores + indices, indices < count, other=0.0)
        stays, left = survivors(values, indices < count, lowest, left, None, None)
        tl.store(kept + written + tl.cumsum(stays.to(tl.int32), 0) - 1, indices, stays)
        written += tl.sum(stays.to(tl.int32))


@kernel()
def select_entries(
    count: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    weights: tl.tensor,
    weights_stride: tl.tensor,
    q_heads: tl.tensor,
    key_dim: tl.tensor,
    layout: tl.tensor,
    in_place: tl.tensor,
    in_place_pages: tl.tensor,
    displaced: tl.tensor,
    displaced_pages: tl.tensor,
    stride: tl.tensor,
    every: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    selection: tl.tensor,
    selected: tl.tensor,
) -> None:
    """A few programs take the rows in turn, since each needs room to score every entry."""
    own_scores = scores + tl.program_id(0).to(tl.int64) * scores_stride
    for turn in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        row, wide_row = tl.cast(turn, tl.int32), tl.cast(turn, tl.int64)
        entries = _count_entries(layout, row, every)
        if entries > selected:
            for first in range(0, entries, KEYS):
                indices = first + tl.arange(0, KEYS)
                seen = indices < entries
                keys = _entries_at(
                    in_place, in_place_pages, displaced, displaced_pages, stride, every,
                    layout, row, indices, seen,
                )  # fmt: skip
                sums = tl.zeros((TILE_HEADS, KEYS), tl.float32)
                for first_head in range(0, q_heads, TILE_HEADS):
                    heads = (first_head + tl.arange(0, TILE_HEADS))[:, None]
                    own, queries = heads < q_heads, q + wide_row * q_stride + heads * key_dim
                    gains = tl.load(weights + wide_row * weights_stride + heads, own, other=0.0)
                    sums += tl.maximum(_score(queries, own, keys, seen, key_dim), 0.0) * gains
                tl.store(own_scores + indices, tl.sum(sums, 0), seen)
            tl.debug_barrier()
            _keep_highest(own_scores, entries, selected, selection + wide_row * selected)
            tl.debug_barrier()
