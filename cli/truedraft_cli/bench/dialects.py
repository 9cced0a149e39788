"""Request fields that make every engine do the same work, whatever its defaults.

Engines differ in which of a checkpoint's sampling defaults they apply, and some add their own.
"""

from typing import Any

from truedraft_cli.settings import Settings, fresh_salt

NEUTRAL_OPTIONS: dict[str, Any] = {
    "top_k": -1,
    "top_p": 1.0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "min_tokens": 0,
}
_SAME_NAME = (
    "top_p",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "stop",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
)
OPENAI_OPTIONS = (
    *("max_tokens", "temperature", "seed", "raw", "ignore_eos", "json_schema", "json_object"),
    "strict",
    *_SAME_NAME,
)
"""Those of a line's own options that go to a URL."""
_LLAMA_CPP = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repeat_penalty": 1.0}


def own_options(settings: Settings) -> dict[str, Any]:
    """What a line asks for beyond the neutral options."""
    return {k: v for k, v in settings.options.items() if NEUTRAL_OPTIONS.get(k) != v}


def openai_fields(settings: Settings) -> dict[str, Any]:
    own = own_options(settings)
    fields = {name: own[name] for name in _SAME_NAME if name in own}
    if own.get("json_object"):
        fields["response_format"] = {"type": "json_object"}
    if (schema := own.get("json_schema")) is not None:
        named = {"name": "answer", "schema": schema, "strict": bool(own.get("strict"))}
        fields["response_format"] = {"type": "json_schema", "json_schema": named}
    return fields


def levelling_fields(owner: str | None, settings: Settings) -> dict[str, Any]:
    """For an engine that lists its model as `owned_by` this. Others may refuse an extension."""
    match owner:
        case "truedraft":
            return {**NEUTRAL_OPTIONS, "cache_salt": fresh_salt()}
        case "vllm" | "sglang":
            return NEUTRAL_OPTIONS
        case "llamacpp":
            return _LLAMA_CPP
    return {"top_p": 1.0} if settings.temperature else {}
