"""The conversation in an OpenAI chat request: messages and tools."""

from truedraft_cluster.frontdoor.http.fields import (
    Fields,
    Neutrals,
    array,
    boolean,
    integer,
    keyword,
    mapping,
    record,
    string,
    wrong_type,
)
from truedraft_cluster.frontdoor.http.media import text_part_type
from truedraft_cluster.frontdoor.http.options import json_text
from truedraft_cluster.frontdoor.limits import MAX_MESSAGES, MAX_TOOLS
from truedraft_cluster.frontdoor.request import (
    Chat,
    Message,
    NamedTool,
    Tool,
    ToolCall,
    ToolChoice,
)

_ROLE = keyword("system", "developer", "user", "assistant", "tool")
_FUNCTION = keyword("function")
_TOOL_MODES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "required": "required"}
_UNSUPPORTED_IN_MESSAGES: Neutrals = {"audio": (), "function_call": (), "refusal": ("",)}


def read_chat(fields: Fields) -> Chat:
    return Chat(
        messages=fields.required("messages", array(record(_message), MAX_MESSAGES)),
        tools=fields.get("tools", array(record(_tool), MAX_TOOLS), []),
        tool_choice=fields.optional("tool_choice", _tool_choice) or "auto",
        parallel_tool_calls=fields.get("parallel_tool_calls", boolean, True),
        template_kwargs=fields.get("chat_template_kwargs", mapping, {}),
    )


def content(value: object, path: str) -> str:
    """A string, or text parts."""
    if not isinstance(value, str | list):
        raise wrong_type(value, path, "a string or an array of text parts")
    return value if isinstance(value, str) else "".join(array(record(_text_part))(value, path))


def _text_part(fields: Fields) -> str:
    fields.required("type", text_part_type)
    fields.unsupported({"prompt_cache_breakpoint": ()})
    return fields.required("text", string)


def _message(fields: Fields) -> Message:
    role = fields.required("role", _ROLE)
    fields.unsupported(_UNSUPPORTED_IN_MESSAGES)
    if role == "assistant":
        return _assistant_message(fields)
    return Message(
        role=role,
        content=fields.required("content", content),
        name=fields.optional("name", string),
        tool_call_id=fields.optional("tool_call_id", string) if role == "tool" else None,
    )


def _assistant_message(fields: Fields) -> Message:
    # Clients send answers back as they hold them, with what the `openai` package has added.
    fields.labels(annotations=array(mapping), parsed=_anything)
    return Message(
        role="assistant",
        content=fields.get("content", content, ""),
        name=fields.optional("name", string),
        reasoning=fields.either("reasoning_content", "reasoning", string),
        tool_calls=fields.get("tool_calls", array(record(_tool_call)), []),
    )


def _tool_call(fields: Fields) -> ToolCall:
    fields.labels(type=_FUNCTION, index=integer)
    return ToolCall(fields.required("id", string), *fields.required("function", record(_called)))


def _called(fields: Fields) -> tuple[str, str]:
    fields.labels(parsed_arguments=_anything)
    return fields.required("name", string), fields.required("arguments", string)


def _tool(fields: Fields) -> Tool:
    fields.required("type", _FUNCTION)
    return fields.required("function", record(_function))


def _function(fields: Fields) -> Tool:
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


def _anything(value: object, path: str) -> object:
    return value
