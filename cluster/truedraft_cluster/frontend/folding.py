"""Rewrites a conversation so that its chat template shows all of it.

Many templates refuse or silently drop a late system message, a tool result or two turns of one
role. Short probe conversations show what a template supports. Each rewrite changes a message where
it stands, so a conversation that grows keeps its prefix in the prefix cache.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby
from typing import Any

from truedraft_cluster.config import ToolFormat
from truedraft_cluster.frontend.control_tokens import MARK
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.request import Chat, NamedTool
from truedraft_cluster.structured.syntax import LLAMA3, QWEN, SYNTAXES, JsonSyntax

Json = dict[str, Any]
_Render = Callable[[list[Json]], str]
"""Raises `InvalidRequestError` if the template refuses."""
_Supports = Callable[[str], bool]
"""Whether the template shows all of a conversation, such as "system user". See `_probe`."""
_Form = Callable[[Json], Json]
"""Gives a message's fields the types that the template reads."""

PICTURE = "\ud802"
"""Stands for a picture in a message's content. Like `MARK`, no request may hold it."""
PART_END = "\ud803"
"""Comes between two parts of text, in a message that has a picture."""

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_FUNCTION = {"name": "look", "description": "Looks.", "parameters": _PARAMETERS}
PROBE_TOOLS: list[Json] = [{"type": "function", "function": _FUNCTION}]
_TOOLS_PROMPT = (
    # Where the prompt leads with the tools, small models call one whatever they are asked.
    "You are a helpful assistant who answers questions in plain sentences. If you lack information "
    "that one of these tools gives, or need it to act, you may ask for it.\n{tools}\n\n"
    "To ask, write:\n{call}\nDo not use a tool for anything else. Just answer the question."
)
_CONSTRAINED_PROMPT = (
    "If you lack information that one of these tools gives, or need it to act, you may ask for it."
    "\n{tools}\n\nTo ask, write:\n{call}\n"
    "Do not use a tool for anything else. Just answer, in the form that you are asked for."
)
_FORCED_PROMPT = "You have these tools.\n{tools}\n\nAnswer by calling {which}. Write:\n{call}"
_PLAINEST = "user assistant user"
_TWICE = {
    "system": "system system user",
    "user": "user user",
    "assistant": "user assistant assistant user",
}


class Folding:
    """Probes what one template supports, caches that, and rewrites conversations to fit."""

    def __init__(self, probe: _Render, tool_format: ToolFormat) -> None:
        self._probe = probe
        self._tool_format = tool_format
        self._shows = cache(self._try)
        self._supports = cache(self._learn)

    def render(self, messages: list[Json], render: _Render, calls_as_text: bool = False) -> str:
        """Tries ever plainer conversations, since a template may have rules that no probe shows."""
        fallbacks: tuple[_Supports, ...] = (
            self._supports,
            lambda pattern: (
                "call" not in pattern and "result" not in pattern and self._supports(pattern)
            ),
            lambda pattern: pattern == "system user" and self._supports(pattern),
        )
        refusals, refused = [], None
        for supports in fallbacks[1:] if calls_as_text else fallbacks:
            folded = _with_empty_turns(
                list(_merged(self._converted(messages, supports), supports)), supports
            )
            if folded != refused:
                try:
                    return render([_with_pictures(self._form()(each)) for each in folded])
                except InvalidRequestError as refusal:
                    refusals.append(refusal)
                    refused = folded
        raise refusals[0]

    def _learn(self, pattern: str) -> bool:
        # Nothing can be learnt of a template that fails on the plainest conversation.
        return self._shows(pattern, self._form()) or not self._shows(_PLAINEST, self._form())

    def _form(self) -> _Form:
        for pattern, form in ((_PLAINEST, _with_parts), ("user call", _with_text_arguments)):
            if not self._shows(pattern, dict) and self._shows(pattern, form):
                return form
        return dict

    def _needs_short_ids(self) -> bool:
        return self._supports("user call") and not self._supports("user long-id-call")

    def _try(self, pattern: str, form: _Form) -> bool:
        messages = [_probe(kind, f"{index}probe") for index, kind in enumerate(pattern.split())]
        words = [word for word in json.dumps(messages).split('"') if "probe" in word]
        try:
            text = self._probe(list(map(form, messages))).lower()
        except InvalidRequestError:
            return False
        return all(word in text for word in words)

    def _converted(self, messages: list[Json], supports: _Supports) -> Iterator[Json]:
        """Gives each message a role and fields that the template has."""
        is_late, call_ids = False, set[str]()
        for message in messages:
            role, content = message["role"], message["content"]
            is_late |= role != "system"
            if _kind(message) in ("call", "result") and self._needs_short_ids():
                message = _with_short_ids(message)
            if role == "system" and not _supports_system(is_late, messages[-1]["role"], supports):
                message = {"role": "user", "content": content}
            elif role == "tool" and not _supports_result(message, call_ids, supports):
                message = {"role": "user", "content": f"Tool result:\n{content}"}
            elif "tool_calls" in message and not _supports_calls(message, supports):
                message = self._with_calls_written(message)
            if message["role"] != "tool":
                call_ids = {call["id"] for call in message.get("tool_calls", ())}
            yield message

    def _with_calls_written(self, message: Json) -> Json:
        """In the content, as the model writes them. Without a format, that is as bare JSON."""
        syntax = SYNTAXES[self._tool_format]
        syntax = syntax if isinstance(syntax, JsonSyntax) and not syntax.addressed else LLAMA3
        functions = [call["function"] for call in message["tool_calls"]]
        written = _written(syntax, [(f["name"], _json(f["arguments"])) for f in functions])
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, (message["content"], written)))}


def with_tools_described(messages: list[Json], tools: list[Json], chat: Chat) -> list[Json]:
    """Teaches the generic format, at the end of the first system message or in a new one."""
    choice = chat.tool_choice
    optional = _CONSTRAINED_PROMPT if chat.constrained else _TOOLS_PROMPT
    text = (optional if choice == "auto" else _FORCED_PROMPT).format(
        which=choice.name if isinstance(choice, NamedTool) else "one of them",
        tools="\n".join(_json(tool["function"]) for tool in tools),
        call=_written(QWEN, [("TOOL_NAME", '{"ARGUMENT_NAME": VALUE}')]),
    )
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": "\n\n".join(filter(None, (first["content"], text)))}, *rest]


def _written(syntax: JsonSyntax, calls: list[tuple[str, str]]) -> str:
    """`calls` has names, and arguments as JSON."""
    if syntax.name_end:
        start, name_end = MARK + syntax.start, MARK + syntax.name_end
        return "".join(start + name + name_end + text for name, text in calls)
    texts = [f'{{"name": {_json(name)}, "{syntax.arguments_key}": {text}}}' for name, text in calls]
    if syntax.end:
        texts = [syntax.padding.join((MARK + syntax.start, t, MARK + syntax.end)) for t in texts]
    text = syntax.separator.join(texts)
    return f"{MARK}{syntax.start}[{text}]" if syntax.is_list else text


def _supports_system(is_late: bool, last_role: str, supports: _Supports) -> bool:
    if is_late:
        return supports("user assistant system user") and supports(
            "system user assistant system user"
        )
    # Some templates write it only into a user's message that comes last.
    is_dropped = last_role != "user" and supports("user assistant")
    return supports("system user") and not (is_dropped and not supports("system user assistant"))


def _supports_result(message: Json, call_ids: set[str], supports: _Supports) -> bool:
    if not call_ids:
        return supports("user assistant result")
    is_answer = message.get("tool_call_id") in call_ids
    return supports("user call result" if is_answer else "user call stray-result")


def _supports_calls(message: Json, supports: _Supports) -> bool:
    kinds = ["call"]
    if len(message["tool_calls"]) > 1:
        kinds.append("two-calls")
    if message["content"].strip():
        kinds.append("text-and-call")
    return all(supports(f"user {kind} result") or supports(f"user {kind} user") for kind in kinds)


def _merged(messages: Iterator[Json], supports: _Supports) -> Iterator[Json]:
    """Joins neighbours of one role where the template takes only one."""
    for role, group in groupby(messages, lambda m: None if "tool_calls" in m else m["role"]):
        run = list(group)
        if len(run) == 1 or role not in _TWICE or supports(_TWICE[role]):
            yield from run
            continue
        texts = {
            key: "\n\n".join(message[key] for message in run if message.get(key))
            for key in ("content", "reasoning_content")
        }
        yield run[0] | {key: text for key, text in texts.items() if text}


def _with_empty_turns(messages: list[Json], supports: _Supports) -> list[Json]:
    """Adds the empty turns that the template insists on."""
    turns: list[Json] = []
    has_begun = False
    for message in messages:
        kind = _kind(message)
        if not has_begun and kind != "system":
            has_begun = True
            if kind != "user" and not supports(_opening(kind)):
                turns.append({"role": "user", "content": ""})
        interrupts = kind == "user" and bool(turns) and turns[-1]["role"] == "tool"
        if interrupts and supports("user call result") and not supports("user call result user"):
            turns.append({"role": "assistant", "content": ""})
        turns.append(message)
    last = _kind(turns[-1])
    if any(message["role"] == "user" for message in turns):
        # Every template that takes a result takes it last.
        is_whole = last in ("user", "result") or supports(f"user {last}")
    else:
        is_whole = supports("call result" if last == "result" else last)
    if not is_whole:
        turns.append({"role": "user", "content": ""})
    return [_padded(message, supports) for message in turns]


def _opening(kind: str) -> str:
    return "call result assistant user" if kind == "call" else f"{kind} user"


def _padded(message: Json, supports: _Supports) -> Json:
    answer = "thought" if "reasoning_content" in message else "empty-assistant"
    pattern = {"user": "empty-user", "assistant": f"user {answer} user"}.get(_kind(message))
    if message["content"] or not pattern or supports(pattern):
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
    pieces = re.split(f"({PICTURE})|{PART_END}", message["content"])
    parts = [
        {"type": "image"} if piece == PICTURE else {"type": "text", "text": piece}
        for piece in [*filter(None, pieces)] or [""]
    ]
    return message | {"content": parts}


def _with_pictures(message: Json) -> Json:
    content = message["content"]
    return _with_parts(message) if isinstance(content, str) and PICTURE in content else message


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
