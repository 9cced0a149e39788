"""Splits the reasoning at the start of a reply from the answer after it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from truedraft_cluster.frontdoor.formats.markers import MarkerFinder, Trimmer, is_marker
from truedraft_cluster.frontdoor.formats.messages import MessageSplitter
from truedraft_cluster.frontdoor.formats.syntax import (
    ANSWER_GAP,
    THINK_END,
    THINK_START,
    WHITESPACE,
)

Section = Literal["none", "possible", "open"]
"""Where the prompt leaves off. If reasoning is possible, the model may open it."""
Reasoning = Section | Literal["messages"]


@dataclass(frozen=True, slots=True)
class ReasoningSyntax:
    """All that it takes to tell one reply's reasoning from its answer."""

    start: Reasoning
    constrained: bool
    spelled_markers: tuple[str, ...]
    marker_tokens: Mapping[int, str]

    def finder(self) -> MarkerFinder:
        return MarkerFinder(self.spelled_markers, self.marker_tokens)

    def splitter(self) -> "ReasoningSplitter | MessageSplitter":
        if self.start == "messages":
            return MessageSplitter()
        return ReasoningSplitter(self.start, self.constrained)


class ReasoningSplitter:
    """`feed` and `flush` give reasoning, and parts of the answer. Either may be empty."""

    def __init__(self, reasoning: Section, constrained: bool) -> None:
        self._state: Section | Literal["closed"] = reasoning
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
