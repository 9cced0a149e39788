"""The markers with which models write reasoning and tool calls, and how to find them in a stream.

The parsers and the grammars both follow these definitions.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from truedraft_cluster.config import ToolFormat

THINK_START = "<think>"
THINK_END = "</think>"
WHITESPACE = " \t\r\n"

ANSWER_GAP = "\n\n"
"""What models write after `THINK_END`. Any more whitespace is a constrained answer's own."""

# Muse writes `<|start|>assistant to=NAME<|message|>BODY<|eom|>`. The prompt has the first sender.
MESSAGE_START = "<|start|>"
MESSAGE_BODY = "<|message|>"
MESSAGE_END = "<|eom|>"
MESSAGE_MARKERS = (MESSAGE_START, MESSAGE_BODY, MESSAGE_END)
SENDER = "assistant"
NEXT_SENDER = MESSAGE_START + SENDER
RECIPIENT = "to="
TO_SELF = "self"
TO_USER = "user"

PARAMETER_NAME = r'[^<>"\n]{1,256}'
"""What a tag can hold. Python and Rust read it alike."""
CALL_ID = "[a-zA-Z0-9]{1,64}"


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

    @property
    def markers(self) -> tuple[str, ...]:
        markers = self.start, self.end, self.other_start, self.name_end, self.id_start
        return tuple(filter(None, markers))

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
    function: tuple[str, str]
    """The tag's text before and after the name."""
    function_end: str
    parameter: tuple[str, str]
    parameter_end: str
    padding: str = ""
    """Between a value and its tags."""
    marks_strings: bool = False
    """Whether the tag says if its value is a string. Otherwise only the tool's schema does."""
    shares_markers: bool = False
    """Whether the model writes all its calls between one `start` and `end`."""
    addressed: bool = False
    """Whether each call is a message to its tool."""
    separator: str = "\n"

    @property
    def markers(self) -> tuple[str, ...]:
        return self.start, self.end

    @property
    def tags(self) -> tuple[str, ...]:
        ends = self.function_end, self.parameter_end
        return *self.markers, *self.function, *self.parameter, *ends

    def parameter_tag(self, is_string: bool) -> tuple[str, str]:
        before, after = self.parameter
        if self.marks_strings:
            after = f'{after[:-1]} string="{str(is_string).lower()}">'
        return before, after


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
)
DEEPSEEK_V4 = replace(_invoking(DSML, "tool_calls"), marks_strings=True, shares_markers=True)
DOTS = replace(_invoking("", "dots_function_call"), padding="\n")
MUSE = replace(_invoking("atem:", "function_calls"), addressed=True)

SYNTAXES: dict[ToolFormat, JsonSyntax | TagSyntax] = {
    "qwen": QWEN,
    "llama3": LLAMA3,
    "qwen-xml": QWEN_XML,
    "deepseek-v4": DEEPSEEK_V4,
    "dots": DOTS,
    "muse": MUSE,
    "granite": GRANITE,
    "mistral": MISTRAL,
    "mistral-args": MISTRAL_ARGS,
    "generic": replace(QWEN, is_taught=True),
    "none": LLAMA3,
}

_CALL_MARKERS = dict.fromkeys(marker for syntax in SYNTAXES.values() for marker in syntax.markers)
MARKERS = (THINK_START, THINK_END, *_CALL_MARKERS, *MESSAGE_MARKERS)


_ANY_MARKER = re.compile("|".join(map(re.escape, MARKERS)))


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
        if last >= 0 and any(m.startswith(text[last:]) and self._counts(m) for m in MARKERS):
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
