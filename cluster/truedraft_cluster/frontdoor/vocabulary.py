"""From token ids back to text and bytes."""

import codecs
from collections.abc import Sequence

from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from truedraft_cluster.coordinator.detokenizer import BYTE_TOKEN, Detokenizer
from truedraft_cluster.frontdoor.checks import check_size, check_tokens
from truedraft_cluster.frontdoor.lanes import Budget
from truedraft_cluster.frontdoor.limits import MAX_DETOKENIZE_TOKENS

_BYTE_OF_CHARACTER: dict[str, int] = {c: byte for byte, c in bytes_to_unicode().items()}


class Vocabulary:
    """Threads may share it."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, size: int) -> None:
        """`size` is the model's. Its padding has no text."""
        self.size = size
        self._backend = tokenizer.backend_tokenizer
        self._size_with_added = max(size, self._backend.get_vocab_size())
        self._added = self._backend.get_added_tokens_decoder()
        self.special_ids: dict[str, int] = {
            token.content: token_id
            for token_id, token in self._added.items()
            if token.special and token_id < size
        }
        self._is_byte_level = self._decodes("\u0120a", " a")
        self._has_byte_fallback = self._decodes("<0x41>", "A")
        self._marks_spaces = self._decodes("\u2581a", " a")

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds within a text, which may be only part of a character."""
        token: str = self._backend.id_to_token(token_id) or ""
        if self._has_byte_fallback and (byte := BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if self._marks_spaces:
            return token.replace("\u2581", " ").encode()
        spells_bytes = self._is_byte_level and token_id not in self._added
        if spells_bytes and all(character in _BYTE_OF_CHARACTER for character in token):
            return bytes(_BYTE_OF_CHARACTER[character] for character in token)
        return token.encode()

    def decode(self, ids: Sequence[int], skip_special_tokens: bool, budget: Budget) -> str:
        check_size("token_ids", ids, MAX_DETOKENIZE_TOKENS)
        budget.allow(len(ids))
        check_tokens(ids, "token_ids", self._size_with_added)
        # The batch call lets go of the GIL.
        [text] = self._backend.decode_batch([list(ids)], skip_special_tokens=skip_special_tokens)
        return str(text)

    def echo(self, ids: Sequence[int]) -> str:
        """A prompt's text, less any unfinished last character, which its completion will have."""
        data = b"".join(map(self.token_bytes, ids))
        if not self._backend.decode(list(ids[:1]), skip_special_tokens=False).startswith(" "):
            data = data.removeprefix(b" ")
        return codecs.utf_8_decode(data, "replace", False)[0]

    def starts(self, text: str) -> list[int]:
        """Where the tokenizer says that each token of a raw prompt starts."""
        [encoding] = self._backend.encode_batch([text])
        return [start for start, _ in encoding.offsets]

    def detokenizer(self, prompt_ids: Sequence[int], skip_special_tokens: bool) -> Detokenizer:
        shown = () if skip_special_tokens else self.special_ids.values()
        return Detokenizer(self._backend, frozenset(shown), prompt_ids)

    def _decodes(self, token: str, text: str) -> bool:
        """After another token, since decoders treat the first apart."""
        decoder = self._backend.decoder
        return decoder is not None and decoder.decode(["x", token]) == "x" + text
