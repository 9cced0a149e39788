"""Splits the reasoning of a reply from its answer, as the text arrives."""

import re
from typing import Literal

from truedraft_cluster.protocol.engine import ReasoningSection, ReasoningSyntax
from truedraft_cluster.structured.syntax import (
    ANSWER_GAP,
    MESSAGE_BODY,
    MESSAGE_END,
    NEXT_SENDER,
    RECIPIENT,
    THINK_END,
    THINK_START,
    TO_SELF,
    WHITESPACE,
    Trimmer,
    is_marker,
)

_ADDRESS = re.compile(rf"{RECIPIENT}[^\s<]*")
_BETWEEN_MESSAGES = "\n\n"
_LONGEST_HEADER = 1024


def splitter_for(syntax: ReasoningSyntax) -> "ReasoningSplitter | MessageSplitter":
    if syntax.start == "messages":
        return MessageSplitter()
    return ReasoningSplitter(syntax.start, syntax.constrained)


class ReasoningSplitter:
    """Reads think tags. `feed` and `flush` return some reasoning and some parts of the answer."""

    def __init__(self, reasoning: ReasoningSection, constrained: bool) -> None:
        self._state: ReasoningSection | Literal["closed"] = reasoning
        self._constrained = constrained
        self._leading: list[str] = []
        self._trimmer = Trimmer()
        self._trimmer.pass_marker()
        self._gap_left = len(ANSWER_GAP)

    @property
    def is_open(self) -> bool:
        return self._state == "open"

    def feed(self, part: str) -> tuple[str, list[str]]:
        match self._state:
            case "possible":
                return "", self._begin(part)
            case "open" if is_marker(part, THINK_END):
                self._state = "closed"
                return "", []
            case "open":
                return self._trimmer.feed(part), []
            case "closed":
                return "", self._skip_gap(part)
            case "none":
                return "", [part]

    def flush(self) -> tuple[str, list[str]]:
        if self.is_open:
            return self._trimmer.flush(), []
        return "", self._leading if self._state == "possible" else []

    def _begin(self, part: str) -> list[str]:
        if is_marker(part, THINK_START):
            self._state = "open"
            return []
        self._leading.append(part)
        if not self._constrained and not part.strip(WHITESPACE):
            return []
        self._state = "none"
        return self._leading

    def _skip_gap(self, part: str) -> list[str]:
        gap = len(part) - len(part.lstrip(WHITESPACE))
        if self._constrained:
            gap = min(gap, self._gap_left)
            self._gap_left -= gap
        if gap == len(part):
            return []
        self._state = "none"
        # Slicing would turn a marker into plain text.
        return [part[gap:] if gap else part]


class MessageSplitter:
    """Does the same for addressed messages, of which those to `TO_SELF` are the reasoning.

    Text that proves not to be a message's header is part of the answer.
    """

    def __init__(self) -> None:
        self.is_open = False
        self._header: list[str] | None = []
        self._trimmer = Trimmer()
        self._has_thought = self._has_answer = False
        self._is_new_message = True

    def feed(self, part: str) -> tuple[str, list[str]]:
        if self._header is not None:
            return "", self._read_header(self._header, part)
        if is_marker(part, MESSAGE_END):
            self._header, self.is_open, self._is_new_message = [], False, True
            return "", []
        return (self._thought(part), []) if self.is_open else ("", self._answer([part]))

    def flush(self) -> tuple[str, list[str]]:
        if self._header is None:
            return self._trimmer.flush() if self.is_open else "", []
        held = "".join(self._header)
        is_framing = self._has_thought or self._has_answer or RECIPIENT in held
        return "", [] if is_framing else self._header

    def _read_header(self, header: list[str], part: str) -> list[str]:
        if is_marker(part, MESSAGE_BODY):
            address = _address("".join(header))
            if not address or _ADDRESS.fullmatch(address):
                self._header, self.is_open = None, address == RECIPIENT + TO_SELF
                self._trimmer.pass_marker()
                return []
        header.append(part)
        text = "".join(header)
        address = _address(text)
        unfinished = NEXT_SENDER.startswith(address) or RECIPIENT.startswith(address)
        if len(text) <= _LONGEST_HEADER and (unfinished or _ADDRESS.fullmatch(address)):
            return []
        self._header = None
        return self._answer(header)

    def _thought(self, part: str) -> str:
        text = self._trimmer.feed(part)
        if not text:
            return ""
        gap = _BETWEEN_MESSAGES if self._has_thought and self._is_new_message else ""
        self._has_thought, self._is_new_message = True, False
        return gap + text

    def _answer(self, parts: list[str]) -> list[str]:
        gap = [_BETWEEN_MESSAGES] if self._has_answer and self._is_new_message else []
        self._has_answer, self._is_new_message = True, False
        return gap + parts


def _address(header: str) -> str:
    return header.lstrip(WHITESPACE).removeprefix(NEXT_SENDER).strip(WHITESPACE)
