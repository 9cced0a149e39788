"""The values in a JSON Lines file or a JSON array, each with its place."""

import json
import re
from collections.abc import Iterator
from typing import Any

from truedraft_cli.output import CommandError

_SPACE = re.compile(r"\s*")
_TRAILING_COMMA = re.compile(r",\s*[]}]")
_COMMA = re.compile(r"\s*,?\s*")


class Pairs(tuple[tuple[str, object], ...]):
    """A JSON object as written. A dict would hide a repeated key."""


_DECODER = json.JSONDecoder(object_pairs_hook=Pairs)


def plain(value: object) -> Any:
    """As `json.loads` would give it."""
    if isinstance(value, Pairs):
        return {key: plain(item) for key, item in value}
    return [plain(item) for item in value] if isinstance(value, list) else value


def read_values(name: str, text: str) -> Iterator[tuple[int, str, object]]:
    """Yields the items of one array, or else values that follow each other, on any lines.

    Before each come its line, and its place in words.
    """
    start = _skip(_SPACE, text, 0)
    is_array = text.startswith("[", start)
    values = list(_items(name, text, start) if is_array else _sequence(name, text, start))
    line, counted = 1, 0
    for number, (position, value) in enumerate(values, start=1):
        line, counted = line + text.count("\n", counted, position), position
        yield line, f"{name} line {line}{f', item {number}' if is_array else ''}", value


def _sequence(name: str, text: str, position: int) -> Iterator[tuple[int, object]]:
    while position < len(text):
        value, end = _decode(name, text, position)
        yield position, value
        position = _skip(_SPACE, text, end)


def _items(name: str, text: str, start: int) -> Iterator[tuple[int, object]]:
    _, end = _decode(name, text, start)
    if (rest := _skip(_SPACE, text, end)) < len(text):
        raise CommandError(
            f"{name} line {_line(text, rest)}: more follows a JSON array; "
            "give one array, or one object a line"
        )
    position = _skip(_SPACE, text, start + 1)
    while position < end - 1:
        value, after = _decode(name, text, position)
        yield position, value
        position = _skip(_COMMA, text, after)


def _decode(name: str, text: str, start: int) -> tuple[object, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        first = _line(text, start)
        within = "" if error.lineno == first else f", in the value that starts on line {first}"
        raise CommandError(
            f"{name} line {error.lineno}, column {error.colno}: "
            f"not valid JSON ({_cause(error)}){within}"
        ) from error
    except (RecursionError, ValueError) as error:
        cause = "nesting too deep" if isinstance(error, RecursionError) else "a number too long"
        raise CommandError(f"{name} line {_line(text, start)}: JSON with {cause}") from error


def _cause(error: json.JSONDecodeError) -> str:
    if error.doc.startswith(("#", "//", "/*"), error.pos):
        return "it has no comments"
    if error.doc.startswith("```", error.pos):
        return "remove the Markdown fence"
    if _TRAILING_COMMA.match(error.doc, len(error.doc[: error.pos + 1].rstrip("]}").rstrip()) - 1):
        return "a comma before a closing bracket"
    if error.doc.startswith("\n", error.pos) and "control character" in error.msg:
        return "a string is not closed on its line"
    return error.msg.removesuffix(" at")


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
