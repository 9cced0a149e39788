"""Turns a conversation in OpenAI's dict shapes into a protocol message."""

from collections.abc import Collection, Mapping
from typing import Any

from truedraft._errors import InvalidRequestError
from truedraft._options import ChatOptions
from truedraft._values import each, flag, json_text, optional, record, text, wrong_type
from truedraft.v1 import generation_pb2 as pb

_TOOL_MODES = {
    "auto": pb.TOOL_MODE_AUTO,
    "none": pb.TOOL_MODE_NONE,
    "required": pb.TOOL_MODE_REQUIRED,
}
_MESSAGE_KEYS = ("content", "name", "reasoning_content", "reasoning", "tool_calls", "tool_call_id")
# What other clients and data sets keep in a conversation for their own use. No model sees it.
_NOTES = (
    *("annotations", "cache_control", "id", "metadata", "parsed", "parsed_arguments"),
    *("provider_specific_fields", "weight"),
)


def encode_chat(options: Mapping[str, Any]) -> pb.Chat | None:
    """None if the prompt is not a conversation."""
    if options.get("messages") is None:
        for name in ChatOptions.__annotations__:
            if options.get(name) is not None:
                raise InvalidRequestError(f"{name} needs messages, since it goes by the template")
        return None
    tools = options.get("tools")
    return pb.Chat(
        messages=each(_message, "messages", options["messages"]),
        tools=None if tools is None else each(_tool, "tools", tools),
        tool_choice=optional(_tool_choice, "tool_choice", options.get("tool_choice")),
        parallel_tool_calls=optional(
            flag, "parallel_tool_calls", options.get("parallel_tool_calls")
        ),
        template_kwargs_json=optional(
            json_text, "chat_template_kwargs", options.get("chat_template_kwargs")
        ),
    )


def _message(name: str, value: object) -> pb.ChatMessage:
    turn = _record(name, value, ["role"], _MESSAGE_KEYS)
    calls = each(_tool_call, f"{name}['tool_calls']", turn.get("tool_calls") or ())
    content = turn.get("content")
    if content is None and turn["role"] == "assistant":
        content = ""
    return pb.ChatMessage(
        role=text(f"{name}['role']", turn["role"]),
        content=_content(f"{name}['content']", content),
        name=_optional_text(name, turn, "name"),
        reasoning=_reasoning(name, turn),
        tool_calls=calls,
        tool_call_id=_optional_text(name, turn, "tool_call_id"),
    )


def _content(name: str, value: object) -> str:
    if isinstance(value, list | tuple):
        return "".join(each(_text_part, name, value))
    return text(name, value)


def _text_part(name: str, value: object) -> str:
    _check_type(name, value, "text", ": the server takes no images, video, audio or files")
    return text(f"{name}['text']", _record(name, value, ["type", "text"])["text"])


def _reasoning(name: str, turn: Mapping[str, Any]) -> str | None:
    """Servers differ on what they call it."""
    given = {_optional_text(name, turn, key) for key in ("reasoning_content", "reasoning")} - {None}
    if len(given) > 1:
        raise InvalidRequestError(f"{name} has a 'reasoning' unlike its 'reasoning_content'")
    return next(iter(given), None)


def _tool_call(name: str, value: object) -> pb.ToolCall:
    _check_type(name, value, "function")
    call = _record(name, value, ["id", "function"], ["type", "index"])
    inner = f"{name}['function']"
    function = _record(inner, call["function"], ["name", "arguments"])
    return pb.ToolCall(
        id=text(f"{name}['id']", call["id"]),
        name=text(f"{inner}['name']", function["name"]),
        arguments_json=json_text(f"{inner}['arguments']", function["arguments"]),
    )


def _tool(name: str, value: object) -> pb.Tool:
    inner = f"{name}['function']"
    function = _record(
        inner, _function(name, value), ["name"], ["description", "parameters", "strict"]
    )
    return pb.Tool(
        name=text(f"{inner}['name']", function["name"]),
        description=_optional_text(inner, function, "description"),
        parameters_json=optional(json_text, f"{inner}['parameters']", function.get("parameters")),
        strict=bool(optional(flag, f"{inner}['strict']", function.get("strict"))),
    )


def _tool_choice(name: str, value: object) -> pb.ToolChoice:
    if isinstance(value, str) and value in _TOOL_MODES:
        return pb.ToolChoice(mode=_TOOL_MODES[value])
    if not isinstance(value, Mapping):
        raise InvalidRequestError(
            f"{name} must be 'auto', 'none', 'required' or "
            f"{{'type': 'function', 'function': {{'name': NAME}}}}, not {value!r}"
        )
    inner = f"{name}['function']"
    function = _record(inner, _function(name, value), ["name"])
    return pb.ToolChoice(name=text(f"{inner}['name']", function["name"]))


def _function(name: str, value: object) -> object:
    _check_type(name, value, "function")
    return _record(name, value, ["function"], ["type"])["function"]


def _record(
    name: str, value: object, required: Collection[str], allowed: Collection[str] = ()
) -> Mapping[str, Any]:
    if isinstance(value, Mapping):
        value = {key: item for key, item in value.items() if key in required or key not in _NOTES}
    return record(name, value, required, allowed)


def _check_type(name: str, value: object, expected: str, cause: str = "") -> None:
    if not isinstance(value, Mapping):
        raise wrong_type(name, "a dict", value)
    if value.get("type", expected) != expected:
        raise InvalidRequestError(
            f"{name}['type'] must be {expected!r}, not {value['type']!r}{cause}"
        )


def _optional_text(name: str, values: Mapping[str, Any], key: str) -> str | None:
    return optional(text, f"{name}[{key!r}]", values.get(key))
