"""Finding, writing and reading cached vectors, which are laid out as on the CPU."""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.arithmetic import INFINITY, to_bf16, to_int8
from truedraft_workers.ops.gpu.kernels.declare import helper, kernel
from truedraft_workers.ops.gpu.kernels.layout import (
    PAGE_TOKENS,
    POSITION,
    SLOT,
    TABLE,
    VISIBLE,
    end_of,
    field,
    fields,
    pages_at,
    slots_of,
)
from truedraft_workers.ops.gpu.kernels.tiles import ROWS
from truedraft_workers.ops.gpu.kernels.weights import BLOCKS_AT_ONCE, DEPTH

COMPRESSED_AT_ONCE = tl.constexpr(32)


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
def tokens_at(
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
def count_entries(layout: tl.tensor, row: tl.tensor, every: tl.tensor) -> tl.tensor:
    return end_of(layout, row) // every


@helper
def entries_at(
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
    far = tokens_at(displaced, displaced_pages, stride, layout, row, last, mask & ~settled)
    return tl.where(settled, near, far)


@helper
def _scales_at(entries: tl.tensor, width: tl.tensor) -> tl.tensor:
    return (entries + (width + DEPTH - 1) // DEPTH * DEPTH).to(tl.pointer_type(tl.float32))


@helper
def read_entries(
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
        places = tokens_at(cache, pages, stride, layout, row, positions, seen)[:, None] + own
        logits = tl.load(places + gates, held, other=-INFINITY)
        logits += tl.load(bias + (positions % ratio * gates)[:, None] + own, held, other=0.0)
        weights = tl.exp(logits - tl.max(logits, 0, keep_dims=True))
        entry = tl.sum(weights * tl.load(places, held, other=0.0), 0) / tl.sum(weights, 0)
    tl.store(out + row.to(tl.int64) * out_stride + columns, entry, columns < width)
