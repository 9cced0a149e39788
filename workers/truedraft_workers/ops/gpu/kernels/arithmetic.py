"""Roundings, products and activations that kernels share."""

import triton
import triton.language as tl

from truedraft_workers.ops.gpu.kernels.declare import helper

INFINITY = tl.constexpr(float("inf"))
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_INTEGER_ROUNDER = tl.constexpr(1.5 * 2**23)
_SMALLEST_PEAK = tl.constexpr(2.0**-100)


@helper
def upper_half(x: tl.tensor) -> tl.tensor:
    """From fp32 to bf16, toward zero."""
    return (x.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@helper
def to_bf16(x: tl.tensor) -> tl.tensor:
    """To nearest, ties to even. In integers, because the interpreter's own cast truncates."""
    bits = tl.where(x != x, 0x7FC00000, x.to(tl.int32, bitcast=True))
    return upper_half((bits + 0x7FFF + (bits >> 16 & 1)).to(tl.float32, bitcast=True))


@helper
def to_int8(x: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Codes from -127 to 127, and their scale, which is NaN if any element is not finite."""
    magnitudes = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    peak = tl.max(magnitudes, AXIS, keep_dims=True).to(tl.float32, bitcast=True)
    inverse = tl.where(peak > _SMALLEST_PEAK, tl.div_rn(127.0, peak), 0.0)
    codes = (x * inverse + _INTEGER_ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    return codes, peak * (1.0 / 127) + (peak - peak)


@helper
def _dot_in_bf16(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # It would multiply the bits of bf16 numbers as integers.
        sums = tl.dot(a.to(tl.float32), b.to(tl.float32), sums, input_precision="ieee")
    else:
        sums = tl.dot(a, b, sums)
    return sums


@helper
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Adds a @ b, and rounds neither: TF32 is never used.

    An fp32 number is the sum of three in bf16, so matrix units can multiply it by one in bf16.
    """
    if b.dtype == tl.int8:
        b = upper_half(b.to(tl.float32))
    if b.dtype != tl.bfloat16:
        sums = tl.dot(a, b.to(tl.float32), sums, input_precision="ieee")
    elif a.dtype == tl.bfloat16:
        sums = _dot_in_bf16(a, b, sums)
    else:
        for _ in tl.static_range(3):
            part = upper_half(a)
            sums = _dot_in_bf16(part, b, sums)
            a -= part.to(tl.float32)
    return sums


@helper
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@helper
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp(-x))


@helper
def softplus(x: tl.tensor) -> tl.tensor:
    """The quotient gives back what rounding took from the sum."""
    power = tl.exp(x)
    total = 1.0 + power
    return tl.where(
        x > 20.0, x, tl.where(total == 1.0, power, tl.log(total) * power / (total - 1.0))
    )


@helper
def weigh(scores: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, ...]:
    """A softmax's next keys: their weights, what earlier sums shrink by, the peak and the total."""
    joint = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
    weights = tl.exp(scores - joint)
    shrink = tl.exp(peak - joint)
    return weights, shrink, joint, total * shrink + tl.sum(weights, 1, keep_dims=True)
