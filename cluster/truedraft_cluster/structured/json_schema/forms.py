"""The normal form of a JSON schema, its translation for llguidance, and what its masks may cost.

For each mask, llguidance tokenizes the whole of any stretch of text that has no choice in it, and
goes through all the properties and alternatives that may come next. The trial compile sees only the
first mask, so the worst case of both is computed here.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from graphlib import CycleError, TopologicalSorter
from itertools import groupby
from typing import Any

from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.limits import MAX_FORCED_CHARACTERS
from truedraft_cluster.structured.json_schema.document import Finding

ANY, NOTHING = 0, 1
"""The first two values of every schema."""

# With no other whitespace a model cannot pad, and all but the values is forced.
_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}
_LONGEST_INLINE = 256


@dataclass(frozen=True, slots=True, eq=False)
class Form:
    """One way to write a value. The values inside it are indices into `Schema.values`."""

    kind: str
    enum: Sequence[object] | None = None
    keywords: Mapping[str, Any] = field(default_factory=dict)
    """A number's bounds and step, or a string's format, by name or as a pattern."""
    patterns: tuple[str, ...] = ()
    least: int = 0
    most: int | None = None
    """Characters, items or properties."""
    prefix: tuple[int, ...] = ()
    properties: Mapping[str, int] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    by_pattern: Mapping[str, int] = field(default_factory=dict)
    rest: int = NOTHING
    """Any further item or property."""

    @property
    def is_container(self) -> bool:
        return self.kind in ("array", "object")

    @property
    def unlisted(self) -> list[int]:
        return [value for value in (*self.by_pattern.values(), self.rest) if value != NOTHING]

    def inner(self) -> Iterator[int]:
        yield from self.prefix
        yield from self.properties.values()
        yield from self.unlisted


@dataclass(frozen=True, slots=True)
class Schema:
    values: Sequence[Sequence[Form]]
    """The forms of each value. Every one of them can be written to its end."""
    root: int
    findings: Sequence[Finding]


def for_llguidance(schema: Schema, forms: Sequence[Form]) -> str:
    """A value with these forms. What is large or may recur is written once, under `$defs`."""
    waiting: list[Sequence[Form] | Form] = []
    written: dict[int, object] = {}

    def shared(part: Sequence[Form] | Form) -> object:
        if id(part) not in written:
            # Inline, llguidance leaves out a scalar that nothing fits. Behind a $ref it fails.
            each = [part] if isinstance(part, Form) else part
            short = len(each) < 8 and not any(form.is_container for form in each)
            if short and len(json.dumps(inline := whole(part))) <= _LONGEST_INLINE:
                written[id(part)] = inline
            else:
                written[id(part)] = {"$ref": f"#/$defs/{len(waiting)}"}
                waiting.append(part)
        return written[id(part)]

    def value(index: int) -> object:
        found = schema.values[index]
        if index == ANY or not found:
            return bool(found)
        return shared(found[0] if len(found) == 1 else found)

    def whole(part: Sequence[Form] | Form) -> dict[str, object]:
        if not isinstance(part, Form):
            return {"anyOf": [shared(form) for form in part]}
        if part.enum is not None:
            return {"enum": part.enum}
        keywords: dict[str, object] = {"type": part.kind, **part.keywords}
        if part.least:
            keywords[f"min{COUNTED[part.kind]}"] = part.least
        if part.most is not None:
            keywords[f"max{COUNTED[part.kind]}"] = part.most
        if part.patterns:
            keywords["allOf"] = [{"type": "string", "pattern": each} for each in part.patterns]
        if part.kind == "array":
            keywords |= {"prefixItems": [*map(value, part.prefix)], "items": value(part.rest)}
        elif part.kind == "object":
            keywords |= {
                "properties": {name: value(each) for name, each in part.properties.items()},
                "required": [name for name in part.properties if name in part.required],
                "patternProperties": {key: value(each) for key, each in part.by_pattern.items()},
                "additionalProperties": value(part.rest),
            }
        return keywords

    root = whole(forms[0] if len(forms) == 1 else forms)
    definitions = {str(index): whole(part) for index, part in enumerate(waiting)}
    return json.dumps(root | {"$defs": definitions, "x-guidance": _STYLE})


MAX_OPEN_CHOICES = 2048
"""Optional properties and alternatives at one place. A mask's time grows with their square."""
MAX_OPEN_STRINGS = 256
"""Strings with different constraints at one place."""

_VALUE_CHARACTERS = 8
"""For punctuation, and a word such as `false`."""
_MOST_VISITS = 2**20
_REPEAT = re.compile(r"(?<=(.))(?<!\\[xu])\{\s*0*(\d{1,18})", re.DOTALL)
_VERBOSE = re.compile(r"\(\?[A-Za-z-]*x")


def regex_forces_much(pattern: str) -> bool:
    return _regex_length(pattern) > MAX_FORCED_CHARACTERS


def schema_forces_much(schema: Schema) -> bool:
    """Counts a value that has every optional part, and the fewest items but at least one."""
    inner = {
        index: {value for form in forms for value in form.inner()}
        for index, forms in enumerate(schema.values)
        if index != ANY
    }
    lengths: dict[int, float] = {ANY: _VALUE_CHARACTERS}
    known: dict[Form, float] = {}
    try:
        for index in TopologicalSorter(inner).static_order():
            if index != ANY:
                forms = schema.values[index]
                known |= {form: _length(form, lengths) for form in forms if form not in known}
                lengths[index] = max(map(known.__getitem__, forms), default=0)
    except CycleError:
        return True
    return lengths[schema.root] > MAX_FORCED_CHARACTERS


def check_open_choices(schema: Schema, what: str) -> None:
    """Alternatives stay open together until a property's name or constant tells them apart."""
    waiting = [frozenset([index]) for index in range(len(schema.values))]
    seen, visits = set(waiting), 0
    runs: dict[Form, int] = {}
    while waiting:
        forms = list({form: None for index in waiting.pop() for form in schema.values[index]})
        strings = {
            (form.least, form.most, form.patterns)
            for form in forms
            if form.kind == "string" and form.enum is None
        }
        _check(len(strings), MAX_OPEN_STRINGS, "kinds of string", what)
        groups = defaultdict(list)
        for form in forms:
            if form.is_container:
                groups[_start(form, schema)].append(form)
                runs[form] = runs.get(form) or 1 + _longest_optional_run(form)
        counts = [sum(map(runs.__getitem__, group)) for group in groups.values()]
        most = max([sum(map(len, groups.values())), *counts])
        _check(most, MAX_OPEN_CHOICES, "optional properties or alternatives", what)
        for group in groups.values():
            for values in _side_by_side(group) if len(group) > 1 else ():
                visits += sum(1 + len(schema.values[value]) for value in values)
                if values not in seen:
                    seen.add(values)
                    waiting.append(values)
                if visits > _MOST_VISITS:
                    raise InvalidRequestError(f"{what} is too complex: its unions overlap too much")


def _check(count: int, limit: int, unit: str, what: str) -> None:
    if count > limit:
        raise InvalidRequestError(
            f"{what} leaves {count} {unit} open at one place, and the limit is {limit}"
        )


def _start(form: Form, schema: Schema) -> object:
    name = next((name for name, value in form.properties.items() if value != NOTHING), None)
    if name is None or name not in form.required:
        return form.kind
    first = schema.values[form.properties[name]]
    enum = first[0].enum if len(first) == 1 else None
    return name, enum[0] if enum and len(enum) == 1 else ...


def _longest_optional_run(form: Form) -> int:
    flags = (name in form.required for name, value in form.properties.items() if value != NOTHING)
    return max((len(list(run)) for required, run in groupby(flags) if not required), default=0)


def _side_by_side(forms: Sequence[Form]) -> Iterable[frozenset[int]]:
    unlisted = frozenset(value for form in forms for value in form.unlisted)
    by_place: defaultdict[object, set[int]] = defaultdict(set)
    for form in forms:
        for place, value in (*form.properties.items(), *enumerate(form.prefix)):
            by_place[place].add(value)
    yield unlisted
    yield from (unlisted | values for values in by_place.values())


def _length(form: Form, lengths: dict[int, float]) -> float:
    length: float = _VALUE_CHARACTERS + max(map(_json_length, form.enum or ()), default=0)
    length += sum(map(_json_length, form.keywords.values()))
    if form.patterns:
        # The shortest text that fits several patterns can be as long as their product.
        length += math.prod(map(_regex_length, form.patterns)) + form.least
    length += sum(len(name) + lengths[value] for name, value in form.properties.items())
    length += sum(lengths[value] for value in form.prefix)
    further = sum(map(_regex_length, form.by_pattern)) + sum(lengths[v] for v in form.unlisted)
    return length + further * max(1, form.least)


def _json_length(value: object) -> int:
    if isinstance(value, float):
        return len(f"{Decimal(repr(value)):f}")
    return len(json.dumps(value, ensure_ascii=False))


def _regex_length(pattern: str) -> float:
    """Without parsing it: a count after a group multiplies all that came before."""
    if _VERBOSE.search(pattern):
        return math.inf
    length, end = 1.0, 0
    for repeat in _REPEAT.finditer(pattern):
        length += repeat.start() - end
        end, count = repeat.end(), max(1, int(repeat[2]))
        length = length * count if repeat[1] in ")}?*+" else length + count
    return length + len(pattern) - end
