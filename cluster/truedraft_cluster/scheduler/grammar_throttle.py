"""Keeps slow grammars from stalling the requests that share their rounds.

Mask time beyond an allowance is a debt, which the time of later rounds pays off. A sequence that is
in debt sits out rounds that have other work, and then goes without drafts for a while.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from truedraft_workers.protocol.plan import StepResult

GRAMMAR_SHARE = 0.1
"""All slow grammars together may lengthen other requests' rounds by this fraction."""
_FREE_MASK_SECONDS = 0.001
"""The allowance for one mask, which is ten times what a usual one takes."""
_GRACE_SECONDS = 0.01
"""A debt this small is tolerated, since a usual grammar has a few slower masks."""
_LONE_SECONDS = 0.25
"""The allowance in a round with no other request. A new arrival may wait this long."""
_UNDRAFTED_STEPS = 16


@dataclass(eq=False)
class GrammarThrottle:
    owed_seconds: float = 0.0
    undrafted_steps: int = 0
    """How many more steps go without drafts, each of which would need a mask."""

    @property
    def is_paused(self) -> bool:
        return self.owed_seconds > _GRACE_SECONDS

    def count_step(self, too_slow: bool) -> None:
        self.undrafted_steps = _UNDRAFTED_STEPS if too_slow else max(0, self.undrafted_steps - 1)


def charge_round(
    throttles: Sequence[GrammarThrottle],
    ran: Mapping[GrammarThrottle, StepResult],
    round_seconds: float,
) -> None:
    """Charges the grammars that `ran`, and divides what the round pays off among all debtors."""
    if len(throttles) == len(ran) == 1 and throttles[0] in ran:
        throttle = throttles[0]
        throttle.owed_seconds = 0.0
        throttle.count_step(too_slow=_excess_seconds(ran[throttle]) > _LONE_SECONDS)
        return
    if all(throttle.is_paused for throttle in ran):
        # Nobody else was kept waiting, so debts do not mount up.
        for throttle in ran:
            throttle.owed_seconds = min(throttle.owed_seconds, _GRACE_SECONDS)
    for throttle, result in ran.items():
        throttle.owed_seconds = max(0.0, throttle.owed_seconds + _excess_seconds(result))
    debtors = [throttle for throttle in throttles if throttle.owed_seconds]
    other_seconds = max(0.0, round_seconds - sum(each.grammar_seconds for each in ran.values()))
    for throttle in debtors:
        earned_seconds = GRAMMAR_SHARE * other_seconds / len(debtors)
        throttle.owed_seconds = max(0.0, throttle.owed_seconds - earned_seconds)
    for throttle in ran:
        throttle.count_step(too_slow=throttle.is_paused)


def _excess_seconds(result: StepResult) -> float:
    """A token whose mask was computed earlier still brings its allowance."""
    masks = max(result.grammar_masks, len(result.tokens))
    return result.grammar_seconds - _FREE_MASK_SECONDS * masks
