"""Every path of the HTTP port."""

import time
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.routing import Route

from truedraft_cluster.frontdoor.connections import Listener
from truedraft_cluster.frontdoor.door import FrontDoor
from truedraft_cluster.frontdoor.errors import UnavailableError
from truedraft_cluster.frontdoor.http import chat, completions, sglang
from truedraft_cluster.frontdoor.http.endpoint import Endpoint, read_body
from truedraft_cluster.frontdoor.http.errors import HttpError
from truedraft_cluster.frontdoor.http.guard import Guard
from truedraft_cluster.frontdoor.http.openai_options import check_model
from truedraft_cluster.frontdoor.http.sglang_request import read_abort
from truedraft_cluster.frontdoor.http.wire import Json
from truedraft_cluster.frontdoor.security import Access


def create_app(door: FrontDoor, access: Access, listener: Listener) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    _add_probes(app, door)
    _add_models(app, door)
    app.router.routes += [
        Route("/v1/chat/completions", Endpoint(door, chat.read_call), methods=["POST"]),
        Route("/v1/completions", Endpoint(door, completions.read_call), methods=["POST"]),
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
            fleet = door.service().fleet
        except UnavailableError as error:
            return unavailable(error)
        return Response(await fleet.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _add_models(app: FastAPI, door: FrontDoor) -> None:
    created = int(time.time())

    def describe() -> Json:
        service = door.service()
        return {
            "id": service.model_name,
            "object": "model",
            "created": created,
            "owned_by": "truedraft",
            "max_model_len": service.fleet.info.context_length,
        }

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [describe()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(name, door.service().model_name)
        return JSONResponse(describe())
