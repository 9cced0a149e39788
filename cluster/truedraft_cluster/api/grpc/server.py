"""The gRPC listener: generation, the standard health service and reflection."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from truedraft_cluster.api.auth import Access, read_tls
from truedraft_cluster.api.grpc.guard import Guard
from truedraft_cluster.api.grpc.service import SERVICE_NAME, generation_methods
from truedraft_cluster.api.listeners import Endpoint
from truedraft_cluster.config import ListenOptions, Tls
from truedraft_cluster.frontend.state import ServerState
from truedraft_cluster.protocol.limits import IDLE_SECONDS, MAX_BODY_BYTES, MAX_CONNECTIONS
from truedraft_workers.utils.startup import SetupError

_STOP_GRACE_SECONDS = 1.0
# In effect for ever, because the stop at the end of the drain cuts it short.
_DRAIN_GRACE_SECONDS = 10**7
_REBIND_SECONDS = 0.005
_BRIEF_CONNECTIONS = ("grpc.max_connection_age_ms", 100)
_LONGEST_KEEPALIVE_MS = 2**31 - 1
_OPTIONS = [
    # By default a second server could bind the same port, and take half of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    # A call that waits for its turn to be read then holds 64 KiB, and not megabytes.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.max_allowed_incoming_connections", MAX_CONNECTIONS),
    ("grpc.max_connection_idle_ms", round(IDLE_SECONDS * 1000)),
    ("grpc.server_handshake_timeout_ms", round(IDLE_SECONDS * 1000)),
    # In a burst gRPC would shed calls as CANCELLED before our own queue limit could answer.
    ("grpc.server.max_pending_requests", 2**16),
    ("grpc.server.max_pending_requests_hard_limit", 2**16),
    # A queued or unary call is silent for long, so keep pinging, and never hang up on a client
    # for its own pings.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]


@asynccontextmanager
async def serve_grpc(
    state: ServerState, endpoint: Endpoint, listen: ListenOptions
) -> AsyncIterator[Endpoint]:
    """Listens within the block, and yields where."""
    _quieten_grpc()
    checks = await _health_of(state)
    guard = Guard(state, Access(listen, endpoint.ip), generation_methods(state))
    servers = [_new_server(guard, listen, checks)]
    guard.port = _bind(servers[0], endpoint, listen.tls)
    bound = Endpoint(endpoint.ip, guard.port)
    await servers[0].start()

    async def shed_connections() -> None:
        """In a drain, makes clients reconnect, so that a load balancer sends them elsewhere.

        gRPC tells clients to leave only when a server stops. Its open calls go on meanwhile. A new
        server on the same port answers health checks and aborts, over short-lived connections.
        """
        await state.draining.wait()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(servers[0].stop(_DRAIN_GRACE_SECONDS))
            successor = _new_server(guard, listen, checks, _BRIEF_CONNECTIONS)
            while not _try_bind(successor, bound, listen.tls):
                await asyncio.sleep(_REBIND_SECONDS)
            servers.append(successor)
            await asyncio.shield(successor.start())

    shedding = asyncio.create_task(shed_connections())
    try:
        yield bound
    finally:
        shedding.cancel()
        await asyncio.wait([shedding])
        await asyncio.gather(*(server.stop(_STOP_GRACE_SECONDS) for server in servers))


def _new_server(
    guard: Guard,
    listen: ListenOptions,
    checks: health_pb2_grpc.HealthServicer,
    *options: tuple[str, int],
) -> grpc.aio.Server:
    keepalive_ms = round(min(listen.keepalive_seconds * 1000, _LONGEST_KEEPALIVE_MS))
    server = grpc.aio.server(
        interceptors=[guard],
        options=[*_OPTIONS, ("grpc.keepalive_time_ms", keepalive_ms), *options],
    )
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    return server


def _try_bind(server: grpc.aio.Server, endpoint: Endpoint, tls: Tls | None) -> bool:
    try:
        return bool(_bind(server, endpoint, tls))
    except SetupError:
        return False


def _bind(server: grpc.aio.Server, endpoint: Endpoint, tls: Tls | None) -> int:
    try:
        if tls is None:
            return server.add_insecure_port(str(endpoint))
        return server.add_secure_port(str(endpoint), grpc.ssl_server_credentials([read_tls(tls)]))
    except RuntimeError:
        # gRPC does not say why it could not bind. A plain socket does.
        endpoint.listen("gRPC").close()
        cause = f": it cannot use the TLS key {tls.private_key}; try RSA or P-256" if tls else ""
        raise SetupError(f"cannot listen for gRPC on {endpoint}{cause}") from None


async def _health_of(state: ServerState) -> health_pb2_grpc.HealthServicer:
    servicer = health.aio.HealthServicer()

    async def report(serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in (health.OVERALL_HEALTH, SERVICE_NAME):
            await servicer.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    await state.watch(report)
    return servicer


def _quieten_grpc() -> None:
    # gRPC reads both when it is first used. Its core logs straight to the terminal, and its fork
    # handlers would run, to no purpose, each time that Ray starts a process.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_departed_client)


def _is_not_a_departed_client(record: logging.LogRecord) -> bool:
    """Sending to a client that has just left is an everyday event, which gRPC logs as an error."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))
