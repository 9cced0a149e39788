"""The methods of `truedraft.v1.GenerationService`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

from google.protobuf.message import Message

from truedraft.v1 import generation_pb2 as pb
from truedraft_cluster.api.grpc import requests, responses
from truedraft_cluster.api.grpc.guard import Call, Method
from truedraft_cluster.api.grpc.responses import Answer
from truedraft_cluster.frontend import executors
from truedraft_cluster.frontend.memory import weigh
from truedraft_cluster.frontend.service import Service
from truedraft_cluster.frontend.state import ServerState
from truedraft_cluster.protocol.errors import GenerationError, RequestError
from truedraft_cluster.protocol.request import GenerationRequest

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["GenerationService"].full_name

_STREAM_ID = "truedraft-stream-id"
_KEEP_ALIVE = "truedraft-keep-alive"
_PROGRESS = "truedraft-progress"
_ACCEPTED = (("truedraft-accepted", "1"),)

_Result = TypeVar("_Result")


class _StreamAttempts:
    """Lets a new attempt at a stream end the one before it.

    A client can give up on a connection long before the server learns that it is broken. Until then
    the old call would go on generating, and keep its `request_id`.
    """

    def __init__(self) -> None:
        self._open: dict[tuple[str, str], tuple[asyncio.Timeout, asyncio.Event]] = {}

    @asynccontextmanager
    async def only(self, tenant: str, stream_id: str | None) -> AsyncIterator[None]:
        """Ends the tenant's other attempt with this id, if there is one, before it enters."""
        if not stream_id:
            yield
            return
        key = tenant, stream_id
        while key in self._open:
            scope, left = self._open[key]
            if not scope.expired():
                scope.reschedule(0)
            await left.wait()
        left = asyncio.Event()
        try:
            async with asyncio.timeout(None) as scope:
                self._open[key] = scope, left
                yield
        except TimeoutError:
            if not scope.expired():
                raise
            raise GenerationError("another call has taken over this stream") from None
        finally:
            del self._open[key]
            left.set()


def generation_methods(state: ServerState) -> dict[str, Method]:
    """gRPC cancels a method's task when its client cancels, disconnects or runs out of time.

    Methods parse their own requests: a generated servicer answers bad bytes with UNKNOWN.
    """
    attempts = _StreamAttempts()

    async def unary(method: Callable[[Service, Call], Awaitable[bytes]], call: Call) -> None:
        response = await method(state.service(), call)
        call.account.release(call.account.memory.requests)
        call.account.release(call.account.memory.answers)
        await call.write(response)

    async def stream(call: Call) -> None:
        async with attempts.only(call.account.tenant, call.metadata.get(_STREAM_ID)):
            await _generate_stream(state.service(), call)

    methods: dict[str, Method] = {
        "Generate": partial(unary, _generate),
        "GenerateStream": stream,
        "GetServerInfo": partial(unary, _get_server_info),
        "GenerateBatch": partial(unary, _generate_batch),
        "Tokenize": partial(unary, _tokenize),
        "Detokenize": partial(unary, _detokenize),
        "Abort": partial(unary, _abort),
    }
    return {f"/{SERVICE_NAME}/{name}": method for name, method in methods.items()}


async def _generate(service: Service, call: Call) -> bytes:
    request = await _read(call, pb.GenerateRequest, requests.decode_generate)
    async with service.generate(request, call.account, stream=False) as generation:
        answer = Answer(generation, await generation.choices())
    return await _encode(answer.size, lambda: responses.encode_answer(answer, service.token_bytes))


async def _generate_stream(service: Service, call: Call) -> None:
    request = await _read(call, pb.GenerateStreamRequest, requests.decode_generate_stream)
    request = replace(request, progress=_PROGRESS in call.metadata)
    keeps_alive = _KEEP_ALIVE in call.metadata
    async with service.generate(request, call.account) as generation:
        await call.start(_ACCEPTED)
        encoder = responses.ChunkEncoder(generation, service.token_bytes, request.resume)
        with call.filling_silences(responses.KEEP_ALIVE) if keeps_alive else nullcontext():
            async for delta in generation.deltas:
                size = responses.size_of(delta.update)
                if (message := await _encode(size, partial(encoder.encode, delta))) is not None:
                    await call.write(message)


async def _generate_batch(service: Service, call: Call) -> bytes:
    items = await _read(call, pb.GenerateBatchRequest, requests.decode_batch)
    starting = asyncio.Lock()
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(_outcome(service, call, item, starting)) for item in items]
    outcomes = [task.result() for task in tasks]
    for outcome in outcomes:
        if isinstance(outcome, RequestError):
            call.log_refusal(outcome)
    size = sum(128 + outcome.size for outcome in outcomes if isinstance(outcome, Answer))
    return await _encode(size, lambda: responses.encode_batch(outcomes, service.token_bytes))


async def _tokenize(service: Service, call: Call) -> bytes:
    prompt, add_special_tokens = await _read(call, pb.TokenizeRequest, requests.decode_tokenize)
    ids = await service.tokenize(prompt, add_special_tokens, call.account)
    return await _encode(len(ids), lambda: pb.TokenizeResponse(token_ids=ids).SerializeToString())


async def _detokenize(service: Service, call: Call) -> bytes:
    request = await _read(call, pb.DetokenizeRequest, requests.decode_detokenize)
    return pb.DetokenizeResponse(text=await service.detokenize(*request)).SerializeToString()


async def _abort(service: Service, call: Call) -> bytes:
    request = await _read(call, pb.AbortRequest, partial(requests.decode, pb.AbortRequest))
    found = service.abort(request.request_id, call.account.tenant)
    return pb.AbortResponse(found=found).SerializeToString()


async def _get_server_info(service: Service, call: Call) -> bytes:
    await _read(call, pb.GetServerInfoRequest, partial(requests.decode, pb.GetServerInfoRequest))
    return responses.encode_info(service).SerializeToString()


async def _outcome(
    service: Service, call: Call, item: GenerationRequest | RequestError, starting: asyncio.Lock
) -> Answer | RequestError:
    if isinstance(item, RequestError):
        return item
    try:
        async with AsyncExitStack() as running:
            # One at a time, so that a large batch takes turns at tokenizing with everyone else.
            async with starting:
                start = service.generate(item, call.account, stream=False)
                generation = await running.enter_async_context(start)
            return Answer(generation, await generation.choices())
    except RequestError as error:
        return error


async def _read(call: Call, kind: type[Message], decode: Callable[[bytes], _Result]) -> _Result:
    wire = await call.request()

    def parse() -> tuple[_Result, int]:
        if len(wire) <= executors.INLINE_BYTES:
            return decode(wire), 0
        compacted, size = requests.compact(kind, wire)
        request = decode(compacted)
        return request, size + weigh(request)

    request, size = await executors.parse(len(wire), parse)
    call.account.release(call.account.memory.uploads)
    call.account.take(call.account.memory.requests, size)
    return request


async def _encode(size: int, conversion: Callable[[], _Result]) -> _Result:
    """Converts a large message in a thread, so that other calls go on meanwhile."""
    return await executors.write(conversion, large=size > executors.INLINE_BYTES)
