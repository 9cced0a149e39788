"""The blocking client."""

import queue
from collections.abc import Iterable
from typing import Self, TypeVar, Unpack

import grpc

from truedraft._batch import Batch, BatchRequests
from truedraft._channel import RootCertificates, checked_settings
from truedraft._connection import Connection
from truedraft._errors import TruedraftError, from_rpc_error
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
from truedraft._stream import Stream
from truedraft.v1 import generation_pb2 as pb

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


class Client:
    """A connection to a server. Threads may share it.

    Every `timeout` is in seconds for the whole call, queueing and retries included. By default
    there is no limit.

    Args:
        address: HOST:PORT.
        api_key: By default TRUEDRAFT_API_KEY from the environment. "" sends none.
        tls: Encrypts, and checks the server's certificate.
        root_certificates: The authorities to trust, as a PEM file's path or bytes. Implies `tls`.
        max_retries: How often to send a call again when the queue is full or the server is
            unavailable.
        resume_timeout: How many seconds a stream that has lost its server waits for one, to go on
            with the same answer. 0 turns that off.
        allow_insecure_key: Sends the key without TLS even beyond loopback. By default, only if
            TRUEDRAFT_ALLOW_INSECURE_KEY is 1.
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
        self._connection = Connection(settings)
        self._stub = self._connection.stub

    def generate(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion:
        """Generates a whole answer from exactly one of `prompt`, `messages` and `token_ids`.

        `prompt` is raw text, to which no chat template is applied. `Options` has the keywords.
        """
        request = encode_request("generate", prompt, options)
        return decode_response(request, self._call(self._stub.Generate, request, timeout))

    def stream(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Stream:
        """Starts what `generate` does. The server's errors are raised by iteration."""
        request = encode_request("stream", prompt, options)
        return Stream(self._connection, request, self._connection.attempts(timeout))

    def generate_batch(
        self, requests: BatchRequests, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[Completion | TruedraftError]:
        """Runs requests together, and returns each one's answer or error, in order.

        A request is a raw prompt, or a dict of `generate`'s arguments that overrides `options`.
        A `KeyboardInterrupt` has the list so far as its `results`.
        """
        batch = Batch(requests, options)
        attempts = self._connection.attempts(timeout)
        with batch.keeping_results():
            while batch.pending:
                self._attempt(batch, attempts)
                error = batch.mendable_error()
                if error is None or not self._connection.back_off(error, attempts):
                    break
        return batch.results()

    def tokenize(
        self,
        prompt: str | None = None,
        *,
        add_special_tokens: bool = True,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> tuple[int, ...]:
        """The tokens that `generate` would give the model for `prompt` or `messages`."""
        request = encode_tokenize(prompt, add_special_tokens, options)
        return tuple(self._call(self._stub.Tokenize, request, timeout).token_ids)

    def detokenize(
        self,
        token_ids: Iterable[int],
        *,
        skip_special_tokens: bool = True,
        timeout: float | None = None,
    ) -> str:
        """The text of the tokens."""
        request = encode_detokenize(token_ids, skip_special_tokens)
        return self._call(self._stub.Detokenize, request, timeout).text

    def abort(self, request_id: str, *, timeout: float | None = None) -> bool:
        """Ends a request with the reason `abort`. Returns whether the server had it open."""
        # Never retried: a second try could end a later request of the same name.
        once = Attempts(0, timeout)
        return self._connection.call(self._stub.Abort, encode_abort(request_id), once).found

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """Describes the server's model, drafter and arithmetic."""
        return decode_info(self._call(self._stub.GetServerInfo, pb.GetServerInfoRequest(), timeout))

    def close(self) -> None:
        """Disconnects. Calls in flight, and later ones, raise `RequestCancelledError`."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _attempt(self, batch: Batch, attempts: Attempts) -> None:
        calls: dict[int, grpc.Future[pb.GenerateResponse]] = {}
        ended: queue.SimpleQueue[int] = queue.SimpleQueue()

        def settle(index: int) -> None:
            try:
                batch.settle(index, calls[index].result())
            except grpc.RpcError as failure:
                batch.settle(index, from_rpc_error(failure, self._connection.settings.address))
            del calls[index]  # Only now, or an interrupt could come between and lose the answer.

        try:
            for index, request in batch.pending.items():
                calls[index] = self._connection.send(self._stub.Generate.future, request, attempts)
                calls[index].add_done_callback(lambda _, index=index: ended.put(index))  # type: ignore[misc]
            while calls:
                settle(ended.get())
        finally:
            for index, call in list(calls.items()):
                if not call.cancel() and index in batch.pending:  # It has ended.
                    settle(index)

    def _call(
        self,
        method: "grpc.UnaryUnaryMultiCallable[_Request, _Response]",
        request: _Request,
        timeout: float | None,
    ) -> _Response:
        return self._connection.call(method, request, self._connection.attempts(timeout))
