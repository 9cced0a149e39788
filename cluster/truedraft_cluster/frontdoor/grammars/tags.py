"""The grammar of calls whose arguments are in tags. `formats/tag_value.py` reads what it allows."""

import json
import re
import reprlib

from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.formats.parameters import Parameters, Schema, Value
from truedraft_cluster.frontdoor.formats.syntax import PARAMETER_NAME, TagSyntax
from truedraft_cluster.frontdoor.formats.tag_value import BRACKETS, SCALARS
from truedraft_cluster.frontdoor.formats.tools import Calls, arguments_schema, describe_parameters
from truedraft_cluster.frontdoor.grammars.references import standing_alone
from truedraft_cluster.frontdoor.grammars.rules import ANY_TEXT, NO_TEXT, Rules, literal
from truedraft_cluster.frontdoor.grammars.schema import prepare_schema
from truedraft_cluster.frontdoor.limits import MAX_TAG_GRAMMAR_CHARACTERS
from truedraft_cluster.frontdoor.request import Tool

_ABOUT_THE_WHOLE = ("patternProperties", "minProperties", "maxProperties", "enum", "const")
_ANY_NAME = f"/{PARAMETER_NAME}/"


def function_rules(rules: Rules, calls: Calls, syntax: TagSyntax) -> list[str]:
    """For each tool, a call from the newline before its function tag to that tag's end."""
    writer = _Writer(rules, syntax)
    functions = []
    for index, tool in enumerate(calls.tools):
        arguments = writer.any_arguments
        if calls.holds(tool):
            arguments = writer.arguments(f"arguments_{index}", tool, calls.parameters[tool.name])
        head = literal("\n" + tool.name.join(syntax.function))
        end = literal("\n" + syntax.function_end)
        functions.append(rules.add(f"function_{index}", f"{head} {arguments} {end}"))
    return functions


class _Writer:
    """A bare string and its end tag are one lexeme, since the lexer never backs up."""

    def __init__(self, rules: Rules, syntax: TagSyntax) -> None:
        self._rules = rules
        self._syntax = syntax
        self._closing = syntax.padding + syntax.parameter_end
        self._never = rules.add("NEVER", NO_TEXT)
        self._overrun = rules.add(
            "OVERRUN", f"{ANY_TEXT} {literal(syntax.parameter_end)} /(?s:.+)/"
        )
        heads = dict.fromkeys(self._head(_ANY_NAME, is_string) for is_string in (True, False))
        head = rules.add("ANY_HEAD", " | ".join(heads))
        self.any_arguments = f"({head} {rules.add('ANY_VALUE', self._bare(ANY_TEXT))})*"

    def arguments(self, name: str, tool: Tool, parameters: Parameters) -> str:
        root, what = arguments_schema(tool), describe_parameters(tool)
        # A branch that no text can enter gets a bad schema compiled, and so refused.
        whole = self._rules.json(f"{name}_whole", root, what)
        required = _required(parameters, what)
        values = dict(parameters.listed)
        values |= {key: parameters.other for key in required if key not in values}
        sequence = []
        for index, (key, value) in enumerate(values.items()):
            if not re.fullmatch(PARAMETER_NAME, key):
                raise InvalidRequestError(
                    f"{what} has the property {reprlib.repr(key)}, "
                    "which this model's tool format cannot write in a tag"
                )
            rule = self._parameter(f"{name}_{index}", literal(key), value, root, what)
            sequence.append(rule if key in required else f"{rule}?")
        if parameters.other.types:
            others = f"({_ANY_NAME} & ~({' | '.join(map(literal, ['', *values]))}))"
            rule = self._parameter(f"{name}_other", others, parameters.other, root, what)
            sequence.append(f"{rule}*")
        return self._rules.add(name, f"{self._never} {whole} | {' '.join(sequence) or literal('')}")

    def _parameter(self, name: str, key: str, value: Value, root: Schema, what: str) -> str:
        rules, branches = self._rules, []
        others = value.types - {"string"} if value.bare_strings else value.types
        if value.bare_strings:
            text = self._bare(" | ".join(self._string(each) for each in value.bare_strings))
            if others and not self._syntax.marks_strings:
                text += f" & ~(({self._json_starts(others)}) {ANY_TEXT})"
            head = rules.add(f"{name.upper()}_STRING_HEAD", self._head(key, is_string=True))
            branches.append(f"{head} {rules.add(f'{name.upper()}_STRING', text)}")
        if others:
            schema = standing_alone(value.schema, root, what)
            if value.bare_strings:
                schema["type"] = sorted(others)
            rules.add(f"{name}_json", f"%json {json.dumps(prepare_schema(schema, what))}", what)
            head = rules.add(f"{name.upper()}_HEAD", self._head(key, is_string=False))
            branches.append(f"{head} {name}_json {literal(self._closing)}")
        self._check_size(what)
        return rules.add(name, " | ".join(branches) or self._never)

    def _head(self, key: str, is_string: bool) -> str:
        before, after = self._syntax.parameter_tag(is_string)
        before, after = "\n" + before, after + self._syntax.padding
        return f"{literal(before)} {key} {literal(after)}"

    def _bare(self, text: str) -> str:
        return f"(({text}) {literal(self._closing)}) & ~{self._overrun}"

    def _string(self, schema: Schema) -> str:
        least, most = schema.get("minLength", 0), schema.get("maxLength")
        if "const" not in schema and "enum" not in schema:
            return f"/(?s:.{{{least},{'' if most is None else most}}})/"
        texts = schema["enum"] if "enum" in schema else [schema["const"]]
        if "const" in schema:
            texts = [text for text in texts if text == schema["const"]]
        fitting = [
            literal(text)
            for text in texts
            if isinstance(text, str) and least <= len(text) <= (len(text) if most is None else most)
        ]
        return " | ".join(fitting) or self._never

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


def _required(parameters: Parameters, what: str) -> dict[str, None]:
    schema = parameters.schema
    found = next((word for word in _ABOUT_THE_WHOLE if schema and word in schema), None)
    if schema is None or found:
        raise InvalidRequestError(
            f"{what} has {found or 'anyOf, oneOf, allOf or $ref'} at its top level, which this "
            "model's tool format cannot enforce: list the arguments in properties"
        )
    names = schema.get("required")
    return dict.fromkeys(map(str, names if isinstance(names, list) else ()))
