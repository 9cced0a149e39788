"""Reads the tags of one tool call, a character at a time, and writes its arguments as JSON."""

import re
from collections.abc import Collection

from truedraft_cluster.frontdoor.formats.syntax import PARAMETER_NAME, WHITESPACE, TagSyntax
from truedraft_cluster.frontdoor.formats.tag_value import TagValue, quoted
from truedraft_cluster.frontdoor.formats.tools import Calls

_LONGEST_TAG = 1024


class CallTags:
    def __init__(self, calls: Calls, syntax: TagSyntax) -> None:
        self.is_closed = False
        self.just_named: str | None = None
        self.new_arguments = ""
        self._calls = calls
        self._syntax = syntax
        self._characters: list[str] = []
        self._tag = ""
        self._name: str | None = None
        self._is_held = False
        self._value: TagValue | None = None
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
        if not self._tag and character in WHITESPACE:
            return ""
        syntax, tag = self._syntax, self._tag + character
        if character == ">":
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
                self._name, self._is_held = tool.name, self._calls.holds(tool)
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
                self._value = TagValue(syntax, self._types(name, key, is_string), self._is_held)
                separator, self._separator = self._separator, ", "
                return f"{separator}{quoted(key)}: {self._value.opening}"
        return None

    def _types(self, name: str, key: str, is_string: bool) -> Collection[str]:
        if self._syntax.marks_strings:
            return ("string",) if is_string else ()
        parameters = self._calls.parameters[name]
        value = parameters.listed.get(key, parameters.other)
        return () if self._is_held and not value.is_bare else value.types


def _between(tag: str, before: str, after: str) -> str:
    return tag[len(before) : -len(after)] if tag.startswith(before) and tag.endswith(after) else ""
