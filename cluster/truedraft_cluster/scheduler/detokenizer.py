"""Turns token ids into text as they arrive, and cuts that text at stop strings."""

import codecs
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import islice

from tokenizers import Tokenizer

from truedraft_cluster.protocol.engine import ReasoningSyntax
from truedraft_cluster.structured.reasoning_parser import splitter_for
from truedraft_cluster.structured.syntax import Marker, MarkerFinder

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_REPLACEMENT = "\ufffd"

_CONTEXT_TOKENS = 3
"""An unfinished UTF-8 character has at most three bytes, and a token at least one."""


class Detokenizer:
    """The pieces returned, joined, equal decoding all the ids at once, less hidden special tokens.

    A token's text is what it adds to the text of the few tokens before it. That finishes split
    characters, keeps the space that SentencePiece strips from a first token, and costs the same
    however long the output is.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        shown_ids: frozenset[int] = frozenset(),
        prompt_ids: Sequence[int] = (),
    ) -> None:
        """With `prompt_ids`, the pieces are what the ids add to the prompt's text."""
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._hidden_ids = {i for i, token in added.items() if token.special} - shown_ids
        self._context, self._undecoded = self._state_after(prompt_ids)
        self._withheld = ""

    @property
    def holds_text(self) -> bool:
        return bool(self._undecoded or self._withheld)

    @property
    def within_character(self) -> bool:
        data = b"".join(map(self._byte, self._undecoded[-_CONTEXT_TOKENS:]))
        return bool(self._withheld) or codecs.utf_8_decode(data, "replace", False)[1] < len(data)

    def shows(self, token_id: int) -> bool:
        return (
            token_id not in self._hidden_ids and self._tokenizer.id_to_token(token_id) is not None
        )

    def push(self, token_id: int) -> str:
        """The text that this token makes final, which may be none."""
        if not self.shows(token_id):
            return ""
        self._undecoded.append(token_id)
        if self._byte(token_id):
            # Byte fallback decodes a run of these as one: a bad byte spoils those before it too.
            return ""
        text = self.flush()
        # A last replacement mark may be the start of a character that the next token finishes.
        if text.endswith(_REPLACEMENT):
            text, self._withheld = text[:-1], _REPLACEMENT
        return text

    def flush(self) -> str:
        """All text not yet returned."""
        window = self._context + self._undecoded
        returned = self._decode(self._context).removesuffix(self._withheld)
        text = self._decode(window)
        self._context, self._undecoded, self._withheld = window[-_CONTEXT_TOKENS:], [], ""
        # The text extends what was returned, unless the prompt ended within a character.
        return text[_common_prefix_length(returned, text) :]

    def _state_after(self, prompt_ids: Sequence[int]) -> tuple[list[int], list[int]]:
        """The context and the undecoded ids at the prompt's end.

        Of byte tokens it keeps only an unfinished character, since part of a run may be invalid
        UTF-8.
        """
        words = (i for i in reversed(prompt_ids) if self.shows(i) and not self._byte(i))
        last = prompt_ids[-_CONTEXT_TOKENS:]
        data = b"".join(self._byte(token_id) or b" " for token_id in last)
        _, finished = codecs.utf_8_decode(data, "replace", False)
        return list(islice(words, _CONTEXT_TOKENS))[::-1], list(last[finished:])

    def _byte(self, token_id: int) -> bytes:
        match = BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token_id) or "")
        return bytes.fromhex(match[1]) if match else b""

    def _decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text


class StopStrings:
    """Holds back text that may begin a stop string, so no part of a match is ever returned.

    A character costs one comparison with each string, however much is held back.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._sorted = tuple(sorted(stops))
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str, may_stop: bool, token_id: int | None = None) -> str:
        """The text that is now final. A string that ends in `text` counts only if `may_stop`."""
        if not self._sorted:
            return text
        window, first_end = self._held + text, len(self._held) + 1
        for end in range(first_end, len(window) + 1) if may_stop else ():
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
        """In sorted order, the strings that start with a text come directly after it."""
        after = bisect_right(self._sorted, text)
        return after < len(self._sorted) and self._sorted[after].startswith(text)


class AnswerStops(StopStrings):
    """Matches stop strings only in the answer, and not in a model's reasoning.

    The reasoning passes through, with the markers and whitespace around it. A string that is
    exactly one of those markers still stops there, since it can mean nothing else.
    """

    def __init__(self, stops: Iterable[str], syntax: ReasoningSyntax) -> None:
        super().__init__(stops)
        self._finder = MarkerFinder(syntax.spelled_markers, syntax.marker_tokens)
        self._splitter = splitter_for(syntax)
        self._undecided: list[str] = []
        self._may_stop = False

    def push(self, text: str, may_stop: bool, token_id: int | None = None) -> str:
        parts = self._finder.feed(token_id, text)
        self._may_stop = may_stop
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
        start = len(text) - _common_prefix_length(text[::-1], answer[::-1])
        passed = super().flush() + text[:start] if start else ""
        return passed + super().push(text[start:], self._may_stop)


def _common_prefix_length(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
