"""Renders a chat with the model's chat template.

transformers runs the template, in Jinja's immutable sandbox.
"""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from truedraft_cluster.config import ToolFormat
from truedraft_cluster.frontend.control_tokens import MARK, ControlTokens, Rendered
from truedraft_cluster.frontend.deepseek_v4 import deepseek_v4_template
from truedraft_cluster.frontend.folding import (
    PROBE_TOOLS,
    Folding,
    Json,
    with_tools_described,
)
from truedraft_cluster.frontend.images import ImageTokens
from truedraft_cluster.frontend.template_messages import (
    check_text,
    template_messages,
    template_tools,
)
from truedraft_cluster.protocol.errors import InvalidRequestError, blaming
from truedraft_cluster.protocol.limits import MAX_MESSAGES, check_size
from truedraft_cluster.protocol.request import Chat
from truedraft_cluster.structured.continuation import unfinished_message
from truedraft_cluster.structured.history import History
from truedraft_cluster.structured.syntax import THINK_START
from truedraft_cluster.structured.tools import check_tool_count
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.images import Layout
from truedraft_workers.loader.tokenizer import load_tokenizer
from truedraft_workers.utils.startup import SetupError

_RESERVED_NAMES = frozenset(
    (
        "messages",
        "raise_exception",
        "strftime_now",
        *inspect.signature(PreTrainedTokenizerFast.apply_chat_template).parameters,
        *inspect.signature(render_jinja_template).parameters,
    )
) - {"documents"}
# Other servers let these change the prompt whatever the template reads, so we cannot ignore them.
_FIXED = {"add_generation_prompt": True, "continue_final_message": False, "chat_template": None}
_UNFINISHED = "\ud804"
"""Ends a message that is to be continued. Like `MARK`, no request may hold it."""
# A tag that transformers adds to Jinja. Like `with`, it only encloses text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")


def load_chat_tokenizer(target: Checkpoint, template: str | None = None) -> PreTrainedTokenizerFast:
    """Its template is the given one, or else the checkpoint's, or else a built-in one."""
    tokenizer = load_tokenizer(target.folder)
    tokenizer.chat_template = template or tokenizer.chat_template
    if not tokenizer.chat_template and target.config.model_type == "deepseek_v4":
        tokenizer.chat_template = deepseek_v4_template(target.folder)
    if target.config.model_type.startswith("gemma") and tokenizer.bos_token:
        # Gemma needs exactly one BOS, and some of its tokenizers add none to a raw prompt.
        tokenizer.add_bos_token = True  # type: ignore[misc]
        tokenizer.init_kwargs["single_bos"] = True
    return tokenizer


def read_chat_template(path: Path) -> str:
    """Raises `SetupError`."""
    try:
        source = path.read_text(encoding="utf-8-sig")
        names = _names_read(source)
    except OSError as error:
        raise SetupError(f"cannot read the chat template {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"the chat template {path} is not UTF-8 text") from None
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(
            f"the chat template {path} has an error on line {error.lineno}: {error.message}"
        ) from None
    if "messages" not in names:
        raise SetupError(f"{path} is not a chat template: it never reads `messages`")
    return source


def template_variables(tokenizer: PreTrainedTokenizerFast) -> frozenset[str]:
    """The variables that any of the tokenizer's templates reads, and that a request may set."""
    named = tokenizer.chat_template or ""
    sources = named.values() if isinstance(named, dict) else [named]
    try:
        return frozenset(name for s in sources for name in _names_read(s) if name not in _FIXED)
    except jinja2.TemplateError:
        return frozenset()  # Rendering reports it.


class ChatTemplate:
    """One of a checkpoint's templates, used with tools or without."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        with_tools: bool,
        tool_format: ToolFormat,
        images: ImageTokens | None = None,
    ) -> None:
        if not tokenizer.chat_template:
            raise InvalidRequestError(
                "the model has no chat template: send the prompt as raw text, "
                "or start the server with --chat-template",
                param="messages",
                loggable="the model has no chat template",
            )
        self._describes_tools = with_tools and tool_format == "generic"
        tools = PROBE_TOOLS if with_tools and not self._describes_tools else None
        try:
            source = tokenizer.get_chat_template(tools=tools)
            self._names = _names_read(source)
        except (jinja2.TemplateError, ValueError) as error:
            raise _failure(error) from None
        self._tokenizer = tokenizer
        self._history = History(source, tool_format, MARK)
        named = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
        self._images = images
        reserved = [*named.values(), *(images.control_tokens if images else ())]
        self.control_tokens = ControlTokens(tokenizer.backend_tokenizer, source, reserved)
        self._named_tokens: Json = {
            name: self.control_tokens.mark(text) for name, text in named.items()
        }
        self._folding = Folding(partial(self._run, tools=tools, variables={}), tool_format)

    def compile(self) -> None:
        """Fills transformers' cache of compiled templates, by rendering no conversation."""
        render_jinja_template([], chat_template=self.control_tokens.marked_source)

    def render(self, chat: Chat, layouts: Sequence[Layout] = ()) -> Rendered:
        """`layouts` has one for each of the chat's pictures."""
        messages = template_messages(chat.messages)
        tools = template_tools(chat.tools)
        variables = self._variables(chat.template_kwargs)

        unfinished = unfinished_message(chat)
        thought = unfinished.thought if unfinished and len(messages) > 1 else None
        if unfinished and chat.messages[-1].tool_calls:
            raise InvalidRequestError(
                "the last message has tool calls, so it cannot be continued",
                param="continue_final_message",
            )
        if thought is not None:
            # Templates would close it, or put an empty section before it.
            messages.pop()
        elif unfinished:
            messages[-1]["content"] += _UNFINISHED + " "
        opens_turn = thought is not None if unfinished else chat.add_generation_prompt

        def text(shown: list[Json] | None) -> str:
            def run(folded: list[Json]) -> str:
                marked = self._run(folded, shown, variables, opens_turn)
                if unfinished:
                    marked = _cut(marked) if thought is None else _with_thought(marked, thought)
                return self._with_images(marked, layouts)

            return self._folding.render(messages, run, calls_as_text=self._describes_tools)

        if self._describes_tools:
            messages = with_tools_described(messages, tools, chat)
            return self.control_tokens.read_marks(text(None))
        marked = text(tools if shows_tools(chat) else None)
        if tools and chat.tool_choice == "auto":
            are_named = any(tool.name in marked for tool in chat.tools)
            if "tools" not in self._names or (not are_named and marked == text([])):
                raise InvalidRequestError(
                    "the model's chat template never reads tools, or leaves these out, so the "
                    "model would not see them: force a call with tool_choice, or start the "
                    "server with --tool-format generic or --chat-template",
                    param="tools",
                )
        return self.control_tokens.read_marks(marked)

    def _run(
        self,
        messages: list[Json],
        tools: list[Json] | None,
        variables: Json,
        opens_turn: bool = True,
    ) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                self._history.messages(messages),
                cast(Any, self._history.tools(tools)),
                chat_template=self.control_tokens.marked_source,
                tokenize=False,
                add_generation_prompt=opens_turn,
                **self._named_tokens | self._history.variables(variables),
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise _failure(error) from None
        return cast(str, text)

    def _with_images(self, marked: str, layouts: Sequence[Layout]) -> str:
        if not (layouts and self._images):
            return marked
        first, *rest = marked.split(MARK + self._images.placeholder)
        if len(rest) != len(layouts):
            raise InvalidRequestError(
                f"the model's chat template shows {len(rest)} of the {len(layouts)} pictures: "
                "put them in users' messages, or start the server with a --chat-template that "
                f"writes {self._images.placeholder} for each",
                param="messages",
                loggable="the chat template leaves out a picture",
            )
        texts = (self.control_tokens.mark(self._images.text(layout)) for layout in layouts)
        return first + "".join(text + after for text, after in zip(texts, rest, strict=True))

    def _variables(self, given: Mapping[str, object]) -> Json:
        read = {name: given[name] for name in self._names if name in given and name not in _FIXED}
        changed = {name for name, value in _FIXED.items() if given.get(name, value) != value}
        if name := min(changed | (read.keys() & _RESERVED_NAMES), default=None):
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {name}: the server does", param="template_kwargs"
            )
        with blaming("template_kwargs"):
            check_text("chat_template_kwargs", json.dumps(read, ensure_ascii=False))
        return read


def shows_tools(chat: Chat) -> bool:
    """`tool_choice` none hides the tools, because a model that sees them would call them."""
    return bool(chat.tools) and chat.tool_choice != "none"


def check_chat_size(chat: Chat) -> None:
    """Checks the length of each list before it reads any of the items."""
    check_size("messages", chat.messages, MAX_MESSAGES)
    calls = sum(len(message.tool_calls) for message in chat.messages)
    if calls > MAX_MESSAGES:
        raise InvalidRequestError(
            f"messages have {calls} tool_calls, over the limit of {MAX_MESSAGES}",
            param="messages",
        )
    check_tool_count(chat.tools)


def _cut(marked: str) -> str:
    """Leaves the last message open. Its trailing space goes if the template trims messages."""
    before, found, after = marked.partition(_UNFINISHED)
    if not found:
        raise InvalidRequestError(
            "the model's chat template leaves out the end of the last message, "
            "so it cannot be continued",
            param="continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()


def _with_thought(marked: str, thought: str) -> str:
    if not marked.rstrip().endswith(MARK + THINK_START):
        return marked + MARK + THINK_START + thought
    return marked.rstrip() + thought if thought[:1].isspace() else marked + thought


def _failure(error: Exception) -> InvalidRequestError:
    cause = str(error).encode(errors="ignore").decode()  # It may quote marked text.
    return InvalidRequestError(
        f"the model's chat template failed: {cause}", loggable="the chat template failed"
    )


@lru_cache
def _names_read(source: str) -> frozenset[str]:
    """The variables that a template takes from outside. Nothing is run to find them."""
    environment = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
    tree = environment.parse(_GENERATION_TAG.sub(r"\1with", source))
    return frozenset(jinja2.meta.find_undeclared_variables(tree))
