"""The product of bf16 activations and bf16 weights.

Matrix units add to an output in order of depth, 16 terms at a time, whatever the shape of the tile.
So a pass of few rows takes narrow tiles, prefill takes large ones, and both get the same bits.
"""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.codes import DEPTH, PANEL
from truedraft_workers.ops.gpu.kernels.common import (
    await_previous,
    dot,
    kernel,
    put_rounded,
    start_next,
)
from truedraft_workers.ops.gpu.kernels.matmul import finish, glu, rows_of_group


@kernel("staged", "weights", overlaps=True)
def dense_matmul(
    count: tl.tensor,
    staged: tl.tensor,
    weights: tl.tensor,
    panel_blocks: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    limit: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    rounded: tl.tensor,
    rounded_stride: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    EPILOGUE: tl.constexpr,
    GLU: tl.constexpr,
) -> None:
    """A tile is HEIGHT rows by WIDTH outputs of the weights, and takes STEP inputs at a time."""
    PAIRED: tl.constexpr = 2 if EPILOGUE == "swiglu" else 1
    group, depth = tl.program_id(2), panel_blocks * DEPTH
    panels = tl.cdiv(width, PANEL) * PAIRED
    outputs = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    own_panels = (group * panels + tl.minimum(outputs // PANEL, panels - 1)).to(tl.int64)
    steps = tl.arange(0, STEP)
    own = (own_panels * depth * PANEL + outputs % PANEL * DEPTH)[None, :]
    own += (steps // DEPTH * DEPTH * PANEL + steps % DEPTH)[:, None]
    columns = (tl.program_id(1) * (WIDTH // PAIRED) + tl.arange(0, WIDTH // PAIRED))[None, :]
    await_previous()
    begin, end, share, shares = rows_of_group(count, starts)
    for first in range(begin + tl.program_id(0) * HEIGHT, end, tl.num_programs(0) * HEIGHT):
        rows = (first + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
        inputs = staged + (rows * shares + share) * depth + steps[None, :]
        matrix = weights + own
        sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for start in range(0, depth, STEP):
            held = steps < (panel_blocks - start // DEPTH) * DEPTH
            x = tl.load(inputs, (rows < end) & held[None, :], other=0.0)
            sums = dot(x, tl.load(matrix, held[:, None], other=0.0), sums)
            inputs += STEP
            matrix += STEP * PANEL
        start_next()
        if bias is not None:
            sums += tl.load(bias + own_panels * PANEL + outputs % PANEL)[None, :]
        if EPILOGUE == "swiglu":
            pairs = sums.reshape(HEIGHT, WIDTH // (2 * PANEL), 2, PANEL).permute(0, 1, 3, 2)
            gate, up = pairs.split()
            values = glu(gate, up, limit, GLU).reshape(HEIGHT, WIDTH // 2)
        else:
            values = sums
        mask = (rows < end) & (columns < width)
        places = out + rows * out_stride + share * width + columns
        finish(places, values, mask, limit, EPILOGUE, GLU)
        if EPILOGUE == "swiglu":
            put_rounded(rounded, rounded_stride, rows, columns, values, mask)
