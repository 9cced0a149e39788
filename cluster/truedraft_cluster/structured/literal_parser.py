"""Reads a call such as `f(a='b')` or `call:f{a:1}`, and writes its arguments as JSON.

It takes a character at a time, and evaluates nothing: only literals have a meaning.
"""

import re
import sys
from collections.abc import Collection
from typing import Literal

from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.json_input import parse_json
from truedraft_cluster.protocol.limits import MAX_NAME_CHARACTERS
from truedraft_cluster.structured.syntax import WHITESPACE, LiteralSyntax
from truedraft_cluster.structured.tag_parser import PYTHON_CONSTANTS, SCALARS, quoted

NOT_IN_KEYS = "\"'<>:=,(){}[]\t\r\n"
"""A key with one of these needs quotes."""

_WORD = re.compile(f"true|false|null|{SCALARS['number']}")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_ESCAPES = dict(zip("abfnrtv0\\'\"/", "\a\b\f\n\r\t\v\0\\'\"/", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}

_Next = Literal["name", "key", "assignment", "value", "comma"]


class _StringParser:
    def __init__(self, quote: str) -> None:
        self.is_closed = False
        self._quote = quote
        self._escape: str | None = None

    def take(self, character: str) -> str | None:
        """Returns the JSON that this character makes certain, or None if it is out of place."""
        if self._escape is not None:
            return self._escaped(self._escape + character)
        if character == self._quote:
            self.is_closed = True
            return '"'
        if character == "\\" and len(self._quote) == 1:
            self._escape = ""
            return ""
        return quoted(character)[1:-1]

    def _escaped(self, escape: str) -> str | None:
        self._escape = None
        if not (digits := _HEX_DIGITS.get(escape[0])):
            return quoted(_ESCAPES.get(escape, "\\" + escape))[1:-1]
        if not re.fullmatch("[0-9a-fA-F]*", escape[1:]):
            return None
        if len(escape) <= digits:
            self._escape = escape
            return ""
        if escape[0] == "u":
            return "\\" + escape  # It may be half of a pair.
        code = int(escape[1:], 16)
        return quoted(chr(code))[1:-1] if code <= sys.maxunicode else None


class LiteralCallParser:
    """Its interface is that of `JsonCallParser`, but a marker that is a quote is one character."""

    def __init__(self, names: Collection[str], syntax: LiteralSyntax, guided: bool) -> None:
        self.is_closed = False
        self.just_named: str | None = None
        self.new_arguments = ""
        self._names = names
        self._syntax = syntax
        self._guided = guided
        self._characters: list[str] = []
        self._arguments: list[str] = []
        self._name = ""
        self._next: _Next = "name"
        self._open: list[tuple[str, bool]] = []
        """For each open bracket, its closer and whether it has keys."""
        self._word: list[str] = []
        self._string: _StringParser | None = None
        self._comma = ""
        """Held back, since one may come before a closer."""

    @property
    def text(self) -> str:
        return "".join(self._characters)

    @property
    def takes_markers(self) -> bool:
        return self._string is not None

    def take(self, character: str) -> bool:
        self.just_named = None
        if self._string:
            written = self._string.take(character)
            if self._string.is_closed:
                self._string = None
        elif self._next == "name":
            written = self._take_in_name(character)
        elif self._word:
            written = self._take_in_word(character)
        else:
            written = self._take_between(character)
        if written is None:
            return False
        self._characters.append(character)
        self._arguments.append(written)
        self.new_arguments = written
        return True

    def read(self, needs_arguments: bool) -> tuple[str, str] | None:
        arguments = "".join(self._arguments)
        try:
            parse_json(arguments, "a tool call")
        except InvalidRequestError:
            return None
        return self._name, arguments

    def _take_in_name(self, character: str) -> str | None:
        prefix, (opener, closer) = self._syntax.prefix, tuple(self._syntax.brackets)
        if character != opener:
            fits = len(self._characters) < len(prefix) + MAX_NAME_CHARACTERS
            return "" if fits and character not in WHITESPACE else None
        self._name = self.text[len(prefix) :]
        if not self.text.startswith(prefix) or self._name not in self._names:
            return None
        self.just_named = self._name if self._guided else None
        self._open.append((closer, True))
        self._next = "key"
        return "{"

    def _take_in_word(self, character: str) -> str | None:
        if character[0] not in NOT_IN_KEYS:
            self._word.append(character)
            return ""
        word, self._word = "".join(self._word).rstrip(" "), []
        if self._next == "assignment":
            word = quoted(word)
        elif not _WORD.fullmatch(word := PYTHON_CONSTANTS.get(word, word)):
            return None
        rest = self._take_between(character)
        return None if rest is None else word + rest

    def _take_between(self, character: str) -> str | None:
        if character in WHITESPACE:
            return ""
        closer, has_keys = self._open[-1]
        item: _Next = "key" if has_keys else "value"
        if character == closer and self._next in (item, "comma"):
            self._open.pop()
            self._next, self._comma, self.is_closed = "comma", "", not self._open
            return "}" if has_keys else "]"
        if self._next == "comma":
            self._next, self._comma = item, ", "
            return "" if character == "," else None
        if self._next == "assignment":
            self._next = "value"
            return ": " if character in (":", self._syntax.assignment) else None
        opening = self._begin_item(character)
        comma, self._comma = self._comma, ""
        return None if opening is None else comma + opening

    def _begin_item(self, character: str) -> str | None:
        is_key = self._next == "key"
        self._next = "assignment" if is_key else "comma"
        if character in ('"', "'", self._syntax.quote):
            self._string = _StringParser(character)
            return '"'
        if character in _CLOSERS and not is_key:
            self._open.append((_CLOSERS[character], character == "{"))
            self._next = "key" if character == "{" else "value"
            return "{" if character == "{" else "["
        if character in NOT_IN_KEYS:
            return None
        self._word.append(character)
        return ""
