"""The cost model of `--width auto`: what passes cost, and how often draft tokens are accepted.

The coordinator learns it and sends it with each plan, so that all ranks make the same decisions.
Acceptance rates are kept by bucket. A draft token's bucket depends on its source, the drafter's
confidence in it, and what prompt lookup found at the same place.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

# The drafter network's tokens, by its confidence.
_CONFIDENCE_EDGES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.96, 0.99)
_NETWORK_PRIORS = (0.01, 0.03, 0.07, 0.14, 0.26, 0.42, 0.56, 0.7, 0.82, 0.9, 0.95, 0.98)

# Lookup's tokens, by the length of its match.
_LENGTH_EDGES = (2, 3, 4, 6, 9, 14, 24)
_LOOKUP_PRIORS = (0.15, 0.3, 0.45, 0.55, 0.68, 0.8, 0.88, 0.94)

# Lookup multiplies the p / (1 - p) of a network's token, by match: none, short, middling or long.
_EVIDENCE_EDGES = (1, 3, 9)
_LOOKUP_AGREES = (1.0, 1.2, 2.0, 4.0)
_LOOKUP_DIFFERS = (1.0, 1.0, 0.7, 0.35)

FIRST_CHOICE = 0
"""An extra bucket: how often the network's first choice is right, whatever its confidence."""
FIRST_CHOICE_RATE = 1
"""An extra bucket: the mean acceptance rate predicted for first choices that were right."""
_LOOKUP = 2
_PREDICTION = _LOOKUP + len(_LOOKUP_PRIORS)
_NETWORK = _PREDICTION + len(_LOOKUP_PRIORS)

PRIORS = (
    0.7,
    0.8,
    *_LOOKUP_PRIORS,
    *_LOOKUP_PRIORS,
    *(
        confidence * shift / (confidence * shift + 1 - confidence)
        for shift in (*_LOOKUP_DIFFERS, *_LOOKUP_AGREES)
        for confidence in _NETWORK_PRIORS
    ),
)


@dataclass(frozen=True)
class Curve:
    """A piecewise linear map from a pass's rows to its seconds, with two or more knots."""

    rows: tuple[int, ...]
    seconds: tuple[float, ...]

    @staticmethod
    def rising(rows: tuple[int, ...], seconds: Sequence[float], by: float = 1.0) -> "Curve":
        """Lowers each knot until the next is `by` times as high, since noise only adds time."""
        floored = (max(value, 1e-6) for value in reversed(seconds))
        falling = accumulate(floored, lambda above, own: min(own, above / by))
        return Curve(rows, tuple(falling)[::-1])

    def without_stalls(self) -> "Curve":
        """Removes timing noise: more rows never cost less, nor more than in proportion."""
        seconds = list(Curve.rising(self.rows, self.seconds).seconds)
        for knot in range(1, len(seconds)):
            in_proportion = seconds[knot - 1] * self.rows[knot] / self.rows[knot - 1]
            seconds[knot] = min(seconds[knot], in_proportion)
        return Curve(self.rows, tuple(seconds))

    def between(self, rows: int) -> tuple[int, float]:
        """The knot below `rows`, and the fraction of the way to the next, which may exceed 1."""
        low = min(max(bisect_left(self.rows, rows) - 1, 0), len(self.rows) - 2)
        return low, (rows - self.rows[low]) / (self.rows[low + 1] - self.rows[low])

    def at(self, rows: int) -> float:
        low, fraction = self.between(rows)
        return self.seconds[low] + fraction * (self.seconds[low + 1] - self.seconds[low])


@dataclass(frozen=True)
class ExpertCounts:
    """How many distinct experts the warm-up's passes used in a layer, on average."""

    active: tuple[float, ...]
    """One for each knot of `PassCosts.verify`."""
    total: int


@dataclass(frozen=True)
class PassCosts:
    verify: Curve
    """The target's pass, at a short context."""
    draft: Curve | None
    """None without a drafter network."""
    key_seconds: float
    """The time for the target to read one position of a sequence's KV cache."""
    row_key_seconds: float
    """The time for one more row to attend to one position."""
    experts: ExpertCounts | None = None
    """For a mixture of experts. The coordinator folds their time into the `verify` of a plan."""

    def attention_seconds(self, context: int, rows: int) -> float:
        return context * (self.key_seconds + (rows - 1) * self.row_key_seconds)


@dataclass(frozen=True)
class CostModel:
    """Work is worth doing if it should yield more tokens than its time at `tokens_per_second`."""

    costs: PassCosts
    tokens_per_second: float
    acceptance_rates: tuple[float, ...]
    """One for each bucket, starting from `PRIORS`."""
    follow_prefill: bool = True
    """Whether the drafter pays often enough to prefill prompts along with the target."""
    explore: bool = False
    """Whether to run a drafter pass that does not seem to pay, to see if that still holds."""


def lookup_bucket(match_length: int) -> int:
    """The bucket of a token from lookup, at a place where the network has not run."""
    return _LOOKUP + bisect_right(_LENGTH_EDGES, match_length)


def prediction_bucket(match_length: int) -> int:
    """A request's prediction has its own buckets, since it may know what the network cannot."""
    return _PREDICTION + bisect_right(_LENGTH_EDGES, match_length)


def network_bucket(confidence: float, match_length: int, lookup_agrees: bool) -> int:
    evidence = bisect_right(_EVIDENCE_EDGES, match_length) + lookup_agrees * len(_LOOKUP_DIFFERS)
    return _NETWORK + evidence * len(_NETWORK_PRIORS) + bisect_right(_CONFIDENCE_EDGES, confidence)
