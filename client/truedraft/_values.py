"""The checks of a caller's single values."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor

from truedraft._errors import InvalidRequestError

_Value = TypeVar("_Value")

# A year. gRPC overflows on far larger deadlines, and takes them to have passed.
_MAX_SECONDS = 365 * 24 * 3600


def check_keywords(method: str, given: Mapping[str, object], known: Mapping[str, object]) -> None:
    """Raises the `TypeError` that Python would if the method listed its keywords."""
    for keyword in given:
        if keyword not in known:
            raise TypeError(f"{method}() got an unexpected keyword argument {keyword!r}")


# Each check below takes the argument's name, for its error, and returns the value to send.


def optional(check: Callable[[str, object], _Value], name: str, value: object) -> _Value | None:
    return None if value is None else check(name, value)


def each(check: Callable[[str, object], _Value], name: str, value: object) -> list[_Value]:
    return [check(f"{name}[{index}]", item) for index, item in enumerate(ordered(name, value))]


def ordered(name: str, value: object) -> Iterable[object]:
    is_table = hasattr(type(value), "columns")  # A data frame yields the names of its columns.
    is_no_list = is_table or isinstance(value, str | bytes | Mapping | set)
    if is_no_list or not isinstance(value, Iterable):
        raise wrong_type(name, "a list", value)
    return value


def record(
    name: str, value: object, required: Collection[str], allowed: Collection[str] = ()
) -> Mapping[str, Any]:
    """Checks that a dict has only known keys. An unknown key is allowed if its value is None."""
    if not isinstance(value, Mapping):
        raise wrong_type(name, "a dict", value)
    for key in required:
        if key not in value:
            raise InvalidRequestError(f"{name} lacks the key {key!r}")
    for key, item in value.items():
        if key not in required and key not in allowed and item is not None:
            known = ", ".join([*required, *allowed])
            raise InvalidRequestError(f"{name} has the unknown key {key!r}; it takes {known}")
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"{name} is not valid Unicode: character {error.start} is the lone surrogate "
            f"U+{ord(value[error.start]):04X}"
        ) from None
    return value


def json_text(name: str, value: object) -> str:
    """A dict as JSON. Text is taken to be JSON already, and left for the server to check."""
    if isinstance(value, Mapping):
        try:
            value = json.dumps(dict(value), ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{name} cannot be written as JSON: {error}") from None
    elif not isinstance(value, str):
        raise wrong_type(name, "a dict or JSON text", value)
    return text(name, value)


def json_schema(name: str, value: object) -> str:
    schema = pydantic_schema(name, value) or value
    if not isinstance(schema, Mapping | str):
        raise wrong_type(name, "a dict, JSON text or a pydantic class", value)
    return json_text(name, schema)


def pydantic_schema(name: str, value: object) -> dict[str, Any] | None:
    """None for anything but a pydantic class, which is known without importing pydantic."""
    if not (isinstance(value, type) and hasattr(value, "model_json_schema")):
        return None
    try:
        return dict(value.model_json_schema())
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InvalidRequestError(f"{name} has no JSON schema: {cause}") from error


def _int32(name: str, value: object) -> int:
    whole = _integer(name, value)
    if not -(2**31) <= whole < 2**31:
        raise InvalidRequestError(f"{name} must fit 32 bits, but is {value}")
    return whole


def uint32(name: str, value: object) -> int:
    return _unsigned(name, value, bits=32)


def _uint64(name: str, value: object) -> int:
    return _unsigned(name, value, bits=64)


def number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise wrong_type(name, "a number", value)
    try:
        return float(value)
    except OverflowError:
        raise InvalidRequestError(f"{name} is too large for a float") from None


def seconds(name: str, value: object) -> float:
    duration = number(name, value)
    if not duration >= 0:
        raise InvalidRequestError(f"{name} must be 0 or more seconds, not {duration}")
    return min(duration, _MAX_SECONDS)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(name, "True or False", value)
    return value


def wrong_type(name: str, expected: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {expected}, not {type(value).__name__}")


def _integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise wrong_type(name, "an integer", value)
    return int(value)


def _unsigned(name: str, value: object, bits: int) -> int:
    whole = _integer(name, value)
    if whole < 0:
        raise InvalidRequestError(f"{name} must not be negative, but is {value}")
    if whole >= 2**bits:
        raise InvalidRequestError(f"{name} must be below 2**{bits}, but is {value}")
    return whole


CHECK_BY_FIELD_TYPE: dict[int, Callable[[str, object], object]] = {
    FieldDescriptor.TYPE_BOOL: flag,
    FieldDescriptor.TYPE_DOUBLE: number,
    FieldDescriptor.TYPE_FLOAT: number,
    FieldDescriptor.TYPE_INT32: _int32,
    FieldDescriptor.TYPE_STRING: text,
    FieldDescriptor.TYPE_UINT32: uint32,
    FieldDescriptor.TYPE_UINT64: _uint64,
}
