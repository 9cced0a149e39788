"""Kernels that move rows, or change each element by itself."""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.arithmetic import INFINITY, sigmoid, silu
from truedraft_workers.ops.gpu.kernels.declare import kernel
from truedraft_workers.ops.gpu.kernels.layout import TABLE, fields
from truedraft_workers.ops.gpu.kernels.tiles import own_tile, put


@kernel()
def select_rows(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
) -> None:
    rows, columns, used, mask = own_tile(count, width)
    sources = rows
    if indices is not None:
        sources = tl.load(indices + rows, used, other=0).to(tl.int64)
    values = tl.load(x + sources * x_stride + columns, mask)
    put(out + rows * out_stride + columns, values, mask, False)


@kernel()
def select_columns(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
) -> None:
    rows, columns, _, mask = own_tile(count, width)
    sources = tl.load(indices + columns, columns < width, other=-1)
    values = tl.load(x + rows * x_stride + sources, mask & (sources >= 0), other=-INFINITY)
    tl.store(out + rows * out_stride + columns, values, mask)


@kernel()
def merge_owned(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    copies: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
) -> None:
    rows, columns, _, mask = own_tile(count, width)
    merged = tl.zeros(mask.shape, tl.int32)
    for copy in range(copies):
        values = tl.load(x + rows * x_stride + copy * width + columns, mask, other=0.0)
        merged |= values.to(tl.int32, bitcast=True)
    tl.store(out + rows * out_stride + columns, merged.to(tl.float32, bitcast=True), mask)


@kernel()
def spread_shards(
    count: tl.tensor,
    shards: tl.tensor,
    shard_rows: tl.tensor,
    widest: tl.tensor,
    edges: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
) -> None:
    """`shards` is [ranks, shard_rows, widest], and rank r has the columns from edges[r] on."""
    rank = tl.program_id(2)
    first = tl.load(edges + rank)
    rows, columns, _, mask = own_tile(count, tl.load(edges + rank + 1) - first)
    values = tl.load(shards + (rank * shard_rows + rows) * widest + columns, mask)
    tl.store(out + rows * out_stride + first + columns, values, mask)


@kernel()
def gate(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    columns_per_gate: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    SILU: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    rows, columns, _, mask = own_tile(count, width)
    logits = tl.load(gates + rows * gates_stride + columns // columns_per_gate, mask, other=0.0)
    factors = silu(logits) if SILU else sigmoid(logits)
    values = tl.load(x + rows * x_stride + columns, mask, other=0.0)
    put(out + rows * out_stride + columns, values * factors, mask, ADD)


@kernel()
def soft_cap(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    multiplier: tl.tensor,
    cap: tl.tensor,
) -> None:
    rows, columns, _, mask = own_tile(count, width)
    places = x + rows * x_stride + columns
    values = tl.load(places, mask, other=0.0) * multiplier
    if cap is not None:
        values = (1.0 - 2.0 / (tl.exp(2.0 * (values / cap)) + 1.0)) * cap
    put(places, values, mask, False)


@kernel()
def convolve(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    base: tl.tensor,
    taps: tl.tensor,
    dynamic: tl.tensor,
    dynamic_stride: tl.tensor,
    groups: tl.tensor,
    layout: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    rows, columns, used, mask = own_tile(count, width)
    table = fields(layout, rows, used, TABLE)
    own_dynamic = dynamic + rows * dynamic_stride + columns // (width // groups)
    sums = tl.zeros(mask.shape, tl.float32)
    for tap in range(taps):
        reached = mask & (fields(layout, rows - tap, used & (rows >= tap), TABLE) == table)
        weights = tl.load(base + tap * width + columns, columns < width, other=0.0)
        changes = tl.load(own_dynamic + tap * groups, reached, other=0.0)
        inputs = tl.load(x + (rows - tap) * x_stride + columns, reached, other=0.0)
        sums = tl.fma(weights + changes, inputs, sums)
    put(out + rows * out_stride + columns, sums, mask, ADD)
