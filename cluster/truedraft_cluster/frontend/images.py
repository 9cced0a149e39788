"""Takes a request's pictures to the tower's inputs, and gives them their place in the prompt.

Pictures are fetched and measured first. The prompt is then tokenized and checked with only their
layouts, and they are decoded last.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

from tokenizers import Tokenizer

from truedraft_cluster.frontend import pictures
from truedraft_cluster.frontend.fetch import Fetcher
from truedraft_cluster.frontend.memory import Account
from truedraft_cluster.frontend.process_pool import (
    CrashError,
    ForkServer,
    OverLimitError,
    ProcessPool,
)
from truedraft_cluster.protocol import limits
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.request import Chat, Message, Picture, Prompt, TextAndPictures
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.images import ImageProcessing, Layout
from truedraft_workers.protocol.image import Image

_LOW_DETAIL_TOKENS = 256
_DETAILS = ("auto", "low", "high", "original")
_WORKERS = 2
_BLANK = Picture(b"")

_T = TypeVar("_T")
_Prompt = TypeVar("_Prompt", bound=Prompt)


@dataclass(frozen=True)
class ImageTokens:
    """Expands the placeholder that a prompt has for each picture, in the text and then in the ids.

    The text comes first, since a picture's line breaks may join their neighbours in one token.
    """

    processing: ImageProcessing
    token_id: int
    placeholder_id: int

    @property
    def placeholder(self) -> str:
        return self.processing.markup.placeholder

    @property
    def control_tokens(self) -> set[str]:
        return set(re.findall(r"<.+?>", "".join(self.processing.markup)))

    def text(self, layout: Layout) -> str:
        """The placeholder stands for each input, since a GGUF may lack the image token."""
        return self.placeholder.join(self._pieces(layout))

    def expand(self, ids: Sequence[int], layouts: Sequence[Layout]) -> tuple[list[int], list[int]]:
        """Takes the ids of a prompt with each `text`. Also returns where each input starts."""
        lengths: list[int] = []
        for layout in layouts:
            for piece in self._pieces(layout):
                lengths += [0] * piece.count(self.placeholder) + [layout.tokens // layout.images]
            lengths.pop()
        if ids.count(self.placeholder_id) != len(lengths):
            raise InvalidRequestError(
                f"the tokenizer does not keep {self.placeholder} whole here", param="prompt"
            )
        expanded: list[int] = []
        starts, remaining = [], iter(lengths)
        for id_ in ids:
            if id_ == self.placeholder_id and (length := next(remaining)):
                starts.append(len(expanded))
                expanded += [self.token_id] * length
            else:
                expanded.append(id_)
        return expanded, starts

    def _pieces(self, layout: Layout) -> list[str]:
        return self.processing.text(layout).split(self.processing.markup.token)


def image_tokens(target: Checkpoint, tokenizer: Tokenizer) -> ImageTokens | str:
    """Or else why the model takes no images."""
    if (vision := target.vision) is None:
        return target.why_no_vision
    placeholder = vision.processing.markup.placeholder
    id_ = tokenizer.token_to_id(placeholder)
    if id_ not in tokenizer.get_added_tokens_decoder():
        return f"its tokenizer has no special token {placeholder}"
    return ImageTokens(vision.processing, vision.token_id, id_)


def split_off_pictures(prompt: _Prompt) -> tuple[_Prompt, dict[str, Picture]]:
    """Leaves blanks in the prompt, which is then cheap to copy. The keys say where each stood."""
    found: dict[str, Picture] = {}

    def blanked(where: str, parts: Sequence[_T]) -> list[_T | Picture]:
        for index, part in enumerate(parts):
            if isinstance(part, Picture):
                found[f"{where}[{index}]"] = part
                if len(found) > limits.MAX_PICTURES:
                    complaint = f"is over the limit of {limits.MAX_PICTURES} pictures in a prompt"
                    raise pictures.refusal(f"{where}[{index}]", complaint)
        return [_BLANK if isinstance(part, Picture) else part for part in parts]

    def without(index: int, message: Message) -> Message:
        if isinstance(message.content, str):
            return message
        return replace(message, content=blanked(f"messages[{index}].content", message.content))

    if isinstance(prompt, TextAndPictures):
        return replace(prompt, pictures=blanked("image_data", prompt.pictures)), found
    if isinstance(prompt, Chat) and not all(isinstance(m.content, str) for m in prompt.messages):
        return replace(prompt, messages=[without(*e) for e in enumerate(prompt.messages)]), found
    return prompt, found


@dataclass(frozen=True, slots=True)
class Measured:
    sources: Sequence[pictures.Source] = ()
    layouts: tuple[Layout, ...] = ()


class ImageReader:
    """Runs Pillow in workers of its own, one picture at a time, so that requests take turns."""

    def __init__(
        self, server: ForkServer[Any], tokens: ImageTokens | str, allowed_hosts: Collection[str]
    ) -> None:
        """`tokens` is what `image_tokens` returned."""
        self._tokens = tokens
        self._fetcher = Fetcher(allowed_hosts)
        self._pool = ProcessPool(server, _WORKERS, limits.MAX_PICTURE_SECONDS)

    async def measure(self, found: dict[str, Picture], account: Account) -> Measured:
        if not found:
            return Measured()
        each = [self._processing(where, picture.detail) for where, picture in found.items()]
        given = [(where, picture.source) for where, picture in found.items()]
        sources = await self._fetcher.fetch(given, account)
        sizes = await self._run(given[0][0] if len(given) == 1 else "", pictures.measure, sources)
        return Measured(sources, tuple(p.layout(*s) for p, s in zip(each, sizes, strict=True)))

    async def decode(
        self, measured: Measured, starts: Sequence[int], account: Account
    ) -> tuple[Image, ...]:
        pixels = sum(each.images * each.size[0] * each.size[1] for each in measured.layouts)
        account.take(account.memory.requests, 3 * pixels)
        images: list[Image] = []
        remaining = iter(starts)
        for source, layout in zip(measured.sources, measured.layouts, strict=True):
            resample, own = self._processing(source[0]).resample, islice(remaining, layout.images)
            images += await self._run(source[0], pictures.decode, source, layout, resample, [*own])
        return tuple(images)

    def _processing(self, where: str, detail: str = "auto") -> ImageProcessing:
        if isinstance(self._tokens, str):
            raise pictures.refusal(
                where, "is refused, since this model takes no images", f": {self._tokens}"
            )
        if detail not in _DETAILS:
            raise pictures.refusal(where, f"has a detail that is none of {', '.join(_DETAILS)}")
        processing = self._tokens.processing
        if detail != "low":
            return processing
        if processing.side:
            return processing.limited(processing.fewest_tokens)
        return processing.limited(min(processing.max_tokens, _LOW_DETAIL_TOKENS))

    async def _run(self, where: str, function: Callable[..., _T], *args: object) -> _T:
        try:
            return await self._pool.run(function, *args)
        except OverLimitError:
            complaint = f"took over {limits.MAX_PICTURE_SECONDS} s to read"
        except CrashError:
            complaint = "crashed the decoder"
        raise pictures.refusal(where or "a picture", complaint)
