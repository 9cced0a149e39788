"""`--width auto`: learns what passes cost and how often guesses come true, and sets the prices.

What the tuner believes about times and guesses. Beliefs start from a guess and follow rounds.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from truedraft_workers.protocol.cost_model import (
    CLARITY,
    FIRST_CHOICE,
    PRIORS,
    CostModel,
    Curve,
    PassCosts,
)
from truedraft_workers.protocol.plan import Outcome, RoundResult, Step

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


TRIAL_SHARE = 0.01
"""Of all time, what may go on trying a drafter that does not seem to pay."""
_TRIAL_MARGIN = 1.25
"""Over the cost of catching up, so that something is left for asking the drafter."""
_PATIENCE_ROUNDS = 16
"""A drafter stops reading prompts after this many rounds in which it did not pay."""
_MEMORY_ROUNDS = 48
_MOST_MASKING = 0.1
"""Grammars are timed within the passes. Above this share of a round, they hide what passes cost."""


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


class WidthTuner:
    """The going rate is never below plain decoding's, so what is bought at it is no loss."""

    def __init__(self, costs: PassCosts) -> None:
        self._costs = costs
        self._verify = LearnedCurve(costs.verify)
        self._draft = LearnedCurve(costs.draft) if costs.draft else None
        self._odds = LearnedOdds()
        self._speed_ups: defaultdict[int, _SpeedUp] = defaultdict(_SpeedUp)
        self._control_seconds = 0.0
        self._saved_seconds = 0.0
        self._on_trial = False
        self._unpaid_rounds = 0.0

    def cost_model(self, steps: Sequence[Step]) -> CostModel:
        passes = [step for step in steps if step.decodes] or steps
        draft = self._draft.curve if self._draft else None
        return CostModel(
            costs=replace(self._costs, verify=self._verify.curve, draft=draft),
            tokens_per_second=self._speed_up(passes).value / self._plain_token_seconds(passes),
            odds=tuple(self._odds.rates),
            follow_prefill=self._unpaid_rounds < _PATIENCE_ROUNDS,
            on_trial=self._on_trial,
        )

    def observe(self, steps: Sequence[Step], result: RoundResult, round_seconds: float) -> None:
        for outcome in result.steps:
            self._odds.observe(outcome.outcomes)
        if any(step.width for step in steps):
            self._observe_drafter(steps, result, round_seconds)
        masking = sum(outcome.grammar_seconds for outcome in result.steps)
        if all(step.decodes for step in steps) and masking <= _MOST_MASKING * round_seconds:
            self._observe_times(steps, result, round_seconds)

    def _observe_drafter(
        self, steps: Sequence[Step], result: RoundResult, round_seconds: float
    ) -> None:
        if all(step.decodes for step in steps):
            asked = bool(result.draft_passes)
        else:  # A pass may only have read a prompt.
            asked = any(kind == FIRST_CHOICE for each in result.steps for kind, _ in each.outcomes)
        if asked and not result.tried:
            self._unpaid_rounds, self._saved_seconds, self._on_trial = 0, 0.0, False
            return
        # Where lookup was right, the drafter had no chance to pay.
        # Nor had it any with a request that wants no drafts.
        chances = [each for step, each in zip(steps, result.steps, strict=True) if step.guessable]
        self._unpaid_rounds += sum(len(each.tokens) <= 1 for each in chances) / len(chances)
        self._saved_seconds += TRIAL_SHARE * round_seconds
        if result.tried:
            self._saved_seconds -= sum(seconds for _, seconds in result.draft_passes)
        # A trial goes on until the savings are spent: catching up halfway would show nothing.
        needed = 0.0 if self._on_trial else self._trial_price(steps)
        self._on_trial = self._saved_seconds > needed

    def _trial_price(self, steps: Sequence[Step]) -> float:
        if self._draft is None:
            return math.inf
        lag = min(step.end - (step.draft or step.target).length for step in steps if step.width)
        # A drafter that seems slower than the target was probably timed wrongly.
        return _TRIAL_MARGIN * min(self._draft.curve.at(lag), self._verify.curve.at(lag))

    def _observe_times(
        self, steps: Sequence[Step], result: RoundResult, round_seconds: float
    ) -> None:
        rows = [1 + outcome.proposed for outcome in result.steps]
        self._observe_target(steps, rows, result.verify_seconds)
        spent_seconds = self._verify.curve.at(sum(rows)) + self._attention_seconds(steps, rows)
        if self._draft:
            for pass_rows, seconds in result.draft_passes:
                self._draft.observe(pass_rows, seconds / self._draft.curve.at(pass_rows))
                spent_seconds += self._draft.curve.at(pass_rows)
        timed_seconds = result.verify_seconds + sum(seconds for _, seconds in result.draft_passes)
        # A stall says nothing about the next round.
        control_seconds = min(round_seconds - timed_seconds, 2 * self._control_seconds + 0.002)
        self._control_seconds += (max(0.0, control_seconds) - self._control_seconds) / 8
        tokens = sum(len(outcome.tokens) for outcome in result.steps)
        # A round that may not draft says nothing about what drafting gains.
        if any(step.width for step in steps):
            self._speed_up(steps).add(
                tokens * self._plain_token_seconds(steps), spent_seconds + self._control_seconds
            )

    def _observe_target(self, steps: Sequence[Step], rows: Sequence[int], seconds: float) -> None:
        """Weights and attention share the blame for a surprise as they share the time."""
        attention_seconds = self._attention_seconds(steps, rows)
        expected_seconds = self._verify.curve.at(sum(rows)) + attention_seconds
        surprise = seconds / expected_seconds
        share = attention_seconds / expected_seconds
        self._verify.observe(sum(rows), 1 + (surprise - 1) * (1 - share))
        factor = believable(surprise) ** (share * PACE_RATE)
        self._costs = replace(
            self._costs,
            key_seconds=self._costs.key_seconds * factor,
            row_key_seconds=self._costs.row_key_seconds * factor,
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
