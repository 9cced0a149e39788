"""Checks a chat's tools, and works out which calls it allows and how their arguments are read."""

import re
import reprlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from truedraft_cluster.config import ToolFormat
from truedraft_cluster.protocol.errors import InvalidRequestError, blaming
from truedraft_cluster.protocol.json_input import parse_json
from truedraft_cluster.protocol.limits import MAX_GRAMMAR_CHARACTERS, MAX_NAME_CHARACTERS, MAX_TOOLS
from truedraft_cluster.protocol.request import Chat, NamedTool, Tool
from truedraft_cluster.structured.json_schema.document import KINDS
from truedraft_cluster.structured.json_schema.forms import Form, Schema
from truedraft_cluster.structured.json_schema.merge import read_schema
from truedraft_cluster.structured.syntax import (
    SYNTAXES,
    TO_SELF,
    TO_USER,
    JsonSyntax,
    LiteralSyntax,
    Syntax,
)

TOOL_SCHEMA = "the parameter schema of tool"
TOOL_NAME = re.compile(r"[\w.:/-]+")
_END_OF_VALUE = re.compile("parameter>|arg_value>")
_LONGEST_BOUND = 64
"""For a string without quotes. Counting far towards an end tag exhausts llguidance's lexer."""


@dataclass(frozen=True, slots=True)
class Value:
    """What a schema says of one argument, for formats that write strings without quotes."""

    types: frozenset[str] = frozenset(KINDS)
    is_bare: bool = True
    """False if a grammar can hold its strings only in quotes."""


@dataclass(frozen=True, slots=True)
class Parameters:
    listed: Mapping[str, Value] = field(default_factory=dict)
    other: Value = Value()


def _read_parameters(schema: Schema) -> Parameters:
    """A name is read in one way, whichever of the schema's alternatives a call follows."""
    by_name: defaultdict[str | None, set[int]] = defaultdict(set)
    for form in schema.values[schema.root]:
        by_name[None].update(form.unlisted)
        for name, index in form.properties.items():
            by_name[name].add(index)
    known = {
        index: _value_of(schema.values[index]) for index in set[int]().union(*by_name.values())
    }

    def joined(indices: set[int]) -> Value:
        types = frozenset[str]().union(*(known[index].types for index in indices))
        return Value(types, all(known[index].is_bare for index in indices)) if types else Value()

    listed = {name: joined(indices) for name, indices in by_name.items() if name is not None}
    return Parameters(listed, joined(by_name[None]))


def _value_of(forms: Sequence[Form]) -> Value:
    is_bare = all(_may_be_bare(form) for form in forms if form.kind == "string")
    return Value(frozenset(form.kind for form in forms), is_bare)


def _may_be_bare(form: Form) -> bool:
    if form.enum is not None:
        return not any(_END_OF_VALUE.search(str(text)) for text in form.enum)
    return max(form.least, form.most or 0) <= _LONGEST_BOUND and not (
        form.patterns or form.keywords
    )


@dataclass(frozen=True, slots=True)
class Calls:
    """The tool calls that a reply may make."""

    syntax: Syntax
    tools: tuple[Tool, ...]
    """Those that may be called."""
    required: bool
    parallel: bool
    guided: bool
    """Whether a grammar holds the calls to the syntax."""
    tagged: bool = True
    """False for the format `none`, which has no marker."""
    parameters: Mapping[str, Parameters] = field(default_factory=dict)
    """By tool, for a `TagSyntax`."""

    @property
    def are_taught(self) -> bool:
        return isinstance(self.syntax, JsonSyntax) and self.syntax.is_taught

    @property
    def follow_prompt(self) -> bool:
        return isinstance(self.syntax, JsonSyntax) and self.syntax.follows_prompt

    def enforces_schema(self, tool: Tool) -> bool:
        """Whether a grammar makes the tool's arguments fit its schema."""
        return self.required or tool.strict or self.are_taught


def allowed_calls(chat: Chat, tool_format: ToolFormat, constrained: bool) -> Calls | None:
    check_tools(chat.tools)
    tools, choice = tuple(chat.tools), chat.tool_choice
    parallel = chat.parallel_tool_calls
    if isinstance(choice, NamedTool):
        tools, parallel = tuple(tool for tool in tools if tool.name == choice.name), False
        if not tools:
            raise InvalidRequestError(
                f"tool_choice names {reprlib.repr(choice.name)}, which is not one of the tools",
                param="tool_choice",
            )
    elif choice == "required" and not tools:
        raise InvalidRequestError(
            "tool_choice is required, but there are no tools", param="tool_choice"
        )
    if not tools or choice == "none":
        return None
    required = choice != "auto"
    if tool_format == "none" and not required:
        raise InvalidRequestError(
            "tool_choice auto needs a tool call format, and the server has --tool-format none: "
            "set tool_choice to required, none or the name of a tool",
            param="tool_choice",
        )
    guided = required or constrained or not parallel or any(tool.strict for tool in tools)
    syntax = SYNTAXES[tool_format]
    if isinstance(syntax, JsonSyntax):
        guided |= syntax.is_taught
        return Calls(syntax, tools, required, parallel, guided, tagged=tool_format != "none")
    if isinstance(syntax, LiteralSyntax):
        return Calls(syntax, tools, required, parallel, guided)
    parameters = {tool.name: _parameters(tool) for tool in tools}
    for name in (TO_SELF, TO_USER):
        if syntax.addressed and name in parameters:
            raise InvalidRequestError(
                f"a tool cannot be named {name}: this model addresses other messages to that name",
                param="tools",
            )
    return Calls(syntax, tools, required, parallel, guided, parameters=parameters)


def check_tool_count(tools: Sequence[Tool]) -> None:
    if len(tools) > MAX_TOOLS:
        raise InvalidRequestError(
            f"there are {len(tools)} tools, and the limit is {MAX_TOOLS}", param="tools"
        )


def check_tools(tools: Sequence[Tool]) -> None:
    check_tool_count(tools)
    size = sum(len(t.name) + len(t.description or "") + len(t.parameters or "") for t in tools)
    if size > MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequestError(
            f"the tools have {size} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}",
            param="tools",
        )
    names: set[str] = set()
    for index, tool in enumerate(tools):
        if len(tool.name) > MAX_NAME_CHARACTERS or not TOOL_NAME.fullmatch(tool.name):
            raise InvalidRequestError(
                f"tools[{index}] has the name {reprlib.repr(tool.name)}: a name is 1 to "
                f"{MAX_NAME_CHARACTERS} letters, digits or any of _ - . : /",
                param=f"tools[{index}].name",
            )
        if tool.name in names:
            raise InvalidRequestError(
                f"tools[{index}] repeats the name {tool.name!r}", param=f"tools[{index}].name"
            )
        names.add(tool.name)
        with blaming(f"tools[{index}].parameters"):
            _parse(tool)


def arguments_schema(tool: Tool) -> Schema:
    """A schema that only objects fit."""
    size = len(tool.parameters or "")
    return read_schema(_parse(tool), describe_parameters(tool), size, of_arguments=True)


def _parameters(tool: Tool) -> Parameters:
    try:
        return _read_parameters(arguments_schema(tool))
    except InvalidRequestError:
        # Only a grammar must refuse the schema.
        return Parameters()


def _parse(tool: Tool) -> dict[str, object]:
    what = describe_parameters(tool)
    schema = {} if tool.parameters is None else parse_json(tool.parameters, what)
    if isinstance(schema, dict):
        kind = schema.get("type")
        if kind in ("object", None) or (isinstance(kind, list) and "object" in kind):
            return schema
    raise InvalidRequestError(f"{what} must be a JSON object, and its type must be object")


def describe_parameters(tool: Tool) -> str:
    return f"{TOOL_SCHEMA} {tool.name}"
