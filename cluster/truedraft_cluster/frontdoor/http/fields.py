"""Reads a JSON object, and names the field in every refusal.

This is plain Python, so that a thread which reads a huge body shares the GIL with the event loop.
A native validator would hold it from start to end.
"""

import json
import reprlib
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.http.errors import HttpError, bad_field
from truedraft_cluster.frontdoor.ignored import MAX_LOGGED_NAMES

_T = TypeVar("_T")

Kind = Callable[[object, str], _T]
"""Takes a JSON value and the path to it, and gives what it means or raises `HttpError`."""

Neutrals = Mapping[str, Collection[object]]
"""Options that are not supported, each with the values that ask for nothing."""

_MAX_NAME_CHARACTERS = 80
_TYPE_NAMES = {
    type(None): "null",
    bool: "a boolean",
    int: "an integer",
    float: "a decimal number",
    str: "a string",
    list: "an array",
    dict: "an object",
}

_ignored: ContextVar[set[str]] = ContextVar("ignored")


@dataclass(frozen=True)
class Body(Generic[_T]):
    value: _T
    given: Mapping[str, str]
    """The names that had a value, with their paths."""
    ignored: Collection[str]


def read_object(body: object, read: "Callable[[Fields], _T]") -> Body[_T]:
    if not isinstance(body, dict):
        raise InvalidRequestError("the body must be a JSON object")
    ignored: set[str] = set()
    _ignored.set(ignored)
    fields = Fields(body, "")
    value = read(fields)
    fields.close()
    return Body(value, fields.given, ignored)


class Fields:
    """Null is the same as absent. `close` notes whatever has not been read as ignored."""

    def __init__(self, value: object, path: str) -> None:
        self._unread = dict(mapping(value, path))
        self._prefix = f"{path}." if path else ""
        self.given: dict[str, str] = {}
        """The names that have been read and had a value, with their paths."""

    def path(self, name: str) -> str:
        return self._prefix + name[:_MAX_NAME_CHARACTERS]

    def optional(self, name: str, kind: Kind[_T]) -> _T | None:
        value = self._unread.pop(name, None)
        if value is None:
            return None
        self.given[name] = self.path(name)
        return kind(value, self.path(name))

    def get(self, name: str, kind: Kind[_T], default: _T) -> _T:
        value = self.optional(name, kind)
        return default if value is None else value

    def required(self, name: str, kind: Kind[_T]) -> _T:
        value = self.optional(name, kind)
        if value is None:
            raise bad_field(self.path(name), "is required", "missing_required_parameter")
        return value

    def either(self, *names: str, kind: Kind[_T]) -> _T | None:
        """An option that has several names."""
        given = [(name, self.optional(name, kind)) for name in names]
        given = [(name, value) for name, value in given if value is not None]
        for name, value in given[1:]:
            if value != given[0][1]:
                complaint = f"differs from {given[0][0]}: give only one of them"
                raise bad_field(self.path(name), complaint)
        return given[0][1] if given else None

    def unsupported(self, neutrals: Neutrals) -> None:
        for name, values in neutrals.items():
            value = self._unread.pop(name, None)
            if value is not None and not any(_same(value, neutral) for neutral in values):
                but = f", except as {' or '.join(map(json.dumps, values))}" if values else ""
                raise bad_field(self.path(name), f"is not supported{but}", "unsupported_parameter")

    def unread(self) -> dict[str, object]:
        return {name: value for name, value in self._unread.items() if value is not None}

    def close(self) -> None:
        ignored = _ignored.get()
        names = islice(self.unread(), max(0, MAX_LOGGED_NAMES - len(ignored)))
        ignored.update(name[: _MAX_NAME_CHARACTERS + 1] for name in names)


def _same(value: object, neutral: object) -> bool:
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)


def wrong_type(value: object, path: str, expected: str) -> HttpError:
    return bad_field(path, f"must be {expected}, not {_TYPE_NAMES[type(value)]}", "invalid_type")


def boolean(value: object, path: str) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(value, path, "a boolean")
    return value


def integer(value: object, path: str) -> int:
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)  # Some languages have only one type of number.
    if type(value) is not int:
        raise wrong_type(value, path, "an integer")
    if not -(2**63) <= value < 2**64:
        raise bad_field(path, "must fit in 64 bits")
    return value


def number(value: object, path: str) -> float:
    if isinstance(value, float):
        return value
    if type(value) is not int:
        raise wrong_type(value, path, "a number")
    return float(integer(value, path))


def string(value: object, path: str) -> str:
    if not isinstance(value, str):
        raise wrong_type(value, path, "a string")
    return value


def mapping(value: object, path: str) -> dict[str, object]:
    if not isinstance(value, dict):
        raise wrong_type(value, path, "an object")
    return value


def array(kind: Kind[_T], most: int | None = None) -> Kind[list[_T]]:
    def read(value: object, path: str) -> list[_T]:
        if not isinstance(value, list):
            raise wrong_type(value, path, "an array")
        if most is not None and len(value) > most:
            raise bad_field(path, f"may have at most {most} entries, not {len(value)}")
        return [kind(entry, f"{path}[{index}]") for index, entry in enumerate(value)]

    return read


def record(read_fields: Callable[[Fields], _T]) -> Kind[_T]:
    """An object, whose other fields are ignored."""

    def read(value: object, path: str) -> _T:
        fields = Fields(value, path)
        result = read_fields(fields)
        fields.close()
        return result

    return read


def keyword(*words: str) -> Kind[str]:
    def read(value: object, path: str) -> str:
        word = string(value, path)
        if word not in words:
            supported = " or ".join(map(repr, words))
            complaint = f"{reprlib.repr(word)} is not supported: it must be {supported}"
            raise bad_field(path, complaint, "unsupported_value")
        return word

    return read
