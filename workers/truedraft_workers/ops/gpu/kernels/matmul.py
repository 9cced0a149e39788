"""The Triton kernels that read weights. `FORMAT` is the `gpu_kernel` of a weight format.

A product works in tiles of 16 rows by one panel at every batch size, which makes it batch
invariant. Block b of the depth goes to partial sum b % SPLITS, each partial sum takes its blocks
in order, and one fixed tree adds them. Programs divide the outputs, never the depth.
"""

import triton.language as tl

from truedraft_workers.config.sharding import BLOCK_DEPTH, PANEL_COLUMNS
from truedraft_workers.ops.gpu.kernels.common import (
    INFINITY,
    ROWS,
    dot,
    helper,
    kernel,
    put,
    silu,
    to_bf16,
    to_int8,
    upper_half,
)

PANEL = tl.constexpr(PANEL_COLUMNS)
DEPTH = tl.constexpr(BLOCK_DEPTH)
BLOCKS_AT_ONCE = tl.constexpr(8)
TILE_ROWS = tl.constexpr(16)


@helper
def _block_levels(
    codes: tl.tensor, blocks: tl.tensor, lanes: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Unscaled weights, as [blocks, outputs, 32 inputs]. `blocks` count over all panels."""
    outputs = blocks * PANEL + lanes
    if FORMAT == "int4" or FORMAT == "mxfp4":
        places = codes + outputs * (DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, None, :]
        pairs = tl.load(places, mask, other=0).to(tl.int32)
        nibbles = tl.join(pairs & 15, pairs >> 4).reshape(pairs.shape[0], pairs.shape[1], DEPTH)
        if FORMAT == "int4":
            levels = (nibbles - 8).to(tl.int8)
        else:  # Twice an e2m1 number is an integer.
            size = nibbles & 7
            twice = tl.where(size < 2, size, (2 + (size & 1)) << (size >> 1) >> 1)
            levels = tl.where(nibbles < 8, twice, -twice).to(tl.int8)
    else:
        places = codes + outputs * DEPTH + tl.arange(0, DEPTH)[None, None, :]
        levels = tl.load(places, mask, other=0.0)
        if FORMAT == "fp8":  # A code's bits, moved into an fp16, are 1/256 of its value.
            moved = (levels.to(tl.int32) << 7 & 0xBF80).to(tl.int16).to(tl.float16, bitcast=True)
            levels = upper_half(moved.to(tl.float32) * 256.0)
    return levels


@helper
def _block_scales(
    scales: tl.tensor, blocks: tl.tensor, lanes: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    if FORMAT == "fp8":
        split = tl.load(scales + blocks * 4 + 2, mask, other=0.0).to(tl.int32, bitcast=True)
        low = tl.load(scales + blocks * 4, mask, other=0.0)
        factors = tl.where(lanes < split, low, tl.load(scales + blocks * 4 + 1, mask, other=0.0))
    elif FORMAT == "mxfp4":
        powers = tl.load(scales + blocks * PANEL + lanes, mask, other=0).to(tl.int32)
        factors = (powers << 23).to(tl.float32, bitcast=True) * 0.5
    else:
        factors = tl.load(scales + blocks * PANEL + lanes, mask, other=0.0).to(tl.float32)
    return factors


@helper
def _weights_at(
    codes: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tensor,
    lanes: tl.tensor,
    mask: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    weights = _block_levels(codes, blocks, lanes, mask, FORMAT).to(tl.float32)
    if scales is not None:
        weights *= _block_scales(scales, blocks, lanes, mask, FORMAT)
    return weights


@kernel()
def embed(
    count: tl.tensor,
    tokens: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    panel_blocks: tl.tensor,
    first_id: tl.tensor,
    ids: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :, None]
    used = rows < tl.load(count)
    outputs = tl.load(tokens + rows, used, other=-1).to(tl.int64) - first_id
    blocks = (tl.program_id(1) * BLOCKS_AT_ONCE + tl.arange(0, BLOCKS_AT_ONCE))[:, None, None]
    held = used & (outputs >= 0) & (outputs < ids) & (blocks < panel_blocks)
    own_blocks = outputs // PANEL * panel_blocks + blocks
    weights = _weights_at(codes, scales, own_blocks, outputs % PANEL, held, FORMAT)
    columns = blocks * DEPTH + tl.arange(0, DEPTH)[None, None, :]
    places = out + rows * out_stride + columns
    tl.store(places, tl.where(held, weights * scale, 0.0), used & (columns < width))


@kernel()
def rescore(
    count: tl.tensor,
    kept: tl.tensor,
    kept_stride: tl.tensor,
    a: tl.tensor,
    a_stride: tl.tensor,
    b: tl.tensor,
    b_stride: tl.tensor,
    depth: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    panel_blocks: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    row, panel = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    if row >= tl.load(count):
        return
    lanes = tl.arange(0, PANEL)
    columns = panel * PANEL + lanes
    marks = tl.load(kept + row * kept_stride + columns, columns < width, other=-INFINITY)
    wanted = marks != -INFINITY
    sums = tl.zeros((PANEL,), tl.float32)
    for first in range(0, panel_blocks * tl.max(wanted.to(tl.int32)), BLOCKS_AT_ONCE):
        blocks = (first + tl.arange(0, BLOCKS_AT_ONCE))[:, None, None]
        depths = blocks * DEPTH + tl.arange(0, DEPTH)[None, None, :]
        factors = tl.load(a + row * a_stride + depths, depths < depth, other=0.0)
        factors *= tl.load(b + row * b_stride + depths, depths < depth, other=0.0)
        own_blocks, held = panel * panel_blocks + blocks, blocks < panel_blocks
        weights = _weights_at(codes, scales, own_blocks, lanes[None, :, None], held, FORMAT)
        sums += tl.sum(tl.sum(factors * weights, 2), 0)
    places = logits + row * logits_stride + columns
    scores = tl.load(places, wanted, other=0.0) + sums
    put(places, tl.where(wanted, scores, -INFINITY), columns < width, False)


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
    FORMAT: tl.constexpr,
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
        levels = _block_levels(codes, own, lanes[None, :, None], held, FORMAT).permute(0, 2, 1)
        if scales is None:
            sums = dot(x, levels, sums)
        else:
            factors = _block_scales(scales, own, lanes[None, None, :], held, FORMAT)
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
    FORMAT: tl.constexpr,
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
            codes, scales, bias, panel, panel_blocks, FORMAT, SPLITS,
        )  # fmt: skip
        if EPILOGUE == "swiglu":
            up = _product(
                staged, staged_scales, row_starts, used,
                codes, scales, bias, panel + 1, panel_blocks, FORMAT, SPLITS,
            )  # fmt: skip
            # A minimum would turn NaN into the limit.
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
            values = silu(tl.where(values > limit, limit, values)) * up
        places = out + rows * out_stride + share * width + columns
        put(places, values, used & (columns < width), EPILOGUE == "add")
