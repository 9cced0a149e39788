"""Renders a chat. transformers runs the template, in Jinja's immutable sandbox."""

import inspect
import json
import re
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from truedraft_cluster.config import ToolFormat
from truedraft_cluster.frontend.control_tokens import ControlTokens, Rendered
from truedraft_cluster.frontend.conversation import (
    PROBE_TOOLS,
    Folding,
    Json,
    check_text,
    template_messages,
    template_tools,
)
from truedraft_cluster.frontend.executors import Budget
from truedraft_cluster.protocol.errors import InvalidRequestError, blaming, log_ignored
from truedraft_cluster.protocol.request import Chat
from truedraft_workers.config.checkpoint import Checkpoint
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
# In other servers these change the prompt, whatever the template reads.
_FIXED = {"add_generation_prompt": True, "continue_final_message": False, "chat_template": None}
# A tag that transformers adds to Jinja. Like `with`, it only encloses text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")

_BUILT_IN = {"deepseek_v4": Path(__file__).parent / "templates" / "deepseek_v4.jinja"}
"""By `model_type`, for families that publish no template."""


def load_chat_tokenizer(target: Checkpoint, template: str | None = None) -> PreTrainedTokenizerFast:
    """With `template`, or else the checkpoint's, or else ours. Raises `SetupError`."""
    tokenizer = load_tokenizer(target.folder)
    tokenizer.chat_template = (
        template or tokenizer.chat_template or built_in_template(target.config.model_type)
    )
    return tokenizer


def built_in_template(model_type: str) -> str | None:
    return read_chat_template(_BUILT_IN[model_type]) if model_type in _BUILT_IN else None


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


def template_reads(tokenizer: PreTrainedTokenizerFast, name: str) -> bool:
    named = tokenizer.chat_template or ""
    sources = named.values() if isinstance(named, dict) else [named]
    try:
        return any(name in _names_read(source) for source in sources)
    except jinja2.TemplateError:
        return False  # Rendering reports it.


class ChatTemplate:
    """One of a checkpoint's templates, used with tools or without. Threads may share it."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, with_tools: bool, tool_format: ToolFormat
    ) -> None:
        if not tokenizer.chat_template:
            raise InvalidRequestError(
                "the model has no chat template: send the prompt as raw text, "
                "or start the server with --chat-template",
                param="messages",
            )
        tools = PROBE_TOOLS if with_tools else None
        try:
            source = tokenizer.get_chat_template(tools=tools)
            self._names = _names_read(source)
        except (jinja2.TemplateError, ValueError) as error:
            raise _failure(error) from None
        self._tokenizer = tokenizer
        named = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
        self.control_tokens = ControlTokens(tokenizer.backend_tokenizer, source, named.values())
        self._named_tokens: Json = {
            name: self.control_tokens.mark(text) for name, text in named.items()
        }
        self._folding = Folding(partial(self._run, tools=tools, variables={}), tool_format)

    def render(self, chat: Chat, budget: Budget) -> Rendered:
        messages = template_messages(chat.messages, budget)
        tools = template_tools(chat.tools, budget)
        variables = self._variables(chat.template_kwargs)

        def text(shown: list[Json] | None) -> str:
            run = partial(self._run, tools=shown, variables=variables)
            return self._folding.render(messages, run)

        with budget.timing_template():
            marked = text(tools if shows_tools(chat) else None)
            if tools and chat.tool_choice == "auto":
                are_named = any(tool.name in marked for tool in chat.tools)
                if "tools" not in self._names or (not are_named and marked == text([])):
                    raise InvalidRequestError(
                        "the model's chat template never reads tools, or leaves these out, so the "
                        "model would not see them: force a call with tool_choice, or start the "
                        "server with --chat-template",
                        param="tools",
                    )
        budget.allow(len(marked))
        return self.control_tokens.read_marks(marked)

    def _run(self, messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                cast(Any, tools),
                chat_template=self.control_tokens.marked_source,
                tokenize=False,
                add_generation_prompt=True,
                **self._named_tokens | variables,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise _failure(error) from None
        return cast(str, text)

    def _variables(self, given: Mapping[str, object]) -> Json:
        read = {name: given[name] for name in self._names if name in given and name not in _FIXED}
        changed = {name for name, value in _FIXED.items() if given.get(name, value) != value}
        if name := min(changed | (read.keys() & _RESERVED_NAMES), default=None):
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {name}: the server does", param="template_kwargs"
            )
        log_ignored(f"chat_template_kwargs.{name}" for name in given if name not in read)
        with blaming("template_kwargs"):
            check_text("chat_template_kwargs", json.dumps(read, ensure_ascii=False))
        return read


def shows_tools(chat: Chat) -> bool:
    """A model that is shown tools calls them, whatever the request says."""
    return bool(chat.tools) and chat.tool_choice != "none"


def _failure(error: Exception) -> InvalidRequestError:
    cause = str(error).encode(errors="ignore").decode()  # It may quote marked text.
    return InvalidRequestError(f"the model's chat template failed: {cause}")


@lru_cache
def _names_read(source: str) -> frozenset[str]:
    """The variables that a template takes from outside. Nothing is run to find them."""
    environment = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
    tree = environment.parse(_GENERATION_TAG.sub(r"\1with", source))
    return frozenset(jinja2.meta.find_undeclared_variables(tree))
