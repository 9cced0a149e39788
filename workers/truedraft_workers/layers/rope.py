"""Rotary frequencies, computed without the platform's maths library, whose last bits vary."""

import decimal
import math

import torch

from truedraft_workers.checkpoint.types import DecoderConfig, Llama3Scaling
from truedraft_workers.ops.cpu import CpuOps
from truedraft_workers.ops.operands import Count, Rows


class Rope:
    def __init__(self, config: DecoderConfig) -> None:
        size = config.head_dim
        with decimal.localcontext(decimal.Context(prec=40)):
            log_theta = decimal.Decimal(config.rope_theta).ln()
            frequencies = [float((log_theta * -i / size).exp()) for i in range(0, size, 2)]
        if config.rope_scaling:
            frequencies = [_stretch(frequency, config.rope_scaling) for frequency in frequencies]
        self._frequencies = torch.tensor(frequencies, dtype=torch.float32)

    def angles(self, ops: CpuOps, positions: torch.Tensor, count: Count) -> Rows:
        out = ops.scratch("angles", count, 2 * len(self._frequencies))
        ops.rope_angles(positions, self._frequencies, out)
        return out


def _stretch(frequency: float, scaling: Llama3Scaling) -> float:
    """Slows what turns seldom in the original context, keeps what turns often, blends between."""
    turns = scaling.original_max_position_embeddings * frequency / math.tau
    if turns >= scaling.high_freq_factor:
        return frequency
    if turns <= scaling.low_freq_factor:
        return frequency / scaling.factor
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return (1 - kept) * frequency / scaling.factor + kept * frequency
