"""Typed access to a checkpoint's JSON files, with errors that name the file and the key."""

import json
import reprlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truedraft_workers.utils.startup import SetupError

_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Fields:
    """A JSON object. A null counts as absent, and a key with no default is required."""

    filename: str
    values: Mapping[str, Any]
    prefix: str = ""
    """What the file has before each key."""

    @classmethod
    def read(cls, path: Path) -> "Fields":
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path.name} is not valid JSON ({error})") from error
        if not isinstance(values, dict):
            raise SetupError(f"{path.name} does not hold a JSON object")
        return cls(path.name, values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def over(self, defaults: Mapping[str, Any]) -> "Fields":
        """These fields, with `defaults` for the keys that are not written at all."""
        return Fields(self.filename, {**defaults, **self.values})

    def section(self, key: str) -> "Fields":
        values = self._get(key, {}, "an object", lambda value: isinstance(value, dict))
        return Fields(self.filename, values)

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default, "true or false", lambda value: type(value) is bool))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, "a string", lambda value: type(value) is str))

    def texts(self, key: str) -> tuple[str, ...]:
        def valid(value: Any) -> bool:
            return type(value) is list and all(type(item) is str for item in value)

        return tuple(self._get(key, [], "a list of strings", valid))

    def integer(
        self, key: str, default: int | None = None, minimum: int = 1, maximum: int = _INT32_MAX
    ) -> int:
        def valid(value: Any) -> bool:
            return type(value) is int and minimum <= value <= maximum

        return int(self._get(key, default, f"an integer from {minimum} to {maximum}", valid))

    def ids(self, key: str) -> tuple[int, ...]:
        """One id may be written without a list around it."""

        def listed(value: Any) -> list[Any]:
            return value if type(value) is list else [value]

        def valid(value: Any) -> bool:
            return all(type(item) is int and item >= 0 for item in listed(value))

        return tuple(listed(self._get(key, [], "ids of 0 or more", valid)))

    def number(self, key: str, default: float | None = None, allow_zero: bool = False) -> float:
        def valid(value: Any) -> bool:
            if type(value) not in (int, float):
                return False
            return bool(0 < value <= sys.float_info.max or (allow_zero and value == 0))

        expected = "a number of 0 or more" if allow_zero else "a positive number"
        return float(self._get(key, default, expected, valid))

    def numbers(self, key: str) -> tuple[float, ...]:
        def valid(value: Any) -> bool:
            return type(value) is list and all(type(item) in (int, float) for item in value)

        return tuple(self._get(key, [], "a list of numbers", valid))

    def _get(self, key: str, default: Any, expected: str, valid: Callable[[Any], bool]) -> Any:
        value = self.values[key] if key in self else default
        if value is None:
            raise SetupError(f"{self.filename} gives no {self.prefix}{key}")
        if not valid(value):
            found = reprlib.repr(value)
            raise SetupError(
                f"{self.prefix}{key} in {self.filename} must be {expected}, not {found}"
            )
        return value
