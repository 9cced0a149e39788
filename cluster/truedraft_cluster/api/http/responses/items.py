"""The items of which a conversation is made, and the chat messages that they add up to."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidateAs

from truedraft_cluster.api.http.body import Array, Fields, at_most, by_json_type, missing
from truedraft_cluster.api.http.messages.content import hidden_reasoning
from truedraft_cluster.api.http.openai import ContentPart, not_media
from truedraft_cluster.api.http.responses.tools import (
    Offer,
    Offers,
    custom_arguments,
    function_name,
    shown_offers,
)
from truedraft_cluster.api.http.streams import Json
from truedraft_cluster.protocol.limits import MAX_MESSAGES
from truedraft_cluster.protocol.request import Message, Picture, ToolCall, join_parts

ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "additional_tools": "at",
}
CALL_TEXTS = {"function_call": "arguments", "custom_tool_call": "input"}
"""For each type of call, the field that has what the model wrote."""
ITEM_BYTES = 128
"""Handling one item is about as much work as parsing this many bytes."""


@dataclass(frozen=True, slots=True)
class Item:
    """An item of input or of output. It is hashable, so that conversations can share it."""

    type: str
    id: str = ""
    parts: tuple[str | Picture, ...] = ()
    """A message's content, a tool's output, the reasoning, or a call's arguments or input."""
    role: str = "assistant"
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    tools: tuple[Offer, ...] = ()
    status: str = "completed"

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    def to_json(self, with_pictures: bool = False) -> Json:
        shown: Json = {"type": self.type, "id": self.id, "status": self.status}
        if self.type in CALL_TEXTS:
            shown |= {"call_id": self.call_id, "name": self.name, CALL_TEXTS[self.type]: self.text}
            return shown | {"namespace": self.namespace} if self.namespace else shown
        if self.type == "additional_tools":
            return shown | {"role": self.role, "tools": shown_offers(self.tools)}
        parts = [self.part_json(part, with_pictures) for part in self.parts]
        if self.type == "reasoning":
            return shown | {"summary": [], "content": parts}
        if self.type == "message":
            return shown | {"role": self.role, "content": parts}
        output = self.text if self.parts == (self.text,) else parts
        return shown | {"call_id": self.call_id, "output": output}

    def part_json(self, part: str | Picture, with_pictures: bool = False) -> Json:
        if isinstance(part, Picture):
            url = part.source if with_pictures else None
            return {"type": "input_image", "detail": part.detail, "image_url": url}
        if self.type == "reasoning":
            return {"type": "reasoning_text", "text": part}
        if self.role == "assistant":
            return {"type": "output_text", "text": part, "annotations": [], "logprobs": []}
        return {"type": "input_text", "text": part}


class _Part(ContentPart):
    UNSUPPORTED: ClassVar = ContentPart.UNSUPPORTED | {"file_id": ()}

    type: Annotated[  # type: ignore[assignment]
        Literal[
            "input_text",
            "input_image",
            "output_text",
            "refusal",
            "reasoning_text",
            "summary_text",
            "text",
            "image_url",
        ],
        BeforeValidator(not_media),
    ]


_Parts = Annotated[
    tuple[str | Picture, ...],
    by_json_type(
        {
            str: Annotated[str, AfterValidator(lambda text: (text,))],
            list: Annotated[
                Array[Annotated[str | Picture, ValidateAs(_Part, _Part.to_part)]],
                AfterValidator(tuple),
            ],
        }
    ),
]


class _Item(Fields):
    UNSUPPORTED: ClassVar = {"tool_calls": ([],), "reasoning_content": ("",)}

    type: (
        Literal[
            "message",
            "reasoning",
            "function_call",
            "function_call_output",
            "custom_tool_call",
            "custom_tool_call_output",
            "item_reference",
            "additional_tools",
        ]
        | None
    ) = None
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: _Parts | None = None
    summary: _Parts = ()
    encrypted_content: str = ""
    call_id: str = ""
    name: str | None = None
    namespace: str | None = None
    arguments: Any = ""
    input: str | None = None
    output: _Parts | None = None
    tools: Offers = Field(default_factory=list)

    def to_item(self) -> Item:
        is_reference = self.id and self.role is None and self.content is None
        match kind := self.type or ("item_reference" if is_reference else "message"):
            case "message":
                role = self._required("role")
                return Item(kind, self.id, self._required("content"), role)
            case "reasoning":
                return Item(kind, self.id, self._reasoning())
            case "function_call" | "custom_tool_call":
                text = self._required(CALL_TEXTS[kind])
                text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
                name, namespace = self._required("name"), self.namespace or None
                return Item(kind, self.id, (text,), "assistant", self.call_id, name, namespace)
            case "additional_tools":
                return Item(kind, self.id, role="developer", tools=tuple(self.tools))
            case "item_reference":
                return Item(kind, self._required("id"))
        return Item(kind, self.id, self._required("output"), "tool", self.call_id)

    def _reasoning(self) -> tuple[str, ...]:
        """Clients keep different fields, and may reflow a summary."""
        content = "".join(part for part in self.content or () if isinstance(part, str))
        summary = "\n\n".join(part for part in self.summary if isinstance(part, str))
        text = content or hidden_reasoning(self.encrypted_content) or summary
        return (text,) if text else ()

    def _required(self, name: str) -> Any:
        if (value := getattr(self, name)) is None:
            raise missing(name)
        return value


Input = Annotated[
    list[Item],
    by_json_type(
        {
            str: Annotated[
                str, AfterValidator(lambda text: [Item("message", "", (text,), "user")])
            ],
            list: Annotated[
                Array[Annotated[Item, ValidateAs(_Item, _Item.to_item)]], at_most(MAX_MESSAGES)
            ],
        }
    ),
]


def messages_of(items: Iterable[Item]) -> Iterator[tuple[int, Message]]:
    """Each message with the index of its first item.

    The items of one answer become one message again, as chat completions would have given it.
    """
    answer: list[Item] = []
    start = 0
    for index, item in enumerate(items):
        if item.type == "additional_tools" or (item.type == "reasoning" and not item.parts):
            continue
        if answer and (item.role != "assistant" or item.type == answer[-1].type == "message"):
            yield start, _answer(answer)
            answer = []
        if item.role == "assistant":
            start = start if answer else index
            answer.append(item)
        else:
            content = join_parts(item.parts)
            yield index, Message(item.role, content, tool_call_id=item.call_id or None)
    if answer:
        yield start, _answer(answer)


def _answer(items: Sequence[Item]) -> Message:
    return Message(
        "assistant",
        join_parts([part for item in items if item.type == "message" for part in item.parts]),
        reasoning="".join(item.text for item in items if item.type == "reasoning") or None,
        tool_calls=[_call(item) for item in items if item.type in CALL_TEXTS],
    )


def _call(item: Item) -> ToolCall:
    arguments = item.text if item.type == "function_call" else custom_arguments(item.text)
    return ToolCall(item.call_id, function_name(item.namespace, item.name), arguments)
