"""Finds a model's tool call and reasoning formats from its chat template and added tokens."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from truedraft_cluster.config import ReasoningFormat, ToolFormat
from truedraft_cluster.structured.syntax import (
    AFTER_CALLS,
    ALL_MARKERS,
    CHANNEL,
    DOTS,
    DSML,
    FUNCTIONS,
    GEMMA4,
    GEMMA4_THOUGHT,
    GLM4_5,
    GRANITE,
    GRANITE_THINK,
    LFM2,
    LLAMA3,
    MESSAGE_BODY,
    MESSAGE_END,
    MISTRAL,
    MISTRAL_ARGS,
    MISTRAL_THINK,
    MUSE,
    QWEN,
    QWEN_XML,
    SYNTAXES,
    THINK_END,
    TagSyntax,
)

# The first format whose signs are all in the template is the model's.
_TOOL_SIGNS: dict[ToolFormat, tuple[str, ...]] = {
    "dots": (DOTS.start,),
    "muse": (MUSE.start,),
    "deepseek-v4": (DSML, "tool_calls>"),
    "qwen-xml": (QWEN_XML.start, QWEN_XML.function[0], QWEN_XML.parameter[0]),
    "harmony": (CHANNEL, MESSAGE_BODY, AFTER_CALLS["harmony"], FUNCTIONS),
    "gemma4": (GEMMA4.start, GEMMA4.prefix),
    "glm4.7": (GLM4_5.start, GLM4_5.parameter[1]),
    "glm4.5": (GLM4_5.start, *GLM4_5.tokens),
    "glm4": (AFTER_CALLS["glm4"], "metadata", "# \u53ef\u7528\u5de5\u5177"),
}
_REASONING_SIGNS: dict[ReasoningFormat, tuple[str, ...]] = {
    "muse": (MESSAGE_BODY, MESSAGE_END),
    "harmony": (MESSAGE_BODY, CHANNEL),
    "gemma4": GEMMA4_THOUGHT.markers,
    "mistral": MISTRAL_THINK.markers,
    "granite": (THINK_END, *GRANITE_THINK.wrapper, GRANITE.start),
}
# Other families put XML of their own between Qwen's tags.
_XML_CALL_SIGNS = ("<function=", "<arg_key>")


@dataclass(frozen=True, slots=True)
class Formats:
    tool: ToolFormat
    reasoning: ReasoningFormat
    marker_ids: Mapping[str, int] = field(default_factory=dict)
    """The markers that are added tokens. The model spells the others out."""
    special_markers: frozenset[str] = frozenset()
    """Those of them that decoding leaves out."""
    tag_ids: frozenset[int] = frozenset()
    """Other tokens in the tags of a call that decoding or a grammar takes for special."""
    stop_ids: frozenset[int] = frozenset()
    """The token that follows calls, which some generation configs leave out."""


def detect_formats(
    tokenizer: PreTrainedTokenizerFast,
    tool_format: ToolFormat | Literal["auto"],
    reasoning_format: ReasoningFormat | Literal["auto"],
) -> Formats:
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    ids = {token.content: id_ for id_, token in added.items() if token.content in ALL_MARKERS}
    template = template_text(tokenizer)
    if tool_format == "auto":
        tool_format = _tool_format(template, ids)
    if reasoning_format == "auto":
        reasoning_format = _reasoning_format(template, ids)
    special = frozenset(marker for marker, id_ in ids.items() if added[id_].special)
    tag_ids = _tag_ids(tool_format, added)
    stop = AFTER_CALLS.get(tool_format)
    stop_ids = frozenset(id_ for id_, token in added.items() if token.content == stop)
    return Formats(tool_format, reasoning_format, ids, special, tag_ids, stop_ids)


def template_text(tokenizer: PreTrainedTokenizerFast) -> str:
    """A checkpoint may have several templates, by name."""
    template = tokenizer.chat_template or ""
    return "\n".join(template.values()) if isinstance(template, dict) else str(template)


def _tool_format(template: str, added_markers: Collection[str]) -> ToolFormat:
    if not template:
        return "none"
    for name, signs in _TOOL_SIGNS.items():
        if all(sign in template for sign in signs):
            return name
    if "tools" not in template:
        return "generic"
    # Most of LFM2's templates leave calls to the client.
    if LFM2.start in template or LFM2.start in added_markers:
        return "lfm2"
    if MISTRAL.start in template:
        return "mistral-args" if str(MISTRAL_ARGS.name_end) in template else "mistral"
    if GRANITE.start in template:
        return "granite"
    if QWEN.start in template:
        return "generic" if any(sign in template for sign in _XML_CALL_SIGNS) else "qwen"
    # Llama 3.2's template never writes the tag, though the model does.
    is_llama = LLAMA3.start in template or LLAMA3.start in added_markers or "ipython" in template
    return "llama3" if is_llama else "generic"


def _reasoning_format(template: str, added_markers: Collection[str]) -> ReasoningFormat:
    for name, signs in _REASONING_SIGNS.items():
        if all(sign in template for sign in signs):
            return name
    return "think" if THINK_END in template or THINK_END in added_markers else "none"


def _tag_ids(tool_format: ToolFormat, added: Mapping[int, AddedToken]) -> frozenset[int]:
    syntax = SYNTAXES[tool_format]
    tags = syntax.tags if isinstance(syntax, TagSyntax) else ()
    return frozenset(
        id_
        for id_, token in added.items()
        if token.content not in ALL_MARKERS
        and (token.special or token.content.startswith("<"))
        and any(token.content in tag for tag in tags)
    )
