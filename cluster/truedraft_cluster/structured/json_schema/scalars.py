"""Merges what a schema's rules ask of a string or a number: patterns, lengths, bounds and steps.

llguidance reads a bound as a double and then as a 64-bit integer, and would silently round a bound
that does not survive that.
"""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from llguidance import LLMatcher, regex_to_lark
from pydantic_core import SchemaError, SchemaValidator, core_schema

from truedraft_cluster.structured.json_schema.document import Document, Rule
from truedraft_cluster.structured.json_schema.forms import Form, Schema, for_llguidance
from truedraft_cluster.structured.json_schema.patterns import Pattern, compiling_cost, ignores_case

_FORMATS = {"duration", "email", "hostname", "ipv6", "uri"}
"""Left to llguidance. Its formats cannot hold a key, and its dates include 2023-02-29."""
_ANY_TEXT_FORMATS = {"path", "file-path", "directory-path", "password", "binary", ""}
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    r"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-"
    r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    rf"|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HEX, _BYTE = "[0-9a-fA-F]", "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_UUID = f"^{_HEX}{{8}}-{_HEX}{{4}}-%s{_HEX}{{3}}-%s{_HEX}{{3}}-{_HEX}{{12}}$"
_FORMAT_PATTERNS = {
    **{f"uuid{version}": _UUID % (version, "[89abAB]") for version in range(1, 9)},
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    "base64url": "^([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2}(==)?|[A-Za-z0-9_-]{3}=?)?$",
    "uuid": _UUID % (_HEX, _HEX),
    "ipv4": rf"^({_BYTE}\.){{3}}{_BYTE}$",
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
}
_LONGEST_STRING = 2**17
"""With a `maxLength`. Each character that is counted takes about six of the lexer's states."""
_LONGEST_PROBED = 2048
_STEPS_PER_PROBE = 256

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


class Strings:
    """Merges the string keywords of one schema, and caches its compiled patterns."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._patterns: dict[str, Pattern] = {}
        self._matchers: dict[str, SchemaValidator | None] = {}
        self._errors: dict[str, str] = {}
        self._probes = document.steps // _STEPS_PER_PROBE

    def pattern(self, source: str) -> Pattern:
        if source not in self._patterns:
            self._patterns[source] = Pattern(source)
        return self._patterns[source]

    def parts(self, rules: Sequence[Rule]) -> list[str]:
        """Returns the parts of all the rules' patterns, and notes each that is not exact."""
        parts = []
        for rule in rules:
            if "pattern" in rule:
                pattern = self.pattern(rule["pattern"])
                parts += pattern.parts
                if not pattern.is_exact:
                    what = "the keyword 'pattern', part of which cannot be enforced"
                    self._document.note(what, rule.node)
        return parts

    def matches(self, source: str, text: str) -> bool:
        """Uses Rust's engine, which unlike Python's takes linear time."""
        for part in self.pattern(source).parts:
            if part not in self._matchers:
                self._document.spend(compiling_cost(part))
                try:
                    checked = core_schema.str_schema(pattern=regex_to_lark(part, "dw"))
                    self._matchers[part] = SchemaValidator(checked)
                except (SchemaError, UnicodeError):
                    what = f"an invalid pattern, {reprlib.repr(source)}"
                    self._document.note(what, True, is_malformed=True)
                    self._matchers[part] = None
            self._document.spend(1 + len(text) // 64)
            if (matcher := self._matchers[part]) and not matcher.isinstance_python(text):
                return False
        return True

    def merge(self, rules: Sequence[Rule], least: int, most: int | None, is_key: bool) -> Form:
        patterns = self.parts(rules)
        has_pattern, keywords = bool(patterns), dict[str, str]()
        for rule in rules:
            name = rule.get("format")
            own = _FORMAT_PATTERNS.get(name or "")
            is_known = own or name in _FORMATS
            # zod gives the pattern of each of its formats, and its times have no zone.
            if name is None or (has_pattern and (is_key or name == "time" or not is_known)):
                continue
            found = {"pattern": own} if own else {"format": name}
            if is_key and own:
                patterns.append(own)
            elif is_known and not is_key and keywords in ({}, found):
                keywords = found
            else:
                self._note_format(rule)
        most = most and min(most, max(least, _LONGEST_STRING))
        return Form("string", None, keywords, tuple(dict.fromkeys(patterns)), least, most)

    def usable(self, form: Form, rules: Sequence[Rule]) -> list[Form]:
        """llguidance must find a text that fits all of a string's constraints, and may give up."""
        less = {
            "maxLength": replace(form, most=None),
            "minLength": replace(form, least=0),
            "format": replace(form, keywords={}),
            "minLength maxLength": replace(form, least=0, most=None),
            "minLength maxLength format pattern": Form("string", patterns=form.patterns[:1]),
        }
        for dropped, candidate in {"": form, **less}.items():
            error = self._error(candidate)
            if "Regex is empty" in error:
                return []
            if "Unable to determine" not in error:
                for rule in rules:
                    for keyword in (keyword for keyword in dropped.split() if keyword in rule):
                        if keyword == "format":
                            self._note_format(rule)
                        else:
                            self._document.cannot_enforce(keyword, rule.node)
                return [candidate]
        return [form]

    def _error(self, form: Form) -> str:
        """Only a few short patterns are compiled in this process. The trial checks the rest."""
        regexes = len(form.patterns) + len(form.keywords)
        has_length = form.least > 0 or form.most is not None
        if regexes + has_length < 2 or sum(map(len, form.patterns)) > _LONGEST_PROBED:
            return ""
        grammar = f"start: %json {for_llguidance(Schema([], 0, []), [form])}"
        if grammar not in self._errors:
            self._probes -= 1 + sum(p.count("[") for p in form.patterns if ignores_case(p))
            self._errors[grammar] = LLMatcher.validate_grammar(grammar) if self._probes >= 0 else ""
        return self._errors[grammar].partition("\n")[0]

    def _note_format(self, rule: Rule) -> None:
        what = f"the format {reprlib.repr(rule['format'])}, which cannot be enforced"
        self._document.note(what, rule.node, is_annotation=rule["format"] in _ANY_TEXT_FORMATS)


def merge_numbers(rules: Sequence[Rule]) -> tuple[dict[str, float], list[str]]:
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


def number_fits(value: float, rules: Sequence[Rule]) -> bool:
    return all(
        sign * value > end if exclusive else sign * value >= end
        for sign, (end, exclusive) in _ends(rules).items()
    ) and not any(Fraction(repr(value)) % step for step in _steps(rules))


def is_empty_range(rules: Sequence[Rule], whole: bool) -> bool:
    ends = list(_ends(rules).values())
    if whole:
        ends = [(math.floor(end) + 1 if open_ else math.ceil(end), False) for end, open_ in ends]
    if len(ends) < 2:
        return False
    (low, low_is_open), (high, high_is_open) = ends
    return low > -high or (low == -high and (low_is_open or high_is_open))


def _ends(rules: Sequence[Rule]) -> dict[int, tuple[float, bool]]:
    """The narrowest bound on each side, times its sign, and whether it is exclusive."""
    found = {
        sign: [(sign * r[name], name == names[1]) for r in rules for name in names if name in r]
        for sign, names in _SIDES.items()
    }
    return {sign: max(bounds) for sign, bounds in found.items() if bounds}


def _steps(rules: Sequence[Rule]) -> list[Fraction]:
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
