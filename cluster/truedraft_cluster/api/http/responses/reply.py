"""Writes an answer as items of output, in a stream of events or as one response."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import cast

from truedraft_cluster.api.http.endpoint import Part
from truedraft_cluster.api.http.errors import HttpError
from truedraft_cluster.api.http.logprobs import chat_logprobs
from truedraft_cluster.api.http.messages.content import signature
from truedraft_cluster.api.http.openai_chat import is_whole
from truedraft_cluster.api.http.responses.items import CALL_TEXTS, ID_PREFIXES, Item
from truedraft_cluster.api.http.responses.tools import Function, custom_input
from truedraft_cluster.api.http.streams import Json, NamedStream, encode
from truedraft_cluster.frontend.service import Generation, Service
from truedraft_cluster.protocol.engine import Finish
from truedraft_cluster.protocol.outputs import ToolCallDelta

# What the events about an item's text are called, by its type.
_TEXT_EVENTS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "summary": "reasoning_summary_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
_ITEM_SIZE = 16
"""Storing an item takes about as long as writing this many token ids."""
_TOO_LARGE = "the response was not stored, since its conversation is too large"


@dataclass(frozen=True, slots=True)
class Style:
    """What the client wants of the output."""

    as_summary: bool
    """Whether reasoning goes in `summary`, which is all that some clients show."""
    encrypted: bool
    logprobs: bool
    token_ids: bool
    no_output: bool
    """Whether the request only fills the prefix cache."""


@dataclass(frozen=True, slots=True)
class Setting:
    """All that a reply needs besides the answer."""

    response: Json
    """The fields that repeat the request."""
    style: Style
    functions: Mapping[str, Function]
    warnings: Sequence[str]
    items: int
    """The length of the conversation so far."""
    store: Callable[[bytes, Sequence[Item]], bool] | None
    """Takes the response and its output, and returns whether there was room."""


class ResponseStream(NamedStream):
    """The events about a response as a whole, which are all that a failed request has."""

    def __init__(self, response: Json) -> None:
        self._response = response | {
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
        }
        self._sequence_number = -1

    def first_events(self) -> list[Json]:
        return [self._event(kind, response=self._response) for kind in ("created", "in_progress")]

    def keep_alive_events(self) -> list[Json]:
        return [self._event("in_progress", response=self._response)]

    def failure_events(self, error: HttpError) -> list[Json]:
        """Some clients read only `error` and others only `response.failed`."""
        if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            code = "server_error"
        elif error.status == HTTPStatus.TOO_MANY_REQUESTS:
            code = "rate_limit_exceeded"
        else:
            code = error.code if error.code == "context_length_exceeded" else "invalid_prompt"
        fault: Json = {"code": code, "message": str(error)}
        # OpenAI documents the fields at the top, and sends them in `error`. The `openai` package
        # raises only for those.
        nested = {"error": cast(Json, error.body()["error"]) | fault}
        return [
            self._event("", **fault, param=error.param) | {"type": "error"} | nested,
            self._event("failed", response=self._response | {"status": "failed", "error": fault}),
        ]

    def _event(self, kind: str, **fields: object) -> Json:
        self._sequence_number += 1
        return {"type": f"response.{kind}", "sequence_number": self._sequence_number, **fields}


@dataclass(eq=False, slots=True)
class _Output:
    index: int
    item: Item
    kind: str
    """Its key in `_TEXT_EVENTS`."""
    pieces: list[str] = field(default_factory=list)
    shown: Json | None = None
    """Set once it is done."""

    @property
    def place(self) -> Json:
        place: Json = {"item_id": self.item.id, "output_index": self.index}
        if self.kind in CALL_TEXTS:
            return place
        return place | {"summary_index" if self.kind == "summary" else "content_index": 0}


class ResponseReply(ResponseStream):
    """An item is done when the next begins. Logprobs keep the message open to the end."""

    def __init__(
        self, setting: Setting, service: Service, generations: Sequence[Generation]
    ) -> None:
        [generation] = generations
        warnings = [*setting.warnings, *generation.warnings]
        own: Json = {
            "system_fingerprint": generation.rank.system_fingerprint,
            "exact": generation.rank.exact,
            "seed": generation.seed,
        }
        super().__init__(setting.response | own | ({"warnings": warnings} if warnings else {}))
        self._setting, self._style = setting, setting.style
        self._warnings = warnings
        self._prompt_ids = generation.prompt_ids
        self._token_bytes = service.token_bytes
        self._outputs: list[_Output] = []
        self._current: _Output | None = None
        self._scored: _Output | None = None
        """The message that has the logprobs."""
        self._logprobs: list[object] = []
        self._sent_logprobs = 0
        self._token_ids: list[int] = []
        self._reasoning_tokens = 0
        self._events: list[Json] = []
        # The last part repeats all the others, and stores the conversation.
        self._last_size = _ITEM_SIZE * setting.items + self._style.token_ids * len(self._prompt_ids)

    def size(self, part: Part) -> int:
        return part.size + (self._last_size if part.delta.update.finish else 0)

    def whole(self, choices: Sequence[Part]) -> object:
        return self.events(choices[0])[-1]["response"]

    def last_events(self) -> list[Json]:
        return []

    def keep_alive_events(self) -> list[Json]:
        """An empty delta, since clients take `response.in_progress` as all the output so far."""
        if self._current is None:
            return super().keep_alive_events()
        return [self._delta(self._current, "")]

    def events(self, part: Part) -> list[Json]:
        delta, update = part.delta, part.delta.update
        self._last_size += part.size
        self._token_ids += update.token_ids
        self._reasoning_tokens += delta.reasoning_tokens
        self._logprobs += cast(
            list[object], chat_logprobs(update.logprobs, self._token_bytes)["content"]
        )
        new = next((i for i, call in enumerate(delta.tool_calls) if call.id is not None), None)
        # The end of the open call came before whatever else the round has.
        self._add_calls(delta.tool_calls[:new])
        self._add_text("reasoning", delta.reasoning)
        self._add_text("message", delta.content)
        self._add_calls(() if new is None else delta.tool_calls[new:])
        if update.finish:
            self._finish(update.finish)
        events, self._events = self._events, []
        return events

    def _add_text(self, type_: str, text: str) -> None:
        if not text:
            return
        output = self._current
        if type_ == "message" and self._scored:
            output = self._scored
        elif output is None or output.item.type != type_:
            output = self._open(Item(type_))
        output.pieces.append(text)
        self._events.append(self._delta(output, text))

    def _add_calls(self, calls: Sequence[ToolCallDelta]) -> None:
        for call in calls:
            if call.id is not None:
                function = self._setting.functions[str(call.name)]
                type_ = "function_call" if function.offer.type == "function" else "custom_tool_call"
                name, namespace = function.offer.name, function.namespace
                self._open(Item(type_, call_id=call.id, name=name, namespace=namespace))
            assert self._current
            self._current.pieces.append(call.arguments)
            # A custom tool's input is known only once its JSON has been read.
            if call.arguments and self._current.kind == "function_call":
                self._events.append(self._delta(self._current, call.arguments))

    def _open(self, item: Item) -> _Output:
        if self._current and self._current is not self._scored:
            self._close(self._current, True)
        id_ = f"{ID_PREFIXES[item.type]}_{uuid.uuid4().hex}"
        kind = "summary" if item.type == "reasoning" and self._style.as_summary else item.type
        output = _Output(len(self._outputs), replace(item, id=id_, status="in_progress"), kind)
        self._outputs.append(output)
        self._current = output
        if kind == "message" and self._style.logprobs:
            self._scored = output
        self._emit("output_item.added", output_index=output.index, item=output.item.to_json())
        if kind not in CALL_TEXTS:
            self._emit_part("added", output, "")
        return output

    def _close(self, output: _Output, is_complete: bool) -> None:
        kind, text = output.kind, "".join(output.pieces)
        if kind in CALL_TEXTS:
            is_complete = is_whole([text])
        if kind == "custom_tool_call":
            text = custom_input(text)
            self._events.append(self._delta(output, text))
        elif output is self._scored and self._sent_logprobs < len(self._logprobs):
            self._events.append(self._delta(output, ""))
        status = "completed" if is_complete else "incomplete"
        output.item = replace(output.item, parts=(text,), status=status)
        output.shown = output.item.to_json()
        done: Json = {CALL_TEXTS.get(kind, "text"): text}
        if kind == "message":
            done["logprobs"] = self._logprobs
        elif kind == "function_call":
            done["name"] = output.item.name
        self._emit(f"{_TEXT_EVENTS[kind]}.done", **output.place, **done)
        if kind not in CALL_TEXTS:
            parts = [self._emit_part("done", output, text)]
            output.shown |= (
                {"summary": parts, "content": []} if kind == "summary" else {"content": parts}
            )
        if output.item.type == "reasoning" and self._style.encrypted:
            output.shown["encrypted_content"] = signature(text)
        self._emit("output_item.done", output_index=output.index, item=output.shown)

    def _finish(self, finish: Finish) -> None:
        is_complete = finish.reason == "stop"
        if is_complete and all(output.item.type == "reasoning" for output in self._outputs):
            self._open(Item("message"))  # An answer has a message or a call, if only an empty one.
        is_complete |= finish.reason == "length" and self._style.no_output
        for output in self._outputs:
            if output.shown is None:
                self._close(output, is_complete)
        status = "completed" if is_complete else "incomplete"
        prompt_tokens, output_tokens = len(self._prompt_ids), len(self._token_ids)
        response = self._response | {
            "status": status,
            "completed_at": int(time.time()) if is_complete else None,
            "output": [output.shown for output in self._outputs],
            "usage": {
                "input_tokens": prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": finish.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": output_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": prompt_tokens + output_tokens,
            },
        }
        if finish.reason == "length" and not is_complete:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._style.token_ids:
            response |= {"prompt_token_ids": self._prompt_ids, "token_ids": self._token_ids}
        # It is stored before the client sees it, since the next request may follow at once.
        store, items = self._setting.store, [output.item for output in self._outputs]
        if store and not store(encode(response, large=True), items):
            response |= {"store": False, "warnings": [*self._warnings, _TOO_LARGE]}
        self._emit(status, response=response)

    def _delta(self, output: _Output, text: str) -> Json:
        event = self._event(f"{_TEXT_EVENTS[output.kind]}.delta", **output.place, delta=text)
        if output.kind == "message":
            event["logprobs"] = self._logprobs[self._sent_logprobs :]
            self._sent_logprobs = len(self._logprobs)
        return event

    def _emit_part(self, stage: str, output: _Output, text: str) -> Json:
        name, part = "content_part", output.item.part_json(text)
        if output.kind == "summary":
            name, part["type"] = "reasoning_summary_part", "summary_text"
        elif output.kind == "message" and stage == "done":
            part["logprobs"] = self._logprobs
        self._emit(f"{name}.{stage}", **output.place, part=part)
        return part

    def _emit(self, kind: str, **fields: object) -> None:
        self._events.append(self._event(kind, **fields))
