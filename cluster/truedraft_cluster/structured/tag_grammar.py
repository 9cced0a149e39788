"""Collects the rules of a Lark grammar, and writes those for calls whose arguments are in tags.

`tag_parser.py` reads what these rules allow.
"""

import json
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping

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
from truedraft_cluster.structured.json_schema.merge import read_schema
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
ANY_OBJECT = read_schema({"type": "object"}, "an object", 0)
MAX_WARNINGS = 16
_CONSTANTS: dict[str, tuple[bool | None, ...]] = {"boolean": (True, False), "null": (None,)}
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

    def check_size(self, what: str) -> None:
        if self.size > MAX_TAG_GRAMMAR_CHARACTERS:
            raise InvalidRequestError(
                f"{what} is too large for this model's tool format: "
                f"the grammar would have over {MAX_TAG_GRAMMAR_CHARACTERS} characters"
            )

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

    def tags(self, text: str) -> str:
        """Text in which each marker that has a token is written as that."""
        parts = re.split("(<[^<>]*>)", text)
        if not any(part in self._marker_ids for part in parts):
            return literal(text)
        return " ".join(map(self.marker, filter(None, parts)))

    def need_tokens(self, markers: Iterable[str]) -> None:
        if missing := [marker for marker in markers if marker not in self._marker_ids]:
            raise InvalidRequestError(
                "a constraint, or a forced or strict tool call, needs the tokens of the server's "
                f"tool and reasoning formats, and this model has no {missing[0]}"
            )

    def if_spelled(self, marker: str) -> list[str]:
        """The marker as a literal, unless the model has a token for it."""
        return [] if marker in self._marker_ids else [literal(marker)]


def literal(text: str) -> str:
    return json.dumps(text)


def function_rules(rules: Rules, calls: Calls, syntax: TagSyntax) -> list[str]:
    """For each tool, a call from the spacing before its function tag to that tag's end."""
    writer = _ArgumentRules(rules, syntax)
    functions = []
    for index, tool in enumerate(calls.tools):
        arguments = writer.any_arguments
        if calls.enforces_schema(tool):
            arguments = writer.arguments(f"arguments_{index}", tool, calls.parameters[tool.name])
        head = literal((syntax.spacing if syntax.opener else "") + tool.name.join(syntax.function))
        end = rules.tags(syntax.spacing + syntax.function_end)
        functions.append(rules.add(f"function_{index}", f"{head} {arguments} {end}"))
    return functions


class _ArgumentRules:
    """Writes the rules for arguments in tags.

    A string without quotes and its end tag are one lexeme, since the lexer never backs up. Tags
    that are tokens cannot be part of a lexeme, and need not be.
    """

    def __init__(self, rules: Rules, syntax: TagSyntax) -> None:
        self._rules = rules
        self._syntax = syntax
        self._closing = syntax.padding + syntax.parameter_end
        self._has_tokens = not rules.if_spelled(syntax.parameter_end)
        overrun = ANY_TEXT if self._has_tokens else "/(?s:.+)/"
        self._overrun = rules.add(
            "OVERRUN", f"{ANY_TEXT} {literal(syntax.parameter_end)} {overrun}"
        )
        head = self._head("ANY_HEAD", _ANY_NAME, (True, False))
        self.any_arguments = f"({head} {self._bare('ANY_VALUE', ANY_TEXT)})*"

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
                for key, index in other_keys(self._rules, form, _ANY_NAME, parameters.listed, tool)
                if schema.values[index]
            ]
            least = max(0, form.least - len(form.required))
            most = "" if form.most is None else form.most - len(form.required)
            if others and most != 0:
                sequence.append(f"({' | '.join(others)}){{{least},{most}}}")
            sequences.append(" ".join(sequence) or literal(""))
        return self._rules.add(name, " | ".join(sequences), what)

    def _parameter(
        self, name: str, key: str, schema: Schema, index: int, value: Value, what: str
    ) -> str:
        rules, branches = self._rules, []
        forms = schema.values[index]
        strings = [form for form in forms if form.kind == "string" and value.is_bare]
        if strings:
            head = self._head(f"{name.upper()}_STRING_HEAD", key, [True], what)
            types = frozenset[str]() if self._syntax.marks_strings else value.types - {"string"}
            text = " | ".join(map(string_lexeme, strings))
            branches.append(f"{head} {self._bare(f'{name.upper()}_STRING', text, types, what)}")
        if others := [form for form in forms if form.kind != "string" or not strings]:
            rules.add(f"{name}_json", f"%json {for_llguidance(schema, others)}", what)
            head = self._head(f"{name.upper()}_HEAD", key, [False], what)
            values = [f"{name}_json"]
            if self._syntax.has_python_constants:
                values += (text for form in others for text in python_constants(form))
            branches += (f"{head} {each} {rules.tags(self._closing)}" for each in values)
        rules.check_size(what)
        return rules.add(name, " | ".join(branches))

    def _head(self, name: str, key: str, is_string: Iterable[bool], what: str | None = None) -> str:
        syntax, rules = self._syntax, self._rules
        tags = [
            (syntax.spacing + before, after.replace("><", f">{syntax.spacing}<") + syntax.padding)
            for before, after in dict.fromkeys(map(syntax.parameter_tag, is_string))
        ]
        if self._has_tokens:
            [(before, after)] = tags
            return f"{rules.tags(before)} {rules.add(name, key, what)} {rules.tags(after)}"
        heads = (f"{literal(before)} {key} {literal(after)}" for before, after in tags)
        return rules.add(name, " | ".join(heads), what)

    def _bare(
        self, name: str, text: str, types: Collection[str] = (), what: str | None = None
    ) -> str:
        """A string with its end tag. It cannot be what would be read as one of `types`."""
        closing = "" if self._has_tokens else self._closing
        end = f"{literal(closing[0])} {ANY_TEXT}" if closing else ""
        unlike = [f"/{pattern}/ {end}" for kind, pattern in SCALARS.items() if kind in types]
        unlike += [f"{literal(BRACKETS[kind])} {ANY_TEXT}" for kind in BRACKETS if kind in types]
        body = f"(({text}) {literal(closing)}) & ~{self._overrun}"
        self._rules.add(name, f"{body} & ~({' | '.join(unlike)})" if unlike else body, what)
        return name if closing else f"{name} {self._rules.tags(self._closing)}"


def other_keys(
    rules: Rules, form: Form, any_name: str, listed: Iterable[str], tool: Tool
) -> list[tuple[str, int]]:
    """A lexeme for each kind of name that is not listed, with its value."""
    if not form.unlisted:
        return []
    unlisted = f"{any_name} & ~({' | '.join(map(literal, ['', *listed]))})"
    patterns = [for_whole_text(pattern) or "" for pattern in form.by_pattern]
    if not all(patterns):
        text = "has a pattern for names that this model's tool format cannot enforce, at #"
        rules.report([Finding(text)], describe_parameters(tool), tool.strict)
        return [(f"({unlisted})", ANY)]
    keys = [f"({unlisted} & {pattern})" for pattern in patterns]
    keys.append(f"({' & ~'.join([unlisted, *patterns])})")
    return list(zip(keys, (*form.by_pattern.values(), form.rest), strict=True))


def _name(key: str, what: str) -> str:
    if not re.fullmatch(PARAMETER_NAME, key):
        raise InvalidRequestError(
            f"{what} has the property {reprlib.repr(key)}, "
            "which this model's tool format cannot write in a tag"
        )
    return literal(key)


def python_constants(form: Form) -> list[str]:
    values = _CONSTANTS.get(form.kind, ())
    return [literal(repr(value)) for value in values if form.enum is None or value in form.enum]


def string_lexeme(form: Form) -> str:
    if form.enum is not None:
        return " | ".join(literal(str(text)) for text in form.enum)
    return f"/(?s:.{{{form.least},{'' if form.most is None else form.most}}})/"
