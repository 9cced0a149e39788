"""The HTTP listener and its routes."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from http import HTTPStatus

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.routing import Route

from truedraft_cluster.api.auth import Access
from truedraft_cluster.api.http.endpoint import GenerationRoute, Json, read_body
from truedraft_cluster.api.http.errors import HttpError, speaks_anthropic
from truedraft_cluster.api.http.messages import routes as messages
from truedraft_cluster.api.http.middleware import Guard
from truedraft_cluster.api.http.openai import check_model
from truedraft_cluster.api.http.openai_chat import ChatBody
from truedraft_cluster.api.http.openai_completions import CompletionBody
from truedraft_cluster.api.http.responses import routes as responses
from truedraft_cluster.api.http.sglang import AbortBody, GenerateBody
from truedraft_cluster.api.http.tokenize import tokenizer_routes
from truedraft_cluster.api.listeners import Endpoint, Listener
from truedraft_cluster.config import ListenOptions
from truedraft_cluster.frontend.state import ServerState
from truedraft_cluster.protocol.errors import UnavailableError
from truedraft_cluster.protocol.limits import IDLE_SECONDS, SLOW_READER_SECONDS

_STOP_GRACE_SECONDS = 1
_SHOWN_CHARACTERS = 80
"""Of an unknown path, so that the message has room for the routes."""


@asynccontextmanager
async def serve_http(
    state: ServerState, endpoint: Endpoint, listen: ListenOptions
) -> AsyncIterator[Endpoint]:
    """Listens within the block, and yields where."""
    with Listener(endpoint.listen("HTTP")) as listener:
        config = uvicorn.Config(
            _create_app(state, Access(listen, endpoint.ip), listener),
            # Unlike httptools, which uvicorn prefers where it is installed, h11 bounds the headers.
            http="h11",
            proxy_headers=False,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            # The listener closes idle connections, because it sees what they have yet to send.
            timeout_keep_alive=math.ceil(IDLE_SECONDS + SLOW_READER_SECONDS),
            ssl_certfile=listen.tls.certificate_chain if listen.tls else None,
            ssl_keyfile=listen.tls.private_key if listen.tls else None,
        )
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield Endpoint(endpoint.ip, listener.getsockname()[1])
        finally:
            await _stop(server, serving)


async def _stop(server: uvicorn.Server, serving: asyncio.Task[None]) -> None:
    """Hangs up on lingering clients. uvicorn would cancel their tasks, and log each traceback."""
    server.should_exit = True
    while not serving.done():
        await asyncio.wait([serving], timeout=_STOP_GRACE_SECONDS)
        for connection in list(server.server_state.connections):
            connection.transport.abort()
    serving.result()


def _create_app(state: ServerState, access: Access, listener: Listener) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    _add_probes(app, state)
    _add_models(app, state)
    app.router.routes += [
        *messages.routes(state),
        *responses.routes(state),
        Route("/v1/chat/completions", GenerationRoute(state, ChatBody), methods=["POST"]),
        Route("/v1/completions", GenerationRoute(state, CompletionBody), methods=["POST"]),
        Route("/generate", GenerationRoute(state, GenerateBody), methods=["POST", "PUT"]),
        *tokenizer_routes(state),
    ]

    @app.post("/abort_request")
    async def abort_request(request: Request) -> Response:
        request_id = await read_body(request, AbortBody, lambda body: body.rid)
        aborted = state.service().abort(request_id, request.scope["account"].tenant)
        return JSONResponse({"aborted": aborted})

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        status = HTTPStatus(error.status_code)
        asked = f"{request.method} {request.scope['path'][:_SHOWN_CHARACTERS]!r}"
        if error.headers:
            message = f"there is no route for {asked}: use {error.headers['Allow']}"
        else:
            message = f"there is no route for {asked}. The routes are {listed}"
        raise HttpError(status, message, headers=error.headers, loggable="there is no route")

    paths = {route.path for route in app.routes if isinstance(route, Route)}
    listed = ", ".join(sorted(path.replace(":path", "") for path in paths))
    app.add_middleware(Guard, paths=paths, state=state, access=access, listener=listener)
    return app


def _add_probes(app: FastAPI, state: ServerState) -> None:
    def unavailable(reason: object) -> Response:
        return PlainTextResponse(f"{reason}\n", HTTPStatus.SERVICE_UNAVAILABLE)

    @app.api_route("/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        return PlainTextResponse("ok\n")

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        reason = state.not_ready_reason
        return unavailable(reason) if reason else PlainTextResponse("ok\n")

    @app.get("/metrics")
    async def metrics() -> Response:
        try:
            replica_pool = state.service().replica_pool
        except UnavailableError as error:
            return unavailable(error)
        return Response(await replica_pool.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _add_models(app: FastAPI, state: ServerState) -> None:
    created = datetime.now(UTC).replace(microsecond=0)

    def describe(request: Request) -> Json:
        service = state.service()
        context_length = service.replica_pool.info.context_length
        if speaks_anthropic(request.scope["path"], request.headers):
            return {
                "id": service.model_name,
                "type": "model",
                "display_name": service.model_name,
                "created_at": created.isoformat(),
                "lifecycle": "active",
                "max_input_tokens": context_length,
            }
        return {
            "id": service.model_name,
            "object": "model",
            "created": int(created.timestamp()),
            "owned_by": "truedraft",
            "max_model_len": context_length,
            "input_modalities": ["text", "image"] if service.images else ["text"],
        }

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        only = describe(request)
        page = {"has_more": False, "first_id": only["id"], "last_id": only["id"]}
        return JSONResponse({"object": "list", "data": [only]} | page)

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        check_model(name, state.service().model_name)
        return JSONResponse(describe(request))
