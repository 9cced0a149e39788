"""Reads the tags of one tool call, a character at a time, and writes its arguments as JSON."""

import json
import re
from collections.abc import Collection

from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.json_input import parse_json
from truedraft_cluster.structured.syntax import (
    KEY_END,
    KEY_START,
    PARAMETER_NAME,
    WHITESPACE,
    TagSyntax,
)
from truedraft_cluster.structured.tools import Calls

SCALARS = {
    "null": "null",
    "boolean": "true|false|True|False",
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
"""Text that is not a string where the schema allows its type. Python and Rust read these alike."""
BRACKETS = {"array": "[", "object": "{"}

_LONGEST_TAG = 1024
# Qwen3.5's template writes scalars as Python does.
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class _ValueParser:
    """Streams a string. Other values come at their end tag, as a string if they are not JSON."""

    def __init__(self, syntax: TagSyntax, types: Collection[str], is_enforced: bool) -> None:
        """Without "string" in `types`, the value is JSON. A grammar may enforce its type."""
        self.is_closed = False
        self._ends = (syntax.padding + syntax.parameter_end, syntax.parameter_end)
        self._padding = syntax.padding
        self._types = types
        self._is_string = set(types) == {"string"}
        self._is_enforced = is_enforced
        self._pending = ""
        self._characters: list[str] = []
        self._in_quotes = self._escaped = False

    @property
    def opening(self) -> str:
        return '"' if self._is_string else ""

    def take(self, character: str) -> str:
        """Returns the JSON that this character makes certain."""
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
        # Only a grammar guarantees that a quote will close, so that an end tag inside it is text.
        if self._is_enforced and ("string" not in self._types or self._opens(self._characters[0])):
            self._in_quotes ^= character == '"' and not self._escaped
            self._escaped = character == "\\" and not self._escaped

    def _opens(self, text: str) -> bool:
        return any(text.startswith(BRACKETS[name]) for name in self._types if name in BRACKETS)

    def _json(self, text: str) -> str:
        if "string" in self._types and not self._looks_like_json(text):
            return quoted(text)
        value = text.strip(WHITESPACE)
        value = PYTHON_CONSTANTS.get(value, value)
        if self._is_enforced or re.fullmatch(SCALARS["number"], value):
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


class TagCallParser:
    """Reads one call that is written in tags. Its interface is that of `JsonCallParser`."""

    def __init__(self, calls: Calls, syntax: TagSyntax) -> None:
        self.is_closed = False
        self.just_named: str | None = None
        self.new_arguments = ""
        self._calls = calls
        self._syntax = syntax
        self._has_key_tags = syntax.parameter[0] == KEY_START
        """A key's tags and the one that starts its value are then read as one."""
        self._characters: list[str] = []
        self._tag = ""
        self._name: str | None = None
        self._is_enforced = False
        self._value: _ValueParser | None = None
        self._separator = ""
        self._arguments: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._characters)

    @property
    def takes_markers(self) -> bool:
        return self._value is not None

    def take(self, character: str) -> bool:
        self.just_named = None
        if self._value:
            written: str | None = self._value.take(character)
            if self._value.is_closed:
                self._value = None
        else:
            written = self._take_in_tag(character)
        if written is None:
            return False
        self._characters.append(character)
        self._arguments.append(written)
        self.new_arguments = written
        return True

    def read(self, needs_arguments: bool) -> tuple[str, str] | None:
        return None if self._name is None else (self._name, "".join(self._arguments))

    def _take_in_tag(self, character: str) -> str | None:
        syntax, tag = self._syntax, self._tag + character
        if character in WHITESPACE and (not self._tag or self._tag.endswith(KEY_END)):
            return ""
        if not (self._name or syntax.opener) and character in WHITESPACE + "<":
            self._tag = character.strip(WHITESPACE)
            return self._function_tag(tag[:-1])
        if character == ">" and not (self._has_key_tags and tag.endswith((KEY_START, KEY_END))):
            self._tag = ""
            return self._inner_tag(self._name, tag) if self._name else self._function_tag(tag)
        starts = (syntax.parameter[0], syntax.function_end) if self._name else syntax.function[:1]
        fits = any(tag.startswith(start) or start.startswith(tag) for start in starts)
        if not fits or character == "\n" or len(tag) > _LONGEST_TAG:
            return None
        self._tag = tag
        return ""

    def _function_tag(self, tag: str) -> str | None:
        name = _between(tag, *self._syntax.function)
        for tool in self._calls.tools:
            # Muse's template lists a tool as a namespace, and the model may then say it twice.
            if name == tool.name or (self._syntax.addressed and name == f"{tool.name}.{tool.name}"):
                self._name, self._is_enforced = tool.name, self._calls.enforces_schema(tool)
        if self._name is None:
            return None
        self.just_named = self._name if self._calls.guided else None
        return "{"

    def _inner_tag(self, name: str, tag: str) -> str | None:
        syntax = self._syntax
        if tag == syntax.function_end:
            self.is_closed = True
            return "}"
        for is_string in (True, False):
            key = _between(tag, *syntax.parameter_tag(is_string))
            if re.fullmatch(PARAMETER_NAME, key):
                self._value = _ValueParser(
                    syntax, self._types(name, key, is_string), self._is_enforced
                )
                separator, self._separator = self._separator, ", "
                return f"{separator}{quoted(key)}: {self._value.opening}"
        return None

    def _types(self, name: str, key: str, is_string: bool) -> Collection[str]:
        if self._syntax.marks_strings:
            return ("string",) if is_string else ()
        parameters = self._calls.parameters[name]
        value = parameters.listed.get(key, parameters.other)
        return () if self._is_enforced and not value.is_bare else value.types


def _between(tag: str, before: str, after: str) -> str:
    fits = tag.startswith(before) and tag.endswith(after)
    return tag[len(before) : len(tag) - len(after)] if fits else ""
