"""Splits a reply made of addressed messages, as Muse's is. Those to itself are reasoning."""

import re

from truedraft_cluster.frontdoor.formats.markers import Trimmer, is_marker
from truedraft_cluster.frontdoor.formats.syntax import (
    MESSAGE_BODY,
    MESSAGE_END,
    NEXT_SENDER,
    RECIPIENT,
    TO_SELF,
    WHITESPACE,
)

_ADDRESS = re.compile(rf"{RECIPIENT}[^\s<]*")
_BETWEEN_MESSAGES = "\n\n"
_LONGEST_HEADER = 1024


class MessageSplitter:
    """Used as a `ReasoningSplitter` is. What proves not to be a header is part of the answer."""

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
