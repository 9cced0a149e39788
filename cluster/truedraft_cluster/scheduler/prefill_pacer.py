"""Sizes chunks of prefill by how long their rounds will take.

Every running stream waits for the whole round, so beside streams a round is short. Without any,
only arrivals and cancellations wait, and a chunk may be as long as is efficient.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from truedraft_workers.protocol.cost_model import PassCosts
from truedraft_workers.protocol.plan import RoundResult, Step

STREAM_SECONDS = 0.5
"""The aim beside streams. A host that suddenly halves its speed still leaves no gap over 1 s."""
ALONE_SECONDS = 4.0
"""The aim when nothing decodes."""
LEAST_ROWS = 8
"""A round prefills this many tokens however long they take."""

_STREAM_STRETCH = 4 / 3
"""Prefill may lengthen a round by this factor, if the streams' own work is near the aim or over."""
_ALONE_STRETCH = 4
"""Alone, a round may take as long as this many wide passes, so that reading weights is repaid."""
_WIDE_ROWS = 32
_FINISH_STRETCH = 1.25
"""Alone, a chunk may take this much longer rather than leave a few rows for another pass."""
_TIMEOUT_SHARE = 0.2

_DOUBLING_DEPTHS = 1024, 8192
"""At first, attention is taken to double a row's cost between these contexts.

The warm-up gives it only as the difference of two timings, which noise can bring to zero.
"""
_RISE_RATE, _FALL_RATE = 0.8, 0.4
"""A slow round leaves a gap and a fast one does no harm, so chunks shrink faster than they grow."""
_MAX_RATIO = 3.0
"""A round that misses its estimate by more than this factor was probably stalled."""
_MAX_WEIGHT = 16.0


class _Work(NamedTuple):
    rows: int = 0
    attention_seconds: float = 0.0


class PrefillPacer:
    """A round's time has three terms: a pass of few rows, each further row, and attention.

    The warm-up gives each term, and rounds with prefill correct a weight on each. So the weights
    also cover what the warm-up leaves out, such as a drafter that reads the prompt.
    """

    def __init__(self, costs: PassCosts, timeout_seconds: float) -> None:
        """`timeout_seconds` is when the watchdog would give up on a round."""
        self._curve = curve = costs.verify.without_stalls()
        self._row_seconds = curve.seconds[-1] / curve.rows[-1]
        most, least = (self._row_seconds / depth for depth in _DOUBLING_DEPTHS)
        self._costs = replace(costs, row_key_seconds=min(max(costs.row_key_seconds, least), most))
        self._longest_seconds = _TIMEOUT_SHARE * timeout_seconds
        self._weights = [1.0, 1.0, 1.0]
        self._drafts = 0

    def budget(self, streams: Sequence[tuple[int, int]]) -> "TimeBudget":
        """Takes the context length and the width of each sequence that will decode."""
        widths = sum(width for _, width in streams)
        # The ranks choose the drafts, and will probably choose as many as last time.
        drafted = min(1.0, self._drafts / widths) if widths else 0.0
        work = self.add(_Work(), ((end, 1 + round(drafted * width)) for end, width in streams))
        if streams:
            seconds = max(STREAM_SECONDS, _STREAM_STRETCH * self.seconds(work))
        else:
            seconds = max(ALONE_SECONDS, _ALONE_STRETCH * self._curve.at(_WIDE_ROWS))
        stretch = 1.0 if streams else _FINISH_STRETCH
        return TimeBudget(self, work, min(seconds, self._longest_seconds), stretch)

    def observe(self, steps: Sequence[Step], result: RoundResult, round_seconds: float) -> None:
        """Shares the error of a round's estimate among the terms, by their size."""
        self._drafts = sum(each.proposed for each in result.steps)
        if all(step.decodes for step in steps):
            return
        spans = (
            (step.target.length, step.end - step.target.length + each.proposed)
            for step, each in zip(steps, result.steps, strict=True)
        )
        terms = self._terms(self.add(_Work(), spans))
        expected = sum(terms)
        # Slow grammars have a throttle of their own.
        seconds = round_seconds - sum(each.grammar_seconds for each in result.steps)
        ratio = min(max(seconds / expected, 1 / _MAX_RATIO), _MAX_RATIO)
        rate = (_RISE_RATE if ratio > 1 else _FALL_RATE) * expected / sum(x * x for x in terms)
        self._weights = [
            min(max(weight * ratio ** (rate * term), 1 / _MAX_WEIGHT), _MAX_WEIGHT)
            for weight, term in zip(self._weights, terms, strict=True)
        ]

    def add(self, work: _Work, spans: Iterable[tuple[int, int]]) -> _Work:
        """Each span is a sequence's first position in the round, and its rows."""
        total, attention_seconds = work
        for start, rows in spans:
            total += rows
            attention_seconds += self._costs.attention_seconds(start + rows // 2, rows)
        return _Work(total, attention_seconds)

    def seconds(self, work: _Work) -> float:
        return sum(self._terms(work))

    def _terms(self, work: _Work) -> list[float]:
        timed = min(work.rows, self._curve.rows[-1])
        further_seconds = (work.rows - timed) * self._row_seconds
        terms = self._curve.at(timed), further_seconds, work.attention_seconds
        return [weight * term for weight, term in zip(self._weights, terms, strict=True)]


@dataclass
class TimeBudget:
    """The time of one round, which its chunks use up in turn."""

    _pacer: PrefillPacer
    _work: _Work
    _seconds: float
    _finish_stretch: float
    _prefilled: int = 0

    def rows_for(self, start: int, wanted: int) -> int:
        """How many of the `wanted` rows from position `start` on there is time for."""

        def seconds_with(rows: int) -> float:
            return self._pacer.seconds(self._pacer.add(self._work, [(start, rows)]))

        if seconds_with(wanted) <= self._finish_stretch * self._seconds:
            return wanted
        fitting = bisect_right(range(1, wanted), self._seconds, key=seconds_with)
        return min(wanted, max(fitting, LEAST_ROWS - self._prefilled))

    def spend(self, start: int, rows: int) -> None:
        self._work = self._pacer.add(self._work, [(start, rows)])
        self._prefilled += rows
