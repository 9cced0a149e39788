"""Turns ids into text as they arrive."""

import codecs
import re
from collections.abc import Sequence
from itertools import islice

from tokenizers import Tokenizer

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_REPLACEMENT = "\ufffd"

_CONTEXT_TOKENS = 3
"""An unfinished UTF-8 character has at most three bytes, and a token at least one."""


def common_length(first: str, second: str) -> int:
    """Of the start that they share."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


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
        # The two part early only where the prompt ended within a character.
        return text[common_length(returned, text) :]

    def _state_after(self, prompt_ids: Sequence[int]) -> tuple[list[int], list[int]]:
        """Of byte tokens it takes only an unfinished character: part of a run may be invalid."""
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
