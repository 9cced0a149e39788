"""Turns a caller's arguments into protocol messages, refusing what the wire cannot carry.

Whatever depends on the model, such as lengths and roles, is left to the server.
"""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real

from truedraft._errors import InvalidRequestError
from truedraft.v1 import generation_pb2 as pb

Messages = Iterable[Mapping[str, str]]

# A year. gRPC overflows on far larger deadlines, and takes them to have passed.
_MAX_TIMEOUT_SECONDS = 365 * 24 * 3600


def encode_prompt(
    prompt: str | None, messages: Messages | None, token_ids: Iterable[int] | None
) -> pb.Prompt:
    forms = {"prompt": prompt, "messages": messages, "token_ids": token_ids}
    given = [name for name, value in forms.items() if value is not None]
    if len(given) != 1:
        got = " and ".join(given) or "none"
        raise InvalidRequestError(f"give exactly one of prompt, messages and token_ids; got {got}")
    if messages is not None:
        turns = [_message(name, turn) for name, turn in _items("messages", messages)]
        return pb.Prompt(chat=pb.Chat(messages=turns))
    if token_ids is not None:
        ids = [_unsigned(name, token, bits=32) for name, token in _items("token_ids", token_ids)]
        return pb.Prompt(tokens=pb.Tokens(ids=ids))
    return pb.Prompt(text=_text("prompt", prompt))


def encode_options(
    max_tokens: int | None,
    temperature: float | None,
    seed: int | None,
    ignore_eos: bool,
    trace: bool,
) -> pb.GenerationOptions:
    return pb.GenerationOptions(
        max_tokens=None if max_tokens is None else _unsigned("max_tokens", max_tokens, bits=32),
        temperature=None if temperature is None else _number("temperature", temperature),
        seed=None if seed is None else _unsigned("seed", seed, bits=64),
        ignore_eos=_flag("ignore_eos", ignore_eos),
        trace=_flag("trace", trace),
    )


def encode_timeout(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    seconds = _number("timeout", timeout)
    if not seconds >= 0:
        raise InvalidRequestError(f"timeout must be 0 or more seconds, not {seconds}")
    return min(seconds, _MAX_TIMEOUT_SECONDS)


def _items(name: str, value: object) -> list[tuple[str, object]]:
    if isinstance(value, str | bytes | Mapping | set) or not isinstance(value, Iterable):
        raise _wrong_type(name, "a list", value)
    return [(f"{name}[{index}]", item) for index, item in enumerate(value)]


def _message(name: str, value: object) -> pb.ChatMessage:
    if not isinstance(value, Mapping):
        raise _wrong_type(name, "a dict with 'role' and 'content'", value)
    if value.keys() != {"role", "content"}:
        raise InvalidRequestError(
            f"{name} must have exactly the keys 'role' and 'content', not {list(value)}"
        )
    return pb.ChatMessage(
        role=_text(f"{name}['role']", value["role"]),
        content=_text(f"{name}['content']", value["content"]),
    )


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise _wrong_type(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"{name} is not valid Unicode: character {error.start} is the lone surrogate "
            f"U+{ord(value[error.start]):04X}"
        ) from None
    return value


def _unsigned(name: str, value: object, bits: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise _wrong_type(name, "an integer", value)
    if int(value) < 0:
        raise InvalidRequestError(f"{name} must not be negative, but is {value}")
    if int(value) >= 2**bits:
        raise InvalidRequestError(f"{name} must be below 2**{bits}, but is {value}")
    return int(value)


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise _wrong_type(name, "a number", value)
    try:
        return float(value)
    except OverflowError:
        raise InvalidRequestError(f"{name} is too large for a float") from None


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _wrong_type(name, "True or False", value)
    return value


def _wrong_type(name: str, expected: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {expected}, not {type(value).__name__}")
