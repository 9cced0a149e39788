"""The reasoning controls of a chat, in the spellings of every server that clients know."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator

from truedraft_cluster.api.http.body import FieldError, Fields, Integer, by_json_type
from truedraft_cluster.protocol.request import Chat

# As OpenAI, OpenRouter, Anthropic, Qwen and Ollama spell it.
_CONTROLS = ("reasoning_effort", "reasoning", "thinking", "enable_thinking", "think")
# As vLLM, Qwen, llama.cpp and SGLang do.
_BUDGETS = (
    *("thinking_token_budget", "thinking_budget", "thinking_budget_tokens"),
    *("reasoning_budget", "reasoning_budget_tokens", "max_thinking_tokens"),
)
_SWITCH_WORDS = {
    **dict.fromkeys(("on", "true", "enabled", "adaptive"), True),
    **dict.fromkeys(("off", "false", "disabled"), False),
}


class Control(Fields):
    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: Integer | None = None
    max_tokens: Integer | None = None

    @property
    def is_on(self) -> bool | None:
        if self.effort:
            return self.effort != "none"
        return self.enabled if self.type is None else self.type != "disabled"


def _from_word(word: str) -> Control:
    if word in _SWITCH_WORDS:
        return Control.model_construct(enabled=_SWITCH_WORDS[word])
    return Control.model_construct(effort=word)


_AnyControl = Annotated[
    Control,
    by_json_type(
        {
            str: Annotated[str, AfterValidator(_from_word)],
            bool: Annotated[bool, AfterValidator(lambda v: Control.model_construct(enabled=v))],
            dict: Control,
        }
    ),
]


class ReasoningFields(Fields):
    """A body that has these adds `REASONING_NAMES` to its `NAMES`."""

    REASONING_NAMES: ClassVar = {
        "template_kwargs": ("chat_template_kwargs",),
        "reasoning_effort": _CONTROLS,
        "reasoning_budget": (*_BUDGETS, "thinking", "reasoning"),
    }

    # pydantic would copy a dict, and hold the GIL for as long as a huge one takes.
    chat_template_kwargs: Annotated[dict[str, object], by_json_type({dict: Any})] | None = None
    reasoning_effort: _AnyControl | None = None
    reasoning: _AnyControl | None = None
    thinking: _AnyControl | None = None
    enable_thinking: _AnyControl | None = None
    think: _AnyControl | None = None
    thinking_token_budget: Integer | None = None
    thinking_budget: Integer | None = None
    thinking_budget_tokens: Integer | None = None
    reasoning_budget: Integer | None = None
    reasoning_budget_tokens: Integer | None = None
    max_thinking_tokens: Integer | None = None

    def with_reasoning(self, chat: Chat) -> Chat:
        """Fills in the chat's template variables, effort and budget."""
        controls: list[Control] = [each for name in _CONTROLS if (each := getattr(self, name))]
        switches = {each.is_on for each in controls if each.is_on is not None}
        if len(switches) > 1:
            raise FieldError("or its like turns reasoning both on and off", "reasoning_effort")
        effort = next((each.effort for each in controls if each.effort), None)
        if effort is None and switches:
            effort = "medium" if True in switches else "none"
        budgets = [getattr(self, name) for name in _BUDGETS]
        budgets += [each.agreed("budget_tokens", "max_tokens") for each in controls]
        return replace(
            chat,
            template_kwargs=self.chat_template_kwargs or {},
            reasoning_effort=effort,
            # A negative budget means that there is no limit.
            reasoning_budget=min((b for b in budgets if b is not None and b >= 0), default=None),
        )
