"""Checks a chat's messages and tools, and gives them the shapes that chat templates expect.

Folds a conversation into a shape that its template takes whole.

What a template takes is learnt by rendering short conversations, since one that leaves a message
out does so in silence. Each fold changes a message where it stands, so a conversation that grows
keeps its prefix.
"""

import hashlib
import json
import reprlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any

from truedraft_cluster.config import ToolFormat
from truedraft_cluster.frontend.control_tokens import MARK
from truedraft_cluster.frontend.executors import Budget
from truedraft_cluster.protocol.errors import InvalidRequestError, blaming
from truedraft_cluster.protocol.json_input import parse_json
from truedraft_cluster.protocol.limits import MAX_MESSAGES, check_size
from truedraft_cluster.protocol.request import Message, Tool, ToolCall
from truedraft_cluster.structured.syntax import LLAMA3, QWEN, THINK_END, THINK_START
from truedraft_cluster.structured.tools import check_tools

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CHARACTERS_PER_ITEM = 128
"""An empty message, call or tool is about as much work as this much text."""

Json = dict[str, Any]


def template_messages(messages: Sequence[Message], budget: Budget) -> list[Json]:
    if not messages:
        raise InvalidRequestError("the prompt is empty: it has no messages", param="messages")
    check_size("messages", messages, MAX_MESSAGES)
    budget.allow(len(messages) * _CHARACTERS_PER_ITEM)
    calls = sum(len(message.tool_calls) for message in messages)
    if calls > MAX_MESSAGES:
        raise InvalidRequestError(
            f"messages have {calls} tool_calls, over the limit of {MAX_MESSAGES}",
            param="messages",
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
        check_text(where, message.content, message.name, message.reasoning, message.tool_call_id)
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
    with blaming(f"{where}.description"):
        check_text(where, tool.description)
    function: Json = {"name": tool.name}
    if tool.description is not None:
        function["description"] = tool.description
    if tool.parameters is not None:
        function["parameters"] = parse_json(tool.parameters, f"{where}.parameters")
    return {"type": "function", "function": function}


Render = Callable[[list[Json]], str]
"""Raises `InvalidRequestError` if the template refuses."""
Takes = Callable[[str], bool]
"""Whether the template shows all of a conversation, such as "system user". See `_probe`."""
Form = Callable[[Json], Json]
"""Gives a message's fields the types that the template reads."""

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_FUNCTION = {"name": "look", "description": "Looks.", "parameters": _PARAMETERS}
PROBE_TOOLS: list[Json] = [{"type": "function", "function": _FUNCTION}]
_PLAINEST = "user assistant user"
_TWICE = {
    "system": "system system user",
    "user": "user user",
    "assistant": "user assistant assistant user",
}


class Folding:
    """For one template. Threads may share it."""

    def __init__(self, probe: Render, tool_format: ToolFormat) -> None:
        self._probe = probe
        self._tool_format = tool_format
        self._shows = cache(self._try)
        self._takes = cache(self._learn)

    def render(self, messages: list[Json], render: Render) -> str:
        """Folds further if the template still refuses, for a rule that no probe shows."""
        ladder: tuple[Takes, ...] = (
            self._takes,
            lambda shape: "call" not in shape and "result" not in shape and self._takes(shape),
            lambda shape: shape == "system user" and self._takes(shape),
        )
        refusals, refused = [], None
        for takes in ladder:
            folded = _framed(list(_merged(self._recast(messages, takes), takes)), takes)
            if folded != refused:
                try:
                    return render(list(map(self._form(), folded)))
                except InvalidRequestError as refusal:
                    refusals.append(refusal)
                    refused = folded
        raise refusals[0]

    def _learn(self, shape: str) -> bool:
        # Nothing can be learnt of a template that fails on the plainest conversation.
        return self._shows(shape, self._form()) or not self._shows(_PLAINEST, self._form())

    def _form(self) -> Form:
        for shape, form in ((_PLAINEST, _with_parts), ("user call", _with_text_arguments)):
            if not self._shows(shape, dict) and self._shows(shape, form):
                return form
        return dict

    def _needs_short_ids(self) -> bool:
        return self._takes("user call") and not self._takes("user long-id-call")

    def _try(self, shape: str, form: Form) -> bool:
        messages = [_probe(kind, f"{index}probe") for index, kind in enumerate(shape.split())]
        words = [word for word in json.dumps(messages).split('"') if "probe" in word]
        try:
            text = self._probe(list(map(form, messages))).lower()
        except InvalidRequestError:
            return False
        return all(word in text for word in words)

    def _recast(self, messages: list[Json], takes: Takes) -> Iterator[Json]:
        """Gives each message a role and fields that the template has."""
        is_late, call_ids = False, set[str]()
        for message in messages:
            role, content = message["role"], message["content"]
            is_late |= role != "system"
            if _kind(message) in ("call", "result") and self._needs_short_ids():
                message = _with_short_ids(message)
            if role == "system" and not _takes_system(is_late, messages[-1]["role"], takes):
                message = {"role": "user", "content": content}
            elif role == "tool" and not _takes_result(message, call_ids, takes):
                message = {"role": "user", "content": f"Tool result:\n{content}"}
            elif "tool_calls" in message and not _takes_calls(message, takes):
                message = self._with_calls_written(message)
            if message["role"] != "tool":
                call_ids = {call["id"] for call in message.get("tool_calls", ())}
            yield message

    def _with_calls_written(self, message: Json) -> Json:
        """In the content, as the model writes them. Without a format, that is as bare JSON."""
        syntax = QWEN if self._tool_format == "qwen" else LLAMA3
        written = []
        for call in message["tool_calls"]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            text = _json({"name": name, syntax.arguments_key: arguments})
            if syntax.end:
                text = syntax.padding.join((MARK + syntax.start, text, MARK + syntax.end))
            written.append(text)
        content = "\n".join(filter(None, (message["content"], syntax.separator.join(written))))
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": content}


def _takes_system(is_late: bool, last_role: str, takes: Takes) -> bool:
    if is_late:
        return takes("user assistant system user") and takes("system user assistant system user")
    # Some templates write it only into a user's message that comes last.
    is_dropped = last_role != "user" and takes("user assistant")
    return takes("system user") and not (is_dropped and not takes("system user assistant"))


def _takes_result(message: Json, call_ids: set[str], takes: Takes) -> bool:
    if not call_ids:
        return takes("user assistant result")
    is_answer = message.get("tool_call_id") in call_ids
    return takes("user call result" if is_answer else "user call stray-result")


def _takes_calls(message: Json, takes: Takes) -> bool:
    kinds = ["call"]
    if len(message["tool_calls"]) > 1:
        kinds.append("two-calls")
    if message["content"].strip():
        kinds.append("text-and-call")
    return all(takes(f"user {kind} result") or takes(f"user {kind} user") for kind in kinds)


def _merged(messages: Iterator[Json], takes: Takes) -> Iterator[Json]:
    """Joins neighbours of one role where the template takes only one."""
    for role, group in groupby(messages, lambda m: None if "tool_calls" in m else m["role"]):
        run = list(group)
        if len(run) == 1 or role not in _TWICE or takes(_TWICE[role]):
            yield from run
            continue
        texts = {
            key: "\n\n".join(message[key] for message in run if message.get(key))
            for key in ("content", "reasoning_content")
        }
        yield run[0] | {key: text for key, text in texts.items() if text}


def _framed(messages: list[Json], takes: Takes) -> list[Json]:
    """Adds the empty turns that the template insists on."""
    framed: list[Json] = []
    has_begun = False
    for message in messages:
        kind = _kind(message)
        if not has_begun and kind != "system":
            has_begun = True
            if kind != "user" and not takes(_opening(kind)):
                framed.append({"role": "user", "content": ""})
        interrupts = kind == "user" and bool(framed) and framed[-1]["role"] == "tool"
        if interrupts and takes("user call result") and not takes("user call result user"):
            framed.append({"role": "assistant", "content": ""})
        framed.append(message)
    last = _kind(framed[-1])
    if any(message["role"] == "user" for message in framed):
        # Every template that takes a result takes it last.
        is_whole = last in ("user", "result") or takes(f"user {last}")
    else:
        is_whole = takes("call result" if last == "result" else last)
    if not is_whole:
        framed.append({"role": "user", "content": ""})
    return [_padded(message, takes) for message in framed]


def _opening(kind: str) -> str:
    return "call result assistant user" if kind == "call" else f"{kind} user"


def _padded(message: Json, takes: Takes) -> Json:
    answer = "thought" if "reasoning_content" in message else "empty-assistant"
    shape = {"user": "empty-user", "assistant": f"user {answer} user"}.get(_kind(message))
    if message["content"] or not shape or takes(shape):
        return message
    return message | {"content": " "}


def _kind(message: Json) -> str:
    if "tool_calls" in message:
        return "call"
    return "result" if message["role"] == "tool" else str(message["role"])


def _probe(kind: str, word: str) -> Json:
    """A message with a word in each part that must be shown."""
    match kind:
        case "call" | "two-calls" | "text-and-call" | "long-id-call":
            calls = [
                {
                    "id": f"callid00{n}" * (3 if kind == "long-id-call" else 1),
                    "type": "function",
                    "function": {"name": "look", "arguments": {"key": f"{word}{n}"}},
                }
                for n in range(2 if kind == "two-calls" else 1)
            ]
            content = f"{word}text" if kind == "text-and-call" else ""
            return {"role": "assistant", "content": content, "tool_calls": calls}
        case "result" | "stray-result":
            id_ = "callid000" if kind == "result" else "callid009"
            return {"role": "tool", "content": word, "name": "look", "tool_call_id": id_}
        case "thought":
            return {"role": "assistant", "content": "", "reasoning_content": "So."}
        case "empty-user" | "empty-assistant":
            return {"role": kind.removeprefix("empty-"), "content": ""}
    return {"role": kind, "content": word}


def _with_short_ids(message: Json) -> Json:
    """Of nine characters, as Mistral's are."""

    def short(id_: str) -> str:
        return id_ if len(id_) == 9 else hashlib.sha256(id_.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    return message | {"tool_calls": [c | {"id": short(c["id"])} for c in message["tool_calls"]]}


def _with_text_arguments(message: Json) -> Json:
    calls = [
        call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _with_parts(message: Json) -> Json:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
