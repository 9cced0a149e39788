"""A norm's sum goes over the same lanes, and then the same tree, for every row."""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.declare import kernel
from truedraft_workers.ops.gpu.kernels.tiles import own_rows, put


@kernel(warps=8)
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
    HEIGHT: tl.constexpr,
    LANES: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    rows, used = own_rows(count, HEIGHT)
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
