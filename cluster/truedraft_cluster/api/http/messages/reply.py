"""Writes an answer as Anthropic's message, or as the events that build one."""

from collections.abc import Iterator, Sequence

from truedraft_cluster.api.http.endpoint import Part
from truedraft_cluster.api.http.errors import HttpError
from truedraft_cluster.api.http.messages.content import signature
from truedraft_cluster.api.http.streams import Json, NamedStream
from truedraft_cluster.frontend.service import Generation, Service
from truedraft_cluster.protocol.engine import Finish
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.json_input import parse_json
from truedraft_cluster.protocol.outputs import ToolCallDelta
from truedraft_cluster.protocol.request import GenerationRequest


class MessageReply(NamedStream):
    def __init__(
        self,
        request: GenerationRequest,
        hides_reasoning: bool,
        service: Service,
        generations: Sequence[Generation],
    ) -> None:
        [self._generation] = generations
        self._request = request
        self._hides_reasoning = hides_reasoning
        self._service = service
        self._output_tokens = self._reasoning_tokens = self._cached_tokens = 0
        self._arguments: list[str] = []
        """Of the last call, in pieces."""
        self._hidden: list[str] = []
        self._started = False
        self._index = -1
        self._open_type: object = None
        """Of the block at `_index`, until that is closed."""

    def size(self, part: Part) -> int:
        return part.size

    def whole(self, choices: Sequence[Part]) -> Json:
        [part] = choices
        delta, finish = part.delta, part.delta.update.finish
        assert finish is not None
        self._note(part)
        blocks: list[Json] = []
        if delta.reasoning:
            shown, hidden = (
                ("", delta.reasoning) if self._hides_reasoning else (delta.reasoning, "")
            )
            blocks.append({"type": "thinking", "thinking": shown, "signature": signature(hidden)})
        if delta.content:
            blocks.append({"type": "text", "text": delta.content})
        blocks += (_tool_use(call, _input(call.arguments) or {}) for call in delta.tool_calls)
        return self._message(blocks) | self._stop(finish) | {"usage": self._usage()}

    def events(self, part: Part) -> list[Json]:
        self._note(part)
        events = [*self._start(), *self._block_events(part)]
        if finish := part.delta.update.finish:
            events += self._close()
            events += [
                {"type": "message_delta", "delta": self._stop(finish), "usage": self._usage()}
            ]
        return events

    def last_events(self) -> list[Json]:
        return [{"type": "message_stop"}]

    def keep_alive_events(self) -> list[Json]:
        return [*self._start(), {"type": "ping"}]

    def failure_events(self, error: HttpError) -> list[Json]:
        return [error.anthropic_body()]

    def _note(self, part: Part) -> None:
        update = part.delta.update
        self._output_tokens += len(update.token_ids)
        self._reasoning_tokens += part.delta.reasoning_tokens
        self._cached_tokens = (update.finish or update).cached_tokens
        for call in part.delta.tool_calls:
            if call.id is not None:
                self._arguments = []
            self._arguments.append(call.arguments)

    def _start(self) -> Iterator[Json]:
        """It waits for the first token or keep-alive, since only a token tells of cache hits."""
        if not self._started:
            self._started = True
            usage = self._input_usage() | {"output_tokens": 0}
            yield {"type": "message_start", "message": self._message([]) | {"usage": usage}}

    def _block_events(self, part: Part) -> Iterator[Json]:
        delta = part.delta
        # The rest of an open call was written before all else in the delta.
        for call in delta.tool_calls:
            if call.id is None:
                yield self._delta("input_json_delta", partial_json=call.arguments)
        if delta.reasoning:
            if self._open_type != "thinking":
                yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
            if self._hides_reasoning:
                self._hidden.append(delta.reasoning)
            else:
                yield self._delta("thinking_delta", thinking=delta.reasoning)
        if delta.content:
            if self._open_type != "text":
                yield from self._open({"type": "text", "text": ""})
            yield self._delta("text_delta", text=delta.content)
        for call in delta.tool_calls:
            if call.id is not None:
                yield from self._open(_tool_use(call, {}))
                yield self._delta("input_json_delta", partial_json=call.arguments)

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._index, self._open_type = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **added: str) -> Json:
        delta = {"type": kind, **added}
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._open_type == "thinking":
            yield self._delta("signature_delta", signature=signature("".join(self._hidden)))
            self._hidden = []
        if self._open_type:
            yield {"type": "content_block_stop", "index": self._index}
        self._open_type = None

    def _message(self, blocks: list[Json]) -> Json:
        generation = self._generation
        return {
            "id": generation.id,
            "type": "message",
            "role": "assistant",
            "model": self._service.model_name,
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "seed": generation.seed,
            "system_fingerprint": generation.rank.system_fingerprint,
            "exact": generation.rank.exact,
        }

    def _stop(self, finish: Finish) -> Json:
        matched = finish.matched_stop
        if isinstance(matched, int):  # A stop sequence may spell a special token.
            matched = self._service.token_bytes(matched).decode(errors="replace")
        if finish.reason == "length" and self._was_cut_to_fit:
            reason = "model_context_window_exceeded"
        elif finish.reason != "stop":  # An abort has no reason of its own.
            reason = "max_tokens"
        elif _input("".join(self._arguments)) is not None:
            reason = "tool_use"
        elif matched and matched in self._request.stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    @property
    def _was_cut_to_fit(self) -> bool:
        return self._generation.max_tokens < (self._request.default_max_tokens or 0)

    def _input_usage(self) -> Json:
        """Unlike OpenAI's, these counts add up to the prompt."""
        return {
            "input_tokens": len(self._generation.prompt_ids) - self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self._cached_tokens,
        }

    def _usage(self) -> Json:
        return self._input_usage() | {
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"thinking_tokens": self._reasoning_tokens},
        }


def _tool_use(call: ToolCallDelta, arguments: object) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _input(arguments: str) -> object:
    """None if there is no call, or if it was cut short and nobody should run it."""
    try:
        return parse_json(arguments, "a tool call")
    except InvalidRequestError:
        return None
