"""Checks a chat's messages and tools, and gives them the shapes that chat templates read."""

import re
import reprlib
from collections.abc import Sequence

from truedraft_cluster.frontend.control_tokens import MARK
from truedraft_cluster.frontend.folding import PART_END, PICTURE, Json
from truedraft_cluster.protocol.errors import InvalidRequestError, blaming
from truedraft_cluster.protocol.json_input import parse_json
from truedraft_cluster.protocol.request import Content, Message, Tool, ToolCall
from truedraft_cluster.structured.syntax import THINK_END, THINK_START
from truedraft_cluster.structured.tools import check_tools

_ROLES = ("system", "developer", "user", "assistant", "tool")
BILLING_HEADER = "x-anthropic-billing-header:"
# It may be a part of its own, which the next part then follows on the same line.
_BILLING_LINE = re.compile(rf"\s*{BILLING_HEADER}(?: *[\w-]+=[^;\s]*(?:;|$))*\s*", re.MULTILINE)


def template_messages(messages: Sequence[Message]) -> list[Json]:
    if not messages:
        raise InvalidRequestError("the prompt is empty: it has no messages", param="messages")
    first, *rest = (_message(each, f"messages[{index}]") for index, each in enumerate(messages))
    # Claude Code starts its system prompt with a line for Anthropic's billing. It changes with
    # every request, so nothing after it could ever come from the cache.
    if first["role"] == "system" and (header := _BILLING_LINE.match(first["content"])):
        first["content"] = first["content"][header.end() :]
        if rest and not first["content"]:
            return rest
    return [first, *rest]


def template_tools(tools: Sequence[Tool]) -> list[Json]:
    check_tools(tools)
    return [_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)]


def check_text(where: str, *texts: str | None) -> None:
    """Refuses lone surrogates, so that no client's text can hold a `MARK`."""
    try:
        "".join(filter(None, texts)).encode()
    except UnicodeError:
        raise InvalidRequestError(
            f"{where} has a lone surrogate, which is not a character"
        ) from None


def _message(message: Message, where: str) -> Json:
    if message.role not in _ROLES:
        raise InvalidRequestError(
            f"{where} has the unknown role {reprlib.repr(message.role)}; "
            f"the roles are {', '.join(_ROLES)}",
            param=f"{where}.role",
        )
    for field, role in (
        ("tool_calls", "assistant"),
        ("reasoning", "assistant"),
        ("tool_call_id", "tool"),
    ):
        if getattr(message, field) and message.role != role:
            raise InvalidRequestError(
                f"{where} has {field}, which only the role {role} may have",
                param=f"{where}.{field}",
            )
    with blaming(where):
        check_text(where, message.name, message.reasoning, message.tool_call_id)
        content = _content(message.content, where)
        calls = [
            _call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(message.tool_calls)
        ]
    # Templates ask whether a key is there, so an unset one must not be.
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    role = "system" if message.role == "developer" else message.role
    content = _with_reasoning_marked(content) if role == "assistant" else content
    turn: Json = {"role": role, "content": content}
    return turn | {key: value for key, value in optional.items() if value}


def _content(content: Content, where: str) -> str:
    """As text, which is what `Folding` rewrites. It makes the parts again for the template."""
    parts = [content] if isinstance(content, str) else content
    texts = [part for part in parts if isinstance(part, str)]
    check_text(where, *texts)
    if len(texts) == len(parts):
        return "".join(texts)
    joined = PART_END.join(part if isinstance(part, str) else PICTURE for part in parts)
    return joined.strip(PART_END)


def _with_reasoning_marked(content: str) -> str:
    """An earlier answer may start with its reasoning, whose markers the model itself wrote."""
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
    with blaming(f"{where}.description"):
        check_text(where, tool.description)
    function: Json = {"name": tool.name}
    if tool.description is not None:
        function["description"] = tool.description
    if tool.parameters is not None:
        function["parameters"] = parse_json(tool.parameters, f"{where}.parameters")
    return {"type": "function", "function": function}
