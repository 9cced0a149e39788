"""The routes under `/v1/responses`."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Annotated, Literal

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import Field
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from truedraft_cluster.api.http.body import FieldError, Fields, read_fields
from truedraft_cluster.api.http.endpoint import Call, answer, body_part, read_body, start_stream
from truedraft_cluster.api.http.errors import HttpError, naming_fields
from truedraft_cluster.api.http.responses.body import Question, ResponsesBody
from truedraft_cluster.api.http.responses.items import ID_PREFIXES, ITEM_BYTES, Item
from truedraft_cluster.api.http.responses.reply import ResponseStream
from truedraft_cluster.api.http.responses.store import ResponseStore, Stored
from truedraft_cluster.api.http.responses.truncation import truncated
from truedraft_cluster.api.http.streams import encode
from truedraft_cluster.frontend import executors
from truedraft_cluster.frontend.memory import Account
from truedraft_cluster.frontend.service import Service
from truedraft_cluster.frontend.state import ServerState
from truedraft_cluster.protocol.limits import MAX_BODY_BYTES, MAX_NAME_CHARACTERS, check_size

_GONE = "It was never stored on this server, or has been dropped: send"
_WRITE_BYTES = 2**16


def routes(state: ServerState) -> list[Route]:
    api = _Api(state)
    return [
        Route("/v1/responses", api, methods=["POST"]),
        Route("/v1/responses/input_tokens", api.count_tokens, methods=["POST"]),
        Route("/v1/responses/{id}", api.get_or_delete, methods=["GET", "DELETE"]),
        Route("/v1/responses/{id}/input_items", api.list_items, methods=["GET"]),
    ]


class _Page(Fields, strict=False):
    """A query, whose values are all text."""

    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"

    def of(self, response_id: str, stored: Stored, with_pictures: bool) -> bytes:
        items = {}
        for index, item in enumerate(stored.conversation()[: stored.length - len(stored.output)]):
            # Pages are found by id, and a client may leave ids out or repeat them.
            is_named = item.id and item.id not in items
            id_ = item.id if is_named else f"{ID_PREFIXES[item.type]}_{response_id}_{index}"
            items[id_] = item
        ids = list(items) if self.order == "asc" else list(reversed(items))
        if self.after is not None:
            if self.after not in items:
                raise FieldError("must be the id of one of the items", "after", got=self.after)
            ids = ids[ids.index(self.after) + 1 :]
        page = ids[: self.limit]
        listed = {
            "object": "list",
            "data": [items[id_].to_json(with_pictures) | {"id": id_} for id_ in page],
            "first_id": page[0] if page else None,
            "last_id": page[-1] if page else None,
            "has_more": len(ids) > len(page),
        }
        return encode(listed, large=True)


class _Api:
    """As an ASGI application, it creates a response."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._store = ResponseStore()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._state.service()
        question = await _read(service, Request(scope, receive))
        call = await self._call(service, question, scope["account"])
        try:
            await answer(service, call, scope, receive, send)
        except HttpError as error:
            # OpenAI reports this within the stream, and Codex knows it in no other form.
            if call.stream and error.code == "context_length_exceeded":
                stream = ResponseStream(question.response)
                await start_stream(send, stream)
                await send(body_part(stream.opening(), more=True))
            raise

    async def count_tokens(self, request: Request) -> Response:
        service, account = self._state.service(), request.scope["account"]
        call = await self._call(service, await _read(service, request), account)
        with naming_fields(call.paths):
            count = await service.count_tokens(call.requests[0], account)
        return JSONResponse({"object": "response.input_tokens", "input_tokens": count})

    async def get_or_delete(self, request: Request) -> Response:
        id_, account = request.path_params["id"], request.scope["account"]
        stored = self._stored(request)
        if request.method == "DELETE":
            delete = partial(self._store.delete, account.tenant, id_)
            await executors.parse(ITEM_BYTES * stored.length, delete)
            return JSONResponse({"id": id_, "object": "response.deleted", "deleted": True})
        if request.query_params.get("stream", "false").lower() != "false":
            message = "stream is not supported here: only a background response can be replayed"
            status, code = HTTPStatus.BAD_REQUEST, "unsupported_parameter"
            raise HttpError(status, message, param="stream", code=code, loggable=message)
        return _in_pieces(stored.body, account)

    async def list_items(self, request: Request) -> Response:
        id_, query, stored = request.path_params["id"], request.query_params, self._stored(request)
        included = [*query.getlist("include"), *query.getlist("include[]")]
        with_pictures = "message.input_image.image_url" in included
        write = partial(
            read_fields, dict(query), _Page, lambda page: page.of(id_, stored, with_pictures)
        )
        body, _ = await executors.parse(stored.size, write)
        return _in_pieces(body, request.scope["account"])

    def _stored(self, request: Request) -> Stored:
        id_ = request.path_params["id"]
        if stored := self._store.get(request.scope["account"].tenant, id_):
            return stored
        message = f"Response with id {_quoted(id_)} not found."
        raise HttpError(HTTPStatus.NOT_FOUND, message, loggable="the response is not stored")

    async def _call(self, service: Service, question: Question, account: Account) -> Call:
        previous = None
        if question.previous_id is not None:
            previous = self._previous(question.previous_id, account.tenant)

        def convert() -> tuple[Call, int]:
            given, size = self._looked_up(question.input, account.tenant)
            items = previous.conversation() + given if previous else given
            return question.to_call(items, self._store, account.tenant), size

        work = ITEM_BYTES * (len(question.input) + (previous.length if previous else 0))
        with naming_fields(question.paths):
            call, size = await executors.parse(work, convert)
            # The request keeps what it took from the store alive, even if the store drops it.
            account.take(account.memory.requests, size + (previous.size if previous else 0))
            if question.truncates:
                request = await truncated(service, call.requests[0], account)
                # Dropping messages moves the others, so they are blamed as a whole.
                return replace(call, requests=[request], paths=question.paths)
        return call

    def _previous(self, id_: str, tenant: str) -> Stored:
        if previous := self._store.get(tenant, id_):
            return previous
        raise HttpError(
            HTTPStatus.BAD_REQUEST,
            f"Previous response with id {_quoted(id_)} not found. {_GONE} the whole conversation",
            param="previous_response_id",
            code="previous_response_not_found",
            loggable="the previous response is not stored",
        )

    def _looked_up(self, given: Sequence[Item], tenant: str) -> tuple[list[Item], int]:
        """Puts items in place of their references, and also returns the size of those."""
        items, size = list(given), 0
        for index, item in enumerate(given):
            # Of reasoning, some clients keep nothing but the id.
            is_reference = item.type == "item_reference"
            if not (is_reference or (item.type == "reasoning" and not item.parts)):
                continue
            if found := self._store.item(tenant, item.id):
                items[index], size = found, size + len(found.text)
            elif is_reference:
                raise HttpError(
                    HTTPStatus.NOT_FOUND,
                    f"Item with id {_quoted(item.id)} not found. {_GONE} the item itself",
                    param=f"input[{index}]",
                    loggable="an item of input is not stored",
                )
        check_size("prompt", range(size), MAX_BODY_BYTES, "characters by reference", "input")
        return items, size


def _quoted(id_: str) -> str:
    """`reprlib` would cut the ids that this server makes."""
    return repr(id_[:MAX_NAME_CHARACTERS])


async def _read(service: Service, request: Request) -> Question:
    model_name = service.model_name
    return await read_body(request, ResponsesBody, lambda body: body.to_question(model_name))


def _in_pieces(body: bytes, account: Account) -> Response:
    """A slow reader then holds the answer within its account, and not in the socket's buffer."""

    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, len(body), _WRITE_BYTES):
            yield body[start : start + _WRITE_BYTES]

    account.hold_output(len(body))
    return StreamingResponse(pieces(), media_type="application/json")
