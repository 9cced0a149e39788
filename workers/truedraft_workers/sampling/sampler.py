"""The sampler, which the target and the drafters share.

A position's token is the argmax of its logits over the temperature, plus Gumbel noise that
depends only on the seed, the choice, the position and the token's id.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from truedraft_workers._native import PICK_CHOICES
from truedraft_workers.config.sharding import split
from truedraft_workers.ops.interface import Ops, Program
from truedraft_workers.ops.operands import PICK_WIDTH, Rows
from truedraft_workers.protocol.sampling_params import SamplingParams

_WORD = 2**64 - 1


class Pick(NamedTuple):
    token: int
    confidence: float
    """Its share of a softmax over logit + temperature x noise. The last bits vary with TP size."""


def noise_key(sampling: SamplingParams, position: int) -> int:
    return _scramble(_scramble(sampling.seed) ^ (sampling.choice << 32 | position))


def _scramble(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) & _WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _WORD
    return x ^ x >> 31


class Sampler:
    """The end of a recorded pass. Each rank picks among its own ids, and all take the same best."""

    def __init__(self, ops: Ops, program: Program, logits: Rows, own_ids: range) -> None:
        """Construct it as the last thing that `program` records."""
        ranks = ops.comm.size
        temperature = torch.zeros(logits.count.capacity, dtype=torch.float32)
        noise_keys = torch.zeros(logits.count.capacity, dtype=torch.uint64)
        best = ops.allocate(logits.count, ranks * PICK_WIDTH)
        places = split(best.width, ranks)
        own = best.columns(places[ops.comm.index])
        ops.pick(logits.columns(own_ids), own_ids.start, temperature, noise_keys, own)
        ops.all_gather(best, places)
        self._program, self._count, self._fetch = program, logits.count, ops.memory.fetch
        self._temperature, self._noise_keys = temperature.numpy(), noise_keys.numpy()
        self._best = ops.memory.array(best.tensor).reshape(-1, ranks, PICK_WIDTH)

    def run(self, samplings: Sequence[tuple[SamplingParams, int]]) -> list[list[Pick]]:
        """Runs the whole pass, given each output's options and position.

        Returns each output's best few tokens, best first, or none if its logits are not finite.
        """
        self._temperature[: len(samplings)] = [sampling.temperature for sampling, _ in samplings]
        self._noise_keys[: len(samplings)] = [
            noise_key(sampling, position) if sampling.temperature else 0
            for sampling, position in samplings
        ]
        self._program.run()
        return [best_of(shards) for shards in self._fetch(self._best[: self._count.get()]).tolist()]


def best_of(shards: list[list[float]]) -> list[Pick]:
    """Merges what the `pick` op wrote for each shard of a row."""
    scored = [pair for shard in shards for pair in zip(shard[1::2], shard[2::2], strict=True)]
    # Shards are in id order and the sort is stable, so a tie goes to the lower id.
    scored.sort(key=lambda pair: -pair[0])
    peak = scored[0][0]
    total = sum(shard[0] * math.exp(shard[1] - peak) for shard in shards)
    if not math.isfinite(total):
        return []
    best = scored[:PICK_CHOICES]
    return [Pick(int(token), math.exp(score - peak) / total) for score, token in best if token >= 0]
