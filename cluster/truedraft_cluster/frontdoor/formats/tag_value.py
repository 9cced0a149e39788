"""Turns the text between a parameter's tags into JSON, a character at a time."""

import json
import re
from collections.abc import Collection

from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.formats.syntax import WHITESPACE, TagSyntax
from truedraft_cluster.frontdoor.json_input import parse_json

SCALARS = {
    "null": "null",
    "boolean": "true|false|True|False",
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
"""Text that is not a string where the schema allows its type. Python and Rust read these alike."""
BRACKETS = {"array": "[", "object": "{"}

# Qwen3.5's template writes scalars as Python does.
_PYTHON = {"True": "true", "False": "false", "None": "null"}


class TagValue:
    """A string streams. Anything else is given at its end tag, as a string if it is not JSON."""

    def __init__(self, syntax: TagSyntax, types: Collection[str], is_held: bool) -> None:
        """Without "string" in `types`, the value is JSON. `is_held`: by a grammar, to its type."""
        self.is_closed = False
        self._ends = (syntax.padding + syntax.parameter_end, syntax.parameter_end)
        self._padding = syntax.padding
        self._types = types
        self._is_string = set(types) == {"string"}
        self._is_held = is_held
        self._pending = ""
        self._characters: list[str] = []
        self._in_quotes = self._escaped = False

    @property
    def opening(self) -> str:
        return '"' if self._is_string else ""

    def take(self, character: str) -> str:
        """Gives the JSON that this character settles."""
        padding, self._padding = self._padding, ""
        if character == padding:
            return ""
        self._pending += character
        if self._pending in self._ends:
            self.is_closed = True
            return '"' if self._is_string else self._json("".join(self._characters))
        settled = ""
        while self._pending and not self._may_be_ending:
            settled, self._pending = settled + self._pending[0], self._pending[1:]
        if self._is_string:
            return quoted(settled)[1:-1]
        for each in settled:
            self._keep(each)
        return ""

    @property
    def _may_be_ending(self) -> bool:
        return not self._in_quotes and any(end.startswith(self._pending) for end in self._ends)

    def _keep(self, character: str) -> None:
        self._characters.append(character)
        # Only a grammar vouches that a quote will close, so that an end tag inside it is text.
        if self._is_held and ("string" not in self._types or self._opens(self._characters[0])):
            self._in_quotes ^= character == '"' and not self._escaped
            self._escaped = character == "\\" and not self._escaped

    def _opens(self, text: str) -> bool:
        return any(text.startswith(BRACKETS[name]) for name in self._types if name in BRACKETS)

    def _json(self, text: str) -> str:
        if "string" in self._types and not self._looks_like_json(text):
            return quoted(text)
        value = text.strip(WHITESPACE)
        value = _PYTHON.get(value, value)
        if self._is_held or re.fullmatch(SCALARS["number"], value):
            return value
        try:
            parse_json(value, "an argument")
        except InvalidRequestError:
            return quoted(text)
        return quoted(text) if value.startswith("\ufeff") else value

    def _looks_like_json(self, text: str) -> bool:
        return (
            self._opens(text)
            or (text == "None" and "null" in self._types)
            or any(re.fullmatch(SCALARS[name], text) for name in self._types if name in SCALARS)
        )


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
