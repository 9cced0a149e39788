"""The asyncio client."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TYPE_CHECKING, Self, TypeVar

import grpc

from truedraft._channel import channel_options
from truedraft._errors import RequestCancelledError, from_rpc_error
from truedraft._requests import Messages, encode_options, encode_prompt, encode_timeout
from truedraft._responses import StreamDecoder, decode_completion, decode_info
from truedraft._results import Chunk, Completion, ServerInfo
from truedraft.v1 import generation_pb2 as pb
from truedraft.v1.generation_pb2_grpc import GenerationServiceStub

if TYPE_CHECKING:
    from truedraft.v1.generation_pb2_grpc import GenerationServiceAsyncStub

_Response = TypeVar("_Response")


class AsyncStream:
    """An async iterator over an answer's chunks. Closing or dropping it cancels the request."""

    def __init__(
        self,
        call: "grpc.aio.UnaryStreamCall[pb.GenerateStreamRequest, pb.GenerateStreamResponse]",
        address: str,
    ) -> None:
        self._call = call
        self._address = address
        self._decoder = StreamDecoder()
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        try:
            response = await _answer(self._call.read(), self._address)
        except RequestCancelledError:
            if self._closed:
                raise StopAsyncIteration from None
            raise
        if not isinstance(response, pb.GenerateStreamResponse):
            raise StopAsyncIteration
        return self._decoder.decode(response)

    async def aclose(self) -> None:
        """Cancels the request, if it is still running, and ends iteration in any task."""
        self._closed = True
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        self._call.cancel()


class AsyncClient:
    """`Client` for asyncio. It belongs to the event loop of its first call.

    Cancelling a task cancels the request that it awaits.
    """

    def __init__(self, address: str = "127.0.0.1:50051") -> None:
        self._address = address
        self._options = channel_options(address)
        self._channel: grpc.aio.Channel | None = None
        self._closed = False

    async def generate(
        self,
        prompt: str | None = None,
        *,
        messages: Messages | None = None,
        token_ids: Iterable[int] | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        ignore_eos: bool = False,
        trace: bool = False,
        timeout: float | None = None,
    ) -> Completion:
        """Generates a whole answer. The arguments are those of `Client.generate`."""
        request = pb.GenerateRequest(
            prompt=encode_prompt(prompt, messages, token_ids),
            options=encode_options(max_tokens, temperature, seed, ignore_eos, trace),
        )
        call = self._service().Generate(request, timeout=encode_timeout(timeout))
        response = await _answer(call, self._address)
        return decode_completion(response.header, response.choices[0])

    def stream(
        self,
        prompt: str | None = None,
        *,
        messages: Messages | None = None,
        token_ids: Iterable[int] | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        ignore_eos: bool = False,
        trace: bool = False,
        timeout: float | None = None,
    ) -> AsyncStream:
        """Starts what `generate` does. The server's errors are raised by iteration."""
        request = pb.GenerateStreamRequest(
            prompt=encode_prompt(prompt, messages, token_ids),
            options=encode_options(max_tokens, temperature, seed, ignore_eos, trace),
        )
        call = self._service().GenerateStream(request, timeout=encode_timeout(timeout))
        return AsyncStream(call, self._address)

    async def info(self, *, timeout: float | None = None) -> ServerInfo:
        """Describes the server's model, drafter and arithmetic."""
        request = pb.GetServerInfoRequest()
        call = self._service().GetServerInfo(request, timeout=encode_timeout(timeout))
        return decode_info(await _answer(call, self._address))

    async def aclose(self) -> None:
        """Disconnects. Calls in flight, and later ones, raise `RequestCancelledError`."""
        self._closed = True
        if self._channel is not None:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _service(self) -> "GenerationServiceAsyncStub":
        if self._closed:
            raise RequestCancelledError("the client is closed")
        # A channel binds to the current loop, and the constructor may run before there is one.
        if self._channel is None:
            self._channel = grpc.aio.insecure_channel(self._address, self._options)
        return GenerationServiceStub(self._channel)


async def _answer(call: Awaitable[_Response], address: str) -> _Response:
    try:
        return await call
    except grpc.RpcError as error:
        raise from_rpc_error(error, address) from None
    except asyncio.CancelledError:
        # gRPC raises this for a cancelled call too, though nobody cancelled the waiting task.
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        raise RequestCancelledError("the request was cancelled") from None
