"""What the coordinator tells the ranks that time and guesses are worth, so that all spend alike.

Kinds of guesses. The coordinator learns how often each kind comes true, starting from `PRIORS`.

A guess's kind is how sure the drafter network is of it, and what lookup says at the same place.
"""

from bisect import bisect_left, bisect_right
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
class CostModel:
    """Work is worth doing if it should yield more tokens than its time does at the going rate."""

    costs: PassCosts
    tokens_per_second: float
    odds: tuple[float, ...]
    """How often each kind of guess in `odds.py` comes true."""
    follow_prefill: bool = True
    """Whether the drafter network pays often enough to read prompts before it is asked."""
    on_trial: bool = False
    """Whether to run a drafter pass that does not seem to pay, to find out if that still holds."""


_SHARE_EDGES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.96, 0.99)
_SHARES = (0.01, 0.03, 0.07, 0.14, 0.26, 0.42, 0.56, 0.7, 0.82, 0.9, 0.95, 0.98)

# Lookup alone, by the length of its match.
_LENGTH_EDGES = (2, 3, 4, 6, 9, 14, 24)
_LOOKUP_PRIORS = (0.15, 0.3, 0.45, 0.55, 0.68, 0.8, 0.88, 0.94)

# How lookup shifts the odds of a network's guess: no match, then by short, middling and long match.
_EVIDENCE_EDGES = (1, 3, 9)
_FOR = (1.0, 1.2, 2.0, 4.0)
_AGAINST = (1.0, 1.0, 0.7, 0.35)

FIRST_CHOICE = 0
"""Not a kind of guess: how often the network's first choice is right, however sure it is."""
CLARITY = 1
"""Nor this: the mean odds that its first choice had when it was right."""
_LOOKUP = 2
_PREDICTION = _LOOKUP + len(_LOOKUP_PRIORS)
_NETWORK = _PREDICTION + len(_LOOKUP_PRIORS)

PRIORS = (
    0.7,
    0.8,
    *_LOOKUP_PRIORS,
    *_LOOKUP_PRIORS,
    *(
        share * shift / (share * shift + 1 - share)
        for shift in (*_AGAINST, *_FOR)
        for share in _SHARES
    ),
)


def lookup_kind(match_length: int) -> int:
    """For a guess at a place where the network has not been asked."""
    return _LOOKUP + bisect_right(_LENGTH_EDGES, match_length)


def prediction_kind(match_length: int) -> int:
    """For a guess from a request's prediction, which may know what the network cannot."""
    return _PREDICTION + bisect_right(_LENGTH_EDGES, match_length)


def network_kind(share: float, match_length: int, lookup_agrees: bool) -> int:
    evidence = bisect_right(_EVIDENCE_EDGES, match_length) + lookup_agrees * len(_AGAINST)
    return _NETWORK + evidence * len(_SHARES) + bisect_right(_SHARE_EDGES, share)
