"""What the tuner believes about times and guesses. Beliefs start from a guess and follow rounds."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from truedraft_workers.odds import CLARITY, FIRST_CHOICE, PRIORS
from truedraft_workers.plan import Outcome
from truedraft_workers.prices import Curve

PACE_RATE = 0.1
_MOST_SURPRISE = 1.3
_LEAST_SURPRISE = 1 / 8


def believable(surprise: float) -> float:
    """Of seconds over expected seconds. A slow pass may be a stall; a fast one is no accident."""
    return min(max(surprise, _LEAST_SURPRISE), _MOST_SURPRISE)


class LearnedCurve:
    """Follows a machine that changes pace at once, and mends its own shape slowly."""

    _FAR_ROWS = (64, 256, 4096)
    _SHAPE_RATE = 0.04
    _LEAST_RISE = 1.01
    _LEAST_SECONDS = 1e-6
    _SUSPECT_ROW_SHARE = 1 / 3
    """Of a whole pass, for one more row."""
    _DOUBT = 0.98

    def __init__(self, measured: Curve) -> None:
        near = self._rising(measured.rows, measured.seconds)
        self.curve = self._rising(
            (*near.rows, *self._FAR_ROWS), (*near.seconds, *map(near.at, self._FAR_ROWS))
        )
        self._tried_knots: set[int] = set()
        self._doubted_knots: set[int] = set()

    def observe(self, rows: int, surprise: float) -> None:
        low, part = self.curve.between(rows)
        high, knots = low + 1, list(self.curve.seconds)
        if part and high in self._doubted_knots - self._tried_knots:
            # Doubt has left it a mere guess, so it takes the whole blame.
            knots[high] += (surprise - 1) * self.curve.at(rows) / part
            linear = knots[low] * self.curve.rows[high] / self.curve.rows[low]
            knots[high] = min(max(knots[high], knots[low]), linear)
        else:
            surprise = believable(surprise)
            knots = [value * surprise**PACE_RATE for value in knots]
            bend = max(surprise, 1 / _MOST_SURPRISE) ** self._SHAPE_RATE
            knots[low] *= bend ** max(0, 1 - part)
            knots[high] *= bend ** min(1, part)
        if part:
            self._tried_knots.add(high)
        if (suspect := self._suspect_above(rows)) is not None:
            knots[suspect] *= self._DOUBT
            self._doubted_knots.add(suspect)
        self.curve = self._rising(self.curve.rows, knots)

    def _suspect_above(self, rows: int) -> int | None:
        """An untried knot so high that no round would ever show that the start-up was wrong."""
        curve = self.curve
        knot = curve.between(rows + 1)[0] + 1
        steep = curve.at(rows + 1) - curve.at(rows) > self._SUSPECT_ROW_SHARE * curve.at(1)
        return knot if steep and knot not in self._tried_knots else None

    def _rising(self, rows: tuple[int, ...], seconds: Sequence[float]) -> Curve:
        """Noise only ever adds time, so it is the higher of two knots that gives way."""
        falling = accumulate(
            (max(value, self._LEAST_SECONDS) for value in reversed(seconds)),
            lambda above, own: min(own, above / self._LEAST_RISE),
        )
        return Curve(rows, tuple(falling)[::-1])


class LearnedOdds:
    """Running means that start from the priors, and forget."""

    _PRIOR_WEIGHT = 8
    _MEMORY, _SHORT_MEMORY = 200, 32

    def __init__(self) -> None:
        self.rates = list(PRIORS)
        self._weights = [self._PRIOR_WEIGHT] * len(PRIORS)

    def observe(self, outcomes: Iterable[Outcome]) -> None:
        for kind, value in outcomes:
            # These two decide whether the drafter runs at all, so a few trials must move them.
            memory = self._SHORT_MEMORY if kind in (FIRST_CHOICE, CLARITY) else self._MEMORY
            self._weights[kind] = min(self._weights[kind] + 1, memory)
            self.rates[kind] += (value - self.rates[kind]) / self._weights[kind]
