"""Turns any form of prompt into token ids that the model can take."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

from transformers import PreTrainedTokenizerFast

from truedraft_cluster.frontdoor.chat_template import ChatTemplate, shows_tools, template_reads
from truedraft_cluster.frontdoor.checks import check_size, check_tokens
from truedraft_cluster.frontdoor.control_tokens import Rendered
from truedraft_cluster.frontdoor.errors import ContextLengthError, InvalidRequestError
from truedraft_cluster.frontdoor.formats.detect import detect_formats
from truedraft_cluster.frontdoor.lanes import Budget
from truedraft_cluster.frontdoor.limits import MAX_CHARACTERS_PER_TOKEN, MAX_TOKENIZE_CHARACTERS
from truedraft_cluster.frontdoor.request import Chat, Prompt, Tokens
from truedraft_cluster.options import ToolFormat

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
            raise InvalidRequestError("the prompt is empty")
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
        check_size("the text to tokenize", prompt, MAX_TOKENIZE_CHARACTERS, "characters")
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
        check_tokens(ids, f"the {what}", self._vocab_size)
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
                f"{start}, and must fit in the context length of {context} tokens"
            )
        return ContextLengthError(
            f"{start}, and must leave room for an answer. "
            f"This model's maximum context length is {context} tokens"
        )
