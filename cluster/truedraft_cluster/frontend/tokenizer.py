"""Turns every form of prompt into token ids, and token ids back into text and bytes."""

import codecs
import operator
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial

from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from truedraft_cluster.config import ToolFormat
from truedraft_cluster.frontend.chat_template import (
    ChatTemplate,
    check_chat_size,
    shows_tools,
    template_variables,
)
from truedraft_cluster.frontend.control_tokens import Rendered
from truedraft_cluster.frontend.images import ImageTokens
from truedraft_cluster.frontend.process_pool import cpu_limit
from truedraft_cluster.protocol.errors import ContextLengthError, InvalidRequestError
from truedraft_cluster.protocol.limits import (
    MAX_CHARACTERS_PER_TOKEN,
    MAX_DETOKENIZE_TOKENS,
    MAX_TOKENIZE_CHARACTERS,
    check_size,
    check_tokens,
)
from truedraft_cluster.protocol.request import Chat, Prompt, TextAndPictures, Tokens
from truedraft_cluster.scheduler.detokenizer import BYTE_TOKEN, Detokenizer
from truedraft_cluster.structured.detect import detect_formats
from truedraft_cluster.structured.syntax import MARKERS
from truedraft_workers.config.images import Layout

# Text up to this long is always tokenized whole, so that a refusal gives its exact length.
_SHORT_TEXT_CHARACTERS = 2**17
_ANSWER = "A sample answer"
_BYTE_OF_CHARACTER: dict[str, int] = {c: byte for byte, c in bytes_to_unicode().items()}

_Encode = Callable[[str], Sequence[int]]


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    ids: tuple[int, ...]
    """At least one, all in the vocabulary, with room in the context for one more."""
    rendered: str = ""
    """What the template made of a chat. It ends in a marker only if the template wrote that."""
    image_starts: tuple[int, ...] = ()
    """Where each input of the vision tower starts."""


class PromptEncoder:
    """`template_seconds` is enforced by killing the process, so only a worker may set it."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        vocab_size: int,
        context_length: int,
        template_seconds: float | None = None,
        tool_format: ToolFormat | None = None,
        images: ImageTokens | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._context_length = context_length
        self._template_seconds = template_seconds
        tool_format = tool_format or detect_formats(tokenizer, "auto", "none").tool
        self._images = images
        self._template = cache(
            partial(ChatTemplate, tokenizer, tool_format=tool_format, images=images)
        )
        self.has_chat_template = bool(tokenizer.chat_template)
        self.template_variables = template_variables(tokenizer)
        # Otherwise the library starts a thread on every core, and those belong to the ranks.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

    def warm_up(self) -> None:
        """Compiles the chat template without running it."""
        for with_tools in (False, True):
            with suppress(Exception):  # Requests will say what is wrong with the template.
                self._template(with_tools).compile()

    @cached_property
    def end_of_turn(self) -> frozenset[int]:
        """The special token with which the template ends an answer, if it has one.

        A fine-tune often has a new template, while its configs give its base model's EOS token.
        """
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _ANSWER}]
        rendered = ""
        with suppress(Exception), cpu_limit(self._template_seconds):
            rendered = str(self._tokenizer.apply_chat_template(turns, tokenize=False))
        after = rendered.partition(_ANSWER)[2].lstrip()
        return frozenset(
            id_
            for id_, token in self._tokenizer.backend_tokenizer.get_added_tokens_decoder().items()
            if token.special and token.content not in MARKERS and after.startswith(token.content)
        )

    def check_chat_fits(self, chat: Chat) -> None:
        """Refuses a chat that has too many messages, calls or tools, without rendering it."""
        if len(chat.messages) >= self._context_length:
            raise self._too_long("prompt", f"{len(chat.messages)} messages")
        check_chat_size(chat)

    def encode(self, prompt: Prompt, layouts: Sequence[Layout] = ()) -> EncodedPrompt:
        """`layouts` has one for each of the prompt's pictures."""
        rendered = ""
        match prompt:
            case Tokens():
                ids = prompt.ids
            case Chat():
                self.check_chat_fits(prompt)
                chat, encode = self._render(prompt, layouts)
                ids = self._bounded_ids("prompt", chat.text, encode)
                rendered = chat.without_typed_ending()
            case str() | TextAndPictures():
                text = prompt if isinstance(prompt, str) else self._with_images(prompt, layouts)
                ids = self._bounded_ids("prompt", text, partial(self._encode, True))
        if not ids:
            raise InvalidRequestError("the prompt is empty", param="prompt")
        ids, starts = self._expanded(ids, layouts)
        if layouts and len(ids) >= self._context_length:
            note = f", with {sum(layout.tokens for layout in layouts)} of them in pictures"
            raise self._too_many_tokens("prompt", str(len(ids)), note)
        checked = self._checked("prompt", ids, self._context_length - 1)
        return EncodedPrompt(checked, rendered, tuple(starts))

    def encode_prediction(self, text: str) -> tuple[int, ...]:
        ids = self._bounded_ids("prediction", text, partial(self._encode, False))
        return self._checked("prediction", ids, self._context_length)

    def tokenize(
        self, prompt: str | Chat, add_special_tokens: bool, layouts: Sequence[Layout] = ()
    ) -> tuple[int, ...]:
        """It need not fit the context. A chat gets only the special tokens of its template."""
        encode: _Encode = partial(self._encode, add_special_tokens)
        if isinstance(prompt, Chat):
            check_chat_size(prompt)
            chat, encode = self._render(prompt, layouts)
            prompt = chat.text
        check_size("prompt", prompt, MAX_TOKENIZE_CHARACTERS, "characters", "the text to tokenize")
        return tuple(self._expanded(encode(prompt), layouts)[0])

    def _with_images(self, prompt: TextAndPictures, layouts: Sequence[Layout]) -> str:
        assert self._images
        placeholder = self._images.placeholder
        if (found := prompt.text.count(placeholder)) != len(layouts):
            raise InvalidRequestError(
                f"the text needs {placeholder} once for each of its {len(layouts)} pictures, "
                f"and has it {found} times",
                param="prompt",
            )
        texts = [*map(self._images.text, layouts), ""]
        return "".join(map(operator.add, prompt.text.split(placeholder), texts))

    def _expanded(
        self, ids: Sequence[int], layouts: Sequence[Layout]
    ) -> tuple[Sequence[int], Sequence[int]]:
        return self._images.expand(ids, layouts) if layouts and self._images else (ids, ())

    def _render(self, chat: Chat, layouts: Sequence[Layout]) -> tuple[Rendered, _Encode]:
        """Also returns the function that tokenizes the rendered text, or a prefix of it."""
        template = self._template(shows_tools(chat))
        with cpu_limit(self._template_seconds):
            rendered = template.render(chat, layouts)
        return rendered, partial(template.control_tokens.encode, marks=rendered.marks)

    def _checked(self, what: str, ids: Sequence[int], most: int) -> tuple[int, ...]:
        if len(ids) > most:
            raise self._too_many_tokens(what, str(len(ids)))
        check_tokens(what, ids, self._vocab_size, f"the {what}")
        return tuple(ids)

    def _bounded_ids(self, what: str, text: str, encode: _Encode) -> Sequence[int]:
        """Tries ever longer prefixes, so that the work is bounded by the context, not the text."""
        if not text:
            return ()
        # Tokenizing takes about a hundred bytes a character, however few tokens come of it.
        most = max(MAX_TOKENIZE_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * self._context_length)
        if len(text) > most:
            raise self._too_long(what, f"{len(text)} characters, over the limit of {most}")
        characters = _SHORT_TEXT_CHARACTERS
        while True:
            ids = encode(text[:characters])
            if characters >= len(text):
                return ids
            # Cutting changes only the tokens beside the cut, so twice the context settles it.
            if len(ids) >= 2 * self._context_length:
                raise self._too_many_tokens(what, f"over {len(ids)}")
            characters *= 4

    def _encode(self, add_special_tokens: bool, text: str) -> Sequence[int]:
        # Only the batch call can skip computing offsets.
        [encoding] = self._tokenizer.backend_tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        ids: list[int] = encoding.ids
        wants_one = add_special_tokens and self._tokenizer.init_kwargs.get("single_bos")
        return ids[1:] if wants_one and ids[:2] == [self._tokenizer.bos_token_id] * 2 else ids

    def _too_many_tokens(self, what: str, count: str, note: str = "") -> InvalidRequestError:
        if what != "prompt":
            return self._too_long(what, f"{count} tokens")
        # Coding agents look for Anthropic's wording or OpenAI's, and then shorten the conversation.
        return ContextLengthError(
            f"the prompt is too long: {count} tokens > {self._context_length - 1} maximum{note}. "
            f"This model's maximum context length is {self._context_length} tokens, "
            "which must leave room for an answer",
            param=what,
        )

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


class Vocabulary:
    """The text and the bytes of tokens. Threads may share it."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, size: int) -> None:
        """`size` is the model's, which may be padded with ids that have no text."""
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

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        check_size("token_ids", ids, MAX_DETOKENIZE_TOKENS)
        check_tokens("token_ids", ids, self._size_with_added)
        return str(self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def echo(self, ids: Sequence[int]) -> str:
        """A prompt's text, less any unfinished last character, which its completion will have."""
        data = b"".join(map(self.token_bytes, ids))
        if not self._backend.decode(list(ids[:1]), skip_special_tokens=False).startswith(" "):
            data = data.removeprefix(b" ")
        return codecs.utf_8_decode(data, "replace", False)[0]

    def starts(self, text: str) -> list[int]:
        """Where the tokenizer says that each token of a raw prompt starts."""
        [encoding] = self._backend.encode_batch([text])  # Unlike `encode`, it releases the GIL.
        return [start for start, _ in encoding.offsets]

    def detokenizer(self, prompt_ids: Sequence[int], skip_special_tokens: bool) -> Detokenizer:
        shown = () if skip_special_tokens else self.special_ids.values()
        return Detokenizer(self._backend, frozenset(shown), prompt_ids)

    def _decodes(self, token: str, text: str) -> bool:
        """Decodes it after another token, because decoders treat the first one differently."""
        decoder = self._backend.decoder
        return decoder is not None and decoder.decode(["x", token]) == "x" + text
