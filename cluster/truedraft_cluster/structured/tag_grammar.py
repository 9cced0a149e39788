"""Collects the rules of a Lark grammar, and writes those for calls whose arguments are in tags.

`tag_parser.py` reads what these rules allow.
"""

import json
import re
import reprlib
from collections.abc import Iterable, Mapping

from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.limits import MAX_TAG_GRAMMAR_CHARACTERS
from truedraft_cluster.protocol.request import Tool
from truedraft_cluster.structured.json_schema.document import Finding
from truedraft_cluster.structured.json_schema.forms import (
    ANY,
    Form,
    Schema,
    check_open_choices,
    for_llguidance,
    schema_forces_much,
)
from truedraft_cluster.structured.json_schema.patterns import for_whole_text
from truedraft_cluster.structured.syntax import PARAMETER_NAME, TagSyntax
from truedraft_cluster.structured.tag_parser import BRACKETS, SCALARS
from truedraft_cluster.structured.tools import (
    Calls,
    Parameters,
    Value,
    arguments_schema,
    describe_parameters,
)

ANY_TEXT = "/(?s:.*)/"
NO_TEXT = '"a" & "b"'
MAX_WARNINGS = 16
_ANY_NAME = f"/{PARAMETER_NAME}/"
# llguidance tokenizes forced text. If that gives a special token, it forces and then refuses it.
_LIKE_A_SPECIAL_TOKEN = re.compile(r"<[^\s<>]{1,64}>|\[/?[A-Z_]{3,64}\]")


class Rules:
    """The rules of one Lark grammar, and warnings about what they do not enforce."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self.may_force = True
        self.size = 0
        self._marker_ids = marker_ids
        self._lines: list[str] = []
        self._warnings: dict[str, None] = {}

    @property
    def warnings(self) -> tuple[str, ...]:
        shown = tuple(self._warnings)[:MAX_WARNINGS]
        more = len(self._warnings) - len(shown)
        return (*shown, f"{more} more keywords are not enforced") if more else shown

    def grammar(self, start: str) -> str:
        options = json.dumps({"no_forcing": not self.may_force})
        return "\n".join((f"%llguidance {options}", f"start: {start}", *self._lines, ""))

    def add(self, name: str, body: str, what: str | None = None) -> str:
        """`what` says which part of the request the rule is, for error messages."""
        if what:
            self._lines.append(f"// {what}")
            self.may_force &= not _LIKE_A_SPECIAL_TOKEN.search(body)
        self._lines.append(f"{name}: {body}")
        self.size += len(body)
        return name

    def json(self, name: str, schema: Schema, what: str, strict: bool = False) -> str:
        self.check_schema(schema, what, strict)
        return self.add(name, f"%json {for_llguidance(schema, schema.values[schema.root])}", what)

    def check_schema(self, schema: Schema, what: str, strict: bool) -> None:
        self.report(schema.findings, what, strict)
        if not schema.values[schema.root]:
            raise InvalidRequestError(f"{what} cannot be used: no text fits it")
        check_open_choices(schema, what)
        self.may_force = self.may_force and not schema_forces_much(schema)

    def report(self, findings: Iterable[Finding], what: str, strict: bool) -> None:
        for finding in findings:
            text = f"{what} {finding.text}"
            if finding.is_malformed:
                raise InvalidRequestError(text)
            if strict and not finding.is_annotation:
                raise InvalidRequestError(f"{text}: remove it, or set strict to false")
            self._warnings[text] = None

    def text_until(self, name: str, text: str, marker: str) -> str:
        if marker in self._marker_ids:
            return self.add(name, f"{text} {self.marker(marker)}")
        self.add(f"{name}[lazy]", self.add(name.upper(), f"{text} {literal(marker)}"))
        return name

    def marker(self, marker: str) -> str:
        """To llguidance an added token in angle brackets is special, and matches no text."""
        token_id = self._marker_ids.get(marker)
        return literal(marker) if token_id is None else f"<[{token_id}]>"

    def if_spelled(self, marker: str) -> list[str]:
        """The marker as a literal, unless the model has a token for it."""
        return [] if marker in self._marker_ids else [literal(marker)]


def literal(text: str) -> str:
    return json.dumps(text)


def function_rules(rules: Rules, calls: Calls, syntax: TagSyntax) -> list[str]:
    """For each tool, a call from the newline before its function tag to that tag's end."""
    writer = _ArgumentRules(rules, syntax)
    functions = []
    for index, tool in enumerate(calls.tools):
        arguments = writer.any_arguments
        if calls.enforces_schema(tool):
            arguments = writer.arguments(f"arguments_{index}", tool, calls.parameters[tool.name])
        head = literal("\n" + tool.name.join(syntax.function))
        end = literal("\n" + syntax.function_end)
        functions.append(rules.add(f"function_{index}", f"{head} {arguments} {end}"))
    return functions


class _ArgumentRules:
    """Writes the rules for arguments in tags.

    A string without quotes and its end tag are one lexeme, since the lexer never backs up.
    """

    def __init__(self, rules: Rules, syntax: TagSyntax) -> None:
        self._rules = rules
        self._syntax = syntax
        self._closing = syntax.padding + syntax.parameter_end
        self._overrun = rules.add(
            "OVERRUN", f"{ANY_TEXT} {literal(syntax.parameter_end)} /(?s:.+)/"
        )
        heads = dict.fromkeys(self._head(_ANY_NAME, is_string) for is_string in (True, False))
        head = rules.add("ANY_HEAD", " | ".join(heads))
        self.any_arguments = f"({head} {rules.add('ANY_VALUE', self._bare(ANY_TEXT))})*"

    def arguments(self, name: str, tool: Tool, parameters: Parameters) -> str:
        schema, what = arguments_schema(tool), describe_parameters(tool)
        self._rules.check_schema(schema, what, tool.strict)
        written: dict[tuple[str, int], str] = {}

        def parameter(key: str, index: int, value: Value) -> str:
            if (key, index) not in written:
                rule = f"{name}_{len(written)}"
                written[key, index] = self._parameter(rule, key, schema, index, value, what)
            return written[key, index]

        sequences = []
        for form in schema.values[schema.root]:
            sequence = []
            for key, index in form.properties.items():
                if schema.values[index]:
                    rule = parameter(_name(key, what), index, parameters.listed[key])
                    sequence.append(rule if key in form.required else f"{rule}?")
            others = [
                parameter(key, index, parameters.other)
                for key, index in self._other_keys(form, parameters, tool)
                if schema.values[index]
            ]
            least = max(0, form.least - len(form.required))
            most = "" if form.most is None else form.most - len(form.required)
            if others and most != 0:
                sequence.append(f"({' | '.join(others)}){{{least},{most}}}")
            sequences.append(" ".join(sequence) or literal(""))
        return self._rules.add(name, " | ".join(sequences), what)

    def _other_keys(self, form: Form, parameters: Parameters, tool: Tool) -> list[tuple[str, int]]:
        """A lexeme for each kind of name that is not listed, with its value."""
        if not form.unlisted:
            return []
        unlisted = f"{_ANY_NAME} & ~({' | '.join(map(literal, ['', *parameters.listed]))})"
        patterns = [for_whole_text(pattern) or "" for pattern in form.by_pattern]
        if not all(patterns):
            text = "has a pattern for names that this model's tool format cannot enforce, at #"
            self._rules.report([Finding(text)], describe_parameters(tool), tool.strict)
            return [(f"({unlisted})", ANY)]
        keys = [f"({unlisted} & {pattern})" for pattern in patterns]
        keys.append(f"({' & ~'.join([unlisted, *patterns])})")
        return list(zip(keys, (*form.by_pattern.values(), form.rest), strict=True))

    def _parameter(
        self, name: str, key: str, schema: Schema, index: int, value: Value, what: str
    ) -> str:
        rules, branches = self._rules, []
        forms = schema.values[index]
        strings = [form for form in forms if form.kind == "string" and value.is_bare]
        if strings:
            text = self._bare(" | ".join(map(_string, strings)))
            if (types := value.types - {"string"}) and not self._syntax.marks_strings:
                text += f" & ~(({self._json_starts(types)}) {ANY_TEXT})"
            head = rules.add(f"{name.upper()}_STRING_HEAD", self._head(key, is_string=True), what)
            branches.append(f"{head} {rules.add(f'{name.upper()}_STRING', text, what)}")
        if others := [form for form in forms if form.kind != "string" or not strings]:
            rules.add(f"{name}_json", f"%json {for_llguidance(schema, others)}", what)
            head = rules.add(f"{name.upper()}_HEAD", self._head(key, is_string=False), what)
            branches.append(f"{head} {name}_json {literal(self._closing)}")
        self._check_size(what)
        return rules.add(name, " | ".join(branches))

    def _head(self, key: str, is_string: bool) -> str:
        before, after = self._syntax.parameter_tag(is_string)
        before, after = "\n" + before, after + self._syntax.padding
        return f"{literal(before)} {key} {literal(after)}"

    def _bare(self, text: str) -> str:
        return f"(({text}) {literal(self._closing)}) & ~{self._overrun}"

    def _json_starts(self, types: frozenset[str]) -> str:
        """What a string cannot start with, since it would be read as one of these types."""
        end = literal(self._closing[0])
        scalars = [f"/{pattern}/ {end}" for name, pattern in SCALARS.items() if name in types]
        return " | ".join(scalars + [literal(BRACKETS[name]) for name in BRACKETS if name in types])

    def _check_size(self, what: str) -> None:
        if self._rules.size > MAX_TAG_GRAMMAR_CHARACTERS:
            raise InvalidRequestError(
                f"{what} is too large for this model's tool format: "
                f"the grammar would have over {MAX_TAG_GRAMMAR_CHARACTERS} characters"
            )


def _name(key: str, what: str) -> str:
    if not re.fullmatch(PARAMETER_NAME, key):
        raise InvalidRequestError(
            f"{what} has the property {reprlib.repr(key)}, "
            "which this model's tool format cannot write in a tag"
        )
    return literal(key)


def _string(form: Form) -> str:
    if form.enum is not None:
        return " | ".join(literal(str(text)) for text in form.enum)
    return f"/(?s:.{{{form.least},{'' if form.most is None else form.most}}})/"
