"""Turns any form of prompt into token ids that the model can take.

From token ids back to text and bytes.
"""

import codecs
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from truedraft_cluster.config import ToolFormat
from truedraft_cluster.frontend.chat_template import ChatTemplate, shows_tools, template_reads
from truedraft_cluster.frontend.control_tokens import Rendered
from truedraft_cluster.frontend.executors import Budget
from truedraft_cluster.protocol.errors import ContextLengthError, InvalidRequestError
from truedraft_cluster.protocol.limits import (
    MAX_CHARACTERS_PER_TOKEN,
    MAX_DETOKENIZE_TOKENS,
    MAX_TOKENIZE_CHARACTERS,
    check_size,
    check_tokens,
)
from truedraft_cluster.protocol.request import Chat, Prompt, Tokens
from truedraft_cluster.scheduler.detokenizer import BYTE_TOKEN, Detokenizer
from truedraft_cluster.structured.detect import detect_formats

# Text up to this long is always tokenized whole, so that a refusal gives its exact length.
_SHORT_TEXT_CHARACTERS = 2**17

_Encode = Callable[[str], Sequence[int]]


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    ids: tuple[int, ...]
    """At least one, all in the vocabulary, with room in the context for one more."""
    rendered: str = ""
    """What the template made of a chat. It ends in a marker only if the template wrote that."""


class PromptEncoder:
    """Threads may share it."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        vocab_size: int,
        context_length: int,
        tool_format: ToolFormat | Literal["auto"] = "auto",
    ) -> None:
        self._tokenizer = tokenizer
        tool_format = detect_formats(tokenizer, tool_format, "none").tool
        self._template = cache(partial(ChatTemplate, tokenizer, tool_format=tool_format))
        self._vocab_size = vocab_size
        self._context_length = context_length
        # Otherwise the library starts a thread on every core, and those belong to the ranks.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def template_reads(self, name: str) -> bool:
        """Whether a variable of that name can change what the chat template writes."""
        return template_reads(self._tokenizer, name)

    def encode(self, prompt: Prompt, budget: Budget) -> EncodedPrompt:
        rendered = ""
        match prompt:
            case Tokens():
                ids = prompt.ids
            case Chat():
                if len(prompt.messages) >= self._context_length:
                    raise self._too_long("prompt", f"{len(prompt.messages)} messages")
                chat, encode = self._render(prompt, budget)
                ids = self._bounded_ids("prompt", chat.text, encode, budget)
                rendered = chat.without_typed_ending()
            case str():
                ids = self._bounded_ids("prompt", prompt, partial(self._encode, True), budget)
        if not ids:
            raise InvalidRequestError("the prompt is empty", param="prompt")
        return EncodedPrompt(
            self._checked("prompt", ids, self._context_length - 1, budget), rendered
        )

    def encode_prediction(self, text: str, budget: Budget) -> tuple[int, ...]:
        ids = self._bounded_ids("prediction", text, partial(self._encode, False), budget)
        return self._checked("prediction", ids, self._context_length, budget)

    def tokenize(
        self, prompt: str | Chat, add_special_tokens: bool, budget: Budget
    ) -> tuple[int, ...]:
        """It need not fit the context. A chat gets only the special tokens of its template."""
        encode: _Encode = partial(self._encode, add_special_tokens)
        if isinstance(prompt, Chat):
            chat, encode = self._render(prompt, budget)
            prompt = chat.text
        check_size("prompt", prompt, MAX_TOKENIZE_CHARACTERS, "characters", "the text to tokenize")
        budget.allow(len(prompt))
        return tuple(encode(prompt))

    def _render(self, chat: Chat, budget: Budget) -> tuple[Rendered, _Encode]:
        """With the way to tokenize its text, or any start of that."""
        template = self._template(shows_tools(chat))
        rendered = template.render(chat, budget)
        return rendered, partial(template.control_tokens.encode, marks=rendered.marks)

    def _checked(self, what: str, ids: Sequence[int], most: int, budget: Budget) -> tuple[int, ...]:
        if len(ids) > most:
            raise self._too_long(what, f"{len(ids)} tokens")
        budget.allow(len(ids))
        check_tokens(what, ids, self._vocab_size, f"the {what}")
        return tuple(ids)

    def _bounded_ids(self, what: str, text: str, encode: _Encode, budget: Budget) -> Sequence[int]:
        """Tries ever longer prefixes, so that the work is bounded by the context, not the text."""
        if not text:
            return ()
        # Tokenizing takes about a hundred bytes a character, however few tokens come of it.
        most = max(MAX_TOKENIZE_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * self._context_length)
        if len(text) > most:
            raise self._too_long(what, f"{len(text)} characters, over the limit of {most}")
        characters = _SHORT_TEXT_CHARACTERS
        while True:
            budget.allow(min(characters, len(text)))
            ids = encode(text[:characters])
            if characters >= len(text):
                return ids
            # Cutting changes only the tokens beside the cut, so twice the context settles it.
            if len(ids) >= 2 * self._context_length:
                size = f"{len(text)} characters and over {len(ids)} tokens"
                raise self._too_long(what, size)
            characters *= 4

    def _encode(self, add_special_tokens: bool, text: str) -> Sequence[int]:
        # Unlike `encode`, the batch call lets go of the GIL, which the event loop needs.
        [encoding] = self._tokenizer.backend_tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        ids: list[int] = encoding.ids
        return ids

    def _too_long(self, what: str, size: str) -> InvalidRequestError:
        start, context = f"the {what} is too long: it has {size}", self._context_length
        if what != "prompt":
            return InvalidRequestError(
                f"{start}, and must fit in the context length of {context} tokens",
                param=what,
            )
        return ContextLengthError(
            f"{start}, and must leave room for an answer. "
            f"This model's maximum context length is {context} tokens",
            param=what,
        )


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
        check_tokens("token_ids", ids, self._size_with_added)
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
