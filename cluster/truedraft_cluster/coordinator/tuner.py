"""`--width auto`: learns what passes cost and how often guesses come true, and sets the prices."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from truedraft_workers.odds import CLARITY, FIRST_CHOICE, PRIORS
from truedraft_workers.plan import Outcome, RoundResult, Step
from truedraft_workers.prices import Curve, PassCosts, Prices

TRIAL_SHARE = 0.01
"""Of all time, what may go on trying a drafter that does not seem to pay."""
_PATIENCE_ROUNDS = 16
"""A drafter stops reading prompts after this many rounds in which it did not pay."""
_MEMORY_ROUNDS = 48


class LearnedCurve:
    """Follows a machine that changes pace at once, and mends its own shape slowly."""

    _FAR_ROWS = (64, 256, 4096)
    _PACE_RATE, _SHAPE_RATE = 0.1, 0.04
    _MOST_SURPRISE = 1.3
    _LEAST_RISE = 1.01

    def __init__(self, measured: Curve) -> None:
        near = self._rising(measured.rows, measured.seconds)
        self.curve = self._rising(
            (*near.rows, *self._FAR_ROWS), (*near.seconds, *map(near.at, self._FAR_ROWS))
        )

    def observe(self, rows: int, seconds: float) -> None:
        surprise = seconds / self.curve.at(rows)
        surprise = min(max(surprise, 1 / self._MOST_SURPRISE), self._MOST_SURPRISE)
        low, part = self.curve.between(rows)
        knots = [value * surprise**self._PACE_RATE for value in self.curve.seconds]
        knots[low] *= surprise ** (self._SHAPE_RATE * max(0, 1 - part))
        knots[low + 1] *= surprise ** (self._SHAPE_RATE * min(1, part))
        self.curve = self._rising(self.curve.rows, knots)

    def _rising(self, rows: tuple[int, ...], seconds: Sequence[float]) -> Curve:
        """Noise only ever adds time, so it is the higher of two knots that gives way."""
        falling = accumulate(
            reversed(seconds), lambda above, own: min(own, above / self._LEAST_RISE)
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


@dataclass
class _SpeedUp:
    """Of recent rounds over plain decoding."""

    plain_seconds: float = 0.0
    spent_seconds: float = 0.0

    def add(self, plain_seconds: float, spent_seconds: float) -> None:
        self.plain_seconds += plain_seconds - self.plain_seconds / _MEMORY_ROUNDS
        self.spent_seconds += spent_seconds - self.spent_seconds / _MEMORY_ROUNDS

    @property
    def value(self) -> float:
        return max(1.0, self.plain_seconds / self.spent_seconds) if self.spent_seconds else 1.0


class Tuner:
    """The going rate is never below plain decoding's, so what is bought at it is no loss."""

    def __init__(self, costs: PassCosts) -> None:
        self._costs = costs
        self._verify = LearnedCurve(costs.verify)
        self._draft = LearnedCurve(costs.draft) if costs.draft else None
        self._odds = LearnedOdds()
        self._speed_ups: defaultdict[int, _SpeedUp] = defaultdict(_SpeedUp)
        self._control_seconds = 0.0
        self._trial_seconds = 0.0
        self._unpaid_rounds = 0

    def prices(self, steps: Sequence[Step]) -> Prices:
        passes = [step for step in steps if step.decodes] or steps
        draft = self._draft.curve if self._draft else None
        return Prices(
            costs=replace(self._costs, verify=self._verify.curve, draft=draft),
            tokens_per_second=self._speed_up(passes).value / self._plain_token_seconds(passes),
            odds=tuple(self._odds.rates),
            follow_prefill=self._unpaid_rounds < _PATIENCE_ROUNDS,
            trial_seconds=self._trial_seconds,
        )

    def observe(self, steps: Sequence[Step], result: RoundResult, round_seconds: float) -> None:
        for outcome in result.steps:
            self._odds.observe(outcome.outcomes)
        if any(step.width for step in steps):
            paid = result.draft_passes and not result.trial_seconds
            self._unpaid_rounds = 0 if paid else self._unpaid_rounds + 1
            earned = TRIAL_SHARE * round_seconds - result.trial_seconds
            self._trial_seconds = 0.0 if paid else self._trial_seconds + earned
        if all(step.decodes for step in steps):
            self._observe_times(steps, result, round_seconds)

    def _observe_times(
        self, steps: Sequence[Step], result: RoundResult, round_seconds: float
    ) -> None:
        rows = [1 + outcome.proposed for outcome in result.steps]
        attention_seconds = self._attention_seconds(steps, rows)
        self._verify.observe(sum(rows), result.verify_seconds - attention_seconds)
        spent_seconds = self._verify.curve.at(sum(rows)) + attention_seconds
        if self._draft:
            for pass_rows, seconds in result.draft_passes:
                self._draft.observe(pass_rows, seconds)
                spent_seconds += self._draft.curve.at(pass_rows)
        timed_seconds = result.verify_seconds + sum(seconds for _, seconds in result.draft_passes)
        # A stall says nothing about the next round.
        control_seconds = min(round_seconds - timed_seconds, 2 * self._control_seconds + 0.002)
        self._control_seconds += (max(0.0, control_seconds) - self._control_seconds) / 8
        tokens = sum(len(outcome.tokens) for outcome in result.steps)
        self._speed_up(steps).add(
            tokens * self._plain_token_seconds(steps), spent_seconds + self._control_seconds
        )

    def _speed_up(self, steps: Sequence[Step]) -> _SpeedUp:
        """A larger batch gains less, so each size of batch has its own."""
        return self._speed_ups[len(steps).bit_length()]

    def _plain_token_seconds(self, steps: Sequence[Step]) -> float:
        attention_seconds = self._attention_seconds(steps, [1] * len(steps))
        seconds = self._verify.curve.at(len(steps)) + attention_seconds + self._control_seconds
        return seconds / len(steps)

    def _attention_seconds(self, steps: Sequence[Step], rows: Sequence[int]) -> float:
        return sum(map(self._costs.attention_seconds, (step.end for step in steps), rows))
