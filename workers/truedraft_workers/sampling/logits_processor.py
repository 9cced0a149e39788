"""A step's options as they stand at one place in its tree, for the target and drafters alike.

Work that needs a whole row of logits: shaped picks, logprobs and traces.

Rows are gathered only when they are asked for, and every rank then does the same sums on them.
"""

import hashlib
import math
import struct
from array import array
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from truedraft_workers.ops.cpu.ops import LIKELIEST_WIDTH, PICK_WIDTH
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Count, LogitsParams, Rows
from truedraft_workers.protocol.plan import Logprob, PositionTrace, Step
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.sampling.sampler import Pick, best_of, noise_key

_ROWS_AT_ONCE = 32


class ProcessedRow(NamedTuple):
    output: int
    shaping: LogitsParams
    noise_key: int


class WholeRows:
    """Reads the outputs of the last pass. All ranks must ask for the same rows."""

    def __init__(self, ops: Ops, logits: Rows, shards: Sequence[range]) -> None:
        """Rank r has computed the columns `shards[r]`. Any later ones play no part."""
        self.columns = shards[-1].stop
        self._count = Count(_ROWS_AT_ONCE)
        raw, shaped = (ops.allocate(self._count, self.columns) for _ in range(2))
        best = ops.allocate(self._count, PICK_WIDTH)
        likeliest = ops.allocate(self._count, LIKELIEST_WIDTH)
        outputs = torch.zeros(_ROWS_AT_ONCE, dtype=torch.int32)
        temperature = torch.zeros(_ROWS_AT_ONCE, dtype=torch.float32)
        noise_key = torch.zeros(_ROWS_AT_ONCE, dtype=torch.uint64)
        self._shapings = (LogitsParams * _ROWS_AT_ONCE)()

        def gather() -> None:
            own = shards[ops.comm.index]
            ops.select_rows(logits.columns(own), outputs, raw.columns(own))
            ops.all_gather(raw, shards)

        with ops.record() as self._pick:
            gather()
            ops.shape(raw, self._shapings, shaped)
            ops.pick(shaped, 0, temperature, noise_key, best)
        with ops.record() as self._rank:
            gather()
            ops.likeliest(raw, likeliest)
        self._outputs, self._fetch = outputs.numpy(), ops.memory.fetch
        self._temperature, self._noise_key = temperature.numpy(), noise_key.numpy()
        self._raw, self._best, self._likeliest = (
            ops.memory.array(rows.tensor) for rows in (raw, best, likeliest)
        )

    def choices(self, rows: Sequence[ProcessedRow]) -> list[list[Pick]]:
        """Each row's best few tokens, best first. None where nothing finite is left."""
        choices = []
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[first : first + _ROWS_AT_ONCE]
            for index, (output, shaping, key) in enumerate(some):
                self._outputs[index] = output
                self._shapings[index] = shaping
                self._temperature[index] = shaping.temperature
                self._noise_key[index] = key
            self._count.set(len(some))
            self._pick.run()
            choices += [best_of([row]) for row in self._fetch(self._best[: len(some)]).tolist()]
        return choices

    def raw(self, outputs: Sequence[int]) -> Iterator["RawRow"]:
        """A row is valid only until the next is taken."""
        for first in range(0, len(outputs), _ROWS_AT_ONCE):
            some = outputs[first : first + _ROWS_AT_ONCE]
            self._outputs[: len(some)] = some
            self._count.set(len(some))
            self._rank.run()
            likeliest = self._fetch(self._likeliest[: len(some)]).tolist()
            yield from map(RawRow, self._fetch(self._raw[: len(some)]), likeliest)


class RawRow(NamedTuple):
    logits: NDArray[np.float32]
    likeliest: list[float]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.likeliest[0] + self.likeliest[1])

    def logprob(self, token: int, alternatives: int) -> Logprob:
        log_mass, peak = self.likeliest[:2]
        logits = np.array([self.logits[token], *self.likeliest[1::2][:alternatives]], np.float64)
        own, *others = (logits - peak - log_mass).astype(np.float32).tolist()
        ids = map(int, self.likeliest[2::2])
        top = tuple(pair for pair in zip(ids, others, strict=False) if pair[0] >= 0)
        return Logprob(token, own, top)

    def trace(self) -> PositionTrace:
        logits = self.logits
        first = int(logits.argmax())
        rest = logits.copy()
        rest[first] = -np.inf
        second = int(rest.argmax())
        digest = hashlib.sha256(logits.tobytes()).digest()[:16]
        return PositionTrace(digest, (first, second), (float(logits[first]), float(logits[second])))


_NO_NOISE = SamplingParams()
_ID_BYTES = 4


class LogitsProcessor:
    def __init__(self, step: Step) -> None:
        self._step = step
        sampling = step.sampling
        self._always = bool(
            sampling.penalizes or sampling.filters or sampling.logit_bias or step.grammar
        )

    def applies(self, depth: int) -> bool:
        """Whether the token after `depth` guesses is more than the argmax of logits and noise."""
        return self._always or self._too_early_to_stop(depth)

    def first_sampling(self, depth: int) -> SamplingParams:
        """For the pass's own pick, which for a shaped row only shows that its logits are finite."""
        return _NO_NOISE if self.applies(depth) else self._step.sampling

    def row(
        self, output: int, guesses: Sequence[int], allowed: bytes | None, columns: int
    ) -> ProcessedRow:
        """As if `guesses` had been committed. `allowed` is the grammar's mask after them."""
        step, sampling = self._step, self._step.sampling
        seen = step.seen + array("i", guesses).tobytes() if sampling.penalizes else b""
        if self._too_early_to_stop(len(guesses)):
            allowed = _without(step.stop_ids, allowed or _everything(columns))
        if allowed is not None and len(allowed) < -(-columns // 32) * 4:
            raise ValueError(f"a mask of {len(allowed)} bytes cannot cover {columns} tokens")
        shaping = LogitsParams(
            seen=seen,
            biases=self._biases,
            allowed=allowed,
            seen_count=len(seen) // _ID_BYTES,
            prompt_count=step.prompt_length,
            bias_count=len(sampling.logit_bias),
            repetition_penalty=sampling.repetition_penalty,
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
        )
        return ProcessedRow(output, shaping, noise_key(sampling, step.end + len(guesses)))

    def _too_early_to_stop(self, depth: int) -> bool:
        return self._step.end + depth < self._step.stops_from and bool(self._step.stop_ids)

    @cached_property
    def _biases(self) -> bytes:
        return b"".join(struct.pack("if", *bias) for bias in self._step.sampling.logit_bias)


def _everything(columns: int) -> bytes:
    return ((1 << columns) - 1).to_bytes(-(-columns // 32) * 4, "little")


def _without(tokens: Collection[int], allowed: bytes) -> bytes:
    """Unless that would leave nothing."""
    rest = bytearray(allowed)
    for token in tokens:
        if token < 8 * len(rest):
            rest[token // 8] &= ~(1 << token % 8)
    return bytes(rest) if rest.count(0) < len(rest) else allowed
