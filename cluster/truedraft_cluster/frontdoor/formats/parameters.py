"""What a tool's schema says of each argument, for formats that write strings without quotes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Schema = dict[str, Any]

_TYPES = frozenset(("null", "boolean", "integer", "number", "string", "array", "object"))
_TYPE_OF = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_COMBINING = frozenset(("$ref", "anyOf", "oneOf", "allOf"))
_IDLE = frozenset(
    (
        *("$schema", "$comment", "$defs", "definitions"),
        *("title", "description", "default", "examples", "deprecated", "discriminator"),
    )
)
_MOST_PARTS = 128
_LONGEST_BOUND = 64
"""Of a bare string. Counting far while looking for an end tag exhausts llguidance's lexer."""


@dataclass(frozen=True, slots=True)
class Value:
    schema: object
    types: frozenset[str]
    bare_strings: tuple[Schema, ...] | None
    """The alternatives that a string may fit. None if a grammar can hold only a quoted one."""


@dataclass(frozen=True, slots=True)
class Parameters:
    schema: Schema | None
    """The one object schema that the tool's comes down to, if there is one."""
    listed: Mapping[str, Value]
    other: Value


def read_parameters(root: Schema) -> Parameters:
    """The schema has not been checked, and may be malformed anywhere."""
    reader = _Reader(root)
    parts, exact = reader.parts({k: v for k, v in root.items() if k not in ("type", "$id")})
    listed: dict[str, Value] = {}
    for part in parts:
        if isinstance(properties := part.get("properties"), dict):
            listed |= {k: reader.value(v) for k, v in properties.items() if k not in listed}
    leaves = [part for part in parts if _COMBINING.isdisjoint(part)]
    schema = leaves[0] if exact and len(leaves) == 1 else None
    other = (schema or root).get("additionalProperties", True)
    return Parameters(schema, listed, reader.value(other))


class _Reader:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._enum_types: dict[int, frozenset[str]] = {}

    def value(self, schema: object) -> Value:
        parts, exact = self.parts(schema)
        leaves = [part for part in parts if _COMBINING.isdisjoint(part)]
        if parts and "type" in parts[0]:
            leaves = parts[:1]
        if not leaves and not exact:
            return Value(schema, _TYPES, None)
        types = frozenset[str]().union(*map(self._types, leaves))
        strings = tuple(leaf for leaf in leaves if "string" in self._types(leaf))
        return Value(schema, types, strings if exact and all(map(_is_simple, strings)) else None)

    def parts(self, schema: object) -> tuple[list[Schema], bool]:
        """The schema and those it combines, and whether it means just "any of the innermost"."""
        parts: list[Schema] = []
        waiting, exact = [schema], True
        for _ in range(_MOST_PARTS):
            if not waiting:
                break
            part = waiting.pop()
            if not isinstance(part, dict):
                exact &= isinstance(part, bool)
                parts += [{}] if part is True else []
                continue
            parts.append(part)
            combining = [keyword for keyword in sorted(_COMBINING) if keyword in part]
            if combining:
                exact &= len(part) == 1 + sum(keyword in part for keyword in _IDLE)
            for keyword in combining:
                inner = [self._resolve(part[keyword])] if keyword == "$ref" else part[keyword]
                inner = inner[:_MOST_PARTS] if isinstance(inner, list) else [None]
                exact &= keyword != "allOf" or len(inner) == 1
                waiting += reversed(inner)
        return parts, exact and not waiting

    def _resolve(self, reference: object) -> object:
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        node: object = self._root
        for name in reference.split("/")[1:]:
            # Below another `$id`, a reference means something else.
            if not isinstance(node, dict) or (node is not self._root and "$id" in node):
                return None
            node = node.get(name)
        return node

    def _types(self, leaf: Schema) -> frozenset[str]:
        named = leaf.get("type")
        names = named[: len(_TYPES)] if isinstance(named, list) else [named]
        known = all(isinstance(name, str) and name in _TYPES for name in names)
        types = frozenset(map(str, names)) if known else _TYPES
        if leaf.get("nullable") is True:
            types |= {"null"}
        if "const" in leaf:
            types &= _types_of([leaf["const"]])
        if isinstance(values := leaf.get("enum"), list):
            if id(values) not in self._enum_types:
                self._enum_types[id(values)] = _types_of(values)
            types &= self._enum_types[id(values)]
        return types


def _types_of(values: list[object]) -> frozenset[str]:
    types = frozenset(_TYPE_OF[type(value)] for value in values)
    return types if types.isdisjoint(("integer", "number")) else types | {"integer", "number"}


def _is_simple(leaf: Schema) -> bool:
    bounds = leaf.get("minLength", 0), leaf.get("maxLength", _LONGEST_BOUND)
    return (
        all(type(bound) is int for bound in bounds)
        and 0 <= bounds[0] <= bounds[1] <= _LONGEST_BOUND
        and isinstance(leaf.get("enum", []), list)
        and "pattern" not in leaf
        and "format" not in leaf
    )
