"""Turns Anthropic's content blocks into the messages of a chat."""

import base64
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, PlainValidator, ValidateAs, ValidationInfo

from truedraft_cluster.api.http.body import (
    Array,
    FieldError,
    Fields,
    Unsupported,
    by_json_type,
    missing,
    wrong_type,
)
from truedraft_cluster.frontend.template_messages import BILLING_HEADER
from truedraft_cluster.protocol.request import Message, Picture, ToolCall, join_parts

_SIGNATURE_START = b"truedraft reasoning, version 1\n"
_PARTS = (str, Picture)
_JsonObject = Annotated[dict[str, object], by_json_type({dict: Any})]


def signature(hidden: str) -> str:
    """Clients send it back unchanged, so it can carry the reasoning that they did not want."""
    return base64.b64encode(_SIGNATURE_START + hidden.encode()).decode()


def hidden_reasoning(signed: str) -> str:
    """Another server's signature holds nothing that can be read here."""
    with suppress(ValueError):
        if (data := base64.b64decode(signed)).startswith(_SIGNATURE_START):
            return data.removeprefix(_SIGNATURE_START).decode()
    return ""


@dataclass(frozen=True, slots=True)
class _Thought:
    text: str


_Piece = str | Picture | _Thought | ToolCall | Message
"""A `Message` is a tool's result."""


class _Block(Fields):
    type: str

    def pieces(self) -> Sequence[_Piece]:
        return ()


def _by_type(models: Mapping[str, type[_Block]], advice: str = "") -> PlainValidator:
    """A union. The `type` picks the member, so an error is about that member alone."""
    expected = " or ".join(", ".join(map(repr, models)).rsplit(", ", 1))

    def validate(value: object, info: ValidationInfo) -> Sequence[_Piece]:
        if not isinstance(value, dict):
            raise wrong_type(value, "an object")
        if (kind := value.get("type")) is None:
            raise missing("type")
        if not (isinstance(kind, str) and kind in models):
            raise FieldError(f"must be {expected}{advice}", "type", got=kind)
        return models[kind].model_validate(value, context=info.context).pieces()

    return PlainValidator(validate)


def _blocks(models: Mapping[str, type[_Block]]) -> PlainValidator:
    """A string, or an array of these blocks."""
    block: Any = Annotated[Any, _by_type(models)]
    return by_json_type(
        {
            str: Annotated[str, AfterValidator(lambda text: [text])],
            list: Annotated[Array[block], AfterValidator(lambda lists: [*chain(*lists)])],
        }
    )


class _Text(_Block):
    text: str

    def pieces(self) -> Sequence[_Piece]:
        return [self.text]


class _Base64Source(_Block):
    data: str
    media_type: str = ""

    def pieces(self) -> Sequence[_Piece]:
        return [Picture(self.data)]


class _UrlSource(_Block):
    url: str

    def pieces(self) -> Sequence[_Piece]:
        return [Picture(self.url)]


class _Image(_Block):
    source: Annotated[list[Picture], _by_type({"base64": _Base64Source, "url": _UrlSource})]

    def pieces(self) -> Sequence[_Piece]:
        return self.source


class _TextSource(_Base64Source):
    def pieces(self) -> Sequence[_Piece]:
        return [self.data]


class _ContentSource(_Block):
    content: Annotated[list[str | Picture], _blocks({"text": _Text, "image": _Image})]

    def pieces(self) -> Sequence[_Piece]:
        """The blocks of a document are its passages."""
        return [piece for part in self.content for piece in ("\n", part)][1:]


def _document(body: Sequence[_Piece], **labels: str | None) -> Sequence[_Piece]:
    head = "".join(f"<{name}>{text}</{name}>\n" for name, text in labels.items() if text)
    return [f"<document>\n{head}", *body, "\n</document>\n"]


class _Document(_Block):
    UNSUPPORTED: ClassVar[Unsupported] = {"citations": ({"enabled": False}, {})}

    source: Annotated[
        list[str | Picture],
        _by_type({"text": _TextSource, "content": _ContentSource}, " (send a PDF as its text)"),
    ]
    title: str | None = None
    context: str | None = None

    def pieces(self) -> Sequence[_Piece]:
        return _document(self.source, title=self.title, context=self.context)


class _SearchResult(_ContentSource):
    UNSUPPORTED: ClassVar[Unsupported] = _Document.UNSUPPORTED

    source: str
    title: str

    def pieces(self) -> Sequence[_Piece]:
        return _document(super().pieces(), title=self.title, source=self.source)


class _ToolReference(_Block):
    tool_name: str

    def pieces(self) -> Sequence[_Piece]:
        return [f"The tool {self.tool_name} is available.\n"]


class _Thinking(_Block):
    thinking: str = ""
    signature: str = ""

    def pieces(self) -> Sequence[_Piece]:
        return [_Thought(self.thinking or hidden_reasoning(self.signature))]


class _ToolUse(_Block):
    id: str
    name: str
    input: _JsonObject = Field(default_factory=dict)

    def pieces(self) -> Sequence[_Piece]:
        return [ToolCall(self.id, self.name, json.dumps(self.input, ensure_ascii=False))]


_SHOWN = {"text": _Text, "image": _Image, "document": _Document, "search_result": _SearchResult}


class _ToolResult(_Block):
    tool_use_id: str
    content: Annotated[
        Sequence[str | Picture], _blocks(_SHOWN | {"tool_reference": _ToolReference})
    ] = ()
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def pieces(self) -> Sequence[_Piece]:
        parts = [*self.content]
        # Chat templates have no place for the flag, so the text must say it.
        says_so = parts and isinstance(parts[0], str) and parts[0][:5].lower() == "error"
        if (self.is_error or self.status == "failed") and not says_so:
            parts.insert(0, "Error: ")
        return [Message("tool", join_parts(parts), tool_call_id=self.tool_use_id)]


_BLOCKS = _SHOWN | {
    "tool_use": _ToolUse,
    "tool_result": _ToolResult,
    "thinking": _Thinking,
    "redacted_thinking": _Block,  # Only the server that wrote it can read it.
}
_ONLY_IN = {
    ToolCall: ("tool_use", "assistant"),
    _Thought: ("thinking", "assistant"),
    Message: ("tool_result", "user"),
}


class Effort(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


@dataclass(frozen=True, slots=True)
class Turn:
    """One of the client's messages."""

    role: str
    messages: Sequence[Message]
    effort: str | None
    is_fleeting: bool
    """Whether it is shown only until the user's next message."""


class _Message(Fields):
    UNSUPPORTED: ClassVar[Unsupported] = {"tool_calls": ([],), "tool_call_id": ()}

    role: Literal["user", "assistant", "system"]
    content: Annotated[Sequence[_Piece], _blocks(_BLOCKS)] | None = None
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: Effort | None = None

    def to_turn(self) -> Turn:
        if self.content is None and self.role == "user":
            raise missing("content")
        pieces = self.content or ()
        for kind, (name, role) in _ONLY_IN.items():
            if role != self.role and any(isinstance(piece, kind) for piece in pieces):
                raise FieldError(f"has a {name} block, which needs the role {role}", "content")
        messages = [piece for piece in pieces if isinstance(piece, Message)]
        said = Message(self.role, join_parts([p for p in pieces if isinstance(p, _PARTS)]))
        if self.role == "assistant":
            reasoning = "".join(piece.text for piece in pieces if isinstance(piece, _Thought))
            calls = [piece for piece in pieces if isinstance(piece, ToolCall)]
            said = replace(said, reasoning=reasoning or None, tool_calls=calls)
        # Results come first, since templates look for them just after their calls.
        if said.content or not (messages or self.role == "system"):
            messages.append(said)
        effort = self.output_config.effort if self.output_config else None
        return Turn(self.role, messages, effort, self.clear_at != "never")


Turns = Array[Annotated[Turn, ValidateAs(_Message, _Message.to_turn)]]


def _system_text(blocks: Sequence[str]) -> str:
    """The billing line is dropped later, and only the end of its block may say where it ends."""
    return "".join(text + "\n" * text.startswith(BILLING_HEADER) for text in blocks)


SystemPrompt = Annotated[str, _blocks({"text": _Text}), AfterValidator(_system_text)]


def conversation(system: str, turns: Sequence[Turn]) -> list[tuple[str, Message]]:
    """The messages of the chat, each with its path in the body."""
    placed = [("system", Message("system", system))] if system else []
    asked = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    for index, turn in enumerate(turns):
        if not (turn.is_fleeting and index < asked):
            placed += ((f"messages[{index}]", message) for message in turn.messages)
    joined = []
    for role, group in groupby(placed, lambda pair: pair[1].role):
        run = list(group)
        joined += [(run[0][0], _answer([m for _, m in run]))] if role == "assistant" else run
    return joined


def _answer(messages: Sequence[Message]) -> Message:
    """Neighbours are one turn, as when a client appends the rest of a message that it began."""
    contents = ([m.content] if isinstance(m.content, str) else m.content for m in messages)
    return Message(
        "assistant",
        join_parts([*chain(*contents)]),
        reasoning="".join(message.reasoning or "" for message in messages) or None,
        tool_calls=[call for message in messages for call in message.tool_calls],
    )
