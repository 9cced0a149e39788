"""The Triton kernels that read weights. `C` is their `Coding`, if they have one.

Unless it is all in bf16, a product works in tiles of 16 rows by one panel at every batch size.
Block b of the depth goes to partial sum b % SPLITS, each partial sum takes its blocks in order, and
one fixed tree adds them. Programs divide the outputs, never the depth.
"""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.codes import (
    DEPTH,
    PANEL,
    coded_levels,
    coded_offsets,
    coded_scales,
    fp8_scales,
    header_of,
    part_of_inputs,
    plain_levels,
    weights_at,
)
from truedraft_workers.ops.gpu.kernels.common import (
    INFINITY,
    ROWS,
    dot,
    gelu_tanh,
    helper,
    kernel,
    put,
    sigmoid,
    silu,
    to_bf16,
    to_int8,
)

BLOCKS_AT_ONCE = tl.constexpr(8)
TILE_ROWS = tl.constexpr(16)
_EXPERTS_AT_ONCE = tl.constexpr(64)


@kernel()
def embed(
    count: tl.tensor,
    tokens: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    grid: tl.tensor,
    panel_blocks: tl.tensor,
    first_id: tl.tensor,
    ids: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :, None]
    used = rows < tl.load(count)
    outputs = tl.load(tokens + rows, used, other=-1).to(tl.int64) - first_id
    blocks = (tl.program_id(1) * BLOCKS_AT_ONCE + tl.arange(0, BLOCKS_AT_ONCE))[:, None, None]
    held = used & (outputs >= 0) & (outputs < ids) & (blocks < panel_blocks)
    panels, lanes = outputs // PANEL, outputs % PANEL
    weights = weights_at(codes, scales, grid, panels, panel_blocks, blocks, lanes, held, C)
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
    grid: tl.tensor,
    panel_blocks: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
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
        own, held = lanes[None, :, None], blocks < panel_blocks
        weights = weights_at(codes, scales, grid, panel, panel_blocks, blocks, own, held, C)
        sums += tl.sum(tl.sum(factors * weights, 2), 0)
    places = logits + row * logits_stride + columns
    scores = tl.load(places, wanted, other=0.0) + sums
    put(places, tl.where(wanted, scores, -INFINITY), columns < width, False)


@helper
def _experts_of(rows: tl.tensor, starts: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """Rows are sorted by expert, so a row's is the number of experts that end before it."""
    found = tl.zeros_like(rows)
    for first in range(0, experts, _EXPERTS_AT_ONCE):
        some = (first + tl.arange(0, _EXPERTS_AT_ONCE))[None, None, :]
        ends = tl.load(starts + 1 + some, some < experts, other=0)
        found += tl.sum(((some < experts) & (ends <= rows)).to(tl.int32), 2, keep_dims=True)
    return found


@kernel("staged")
def stage(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    picks: tl.tensor,
    orders: tl.tensor,
    starts: tl.tensor,
    experts: tl.tensor,
    depth: tl.tensor,
    panel_blocks: tl.tensor,
    staged: tl.tensor,
    staged_scales: tl.tensor,
    staged_totals: tl.tensor,
    PARTS: tl.constexpr,
    BY_GROUP: tl.constexpr,
) -> None:
    """Rounds the activations, and lays them out as [rows, groups, blocks, 32].

    `orders` has the order of the inputs for each group, or with `starts` for each expert.
    `staged_totals` gets the sum of each part of a block, which the weights' offsets multiply. With
    `BY_GROUP`, the eight blocks of a program share one scale.
    """
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
    blocks = (tl.program_id(1) * BLOCKS_AT_ONCE + tl.arange(0, BLOCKS_AT_ONCE))[None, :, None]
    group, within = tl.program_id(2), tl.arange(0, DEPTH)[None, None, :]
    used = rows < tl.load(count)
    sources = rows
    if picks is not None:
        sources = tl.load(picks + rows, used, other=0).to(tl.int64)
    depths = blocks * DEPTH + within
    present = used & (depths < depth)
    if orders is not None:
        order = tl.zeros_like(rows) + group
        if starts is not None:
            order = _experts_of(rows, starts, experts)
        depths = tl.load(orders + order * depth + depths, present, other=0)
    values = tl.load(x + sources * x_stride + group * depth + depths, present, other=0.0)
    places = (rows * tl.num_programs(2) + group) * panel_blocks + blocks
    mask = used & (blocks < panel_blocks)
    if staged_scales is not None:
        values, scales = to_int8(values, 1, 2) if BY_GROUP else to_int8(values, 2)
        tl.store(staged_scales + places, scales, mask)
    elif staged.dtype.element_ty == tl.bfloat16:
        values = to_bf16(values)
    tl.store(staged + places * DEPTH + within, values, mask)
    if staged_totals is not None:
        for part in tl.static_range(PARTS):
            totals = tl.sum(_only(values, part, PARTS).to(tl.float32), 2, keep_dims=True)
            if staged_scales is not None:
                totals *= scales
            tl.store(staged_totals + places * PARTS + part, totals, mask)


@helper
def _only(x: tl.tensor, PART: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """Zeroes the other part of each block, since an int8 dot cannot be less than 32 deep."""
    if PARTS > 1:
        x = tl.where(part_of_inputs(PARTS) == PART, x, tl.zeros_like(x))
    return x


@helper
def _scaled_dot(
    x: tl.tensor,
    levels: tl.tensor,
    factors: tl.tensor,
    staged_scales: tl.tensor,
    places: tl.tensor,
    present: tl.tensor,
) -> tl.tensor:
    if staged_scales is None:
        zeros = tl.zeros((x.shape[0], TILE_ROWS, PANEL), tl.float32)
        terms = dot(x, levels, zeros) * factors
    else:
        exact = tl.dot(x, levels, out_dtype=tl.int32).to(tl.float32)
        terms = exact * (factors * tl.load(staged_scales + places, present, other=0.0))
    return terms


@helper
def _product(
    staged: tl.tensor,
    staged_scales: tl.tensor,
    staged_totals: tl.tensor,
    row_starts: tl.tensor,
    used: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    grid: tl.tensor,
    bias: tl.tensor,
    panel: tl.tensor,
    panel_blocks: tl.tensor,
    C: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    lanes = tl.arange(0, PANEL)
    down, across = lanes[None, :, None], lanes[None, None, :]
    sums = tl.zeros((SPLITS, TILE_ROWS, PANEL), tl.float32)
    for first in range(0, panel_blocks, SPLITS):
        blocks = (first + tl.arange(0, SPLITS))[:, None, None]
        held = blocks < panel_blocks
        places, present = row_starts[None, :, :] + blocks, held & used[None, :, :]
        inputs = staged + places * DEPTH + tl.arange(0, DEPTH)[None, None, :]
        x = tl.load(inputs, present, other=0.0)
        if C is None:
            own = panel * panel_blocks + blocks
            levels = plain_levels(codes, own, down, held).permute(0, 2, 1)
            if scales is None:
                sums = dot(x, levels, sums)
            else:
                factors = fp8_scales(scales, own, across, held)
                sums += _scaled_dot(x, levels, factors, staged_scales, places, present)
        else:
            header = header_of(codes, panel, panel_blocks, blocks, C)
            levels = coded_levels(header, grid, blocks, down, held, C).permute(0, 2, 1)
            for part in tl.static_range(tl.constexpr(C.parts)):
                factors = coded_scales(header, blocks, part, across, held, C)
                some = _only(x, part, C.parts)
                sums += _scaled_dot(some, levels, factors, staged_scales, places, present)
                if C.offset != "symmetric":
                    totals = tl.load(staged_totals + places * C.parts + part, present, other=0.0)
                    sums += totals * coded_offsets(header, blocks, part, across, held, factors, C)
    product = tl.sum(sums, 0)
    if bias is not None:
        product += tl.load(bias + panel * PANEL + lanes)[None, :]
    return product


@helper
def glu(gate: tl.tensor, up: tl.tensor, limit: tl.tensor, GLU: tl.constexpr) -> tl.tensor:
    # A minimum would turn NaN into the limit.
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    gate = tl.where(gate > limit, limit, gate)
    if GLU == "swiglu":
        joined = silu(gate) * up
    elif GLU == "geglu":
        joined = gelu_tanh(gate) * up
    else:
        joined = gate * sigmoid(gate * 1.702) * (up + 1.0)
    return joined


@helper
def rows_of_group(count: tl.tensor, starts: tl.tensor) -> tuple[tl.tensor, ...]:
    """With `starts`, each group has its own rows. Without, it has a share of every row."""
    group = tl.program_id(2)
    if starts is None:
        begin, end, share, shares = 0, tl.load(count), group, tl.num_programs(2)
    else:
        begin, end, share, shares = tl.load(starts + group), tl.load(starts + group + 1), 0, 1
    return begin, end, share, shares


@helper
def finish(
    places: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    limit: tl.tensor,
    EPILOGUE: tl.constexpr,
    GLU: tl.constexpr,
) -> None:
    if EPILOGUE == "up":
        values = glu(tl.load(places, mask, other=0.0), values, limit, GLU)
    put(places, values, mask, EPILOGUE == "add")


@kernel("staged", "codes", "scales", pipelined=True)
def matmul(
    count: tl.tensor,
    staged: tl.tensor,
    staged_scales: tl.tensor,
    staged_totals: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    grid: tl.tensor,
    panel_blocks: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    limit: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    SPLITS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    GLU: tl.constexpr,
) -> None:
    unit = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    columns = (tl.program_id(1) * PANEL + tl.arange(0, PANEL))[None, :]
    begin, end, share, shares = rows_of_group(count, starts)
    for first in range(begin + tl.program_id(0) * TILE_ROWS, end, tl.num_programs(0) * TILE_ROWS):
        rows = (first + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
        used, row_starts = rows < end, (rows * shares + share) * panel_blocks
        panel = 2 * unit if EPILOGUE == "swiglu" else unit
        values = _product(
            staged, staged_scales, staged_totals, row_starts, used,
            codes, scales, grid, bias, panel, panel_blocks, C, SPLITS,
        )  # fmt: skip
        if EPILOGUE == "swiglu":
            up = _product(
                staged, staged_scales, staged_totals, row_starts, used,
                codes, scales, grid, bias, panel + 1, panel_blocks, C, SPLITS,
            )  # fmt: skip
            values = glu(values, up, limit, GLU)
        places, mask = out + rows * out_stride + share * width + columns, used & (columns < width)
        finish(places, values, mask, limit, EPILOGUE, GLU)
