"""The blocking client."""

from collections.abc import Iterable
from typing import Self

import grpc

from truedraft._channel import channel_options
from truedraft._errors import RequestCancelledError, from_rpc_error
from truedraft._requests import Messages, encode_options, encode_prompt, encode_timeout
from truedraft._responses import StreamDecoder, decode_completion, decode_info
from truedraft._results import Chunk, Completion, ServerInfo
from truedraft.v1 import generation_pb2 as pb
from truedraft.v1.generation_pb2_grpc import GenerationServiceStub


class Stream:
    """An iterator over an answer's chunks. Closing or dropping it cancels the request."""

    def __init__(self, call: "grpc._CallIterator[pb.GenerateStreamResponse]", address: str) -> None:
        self._call = call
        self._address = address
        self._decoder = StreamDecoder()
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        if self._closed:
            raise StopIteration
        try:
            return self._decoder.decode(next(self._call))
        except grpc.RpcError as error:
            if self._closed:
                raise StopIteration from None
            raise from_rpc_error(error, self._address) from None

    def close(self) -> None:
        """Cancels the request, if it is still running, and ends iteration on any thread."""
        self._closed = True
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class Client:
    """A connection to the server at `address`, which is HOST:PORT. Threads may share it."""

    def __init__(self, address: str = "127.0.0.1:50051") -> None:
        self._address = address
        self._channel = grpc.insecure_channel(address, channel_options(address))
        self._stub: GenerationServiceStub | None = GenerationServiceStub(self._channel)

    def generate(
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
        """Generates a whole answer from exactly one of `prompt`, `messages` and `token_ids`.

        Args:
            prompt: Raw text. No chat template is applied.
            messages: Dicts with `role` and `content`, rendered by the model's chat template.
            token_ids: Tokens, used exactly as given.
            max_tokens: By default the checkpoint's limit, or else the rest of the context.
            temperature: 0 is greedy. By default the checkpoint's.
            seed: Fixes the sampling noise. By default the server draws one, and reports it.
            ignore_eos: Goes on past end-of-sequence tokens.
            trace: Reports each position's logits digest and top two logits.
            timeout: Seconds for the whole call, queueing included. By default there is no limit.
        """
        request = pb.GenerateRequest(
            prompt=encode_prompt(prompt, messages, token_ids),
            options=encode_options(max_tokens, temperature, seed, ignore_eos, trace),
        )
        try:
            response = self._service().Generate(request, timeout=encode_timeout(timeout))
        except grpc.RpcError as error:
            raise from_rpc_error(error, self._address) from None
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
    ) -> Stream:
        """Starts what `generate` does. The server's errors are raised by iteration."""
        request = pb.GenerateStreamRequest(
            prompt=encode_prompt(prompt, messages, token_ids),
            options=encode_options(max_tokens, temperature, seed, ignore_eos, trace),
        )
        call = self._service().GenerateStream(request, timeout=encode_timeout(timeout))
        return Stream(call, self._address)

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """Describes the server's model, drafter and arithmetic."""
        request = pb.GetServerInfoRequest()
        try:
            response = self._service().GetServerInfo(request, timeout=encode_timeout(timeout))
        except grpc.RpcError as error:
            raise from_rpc_error(error, self._address) from None
        return decode_info(response)

    def close(self) -> None:
        """Disconnects. Calls in flight, and later ones, raise `RequestCancelledError`."""
        self._stub = None
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _service(self) -> GenerationServiceStub:
        if self._stub is None:
            raise RequestCancelledError("the client is closed")
        return self._stub
