"""The coordinator's half of `--width auto`: it learns pass costs and acceptance rates from rounds.

Each plan carries the result as a `CostModel`, from which the ranks' `AdaptiveSearch` decides what
to draft.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from truedraft_cluster.scheduler.expert_costs import ExpertCosts
from truedraft_workers.protocol.cost_model import (
    FIRST_CHOICE,
    FIRST_CHOICE_RATE,
    PRIORS,
    CostModel,
    Curve,
    PassCosts,
)
from truedraft_workers.protocol.plan import Observation, RoundResult, Step

_LEARNING_RATE = 0.1
_MAX_RATIO = 1.3
_MIN_RATIO = 1 / 8
_FAR_ROWS = (64, 256, 4096)

_EXPLORE_SHARE = 0.01
"""The fraction of all time that may go on retrying a drafter that does not seem to pay."""
_EXPLORE_MARGIN = 1.25
"""The budget must exceed the cost of catching up, to leave something for drafting."""
_PATIENCE_ROUNDS = 16
"""A drafter stops reading prompts after this many rounds in which it did not pay."""
_MEMORY_ROUNDS = 48
_MAX_GRAMMAR_SHARE = 0.1
"""Masks are timed within passes, so a round with more mask time than this is not learnt from."""


def _clamp_ratio(ratio: float) -> float:
    """Limits measured over expected time. A slow pass may be a stall, but a fast one is real."""
    return min(max(ratio, _MIN_RATIO), _MAX_RATIO)


class _CostCurve:
    """A pass's time by its rows. The scale adapts quickly, and the shape slowly."""

    _SHAPE_RATE = 0.04
    _LEAST_RISE = 1.01
    _SUSPECT_ROW_SHARE = 1 / 3
    """A knot is suspect if it makes one more row cost this fraction of a whole pass."""
    _DECAY = 0.98

    def __init__(self, measured: Curve) -> None:
        near = Curve.rising(measured.rows, measured.seconds, self._LEAST_RISE)
        seconds = (*near.seconds, *map(near.at, _FAR_ROWS))
        self.curve = Curve.rising((*near.rows, *_FAR_ROWS), seconds, self._LEAST_RISE)
        self._measured_knots: set[int] = set()
        self._decayed_knots: set[int] = set()

    def observe(self, rows: int, ratio: float) -> None:
        """Takes a pass's measured time over its expected time."""
        low, fraction = self.curve.between(rows)
        high, knots = low + 1, list(self.curve.seconds)
        if fraction and high in self._decayed_knots - self._measured_knots:
            # This is the first measurement of a decayed knot, so the whole error is its own.
            knots[high] += (ratio - 1) * self.curve.at(rows) / fraction
            linear = knots[low] * self.curve.rows[high] / self.curve.rows[low]
            knots[high] = min(max(knots[high], knots[low]), linear)
        else:
            ratio = _clamp_ratio(ratio)
            knots = [value * ratio**_LEARNING_RATE for value in knots]
            bend = max(ratio, 1 / _MAX_RATIO) ** self._SHAPE_RATE
            knots[low] *= bend ** max(0, 1 - fraction)
            knots[high] *= bend ** min(1, fraction)
        if fraction:
            self._measured_knots.add(high)
        if (suspect := self._suspect_above(rows)) is not None:
            knots[suspect] *= self._DECAY
            self._decayed_knots.add(suspect)
        self.curve = Curve.rising(self.curve.rows, knots, self._LEAST_RISE)

    def _suspect_above(self, rows: int) -> int | None:
        """Finds an unmeasured knot so high that no round would ever try it and correct it."""
        curve = self.curve
        knot = curve.between(rows + 1)[0] + 1
        steep = curve.at(rows + 1) - curve.at(rows) > self._SUSPECT_ROW_SHARE * curve.at(1)
        return knot if steep and knot not in self._measured_knots else None


class _AcceptanceRates:
    """A moving average for each bucket of draft tokens, which starts from its prior."""

    _PRIOR_WEIGHT = 8
    _MEMORY, _SHORT_MEMORY = 200, 32

    def __init__(self) -> None:
        self.rates = list(PRIORS)
        self._weights = [self._PRIOR_WEIGHT] * len(PRIORS)

    def observe(self, observations: Iterable[Observation]) -> None:
        for bucket, value in observations:
            # These two decide whether the drafter runs at all, so they must adapt quickly.
            memory = (
                self._SHORT_MEMORY if bucket in (FIRST_CHOICE, FIRST_CHOICE_RATE) else self._MEMORY
            )
            self._weights[bucket] = min(self._weights[bucket] + 1, memory)
            self.rates[bucket] += (value - self.rates[bucket]) / self._weights[bucket]


@dataclass
class _SpeedUp:
    """The speed-up of recent rounds over plain decoding."""

    plain_seconds: float = 0.0
    spent_seconds: float = 0.0

    def add(self, plain_seconds: float, spent_seconds: float) -> None:
        self.plain_seconds += plain_seconds - self.plain_seconds / _MEMORY_ROUNDS
        self.spent_seconds += spent_seconds - self.spent_seconds / _MEMORY_ROUNDS

    @property
    def value(self) -> float:
        return max(1.0, self.plain_seconds / self.spent_seconds) if self.spent_seconds else 1.0


class WidthTuner:
    """It values time at no less than plain decoding's throughput, so drafting is never a loss."""

    def __init__(self, costs: PassCosts) -> None:
        self._costs = replace(costs, experts=None)
        self._experts = experts = costs.experts and ExpertCosts(
            costs.verify, costs.experts, _FAR_ROWS
        )
        self._rest = _CostCurve(experts.without_experts(costs.verify) if experts else costs.verify)
        """The target's pass, apart from its attention and its experts."""
        self._verify = self._whole_pass()
        self._draft = _CostCurve(costs.draft) if costs.draft else None
        self._acceptance = _AcceptanceRates()
        self._speed_ups: defaultdict[int, _SpeedUp] = defaultdict(_SpeedUp)
        self._control_seconds = 0.0
        self._explore_budget = 0.0
        self._exploring = False
        self._idle_rounds = 0.0

    def cost_model(self, steps: Sequence[Step]) -> CostModel:
        passes = [step for step in steps if step.decodes] or steps
        draft = self._draft.curve if self._draft else None
        return CostModel(
            costs=replace(self._costs, verify=self._verify, draft=draft),
            tokens_per_second=self._speed_up(passes).value / self._plain_token_seconds(passes),
            acceptance_rates=tuple(self._acceptance.rates),
            follow_prefill=self._idle_rounds < _PATIENCE_ROUNDS,
            explore=self._exploring,
        )

    def observe(self, steps: Sequence[Step], result: RoundResult, round_seconds: float) -> None:
        for step_result in result.steps:
            self._acceptance.observe(step_result.observations)
        if any(step.width for step in steps):
            self._observe_drafter(steps, result, round_seconds)
        masking = sum(step_result.grammar_seconds for step_result in result.steps)
        if all(step.decodes for step in steps) and masking <= _MAX_GRAMMAR_SHARE * round_seconds:
            self._observe_times(steps, result, round_seconds)

    def _observe_drafter(
        self, steps: Sequence[Step], result: RoundResult, round_seconds: float
    ) -> None:
        """Decides when to explore, while the cost model leaves the drafter unused."""
        if all(step.decodes for step in steps):
            asked = bool(result.draft_passes)
        else:  # A pass may only have read a prompt.
            asked = any(FIRST_CHOICE in dict(each.observations) for each in result.steps)
        if asked and not result.explored:
            self._idle_rounds, self._explore_budget, self._exploring = 0, 0.0, False
            return
        # A step does not count against the drafter if lookup was right or it wants no drafts.
        chances = [each for step, each in zip(steps, result.steps, strict=True) if step.draftable]
        self._idle_rounds += sum(len(each.tokens) <= 1 for each in chances) / len(chances)
        self._explore_budget += _EXPLORE_SHARE * round_seconds
        if result.explored:
            self._explore_budget -= sum(seconds for _, seconds in result.draft_passes)
        # Exploring goes on until the budget is spent, since catching up halfway shows nothing.
        needed = 0.0 if self._exploring else self._explore_seconds(steps)
        self._exploring = self._explore_budget > needed

    def _explore_seconds(self, steps: Sequence[Step]) -> float:
        if self._draft is None:
            return math.inf
        lag = min(step.end - (step.draft or step.target).length for step in steps if step.width)
        # A drafter that seems slower than the target was probably timed wrongly.
        return _EXPLORE_MARGIN * min(self._draft.curve.at(lag), self._verify.at(lag))

    def _observe_times(
        self, steps: Sequence[Step], result: RoundResult, round_seconds: float
    ) -> None:
        rows = [1 + step_result.proposed for step_result in result.steps]
        self._observe_target(steps, rows, result)
        spent_seconds = self._verify.at(sum(rows)) + self._attention_seconds(steps, rows)
        if self._draft:
            for pass_rows, seconds in result.draft_passes:
                self._draft.observe(pass_rows, seconds / self._draft.curve.at(pass_rows))
                spent_seconds += self._draft.curve.at(pass_rows)
        timed_seconds = result.verify_seconds + sum(seconds for _, seconds in result.draft_passes)
        # A stall says nothing about the next round.
        control_seconds = min(round_seconds - timed_seconds, 2 * self._control_seconds + 0.002)
        self._control_seconds += (max(0.0, control_seconds) - self._control_seconds) / 8
        tokens = sum(len(step_result.tokens) for step_result in result.steps)
        # A round that may not draft says nothing about what drafting gains.
        if any(step.width for step in steps):
            self._speed_up(steps).add(
                tokens * self._plain_token_seconds(steps), spent_seconds + self._control_seconds
            )

    def _observe_target(
        self, steps: Sequence[Step], rows: Sequence[int], result: RoundResult
    ) -> None:
        """Splits the timing error between weights and attention, by their shares of the time."""
        attention_seconds = self._attention_seconds(steps, rows)
        expected_seconds = self._rest.curve.at(sum(rows)) + attention_seconds
        if experts := self._experts:
            expected_seconds += experts.seconds_each * result.active_experts
        ratio = result.verify_seconds / expected_seconds
        share = attention_seconds / expected_seconds
        weights_ratio = 1 + (ratio - 1) * (1 - share)
        self._rest.observe(sum(rows), weights_ratio)
        if experts:
            experts.seconds_each *= _clamp_ratio(weights_ratio) ** _LEARNING_RATE
            experts.observe(sum(rows), result.active_experts)
        self._verify = self._whole_pass()
        factor = _clamp_ratio(ratio) ** (share * _LEARNING_RATE)
        self._costs = replace(
            self._costs,
            key_seconds=self._costs.key_seconds * factor,
            row_key_seconds=self._costs.row_key_seconds * factor,
        )

    def _whole_pass(self) -> Curve:
        rest = self._rest.curve
        return self._experts.with_experts(rest) if self._experts else rest

    def _speed_up(self, steps: Sequence[Step]) -> _SpeedUp:
        """A larger batch gains less, so each size of batch has its own."""
        return self._speed_ups[len(steps).bit_length()]

    def _plain_token_seconds(self, steps: Sequence[Step]) -> float:
        attention_seconds = self._attention_seconds(steps, [1] * len(steps))
        seconds = self._verify.at(len(steps)) + attention_seconds + self._control_seconds
        return seconds / len(steps)

    def _attention_seconds(self, steps: Sequence[Step], rows: Sequence[int]) -> float:
        return sum(map(self._costs.attention_seconds, (step.end for step in steps), rows))
