"""The logits processor: penalties, biases, grammar masks, filters and `min_tokens`.

The target and the drafters share it. Processing a row, like reporting its logprobs, needs the whole
vocabulary, so rows are gathered across ranks only when a request calls for that.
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

from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import (
    PICK_WIDTH,
    TOP_LOGITS_WIDTH,
    Count,
    LogitsParams,
    LogitsTable,
    Rows,
)
from truedraft_workers.protocol.plan import Logprob, PositionTrace, Step
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.sampling.sampler import Pick, best_of, noise_key

_ROWS_AT_ONCE = 32
_GREEDY = SamplingParams()


class ProcessedRow(NamedTuple):
    output: int
    """Its index among the output rows of the pass."""
    params: LogitsParams
    noise_key: int


class LogitsProcessor:
    """Works out one step's `LogitsParams` at any node of its draft tree."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._always = step.sampling.changes_logits or bool(step.grammar or step.forced)

    def applies(self, depth: int) -> bool:
        """Whether the logits after `depth` draft tokens need processing before they are sampled."""
        return self._always or self._too_early_to_stop(depth)

    def first_sampling(self, depth: int) -> SamplingParams:
        """The options for the sampler inside the pass.

        A processed row is sampled again later, so for it the pass only checks for finite logits.
        """
        return _GREEDY if self.applies(depth) else self._step.sampling

    def row(
        self, output: int, drafts: Sequence[int], allowed: bytes | None, columns: int
    ) -> ProcessedRow:
        """The row as if `drafts` had been accepted. `allowed` is the grammar's mask after them."""
        step, sampling = self._step, self._step.sampling
        seen = step.seen + array("i", drafts).tobytes() if sampling.penalizes else b""
        if step.forced:
            allowed = _only(step.forced, allowed or _full_mask(columns))
        if self._too_early_to_stop(len(drafts)):
            allowed = _without(step.stop_ids, allowed or _full_mask(columns))
        if allowed is not None and len(allowed) < -(-columns // 32) * 4:
            raise ValueError(f"a mask of {len(allowed)} bytes cannot cover {columns} tokens")
        params = LogitsParams(sampling, seen, step.prompt_length, self._biases, allowed)
        return ProcessedRow(output, params, noise_key(sampling, step.end + len(drafts)))

    def _too_early_to_stop(self, depth: int) -> bool:
        return self._step.end + depth < self._step.stops_from and bool(self._step.stop_ids)

    @cached_property
    def _biases(self) -> bytes:
        return b"".join(struct.pack("if", *bias) for bias in self._step.sampling.logit_bias)


class RawRow(NamedTuple):
    """A gathered row of unprocessed logits, and what the `top_logits` op wrote for it."""

    logits: NDArray[np.float32]
    top: list[float]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.top[0] + self.top[1])

    def logprob(self, token: int, alternatives: int) -> Logprob:
        log_mass, peak = self.top[:2]
        logits = np.array([self.logits[token], *self.top[1::2][:alternatives]], np.float64)
        own, *others = (logits - peak - log_mass).astype(np.float32).tolist()
        ids = map(int, self.top[2::2])
        pairs = tuple(pair for pair in zip(ids, others, strict=False) if pair[0] >= 0)
        return Logprob(token, own, pairs)

    def trace(self) -> PositionTrace:
        logits = self.logits
        first = int(logits.argmax())
        rest = logits.copy()
        rest[first] = -np.inf
        second = int(rest.argmax())
        digest = hashlib.sha256(logits.tobytes()).digest()[:16]
        return PositionTrace(digest, (first, second), (float(logits[first]), float(logits[second])))


class WholeRows:
    """Gathers rows of the last pass's logits, to process and sample them or to report logprobs.

    Every rank does the same sums on the gathered rows, so all must ask for the same ones.
    """

    def __init__(self, ops: Ops, logits: Rows, shards: Sequence[range]) -> None:
        """Rank r has computed the columns `shards[r]`. Any later columns are ignored."""
        self.columns = shards[-1].stop
        self._count = Count(_ROWS_AT_ONCE)
        raw, processed = (ops.allocate(self._count, self.columns) for _ in range(2))
        best = ops.allocate(self._count, PICK_WIDTH)
        top = ops.allocate(self._count, TOP_LOGITS_WIDTH)
        outputs = torch.zeros(_ROWS_AT_ONCE, dtype=torch.int32)
        temperature = torch.zeros(_ROWS_AT_ONCE, dtype=torch.float32)
        noise_key = torch.zeros(_ROWS_AT_ONCE, dtype=torch.uint64)
        self._params = LogitsTable(_ROWS_AT_ONCE)

        def gather() -> None:
            own = shards[ops.comm.index]
            ops.select_rows(logits.columns(own), outputs, raw.columns(own))
            ops.all_gather(raw, shards)

        with ops.record() as self._pick:
            gather()
            ops.process_logits(raw, self._params, processed)
            ops.pick(processed, 0, temperature, noise_key, best)
        with ops.record() as self._rank:
            gather()
            ops.top_logits(raw, top)
        self._outputs, self._fetch = outputs.numpy(), ops.memory.fetch
        self._temperature, self._noise_key = temperature.numpy(), noise_key.numpy()
        self._raw, self._best, self._top = (
            ops.memory.array(rows.tensor) for rows in (raw, best, top)
        )

    def choices(self, rows: Sequence[ProcessedRow]) -> list[list[Pick]]:
        """Each row's best few tokens, best first. A row with no finite logit has none."""
        choices = []
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            chunk = rows[first : first + _ROWS_AT_ONCE]
            for index, (output, params, key) in enumerate(chunk):
                self._outputs[index] = output
                self._params[index] = params
                self._temperature[index] = params.sampling.temperature
                self._noise_key[index] = key
            self._count.set(len(chunk))
            self._pick.run()
            choices += [best_of([row]) for row in self._fetch(self._best[: len(chunk)]).tolist()]
        return choices

    def raw(self, outputs: Sequence[int]) -> Iterator[RawRow]:
        """A row is valid only until the next is taken."""
        for first in range(0, len(outputs), _ROWS_AT_ONCE):
            chunk = outputs[first : first + _ROWS_AT_ONCE]
            self._outputs[: len(chunk)] = chunk
            self._count.set(len(chunk))
            self._rank.run()
            top = self._fetch(self._top[: len(chunk)]).tolist()
            yield from map(RawRow, self._fetch(self._raw[: len(chunk)]), top)


def _full_mask(columns: int) -> bytes:
    return ((1 << columns) - 1).to_bytes(-(-columns // 32) * 4, "little")


def _only(tokens: Collection[int], allowed: bytes) -> bytes:
    """Keeps only the tokens in a mask, unless that would leave it empty."""
    kept = int.from_bytes(allowed, "little") & sum(1 << token for token in tokens)
    return kept.to_bytes(len(allowed), "little") if kept else allowed


def _without(tokens: Collection[int], allowed: bytes) -> bytes:
    """Removes the tokens from a mask, unless that would leave it empty."""
    rest = bytearray(allowed)
    for token in tokens:
        if token < 8 * len(rest):
            rest[token // 8] &= ~(1 << token % 8)
    return bytes(rest) if rest.count(0) < len(rest) else allowed
