"""Kernels that copy rows or transform each row by itself: norms, gates and residual streams."""

import triton.language as tl

from truedraft_workers._native import MAX_STREAMS
from truedraft_workers.ops.gpu.kernels.common import (
    COLUMNS,
    INFINITY,
    TABLE,
    activated,
    await_previous,
    capped,
    fields,
    helper,
    kernel,
    own_rows,
    own_tile,
    put,
    put_rounded,
    sigmoid,
    start_next,
)

_STREAMS = tl.constexpr(MAX_STREAMS)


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
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    rows, columns, _, mask = own_tile(count, width)
    logits = tl.load(gates + rows * gates_stride + columns // columns_per_gate, mask, other=0.0)
    factors = activated(logits, ACTIVATION)
    values = tl.load(x + rows * x_stride + columns, mask, other=0.0)
    put(out + rows * out_stride + columns, values * factors, mask, ADD)


@kernel()
def activate(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    rows, columns, _, mask = own_tile(count, width)
    values = tl.load(x + rows * x_stride + columns, mask, other=0.0)
    put(out + rows * out_stride + columns, activated(values, ACTIVATION), mask, ADD)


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
        values = capped(values, cap)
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


@kernel(warps=8, overlaps=True)
def rms_norm(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    size: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rounded: tl.tensor,
    rounded_stride: tl.tensor,
    HEIGHT: tl.constexpr,
    LANES: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Every row is summed over the same lanes, and then by the same tree."""
    start_next()
    rows, used = own_rows(count, HEIGHT)
    await_previous()
    inputs = x + rows * x_stride + tl.program_id(1) * size
    outputs = out + rows * out_stride + tl.program_id(1) * size
    lanes = tl.arange(0, LANES)[None, :]
    mean = tl.zeros((HEIGHT, 1), tl.float32)
    if bias is not None:
        sums = tl.zeros((HEIGHT, LANES), tl.float32)
        for first in range(0, size, LANES):
            sums += tl.load(inputs + first + lanes, used & (first + lanes < size), other=0.0)
        mean = tl.sum(sums, 1, keep_dims=True) / size
    squares = tl.zeros((HEIGHT, LANES), tl.float32)
    for first in range(0, size, LANES):
        mask = used & (first + lanes < size)
        values = tl.where(mask, tl.load(inputs + first + lanes, mask, other=0.0) - mean, 0.0)
        squares += values * values
    scale = 1.0 / tl.sqrt_rn(tl.sum(squares, 1, keep_dims=True) / size + eps)
    for first in range(0, size, LANES):
        columns = first + lanes
        mask = used & (columns < size)
        values = tl.load(inputs + columns, mask, other=0.0) - mean
        values = values * scale * tl.load(weight + columns, columns < size, other=0.0)
        if bias is not None:
            values += tl.load(bias + columns, columns < size, other=0.0)
        put(outputs + columns, values, mask, ADD)
        put_rounded(rounded, rounded_stride, rows, tl.program_id(1) * size + columns, values, mask)


@helper
def _logits(
    x: tl.tensor, scale: tl.tensor, base: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    values = tl.load(x + columns, mask, other=0.0)
    return values * tl.load(scale) + tl.load(base + columns, mask, other=0.0)


@helper
def _normalize(matrix: tl.tensor, mask: tl.tensor, eps: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.where(mask, matrix / (tl.sum(matrix, AXIS, keep_dims=True) + eps), 0.0)


@kernel(warps=1)
def stream_weights(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    scales: tl.tensor,
    base: tl.tensor,
    streams: tl.tensor,
    iterations: tl.tensor,
    eps: tl.tensor,
    MIXES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    own, lanes = x + row * x_stride, tl.arange(0, _STREAMS)
    held = lanes < streams
    put(own + lanes, sigmoid(_logits(own, scales, base, lanes, held)) + eps, held, False)
    if MIXES:
        gains = 2.0 * sigmoid(_logits(own, scales + 1, base, streams + lanes, held))
        put(own + streams + lanes, gains, held, False)
        columns = (2 + lanes[:, None]) * streams + lanes[None, :]
        mask = held[:, None] & held[None, :]
        logits = tl.where(mask, _logits(own, scales + 2, base, columns, mask), -INFINITY)
        powers = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        matrix = tl.where(mask, powers / tl.sum(powers, 1, keep_dims=True) + eps, 0.0)
        for iteration in range(iterations):
            if iteration > 0:
                matrix = _normalize(matrix, mask, eps, 1)
            matrix = _normalize(matrix, mask, eps, 0)
        put(own + columns, matrix, mask, False)


@kernel()
def blend_streams(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    streams: tl.tensor,
    mix: tl.tensor,
    mix_stride: tl.tensor,
    update: tl.tensor,
    update_stride: tl.tensor,
    gains: tl.tensor,
    gains_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    targets = tl.arange(0, _STREAMS)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    wanted, held = targets < outputs, columns < width
    sums = tl.zeros((_STREAMS, COLUMNS), tl.float32)
    for stream in range(streams):
        shares = tl.load(mix + row * mix_stride + stream * outputs + targets, wanted, other=0.0)
        sums += shares * tl.load(x + row * x_stride + stream * width + columns, held, other=0.0)
    if update is not None:
        factors = tl.load(gains + row * gains_stride + targets, wanted, other=0.0)
        sums += factors * tl.load(update + row * update_stride + columns, held, other=0.0)
    put(out + row * out_stride + targets * width + columns, sums, wanted & held, False)
