"""Work that needs a whole row of logits: shaped picks, logprobs and traces.

Rows are gathered only when they are asked for, and every rank then does the same sums on them.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.cpu import LIKELIEST_WIDTH, PICK_WIDTH
from truedraft_workers.ops.operands import Count, Rows, Shaping
from truedraft_workers.plan import Logprob, PositionTrace
from truedraft_workers.sampling import Pick, best_of

_ROWS_AT_ONCE = 32


class ShapedRow(NamedTuple):
    output: int
    shaping: Shaping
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
        self._shapings = (Shaping * _ROWS_AT_ONCE)()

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

    def choices(self, rows: Sequence[ShapedRow]) -> list[list[Pick]]:
        """Each row's best few tokens, best first. None where nothing finite is left."""
        choices = []
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[first : first + _ROWS_AT_ONCE]
            for index, (output, shaping, noise_key) in enumerate(some):
                self._outputs[index] = output
                self._shapings[index] = shaping
                self._temperature[index] = shaping.temperature
                self._noise_key[index] = noise_key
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
