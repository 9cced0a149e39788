"""Turns any form of prompt into token ids that the model can take."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Encoding
from transformers import PreTrainedTokenizerFast

from truedraft_cluster.frontdoor.chat_template import render_chat, template_reads
from truedraft_cluster.frontdoor.checks import check_size, check_tokens
from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.lanes import Budget
from truedraft_cluster.frontdoor.limits import MAX_CHARACTERS_PER_TOKEN, MAX_TOKENIZE_CHARACTERS
from truedraft_cluster.frontdoor.request import Chat, Prompt, Tokens

# Text up to this long is always tokenized whole, so that a refusal gives its exact length.
_SHORT_TEXT_CHARACTERS = 2**17


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    ids: tuple[int, ...]
    """At least one, all in the vocabulary, with room in the context for one more."""
    rendered: str = ""
    """What the template made of a chat."""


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
                rendered = render_chat(self._tokenizer, prompt, budget)
                # A template writes its own BOS.
                ids = self._bounded_ids("prompt", rendered, budget, add_special_tokens=False)
            case str():
                ids = self._bounded_ids("prompt", prompt, budget, add_special_tokens=True)
        if not ids:
            raise InvalidRequestError("the prompt is empty")
        return EncodedPrompt(
            self._checked("prompt", ids, self._context_length - 1, budget), rendered
        )

    def encode_prediction(self, text: str, budget: Budget) -> tuple[int, ...]:
        ids = self._bounded_ids("prediction", text, budget, add_special_tokens=False)
        return self._checked("prediction", ids, self._context_length, budget)

    def tokenize(
        self, prompt: str | Chat, add_special_tokens: bool, budget: Budget
    ) -> tuple[int, ...]:
        """It need not fit the context. A chat gets only the special tokens of its template."""
        if isinstance(prompt, Chat):
            prompt, add_special_tokens = render_chat(self._tokenizer, prompt, budget), False
        check_size("the text to tokenize", prompt, MAX_TOKENIZE_CHARACTERS, "characters")
        return tuple(self._encode(prompt, budget, add_special_tokens).ids)

    def _checked(self, what: str, ids: Sequence[int], most: int, budget: Budget) -> tuple[int, ...]:
        if len(ids) > most:
            raise self._too_long(what, f"{len(ids)} tokens")
        budget.allow(len(ids))
        check_tokens(ids, f"the {what}", self._vocab_size)
        return tuple(ids)

    def _bounded_ids(
        self, what: str, text: str, budget: Budget, add_special_tokens: bool
    ) -> Sequence[int]:
        """Tries ever longer prefixes, so that the work is bounded by the context, not the text."""
        if not text:
            return ()
        # Tokenizing takes about a hundred bytes a character, however few tokens come of it.
        most = max(MAX_TOKENIZE_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * self._context_length)
        if len(text) > most:
            raise self._too_long(what, f"{len(text)} characters, over the limit of {most}")
        characters = _SHORT_TEXT_CHARACTERS
        while True:
            encoding = self._encode(text[:characters], budget, add_special_tokens)
            if characters >= len(text):
                return encoding.ids
            # Cutting changes only the tokens beside the cut, so twice the context settles it.
            if len(encoding) >= 2 * self._context_length:
                size = f"{len(text)} characters and over {len(encoding)} tokens"
                raise self._too_long(what, size)
            characters *= 4

    def _encode(self, text: str, budget: Budget, add_special_tokens: bool) -> Encoding:
        budget.allow(len(text))
        # Unlike `encode`, the batch call lets go of the GIL, which the event loop needs.
        [encoding] = self._tokenizer.backend_tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return encoding

    def _too_long(self, what: str, size: str) -> InvalidRequestError:
        need = "leave room for an answer" if what == "prompt" else "fit"
        return InvalidRequestError(
            f"the {what} is too long: it has {size}, and must {need} in the "
            f"context length of {self._context_length} tokens"
        )
