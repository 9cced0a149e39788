"""The conversation in an OpenAI chat request: messages and tools."""

import json
from dataclasses import replace

from truedraft_cluster.api.http.body import (
    Fields,
    Neutrals,
    array,
    boolean,
    integer,
    json_text,
    keyword,
    mapping,
    record,
    refuse_media,
    string,
    text_part_type,
    wrong_type,
)
from truedraft_cluster.api.http.errors import bad_field
from truedraft_cluster.protocol.limits import MAX_MESSAGES, MAX_TOOLS
from truedraft_cluster.protocol.request import Chat, Message, NamedTool, Tool, ToolCall, ToolChoice

_ROLE = keyword("system", "developer", "user", "assistant", "tool")
_FUNCTION = keyword("function")
_TOOL_MODES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "required": "required"}
_UNSUPPORTED_IN_MESSAGES: Neutrals = {
    "audio": (),
    "function_call": (),
    "parts": ([],),
    "partial": (False,),
    "prefix": (False,),
}
_SCHEMA_NAMES = ("input_schema", "inputSchema", "schema")
_DEFAULT_EFFORT = "medium"


def read_chat(fields: Fields) -> Chat:
    effort, budget = _reasoning(fields)
    return Chat(
        messages=fields.required("messages", array(record(_message), MAX_MESSAGES)),
        tools=fields.get("tools", array(record(_tool), MAX_TOOLS), []),
        tool_choice=fields.optional("tool_choice", _tool_choice) or "auto",
        parallel_tool_calls=fields.get("parallel_tool_calls", boolean, True),
        template_kwargs=fields.get("chat_template_kwargs", mapping, {}),
        reasoning_effort=effort,
        reasoning_budget=budget,
    )


def content(value: object, path: str) -> str:
    """A string, or text parts."""
    if not isinstance(value, str | list):
        raise wrong_type(value, path, "a string or an array of text parts")
    return value if isinstance(value, str) else "".join(array(record(_text_part))(value, path))


def _reasoning(fields: Fields) -> tuple[str | None, int | None]:
    """The effort and the budget, as OpenAI, OpenRouter, Anthropic, vLLM and Ollama spell them."""
    spellings = [
        fields.optional(name, _reasoning_control)
        for name in ("reasoning_effort", "reasoning", "thinking", "enable_thinking", "think")
    ]
    given = [*filter(None, spellings), (None, fields.optional("thinking_token_budget", integer))]
    efforts = [effort for effort, _ in given if effort]
    if len({effort == "none" for effort in efforts}) > 1:
        raise bad_field("reasoning_effort", "or its like turns reasoning both on and off")
    budgets = [budget for _, budget in given if budget is not None and budget >= 0]
    return next(iter(efforts), None), min(budgets, default=None)


def _reasoning_control(value: object, path: str) -> tuple[str | None, int | None]:
    def read(fields: Fields) -> tuple[str | None, int | None]:
        kind, enabled = fields.optional("type", string), fields.optional("enabled", boolean)
        on = enabled if kind is None else kind != "disabled"
        effort = fields.optional("effort", string) or (None if on is None else _effort(on))
        return effort, fields.either("budget_tokens", "max_tokens", kind=integer)

    if isinstance(value, dict):
        return record(read)(value, path)
    return _effort(value) if isinstance(value, bool) else string(value, path), None


def _effort(on: bool) -> str:
    return _DEFAULT_EFFORT if on else "none"


def _text_part(fields: Fields) -> str:
    kind = fields.required("type", text_part_type)
    return fields.required("refusal" if kind == "refusal" else "text", string)


def _message(fields: Fields) -> Message:
    role = fields.required("role", _ROLE)
    fields.unsupported(_UNSUPPORTED_IN_MESSAGES)
    refuse_media(fields, "images")
    said = fields.optional("content", content) or fields.optional("refusal", string) or ""
    if role not in ("assistant", "tool") and "content" not in fields.given:
        said = fields.required("content", content)
    return Message(
        role=role,
        content=said,
        name=fields.optional("name", string),
        reasoning=fields.either("reasoning_content", "reasoning", "thinking", kind=_text),
        tool_calls=fields.get("tool_calls", array(record(_tool_call)), []),
        tool_call_id=fields.optional("tool_call_id", _text) if role == "tool" else None,
    )


def _text(value: object, path: str) -> str | None:
    return string(value, path) or None


def _tool_call(fields: Fields) -> ToolCall:
    fields.optional("type", _FUNCTION)
    return ToolCall(fields.get("id", string, ""), *fields.required("function", record(_called)))


def _called(fields: Fields) -> tuple[str, str]:
    return fields.required("name", string), fields.get("arguments", _arguments, "")


def _arguments(value: object, path: str) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _tool(fields: Fields) -> Tool:
    fields.required("type", _FUNCTION)
    fields.unsupported(dict.fromkeys(("parameters", *_SCHEMA_NAMES), ()))
    tool = fields.required("function", record(_function))
    return replace(tool, strict=True) if fields.optional("strict", boolean) else tool


def _function(fields: Fields) -> Tool:
    fields.unsupported(dict.fromkeys(_SCHEMA_NAMES, ()))
    return Tool(
        name=fields.required("name", string),
        description=fields.optional("description", string),
        parameters=fields.optional("parameters", json_text),
        strict=fields.get("strict", boolean, False),
    )


def _tool_choice(value: object, path: str) -> ToolChoice:
    if isinstance(value, dict):
        return record(_named_tool)(value, path)
    return _TOOL_MODES[keyword(*_TOOL_MODES)(value, path)]


def _named_tool(fields: Fields) -> NamedTool:
    fields.required("type", _FUNCTION)
    return NamedTool(fields.required("function", record(lambda f: f.required("name", string))))
