"""Several residual streams side by side in a row."""

import triton.language as tl

from truedraft_workers._native import MAX_STREAMS
from truedraft_workers.ops.gpu.kernels.arithmetic import INFINITY, sigmoid
from truedraft_workers.ops.gpu.kernels.declare import helper, kernel
from truedraft_workers.ops.gpu.kernels.tiles import COLUMNS, put

_STREAMS = tl.constexpr(MAX_STREAMS)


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
