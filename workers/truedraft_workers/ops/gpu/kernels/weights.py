"""Reading a `DeviceMatrix` in any format, as [blocks of depth, outputs, 32 depths]."""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.arithmetic import INFINITY, upper_half
from truedraft_workers.ops.gpu.kernels.declare import helper, kernel
from truedraft_workers.ops.gpu.kernels.tiles import ROWS, put
from truedraft_workers.ops.quantizer import BLOCK_DEPTH
from truedraft_workers.sharding import PANEL_COLUMNS

PANEL = tl.constexpr(PANEL_COLUMNS)
DEPTH = tl.constexpr(BLOCK_DEPTH)
BLOCKS_AT_ONCE = tl.constexpr(8)


@helper
def levels_at(
    codes: tl.tensor, blocks: tl.tensor, lanes: tl.tensor, mask: tl.tensor, CODING: tl.constexpr
) -> tl.tensor:
    """Weights before their scales. `blocks` count from the first panel's first."""
    outputs = blocks * PANEL + lanes
    if CODING == "int4" or CODING == "mxfp4":
        places = codes + outputs * (DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, None, :]
        pairs = tl.load(places, mask, other=0).to(tl.int32)
        nibbles = tl.join(pairs & 15, pairs >> 4).reshape(pairs.shape[0], pairs.shape[1], DEPTH)
        if CODING == "int4":
            levels = (nibbles - 8).to(tl.int8)
        else:  # Twice an e2m1 number is an integer.
            size = nibbles & 7
            twice = tl.where(size < 2, size, (2 + (size & 1)) << (size >> 1) >> 1)
            levels = tl.where(nibbles < 8, twice, -twice).to(tl.int8)
    else:
        places = codes + outputs * DEPTH + tl.arange(0, DEPTH)[None, None, :]
        levels = tl.load(places, mask, other=0.0)
        if CODING == "fp8":  # A code's bits, moved into an fp16, are 1/256 of its value.
            moved = (levels.to(tl.int32) << 7 & 0xBF80).to(tl.int16).to(tl.float16, bitcast=True)
            levels = upper_half(moved.to(tl.float32) * 256.0)
    return levels


@helper
def scales_at(
    scales: tl.tensor, blocks: tl.tensor, lanes: tl.tensor, mask: tl.tensor, CODING: tl.constexpr
) -> tl.tensor:
    if CODING == "fp8":
        split = tl.load(scales + blocks * 4 + 2, mask, other=0.0).to(tl.int32, bitcast=True)
        low = tl.load(scales + blocks * 4, mask, other=0.0)
        factors = tl.where(lanes < split, low, tl.load(scales + blocks * 4 + 1, mask, other=0.0))
    elif CODING == "mxfp4":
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
    CODING: tl.constexpr,
) -> tl.tensor:
    weights = levels_at(codes, blocks, lanes, mask, CODING).to(tl.float32)
    if scales is not None:
        weights *= scales_at(scales, blocks, lanes, mask, CODING)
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
    CODING: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :, None]
    used = rows < tl.load(count)
    outputs = tl.load(tokens + rows, used, other=-1).to(tl.int64) - first_id
    blocks = (tl.program_id(1) * BLOCKS_AT_ONCE + tl.arange(0, BLOCKS_AT_ONCE))[:, None, None]
    held = used & (outputs >= 0) & (outputs < ids) & (blocks < panel_blocks)
    own_blocks = outputs // PANEL * panel_blocks + blocks
    weights = _weights_at(codes, scales, own_blocks, outputs % PANEL, held, CODING)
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
    CODING: tl.constexpr,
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
        weights = _weights_at(codes, scales, own_blocks, lanes[None, :, None], held, CODING)
        sums += tl.sum(tl.sum(factors * weights, 2), 0)
    places = logits + row * logits_stride + columns
    scores = tl.load(places, wanted, other=0.0) + sums
    put(places, tl.where(wanted, scores, -INFINITY), columns < width, False)
