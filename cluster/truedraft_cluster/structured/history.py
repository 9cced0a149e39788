"""Gives earlier reasoning, calls and results the shapes in which a model's template reads them."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from truedraft_cluster.config import ToolFormat
from truedraft_cluster.structured.syntax import LFM2, MISTRAL_THINK

Json = dict[str, Any]

_READS_THINKING = re.compile(r"""message(\.thinking|\[["']thinking|\.get\(["']thinking)\b""")
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class History:
    """Most templates take OpenAI's shapes, with `reasoning_content`, and these stay as they are."""

    def __init__(self, source: str, tool_format: ToolFormat, mark: str) -> None:
        """`mark` goes before each control token that this writes into a message."""
        self._tool_format = tool_format
        self._mark = mark
        self._reads_thinking = bool(_READS_THINKING.search(source))
        self._keeps_think_tags = MISTRAL_THINK.end in source and "reasoning_content" not in source
        self._needs_whole_tools = tool_format == "muse" or "json_to_python_type" in source
        self._writes_python = tool_format == "lfm2" and "tool_calls" not in source

    def messages(self, messages: list[Json]) -> list[Json]:
        match self._tool_format:
            case "harmony":
                # Its template takes a call's text as reasoning, and refuses the two together.
                messages = list(_one_call_each([*map(_with_text_as_reasoning, messages)]))
            case "gemma4":
                # Its template puts a call's text after the results, and ends the turn there.
                turn = max((n for n, m in enumerate(messages) if m["role"] == "user"), default=0)
                messages = [
                    *_with_texts_last(messages[:turn]),
                    *map(_with_text_as_reasoning, messages[turn:]),
                ]
            case "glm4":
                messages = [each for message in messages for each in _for_glm4(message)]
        return [self._message(message) for message in messages]

    def tools(self, tools: list[Json] | None) -> list[Json] | None:
        if not (tools and (self._needs_whole_tools or self._tool_format == "harmony")):
            return tools
        rewrite = _whole if self._needs_whole_tools else _for_harmony
        return [tool | {"function": rewrite(tool["function"])} for tool in tools]

    def variables(self, variables: Json) -> Json:
        """gpt-oss knows only three efforts, and its template would write any word."""
        effort = _NEAREST_EFFORT.get(str(variables.get("reasoning_effort")))
        if effort and self._tool_format == "harmony":
            return variables | {"reasoning_effort": effort}
        return variables

    def _message(self, message: Json) -> Json:
        reasoning, content = message.get("reasoning_content"), message["content"]
        if reasoning and self._reads_thinking:
            message = message | {"thinking": reasoning}
        if not isinstance(content, str):
            return message
        if reasoning and self._keeps_think_tags:
            content = self._between(MISTRAL_THINK.start, reasoning, MISTRAL_THINK.end) + content
        if self._writes_python and "tool_calls" in message:
            calls = LFM2.separator.join(_in_python(c["function"]) for c in message["tool_calls"])
            content += self._between(LFM2.start, f"[{calls}]", LFM2.end)
        return message | {"content": content}

    def _between(self, start: str, text: str, end: str) -> str:
        return f"{self._mark}{start}{text}{self._mark}{end}"


def _with_text_as_reasoning(message: Json) -> Json:
    if not ("tool_calls" in message and message["content"] and isinstance(message["content"], str)):
        return message
    texts = message.get("reasoning_content"), message["content"]
    return message | {"content": "", "reasoning_content": "\n\n".join(filter(None, texts))}


def _with_texts_last(messages: list[Json]) -> list[Json]:
    """Moves the text beside calls to the last answer of its turn."""
    moved = list(messages)
    for _, turn in groupby(range(len(moved)), lambda n: moved[n]["role"] in ("assistant", "tool")):
        answers = [n for n in turn if moved[n]["role"] == "assistant"]
        if all(isinstance(moved[n]["content"], str) for n in answers):
            text = "\n\n".join(filter(None, (moved[n]["content"] for n in answers)))
            for n in answers:
                moved[n] = moved[n] | {"content": text if n == answers[-1] else ""}
    return moved


def _one_call_each(messages: list[Json]) -> Iterator[Json]:
    """Gives each further call a message of its own, just before its result."""
    waiting: dict[str, Json] = {}
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            if call := waiting.pop(message.get("tool_call_id", ""), None):
                yield call
            yield message
            continue
        yield from waiting.values()
        waiting = {}
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        # The first to be answered keeps the reasoning.
        answered = messages[index + 1].get("tool_call_id") if index + 1 < len(messages) else None
        first = next((call for call in calls if call["id"] == answered), calls[0])
        yield message | {"tool_calls": [first]}
        for number, call in enumerate(call for call in calls if call is not first):
            key = f"{call['id']} {number}" if call["id"] in waiting else call["id"]
            waiting[key] = {"role": "assistant", "content": "", "tool_calls": [call]}
    yield from waiting.values()


def _for_glm4(message: Json) -> Iterator[Json]:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if message["content"] or not calls:
        yield message | {"role": "observation"} if message["role"] == "tool" else message
    for call in calls:
        yield {"role": "assistant", "metadata": call["name"], "content": _json(call["arguments"])}


def _for_harmony(function: Json) -> Json:
    """Its template adds a description, and a default beside alternatives, to a string."""
    function = {"description": "", **function}
    properties = function.get("parameters", {}).get("properties")
    if not isinstance(properties, dict):
        return function
    written = {
        name: schema | {"default": _json(schema["default"])}
        for name, schema in properties.items()
        if isinstance(schema, dict)
        and (schema.get("enum") or schema.get("oneOf"))
        and not isinstance(schema.get("default", ""), str)
    }
    return function | {"parameters": function["parameters"] | {"properties": properties | written}}


def _whole(function: Json) -> Json:
    """Muse's and Hermes's templates fail without these, which a client may leave out."""
    absent = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return function | {key: value for key, value in absent.items() if key not in function}


def _in_python(function: Json) -> str:
    arguments = (
        f"{key}={value if value is None or isinstance(value, bool) else _json(value)}"
        for key, value in function["arguments"].items()
    )
    return f"{function['name']}({LFM2.comma.join(arguments)})"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
