"""Renders a chat. transformers runs the template, in Jinja's immutable sandbox."""

import inspect
import re
import reprlib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from truedraft_cluster.frontdoor.conversation import template_messages, template_tools
from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.lanes import Budget
from truedraft_cluster.frontdoor.request import Chat
from truedraft_workers.checkpoint.tokenizer import load_tokenizer
from truedraft_workers.checkpoint.types import Checkpoint
from truedraft_workers.errors import SetupError

_RESERVED_NAMES = frozenset(
    (
        "messages",
        "raise_exception",
        "strftime_now",
        *inspect.signature(PreTrainedTokenizerFast.apply_chat_template).parameters,
        *inspect.signature(render_jinja_template).parameters,
    )
)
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


def render_chat(tokenizer: PreTrainedTokenizerFast, chat: Chat, budget: Budget) -> str:
    if not tokenizer.chat_template:
        raise InvalidRequestError(
            "the model has no chat template: send the prompt as raw text, "
            "or start the server with --chat-template"
        )
    messages: Any = template_messages(chat.messages, budget)
    tools: Any = template_tools(chat.tools, budget)
    # A model that is shown tools calls them, whatever the request says.
    if not tools or chat.tool_choice == "none":
        tools = None
    try:
        source = tokenizer.get_chat_template(tools=tools)
        names = _names_read(source)
        if tools and chat.tool_choice == "auto" and "tools" not in names:
            raise InvalidRequestError(
                "the model's chat template never reads tools, so the model would not see them: "
                "force a call with tool_choice, or start the server with --chat-template"
            )
        variables = _variables(chat.template_kwargs, names)
        with budget.timing_template():
            text = tokenizer.apply_chat_template(
                messages, tools, tokenize=False, add_generation_prompt=True, **variables
            )
    except InvalidRequestError:
        raise
    except Exception as error:  # A template is a program, and can raise anything.
        raise InvalidRequestError(f"the model's chat template failed: {error}") from None
    return cast(str, text)


def _variables(given: Mapping[str, object], names_read: frozenset[str]) -> dict[str, Any]:
    for name in given:
        if name in _RESERVED_NAMES:
            raise InvalidRequestError(f"chat_template_kwargs cannot set {name}: the server does")
        if name not in names_read and not (name == "enable_thinking" and given[name] is False):
            raise InvalidRequestError(
                f"chat_template_kwargs has {reprlib.repr(name)}, "
                "which the model's chat template never reads"
            )
    return dict(given)


@lru_cache
def _names_read(source: str) -> frozenset[str]:
    """The variables that a template takes from outside. Nothing is run to find them."""
    environment = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
    tree = environment.parse(_GENERATION_TAG.sub(r"\1with", source))
    return frozenset(jinja2.meta.find_undeclared_variables(tree))
