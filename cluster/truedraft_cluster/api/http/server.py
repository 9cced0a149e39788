"""The HTTP listener."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn

from truedraft_cluster.api.auth import Access
from truedraft_cluster.api.http.routes import create_app
from truedraft_cluster.api.listeners import Endpoint, Listener
from truedraft_cluster.config import ListenOptions
from truedraft_cluster.frontend.service import FrontDoor
from truedraft_cluster.protocol.limits import IDLE_SECONDS, SLOW_READER_SECONDS

_STOP_GRACE_SECONDS = 1


@asynccontextmanager
async def serve_http(
    door: FrontDoor, endpoint: Endpoint, listen: ListenOptions
) -> AsyncIterator[Endpoint]:
    """Listens within the block, and yields where."""
    with Listener(endpoint.listen("HTTP")) as listener:
        config = uvicorn.Config(
            create_app(door, Access(listen, endpoint.ip), listener),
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
