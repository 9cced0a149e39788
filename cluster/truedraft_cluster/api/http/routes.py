"""Every path of the HTTP port."""

import time
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.routing import Route

from truedraft_cluster.api.auth import Access
from truedraft_cluster.api.http import openai_chat, openai_completions, sglang
from truedraft_cluster.api.http.endpoint import Endpoint, read_body
from truedraft_cluster.api.http.errors import HttpError, Json
from truedraft_cluster.api.http.middleware import Guard
from truedraft_cluster.api.http.openai import check_model
from truedraft_cluster.api.http.sglang import read_abort
from truedraft_cluster.api.listeners import Listener
from truedraft_cluster.frontend.service import FrontDoor
from truedraft_cluster.protocol.errors import UnavailableError


def create_app(door: FrontDoor, access: Access, listener: Listener) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    _add_probes(app, door)
    _add_models(app, door)
    app.router.routes += [
        Route("/v1/chat/completions", Endpoint(door, openai_chat.read_call), methods=["POST"]),
        Route("/v1/completions", Endpoint(door, openai_completions.read_call), methods=["POST"]),
        Route(
            "/generate", Endpoint(door, sglang.read_call, cumulative=True), methods=["POST", "PUT"]
        ),
    ]

    @app.post("/abort_request")
    async def abort_request(request: Request) -> Response:
        request_id = (await read_body(request, read_abort)).value
        aborted = door.service().abort(request_id, request.scope["account"].tenant)
        return JSONResponse({"aborted": aborted})

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        status = HTTPStatus(error.status_code)
        message = f"there is no route for {request.method} {request.scope['path']!r}"
        raise HttpError(status, message, headers=error.headers)

    paths = {route.path for route in app.routes if isinstance(route, Route)}
    app.add_middleware(Guard, paths=paths, door=door, access=access, listener=listener)
    return app


def _add_probes(app: FastAPI, door: FrontDoor) -> None:
    def unavailable(reason: object) -> Response:
        return PlainTextResponse(f"{reason}\n", HTTPStatus.SERVICE_UNAVAILABLE)

    @app.api_route("/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        return PlainTextResponse("ok\n")

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return unavailable(door.trouble) if door.trouble else PlainTextResponse("ok\n")

    @app.get("/metrics")
    async def metrics() -> Response:
        try:
            replica_pool = door.service().replica_pool
        except UnavailableError as error:
            return unavailable(error)
        return Response(await replica_pool.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _add_models(app: FastAPI, door: FrontDoor) -> None:
    created = int(time.time())

    def describe() -> Json:
        service = door.service()
        return {
            "id": service.model_name,
            "object": "model",
            "created": created,
            "owned_by": "truedraft",
            "max_model_len": service.replica_pool.info.context_length,
        }

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [describe()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(name, door.service().model_name)
        return JSONResponse(describe())
