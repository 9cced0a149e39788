"""The asyncio client."""

import asyncio
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self, TypeVar, Unpack

import grpc

from truedraft._async_connection import AsyncConnection, answer
from truedraft._async_stream import AsyncStream
from truedraft._batch import Batch, BatchRequests
from truedraft._channel import RootCertificates, checked_settings
from truedraft._errors import TruedraftError
from truedraft._options import ChatOptions, Options
from truedraft._requests import (
    encode_abort,
    encode_detokenize,
    encode_request,
    encode_tokenize,
)
from truedraft._responses import decode_info, decode_response
from truedraft._results import Completion, ServerInfo
from truedraft._retries import DEFAULT_MAX_RETRIES, DEFAULT_RESUME_SECONDS, Attempts
from truedraft.v1 import generation_pb2 as pb

if TYPE_CHECKING:
    pass

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


class AsyncClient:
    """`Client` for asyncio, with the same arguments. It belongs to the loop of its first call.

    Cancelling a task cancels the request that it awaits.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        api_key: str | None = None,
        tls: bool = False,
        root_certificates: RootCertificates | None = None,
        max_retries: int = DEFAULT_MAX_RETRIES,
        resume_timeout: float = DEFAULT_RESUME_SECONDS,
        allow_insecure_key: bool | None = None,
    ) -> None:
        settings = checked_settings(
            address,
            api_key,
            tls,
            root_certificates,
            max_retries,
            resume_timeout,
            allow_insecure_key,
        )
        self._connection = AsyncConnection(settings)

    async def generate(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion:
        """Generates a whole answer from exactly one of `prompt`, `messages` and `token_ids`."""
        request = encode_request("generate", prompt, options)
        response = await self._call(self._connection.stub.Generate, request, timeout)
        return decode_response(request, response)

    def stream(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncStream:
        """Starts what `generate` does. The server's errors are raised by iteration."""
        request = encode_request("stream", prompt, options)
        return AsyncStream(self._connection, request, self._connection.attempts(timeout))

    async def generate_batch(
        self, requests: BatchRequests, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[Completion | TruedraftError]:
        """Runs requests together, and returns each one's answer or error, in order.

        A `CancelledError` has the list so far as its `results`.
        """
        batch = Batch(requests, options)
        connection = self._connection
        attempts = connection.attempts(timeout)

        async def ask(index: int, request: pb.GenerateRequest) -> None:
            try:
                call = connection.send(stub.Generate, request, attempts)
                batch.settle(index, await answer(call, connection.settings.address))
            except TruedraftError as error:
                batch.settle(index, error)

        with batch.keeping_results():
            stub = connection.stub
            while batch.pending:
                await asyncio.gather(*(ask(*each) for each in batch.pending.items()))
                error = batch.mendable_error()
                if error is None or not await connection.back_off(error, attempts):
                    break
        return batch.results()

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
        return tuple((await self._call(self._connection.stub.Tokenize, request, timeout)).token_ids)

    async def detokenize(
        self,
        token_ids: Iterable[int],
        *,
        skip_special_tokens: bool = True,
        timeout: float | None = None,
    ) -> str:
        """The text of the tokens."""
        request = encode_detokenize(token_ids, skip_special_tokens)
        return (await self._call(self._connection.stub.Detokenize, request, timeout)).text

    async def abort(self, request_id: str, *, timeout: float | None = None) -> bool:
        """Ends a request with the reason `abort`. Returns whether the server had it open."""
        request, once = encode_abort(request_id), Attempts(0, timeout)
        return (await self._connection.call(self._connection.stub.Abort, request, once)).found

    async def info(self, *, timeout: float | None = None) -> ServerInfo:
        """Describes the server's model, drafter and arithmetic."""
        request = pb.GetServerInfoRequest()
        return decode_info(await self._call(self._connection.stub.GetServerInfo, request, timeout))

    async def aclose(self) -> None:
        """Disconnects. Calls in flight, and later ones, raise `RequestCancelledError`."""
        await self._connection.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[_Request, _Response]",
        request: _Request,
        timeout: float | None,
    ) -> _Response:
        return await self._connection.call(method, request, self._connection.attempts(timeout))
