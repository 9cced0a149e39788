"""Splits the tool calls of an answer from its content, as the text arrives."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Literal

from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.json_input import parse_json
from truedraft_cluster.protocol.outputs import ToolCallDelta
from truedraft_cluster.structured.literal_parser import LiteralCallParser
from truedraft_cluster.structured.syntax import (
    CALL_ID,
    WHITESPACE,
    JsonSyntax,
    LiteralSyntax,
    TagSyntax,
    Trimmer,
    is_marker,
)
from truedraft_cluster.structured.tag_parser import TagCallParser
from truedraft_cluster.structured.tools import TOOL_NAME, Calls

_ARGUMENTS_KEYS = ("arguments", "parameters")
_KEYS = ("name", "type", *_ARGUMENTS_KEYS)
_LONGEST_HEAD = 512
_OUTSIDE_STRINGS = frozenset(WHITESPACE + '{}[],:"+-.0123456789E' + "true" + "false" + "null")

_State = Literal["text", "before", "object", "after", "verbatim"]


class JsonCallParser:
    """Reads one call that is a JSON object, without its markers, a character at a time.

    It follows only strings and brackets, which is enough to find where the object ends.
    """

    takes_markers = True
    """Whether a marker at this point is only text."""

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
    def has_arguments(self) -> bool:
        return self._arguments_end is not None

    @property
    def just_named(self) -> str | None:
        """The tool, if the last character began the arguments of a call under a grammar."""
        just_opened_arguments = self._arguments_start == len(self._characters) - 1
        return self._heads.get(self.text) if just_opened_arguments else None

    @property
    def new_arguments(self) -> str:
        """What the last character added to the JSON of the arguments."""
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
        """Returns the name and the arguments as written, if the closed object calls a tool."""
        text = self.text
        try:
            call = parse_json(text, "a tool call")
        except InvalidRequestError:
            return None
        assert isinstance(call, dict)
        name = call.pop("name", None)
        if "arguments" in call:
            call.pop("id", None)  # Mistral's models make one up.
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


class NamedCallParser:
    """Reads a name, a marker and then JSON, by rewriting them for a `JsonCallParser`."""

    def __init__(
        self, names: Collection[str], heads: Mapping[str, str], syntax: JsonSyntax
    ) -> None:
        self.takes_markers = False
        self.just_named: str | None = None
        self.new_arguments = ""
        self._names = names
        self._syntax = syntax
        self._object = JsonCallParser(names, heads)
        self._characters: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._characters)

    @property
    def is_closed(self) -> bool:
        return self._object.has_arguments

    def take(self, character: str) -> bool:
        if not (self.takes_markers or self._take_in_head(character)):
            return False
        if self.takes_markers:
            if not self._object.take(character):
                return False
            self.just_named, self.new_arguments = (
                self._object.just_named,
                self._object.new_arguments,
            )
            if self.is_closed:
                self._object.take("}")
        self._characters.append(character)
        return True

    def read(self, needs_arguments: bool) -> tuple[str, str] | None:
        return self._object.read(needs_arguments)

    def _take_in_head(self, character: str) -> bool:
        if character != "{":
            return len(self._characters) < _LONGEST_HEAD and self._may_be_head(
                self.text + character
            )
        id_start, name_end = (
            re.escape(m or "") for m in (self._syntax.id_start, self._syntax.name_end)
        )
        id_ = f"(?:{id_start}{CALL_ID})?" if id_start else " ?"
        head = re.fullmatch(rf"({TOOL_NAME.pattern}){id_}{name_end}[{WHITESPACE}]*", self.text)
        if head and head[1] in self._names:
            self.takes_markers = all(map(self._object.take, self._syntax.head(head[1])))
        return self.takes_markers

    def _may_be_head(self, text: str) -> bool:
        """Giving up early lets an answer stream where a call needs no marker."""
        if not (name := TOOL_NAME.match(text)):
            return False
        if not (rest := text[name.end() :]):
            return any(known.startswith(text) for known in self._names)
        return name[0] in self._names and (rest[0] in "<[" or rest.isspace())


class ToolCallParser:
    """Holds back what may be a call, and releases it as content if it proves not to be.

    A delta cannot be taken back, so a call streams only if a grammar guarantees the rest of it.
    """

    def __init__(self, calls: Calls, constrained: bool, call_id: Callable[[int], str]) -> None:
        self._calls = calls
        self._syntax = calls.syntax
        self._call_id = call_id
        self._names = {tool.name for tool in calls.tools}
        self._heads: dict[str, str] = {}
        if calls.guided and isinstance(self._syntax, JsonSyntax):
            self._heads = {self._syntax.head(name) + "{": name for name in self._names}
        self._is_list = self._syntax.is_list
        # Where a run of calls shares one marker, the next call may start after each.
        is_run = isinstance(self._syntax, JsonSyntax) and self._syntax.is_run
        self._resting: _State = "before" if is_run or self._is_list else "text"
        self._undecided = constrained and not (calls.required or calls.follow_prompt)
        may_be_bare = is_run or calls.are_taught or calls.follow_prompt
        self._state: _State = "before" if may_be_bare else "text"
        self._quote = self._syntax.quote if isinstance(self._syntax, LiteralSyntax) else None
        self._trimmer = Trimmer()
        self._count = 0
        # The call in progress: the text before its object, the object, and the text after it.
        self._before: list[str] = []
        self._object = self._new_object()
        self._after: list[str] = []
        self._is_marked = False
        self._is_streaming = False
        # What `drain` gives next.
        self._content: list[str] = []
        self._arguments: dict[int, list[str]] = {}
        self._started: dict[int, str] = {}

    def feed(self, part: str) -> None:
        if self._undecided:
            # Beside a constraint, only a marker at the very start tells a call from the answer.
            self._undecided = False
            if not is_marker(part, self._syntax.start):
                self._state = "verbatim"
        if self._state == "verbatim":
            self._content.append(part)
        elif is_marker(part, self._syntax.start) and not self._object_takes_markers:
            self._open(part)
        elif self._is_other_start(part):
            self._before.append(part)
        elif self._state == "after" and is_marker(part, self._syntax.end):
            self._after.append(part)
            self._close()
        elif self._is_between_calls and is_marker(part, self._syntax.end):
            self._reset("text")
        else:
            self._feed_text(part)

    def flush(self, unfinished_marker: str) -> None:
        """A whole object is a call even if the reply ends before its end marker does."""
        is_ending = (self._syntax.end or "").startswith(unfinished_marker)
        if self._state == "after" and is_ending:
            self._after.append(unfinished_marker)
            self._close()
        elif unfinished_marker and not (is_ending and self._is_between_calls):
            self.feed(unfinished_marker)
        if not self._is_between_calls:
            self._give_up()
        self._content.append(self._trimmer.flush())

    def drain(self) -> tuple[str, tuple[ToolCallDelta, ...]]:
        """The content and the calls since the last time."""
        content = "".join(self._content)
        deltas = tuple(self._delta(index, "".join(text)) for index, text in self._arguments.items())
        self._content, self._arguments, self._started = [], {}, {}
        return content, deltas

    @property
    def _is_between_calls(self) -> bool:
        return self._state == "before" and self._count > 0 and not self._is_marked

    @property
    def _object_takes_markers(self) -> bool:
        # To a grammar, what only looks like a call is text, and a marker in it starts a real one.
        may_be_call = self._is_streaming or not self._calls.guided
        return self._state == "object" and self._object.takes_markers and may_be_call

    def _is_other_start(self, part: str) -> bool:
        return (
            isinstance(self._syntax, JsonSyntax)
            and is_marker(part, self._syntax.other_start)
            and (self._state, self._count) == ("before", 0)
            and not "".join(self._before).strip(WHITESPACE)
        )

    def _new_object(self) -> JsonCallParser | NamedCallParser | TagCallParser | LiteralCallParser:
        if isinstance(self._syntax, LiteralSyntax):
            return LiteralCallParser(self._names, self._syntax, self._calls.guided)
        if isinstance(self._syntax, TagSyntax):
            return TagCallParser(self._calls, self._syntax)
        if self._syntax.name_end:
            return NamedCallParser(self._names, self._heads, self._syntax)
        return JsonCallParser(self._names, self._heads)

    def _feed_text(self, part: str) -> None:
        if self._state == "object" and is_marker(part, self._quote):
            if not self._take_in_object(part):
                self._give_up()
                self._content.append(self._trimmer.feed(part))
            return
        taken = 0
        while taken < len(part) and self._state != "text" and self._take(part[taken]):
            taken += 1
        if taken == len(part):
            return
        self._give_up()
        if taken == 0 and is_marker(part, self._syntax.start):
            self._open(part)
        else:
            self._content.append(self._trimmer.feed(part[taken:]))

    def _open(self, marker: str) -> None:
        if self._state in ("object", "after") or self._is_marked:
            self._give_up()
        self._before.append(marker)
        self._state, self._is_marked = "before", True

    def _take(self, character: str) -> bool:
        # Several calls in tags may share their markers.
        if self._state == "after" and character == self._syntax.opener == "<":
            if not self._close():
                return False
            self._state, self._is_marked = "before", True
        is_filler = character in WHITESPACE or self._is_punctuation(character)
        if self._state == "before" and not is_filler and self._syntax.opener in (None, character):
            self._state = "object"
        if self._state == "object":
            return self._take_in_object(character)
        if not is_filler:
            return False
        if character == "]" and not self._syntax.end:
            self._reset("text")
            return True
        (self._before if self._state == "before" else self._after).append(character)
        return True

    def _is_punctuation(self, character: str) -> bool:
        if self._is_between_calls:
            return character == self._syntax.separator[0] or (character == "]" and self._is_list)
        is_first = self._state == "before" and character == "["
        return is_first and self._is_list and "[" not in self._before

    def _take_in_object(self, character: str) -> bool:
        if not self._object.take(character):
            return False
        if name := self._object.just_named:
            self._is_streaming = self._start(name)
        if self._is_streaming and (arguments := self._object.new_arguments):
            self._arguments.setdefault(self._count - 1, []).append(arguments)
        if self._object.is_closed:
            self._state = "after"
            if self._is_list or not (self._syntax.end and self._is_marked):
                self._close()
        return True

    def _close(self) -> bool:
        """Whether it was a call."""
        if not self._is_streaming:
            call = self._object.read(needs_arguments=not self._is_marked)
            # To a grammar that allows text, a bare object that it did not guide was only text.
            unguided = self._calls.guided and not (self._calls.required or self._is_marked)
            if call is None or unguided or not self._start(call[0]):
                self._give_up()
                return False
            self._arguments[self._count - 1] = [call[1]]
        self._reset(self._resting)
        return True

    def _start(self, name: str) -> bool:
        if self._count and not self._calls.parallel:
            return False
        self._started[self._count] = name
        self._count += 1
        self._trimmer.pass_marker()
        return True

    def _give_up(self) -> None:
        if self._state in ("text", "verbatim"):
            return
        if not self._is_streaming:
            held = "".join((*self._before, self._object.text, *self._after))
            self._content.append(self._trimmer.feed(held))
        self._reset("text")

    def _reset(self, state: _State) -> None:
        self._state = state
        self._before, self._object, self._after = [], self._new_object(), []
        self._is_marked = self._is_streaming = False

    def _delta(self, index: int, arguments: str) -> ToolCallDelta:
        if index not in self._started:
            return ToolCallDelta(index, arguments)
        return ToolCallDelta(index, arguments, self._call_id(index), self._started[index])
