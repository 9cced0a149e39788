"""What a reply may hold, and the parser that takes it apart, streamed or not."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest

from truedraft_cluster.config import ReasoningFormat
from truedraft_cluster.protocol.engine import Reasoning, ReasoningSyntax, Update
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.outputs import Delta
from truedraft_cluster.protocol.request import Chat
from truedraft_cluster.structured.continuation import Unfinished, unfinished_message
from truedraft_cluster.structured.detect import Formats
from truedraft_cluster.structured.reasoning_parser import splitter_for
from truedraft_cluster.structured.syntax import (
    HARMONY,
    MESSAGE_BODY,
    REASONINGS,
    THINK_START,
    WHITESPACE,
    Marker,
    MarkerFinder,
    Messages,
    Section,
)
from truedraft_cluster.structured.tool_parser import ToolCallParser
from truedraft_cluster.structured.tools import Calls, allowed_calls


@dataclass(frozen=True, slots=True)
class ReplyShape:
    """What a reply may hold besides plain text. Its grammar and its parser both follow this."""

    reasoning: Reasoning = "none"
    calls: Calls | None = None
    constrained: bool = False
    marker_ids: Mapping[str, int] = field(default_factory=dict)
    """The markers that have a meaning in this reply and are added tokens."""
    shown_special_ids: frozenset[int] = frozenset()
    """Those that the detokenizer would leave out, and must spell out for the parser."""
    prompt_digest: bytes = b""
    """Keeps the call ids of a conversation's turns apart, even under one seed."""
    has_special_tags: bool = False
    """Whether the tags of a call hold a special token that is no marker."""
    reasoning_format: ReasoningFormat = "none"
    continues: bool = False
    """Whether it goes on from text of the client's: open reasoning, or else an answer."""
    answer_so_far: str = ""

    @property
    def style(self) -> Section | Messages:
        return REASONINGS[self.reasoning_format]

    @property
    def parsed(self) -> bool:
        return bool(self.reasoning_markers) or self.calls is not None

    @property
    def reasoning_markers(self) -> tuple[str, ...]:
        style = self.style
        if isinstance(style, Messages):
            return () if self.reasoning == "none" else style.markers
        if self.reasoning == "none" and not style.needs_tokens:
            return ()
        return style.markers + (() if self.guided else style.wrapper)

    @property
    def markers(self) -> tuple[str, ...]:
        calls = self.calls
        return self.reasoning_markers + (calls.syntax.markers if calls and calls.tagged else ())

    @property
    def guided(self) -> bool:
        """Whether the reply is written under a grammar."""
        return self.constrained or (self.calls is not None and self.calls.guided)

    @property
    def reasoning_syntax(self) -> ReasoningSyntax:
        # To a grammar, a marker that has a token but is spelled out is only text.
        tokens = self.marker_ids if self.guided or self.style.needs_tokens else {}
        spelled = tuple(marker for marker in self.markers if marker not in tokens)
        by_id = {id_: marker for marker, id_ in tokens.items()}
        return ReasoningSyntax(
            self.reasoning, self.constrained, spelled, by_id, self.reasoning_format, self.continues
        )


RAW = ReplyShape()


def reply_shape(
    formats: Formats,
    chat: Chat,
    rendered_prompt: str,
    prompt_ids: Sequence[int],
    constrained: bool,
) -> ReplyShape:
    calls = allowed_calls(chat, formats.tool, constrained)
    if calls and calls.syntax == HARMONY and formats.reasoning != "harmony":
        raise InvalidRequestError(
            "calls in the harmony format are messages, which only the reasoning format harmony "
            f"reads, and the server has --reasoning-format {formats.reasoning}",
            param="tools",
        )
    reasoning = _reasoning_after(rendered_prompt, formats.reasoning)
    shape = ReplyShape(reasoning, calls, constrained, reasoning_format=formats.reasoning)
    if unfinished := unfinished_message(chat):
        shape = _continuing(shape, unfinished, rendered_prompt)
    ids = {m: formats.marker_ids[m] for m in shape.markers if m in formats.marker_ids}
    shown = frozenset(id_ for marker, id_ in ids.items() if marker in formats.special_markers)
    digest = _digest(json.dumps(list(prompt_ids))) if calls else b""
    tag_ids = formats.tag_ids if calls else frozenset()
    return replace(
        shape,
        marker_ids=ids,
        shown_special_ids=shown | tag_ids,
        prompt_digest=digest,
        has_special_tags=bool(tag_ids),
    )


class ReplyParser:
    """Turns the updates of all the choices of one request into deltas."""

    def __init__(
        self, shape: ReplyShape, call_id_seed: str, skip_special_tokens: bool = True
    ) -> None:
        self._shape = shape
        self._call_id_seed = call_id_seed
        self._skip_special_tokens = skip_special_tokens
        self._choices: dict[int, _ChoiceParser] = {}

    def feed(self, choice: int, update: Update) -> Delta:
        if not self._shape.parsed:
            return Delta(choice, update, update.text)
        if choice not in self._choices:
            call_id = partial(self._call_id, choice)
            self._choices[choice] = _ChoiceParser(self._shape, call_id, self._skip_special_tokens)
        return self._choices[choice].feed(choice, update)

    def _call_id(self, choice: int, index: int) -> str:
        digest = _digest(f"{choice} {index} {self._call_id_seed}", self._shape.prompt_digest)
        return f"call_{digest.hex()}"


class _ChoiceParser:
    def __init__(
        self, shape: ReplyShape, call_id: Callable[[int], str], skip_special_tokens: bool
    ) -> None:
        syntax = shape.reasoning_syntax
        self._finder = MarkerFinder(syntax.spelled_markers, syntax.marker_tokens)
        self._reasoning = splitter_for(syntax)
        self._calls = shape.calls and ToolCallParser(shape.calls, shape.constrained, call_id)
        hidden = {
            id_: marker
            for marker, id_ in shape.marker_ids.items()
            if marker in shape.reasoning_markers and id_ in shape.shown_special_ids
        }
        self._hider = MarkerFinder((), hidden) if hidden and skip_special_tokens else None

    def feed(self, choice: int, update: Update) -> Delta:
        splits: list[tuple[str, list[str]]] = []
        reasoning_tokens = 0
        for token, piece in _pieces(update):
            is_reasoning = self._reasoning.is_open
            for part in self._finder.feed(token, piece):
                splits.append(self._reasoning.feed(part))
                is_reasoning |= self._reasoning.is_open
            reasoning_tokens += is_reasoning and token is not None
        tail = ""
        if update.finish:
            unfinished = self._finder.flush()
            thought, parts = self._reasoning.feed(unfinished) if unfinished else ("", [])
            tail = parts.pop() if parts else ""
            splits += (thought, parts), self._reasoning.flush()

        reasoning = "".join(thought for thought, _ in splits)
        answer = [part for _, parts in splits for part in parts]
        if self._hider:
            update = _without_markers(update, self._hider)
        if not self._calls:
            return Delta(choice, update, "".join(answer) + tail, reasoning, (), reasoning_tokens)
        for part in answer:
            self._calls.feed(part)
        if update.finish:
            self._calls.flush(tail)
        content, calls = self._calls.drain()
        return Delta(choice, update, content, reasoning, calls, reasoning_tokens)


def _pieces(update: Update) -> list[tuple[int | None, str]]:
    """Each token with its text, and last whatever text no token released."""
    rest = update.text[sum(map(len, update.pieces)) :]
    pieces = zip_longest(update.token_ids, (*update.pieces, rest))
    return [(token, piece or "") for token, piece in pieces]


def _without_markers(update: Update, finder: MarkerFinder) -> Update:
    """Special reasoning markers were spelled out for the parser alone."""
    pieces = [
        "".join(part for part in finder.feed(token, piece) if not isinstance(part, Marker))
        for token, piece in _pieces(update)
    ]
    return replace(
        update,
        text="".join(pieces),
        pieces=tuple(pieces[: len(update.pieces)]),
        accepted_text_length=sum(map(len, pieces[: update.accepted_drafts])),
    )


def _reasoning_after(prompt: str, reasoning_format: ReasoningFormat) -> Reasoning:
    if reasoning_format == "none":
        return "none"
    prompt, style = prompt.rstrip(WHITESPACE), REASONINGS[reasoning_format]
    if isinstance(style, Messages):
        return "none" if prompt.endswith(MESSAGE_BODY) else "messages"
    if prompt.endswith(style.start + style.label):
        return "open"
    return "none" if prompt.endswith(style.end) else "possible"


def _continuing(shape: ReplyShape, unfinished: Unfinished, prompt: str) -> ReplyShape:
    style, answer = shape.style, unfinished.answer
    reasoning: Reasoning = "none"
    if isinstance(style, Messages):
        reasoning = "messages"
    elif unfinished.thought is None and not answer:
        return shape
    elif unfinished.thought is not None and shape.reasoning_format != "none":
        reasoning = "open" if style.start == THINK_START else "none"
    shown = answer if prompt.endswith(answer) else answer.rstrip()
    return replace(shape, reasoning=reasoning, continues=True, answer_so_far=shown)


def _digest(text: str, key: bytes = b"") -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), key=key, digest_size=12).digest()
