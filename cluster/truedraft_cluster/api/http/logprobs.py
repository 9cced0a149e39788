"""Logprobs in the layouts of OpenAI and vLLM, with the offset of each token in the text."""

import codecs
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

from truedraft_cluster.api.http.endpoint import Json
from truedraft_cluster.frontend.tokenizer import Vocabulary
from truedraft_cluster.scheduler.detokenizer import Detokenizer
from truedraft_workers.protocol.plan import Logprob

# OpenAI reports this logprob for a token that has no chance.
_IMPOSSIBLE = -9999.0

_TokenBytes = Callable[[int], bytes]


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE


def token_text(data: bytes) -> str:
    """Parts of characters are spelled out, so that different tokens keep different names."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(logprobs: Sequence[Logprob], token_bytes: _TokenBytes) -> Json:
    def entry(token: int, logprob: float) -> Json:
        data = token_bytes(token)
        return {"token": token_text(data), "bytes": list(data), "logprob": finite(logprob)}

    def position(each: Logprob) -> Json:
        top = [entry(*alternative) for alternative in each.top]
        return entry(each.token, each.logprob) | {"top_logprobs": top}

    # The encoder builds one entry at a time. Building them all here would set off full garbage
    # collections, which stop every thread.
    return {"content": [partial(position, each) for each in logprobs], "refusal": None}


def completion_logprobs(
    tokens: Sequence[int],
    logprobs: Sequence[Logprob | None],
    offsets: Sequence[int],
    token_bytes: _TokenBytes,
) -> Json:
    def top(each: Logprob) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in (*each.top, (each.token, each.logprob)):
            named.setdefault(token_text(token_bytes(token)), finite(logprob))
        return named

    return {
        "tokens": [token_text(token_bytes(token)) for token in tokens],
        "token_logprobs": [each and finite(each.logprob) for each in logprobs],
        "top_logprobs": [each and top(each) for each in logprobs],
        "text_offset": offsets,
    }


def prompt_logprobs(logprobs: Sequence[Logprob], token_bytes: _TokenBytes) -> list[Json | None]:
    def position(each: Logprob) -> Json:
        ranks = {token: rank for rank, (token, _) in enumerate(each.top, 1)}
        return {
            str(token): {
                "logprob": finite(logprob),
                "rank": ranks.get(token),
                "decoded_token": token_text(token_bytes(token)),
            }
            for token, logprob in ((each.token, each.logprob), *each.top)
        }

    return [None, *map(position, logprobs)]


class _Cursor:
    """Counts characters as bytes arrive. Tokens that share a character start where it does."""

    def __init__(self, position: int) -> None:
        self.position = position
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def advance(self, data: bytes) -> int:
        """Returns where `data` starts."""
        unfinished, _ = self._decoder.getstate()
        text = self._decoder.decode(data)
        # If `data` does not finish the pending character, a replacement mark comes before it.
        offset = self.position + bool(unfinished and text.startswith("\ufffd"))
        self.position += len(text)
        return offset


def decoded_offsets(text: str, ids: Sequence[int], vocabulary: Vocabulary) -> list[int]:
    """Where each token starts in the text that the ids decode to, which may lack a first space."""
    cursor = _Cursor(0)
    offsets = [cursor.advance(vocabulary.token_bytes(token)) for token in ids]
    dropped = max(0, cursor.position - len(text))
    return [max(0, offset - dropped) for offset in offsets]


def encoded_offsets(text: str, ids: Sequence[int], vocabulary: Vocabulary) -> list[int]:
    """Where each token starts in the text that the ids were made from.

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
    """Where each generated token starts.

    It decodes the answer again, because an update holds back text that may begin a stop string.
    """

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
