"""Turns any form of prompt into token ids that the model can take."""

import os
import reprlib
from collections.abc import Sequence
from typing import cast

from transformers import PreTrainedTokenizerFast

from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.request import Chat, Message, Prompt, Tokens

_ROLES = ("system", "user", "assistant", "tool")

# Text up to this long is always tokenized whole, so that a refusal gives its exact length.
_SHORT_TEXT_CHARACTERS = 2**17


class PromptEncoder:
    """Threads may share it."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, vocab_size: int, context_length: int
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._context_length = context_length
        # Otherwise the library starts a thread on every core, and those belong to the ranks.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def encode(self, prompt: Prompt) -> tuple[int, ...]:
        """At least one id, all in the vocabulary, with room in the context for one more."""
        match prompt:
            case Tokens():
                ids = prompt.ids
            case Chat():
                # A template writes its own BOS.
                ids = self._tokenize(self._render(prompt.messages), add_special_tokens=False)
            case str():
                ids = self._tokenize(prompt, add_special_tokens=True)

        if not ids:
            raise InvalidRequestError("the prompt is empty")
        if len(ids) >= self._context_length:
            raise self._too_long(f"{len(ids)} tokens")
        for position, token in enumerate(ids):
            if not 0 <= token < self._vocab_size:
                raise InvalidRequestError(
                    f"token id {token}, at position {position} of the prompt, is outside the "
                    f"vocabulary of {self._vocab_size} tokens"
                )
        return tuple(ids)

    def _render(self, messages: Sequence[Message]) -> str:
        if not self.has_chat_template:
            raise InvalidRequestError("the model has no chat template: send the prompt as raw text")
        if len(messages) >= self._context_length:
            raise self._too_long(f"{len(messages)} messages")
        if not messages:
            raise InvalidRequestError("the prompt is empty: it has no messages")
        for index, message in enumerate(messages):
            if message.role not in _ROLES:
                raise InvalidRequestError(
                    f"messages[{index}] has the unknown role {reprlib.repr(message.role)}; "
                    f"the roles are {', '.join(_ROLES)}"
                )
        if not any(message.content for message in messages):
            raise InvalidRequestError("the prompt is empty: no message has any content")

        turns = [{"role": message.role, "content": message.content} for message in messages]
        try:
            text = self._tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequestError(f"the model's chat template failed: {error}") from None
        return cast(str, text)

    def _tokenize(self, text: str, add_special_tokens: bool) -> Sequence[int]:
        """Tries ever longer prefixes, so that the work is bounded by the context, not the text."""
        if not text:
            return ()
        characters = _SHORT_TEXT_CHARACTERS
        while True:
            # Unlike `encode`, the batch call lets go of the GIL, which the event loop needs.
            [encoding] = self._tokenizer.backend_tokenizer.encode_batch_fast(
                [text[:characters]], add_special_tokens=add_special_tokens
            )
            if characters >= len(text):
                return encoding.ids
            # Cutting changes only the tokens beside the cut, so twice the context settles it.
            if len(encoding) >= 2 * self._context_length:
                raise self._too_long(f"{len(text)} characters and over {len(encoding)} tokens")
            characters *= 4

    def _too_long(self, size: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"the prompt is too long: it has {size}, and must leave room for an answer in the "
            f"context length of {self._context_length} tokens"
        )
