"""Options that take a list with commas."""

from collections.abc import Callable
from typing import TypeVar

from truedraft_cli.errors import CommandError

T = TypeVar("T")


def parse_list(flag: str, text: str, parse: Callable[[str], T]) -> list[T]:
    try:
        return list(dict.fromkeys(parse(item.strip()) for item in text.split(",")))
    except ValueError as error:
        raise CommandError(f"{flag} must be numbers such as 1,2, not {text!r}") from error


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
