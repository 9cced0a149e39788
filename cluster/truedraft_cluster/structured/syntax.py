"""The markers with which models write reasoning and tool calls, and how to find them in a stream.

The parsers and the grammars both follow these definitions.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from truedraft_cluster.config import ToolFormat

THINK_START = "<think>"
THINK_END = "</think>"
WHITESPACE = " \t\r\n"

# Muse writes `<|start|>assistant to=NAME<|message|>BODY<|eom|>`. The prompt has the first sender.
MESSAGE_START = "<|start|>"
MESSAGE_BODY = "<|message|>"
MESSAGE_END = "<|eom|>"
SENDER = "assistant"
NEXT_SENDER = MESSAGE_START + SENDER
RECIPIENT = "to="
TO_SELF = "self"
TO_USER = "user"
# Harmony's header also has `<|channel|>NAME`, before or after the recipient, and may end in a type.
CHANNEL = "<|channel|>"
CONTENT_TYPE = "<|constrain|>"
HARMONY_END = "<|end|>"
ANALYSIS, COMMENTARY, FINAL = "analysis", "commentary", "final"
FUNCTIONS = "functions."

KEY_START, KEY_END = "<arg_key>", "</arg_key>"
PARAMETER_NAME = r'[^<>"\n]{1,256}'
"""What a tag can hold. Python and Rust read it alike."""
CALL_ID = "[a-zA-Z0-9]{1,64}"


@dataclass(frozen=True, slots=True)
class Section:
    """Reasoning is a section before the answer."""

    start: str
    end: str
    gap: str = ""
    """What models write after `end`. Any more whitespace is a constrained answer's own."""
    label: str = ""
    """Follows `start`, and is no part of the reasoning."""
    call_start: str | None = None
    """Ends a section that the model has left open."""
    wrapper: tuple[str, ...] = ()
    """The two markers around an answer that follows a section."""
    needs_tokens: bool = False
    """Whether its markers count only as their tokens. They then count within the answer too."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.start, self.end


@dataclass(frozen=True, slots=True)
class Messages:
    """A reply is a series of messages, whose headers say which are reasoning."""

    end: str
    header_markers: tuple[str, ...] = ()
    needs_tokens: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return MESSAGE_START, MESSAGE_BODY, self.end, *self.header_markers


@dataclass(frozen=True, slots=True)
class JsonSyntax:
    """A call is a JSON object with a name and arguments."""

    start: str
    end: str | None
    arguments_key: str
    separator: str
    padding: str = ""
    """Between a marker and the object."""
    is_list: bool = False
    """Whether a run of calls is a JSON list."""
    other_start: str | None = None
    """What the model may write at the very start in place of `start`."""
    name_end: str | None = None
    """With this, a call is `start`, the name, this marker and the arguments."""
    id_start: str | None = None
    """Comes before an id that the model may put after such a name. The id is not used."""
    is_taught: bool = False
    """Whether the model knows it only from the prompt. It then always needs a grammar, and may
    leave out the markers of a call that is its whole answer."""
    follows_prompt: bool = False
    """Whether the prompt ends with `start`, so that a call at the very start lacks it."""
    addressed: bool = False
    """Whether each call is a message to its tool, whose header the splitter rewrites as this."""

    @property
    def markers(self) -> tuple[str, ...]:
        texts = self.start, self.end, self.other_start, self.name_end, self.id_start
        return tuple(text for text in texts if text and text[0] in "<[")

    @property
    def opener(self) -> str | None:
        """The first character of a call, unless that is its name's."""
        return None if self.name_end else "{"

    @property
    def is_run(self) -> bool:
        """Whether `start` comes once before a run of calls, and is optional at the very start."""
        return not (self.end or self.name_end)

    def name_head(self, name: str) -> str:
        return f'{{"name": "{name}"'

    def head(self, name: str) -> str:
        """All that a grammar lets come before the arguments."""
        return f'{self.name_head(name)}, "{self.arguments_key}": '


@dataclass(frozen=True, slots=True)
class TagSyntax:
    """A call is a tag with the name, around a tag for each argument. Strings have no quotes."""

    start: str
    end: str
    """Empty if `function_end` is all that ends a call."""
    function: tuple[str, str]
    """The tag's text before and after the name. Both are empty if the name has no tag."""
    function_end: str
    parameter: tuple[str, str]
    parameter_end: str
    padding: str = ""
    """Between a value and its tags."""
    marks_strings: bool = False
    """Whether the tag says if its value is a string. Otherwise only the tool's schema does."""
    has_python_constants: bool = False
    """Whether the model writes a value such as `True`."""
    shares_markers: bool = False
    """Whether the model writes all its calls between one `start` and `end`."""
    addressed: bool = False
    """Whether each call is a message to its tool."""
    separator: str = "\n"
    spacing: str = "\n"
    """Before each tag but the one that ends a value."""
    tokens: tuple[str, ...] = ()
    """The tags that the model has tokens for."""
    is_list: ClassVar[bool] = False

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.start, self.end, *self.tokens)))

    @property
    def opener(self) -> str | None:
        return self.function[0][:1] or None

    @property
    def tags(self) -> tuple[str, ...]:
        ends = self.function_end, self.parameter_end
        return *self.markers, *self.function, *self.parameter, *ends

    def parameter_tag(self, is_string: bool) -> tuple[str, str]:
        before, after = self.parameter
        if self.marks_strings:
            after = f'{after[:-1]} string="{str(is_string).lower()}">'
        return before, after


@dataclass(frozen=True, slots=True)
class LiteralSyntax:
    """A call is a name, and then brackets around keys without quotes and their values."""

    start: str
    end: str
    brackets: str
    assignment: str
    """Between a key and its value."""
    comma: str
    separator: str
    prefix: str = ""
    """Before the name."""
    quote: str | None = None
    """A marker on each side of a string, which has no escapes. With it, inner objects are written
    as the arguments are, and keys are sorted. Without it, values are Python's or JSON's."""
    is_list: bool = False
    """Whether all calls form one list between the markers."""
    opener: ClassVar[None] = None
    addressed: ClassVar[bool] = False

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.start, self.end, self.quote)))


Syntax = JsonSyntax | TagSyntax | LiteralSyntax


def _invoking(prefix: str, block: str) -> TagSyntax:
    return TagSyntax(
        f"<{prefix}{block}>",
        f"</{prefix}{block}>",
        (f'<{prefix}invoke name="', '">'),
        f"</{prefix}invoke>",
        (f'<{prefix}parameter name="', '">'),
        f"</{prefix}parameter>",
    )


DSML = "\uff5cDSML\uff5c"

QWEN = JsonSyntax("<tool_call>", "</tool_call>", "arguments", separator="\n", padding="\n")
LLAMA3 = JsonSyntax("<|python_tag|>", None, "parameters", separator="; ")
GRANITE = JsonSyntax("<|tool_call|>", None, "arguments", ", ", is_list=True, other_start=QWEN.start)
MISTRAL = JsonSyntax("[TOOL_CALLS]", None, "arguments", ", ", is_list=True)
MISTRAL_ARGS = JsonSyntax(
    MISTRAL.start, None, "arguments", "", name_end="[ARGS]", id_start="[CALL_ID]"
)
QWEN_XML = TagSyntax(
    "<tool_call>",
    "</tool_call>",
    ("<function=", ">"),
    "</function>",
    ("<parameter=", ">"),
    "</parameter>",
    padding="\n",
    has_python_constants=True,
)
DEEPSEEK_V4 = replace(_invoking(DSML, "tool_calls"), marks_strings=True, shares_markers=True)
DOTS = replace(_invoking("", "dots_function_call"), padding="\n")
MUSE = replace(_invoking("atem:", "function_calls"), addressed=True)
HARMONY = JsonSyntax(RECIPIENT, None, "arguments", "", name_end=MESSAGE_BODY, addressed=True)
GLM4 = JsonSyntax("<|assistant|>", None, "arguments", "", name_end="\n", follows_prompt=True)
GLM4_5 = TagSyntax(
    "<tool_call>",
    "",
    ("", ""),
    "</tool_call>",
    (KEY_START, KEY_END + "<arg_value>"),
    "</arg_value>",
    tokens=("</tool_call>", KEY_START, KEY_END, "<arg_value>", "</arg_value>"),
)
GEMMA4 = LiteralSyntax(
    "<|tool_call>", "<tool_call|>", "{}", ":", ",", separator="", prefix="call:", quote='<|"|>'
)
LFM2 = LiteralSyntax(
    "<|tool_call_start|>", "<|tool_call_end|>", "()", "=", ", ", separator=", ", is_list=True
)

SYNTAXES: dict[ToolFormat, Syntax] = {
    "qwen": QWEN,
    "llama3": LLAMA3,
    "qwen-xml": QWEN_XML,
    "deepseek-v4": DEEPSEEK_V4,
    "dots": DOTS,
    "muse": MUSE,
    "granite": GRANITE,
    "mistral": MISTRAL,
    "mistral-args": MISTRAL_ARGS,
    "harmony": HARMONY,
    "gemma4": GEMMA4,
    "glm4": GLM4,
    "glm4.5": GLM4_5,
    "glm4.7": replace(GLM4_5, separator="", spacing=""),
    "lfm2": LFM2,
    "generic": replace(QWEN, is_taught=True),
    "none": LLAMA3,
}
AFTER_CALLS: dict[ToolFormat, str] = {
    "harmony": "<|call|>",
    "gemma4": "<|tool_response>",
    **dict.fromkeys(("glm4", "glm4.5", "glm4.7"), "<|observation|>"),
}
"""The token with which a model waits for its results, where it differs from an answer's end."""

THINK = Section(THINK_START, THINK_END, gap="\n\n")
MUSE_MESSAGES = Messages(MESSAGE_END)
HARMONY_MESSAGES = Messages(HARMONY_END, (CHANNEL, CONTENT_TYPE), needs_tokens=True)
GEMMA4_THOUGHT = Section(
    "<|channel>", "<channel|>", label="thought", call_start=GEMMA4.start, needs_tokens=True
)
MISTRAL_THINK = Section("[THINK]", "[/THINK]")
GRANITE_THINK = replace(THINK, wrapper=("<response>", "</response>"))

REASONINGS: dict[str, Section | Messages] = {
    "think": THINK,
    "muse": MUSE_MESSAGES,
    "harmony": HARMONY_MESSAGES,
    "gemma4": GEMMA4_THOUGHT,
    "mistral": MISTRAL_THINK,
    "granite": GRANITE_THINK,
    "none": THINK,
}

_ALL = (*REASONINGS.values(), *SYNTAXES.values())
ALL_MARKERS = (*dict.fromkeys(m for each in _ALL for m in each.markers), *GRANITE_THINK.wrapper)
MARKERS = tuple(marker for marker in ALL_MARKERS if marker != HARMONY_END)
"""Those that end no model's turn. Phi ends its turn as harmony ends a message."""

_ANY_MARKER = re.compile("|".join(map(re.escape, ALL_MARKERS)))


class Marker(str):
    """A whole marker. Where it has no meaning, it is text like any other."""


def is_marker(part: str, marker: str | None) -> bool:
    return isinstance(part, Marker) and part == marker


class MarkerFinder:
    """Splits text into parts, none empty, of which each is a `Marker` or holds none.

    A marker in `by_text` counts however it was tokenized, and one in `by_token` only as that token.
    """

    def __init__(self, by_text: Collection[str], by_token: Mapping[int, str]) -> None:
        self._by_text = by_text
        self._by_token = by_token
        # A token's text comes late if it may begin a stop string.
        self._awaited: Counter[str] = Counter()
        self._held = ""

    def feed(self, token_id: int | None, piece: str) -> list[str]:
        if token_id is not None and token_id in self._by_token:
            self._awaited[self._by_token[token_id]] += 1
        text = self._held + piece
        parts: list[str] = []
        start = 0
        for match in _ANY_MARKER.finditer(text):
            if self._counts(match[0]):
                self._awaited[match[0]] -= 1
                parts += text[start : match.start()], Marker(match[0])
                start = match.end()
        end = self._settled(text, start)
        self._held = text[end:]
        return [part for part in (*parts, text[start:end]) if part]

    def flush(self) -> str:
        """The start of a marker that was never finished."""
        held, self._held = self._held, ""
        return held

    def _counts(self, marker: str) -> bool:
        return marker in self._by_text or self._awaited[marker] > 0

    def _settled(self, text: str, start: int) -> int:
        # A marker has no "<" or "[" but its first character.
        last = max(text.rfind("<", start), text.rfind("[", start))
        if last >= 0 and any(m.startswith(text[last:]) and self._counts(m) for m in ALL_MARKERS):
            return last
        return len(text)


class Trimmer:
    """Holds back whitespace until it is known not to be beside a marker."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._after_marker = False

    def feed(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip(WHITESPACE)
        body = text.rstrip(WHITESPACE)
        released = ""
        if body:
            released, self._after_marker = self.flush() + body, False
        self._held.append(text[len(body) :])
        return released

    def pass_marker(self) -> None:
        self._held, self._after_marker = [], True

    def flush(self) -> str:
        held, self._held = self._held, []
        return "".join(held)
