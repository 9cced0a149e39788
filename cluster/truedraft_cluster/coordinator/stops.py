"""Finds stop strings in text as it arrives."""

from bisect import bisect_right
from collections.abc import Iterable

from truedraft_cluster.coordinator.detokenizer import common_length
from truedraft_cluster.frontdoor.formats.markers import Marker
from truedraft_cluster.frontdoor.formats.reasoning import ReasoningSyntax


class StopStrings:
    """Holds back the longest ending that may begin one, so no part of a match is ever returned.

    A character costs one comparison with each string, however much is held back.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._sorted = tuple(sorted(stops))
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str, armed: bool, token_id: int | None = None) -> str:
        """The text that is now final. A string that ends in `text` counts only if `armed`."""
        if not self._sorted:
            return text
        window, first_end = self._held + text, len(self._held) + 1
        for end in range(first_end, len(window) + 1) if armed else ():
            if window.endswith(self._sorted, 0, end):
                ending_here = (stop for stop in self._sorted if window.endswith(stop, 0, end))
                self.matched, self._held = max(ending_here, key=len), ""
                return window[: end - len(self.matched)]
        start = 0
        while start < len(window) and not self._begins_one(window[start:]):
            start += 1
        self._held = window[start:]
        return window[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_one(self, text: str) -> bool:
        """The strings that go on from a text sort directly after it."""
        after = bisect_right(self._sorted, text)
        return after < len(self._sorted) and self._sorted[after].startswith(text)


class AnswerStops(StopStrings):
    """Seeks the strings only in what the reply's parser takes for the answer.

    The reasoning passes, with the markers and whitespace around it. A string that is exactly one
    of those markers still stops there, since it can mean nothing else.
    """

    def __init__(self, stops: Iterable[str], syntax: ReasoningSyntax) -> None:
        super().__init__(stops)
        self._finder, self._splitter = syntax.finder(), syntax.splitter()
        self._undecided: list[str] = []
        self._armed = False

    def push(self, text: str, armed: bool, token_id: int | None = None) -> str:
        parts = self._finder.feed(token_id, text)
        self._armed = armed
        return "".join(self._take(part) for part in parts if self.matched is None)

    def flush(self) -> str:
        if self.matched is not None:
            return ""
        unfinished = self._finder.flush()
        text = self._take(unfinished) if unfinished else ""
        if self.matched is None:
            text += self._release("".join(self._splitter.flush()[1]))
        return text + super().flush()

    def _take(self, part: str) -> str:
        self._undecided.append(part)
        answer = "".join(self._splitter.feed(part)[1])
        if isinstance(part, Marker) and part in self._sorted:
            answer = answer or part
        decided = answer or self._splitter.is_open or isinstance(part, Marker)
        return self._release(answer) if decided else ""

    def _release(self, answer: str) -> str:
        """`answer` ends the undecided text, but may start with a gap that the parser has added."""
        text, self._undecided = "".join(self._undecided), []
        start = len(text) - common_length(text[::-1], answer[::-1])
        passed = super().flush() + text[:start] if start else ""
        return passed + super().push(text[start:], self._armed)
