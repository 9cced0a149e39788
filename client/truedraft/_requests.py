"""Turns a caller's arguments into protocol messages, refusing what the wire cannot carry.

Whatever depends on the model, such as lengths and roles, is left to the server.
"""

import uuid
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from truedraft._chat import encode_chat
from truedraft._errors import InvalidRequestError
from truedraft._options import ChatOptions, Options, check_keywords
from truedraft._values import (
    each,
    flag,
    int32,
    json_text,
    number,
    optional,
    text,
    uint32,
    uint64,
    wrong_type,
)
from truedraft.v1 import generation_pb2 as pb

_Check = Callable[[str, object], Any]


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
    return pb.GenerationOptions(
        **_checked(_FIELDS, options), constraint=_encode_constraint(options)
    )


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
    given = _checked(_FORMS, options)
    if len(given) > 1:
        raise InvalidRequestError(
            "give at most one of json_schema, json_object, regex and choices; "
            f"got {' and '.join(given)}"
        )
    strict = bool(optional(flag, "strict", options.get("strict")))
    # Other constraints are always enforced in full.
    return pb.Constraint(**given, strict=strict and "json_schema" in given) if given else None


def _checked(checks: Mapping[str, _Check], options: Mapping[str, Any]) -> dict[str, Any]:
    """The values to send, of the options that `checks` names."""
    values = {name: optional(check, name, options.get(name)) for name, check in checks.items()}
    return {name: value for name, value in values.items() if value is not None}


def _stop(name: str, value: object) -> list[str]:
    return [text(name, value)] if isinstance(value, str) else each(text, name, value)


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


_FIELDS: dict[str, _Check] = {
    "max_tokens": uint32,
    "min_tokens": uint32,
    "n": uint32,
    "temperature": number,
    "seed": uint64,
    "top_k": int32,
    "top_p": number,
    "min_p": number,
    "presence_penalty": number,
    "frequency_penalty": number,
    "repetition_penalty": number,
    "logit_bias": _logit_bias,
    "stop": _stop,
    "stop_token_ids": partial(each, uint32),
    "ignore_eos": flag,
    "skip_special_tokens": flag,
    "logprobs": uint32,
    "prompt_logprobs": uint32,
    "trace": flag,
    "width": uint32,
    "prediction": text,
    "cache_salt": text,
    "request_id": text,
}
_FORMS: dict[str, _Check] = {
    "json_schema": json_text,
    "json_object": lambda name, value: pb.JsonObject() if flag(name, value) else None,
    "regex": text,
    "choices": lambda name, value: pb.TextChoices(texts=each(text, name, value)),
}
