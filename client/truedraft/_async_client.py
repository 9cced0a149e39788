"""The asyncio client and its streams. They mirror the blocking ones in `_client`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import grpc

from truedraft._batch import Batch, BatchRequests, BatchResults
from truedraft._channel import BaseClient, ChannelSettings
from truedraft._errors import RequestCancelledError, TruedraftError, from_rpc_error
from truedraft._options import ChatOptions, Options
from truedraft._requests import encode_abort, encode_detokenize, encode_request, encode_tokenize
from truedraft._responses import decode_info, decode_response
from truedraft._results import Chunk, Completion, ServerInfo
from truedraft._retries import Attempts, OnPrefill, StreamState
from truedraft.v1 import generation_pb2 as pb
from truedraft.v1.generation_pb2_grpc import GenerationServiceStub

if TYPE_CHECKING:
    from truedraft.v1.generation_pb2_grpc import GenerationServiceAsyncStub


_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


class _Connection:
    """The channel, which a client shares with its streams."""

    def __init__(self, settings: ChannelSettings) -> None:
        self.settings = settings
        self._channel: grpc.aio.Channel | None = None
        self._closed = asyncio.Event()

    @property
    def stub(self) -> "GenerationServiceAsyncStub":
        self._check_open()
        # A channel binds to the current loop, and the constructor may run before there is one.
        if self._channel is None:
            address, options = self.settings.address, self.settings.options
            self._channel = (
                grpc.aio.insecure_channel(address, options)
                if self.settings.credentials is None
                else grpc.aio.secure_channel(address, self.settings.credentials, options)
            )
        return GenerationServiceStub(self._channel)

    def send(
        self,
        method: Callable[..., _Response],
        request: object,
        attempts: Attempts,
        *metadata: tuple[str, str],
    ) -> _Response:
        self._check_open()
        metadata += self.settings.metadata
        return method(request, timeout=attempts.seconds_left(), metadata=metadata)

    async def call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[_Request, _Response]",
        request: _Request,
        timeout: float | None,
        retry: bool = True,
    ) -> _Response:
        attempts = Attempts(self.settings.max_retries if retry else 0, timeout)
        while True:
            try:
                return await _response_of(
                    self.send(method, request, attempts), self.settings.address
                )
            except TruedraftError as error:
                if not await self.back_off(error, attempts):
                    raise

    async def back_off(
        self, error: TruedraftError, attempts: Attempts, *events: asyncio.Event
    ) -> bool:
        """Whether to try again. If so, first waits for the pause, for `aclose` or for `events`."""
        if (pause := attempts.pause_after(error)) is None:
            return False
        waits = [asyncio.create_task(event.wait()) for event in (self._closed, *events)]
        try:
            await asyncio.wait(waits, timeout=pause, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        return True

    async def aclose(self) -> None:
        self._closed.set()
        if self._channel is not None:
            await self._channel.close()

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise RequestCancelledError("the client is closed")


async def _response_of(call: Awaitable[_Response], address: str) -> _Response:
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


class AsyncStream:
    """An async iterator over an answer's chunks. Closing or dropping it cancels the request."""

    _call: "grpc.aio.UnaryStreamCall[Any, pb.GenerateStreamResponse] | None" = None

    def __init__(self, connection: _Connection, state: StreamState) -> None:
        self._connection = connection
        self._state = state
        self._closed = asyncio.Event()
        self._start()

    @property
    def request_id(self) -> str:
        """What `AsyncClient.abort` takes. It is known before the first chunk."""
        return self._state.request_id

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        while self._call is not None and not self._closed.is_set():
            try:
                response = await _response_of(self._call.read(), self._connection.settings.address)
            except TruedraftError as cause:
                error = self._state.on_failure(cause, await self._call.initial_metadata())
            else:
                if not isinstance(response, pb.GenerateStreamResponse):
                    break  # gRPC's EOF.
                if chunk := self._state.decode(response):
                    return chunk
                continue
            if error is None:
                break
            again = await self._connection.back_off(error, self._state.attempts, self._closed)
            if self._closed.is_set():
                break
            if not again:
                raise error
            self._start()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Cancels the request, if it is still running, and ends iteration in any task."""
        self._closed.set()
        self._cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        self._cancel()

    def _start(self) -> None:
        method, state = self._connection.stub.GenerateStream, self._state
        request = state.next_request()
        self._call = self._connection.send(method, request, state.attempts, *state.metadata)

    def _cancel(self) -> None:
        if self._call is not None:
            self._call.cancel()


class AsyncClient(BaseClient):
    """`Client` for asyncio, with the same arguments. It belongs to the loop of its first call.

    Cancelling a task cancels the request that it awaits.
    """

    def _connect(self, settings: ChannelSettings) -> None:
        self._connection = _Connection(settings)

    async def generate(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion:
        """Generates a whole answer from exactly one of `prompt`, `messages` and `token_ids`."""
        request = encode_request("generate", prompt, options)
        response = await self._connection.call(self._stub.Generate, request, timeout)
        return decode_response(response)

    def stream(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        on_prefill: OnPrefill | None = None,
        **options: Unpack[Options],
    ) -> AsyncStream:
        """Starts what `generate` does. The server's errors are raised by iteration.

        Iteration calls `on_prefill` after each round that leaves part of the prompt to prefill.
        """
        request = encode_request("stream", prompt, options)
        state = StreamState(request, self._connection.settings, timeout, on_prefill)
        return AsyncStream(self._connection, state)

    async def generate_batch(
        self,
        requests: BatchRequests,
        *,
        timeout: float | None = None,
        progress: bool | None = None,
        **options: Unpack[Options],
    ) -> BatchResults:
        """Runs any number of requests, and returns each one's answer or error, in order.

        A `CancelledError` has the list so far as its `results`.
        """
        connection = self._connection
        attempts = Attempts(connection.settings.max_retries, timeout)
        batch = Batch(requests, options, attempts, False if progress is None else progress)
        with batch.running():
            await self._attempt(batch)
            while (error := batch.retryable_error()) and await connection.back_off(error, attempts):
                batch.begin_again()
                await self._attempt(batch)
        return batch.results

    async def tokenize(
        self,
        prompt: str | None = None,
        *,
        add_special_tokens: bool = True,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> tuple[int, ...]:
        """The tokens that `generate` would give the model for `prompt` or `messages`."""
        request = encode_tokenize(prompt, add_special_tokens, options)
        return tuple((await self._connection.call(self._stub.Tokenize, request, timeout)).token_ids)

    async def detokenize(
        self,
        token_ids: Iterable[int],
        *,
        skip_special_tokens: bool = True,
        timeout: float | None = None,
    ) -> str:
        """The text of the tokens."""
        request = encode_detokenize(token_ids, skip_special_tokens)
        return (await self._connection.call(self._stub.Detokenize, request, timeout)).text

    async def abort(self, request_id: str, *, timeout: float | None = None) -> bool:
        """Ends a request with the reason `abort`. Returns whether the server had it open."""
        request = encode_abort(request_id)
        return (await self._connection.call(self._stub.Abort, request, timeout, retry=False)).found

    async def info(self, *, timeout: float | None = None) -> ServerInfo:
        """Describes the server's model, drafter and arithmetic."""
        request = pb.GetServerInfoRequest()
        return decode_info(await self._connection.call(self._stub.GetServerInfo, request, timeout))

    async def aclose(self) -> None:
        """Disconnects. Calls in flight, and later ones, raise `RequestCancelledError`."""
        await self._connection.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    @property
    def _stub(self) -> "GenerationServiceAsyncStub":
        return self._connection.stub

    async def _attempt(self, batch: Batch) -> None:
        tasks: set[asyncio.Task[None]] = set()
        ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()

        async def ask(index: int, request: pb.GenerateRequest) -> None:
            try:
                call = self._connection.send(self._stub.Generate, request, batch.attempts)
                batch.settle(index, await _response_of(call, self._connection.settings.address))
            except TruedraftError as error:
                # Its traceback would keep the whole request in memory.
                batch.settle(index, type(error)(*error.args))

        try:
            while True:
                for index, request in batch.to_send():
                    tasks.add(task := asyncio.create_task(ask(index, request)))
                    task.add_done_callback(ended.put_nowait)
                if not tasks:
                    return
                tasks.remove(task := await ended.get())
                task.result()
                batch.bar.redraw()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
