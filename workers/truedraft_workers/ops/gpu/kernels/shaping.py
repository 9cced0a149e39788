"""What a request's options do to a whole row of logits. `ops/gpu/shapings.py` lays them out."""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.arithmetic import INFINITY
from truedraft_workers.ops.gpu.kernels.cutoff import (
    SCORES_AT_ONCE,
    find_cutoff,
    survivors,
    weight_from,
)
from truedraft_workers.ops.gpu.kernels.declare import helper, kernel
from truedraft_workers.ops.gpu.kernels.tiles import put
from truedraft_workers.ops.gpu.shapings import HEADER_WORDS

_HEADER = tl.constexpr(HEADER_WORDS)
_SEEN, _BIASES, _MASK, _END, _TOP_K = map(tl.constexpr, range(5))
_REPETITION, _FREQUENCY, _PRESENCE, _TEMPERATURE, _TOP_P, _MIN_P = map(tl.constexpr, range(5, 11))


@helper
def _real(header: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(header + FIELD).to(tl.float32, bitcast=True)


@helper
def _pairs(words: tl.tensor, first: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, ...]:
    places = first + 2 * tl.arange(0, SCORES_AT_ONCE)
    held = places < end
    return tl.load(words + places, held, other=0), tl.load(words + places + 1, held, other=0), held


@helper
def _penalize(words: tl.tensor, header: tl.tensor, scores: tl.tensor) -> None:
    end, repetition = tl.load(header + _BIASES), _real(header, _REPETITION)
    for first in range(tl.load(header + _SEEN), end, 2 * SCORES_AT_ONCE):
        ids, counts, held = _pairs(words, first, end)
        values = tl.load(scores + ids, held, other=0.0)
        values = tl.where(values < 0.0, values * repetition, tl.div_rn(values, repetition))
        lowered = values - counts * _real(header, _FREQUENCY) - _real(header, _PRESENCE)
        put(scores + ids, tl.where(counts > 0, lowered, values), held, False)
    tl.debug_barrier()


@helper
def _add_biases(words: tl.tensor, header: tl.tensor, scores: tl.tensor) -> None:
    end = tl.load(header + _MASK)
    for first in range(tl.load(header + _BIASES), end, 2 * SCORES_AT_ONCE):
        ids, biases, held = _pairs(words, first, end)
        put(scores + ids, biases.to(tl.float32, bitcast=True), held, True)
    tl.debug_barrier()


@helper
def _keep_best(
    scores: tl.tensor, width: tl.tensor, budget: tl.tensor, peak: tl.tensor, temperature: tl.tensor
) -> None:
    lowest, left = find_cutoff(scores, width, budget, peak, temperature)
    for first in range(0, width, SCORES_AT_ONCE):
        columns = first + tl.arange(0, SCORES_AT_ONCE)
        values = tl.load(scores + columns, columns < width, other=-INFINITY)
        stays, left = survivors(values, columns < width, lowest, left, peak, temperature)
        put(scores + columns, tl.where(stays, values, -INFINITY), columns < width, False)
    tl.debug_barrier()


@helper
def _filter(header: tl.tensor, scores: tl.tensor, width: tl.tensor, peak: tl.tensor) -> None:
    temperature, top_k = _real(header, _TEMPERATURE), tl.load(header + _TOP_K)
    top_p, min_p = _real(header, _TOP_P), _real(header, _MIN_P)
    if (top_k > 0) & (top_k < width):
        _keep_best(scores, width, top_k.to(tl.int64), None, None)
    if top_p < 1.0:
        total = weight_from(scores, width, 1, peak, temperature)
        budget = (top_p.to(tl.float64) * total.to(tl.float64)).to(tl.int64)
        _keep_best(scores, width, tl.maximum(budget, 1), peak, temperature)
    for first in range(0, width, SCORES_AT_ONCE):
        columns = first + tl.arange(0, SCORES_AT_ONCE)
        values = tl.load(scores + columns, columns < width, other=-INFINITY)
        stays = tl.exp((values - peak) / temperature) >= min_p
        put(scores + columns, tl.where(stays, values, -INFINITY), columns < width, False)


@kernel(warps=8)
def shape(
    count: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    width: tl.tensor,
    words: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    header, scores = words + row * _HEADER, out + row * out_stride
    for first in range(0, width, SCORES_AT_ONCE):
        columns = first + tl.arange(0, SCORES_AT_ONCE)
        values = tl.load(logits + row * logits_stride + columns, columns < width)
        tl.store(scores + columns, values, columns < width)
    tl.debug_barrier()
    _penalize(words, header, scores)
    _add_biases(words, header, scores)
    mask = tl.load(header + _MASK)
    has_mask, peaks = (
        mask < tl.load(header + _END),
        tl.full((SCORES_AT_ONCE,), -INFINITY, tl.float32),
    )
    for first in range(0, width, SCORES_AT_ONCE):
        columns = first + tl.arange(0, SCORES_AT_ONCE)
        bits = tl.load(words + mask + columns // 32, has_mask & (columns < width), other=-1)
        allowed = (columns < width) & ((bits >> columns % 32 & 1) != 0)
        values = tl.load(scores + columns, allowed, other=-INFINITY)
        put(scores + columns, values, columns < width, False)
        peaks = tl.maximum(peaks, values)
    tl.debug_barrier()
    peak = tl.max(peaks)
    asked = (tl.load(header + _TOP_K) > 0) | (_real(header, _TOP_P) < 1.0)
    asked |= _real(header, _MIN_P) > 0.0
    if asked & (_real(header, _TEMPERATURE) > 0.0) & (tl.abs(peak) < INFINITY):
        _filter(header, scores, width, peak)
