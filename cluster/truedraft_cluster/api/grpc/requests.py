"""Reads `truedraft.v1` requests, more strictly than protobuf does, into the front door's types.

A child process imports this module to check long requests, so it must stay quick to import.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar, overload

from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from truedraft.v1 import generation_pb2 as pb
from truedraft_cluster.protocol import request as own
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.json_input import parse_json, run_parser
from truedraft_cluster.protocol.limits import (
    MAX_BATCH,
    MAX_CHOICES,
    MAX_PROTO_FIELDS,
    MAX_PROTO_NUMBERS,
    check_range,
)
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS

# A field takes at least two bytes on the wire, so this many cannot have too many fields.
_SAFE_BYTES = 2 * MAX_PROTO_FIELDS
_FIELD_BYTES, _NUMBER_BYTES = 100, 8
_MESSAGES_TO_SEARCH = 10_000
_UNKNOWN = "has {}, which this server does not know: is the client newer?"
_TOOL_MODES: dict[int, own.ToolChoice] = {
    pb.TOOL_MODE_UNSPECIFIED: "auto",
    pb.TOOL_MODE_AUTO: "auto",
    pb.TOOL_MODE_NONE: "none",
    pb.TOOL_MODE_REQUIRED: "required",
}

_Message = TypeVar("_Message", bound=Message)
_Item = TypeVar("_Item")


def compact(kind: type[Message], wire: bytes) -> tuple[bytes, int]:
    """Returns bytes that are safe to decode, and about how much memory they then take.

    Given millions of tiny messages, protobuf would take a gigabyte and hold the GIL for a second,
    so a request that is long enough to have them is parsed in a child process first.
    """
    return run_parser(partial(_compact, kind), wire, "the request", len(wire) > _SAFE_BYTES)


def _compact(kind: type[Message], wire: bytes) -> tuple[bytes, int]:
    message = _from_bytes(kind, wire)
    fields = numbers = 0
    for part in _parts(message):
        for field, value in part.ListFields():
            if field.is_repeated and field.type in (field.TYPE_MESSAGE, field.TYPE_STRING):
                fields += len(value)
            else:
                fields += 1
                numbers += len(value) if field.is_repeated else 0
        if fields > MAX_PROTO_FIELDS:
            raise ValueError(f"has over {MAX_PROTO_FIELDS} fields and list items")
        if numbers > MAX_PROTO_NUMBERS:
            raise ValueError(f"has over {MAX_PROTO_NUMBERS} token ids")
    # Serializing drops the values that a later one overwrote, which the counts have not seen.
    wire = message.SerializeToString()
    message.DiscardUnknownFields()
    if len(wire) - message.ByteSize() > _SAFE_BYTES:  # They are too many to list.
        raise ValueError(_UNKNOWN.format("a field"))
    # Text is held by protobuf, and again once it has been read.
    return wire, 2 * len(wire) + _FIELD_BYTES * fields + _NUMBER_BYTES * numbers


def decode(kind: type[_Message], wire: bytes) -> _Message:
    return _refuse_unknown_fields(_parse(kind, wire))


def _parse(kind: type[_Message], wire: bytes) -> _Message:
    return run_parser(partial(_from_bytes, kind), wire, "the request", in_child=False)


def _from_bytes(kind: type[_Message], wire: bytes) -> _Message:
    try:
        return kind.FromString(wire)
    except DecodeError as error:
        raise ValueError(f"is malformed: {error}") from None


def _refuse_unknown_fields(message: _Message) -> _Message:
    """Protobuf passes over them, which would drop a newer client's options unnoticed."""
    whole = message.SerializeToString()
    message.DiscardUnknownFields()
    if message.ByteSize() == len(whole):
        return message
    parts = islice(_parts(message.FromString(whole)), _MESSAGES_TO_SEARCH)
    raise _unknown(next(filter(None, map(_unknown_field, parts)), "a field"))


def _unknown_field(message: Message) -> str | None:
    """Names the first unknown field of the message itself, not of those within it."""
    fields = UnknownFieldSet(message)
    return f"field {fields[0].field_number} of {message.DESCRIPTOR.name}" if len(fields) else None


def _unknown(what: str) -> InvalidRequestError:
    message = f"the request {_UNKNOWN.format(what)}"
    return InvalidRequestError(message, loggable=message)


def _parts(message: Message) -> Iterator[Message]:
    """The message, and then all the messages within it."""
    yield message
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for part in [value] if isinstance(value, Message) else value:
                yield from _parts(part)


class _Converted(Sequence[_Item], Generic[_Message, _Item]):
    """Converts items as they are read, so that a list that is too long is refused unread."""

    def __init__(self, convert: Callable[[_Message], _Item], messages: Sequence[_Message]) -> None:
        self._convert = convert
        self._messages = messages

    def __len__(self) -> int:
        return len(self._messages)

    @overload
    def __getitem__(self, index: int) -> _Item: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[_Item]: ...
    def __getitem__(self, index: int | slice) -> _Item | Sequence[_Item]:
        if isinstance(index, slice):
            return _Converted(self._convert, self._messages[index])
        return self._convert(self._messages[index])


def decode_generate(wire: bytes) -> own.GenerationRequest:
    return _request(decode(pb.GenerateRequest, wire))


def decode_generate_stream(wire: bytes) -> own.GenerationRequest:
    message = decode(pb.GenerateStreamRequest, wire)
    request = _request(message)
    return _resumed(request, message.resume) if message.HasField("resume") else request


def decode_batch(wire: bytes) -> list[own.GenerationRequest | InvalidRequestError]:
    batch = _parse(pb.GenerateBatchRequest, wire)
    if field := _unknown_field(batch):
        raise _unknown(field)
    if not 1 <= len(batch.requests) <= MAX_BATCH:
        raise InvalidRequestError(
            f"a batch must have from 1 to {MAX_BATCH} requests, not {len(batch.requests)}"
        )
    # A request with too many choices fails alone, so it must not count against the others.
    choices = sum(
        max(item.options.n, 1) for item in batch.requests if item.options.n <= MAX_CHOICES
    )
    if choices > MAX_BATCH:
        raise InvalidRequestError(f"a batch may ask for at most {MAX_BATCH} choices, not {choices}")
    return [_batch_item(item) for item in batch.requests]


def decode_tokenize(wire: bytes) -> tuple[str | own.Chat, bool]:
    """The prompt, and whether to add special tokens."""
    request = decode(pb.TokenizeRequest, wire)
    if request.WhichOneof("input") is None:
        raise InvalidRequestError("the request has nothing to tokenize: give text or chat")
    prompt = _chat(request.chat) if request.HasField("chat") else request.text
    return prompt, _field(request, "add_special_tokens", True)


def decode_detokenize(wire: bytes) -> tuple[Sequence[int], bool]:
    """The tokens, and whether to skip special ones."""
    request = decode(pb.DetokenizeRequest, wire)
    return request.token_ids, _field(request, "skip_special_tokens", True)


def _field(message: Message, name: str, unset: object = None) -> Any:
    return getattr(message, name) if message.HasField(name) else unset


def _batch_item(item: pb.GenerateRequest) -> own.GenerationRequest | InvalidRequestError:
    try:
        return _request(_refuse_unknown_fields(item))
    except InvalidRequestError as error:
        return error


def _request(request: pb.GenerateRequest | pb.GenerateStreamRequest) -> own.GenerationRequest:
    options = request.options
    return own.GenerationRequest(
        prompt=_prompt(request.prompt),
        max_tokens=_field(options, "max_tokens"),
        sampling={
            field.name: value
            for field, value in options.ListFields()
            if field.name in SAMPLING_OPTIONS
        },
        seed=_field(options, "seed"),
        ignore_eos=options.ignore_eos,
        trace=options.trace,
        logit_bias=options.logit_bias,
        min_tokens=_field(options, "min_tokens"),
        n=_field(options, "n", 1),
        stop=options.stop,
        stop_token_ids=options.stop_token_ids,
        skip_special_tokens=_field(options, "skip_special_tokens", True),
        logprobs=_field(options, "logprobs"),
        prompt_logprobs=_field(options, "prompt_logprobs"),
        constraint=_constraint(options.constraint) if options.HasField("constraint") else None,
        width=_field(options, "width"),
        prediction=_field(options, "prediction"),
        cache_salt=options.cache_salt,
        request_id=_field(options, "request_id"),
    )


def _resumed(request: own.GenerationRequest, resume: pb.Resume) -> own.GenerationRequest:
    check_range("n", request.n, 1, MAX_CHOICES)
    if len(resume.choices) != request.n:
        raise InvalidRequestError(f"resume has {len(resume.choices)} choices, and n is {request.n}")
    for name in ("seed", "max_tokens"):
        if getattr(request, name) not in (None, getattr(resume, name)):
            raise InvalidRequestError(f"resume.{name} differs from the {name} in the options")
    unfinished = [
        own.Progress(index, choice.token_ids, choice.digests)
        for index, choice in enumerate(resume.choices)
        if not choice.finished
    ]
    if not unfinished:
        raise InvalidRequestError("there is nothing to resume: every choice has finished")
    return replace(
        request,
        n=len(unfinished),
        seed=resume.seed,
        max_tokens=resume.max_tokens,
        resume=own.Resume(
            resume.prompt_token_ids, resume.system_fingerprint, resume.resume_key, unfinished
        ),
    )


def _prompt(prompt: pb.Prompt) -> own.Prompt:
    match prompt.WhichOneof("kind"):
        case "text":
            return prompt.text
        case "chat":
            return _chat(prompt.chat)
        case "tokens":
            return own.Tokens(prompt.tokens.ids)
        case _:
            raise InvalidRequestError("the request has no prompt: give text, chat or tokens")


def _constraint(constraint: pb.Constraint) -> own.Constraint:
    match constraint.WhichOneof("kind"):
        case "json_schema":
            return own.JsonSchema(constraint.json_schema, constraint.strict)
        case "json_object":
            return own.JsonObject()
        case "regex":
            return own.Regex(constraint.regex)
        case "choices":
            return own.OneOf(constraint.choices.texts)
        case _:
            raise InvalidRequestError(
                "the constraint is empty: give json_schema, json_object, regex or choices"
            )


def _chat(chat: pb.Chat) -> own.Chat:
    variables = parse_json(_field(chat, "template_kwargs_json", "{}"), "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise InvalidRequestError("chat_template_kwargs must be a JSON object")
    return own.Chat(
        messages=_Converted(_message, chat.messages),
        tools=_Converted(_tool, chat.tools),
        tool_choice=_tool_choice(chat.tool_choice),
        parallel_tool_calls=_field(chat, "parallel_tool_calls", True),
        template_kwargs=variables,
        reasoning_effort=_field(chat, "reasoning_effort"),
        reasoning_budget=_field(chat, "reasoning_budget"),
        continue_final_message=chat.continue_final_message,
        add_generation_prompt=_field(chat, "add_generation_prompt", True),
    )


def _message(message: pb.ChatMessage) -> own.Message:
    if message.parts and message.content:
        raise InvalidRequestError("a message has both content and parts: give only one of them")
    return own.Message(
        role=message.role,
        content=own.join_parts([*map(_part, message.parts)]) or message.content,
        name=_field(message, "name"),
        reasoning=_field(message, "reasoning"),
        tool_calls=_Converted(_tool_call, message.tool_calls),
        tool_call_id=_field(message, "tool_call_id"),
    )


def _part(part: pb.ContentPart) -> str | own.Picture:
    if not part.HasField("image"):
        return part.text
    image = part.image
    return own.Picture(image.url or image.data, image.detail or "auto")


def _tool_call(call: pb.ToolCall) -> own.ToolCall:
    return own.ToolCall(call.id, call.name, call.arguments_json)


def _tool(tool: pb.Tool) -> own.Tool:
    return own.Tool(
        tool.name, _field(tool, "description"), _field(tool, "parameters_json"), tool.strict
    )


def _tool_choice(choice: pb.ToolChoice) -> own.ToolChoice:
    if choice.HasField("name"):
        return own.NamedTool(choice.name)
    if choice.mode not in _TOOL_MODES:
        raise _unknown(f"the tool mode {choice.mode}")
    return _TOOL_MODES[choice.mode]
