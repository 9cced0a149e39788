"""Where tokens start in a text, counted in characters."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from truedraft_cluster.coordinator.detokenizer import Detokenizer
from truedraft_cluster.frontdoor.vocabulary import Vocabulary


class _Cursor:
    """The tokens that share a character all start where it does."""

    def __init__(self, position: int) -> None:
        self.position = position
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def advance(self, data: bytes) -> int:
        """Returns where `data` starts."""
        unfinished, _ = self._decoder.getstate()
        text = self._decoder.decode(data)
        # Bytes that these fail to finish become a replacement mark, which comes first.
        offset = self.position + bool(unfinished and text.startswith("\ufffd"))
        self.position += len(text)
        return offset


def decoded_offsets(text: str, ids: Sequence[int], vocabulary: Vocabulary) -> list[int]:
    """In the text that the ids decode to, which may lack the space before its first word."""
    cursor = _Cursor(0)
    offsets = [cursor.advance(vocabulary.token_bytes(token)) for token in ids]
    dropped = max(0, cursor.position - len(text))
    return [max(0, offset - dropped) for offset in offsets]


def encoded_offsets(text: str, ids: Sequence[int], vocabulary: Vocabulary) -> list[int]:
    """In the text that the ids were made from.

    The tokenizer's own offsets go wrong after a byte that its vocabulary lacks. They serve only
    for tokens that the text does not spell: a BOS, an added space, or a normalized character.
    """
    spellings = [vocabulary.token_bytes(token) for token in ids]
    used = set(b"".join(spellings))
    kept = [(byte, at) for at, c in enumerate(text) for byte in c.encode() if byte in used]
    data, positions = bytes(byte for byte, _ in kept), [at for _, at in kept]
    offsets = [0]
    cursor: int | None = 0
    for spelling, start in zip(spellings, vocabulary.starts(text), strict=False):
        at = bisect_left(positions, start) if cursor is None else cursor
        spelled = bool(spelling) and data.startswith(spelling, at)
        offsets.append(max(offsets[-1], positions[at] if spelled else start))
        cursor = at + len(spelling) if spelled else None
    return offsets[1:]


class OutputOffsets:
    """Decodes the answer again, since the text that tokens release waits while it may be a stop."""

    def __init__(self, vocabulary: Vocabulary, detokenizer: Detokenizer, start: int) -> None:
        self._token_bytes = vocabulary.token_bytes
        self._detokenizer = detokenizer
        self._decoded = start
        self._cursor = _Cursor(start)

    def extend(self, ids: Sequence[int]) -> list[int]:
        return [self._advance(token) for token in ids]

    def _advance(self, token: int) -> int:
        shown = self._detokenizer.shows(token)
        offset = self._cursor.advance(self._token_bytes(token) if shown else b"")
        start, piece = self._decoded, self._detokenizer.push(token)
        self._decoded += len(piece)
        if piece and not self._detokenizer.holds_text:
            # Decoders drop a first space, and each has its own way with bad bytes.
            offset = max(start, offset + self._decoded - self._cursor.position)
            self._cursor = _Cursor(self._decoded)
        return offset
