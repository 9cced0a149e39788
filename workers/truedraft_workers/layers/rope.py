"""Rotary frequencies, computed without the platform's maths library, whose last bits vary."""

import decimal
import math
from functools import cache

import torch

from truedraft_workers.batch import Batch
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.operands import Rows
from truedraft_workers.parts.positions import Llama3Scaling, Rotary, YarnScaling


def angles_of(ops: Ops, batch: Batch, rotary: Rotary, back: int = 0) -> Rows:
    """Of each row's position less `back`. A pass computes them once for all layers."""
    key = (rotary, back, batch)
    if key not in ops.recorded:
        ops.recorded[key] = out = ops.scratch(f"angles {rotary} {back}", batch.rows, rotary.size)
        ops.rope_angles(batch.layout.position, _frequencies(rotary), out, back)
    return ops.recorded[key]


@cache
def _frequencies(rotary: Rotary) -> torch.Tensor:
    size, scaling = rotary.size, rotary.scaling
    with decimal.localcontext(decimal.Context(prec=40)):
        log_theta = decimal.Decimal(rotary.theta).ln()
        frequencies = [float((log_theta * -i / size).exp()) for i in range(0, size, 2)]
        if isinstance(scaling, YarnScaling):
            frequencies = _yarn(frequencies, log_theta, scaling)
    if isinstance(scaling, Llama3Scaling):
        frequencies = [_stretch(frequency, scaling) for frequency in frequencies]
    return torch.tensor(frequencies, dtype=torch.float32)


def _yarn(
    frequencies: list[float], log_theta: decimal.Decimal, scaling: YarnScaling
) -> list[float]:
    """Blends by index, from the pair that turns `beta_fast` times to that with `beta_slow`."""
    pairs = len(frequencies)

    def index_turning(times: float) -> decimal.Decimal:
        period = scaling.original_max_position_embeddings / (times * math.tau)
        return pairs * decimal.Decimal(period).ln() / log_theta

    first = max(math.floor(index_turning(scaling.beta_fast)), 0)
    last = min(math.ceil(index_turning(scaling.beta_slow)), 2 * pairs - 1)
    slowed = [min(max((i - first) / (last - first or 0.001), 0), 1) for i in range(pairs)]
    return [
        frequency * (1 - part + part / scaling.factor)
        for frequency, part in zip(frequencies, slowed, strict=True)
    ]


def _stretch(frequency: float, scaling: Llama3Scaling) -> float:
    """Slows what turns seldom in the original context, keeps what turns often, blends between."""
    turns = scaling.original_max_position_embeddings * frequency / math.tau
    if turns >= scaling.high_freq_factor:
        return frequency
    if turns <= scaling.low_freq_factor:
        return frequency / scaling.factor
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return (1 - kept) * frequency / scaling.factor + kept * frequency
