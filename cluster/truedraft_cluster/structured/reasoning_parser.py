"""Splits the reasoning of a reply from its answer, as the text arrives."""

import re
from typing import Literal

from truedraft_cluster.protocol.engine import ReasoningSection, ReasoningSyntax
from truedraft_cluster.structured.syntax import (
    ANALYSIS,
    CHANNEL,
    CONTENT_TYPE,
    FUNCTIONS,
    HARMONY_MESSAGES,
    MESSAGE_BODY,
    NEXT_SENDER,
    REASONINGS,
    RECIPIENT,
    SENDER,
    THINK,
    TO_SELF,
    TO_USER,
    WHITESPACE,
    Marker,
    Messages,
    Section,
    Trimmer,
    is_marker,
)

_ADDRESS = re.compile(rf"{RECIPIENT}([^\s<]*)")
_CHANNEL = re.compile(rf"{re.escape(CHANNEL)} ?([a-z]*)")
_HARMONY_FIELDS = re.compile(
    rf"(?:\s*(?:{_ADDRESS.pattern}|{_CHANNEL.pattern}\??|{re.escape(CONTENT_TYPE)} ?[\w-]*))*"
)
_CONTENT_TYPES = ("json", "code")
_BETWEEN_MESSAGES = "\n\n"
_LONGEST_HEADER = 1024


def splitter_for(syntax: ReasoningSyntax) -> "ReasoningSplitter | MessageSplitter":
    style = REASONINGS[syntax.format]
    if isinstance(style, Section):
        assert syntax.start != "messages"
        return ReasoningSplitter(style, syntax.start, syntax.constrained, syntax.continues)
    if syntax.start == "none":
        return ReasoningSplitter(THINK, "none", syntax.constrained)
    splitter = HarmonySplitter if style == HARMONY_MESSAGES else MessageSplitter
    return splitter(style, syntax.continues)


class _Thoughts:
    """Trims each stretch of reasoning, and joins them."""

    def __init__(self, continues: bool = False) -> None:
        self.has_text = False
        self._trimmer = Trimmer()
        self._gap = ""
        if not continues:
            self.begin()

    def begin(self) -> None:
        self._trimmer.pass_marker()
        self._gap = _BETWEEN_MESSAGES if self.has_text else ""

    def feed(self, part: str) -> str:
        if text := self._trimmer.feed(part):
            text, self._gap, self.has_text = self._gap + text, "", True
        return text

    def flush(self) -> str:
        return self._trimmer.flush()


class ReasoningSplitter:
    """Reads a section. `feed` and `flush` return some reasoning and some parts of the answer."""

    def __init__(
        self,
        style: Section,
        reasoning: ReasoningSection,
        constrained: bool,
        continues: bool = False,
    ) -> None:
        self._style = style
        self._state: ReasoningSection | Literal["closed"] = reasoning
        self._constrained = constrained
        self._held: list[str] = []
        """Whitespace that a section may follow, or a wrapper's end that may end the reply."""
        self._thoughts = _Thoughts(continues)
        self._label: str | None = None
        """What there is so far of a new section's label."""
        self._gap_left = len(style.gap)
        self._has_answer = self._is_wrapped = False

    @property
    def is_open(self) -> bool:
        return self._state == "open"

    def feed(self, part: str) -> tuple[str, list[str]]:
        style = self._style
        if style.needs_tokens and is_marker(part, style.start):
            return self._open(), []
        if style.needs_tokens and is_marker(part, style.end) and not self.is_open:
            return "", []
        match self._state:
            case "possible":
                return "", self._begin(part)
            case "open" if is_marker(part, style.end) or is_marker(part, style.call_start):
                self._state = "none" if self._has_answer else "closed"
                return self._end_label(), [] if part == style.end else self._answer(part)
            case "open":
                return self._thought(part), []
            case "closed":
                return "", self._skip_gap(part)
            case "none":
                return "", self._answer(part)

    def flush(self) -> tuple[str, list[str]]:
        if self.is_open:
            return self._end_label() + self._thoughts.flush(), []
        return "", self._held if self._state == "possible" else []

    def _open(self) -> str:
        thought = self._end_label()
        self._state, self._held, self._label = "open", [], ""
        self._thoughts.begin()
        return thought

    def _begin(self, part: str) -> list[str]:
        if is_marker(part, self._style.start):
            self._open()
            return []
        if part.strip(WHITESPACE):
            return self._answer(part)
        self._held.append(part)
        return []

    def _thought(self, part: str) -> str:
        if self._label is not None:
            label, part = self._style.label, self._label + part
            if label.startswith(part) and part != label:
                self._label = part
                return ""
            self._label, part = None, part.removeprefix(label)
        return self._thoughts.feed(part)

    def _end_label(self) -> str:
        label, self._label = self._label, None
        return self._thoughts.feed(label or "")

    def _skip_gap(self, part: str) -> list[str]:
        if isinstance(part, Marker) and part in self._style.wrapper[:1] and not self._is_wrapped:
            self._is_wrapped = True
            return []
        gap = len(part) - len(part.lstrip(WHITESPACE))
        if self._constrained:
            gap = min(gap, self._gap_left)
            self._gap_left -= gap
        if gap == len(part):
            return []
        # Slicing would turn a marker into plain text.
        return self._answer(part[gap:] if gap else part)

    def _answer(self, part: str) -> list[str]:
        self._state, self._has_answer = "none", True
        if self._is_wrapped and self._held and not part.strip(WHITESPACE):
            self._held.append(part)
            return []
        held, self._held = self._held, []
        may_be_last = self._is_wrapped and is_marker(part, self._style.wrapper[1])
        (self._held if may_be_last else held).append(part)
        return held


class MessageSplitter:
    """Does the same for addressed messages, of which those to `TO_SELF` are the reasoning.

    Text that proves not to be a message's header is part of the answer.
    """

    def __init__(self, style: Messages, continues: bool) -> None:
        self.is_open = False
        self._end = style.end
        self._header: list[str] | None = None if continues else []
        self._thoughts = _Thoughts()
        self._has_answer = continues
        self._is_new_message = not continues

    def feed(self, part: str) -> tuple[str, list[str]]:
        if self._header is not None:
            return "", self._read_header(self._header, part)
        if is_marker(part, self._end):
            self._header, self.is_open, self._is_new_message = [], False, True
            return "", []
        return (self._thoughts.feed(part), []) if self.is_open else ("", self._answer([part]))

    def flush(self) -> tuple[str, list[str]]:
        if self._header is None:
            return self._thoughts.flush() if self.is_open else "", []
        held = "".join(self._header)
        has_fields = RECIPIENT in held or CHANNEL in held
        return "", [] if self._thoughts.has_text or self._has_answer or has_fields else self._header

    def _read_header(self, header: list[str], part: str) -> list[str]:
        if is_marker(part, MESSAGE_BODY) and self._is_whole(address := _address("".join(header))):
            self._header = None
            self._thoughts.begin()
            return self._begin_body(address)
        header.append(part)
        text = "".join(header)
        address = _address(text)
        fits = NEXT_SENDER.startswith(address) or self._may_go_on(address)
        if fits and len(text) <= _LONGEST_HEADER:
            return []
        self._header = None
        return self._answer(header)

    def _is_whole(self, address: str) -> bool:
        return not address or bool(_ADDRESS.fullmatch(address))

    def _may_go_on(self, address: str) -> bool:
        return RECIPIENT.startswith(address) or self._is_whole(address)

    def _begin_body(self, address: str) -> list[str]:
        self.is_open = address == RECIPIENT + TO_SELF
        return []

    def _answer(self, parts: list[str]) -> list[str]:
        gap = [_BETWEEN_MESSAGES] if self._has_answer and self._is_new_message else []
        self._has_answer, self._is_new_message = True, False
        return gap + parts


class HarmonySplitter(MessageSplitter):
    """Reasoning is on the analysis channel. A message to a tool goes on as `HARMONY` has it."""

    def _is_whole(self, address: str) -> bool:
        return _after_fields(address) in ("", *_CONTENT_TYPES)

    def _may_go_on(self, address: str) -> bool:
        rest = _after_fields(address)
        return any(word.startswith(rest) for word in (RECIPIENT, *_CONTENT_TYPES))

    def _begin_body(self, address: str) -> list[str]:
        # The model sometimes starts a header over, so the last of each field counts.
        recipient, channel = (["", *field.findall(address)][-1] for field in (_ADDRESS, _CHANNEL))
        if recipient in ("", SENDER, TO_USER):
            self.is_open = channel == ANALYSIS
            return []
        name = recipient.removeprefix(FUNCTIONS) or recipient
        return self._answer([Marker(RECIPIENT), name, MESSAGE_BODY])


def _after_fields(address: str) -> str:
    fields = _HARMONY_FIELDS.match(address)
    assert fields
    return address[fields.end() :].lstrip(WHITESPACE)


def _address(header: str) -> str:
    return header.lstrip(WHITESPACE).removeprefix(NEXT_SENDER).strip(WHITESPACE)
