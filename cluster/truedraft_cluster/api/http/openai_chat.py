"""OpenAI's `/v1/chat/completions`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from truedraft_cluster.api.http.body import (
    Fields,
    Neutrals,
    alternatives,
    boolean,
    refuse_unread_options,
)
from truedraft_cluster.api.http.endpoint import Call, Part
from truedraft_cluster.api.http.errors import Json, bad_field
from truedraft_cluster.api.http.openai import (
    Envelope,
    Presentation,
    chat_logprobs,
    prompt_logprobs,
    read_options,
    read_presentation,
)
from truedraft_cluster.api.http.openai_messages import read_chat
from truedraft_cluster.frontend.service import Generation, Service
from truedraft_cluster.protocol.outputs import ToolCallDelta
from truedraft_cluster.protocol.request import GenerationRequest

_CHUNK = "chat.completion.chunk"
_UNSUPPORTED: Neutrals = {
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "audio": (),
    "chat_template": (),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "include_reasoning": (True,),
    "modalities": (["text"],),
    "moderation": (),
    "separate_reasoning": (True,),
    "stream_reasoning": (True,),
    "web_search_options": (),
}


def read_call(model_name: str, fields: Fields) -> Call:
    options = read_options(fields, model_name, "chatcmpl", fewest_tokens=1)
    fields.unsupported(_UNSUPPORTED)
    request = replace(options, prompt=read_chat(fields), logprobs=_logprobs(fields))
    presentation = read_presentation(fields)
    refuse_unread_options(fields)
    return Call([request], presentation.stream, partial(_Reply, request, presentation))


def _logprobs(fields: Fields) -> int | None:
    wanted, top = (
        fields.get("logprobs", boolean, False),
        fields.get("top_logprobs", alternatives, 0),
    )
    if top and not wanted:
        raise bad_field("top_logprobs", "is only for requests whose logprobs is true")
    return top if wanted else None


class _Reply:
    def __init__(
        self,
        request: GenerationRequest,
        presentation: Presentation,
        service: Service,
        generations: Sequence[Generation],
    ) -> None:
        [self._generation] = generations
        self._token_bytes = service.token_bytes
        self._request = request
        self._with_ids = presentation.token_ids
        self._envelope = Envelope(request.request_id, service.model_name, generations, presentation)
        self._calling: dict[int, list[str]] = {}
        """For each choice that has calls, the arguments of its last, in pieces."""
        self._opened = False

    def size(self, part: Part) -> int:
        with_prompt = part.first and self._with_ids
        return part.size + (len(self._generation.prompt_ids) if with_prompt else 0)

    def whole(self, choices: Sequence[Part]) -> Json:
        written = [self._whole_choice(part) for part in choices]
        return self._envelope.response("chat.completion", written) | self._prompt(choices[0])

    def events(self, part: Part) -> list[Json]:
        chunks = [] if self._opened else self._open(part)
        self._note(part)
        delta, index = part.delta, part.index
        texts = {"reasoning_content": delta.reasoning, "content": delta.content}
        said: Json = {name: text for name, text in texts.items() if text}
        if said or delta.update.logprobs or (self._with_ids and delta.update.token_ids):
            chunks.append(self._chunk(index, said, **self._tokens(part)))
        for call in delta.tool_calls:
            chunks.append(self._chunk(index, {"tool_calls": [{"index": call.index} | _call(call)]}))
        if reason := self._finish_reason(part):
            # An answer without calls has content, if only an empty one.
            pending = self._generation.parsed and index not in self._calling
            last: Json = {"content": ""} if pending else {}
            chunks.append(self._chunk(index, last, finish_reason=reason))
        return chunks

    def last_events(self) -> list[Json]:
        return self._envelope.last_chunks(_CHUNK)

    def _open(self, part: Part) -> list[Json]:
        """All choices open together, because the `openai` package lists them as they appear."""
        self._opened = True
        role: Json = {"role": "assistant", "content": None if self._generation.parsed else ""}
        first, *rest = (self._chunk(index, role) for index in range(self._request.n))
        return [first | self._prompt(part), *rest]

    def _chunk(self, index: int, delta: Json, **more: object) -> Json:
        choice: Json = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return self._envelope.chunk(_CHUNK, choice | more)

    def _whole_choice(self, part: Part) -> Json:
        self._note(part)
        delta = part.delta
        content = delta.content or (None if delta.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if self._generation.parsed:
            message["reasoning_content"] = delta.reasoning or None
        if delta.tool_calls:
            message["tool_calls"] = [_call(call) for call in delta.tool_calls]
        choice: Json = {"index": part.index, "message": message}
        return choice | self._tokens(part) | {"finish_reason": self._finish_reason(part)}

    def _note(self, part: Part) -> None:
        self._envelope.count(part)
        for call in part.delta.tool_calls:
            if call.id is not None:
                self._calling[part.index] = []
            self._calling[part.index].append(call.arguments)

    def _finish_reason(self, part: Part) -> str | None:
        finish = part.delta.update.finish
        if finish is None:
            return None
        called = finish.reason == "stop" and _is_whole(self._calling.get(part.index, []))
        return "tool_calls" if called else finish.reason

    def _tokens(self, part: Part) -> Json:
        written: Json = {"logprobs": None}
        if self._request.logprobs is not None:
            written["logprobs"] = chat_logprobs(part.delta.update.logprobs, self._token_bytes)
        if self._with_ids:
            written["token_ids"] = part.delta.update.token_ids
        return written

    def _prompt(self, part: Part) -> Json:
        written: Json = {}
        if self._request.prompt_logprobs is not None:
            logprobs = part.delta.update.prompt_logprobs
            written["prompt_logprobs"] = prompt_logprobs(logprobs, self._token_bytes)
        if self._with_ids:
            written["prompt_token_ids"] = self._generation.prompt_ids
        return written


def _is_whole(arguments: list[str]) -> bool:
    """A stop may come in the middle of a call, which nobody should then run."""
    try:
        json.loads("".join(arguments))
    except (ValueError, RecursionError):
        return False
    return True


def _call(call: ToolCallDelta) -> Json:
    if call.id is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
