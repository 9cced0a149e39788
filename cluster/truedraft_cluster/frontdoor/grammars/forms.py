"""A schema in the plain form that grammars are made from, and that form as llguidance takes it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from truedraft_cluster.frontdoor.grammars.document import Finding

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
