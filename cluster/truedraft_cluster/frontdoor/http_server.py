"""The HTTP listener: `/health` and `/metrics`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from truedraft_cluster.frontdoor.door import FrontDoor
from truedraft_cluster.frontdoor.errors import UnavailableError
from truedraft_cluster.frontdoor.ports import Endpoint

_STOP_GRACE_SECONDS = 1


def _create_app(door: FrontDoor) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.exception_handler(UnavailableError)
    async def unavailable(request: Request, error: UnavailableError) -> Response:
        return PlainTextResponse(f"{error}\n", HTTPStatus.SERVICE_UNAVAILABLE)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        door.service()
        return PlainTextResponse("ok\n")

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await door.service().metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


@asynccontextmanager
async def serve_http(door: FrontDoor, endpoint: Endpoint) -> AsyncIterator[Endpoint]:
    """Listens within the block, and yields where."""
    config = uvicorn.Config(
        _create_app(door),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        timeout_graceful_shutdown=_STOP_GRACE_SECONDS,
    )
    server = uvicorn.Server(config)
    with endpoint.listen("HTTP") as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield Endpoint(endpoint.ip, listener.getsockname()[1])
        finally:
            server.should_exit = True
            await serving
