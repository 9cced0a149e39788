"""The tools of the Responses API, each of which the model sees as a function."""

import json
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidateAs

from truedraft_cluster.api.http.body import (
    Array,
    FieldError,
    Fields,
    SchemaText,
    at_most,
    by_json_type,
    missing,
)
from truedraft_cluster.api.http.streams import Json
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.limits import (
    MAX_GRAMMAR_CHARACTERS,
    MAX_NAME_CHARACTERS,
    MAX_TOOLS,
    check_size,
)
from truedraft_cluster.protocol.request import NamedTool, Tool, ToolChoice

# Agents offer these unasked, and work without them. No tool is ever deferred, so none needs a
# search. Any other built-in tool is there because the answer depends on it.
_LEFT_OUT = ("web_search", "image_generation", "tool_search")
_INPUT = "input"

_Name = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)]


@dataclass(frozen=True, slots=True)
class Offer:
    """A tool, or a namespace of tools, as the client declared it."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: str | None = None
    strict: bool = False
    syntax: str | None = None
    """Of the grammar that a custom tool's input follows."""
    definition: str = ""
    tools: tuple["Offer", ...] = ()

    @property
    def characters(self) -> int:
        texts = self.name, self.description or "", self.parameters or "", self.definition
        return sum(map(len, texts)) + sum(tool.characters for tool in self.tools)

    def to_json(self) -> Json:
        shown: Json = {"type": self.type, "name": self.name, "description": self.description}
        if self.type == "namespace":
            tools = [tool.to_json() for tool in self.tools]
            return shown | {"description": self.description or "", "tools": tools}
        if self.type == "function":
            parameters = self.parameters and partial(json.loads, self.parameters)
            return shown | {"parameters": parameters, "strict": self.strict}
        grammar = {"type": "grammar", "syntax": self.syntax, "definition": self.definition}
        return shown | {"format": grammar if self.syntax else {"type": "text"}}

    def to_tool(self, name: str, preface: str | None) -> Tool:
        texts, parameters = [preface, self.description], self.parameters
        if self.type == "custom":
            text = {"type": "string"}
            if self.syntax == "regex":
                text["pattern"] = f"^(?:{self.definition})$"
            elif self.syntax:
                texts.append(f"The {_INPUT} must follow this Lark grammar:\n{self.definition}")
            schema = {"type": "object", "properties": {_INPUT: text}, "required": [_INPUT]}
            parameters = json.dumps(schema, ensure_ascii=False)
        description = "\n\n".join(filter(None, texts)) or self.description
        return Tool(name, description, parameters, self.strict or self.syntax == "regex")


def function_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return json.dumps({_INPUT: text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """A model may misname the one argument. Anything else goes to the tool as it was written."""
    with suppress(ValueError, RecursionError):
        match list(json.loads(arguments).values()):
            case [str() as text]:
                return text
    return arguments


def _is_left_out(kind: str) -> bool:
    return kind.startswith(_LEFT_OUT)


class _Format(Fields):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    def to_grammar(self) -> tuple[str | None, str]:
        if self.type == "text":
            return None, ""
        if self.syntax is None or self.definition is None:
            raise missing("definition" if self.syntax else "syntax")
        return self.syntax, self.definition


class _Callable(Fields):
    UNSUPPORTED: ClassVar = dict.fromkeys(("function", "input_schema", "inputSchema", "schema"), ())

    type: Literal["function", "custom"]
    name: _Name
    description: str | None = None
    parameters: SchemaText | None = None
    strict: bool = False
    format: Annotated[tuple[str | None, str], ValidateAs(_Format, _Format.to_grammar)] = (None, "")

    def to_offer(self) -> Offer:
        if self.type == "custom":
            return Offer(self.type, self.name, self.description, None, False, *self.format)
        return Offer(self.type, self.name, self.description, self.parameters, self.strict)


def _without_settings(tool: object) -> object:
    """Refuses a built-in tool, or keeps only its type."""
    if not isinstance(tool, dict) or not isinstance(kind := tool.get("type"), str):
        return tool
    if kind in ("function", "custom", "namespace"):
        return tool
    if _is_left_out(kind) and tool.get("execution") != "client":
        return {"type": kind, "name": ""}
    raise FieldError(
        "must be 'function', 'custom' or 'namespace' (this server has no built-in tools)",
        "type",
        "unsupported_value",
        got=kind,
    )


class _Tool(_Callable):
    type: str  # type: ignore[assignment]
    tools: Annotated[
        Array[Annotated[Offer, ValidateAs(_Callable, _Callable.to_offer)]], at_most(MAX_TOOLS)
    ] = Field(default_factory=list)

    def to_offer(self) -> Offer:
        if self.type == "namespace":
            return Offer(self.type, self.name, self.description, tools=tuple(self.tools))
        return super().to_offer()


Offers = Annotated[
    Array[Annotated[Offer, ValidateAs(_Tool, _Tool.to_offer), BeforeValidator(_without_settings)]],
    at_most(MAX_TOOLS),
]


class _Reference(Fields):
    type: _Name
    name: _Name = ""
    namespace: _Name | None = None


class Choice(_Reference):
    """One tool to call, or those that are allowed."""

    type: Literal["function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Array[_Reference], at_most(MAX_TOOLS)] = Field(default_factory=list)

    def to_json(self) -> Json:
        if self.type != "allowed_tools":
            return {"type": self.type, "name": self.name}
        tools = [tool.model_dump(exclude_defaults=True) for tool in self.tools]
        return {"type": self.type, "mode": self.mode, "tools": tools}


Mode = Literal["auto", "none", "required"]
AnyChoice = Annotated[Mode | Choice, by_json_type({str: Mode, dict: Choice})]


@dataclass(frozen=True, slots=True)
class Function:
    """What a function that the model sees stands for."""

    tool: Tool
    offer: Offer
    namespace: str | None = None


def functions_of(offers: Sequence[Offer]) -> Iterator[Function]:
    """The limits cover tools that `tool_choice` hides too, since a response repeats them."""
    check_size("tools", range(sum(len(offer.tools) or 1 for offer in offers)), MAX_TOOLS)
    characters = range(sum(offer.characters for offer in offers))
    check_size("tools", characters, MAX_GRAMMAR_CHARACTERS, "characters")
    for offer in offers:
        if offer.type in ("function", "custom"):
            yield Function(offer.to_tool(offer.name, None), offer)
        for index, inner in enumerate(offer.tools):
            # A namespace is described once, before its first tool.
            is_described = offer.description and not index
            preface = f"{offer.name}: {offer.description}" if is_described else None
            tool = inner.to_tool(function_name(offer.name, inner.name), preface)
            yield Function(tool, inner, offer.name)


def shown_offers(offers: Iterable[Offer]) -> list[Json]:
    return [offer.to_json() for offer in offers if not _is_left_out(offer.type)]


def tool_warnings(offers: Iterable[Offer], functions: Iterable[Function]) -> list[str]:
    left_out = {
        kind: f"the built-in tool {kind} was left out, since this server cannot run it"
        for offer in offers
        for kind in _LEFT_OUT
        if offer.type.startswith(kind)
    }
    return [*left_out.values()] + [
        f"the Lark grammar of tool {each.tool.name} is shown to the model, and not enforced"
        for each in functions
        if each.offer.syntax == "lark"
    ]


def chosen(functions: Sequence[Function], choice: Mode | Choice) -> tuple[list[Tool], ToolChoice]:
    """The tools that the model sees, and the choice among them."""
    tools = [each.tool for each in functions]
    if isinstance(choice, str):
        return tools, choice
    if choice.type != "allowed_tools":
        first, *others = _named(functions, choice)
        if others:
            raise InvalidRequestError(
                f"tool_choice names {reprlib.repr(choice.name)}, which several namespaces have: "
                "give its namespace too",
                param="tool_choice",
            )
        return tools, NamedTool(first)
    wanted = (each for each in choice.tools if not _is_left_out(each.type))
    allowed = {name for each in wanted for name in _named(functions, each)}
    return [tool for tool in tools if tool.name in allowed], choice.mode


def _named(functions: Sequence[Function], wanted: _Reference) -> list[str]:
    if wanted.type == "namespace":
        found = [each for each in functions if each.namespace == wanted.name]
    else:
        name = function_name(wanted.namespace, wanted.name)
        found = [each for each in functions if each.tool.name == name]
        found = found or [each for each in functions if each.offer.name == name]
    if not found:
        raise InvalidRequestError(
            f"tool_choice names {reprlib.repr(wanted.name)}, which is not one of the tools",
            param="tool_choice",
        )
    return [each.tool.name for each in found]
