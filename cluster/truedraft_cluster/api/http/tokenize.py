"""vLLM's `/tokenize`, `/detokenize` and `/tokenizer_info`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated

from fastapi import Request, Response
from pydantic import Field
from starlette.routing import Route

from truedraft_cluster.api.http.body import FieldError, Fields, at_most, missing
from truedraft_cluster.api.http.endpoint import Json, read_body
from truedraft_cluster.api.http.errors import naming_fields
from truedraft_cluster.api.http.openai import check_model
from truedraft_cluster.api.http.openai_chat import ChatBody, Messages
from truedraft_cluster.api.http.options import TokenIds
from truedraft_cluster.api.http.streams import encode
from truedraft_cluster.frontend import executors
from truedraft_cluster.frontend.service import Service
from truedraft_cluster.frontend.state import ServerState
from truedraft_cluster.protocol.limits import MAX_DETOKENIZE_TOKENS
from truedraft_cluster.protocol.request import Chat

_SMALL_TOKENS = 2**12


class _TokenizeBody(ChatBody):
    """It takes a whole chat completion's body, and gives the prompt that that would have."""

    messages: Messages = Field(default_factory=list)
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def to_prompt(self, model_name: str) -> str | Chat:
        request = self.openai_request(model_name)
        if "messages" not in self.model_fields_set:
            if self.prompt is None:
                raise missing("prompt")
            return self.prompt
        if self.prompt is not None:
            raise FieldError("cannot be combined with messages", "prompt")
        if self.add_special_tokens:
            complaint = "cannot be true with messages: the chat template writes them"
            raise FieldError(complaint, "add_special_tokens")
        return replace(self.to_chat(), constrained=request.constraint is not None)


class _DetokenizeBody(Fields):
    model: str | None = None
    tokens: Annotated[TokenIds, at_most(MAX_DETOKENIZE_TOKENS)]
    skip_special_tokens: bool = False


def tokenizer_routes(state: ServerState) -> list[Route]:
    return [
        Route("/tokenize", partial(_tokenize, state), methods=["POST"]),
        Route("/detokenize", partial(_detokenize, state), methods=["POST"]),
        Route("/tokenizer_info", partial(_tokenizer_info, state), methods=["GET"]),
    ]


async def _tokenize(state: ServerState, request: Request) -> Response:
    service = state.service()

    def convert(body: _TokenizeBody) -> tuple[str | Chat, bool, bool, dict[str, str]]:
        prompt = body.to_prompt(service.model_name)
        paths = body.paths() if isinstance(prompt, Chat) else {"prompt": "prompt"}
        return prompt, body.add_special_tokens is not False, body.return_token_strs, paths

    prompt, with_special_tokens, with_names, paths = await read_body(
        request, _TokenizeBody, convert
    )
    with naming_fields(paths):
        ids = await service.tokenize(prompt, with_special_tokens, request.scope["account"])

    def answer() -> Json:
        name = service.tokenizer.backend_tokenizer.id_to_token
        return {
            "count": len(ids),
            "max_model_len": service.replica_pool.info.context_length,
            "tokens": ids,
            "token_strs": [name(id_) for id_ in ids] if with_names else None,
        }

    return await _respond(request, answer, len(ids) > _SMALL_TOKENS)


async def _detokenize(state: ServerState, request: Request) -> Response:
    service = state.service()
    model, ids, skips = await read_body(
        request, _DetokenizeBody, lambda body: (body.model, body.tokens, body.skip_special_tokens)
    )
    check_model(service.model_name if model is None else model, service.model_name)
    with naming_fields({"token_ids": "tokens"}):
        text = await service.detokenize(ids, skips)
    return await _respond(request, lambda: {"prompt": text}, len(ids) > _SMALL_TOKENS)


async def _tokenizer_info(state: ServerState, request: Request) -> Response:
    return await _respond(request, partial(_describe, state.service()), large=False)


def _describe(service: Service) -> Json:
    """vLLM gives all the tokenizer's settings. Some are paths on the server, so these are fewer."""
    tokenizer = service.tokenizer
    return {
        "tokenizer_class": type(tokenizer).__name__,
        **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token")),
        **tokenizer.special_tokens_map,
        "chat_template": tokenizer.chat_template,
        "tool_format": service.formats.tool,
        "reasoning_format": service.formats.reasoning,
    }


async def _respond(request: Request, answer: Callable[[], Json], large: bool) -> Response:
    data = await executors.write(lambda: encode(answer(), large), large)
    request.scope["account"].hold_output(len(data))
    return Response(data, media_type="application/json")
