"""Keeps the scores whose betters together weigh less than a budget. Ties go to the lower index.

Weights are integers, so their sums do not depend on any order. Without a temperature each is one.
"""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.arithmetic import INFINITY
from truedraft_workers.ops.gpu.kernels.declare import helper

SCORES_AT_ONCE = tl.constexpr(2048)
_BEST_WEIGHT = tl.constexpr(2.0**40)


@helper
def _ranks(scores: tl.tensor) -> tl.tensor:
    """From 0 to 2^32 - 1, rising with the score. NaN is the lowest."""
    bits = tl.where(scores == 0.0, 0, scores.to(tl.int32, bitcast=True)).to(tl.int64)
    return tl.where(scores != scores, 0, tl.where(bits < 0, -1 - bits, bits + 2**31))


@helper
def _weights(
    scores: tl.tensor, mask: tl.tensor, peak: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    if temperature is None:
        weights = mask.to(tl.int64)
    else:
        shares = tl.where(mask, tl.exp((scores - peak) / temperature), 0.0)
        weights = (shares * _BEST_WEIGHT).to(tl.int64)
    return weights


@helper
def weight_from(
    scores: tl.tensor, count: tl.tensor, lowest: tl.tensor, peak: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    """Of all scores whose rank is at least `lowest`."""
    sums = tl.zeros((SCORES_AT_ONCE,), tl.int64)
    for first in range(0, count, SCORES_AT_ONCE):
        indices = first + tl.arange(0, SCORES_AT_ONCE)
        values = tl.load(scores + indices, indices < count, other=-INFINITY)
        sums += _weights(values, (indices < count) & (_ranks(values) >= lowest), peak, temperature)
    return tl.sum(sums)


@helper
def find_cutoff(
    scores: tl.tensor, count: tl.tensor, budget: tl.tensor, peak: tl.tensor, temperature: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The lowest rank that is kept, found a bit at a time, and the budget left for its holders."""
    lowest, above = tl.full((), 0, tl.int64), tl.full((), 0, tl.int64)
    step = tl.full((), 2**31, tl.int64)
    for _ in range(32):
        weight = weight_from(scores, count, lowest + step, peak, temperature)
        lowest = tl.where(weight >= budget, lowest + step, lowest)
        above = tl.where(weight >= budget, above, weight)
        step >>= 1
    return lowest, budget - above


@helper
def survivors(
    values: tl.tensor,
    mask: tl.tensor,
    lowest: tl.tensor,
    left: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Which of the next scores are kept, and the budget that is left after them."""
    ranks = _ranks(values)
    ties = _weights(values, mask & (ranks == lowest), peak, temperature)
    fits = (ranks == lowest) & (tl.cumsum(ties, 0) - ties < left)
    return mask & ((ranks > lowest) | fits), left - tl.sum(ties)
