"""Checks a chat's messages and tools, and gives them the shapes that chat templates expect."""

import reprlib
from collections.abc import Sequence
from typing import Any

from truedraft_cluster.frontdoor.checks import check_size
from truedraft_cluster.frontdoor.control_tokens import MARK
from truedraft_cluster.frontdoor.errors import InvalidRequestError
from truedraft_cluster.frontdoor.formats.syntax import THINK_END, THINK_START
from truedraft_cluster.frontdoor.formats.tools import check_tools
from truedraft_cluster.frontdoor.json_input import parse_json
from truedraft_cluster.frontdoor.lanes import Budget
from truedraft_cluster.frontdoor.limits import MAX_MESSAGES
from truedraft_cluster.frontdoor.request import Message, Tool, ToolCall

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CHARACTERS_PER_ITEM = 128
"""An empty message, call or tool is about as much work as this much text."""

Json = dict[str, Any]


def template_messages(messages: Sequence[Message], budget: Budget) -> list[Json]:
    if not messages:
        raise InvalidRequestError("the prompt is empty: it has no messages")
    check_size("messages", messages, MAX_MESSAGES)
    budget.allow(len(messages) * _CHARACTERS_PER_ITEM)
    calls = sum(len(message.tool_calls) for message in messages)
    if calls > MAX_MESSAGES:
        raise InvalidRequestError(
            f"messages have {calls} tool_calls, over the limit of {MAX_MESSAGES}"
        )
    budget.allow(calls * _CHARACTERS_PER_ITEM)
    budget.allow(sum(map(_characters, messages)))
    return [_turn(message, f"messages[{index}]") for index, message in enumerate(messages)]


def template_tools(tools: Sequence[Tool], budget: Budget) -> list[Json]:
    budget.allow(len(tools) * _CHARACTERS_PER_ITEM)
    budget.allow(sum(len(tool.description or "") + len(tool.parameters or "") for tool in tools))
    check_tools(tools)
    return [_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)]


def check_text(where: str, *texts: str | None) -> None:
    """Nothing that passes can hold a `MARK`."""
    try:
        "".join(filter(None, texts)).encode()
    except UnicodeError:
        raise InvalidRequestError(
            f"{where} has a lone surrogate, which is not a character"
        ) from None


def _characters(message: Message) -> int:
    arguments = sum(len(call.arguments) for call in message.tool_calls)
    return len(message.content) + len(message.reasoning or "") + arguments


def _turn(message: Message, where: str) -> Json:
    if message.role not in _ROLES:
        raise InvalidRequestError(
            f"{where} has the unknown role {reprlib.repr(message.role)}; "
            f"the roles are {', '.join(_ROLES)}"
        )
    for field, role in (
        ("tool_calls", "assistant"),
        ("reasoning", "assistant"),
        ("tool_call_id", "tool"),
    ):
        if getattr(message, field) and message.role != role:
            raise InvalidRequestError(f"{where} has {field}, which only the role {role} may have")
    check_text(where, message.content, message.name, message.reasoning, message.tool_call_id)
    calls = [_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(message.tool_calls)]
    # Templates ask whether a key is there, so an unset one must not be.
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    role = "system" if message.role == "developer" else message.role
    content = _with_reasoning_marked(message.content) if role == "assistant" else message.content
    turn: Json = {"role": role, "content": content}
    return turn | {key: value for key, value in optional.items() if value}


def _with_reasoning_marked(content: str) -> str:
    """An answer that comes back with its reasoning at the start has the model's own markers."""
    if not (content.lstrip().startswith(THINK_START) and THINK_END in content):
        return content
    for marker in (THINK_START, THINK_END):
        content = content.replace(marker, MARK + marker, 1)
    return content


def _call(call: ToolCall, where: str) -> Json:
    check_text(where, call.id, call.name, call.arguments)
    try:
        arguments = parse_json(call.arguments.strip() or "{}", where)
    except InvalidRequestError:
        arguments = None
    # A call that max_tokens cut short comes back as history, and templates need an object.
    if not isinstance(arguments, dict):
        arguments = {"raw_arguments": call.arguments}
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _tool(tool: Tool, where: str) -> Json:
    check_text(where, tool.description)
    function: Json = {"name": tool.name}
    if tool.description is not None:
        function["description"] = tool.description
    if tool.parameters is not None:
        function["parameters"] = parse_json(tool.parameters, f"{where}.parameters")
    return {"type": "function", "function": function}
