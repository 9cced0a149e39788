"""`/v1/messages` and `/v1/messages/count_tokens`, and the body that both take."""

import re
import uuid
from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar, Literal

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field, ValidateAs
from starlette.routing import Route

from truedraft_cluster.api.http.body import (
    Array,
    FieldError,
    Fields,
    Integer,
    SchemaText,
    at_most,
    missing,
)
from truedraft_cluster.api.http.endpoint import Call, CallBody, GenerationRoute, read_body
from truedraft_cluster.api.http.errors import naming_fields
from truedraft_cluster.api.http.messages.content import Effort, SystemPrompt, Turns, conversation
from truedraft_cluster.api.http.messages.reply import MessageReply
from truedraft_cluster.api.http.openai import check_model
from truedraft_cluster.api.http.options import UNSUPPORTED_IN_CHATS, SamplingFields, Seed
from truedraft_cluster.api.http.reasoning import Control, ReasoningFields
from truedraft_cluster.frontend.state import ServerState
from truedraft_cluster.protocol.limits import MAX_MESSAGES, MAX_TOOLS
from truedraft_cluster.protocol.request import (
    Chat,
    JsonSchema,
    Message,
    NamedTool,
    Tool,
    ToolChoice,
)

# Claude Code's `user_id` names its installation and its session, in one of these two forms.
_INSTALLATION = re.compile(r'^user_[0-9a-f]{64}_account_|"device_id":"[0-9a-f]{64}"')
_SESSION = re.compile(r'(?:_session_|session_id":")[0-9a-f-]{36}')


class _Tool(Fields):
    UNSUPPORTED: ClassVar = dict.fromkeys(("parameters", "inputSchema", "function"), ())

    type: str = "custom"
    name: str | None = None
    description: str | None = None
    input_schema: SchemaText | None = None
    input_examples: Array[SchemaText] = Field(default_factory=list)
    strict: bool = False

    def to_tool(self) -> Tool | None:
        if self.type.startswith("tool_search_tool"):
            return None  # The model sees every tool from the start, so it has none to look for.
        if self.type != "custom":
            # Left out, a web search would be answered with results that the model made up.
            raise FieldError(
                "must be 'custom' (this server has no built-in tools, so give the model one of "
                "your own, with an input_schema)",
                "type",
                got=self.type,
            )
        if self.name is None:
            raise missing("name")
        description = self.description
        if examples := [f"Example input: {example}" for example in self.input_examples]:
            description = "\n".join(filter(None, (description, *examples)))
        return Tool(self.name, description, self.input_schema, self.strict)


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def to_choice(self) -> ToolChoice:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise missing("tool_choice.name")
        return NamedTool(self.name)


class _Thinking(Control):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None


class _Format(Fields):
    type: Literal["json_schema"]
    schema_: SchemaText = Field(alias="schema")

    def to_constraint(self) -> JsonSchema:
        return JsonSchema(self.schema_, strict=True)


_Schema = Annotated[JsonSchema, ValidateAs(_Format, _Format.to_constraint)]
_Tools = Array[Annotated[Tool | None, ValidateAs(_Tool, _Tool.to_tool)]]


class _OutputConfig(Effort):
    format: _Schema | None = None


class _Metadata(Fields):
    user_id: str = ""

    @property
    def user(self) -> str:
        """Without the session, or each new one would have to prefill the agent's prompt again."""
        named = _INSTALLATION.search(self.user_id)
        return _SESSION.sub("", self.user_id) if named else self.user_id


class MessagesBody(SamplingFields, ReasoningFields, CallBody):
    NAMES: ClassVar = SamplingFields.NAMES | ReasoningFields.REASONING_NAMES
    HARMLESS = ("speed",)  # It would pass for a misspelt `seed`.
    UNSUPPORTED: ClassVar = {
        **UNSUPPORTED_IN_CHATS,
        "compaction": (),
        "container": (),
        "continue_final_message": (),  # The role of the last message decides.
        "mcp_servers": ([],),
        "prompt_logprobs": (),
        "return_token_ids": (False,),
        "thread": (),
        "user": ("",),
    }

    model: str | None = None
    messages: Annotated[Turns, at_most(MAX_MESSAGES)]
    system: SystemPrompt = ""
    max_tokens: Annotated[Integer, Field(ge=0)] | None = None
    tools: Annotated[_Tools, at_most(MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice.model_construct)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = Field(default_factory=_OutputConfig.model_construct)
    output_format: _Schema | None = None
    metadata: _Metadata = Field(default_factory=_Metadata.model_construct)
    stream: bool = False
    seed: Seed | None = None
    cache_salt: str = ""

    def to_call(self, model_name: str) -> Call:
        # Agents ask for Anthropic's models by name in their side calls, whatever they are told.
        if self.model is not None and "claude" not in self.model:
            check_model(self.model, model_name)
        if self.n != 1:
            raise FieldError("must be 1", "n", got=self.n)
        if self.output_format and self.output_config.format:
            raise FieldError("cannot be combined with output_config.format", "output_format")
        placed = conversation(self.system, self.messages)
        request = replace(
            self.request(),
            prompt=self._chat([message for _, message in placed]),
            # Agents send one large limit, however full the context is.
            default_max_tokens=self.max_tokens or None,
            max_tokens=0 if self.max_tokens == 0 else None,
            constraint=self.output_config.format or self.output_format,
            seed=self.seed,
            cache_salt=self.cache_salt,
            user=self.metadata.user,
            request_id=f"msg_{uuid.uuid4().hex}",
        )
        paths = {f"messages[{index}]": path for index, (path, _) in enumerate(placed)}
        hides_reasoning = self.thinking is not None and self.thinking.display == "omitted"
        reply = partial(MessageReply, request, hides_reasoning)
        return Call([request], self.stream, self.paths() | paths, reply)

    def _chat(self, messages: list[Message]) -> Chat:
        last = messages[-1] if messages else None
        is_prefill = last is not None and last.role == "assistant" and not last.tool_calls
        if last and is_prefill and not (last.content or last.reasoning):
            messages, is_prefill = messages[:-1], False
        chat = self.with_reasoning(
            Chat(
                messages,
                tools=[tool for tool in self.tools if tool],
                tool_choice=self.tool_choice.to_choice(),
                parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
                continue_final_message=is_prefill,
            )
        )
        efforts = (turn.effort for turn in reversed(self.messages) if turn.effort)
        effort = next(efforts, self.output_config.effort)
        # An effort may come with thinking disabled, since it also governs Anthropic's answers.
        if effort and chat.reasoning_effort != "none":
            return replace(chat, reasoning_effort=effort)
        return chat


def routes(state: ServerState) -> list[Route]:
    async def count_tokens(request: Request) -> Response:
        service = state.service()
        call = await read_body(request, MessagesBody, lambda body: body.to_call(service.model_name))
        with naming_fields(call.paths):
            count = await service.count_tokens(call.requests[0], request.scope["account"])
        return JSONResponse({"input_tokens": count})

    return [
        Route("/v1/messages", GenerationRoute(state, MessagesBody), methods=["POST"]),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
    ]
