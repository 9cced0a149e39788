"""Choosing tokens. Each chunk of a row is ranked by itself, and then the rankings are merged.

A ranking is its sum of exp(score - best), then the score and the id of each choice.
"""

import triton.language as tl

from truedraft_workers.ops.gpu.kernels.arithmetic import INFINITY
from truedraft_workers.ops.gpu.kernels.declare import helper, kernel

CHUNK = tl.constexpr(2048)
MOST_CHUNKS = tl.constexpr(512)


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
    lanes, merged = tl.arange(0, MOST_CHUNKS), out + row * out_stride
    own, held = rankings + (row * chunks + lanes) * (1 + 2 * choices), lanes < chunks
    peaks = tl.load(own + 1, held, other=-INFINITY)
    peak = tl.max(peaks)
    shares = tl.exp(peaks - tl.where(peak == -INFINITY, 0.0, peak))
    mass = tl.sum(tl.load(own, held, other=0.0) * shares)
    if LOGARITHM:
        mass = tl.log(tl.where(mass > 0.0, mass, -1.0))  # NaN, if nothing is finite.
    tl.store(merged, mass)
    taken = tl.zeros((MOST_CHUNKS,), tl.int32)
    for choice in range(choices):
        scores = tl.load(own + 1 + 2 * taken, held, other=-INFINITY)
        tokens = tl.load(own + 2 + 2 * taken, held, other=-1.0)
        best = tl.max(scores)
        wins = lanes == tl.min(tl.where(scores == best, lanes, MOST_CHUNKS))
        tl.store(merged + 1 + 2 * choice, best)
        tl.store(merged + 2 + 2 * choice, tl.max(tl.where(wins, tokens, -1.0)))
        taken += wins.to(tl.int32)
