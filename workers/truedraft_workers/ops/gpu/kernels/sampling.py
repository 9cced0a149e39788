"""The sampler and the logits processor.

A GPU cannot follow the host's pointers, so `process_logits` reads its options from one array of
32-bit words. Each row has a header, which says where its three lists start and where the last ends,
and then holds a word for each of `SAMPLING_OPTIONS`. The lists come after all the headers: pairs of
a token and how often it was generated, pairs of a token and its bias, and the grammar's mask.
"""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.common import INFINITY, helper, kernel, put
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS

CHUNK = tl.constexpr(2048)
MAX_CHUNKS = tl.constexpr(512)
SCORES_AT_ONCE = tl.constexpr(2048)
_BEST_WEIGHT = tl.constexpr(2.0**40)

_SEEN, _BIASES, _MASK, _END = map(tl.constexpr, range(4))
OPTION_WORDS = {name: tl.constexpr(4 + index) for index, name in enumerate(SAMPLING_OPTIONS)}
HEADER_WORDS = tl.constexpr(4 + len(OPTION_WORDS))
_TEMPERATURE = OPTION_WORDS["temperature"]
_TOP_K = OPTION_WORDS["top_k"]
_TOP_P = OPTION_WORDS["top_p"]
_MIN_P = OPTION_WORDS["min_p"]
_PRESENCE = OPTION_WORDS["presence_penalty"]
_FREQUENCY = OPTION_WORDS["frequency_penalty"]
_REPETITION = OPTION_WORDS["repetition_penalty"]


@helper
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@helper
def _gumbel(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """`key` points to the low and the high word."""
    low, high = tl.load(key).to(tl.uint32), tl.load(key + 1).to(tl.uint32)
    hashes = _scramble(_scramble(ids.to(tl.uint32) * 0x9E3779B9 + low) ^ high)
    # 23 bits and a half are exact in fp32, so the uniform is never 0 or 1.
    uniform = ((hashes >> 9).to(tl.float32) + 0.5) * (1.0 / 2**23)
    return -tl.log(-tl.log(uniform))


@kernel(warps=8)
def rank_chunks(
    count: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    width: tl.tensor,
    first_id: tl.tensor,
    temperatures: tl.tensor,
    noise_keys: tl.tensor,
    choices: tl.tensor,
    rankings: tl.tensor,
) -> None:
    """A chunk's ranking is its sum of exp(score - best), then each choice's score and id."""
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    scores = tl.load(logits + row * logits_stride + columns, columns < width, other=-INFINITY)
    if temperatures is not None:
        temperature = tl.load(temperatures + row)
        if temperature > 0.0:
            scores += _gumbel(noise_keys + 2 * row, first_id + columns) * temperature
    ranking = rankings + (row * tl.num_programs(1) + tl.program_id(1)) * (1 + 2 * choices)
    left = tl.where(scores == scores, scores, -INFINITY)
    peak = tl.max(left)
    tl.store(ranking, tl.sum(tl.exp(scores - tl.where(peak == -INFINITY, 0.0, peak))))
    for choice in range(choices):
        best = tl.max(left)
        column = tl.min(tl.where(left == best, columns, width))
        tl.store(ranking + 1 + 2 * choice, best)
        token = tl.where(best == -INFINITY, -1, first_id + column)
        tl.store(ranking + 2 + 2 * choice, token.to(tl.float32))
        left = tl.where(columns == column, -INFINITY, left)


@kernel()
def merge_rankings(
    count: tl.tensor,
    rankings: tl.tensor,
    chunks: tl.tensor,
    choices: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    LOGARITHM: tl.constexpr,
) -> None:
    """Chunks are in id order, so a tie goes to the earlier."""
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    lanes, merged = tl.arange(0, MAX_CHUNKS), out + row * out_stride
    own, held = rankings + (row * chunks + lanes) * (1 + 2 * choices), lanes < chunks
    peaks = tl.load(own + 1, held, other=-INFINITY)
    peak = tl.max(peaks)
    shares = tl.exp(peaks - tl.where(peak == -INFINITY, 0.0, peak))
    mass = tl.sum(tl.load(own, held, other=0.0) * shares)
    if LOGARITHM:
        mass = tl.log(tl.where(mass > 0.0, mass, -1.0))  # NaN, if nothing is finite.
    tl.store(merged, mass)
    taken = tl.zeros((MAX_CHUNKS,), tl.int32)
    for choice in range(choices):
        scores = tl.load(own + 1 + 2 * taken, held, other=-INFINITY)
        tokens = tl.load(own + 2 + 2 * taken, held, other=-1.0)
        best = tl.max(scores)
        wins = lanes == tl.min(tl.where(scores == best, lanes, MAX_CHUNKS))
        tl.store(merged + 1 + 2 * choice, best)
        tl.store(merged + 2 + 2 * choice, tl.max(tl.where(wins, tokens, -1.0)))
        taken += wins.to(tl.int32)


@helper
def _ranks(scores: tl.tensor) -> tl.tensor:
    """Integers from 0 to 2^32 - 1 that sort as the scores do, with NaN as the lowest."""
    bits = tl.where(scores == 0.0, 0, scores.to(tl.int32, bitcast=True)).to(tl.int64)
    return tl.where(scores != scores, 0, tl.where(bits < 0, -1 - bits, bits + 2**31))


@helper
def _weights(
    scores: tl.tensor, mask: tl.tensor, peak: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    """Integers, so that their sums do not depend on any order. Without a temperature each is 1."""
    if temperature is None:
        weights = mask.to(tl.int64)
    else:
        shares = tl.where(mask, tl.exp((scores - peak) / temperature), 0.0)
        weights = (shares * _BEST_WEIGHT).to(tl.int64)
    return weights


@helper
def _weight_from(
    scores: tl.tensor, count: tl.tensor, lowest: tl.tensor, peak: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    """The total weight of the scores whose rank is at least `lowest`."""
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
    """Bisects for the lowest rank that is kept, and also returns the budget left for its ties.

    A score is kept if all better ones together weigh less than `budget`. Of two equal scores, the
    one with the lower index is better.
    """
    lowest, above = tl.full((), 0, tl.int64), tl.full((), 0, tl.int64)
    step = tl.full((), 2**31, tl.int64)
    for _ in range(32):
        weight = _weight_from(scores, count, lowest + step, peak, temperature)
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


@helper
def _float_option(header: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(header + FIELD).to(tl.float32, bitcast=True)


@helper
def _pairs(words: tl.tensor, first: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, ...]:
    places = first + 2 * tl.arange(0, SCORES_AT_ONCE)
    held = places < end
    return tl.load(words + places, held, other=0), tl.load(words + places + 1, held, other=0), held


@helper
def _penalize(words: tl.tensor, header: tl.tensor, scores: tl.tensor) -> None:
    end, repetition = tl.load(header + _BIASES), _float_option(header, _REPETITION)
    for first in range(tl.load(header + _SEEN), end, 2 * SCORES_AT_ONCE):
        ids, counts, held = _pairs(words, first, end)
        values = tl.load(scores + ids, held, other=0.0)
        values = tl.where(values < 0.0, values * repetition, tl.div_rn(values, repetition))
        lowered = (
            values - counts * _float_option(header, _FREQUENCY) - _float_option(header, _PRESENCE)
        )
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
    temperature, top_k = _float_option(header, _TEMPERATURE), tl.load(header + _TOP_K)
    top_p, min_p = _float_option(header, _TOP_P), _float_option(header, _MIN_P)
    if (top_k > 0) & (top_k < width):
        _keep_best(scores, width, top_k.to(tl.int64), None, None)
    if top_p < 1.0:
        total = _weight_from(scores, width, 1, peak, temperature)
        budget = (top_p.to(tl.float64) * total.to(tl.float64)).to(tl.int64)
        _keep_best(scores, width, tl.maximum(budget, 1), peak, temperature)
    for first in range(0, width, SCORES_AT_ONCE):
        columns = first + tl.arange(0, SCORES_AT_ONCE)
        values = tl.load(scores + columns, columns < width, other=-INFINITY)
        stays = tl.exp((values - peak) / temperature) >= min_p
        put(scores + columns, tl.where(stays, values, -INFINITY), columns < width, False)


@kernel(warps=8)
def process_logits(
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
    header, scores = words + row * HEADER_WORDS, out + row * out_stride
    for first in range(0, width, SCORES_AT_ONCE):
        columns = first + tl.arange(0, SCORES_AT_ONCE)
        values = tl.load(logits + row * logits_stride + columns, columns < width)
        tl.store(scores + columns, values, columns < width)
    tl.debug_barrier()
    _penalize(words, header, scores)
    _add_biases(words, header, scores)
    mask = tl.load(header + _MASK)
    has_mask = mask < tl.load(header + _END)
    peaks = tl.full((SCORES_AT_ONCE,), -INFINITY, tl.float32)
    for first in range(0, width, SCORES_AT_ONCE):
        columns = first + tl.arange(0, SCORES_AT_ONCE)
        bits = tl.load(words + mask + columns // 32, has_mask & (columns < width), other=-1)
        allowed = (columns < width) & ((bits >> columns % 32 & 1) != 0)
        values = tl.load(scores + columns, allowed, other=-INFINITY)
        put(scores + columns, values, columns < width, False)
        peaks = tl.maximum(peaks, values)
    tl.debug_barrier()
    peak = tl.max(peaks)
    asked = (tl.load(header + _TOP_K) > 0) | (_float_option(header, _TOP_P) < 1.0)
    asked |= _float_option(header, _MIN_P) > 0.0
    if asked & (_float_option(header, _TEMPERATURE) > 0.0) & (tl.abs(peak) < INFINITY):
        _filter(header, scores, width, peak)
