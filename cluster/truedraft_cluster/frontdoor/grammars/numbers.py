"""A schema's bounds and steps, within what llguidance works with exactly.

It reads a bound as a double, and then as a 64-bit integer. It would silently round any other.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

Rules = Sequence[Mapping[str, Any]]

_WHOLE = 2**53 - 1
"""Doubles hold every integer up to here."""
_COARSE_STEP = 10**11
"""And its multiples up to `_LARGEST`, which they also print exactly."""
_LARGEST = 9 * 10**18
_LONGEST_OPEN = 10**18
"""From here on, llguidance needs a range's other end."""
_SIDES = {1: ("minimum", "exclusiveMinimum"), -1: ("maximum", "exclusiveMaximum")}
"""By the direction in which a bound narrows its range."""
_FINER_DIGITS = 6
# Beyond these, its remainders overflow 32 bits.
_MOST_DECIMALS = 8
_LARGEST_DIGITS = 3 * 10**8


def merge(rules: Rules) -> tuple[dict[str, float], list[str]]:
    """The keywords to enforce, and those that cannot be. Large bounds move inwards."""
    keywords: dict[str, float] = {}
    dropped: list[str] = []
    ends = _ends(rules)
    if any(abs(end) > _WHOLE for end, _ in ends.values()):
        ends = {
            sign: (_raised(end, exclusive) if abs(end) > _WHOLE else end, exclusive)
            for sign, (end, exclusive) in ends.items()
        }
        for sign, (end, _) in list(ends.items()):
            if end >= _LONGEST_OPEN:
                ends.setdefault(-sign, (-_LARGEST, False))
        if len(ends) == 2 and ends[1][0] > -ends[-1][0]:
            ends, dropped = {}, [*_SIDES[1], *_SIDES[-1]]
    for sign, (end, exclusive) in ends.items():
        span = -ends[-sign][0] - end if -sign in ends else math.inf
        if exclusive and end % 1 == 0 and end >= 0 and 0 < span < 1:
            # llguidance would allow the whole number itself, as 0 for the range (0, 0.5].
            end += 10.0 ** (math.floor(math.log10(span)) - _FINER_DIGITS)
        keywords[_SIDES[sign][exclusive]] = sign * end
    if steps := _steps(rules):
        denominator = math.gcd(*(step.denominator for step in steps))
        common = Fraction(math.lcm(*(step.numerator for step in steps)), denominator)
        if step := _as_read(common):
            keywords["multipleOf"] = step
        else:
            dropped.append("multipleOf")
    return keywords, dropped


def fits(value: float, rules: Rules) -> bool:
    return all(
        sign * value > end if exclusive else sign * value >= end
        for sign, (end, exclusive) in _ends(rules).items()
    ) and not any(Fraction(repr(value)) % step for step in _steps(rules))


def leave_no_range(rules: Rules, whole: bool) -> bool:
    ends = list(_ends(rules).values())
    if whole:
        ends = [(math.floor(end) + 1 if open_ else math.ceil(end), False) for end, open_ in ends]
    if len(ends) < 2:
        return False
    (low, low_is_open), (high, high_is_open) = ends
    return low > -high or (low == -high and (low_is_open or high_is_open))


def _ends(rules: Rules) -> dict[int, tuple[float, bool]]:
    """The narrowest bound on each side, times its sign, and whether it is exclusive."""
    found = {
        sign: [(sign * r[name], name == names[1]) for r in rules for name in names if name in r]
        for sign, names in _SIDES.items()
    }
    return {sign: max(bounds) for sign, bounds in found.items() if bounds}


def _steps(rules: Rules) -> list[Fraction]:
    return [Fraction(repr(rule["multipleOf"])) for rule in rules if "multipleOf" in rule]


def _raised(lowest: float, exclusive: bool) -> int:
    """One that is exclusive always moves, since llguidance could not add 1 to it."""
    whole = math.floor(max(-2 * _LARGEST, min(lowest, 2 * _LARGEST))) + exclusive
    coarse = max(-_LARGEST, -(-whole // _COARSE_STEP) * _COARSE_STEP)
    return min(coarse, -_WHOLE) if whole < 0 else coarse


def _as_read(step: Fraction) -> float | None:
    """A double that llguidance takes for the step. It multiplies by ten until that is whole."""
    digits, scale = step, 0
    while digits % 1:
        digits, scale = digits * 10, scale + 1
    if digits > _LARGEST_DIGITS or (digits > 1 and scale > _MOST_DECIMALS):
        return None
    nearest = float(step)
    for candidate in (nearest, math.nextafter(nearest, 0), math.nextafter(nearest, math.inf)):
        product = candidate
        for _ in range(scale):
            product *= 10
        if product == digits:
            return candidate
    return None
