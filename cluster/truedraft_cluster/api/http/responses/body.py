"""The body of `/v1/responses`, and the call that it makes once its history has been looked up."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from truedraft_cluster.api.http.body import Array, FieldError, Fields, at_most, missing
from truedraft_cluster.api.http.endpoint import Call
from truedraft_cluster.api.http.openai import OpenAiFields, ResponseFormat
from truedraft_cluster.api.http.options import UNSUPPORTED_IN_CHATS, TopLogprobs
from truedraft_cluster.api.http.reasoning import Control, ReasoningFields
from truedraft_cluster.api.http.responses.items import Input, Item, messages_of
from truedraft_cluster.api.http.responses.reply import ResponseReply, Setting, Style
from truedraft_cluster.api.http.responses.store import ResponseStore
from truedraft_cluster.api.http.responses.tools import (
    AnyChoice,
    Choice,
    Mode,
    Offer,
    Offers,
    chosen,
    functions_of,
    shown_offers,
    tool_warnings,
)
from truedraft_cluster.api.http.streams import Json
from truedraft_cluster.protocol import limits
from truedraft_cluster.protocol.request import Chat, GenerationRequest, Message

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_REPEATED = (
    *("previous_response_id", "parallel_tool_calls", "temperature", "top_p", "top_logprobs"),
    *("truncation", "store", "prompt_cache_key", "user", "safety_identifier"),
)

_Label = Annotated[str, Field(max_length=limits.MAX_METADATA_CHARACTERS)]


@dataclass(frozen=True, slots=True)
class Question:
    """A body, as plain values that can be weighed. Its chat has no messages or tools yet."""

    request: GenerationRequest
    instructions: str | None
    input: Sequence[Item]
    offers: Sequence[Offer]
    choice: Mode | Choice
    previous_id: str | None
    stream: bool
    stores: bool
    truncates: bool
    style: Style
    response: Json
    paths: Mapping[str, str]

    def to_call(self, items: Sequence[Item], store: ResponseStore, tenant: str) -> Call:
        """`items` is the whole conversation, which ends with the input."""
        earlier = len(items) - len(self.input)
        placed = list(messages_of(items))
        messages = [Message("system", self.instructions)] if self.instructions else []
        paths = {
            f"messages[{number}]": f"input[{index - earlier}]"
            for number, (index, _) in enumerate(placed, len(messages))
            if index >= earlier
        }
        messages += (message for _, message in placed)
        offers = [*self.offers, *dict.fromkeys(offer for item in items for offer in item.tools)]
        functions = list(functions_of(offers))
        shown, choice = chosen(functions, self.choice)
        assert isinstance(self.request.prompt, Chat)
        chat = replace(self.request.prompt, messages=messages, tools=shown, tool_choice=choice)

        def keep(body: bytes, output: Sequence[Item]) -> bool:
            return store.put(tenant, str(self.request.request_id), body, items, output)

        echo = {"instructions": self.instructions, "tools": shown_offers(self.offers)}
        setting = Setting(
            self.response | echo,
            self.style,
            {function.tool.name: function for function in functions},
            tool_warnings(offers, functions),
            len(items),
            keep if self.stores else None,
        )
        request, reply = replace(self.request, prompt=chat), partial(ResponseReply, setting)
        return Call([request], self.stream, {**self.paths, **paths}, reply, cumulative=True)


class _Format(ResponseFormat):
    name: _Label = "response"

    def to_json(self) -> Json:
        nested = self.json_schema or self
        if self.type != "json_schema":
            return {"type": self.type}
        schema = partial(json.loads, nested.schema_ or self.schema_ or "{}")
        return {"type": self.type, "name": self.name, "schema": schema, "strict": self.strict}


class _Text(Fields):
    format: _Format = Field(default_factory=lambda: _Format.model_construct(type="text"))


class _Reasoning(Control):
    summary: Literal["auto", "concise", "detailed", "none"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None


class _CacheOptions(Fields):
    prewarm: bool = False


class ResponsesBody(OpenAiFields, ReasoningFields):
    ID_PREFIX = "resp"
    ID_SEPARATOR = "_"
    FEWEST_TOKENS = 1
    NAMES: ClassVar = OpenAiFields.NAMES | ReasoningFields.REASONING_NAMES
    UNSUPPORTED: ClassVar = {
        **UNSUPPORTED_IN_CHATS,
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "previous_input_messages": ([],),
        "prompt": (),
    }

    input: Input | None = None
    instructions: str | None = None
    previous_response_id: _Label | None = None
    tools: Offers = Field(default_factory=list)
    tool_choice: AnyChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning | None = None
    text: _Text = Field(default_factory=_Text.model_construct)
    include: Array[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    store: bool = True
    metadata: Annotated[dict[_Label, _Label], at_most(limits.MAX_METADATA_ENTRIES)] | None = None
    prompt_cache_key: _Label | None = None
    prompt_cache_options: _CacheOptions = Field(default_factory=_CacheOptions.model_construct)

    def to_question(self, model_name: str) -> Question:
        request = self._request(model_name)
        summary = self.reasoning and (self.reasoning.summary or self.reasoning.generate_summary)
        summary = None if summary == "none" else summary
        choice = self.tool_choice
        assert isinstance(request.prompt, Chat)
        effort = request.prompt.reasoning_effort
        # The instructions and tools may be huge, so they are repeated only once they have fitted.
        response: Json = {
            "id": request.request_id,
            "model": model_name,
            "instructions": None,
            "tools": [],
            "tool_choice": choice if isinstance(choice, str) else choice.to_json(),
            "reasoning": {"effort": effort if effort in _EFFORTS else None, "summary": summary},
            "text": {"format": self.text.format.to_json()},
            "max_output_tokens": self.option("max_tokens"),
            "metadata": self.metadata or {},
            "background": False,
            **{name: getattr(self, name) for name in _REPEATED},
        }
        style = Style(
            as_summary=summary is not None,
            encrypted=not self.store or "reasoning.encrypted_content" in self.include,
            logprobs=request.logprobs is not None,
            token_ids=self.return_token_ids,
            no_output=request.max_tokens == 0,
        )
        paths = self.paths() | {"prompt": "input", "messages": "input"}
        return Question(
            request=request,
            instructions=self.instructions,
            input=self.input or [],
            offers=self.tools,
            choice=choice,
            previous_id=self.previous_response_id or None,
            stream=self.stream,
            stores=self.store,
            truncates=self.truncation == "auto",
            style=style,
            response=response,
            paths={"constraint": "text.format"} | paths,
        )

    def _request(self, model_name: str) -> GenerationRequest:
        request = self.openai_request(model_name)
        if self.input is None and not self.previous_response_id:
            raise missing("input")
        if self.n != 1:
            raise FieldError("must be 1", "n", got=self.n)
        if self.prompt_logprobs is not None:
            raise FieldError("is not supported", "prompt_logprobs", "unsupported_parameter")
        if self.text.format.type == "json_schema" and not (
            self.text.format.schema_ or self.text.format.json_schema
        ):
            raise missing("text.format.schema")
        constraint = self.text.format.to_constraint()
        if constraint and request.constraint:
            raise FieldError(f"cannot be combined with {self.paths()['constraint']}", "text.format")
        if request.min_tokens is None:
            # Agents send one large limit, however full the context is.
            request = replace(request, max_tokens=None, default_max_tokens=request.max_tokens)
        if self.prompt_cache_options.prewarm:
            request = replace(request, max_tokens=0, min_tokens=None)
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return replace(
            request,
            prompt=self.with_reasoning(Chat((), parallel_tool_calls=self.parallel_tool_calls)),
            constraint=constraint or request.constraint,
            logprobs=self.top_logprobs if scored else None,
        )
