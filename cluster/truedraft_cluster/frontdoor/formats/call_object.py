"""Reads the JSON object of one tool call, a character at a time."""

from collections.abc import Collection, Mapping

from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.formats.syntax import WHITESPACE
from truedraft_cluster.frontdoor.json_input import parse_json

_ARGUMENTS_KEYS = ("arguments", "parameters")
_KEYS = ("name", "type", *_ARGUMENTS_KEYS)
_OUTSIDE_STRINGS = frozenset(WHITESPACE + '{}[],:"+-.0123456789E' + "true" + "false" + "null")


class CallObject:
    """Follows only strings and brackets, which is enough to find where the object ends."""

    takes_markers = True

    def __init__(self, names: Collection[str], heads: Mapping[str, str]) -> None:
        """`heads` has the name for each start of a call that a grammar writes."""
        self._names = names
        self._heads = heads
        self._characters: list[str] = []
        self._depth = 0
        self._string_start: int | None = None
        self._escaped = False
        self._has_key = False
        self._arguments_start: int | None = None
        self._arguments_end: int | None = None

    @property
    def text(self) -> str:
        return "".join(self._characters)

    @property
    def is_closed(self) -> bool:
        return self._depth == 0

    @property
    def just_named(self) -> str | None:
        just_opened_arguments = self._arguments_start == len(self._characters) - 1
        return self._heads.get(self.text) if just_opened_arguments else None

    @property
    def new_arguments(self) -> str:
        opened = self._arguments_start is not None
        inside = opened and self._arguments_end in (None, len(self._characters))
        return self._characters[-1] if inside else ""

    def take(self, character: str) -> bool:
        """Declines a character that no call can have here. The first must be the brace."""
        fits = self._outside_string if self._string_start is None else self._inside_string
        if not fits(character):
            return False
        self._characters.append(character)
        return True

    def read(self, needs_arguments: bool) -> tuple[str, str] | None:
        """The arguments are as they were written."""
        text = self.text
        try:
            call = parse_json(text, "a tool call")
        except InvalidRequestError:
            return None
        assert isinstance(call, dict)
        name = call.pop("name", None)
        if call.pop("type", "function") != "function" or not isinstance(name, str):
            return None
        if name not in self._names:
            return None
        match list(call.items()):
            case [] if not needs_arguments:
                return name, "{}"
            case [(key, dict())] if key in _ARGUMENTS_KEYS:
                return name, text[self._arguments_start : self._arguments_end]
        return None

    def _inside_string(self, character: str) -> bool:
        if character < " ":
            return False
        if self._escaped or character != '"':
            self._escaped = character == "\\" and not self._escaped
            return True
        # Giving up at the first key lets an answer that is other JSON stream.
        if not self._has_key and "".join(self._characters[self._string_start :]) not in _KEYS:
            return False
        self._has_key, self._string_start = True, None
        return True

    def _outside_string(self, character: str) -> bool:
        if character == '"':
            self._string_start = len(self._characters) + 1
        elif character in "{[":
            if self._depth == 1:
                if self._arguments_start is not None:
                    return False
                self._arguments_start = len(self._characters)
            self._depth += 1
        elif character in "}]":
            self._depth -= 1
            if self._depth == 1:
                self._arguments_end = len(self._characters) + 1
        return character in _OUTSIDE_STRINGS
