"""OpenAI's `/v1/chat/completions`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, ValidateAs

from truedraft_cluster.api.http.body import (
    Array,
    FieldError,
    Fields,
    SchemaText,
    at_most,
    by_json_type,
    missing,
)
from truedraft_cluster.api.http.endpoint import Call, Json, Part
from truedraft_cluster.api.http.logprobs import chat_logprobs, prompt_logprobs
from truedraft_cluster.api.http.openai import Envelope, MessageContent, OpenAiBody, StreamOptions
from truedraft_cluster.api.http.options import UNSUPPORTED_IN_CHATS, Media, TopLogprobs
from truedraft_cluster.api.http.reasoning import ReasoningFields
from truedraft_cluster.frontend.service import Generation, Service
from truedraft_cluster.protocol.limits import MAX_MESSAGES, MAX_TOOLS
from truedraft_cluster.protocol.outputs import ToolCallDelta
from truedraft_cluster.protocol.request import (
    Chat,
    GenerationRequest,
    Message,
    NamedTool,
    Tool,
    ToolCall,
    ToolChoice,
)

_CHUNK = "chat.completion.chunk"
_OTHER_SCHEMA_NAMES = ("input_schema", "inputSchema", "schema")

_NonEmpty = Annotated[str, AfterValidator(lambda text: text or None)]


class _CalledFunction(Fields):
    name: str
    arguments: Any = ""


class _ToolCall(Fields):
    type: Literal["function"] = "function"
    id: str = ""
    function: _CalledFunction

    def to_call(self) -> ToolCall:
        arguments = self.function.arguments
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return ToolCall(self.id, self.function.name, arguments)


class _Message(Fields):
    UNSUPPORTED: ClassVar = {
        "audio": (),
        "function_call": (),
        "parts": ([],),
        "partial": (False,),
        "prefix": (False,),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    images: Media = None
    content: MessageContent | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: _NonEmpty | None = None
    reasoning: _NonEmpty | None = None
    thinking: _NonEmpty | None = None
    tool_calls: Array[Annotated[ToolCall, ValidateAs(_ToolCall, _ToolCall.to_call)]] | None = None
    tool_call_id: _NonEmpty | None = None

    def to_message(self) -> Message:
        if self.content is None and self.role not in ("assistant", "tool"):
            raise missing("content")
        return Message(
            role=self.role,
            content=self.content or self.refusal or "",
            name=self.name,
            reasoning=self.agreed("reasoning_content", "reasoning", "thinking"),
            tool_calls=self.tool_calls or (),
            tool_call_id=self.tool_call_id if self.role == "tool" else None,
        )


class _Function(Fields):
    UNSUPPORTED: ClassVar = dict.fromkeys(_OTHER_SCHEMA_NAMES, ())

    name: str
    description: str | None = None
    parameters: SchemaText | None = None
    strict: bool = False


class _Tool(Fields):
    UNSUPPORTED: ClassVar = dict.fromkeys(("parameters", *_OTHER_SCHEMA_NAMES), ())

    type: Literal["function"]
    function: _Function
    strict: bool = False

    def to_tool(self) -> Tool:
        function = self.function
        strict = function.strict or self.strict
        return Tool(function.name, function.description, function.parameters, strict)


class _FunctionName(Fields):
    name: str


class _NamedTool(Fields):
    type: Literal["function"]
    function: _FunctionName

    def to_choice(self) -> NamedTool:
        return NamedTool(self.function.name)


Messages = Annotated[
    Array[Annotated[Message, ValidateAs(_Message, _Message.to_message)]], at_most(MAX_MESSAGES)
]
_Tools = Array[Annotated[Tool, ValidateAs(_Tool, _Tool.to_tool)]]
_ToolChoice = Annotated[
    ToolChoice,
    by_json_type(
        {
            str: Literal["auto", "none", "required"],
            dict: Annotated[_NamedTool, AfterValidator(_NamedTool.to_choice)],
        }
    ),
]


class ChatBody(OpenAiBody, ReasoningFields):
    ID_PREFIX = "chatcmpl"
    FEWEST_TOKENS = 1
    NAMES: ClassVar = OpenAiBody.NAMES | ReasoningFields.REASONING_NAMES | {"prompt": ("messages",)}
    UNSUPPORTED: ClassVar = UNSUPPORTED_IN_CHATS

    messages: Messages
    tools: Annotated[_Tools, at_most(MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def to_call(self, model_name: str) -> Call:
        shared = self.openai_request(model_name)
        if self.top_logprobs and not self.logprobs:
            raise FieldError("is only for requests whose logprobs is true", "top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        request = replace(shared, prompt=self.to_chat(), logprobs=logprobs)
        reply = partial(_Reply, request, self.return_token_ids, self.stream_options)
        return Call([request], self.stream, self.paths(), reply)

    def to_chat(self) -> Chat:
        if self.add_generation_prompt and self.continue_final_message:
            raise FieldError(
                "cannot be combined with add_generation_prompt", "continue_final_message"
            )
        chat = Chat(
            self.messages,
            self.tools,
            self.tool_choice,
            self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=self.continue_final_message,
        )
        return self.with_reasoning(chat)


class _Reply:
    def __init__(
        self,
        request: GenerationRequest,
        with_ids: bool,
        options: StreamOptions,
        service: Service,
        generations: Sequence[Generation],
    ) -> None:
        [self._generation] = generations
        self._token_bytes = service.token_bytes
        self._request = request
        self._with_ids = with_ids
        self._envelope = Envelope(request.request_id, service.model_name, generations, options)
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
        called = finish.reason == "stop" and is_whole(self._calling.get(part.index, []))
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


def is_whole(arguments: list[str]) -> bool:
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
