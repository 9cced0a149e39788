"""The matrix product, in tiles of 16 rows by one panel at every row count.

The depth is split by index alone: block b goes to partial sum b % SPLITS, each partial sum takes
its blocks in order, and one fixed tree adds them. Programs divide the outputs, never the depth.
"""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.arithmetic import dot, silu, to_bf16, to_int8
from truedraft_workers.ops.gpu.kernels.declare import helper, kernel
from truedraft_workers.ops.gpu.kernels.tiles import ROWS, put
from truedraft_workers.ops.gpu.kernels.weights import (
    BLOCKS_AT_ONCE,
    DEPTH,
    PANEL,
    levels_at,
    scales_at,
)

TILE_ROWS = tl.constexpr(16)


@kernel("staged")
def stage(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    picks: tl.tensor,
    depth: tl.tensor,
    panel_blocks: tl.tensor,
    staged: tl.tensor,
    staged_scales: tl.tensor,
) -> None:
    """Rounds the activations, and lays them out as [rows, groups, blocks, 32]."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
    blocks = (tl.program_id(1) * BLOCKS_AT_ONCE + tl.arange(0, BLOCKS_AT_ONCE))[None, :, None]
    group, within = tl.program_id(2), tl.arange(0, DEPTH)[None, None, :]
    used = rows < tl.load(count)
    sources = rows
    if picks is not None:
        sources = tl.load(picks + rows, used, other=0).to(tl.int64)
    depths = blocks * DEPTH + within
    inputs = x + sources * x_stride + group * depth + depths
    values = tl.load(inputs, used & (depths < depth), other=0.0)
    places = (rows * tl.num_programs(2) + group) * panel_blocks + blocks
    mask = used & (blocks < panel_blocks)
    if staged_scales is not None:
        values, scales = to_int8(values, 2)
        tl.store(staged_scales + places, scales, mask)
    elif staged.dtype.element_ty == tl.bfloat16:
        values = to_bf16(values)
    tl.store(staged + places * DEPTH + within, values, mask)


@helper
def _product(
    staged: tl.tensor,
    staged_scales: tl.tensor,
    row_starts: tl.tensor,
    used: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    panel: tl.tensor,
    panel_blocks: tl.tensor,
    CODING: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    lanes = tl.arange(0, PANEL)
    sums = tl.zeros((SPLITS, TILE_ROWS, PANEL), tl.float32)
    for first in range(0, panel_blocks, SPLITS):
        blocks = (first + tl.arange(0, SPLITS))[:, None, None]
        held = blocks < panel_blocks
        places, present = row_starts[None, :, :] + blocks, held & used[None, :, :]
        inputs = staged + places * DEPTH + tl.arange(0, DEPTH)[None, None, :]
        x = tl.load(inputs, present, other=0.0)
        own = panel * panel_blocks + blocks
        levels = levels_at(codes, own, lanes[None, :, None], held, CODING).permute(0, 2, 1)
        if scales is None:
            sums = dot(x, levels, sums)
        else:
            factors = scales_at(scales, own, lanes[None, None, :], held, CODING)
            if staged_scales is None:
                sums += dot(x, levels, tl.zeros_like(sums)) * factors
            else:
                exact = tl.dot(x, levels, out_dtype=tl.int32).to(tl.float32)
                sums += exact * (factors * tl.load(staged_scales + places, present, other=0.0))
    product = tl.sum(sums, 0)
    if bias is not None:
        product += tl.load(bias + panel * PANEL + lanes)[None, :]
    return product


@kernel("staged", "codes", "scales", pipelined=True)
def matmul(
    count: tl.tensor,
    staged: tl.tensor,
    staged_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    panel_blocks: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    limit: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    CODING: tl.constexpr,
    SPLITS: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """With `starts`, each group has its own rows. Without, it has `width` columns of all rows."""
    group = tl.program_id(2)
    unit = (group * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    columns = (tl.program_id(1) * PANEL + tl.arange(0, PANEL))[None, :]
    if starts is None:
        begin, end, share, shares = 0, tl.load(count), group, tl.num_programs(2)
    else:
        begin, end, share, shares = tl.load(starts + group), tl.load(starts + group + 1), 0, 1
    for first in range(begin + tl.program_id(0) * TILE_ROWS, end, tl.num_programs(0) * TILE_ROWS):
        rows = (first + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
        used, row_starts = rows < end, (rows * shares + share) * panel_blocks
        panel = 2 * unit if EPILOGUE == "swiglu" else unit
        values = _product(
            staged, staged_scales, row_starts, used,
            codes, scales, bias, panel, panel_blocks, CODING, SPLITS,
        )  # fmt: skip
        if EPILOGUE == "swiglu":
            up = _product(
                staged, staged_scales, row_starts, used,
                codes, scales, bias, panel + 1, panel_blocks, CODING, SPLITS,
            )  # fmt: skip
            # A minimum would turn NaN into the limit.
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
            values = silu(tl.where(values > limit, limit, values)) * up
        places = out + rows * out_stride + share * width + columns
        put(places, values, used & (columns < width), EPILOGUE == "add")
