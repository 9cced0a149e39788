"""Turns a caller's arguments into protocol messages, refusing what the wire cannot carry.

Whatever depends on the model, such as lengths and roles, is left to the server. The requests come
first, and then conversations.
"""

import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from truedraft._errors import InvalidRequestError
from truedraft._options import ChatOptions, Options
from truedraft._pictures import picture_bytes
from truedraft._values import (
    CHECK_BY_FIELD_TYPE,
    check_keywords,
    each,
    flag,
    json_schema,
    json_text,
    number,
    optional,
    pydantic_schema,
    record,
    text,
    uint32,
    wrong_type,
)
from truedraft.v1 import generation_pb2 as pb

_Value = TypeVar("_Value")

_TOOL_MODES = {
    "auto": pb.TOOL_MODE_AUTO,
    "none": pb.TOOL_MODE_NONE,
    "required": pb.TOOL_MODE_REQUIRED,
}
_MESSAGE_KEYS = ("content", "name", "reasoning_content", "reasoning", "tool_calls", "tool_call_id")
# Other clients and data sets keep these in a conversation for their own use. No model sees them.
_IGNORED_KEYS = (
    *("annotations", "cache_control", "id", "metadata", "parsed", "parsed_arguments"),
    *("provider_specific_fields", "weight"),
)
# The options that go into the prompt or the constraint, and so have no field of their own name.
_ENCODED_APART = {
    *ChatOptions.__annotations__,
    *("token_ids", "json_schema", "json_object", "regex", "choices", "strict"),
}


def encode_request(
    method: str, prompt: str | None, options: Mapping[str, Any]
) -> pb.GenerateRequest:
    check_keywords(method, options, Options.__annotations__)
    return pb.GenerateRequest(
        prompt=_encode_prompt(prompt, options), options=encode_options(options)
    )


def encode_stream_request(request: pb.GenerateRequest) -> pb.GenerateStreamRequest:
    """Names the request here, so that it can be aborted before the server has said a word."""
    named = pb.GenerateStreamRequest(prompt=request.prompt, options=request.options)
    if not named.options.HasField("request_id"):
        named.options.request_id = uuid.uuid4().hex
    return named


def encode_options(options: Mapping[str, Any]) -> pb.GenerationOptions:
    fields = {
        name: _encode_option(name, value)
        for name, value in options.items()
        if value is not None and name not in _ENCODED_APART
    }
    return pb.GenerationOptions(**fields, constraint=_encode_constraint(options))


def encode_tokenize(
    prompt: str | None, add_special_tokens: bool, options: Mapping[str, Any]
) -> pb.TokenizeRequest:
    check_keywords("tokenize", options, ChatOptions.__annotations__)
    if (prompt is None) == (options.get("messages") is None):
        raise InvalidRequestError("give exactly one of prompt and messages")
    special = flag("add_special_tokens", add_special_tokens)
    if (chat := encode_chat(options)) is not None:
        return pb.TokenizeRequest(chat=chat, add_special_tokens=special)
    return pb.TokenizeRequest(text=text("prompt", prompt), add_special_tokens=special)


def encode_detokenize(token_ids: Iterable[int], skip_special_tokens: bool) -> pb.DetokenizeRequest:
    return pb.DetokenizeRequest(
        token_ids=each(uint32, "token_ids", token_ids),
        skip_special_tokens=flag("skip_special_tokens", skip_special_tokens),
    )


def encode_abort(request_id: str) -> pb.AbortRequest:
    return pb.AbortRequest(request_id=text("request_id", request_id))


def _encode_prompt(prompt: str | None, options: Mapping[str, Any]) -> pb.Prompt:
    token_ids = options.get("token_ids")
    forms = {"prompt": prompt, "messages": options.get("messages"), "token_ids": token_ids}
    given = [name for name, value in forms.items() if value is not None]
    if len(given) != 1:
        got = " and ".join(given) or "none"
        raise InvalidRequestError(f"give exactly one of prompt, messages and token_ids; got {got}")
    if (chat := encode_chat(options)) is not None:
        return pb.Prompt(chat=chat)
    if token_ids is not None:
        return pb.Prompt(tokens=pb.Tokens(ids=each(uint32, "token_ids", token_ids)))
    return pb.Prompt(text=text("prompt", prompt))


def _encode_constraint(options: Mapping[str, Any]) -> pb.Constraint | None:
    forms: dict[str, Any] = {
        "json_schema": optional(json_schema, "json_schema", options.get("json_schema")),
        "json_object": optional(_json_object, "json_object", options.get("json_object")),
        "regex": optional(text, "regex", options.get("regex")),
        "choices": optional(_choices, "choices", options.get("choices")),
    }
    given = {name: value for name, value in forms.items() if value is not None}
    if len(given) > 1:
        raise InvalidRequestError(
            "give at most one of json_schema, json_object, regex and choices; "
            f"got {' and '.join(given)}"
        )
    strict = bool(optional(flag, "strict", options.get("strict")))
    # Other constraints are always enforced in full.
    return pb.Constraint(**given, strict=strict and "json_schema" in given) if given else None


def _json_object(name: str, value: object) -> pb.JsonObject | None:
    return pb.JsonObject() if flag(name, value) else None


def _choices(name: str, value: object) -> pb.TextChoices:
    return pb.TextChoices(texts=each(text, name, value))


def _encode_option(name: str, value: object) -> Any:
    """Checks a value against the type of the option's field in `GenerationOptions`."""
    if name == "logit_bias":
        return _logit_bias(name, value)
    if name == "stop" and isinstance(value, str):
        return [text(name, value)]
    field = pb.GenerationOptions.DESCRIPTOR.fields_by_name[name]
    check = CHECK_BY_FIELD_TYPE[field.type]
    return each(check, name, value) if field.is_repeated else check(name, value)


def _logit_bias(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise wrong_type(name, "a dict from token ids to numbers", value)
    biases = {}
    for key, bias in value.items():
        in_digits = isinstance(key, str) and key.isdecimal() and len(key) <= 10
        token = uint32(f"a key of {name}", int(key) if in_digits else key)
        if token in biases:
            raise InvalidRequestError(f"{name} has token {token} twice")
        biases[token] = number(f"{name}[{key!r}]", bias)
    return biases


def encode_chat(options: Mapping[str, Any]) -> pb.Chat | None:
    """Encodes a conversation in OpenAI's dict shapes. Returns None if the prompt is not one."""
    if options.get("messages") is None:
        for name in ChatOptions.__annotations__:
            if options.get(name) is not None:
                raise InvalidRequestError(f"{name} needs messages, since it goes by the template")
        return None

    def option(check: Callable[[str, object], _Value], name: str) -> _Value | None:
        return optional(check, name, options.get(name))

    return pb.Chat(
        messages=each(_message, "messages", options["messages"]),
        tools=option(partial(each, _tool), "tools"),
        tool_choice=option(_tool_choice, "tool_choice"),
        parallel_tool_calls=option(flag, "parallel_tool_calls"),
        template_kwargs_json=option(json_text, "chat_template_kwargs"),
        reasoning_effort=option(text, "reasoning_effort"),
        reasoning_budget=option(uint32, "reasoning_budget"),
        continue_final_message=bool(option(flag, "continue_final_message")),
        add_generation_prompt=option(flag, "add_generation_prompt"),
    )


def _message(name: str, value: object) -> pb.ChatMessage:
    turn = _chat_record(name, value, ["role"], _MESSAGE_KEYS)
    calls = each(_tool_call, f"{name}['tool_calls']", turn.get("tool_calls") or ())
    content = turn.get("content")
    if content is None and turn["role"] == "assistant":
        content = ""
    parts = _parts(f"{name}['content']", content)
    has_image = any(part.HasField("image") for part in parts)
    return pb.ChatMessage(
        role=text(f"{name}['role']", turn["role"]),
        content="" if has_image else "".join(part.text for part in parts),
        parts=parts if has_image else None,
        name=_optional_text(name, turn, "name"),
        reasoning=_reasoning(name, turn),
        tool_calls=calls,
        tool_call_id=_optional_text(name, turn, "tool_call_id"),
    )


def _parts(name: str, value: object) -> list[pb.ContentPart]:
    if isinstance(value, list | tuple):
        return each(_part, name, value)
    return [pb.ContentPart(text=text(name, value))]


def _part(name: str, value: object) -> pb.ContentPart:
    if isinstance(value, str):
        return pb.ContentPart(text=text(name, value))
    if not isinstance(value, Mapping):
        return pb.ContentPart(image=_image(name, value))
    if (kind := value.get("type")) in ("image", "image_url"):
        part = _chat_record(name, value, ["type", kind], ["detail"])
        name, source, detail = f"{name}[{kind!r}]", part[kind], part.get("detail")
        if isinstance(source, Mapping):
            inner = _chat_record(name, source, ["url"], ["detail"])
            source, detail = inner["url"], inner.get("detail") or detail
        return pb.ContentPart(image=_image(name, source, detail))
    _check_type(name, value, "text", ", 'image_url' or 'image'")
    said = _chat_record(name, value, ["type", "text"])["text"]
    return pb.ContentPart(text=text(f"{name}['text']", said))


def _image(name: str, source: object, detail: object = None) -> pb.Image:
    """A string is never a path, so that messages from elsewhere cannot name local files."""
    level = optional(text, f"the detail of {name}", detail) or ""
    if isinstance(source, str):
        return pb.Image(url=text(name, source), detail=level)
    return pb.Image(data=picture_bytes(name, source), detail=level)


def _reasoning(name: str, turn: Mapping[str, Any]) -> str | None:
    """Servers differ on whether they call it `reasoning` or `reasoning_content`."""
    given = {_optional_text(name, turn, key) for key in ("reasoning_content", "reasoning")} - {None}
    if len(given) > 1:
        raise InvalidRequestError(f"{name} has a 'reasoning' unlike its 'reasoning_content'")
    return next(iter(given), None)


def _tool_call(name: str, value: object) -> pb.ToolCall:
    _check_type(name, value, "function")
    call = _chat_record(name, value, ["id", "function"], ["type", "index"])
    inner = f"{name}['function']"
    function = _chat_record(inner, call["function"], ["name", "arguments"])
    return pb.ToolCall(
        id=text(f"{name}['id']", call["id"]),
        name=text(f"{inner}['name']", function["name"]),
        arguments_json=json_text(f"{inner}['arguments']", function["arguments"]),
    )


def _tool(name: str, value: object) -> pb.Tool:
    if isinstance(value, type) and (schema := pydantic_schema(name, value)):
        # The schema of a class that refers to itself has the class among its definitions.
        own = schema.get("$defs", {}).get(value.__name__, schema)
        named = {"name": value.__name__, "description": own.get("description")}
        value = {"function": named | {"parameters": schema}}
    inner = f"{name}['function']"
    function = _chat_record(
        inner, _function(name, value), ["name"], ["description", "parameters", "strict"]
    )
    return pb.Tool(
        name=text(f"{inner}['name']", function["name"]),
        description=_optional_text(inner, function, "description"),
        parameters_json=optional(json_schema, f"{inner}['parameters']", function.get("parameters")),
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
    function = _chat_record(inner, _function(name, value), ["name"])
    return pb.ToolChoice(name=text(f"{inner}['name']", function["name"]))


def _function(name: str, value: object) -> object:
    _check_type(name, value, "function")
    return _chat_record(name, value, ["function"], ["type"])["function"]


def _chat_record(
    name: str, value: object, required: Collection[str], allowed: Collection[str] = ()
) -> Mapping[str, Any]:
    if isinstance(value, Mapping):
        value = {
            key: item for key, item in value.items() if key in required or key not in _IGNORED_KEYS
        }
    return record(name, value, required, allowed)


def _check_type(name: str, value: object, expected: str, others: str = "") -> None:
    if not isinstance(value, Mapping):
        raise wrong_type(name, "a dict", value)
    if value.get("type", expected) != expected:
        raise InvalidRequestError(
            f"{name}['type'] must be {expected!r}{others}, not {value['type']!r}"
        )


def _optional_text(name: str, values: Mapping[str, Any], key: str) -> str | None:
    return optional(text, f"{name}[{key!r}]", values.get(key))
