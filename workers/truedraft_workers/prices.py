"""What the coordinator tells the ranks that time and guesses are worth, so that all spend alike."""

from bisect import bisect_left
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Curve:
    """The seconds that a pass takes, at two or more row counts. Straight lines join them."""

    rows: tuple[int, ...]
    seconds: tuple[float, ...]

    def between(self, rows: int) -> tuple[int, float]:
        """The knot below, and how far `rows` is towards the next. Past the end that is above 1."""
        low = min(max(bisect_left(self.rows, rows) - 1, 0), len(self.rows) - 2)
        return low, (rows - self.rows[low]) / (self.rows[low + 1] - self.rows[low])

    def at(self, rows: int) -> float:
        low, part = self.between(rows)
        return self.seconds[low] + part * (self.seconds[low + 1] - self.seconds[low])


@dataclass(frozen=True, slots=True)
class PassCosts:
    verify: Curve
    """At a short context."""
    draft: Curve | None
    """None without a drafter network."""
    key_seconds: float
    """Reading one position of a sequence's context, in the target."""
    row_key_seconds: float
    """One row attending to one position."""

    def attention_seconds(self, context: int, rows: int) -> float:
        return context * (self.key_seconds + (rows - 1) * self.row_key_seconds)


@dataclass(frozen=True, slots=True)
class Prices:
    """Work is worth doing if it should yield more tokens than its time does at the going rate."""

    costs: PassCosts
    tokens_per_second: float
    odds: tuple[float, ...]
    """How often each kind of guess in `odds.py` comes true."""
    follow_prefill: bool = True
    """Whether the drafter network pays often enough to read prompts before it is asked."""
    on_trial: bool = False
    """Whether to run a drafter pass that does not seem to pay, to find out if that still holds."""
