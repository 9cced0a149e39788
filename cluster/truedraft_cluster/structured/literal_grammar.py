"""Writes the rules for calls whose arguments are literals. `literal_parser.py` reads them."""

import json
import re
from collections.abc import Sequence

from truedraft_cluster.protocol.request import Tool
from truedraft_cluster.structured.json_schema.forms import Form, Schema, for_llguidance
from truedraft_cluster.structured.literal_parser import NOT_IN_KEYS
from truedraft_cluster.structured.syntax import LiteralSyntax
from truedraft_cluster.structured.tag_grammar import (
    ANY_OBJECT,
    Rules,
    literal,
    other_keys,
    python_constants,
    string_lexeme,
)
from truedraft_cluster.structured.tools import Calls, arguments_schema, describe_parameters

_IN_KEY = "".join(rf"\x{ord(character):02x}" for character in NOT_IN_KEYS)
_KEY = f"[^{_IN_KEY} ]([^{_IN_KEY}]{{0,254}}[^{_IN_KEY} ])?"
"""What needs no quotes. Python and Rust read it alike."""


def literal_call_rules(rules: Rules, calls: Calls, syntax: LiteralSyntax) -> list[str]:
    """For each tool, a call without its markers."""
    if syntax.quote:
        rules.need_tokens([syntax.quote])
    written, free = [], ""
    for index, tool in enumerate(calls.tools):
        if calls.enforces_schema(tool):
            arguments = _ValueRules(rules, syntax, f"tool_{index}", arguments_schema(tool), tool)
            body = arguments.write()
        else:
            body = free = free or _ValueRules(rules, syntax, "free", ANY_OBJECT, tool).write()
        head = literal(syntax.prefix + tool.name + syntax.brackets[0])
        written.append(f"{head} {body} {literal(syntax.brackets[1])}")
    return written


class _ValueRules:
    """Writes one rule for each value of a schema that the arguments can reach."""

    def __init__(
        self, rules: Rules, syntax: LiteralSyntax, name: str, schema: Schema, tool: Tool
    ) -> None:
        self._rules = rules
        self._syntax = syntax
        self._name = name
        self._schema = schema
        self._tool = tool
        self._what = describe_parameters(tool)
        self._comma = literal(syntax.comma)
        self._count = 0
        self._names: dict[int, str] = {}
        self._waiting: list[int] = []

    def write(self) -> str:
        """Returns the rule for what is between a call's brackets."""
        schema = self._schema
        self._rules.check_schema(schema, self._what, self._tool.strict)
        arguments = self._add(" | ".join(map(self._members, schema.values[schema.root])))
        for index in self._waiting:  # It grows meanwhile.
            self._rules.add(self._names[index], self._choices(schema.values[index]))
        return arguments

    def _add(self, body: str, is_lexeme: bool = False, is_clients: bool = False) -> str:
        self._count += 1
        self._rules.check_size(self._what)
        name = f"{self._name}_{self._count}"
        what = self._what if is_clients else None
        return self._rules.add(name.upper() if is_lexeme else name, body, what)

    def _value(self, index: int) -> str:
        if index not in self._names:
            self._names[index] = f"{self._name}_value_{index}"
            self._waiting.append(index)
        return self._names[index]

    def _choices(self, forms: Sequence[Form]) -> str:
        """What the syntax has no way of its own to write or to enforce is JSON."""
        choices, as_json = [], []
        for form in forms:
            own = self._own(form) if self._syntax.quote else None
            if own:
                choices.append(own)
            else:
                as_json.append(form)
            if not self._syntax.quote:
                choices += python_constants(form)
        if as_json:
            schema = for_llguidance(self._schema, as_json)
            choices.append(self._add(f"%json {schema}", is_clients=True))
        return " | ".join(choices)

    def _own(self, form: Form) -> str | None:
        if form.kind == "object":
            return f'"{{" {self._members(form)} "}}"'
        if form.kind == "array":
            return f'"[" {self._items(form)} "]"'
        if form.kind == "string" and (
            form.enum is not None or not (form.patterns or form.keywords)
        ):
            quote = self._rules.marker(str(self._syntax.quote))
            text = self._add(string_lexeme(form), is_lexeme=True, is_clients=True)
            return f"{quote} {text} {quote}"
        return None

    def _members(self, form: Form) -> str:
        """Any member up to the first required one may come first, and so without a comma.

        llguidance compiles a rule's references by recursion, so a chain is listed from its end.
        """
        values, assignment = self._schema.values, literal(self._syntax.assignment)

        def member(key: str, index: int) -> str:
            head = self._add(f"{key} {assignment}", is_lexeme=True, is_clients=True)
            return f"{head} {self._value(index)}"

        unlisted = other_keys(self._rules, form, f"/{_KEY}/", form.properties, self._tool)
        others = [member(key, index) for key, index in unlisted if values[index]]
        least = max(0, form.least - len(form.required))
        most = None if form.most is None else form.most - len(form.required)
        keys = [key for key, index in form.properties.items() if values[index]]
        keys = sorted(keys, key=str.lower) if self._syntax.quote else keys
        members = [member(literal(_written(key)), form.properties[key]) for key in keys]
        leading = next((n + 1 for n, key in enumerate(keys) if key in form.required), len(keys))
        following = [
            f"({self._comma} {each}){'' if key in form.required else '?'}"
            for key, each in zip(keys, members, strict=True)
        ]
        later = " ".join(following[leading:])
        starts = [] if form.required or least else [literal("")]
        if others and most != 0:
            other = self._add(" | ".join(others))
            later += f" {self._repeated(other, least, most)}"
            if not form.required:
                starts.append(f"{other} {self._repeated(other, least - 1, most and most - 1)}")
        later = later or literal("")
        for place in reversed(range(leading)):
            later = self._add(later)
            starts.append(f"{members[place]} {later}")
            later = f"{following[place]} {later}"
        return self._add(" | ".join(starts))

    def _items(self, form: Form) -> str:
        values, prefix = self._schema.values, (form.prefix or (form.rest,))[: form.most]
        count = next((n for n, index in enumerate(prefix) if not values[index]), len(prefix))
        rest = literal("")
        if count == len(prefix) and count != form.most and values[form.rest]:
            most = form.most and form.most - count
            rest = self._repeated(self._value(form.rest), form.least - count, most)
        for place in reversed(range(count)):
            item = self._add(f"{self._comma if place else ''} {self._value(prefix[place])} {rest}")
            rest = item if place < form.least else f"{item}?"
        return rest

    def _repeated(self, item: str, least: int, most: int | None) -> str:
        if most == 0:
            return literal("")
        return f"({self._comma} {item}){{{max(0, least)},{most or ''}}}"


def _written(key: str) -> str:
    return key if re.fullmatch(_KEY, key) else json.dumps(key, ensure_ascii=False)
