"""The gRPC listener: generation, the standard health service and reflection."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from truedraft.v1 import generation_pb2 as pb
from truedraft_cluster.frontdoor import errors
from truedraft_cluster.frontdoor.door import FrontDoor
from truedraft_cluster.frontdoor.grpc_messages import (
    decode_request,
    encode_choice,
    encode_chunk,
    encode_header,
    encode_info,
)
from truedraft_cluster.frontdoor.ports import Endpoint
from truedraft_workers.errors import SetupError

_MAX_REQUEST_BYTES = 16 * 2**20
_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["GenerationService"].full_name
_STOP_GRACE_SECONDS = 1.0
_OPTIONS = [
    # By default a second server could bind the same port, and take half of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", _MAX_REQUEST_BYTES),
    # In a burst gRPC would shed calls as CANCELLED before our own queue limit could answer.
    ("grpc.server.max_pending_requests", 2**16),
    ("grpc.server.max_pending_requests_hard_limit", 2**16),
]
_STATUSES = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.GenerationError: grpc.StatusCode.INTERNAL,
}

_Context = grpc.aio.ServicerContext[bytes, bytes]


class _GenerationMethods:
    """gRPC cancels a method's task when its client cancels, disconnects or runs out of time.

    Methods parse their own requests: a generated servicer answers bad bytes with UNKNOWN.
    """

    def __init__(self, door: FrontDoor) -> None:
        self._door = door

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Generate": grpc.unary_unary_rpc_method_handler(self._generate),
            "GenerateStream": grpc.unary_stream_rpc_method_handler(self._generate_stream),
            "GetServerInfo": grpc.unary_unary_rpc_method_handler(self._get_server_info),
        }
        return grpc.method_handlers_generic_handler(_SERVICE_NAME, methods)

    async def _generate(self, wire: bytes, context: _Context) -> bytes:
        async with _errors_as_statuses(context):
            request = decode_request(pb.GenerateRequest, wire)
            async with self._door.service().generate(request) as generation:
                choice = encode_choice([update async for update in generation.updates])
            response = pb.GenerateResponse(header=encode_header(generation), choices=[choice])
            return response.SerializeToString()

    async def _generate_stream(self, wire: bytes, context: _Context) -> None:
        async with _errors_as_statuses(context):
            request = decode_request(pb.GenerateStreamRequest, wire)
            async with self._door.service().generate(request) as generation:
                header: pb.Header | None = encode_header(generation)
                async for update in generation.updates:
                    # Not `yield`: cancelled there, a generator holds its request until collected.
                    await context.write(encode_chunk(update, header).SerializeToString())
                    header = None

    async def _get_server_info(self, wire: bytes, context: _Context) -> bytes:
        async with _errors_as_statuses(context):
            return encode_info(self._door.service()).SerializeToString()


@asynccontextmanager
async def serve_grpc(door: FrontDoor, endpoint: Endpoint) -> AsyncIterator[Endpoint]:
    """Listens within the block, and yields where."""
    _quieten_grpc()
    server = grpc.aio.server(handlers=[_GenerationMethods(door).handler()], options=_OPTIONS)
    health_pb2_grpc.add_HealthServicer_to_server(await _health_of(door), server)
    reflection.enable_server_reflection(
        [_SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    try:
        port = server.add_insecure_port(str(endpoint))
    except RuntimeError:
        # gRPC does not say why it could not bind. A plain socket does.
        endpoint.listen("gRPC").close()
        raise SetupError(f"cannot listen for gRPC on {endpoint}") from None
    await server.start()
    try:
        yield Endpoint(endpoint.ip, port)
    finally:
        await server.stop(_STOP_GRACE_SECONDS)


async def _health_of(door: FrontDoor) -> health_pb2_grpc.HealthServicer:
    servicer = health.aio.HealthServicer()

    async def report(serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in (health.OVERALL_HEALTH, _SERVICE_NAME):
            await servicer.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    await door.watch(report)
    return servicer


@asynccontextmanager
async def _errors_as_statuses(context: _Context) -> AsyncIterator[None]:
    try:
        yield
    except errors.RequestError as error:
        await context.abort(_STATUSES[type(error)], str(error))


def _quieten_grpc() -> None:
    # gRPC reads both when it is first used. Its core logs straight to the terminal, and its fork
    # handlers would run, to no purpose, each time that Ray starts a process.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_departed_client)


def _is_not_a_departed_client(record: logging.LogRecord) -> bool:
    """Sending to a client that has just left is an everyday event, which gRPC logs as an error."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))
