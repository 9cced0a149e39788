"""Mixture of experts: routing, sorting pairs by expert without atomics, and summing the outputs."""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.common import (
    INFINITY,
    helper,
    kernel,
    own_tile,
    put,
    sigmoid,
    softplus,
)

_PAIRS_AT_ONCE = tl.constexpr(1024)


@helper
def _scores(
    logits: tl.tensor, peak: tl.tensor, total: tl.tensor, SCORING: tl.constexpr
) -> tl.tensor:
    if SCORING == "softmax":
        scores = tl.exp(logits - peak) / total
    elif SCORING == "sigmoid":
        scores = sigmoid(logits)
    else:
        scores = tl.sqrt_rn(softplus(logits))
    return scores


@helper
def _mark_highest(
    priorities: tl.tensor, allowed: tl.tensor, count: tl.tensor, together: tl.tensor
) -> tl.tensor:
    """Marks `count` runs of `together`. Ties go to the lower index, and NaN is the lowest."""
    indices = tl.arange(0, priorities.shape[0])
    priorities = tl.where(priorities == priorities, priorities, -INFINITY)
    marks = indices < 0
    for _ in range(count):
        free = allowed & ~marks
        highest = tl.max(tl.where(free, priorities, -INFINITY))
        best = tl.min(tl.where(free & (priorities == highest), indices, priorities.shape[0]))
        marks |= indices // together == best // together
    return marks


@helper
def _group_priorities(priorities: tl.tensor, groups: tl.tensor, size: tl.tensor) -> tl.tensor:
    """For each expert, the sum of its group's best two."""
    indices = tl.arange(0, priorities.shape[0])
    sums = tl.zeros_like(priorities)
    for group in range(groups):
        members = indices // size == group
        best_two = _mark_highest(priorities, members, 2, 1)
        sums = tl.where(members, tl.sum(tl.where(best_two, priorities, 0.0)), sums)
    return sums


@kernel()
def route(
    count: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    width: tl.tensor,
    bias: tl.tensor,
    groups: tl.tensor,
    kept_groups: tl.tensor,
    by_token: tl.tensor,
    table_tokens: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    gains: tl.tensor,
    chosen: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    SCORING: tl.constexpr,
    NORMALIZED: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    lanes = tl.arange(0, LANES)
    own_logits, pairs = logits + row * logits_stride, row * chosen + lanes
    values = tl.load(own_logits + lanes, lanes < width, other=-INFINITY)
    peak = tl.max(values)
    total = tl.sum(tl.exp(values - peak))
    if by_token is None:
        priorities, allowed = _scores(values, peak, total, SCORING), lanes < width
        if bias is not None:
            priorities += tl.load(bias + lanes, allowed, other=0.0)
        if groups is not None:
            size = width // groups
            allowed = _mark_highest(
                _group_priorities(priorities, groups, size), allowed, kept_groups, size
            )
        marks = _mark_highest(priorities, allowed, chosen, 1)
        tl.store(experts + row * chosen + tl.cumsum(marks.to(tl.int32), 0) - 1, lanes, marks)
    else:
        token = tl.load(tokens + row).to(tl.int64)
        token = tl.where((token >= 0) & (token < table_tokens), token, 0)
        listed = tl.load(by_token + token * chosen + lanes, lanes < chosen)
        tl.store(experts + pairs, listed, lanes < chosen)
    tl.debug_barrier()
    own = tl.load(experts + pairs, lanes < chosen, other=0)
    scores = _scores(tl.load(own_logits + own), peak, total, SCORING)
    if NORMALIZED:
        scores /= tl.sum(tl.where(lanes < chosen, scores, 0.0)) + 1e-20
    if gains is not None:
        scale *= tl.load(gains + own)
    tl.store(weights + pairs, scores * scale, lanes < chosen)


@kernel()
def sort_by_expert(
    count: tl.tensor,
    chosen: tl.tensor,
    experts: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
) -> None:
    """Each program counts the pairs of earlier experts, and then places its own expert's."""
    expert, end = tl.program_id(1), tl.load(count)
    place = 0
    for first in range(0, end, _PAIRS_AT_ONCE):
        pairs = first + tl.arange(0, _PAIRS_AT_ONCE)
        earlier = tl.load(experts + pairs, pairs < end, other=expert) < expert
        place += tl.sum(earlier.to(tl.int32))
    for first in range(0, end, _PAIRS_AT_ONCE):
        pairs = first + tl.arange(0, _PAIRS_AT_ONCE)
        own = tl.load(experts + pairs, pairs < end, other=-1) == expert
        own_places = place + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(places + pairs, own_places, own)
        tl.store(rows + own_places, pairs // chosen, own)
        place += tl.sum(own.to(tl.int32))
    tl.store(starts + expert + 1, place)


@kernel()
def mix_experts(
    count: tl.tensor,
    placed: tl.tensor,
    placed_stride: tl.tensor,
    chosen: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    rows, columns, used, mask = own_tile(count, width)
    sums = tl.zeros(mask.shape, tl.float32)
    for choice in range(chosen):
        pairs = rows * chosen + choice
        sources = tl.load(places + pairs, used, other=0).to(tl.int64)
        outputs = tl.load(placed + sources * placed_stride + columns, mask, other=0.0)
        sums += tl.load(weights + pairs, used, other=0.0) * outputs
    put(out + rows * out_stride + columns, sums, mask, ADD)
