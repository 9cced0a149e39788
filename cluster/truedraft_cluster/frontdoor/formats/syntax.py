"""How models write reasoning and tool calls. The parsers and the grammars both follow this."""

from dataclasses import dataclass, replace

from truedraft_cluster.options import ToolFormat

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


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """A call is a JSON object with a name and arguments."""

    start: str
    end: str | None
    """Without one, `start` comes once before a run of calls, and is optional at the very start."""
    arguments_key: str
    separator: str
    padding: str = ""
    """Between a marker and the object."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.start, self.end) if self.end else (self.start,)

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

QWEN = CallSyntax("<tool_call>", "</tool_call>", "arguments", separator="\n", padding="\n")
LLAMA3 = CallSyntax("<|python_tag|>", None, "parameters", separator="; ")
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

SYNTAXES: dict[ToolFormat, CallSyntax | TagSyntax] = {
    "qwen": QWEN,
    "llama3": LLAMA3,
    "qwen-xml": QWEN_XML,
    "deepseek-v4": DEEPSEEK_V4,
    "dots": DOTS,
    "muse": MUSE,
    "none": LLAMA3,
}

_CALL_MARKERS = dict.fromkeys(marker for syntax in SYNTAXES.values() for marker in syntax.markers)
MARKERS = (THINK_START, THINK_END, *_CALL_MARKERS, *MESSAGE_MARKERS)
