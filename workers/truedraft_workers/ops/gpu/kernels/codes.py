"""Reads weights. `C` is a `Coding`, or None for floats and block-scaled FP8.

`panel`, `blocks`, `lanes` and `mask` broadcast to three axes. A lane is an output of a panel.
Whatever is masked off has a finite level, and no scale or offset.
"""

import triton.language as tl

from truedraft_workers.config.sharding import BLOCK_DEPTH, PANEL_COLUMNS
from truedraft_workers.ops.gpu.kernels.common import helper, upper_half

PANEL = tl.constexpr(PANEL_COLUMNS)
DEPTH = tl.constexpr(BLOCK_DEPTH)
_QUADS = tl.constexpr(BLOCK_DEPTH // 4)
_EACH_BYTE = tl.constexpr(0x01010101)


@helper
def _from_e4m3(codes: tl.tensor) -> tl.tensor:
    """An e4m3 number's bits, moved into an fp16, are 1/256 of its value, subnormal or not."""
    moved = codes.to(tl.int8).to(tl.int32) << 7 & 0xBF80
    return moved.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@helper
def plain_levels(
    codes: tl.tensor, blocks: tl.tensor, lanes: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Floats or FP8, as [blocks, lanes, 32 inputs]. `blocks` count over all panels."""
    places = codes + (blocks * PANEL + lanes) * DEPTH + tl.arange(0, DEPTH)[None, None, :]
    levels = tl.load(places, mask, other=0.0)
    if levels.dtype == tl.uint8:
        levels = upper_half(_from_e4m3(levels) * 256.0)
    return levels


@helper
def fp8_scales(
    scales: tl.tensor, blocks: tl.tensor, lanes: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    split = tl.load(scales + blocks * 4 + 2, mask, other=0.0).to(tl.int32, bitcast=True)
    low = tl.load(scales + blocks * 4, mask, other=0.0)
    return tl.where(lanes < split, low, tl.load(scales + blocks * 4 + 1, mask, other=0.0))


@helper
def header_of(
    codes: tl.tensor, panel: tl.tensor, panel_blocks: tl.tensor, blocks: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Where the group of each block starts."""
    groups = (panel_blocks + C.group - 1) // C.group
    start = panel * (groups * C.header_bytes + panel_blocks * C.code_bytes)
    return codes + start + blocks // C.group * (C.header_bytes + C.group * C.code_bytes)


@helper
def _words(plane: tl.tensor, lanes: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    rows = tl.arange(0, WIDTH)[None, None, :]
    return tl.load(plane.to(tl.pointer_type(tl.int32)) + (rows * PANEL + lanes), mask, other=0)


@helper
def _quads(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Gives each quad of a plane a word of its own, with a code's `BITS` in each byte."""
    if words.shape[2] < _QUADS:
        nth = tl.arange(0, _QUADS // words.shape[2])[None, None, None, :]
        fields = words[:, :, :, None] >> nth % 2 * 4 + nth // 2 * words.shape[2]
        words = fields.reshape(words.shape[0], words.shape[1], _QUADS)
        words &= ((1 << BITS) - 1) * _EACH_BYTE
    return words


@helper
def coded_levels(
    header: tl.tensor,
    grid: tl.tensor,
    blocks: tl.tensor,
    lanes: tl.tensor,
    mask: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """[blocks, lanes, 32 inputs], in int8 unless the codes are floating."""
    LOW: tl.constexpr = 8 if C.bits == 8 else 4 if C.bits >= 4 else 2
    HIGH: tl.constexpr = C.bits - LOW
    start = header + C.header_bytes + blocks % C.group * C.code_bytes
    if C.levels == "grid":
        pairs = tl.arange(0, _QUADS // 2)[None, None, :]
        indices = tl.load(start + (pairs * PANEL + lanes), mask, other=0)
        quads = _quads(tl.load(grid + indices.to(tl.int32)), LOW)
    else:
        quads = _quads(_words(start, lanes, mask, LOW), LOW)
    if HIGH:
        last_plane = start + (C.code_bytes - HIGH * 4 * PANEL)
        quads |= _quads(_words(last_plane, lanes, mask, HIGH), HIGH) << LOW
    codes = quads[:, :, :, None] >> 8 * tl.arange(0, 4)[None, None, None, :] & 255
    codes = codes.reshape(quads.shape[0], quads.shape[1], DEPTH)
    if C.levels == "floating":
        levels = upper_half(_from_e4m3(codes))
    elif C.levels == "linear":
        levels = (codes - C.zero).to(tl.int8)
    else:
        values = tl.full(codes.shape, C.low_values, tl.int64)
        if C.bits > 3:
            values = tl.where(codes < 8, values, tl.full(codes.shape, C.high_values, tl.int64))
        levels = (values >> (codes & 7) * 8).to(tl.int8)
    return levels


@helper
def _factor(header: tl.tensor, index: tl.tensor, mask: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.scale == "e8m0":
        factor = tl.load(header + index, mask, other=0).to(tl.int32) << 23
        factor = factor.to(tl.float32, bitcast=True)
    else:
        DTYPE: tl.constexpr = (
            tl.float32 if C.scale == "f32" else tl.float16 if C.scale == "f16" else tl.bfloat16
        )
        factor = tl.load(header.to(tl.pointer_type(DTYPE)) + index, mask, other=0.0).to(tl.float32)
    return factor


@helper
def _subscale(
    header: tl.tensor,
    part: tl.tensor,
    lanes: tl.tensor,
    mask: tl.tensor,
    NTH: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """`part` counts from the start of the group. The subscales are at the end of its header."""
    PER_PART: tl.constexpr = 2 if C.offset == "minimum" else 1
    PER_BYTE: tl.constexpr = 2 if C.subscale == "nibble" or C.subscale == "odd" else 1
    rows = header + (C.header_bytes - C.group * C.parts * PER_PART * PANEL // PER_BYTE)
    row = part * PER_PART + NTH
    stored = tl.load(rows + (row // PER_BYTE * PANEL + lanes), mask, other=0)
    if C.subscale == "byte":
        subscale = stored.to(tl.int8)
    elif C.subscale == "e4m3":
        subscale = _from_e4m3(stored)
    else:
        subscale = stored.to(tl.int32) >> row % 2 * 4 & 15
        if C.subscale == "odd":
            subscale = 2 * subscale + 1
    return subscale.to(tl.float32)


@helper
def coded_scales(
    header: tl.tensor,
    blocks: tl.tensor,
    part: tl.tensor,
    lanes: tl.tensor,
    mask: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    scales = _factor(header, lanes, mask, C)
    if C.unit != 1:
        scales *= C.unit
    if C.subscale != "none":
        scales *= _subscale(header, blocks % C.group * C.parts + part, lanes, mask, 0, C)
    return scales


@helper
def coded_offsets(
    header: tl.tensor,
    blocks: tl.tensor,
    part: tl.tensor,
    lanes: tl.tensor,
    mask: tl.tensor,
    scales: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    if C.offset == "zero_point":
        SCALE_BYTES: tl.constexpr = 4 if C.scale == "f32" else 1 if C.scale == "e8m0" else 2
        zeros = tl.load(header + SCALE_BYTES * PANEL + lanes, mask, other=0)
        offsets = -scales * zeros.to(tl.int8).to(tl.float32)
    else:
        offsets = _factor(header, PANEL + lanes, mask, C)
        if C.subscale != "none":
            offsets *= _subscale(header, blocks % C.group * C.parts + part, lanes, mask, 1, C)
    return offsets


@helper
def part_of_inputs(PARTS: tl.constexpr) -> tl.tensor:
    """For each input of a block, along the last axis."""
    return tl.arange(0, DEPTH)[None, None, :] // (DEPTH // PARTS)


@helper
def weights_at(
    codes: tl.tensor,
    scales: tl.tensor,
    grid: tl.tensor,
    panel: tl.tensor,
    panel_blocks: tl.tensor,
    blocks: tl.tensor,
    lanes: tl.tensor,
    mask: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """[blocks, lanes, 32 inputs], in fp32."""
    if C is None:
        own = panel * panel_blocks + blocks
        weights = plain_levels(codes, own, lanes, mask).to(tl.float32)
        if scales is not None:
            weights *= fp8_scales(scales, own, lanes, mask)
    else:
        header, part = header_of(codes, panel, panel_blocks, blocks, C), 0
        if C.parts > 1:
            part = part_of_inputs(C.parts)
        factors = coded_scales(header, blocks, part, lanes, mask, C)
        weights = coded_levels(header, grid, blocks, lanes, mask, C).to(tl.float32) * factors
        if C.offset != "symmetric":
            weights += coded_offsets(header, blocks, part, lanes, mask, factors, C)
    return weights
