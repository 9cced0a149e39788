"""The blocking client and its streams."""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Self, TypeVar, Unpack

import grpc

from truedraft._batch import Batch, BatchRequests, BatchResults
from truedraft._channel import SIGNAL_POLL_SECONDS, BaseClient, ChannelSettings
from truedraft._errors import RequestCancelledError, TruedraftError, from_rpc_error
from truedraft._options import ChatOptions, Options
from truedraft._requests import encode_abort, encode_detokenize, encode_request, encode_tokenize
from truedraft._responses import decode_info, decode_response
from truedraft._results import Chunk, Completion, ServerInfo
from truedraft._retries import Attempts, OnPrefill, StreamState
from truedraft.v1 import generation_pb2 as pb
from truedraft.v1.generation_pb2_grpc import GenerationServiceStub

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


def _beyond_signals(start: Callable[[], _Response]) -> _Response:
    """Starts a call off the main thread, the only one in which a signal's handler can raise.

    An exception in the middle of gRPC's start leaves a call that nobody polls, and closing the
    channel would then wait for it for ever. If this wait is cut short, the call is dropped, which
    cancels it.
    """
    if threading.current_thread() is not threading.main_thread():
        return start()
    started: Future[_Response] = Future()

    def run() -> None:
        try:
            started.set_result(start())
        except Exception as error:
            started.set_exception(error)

    threading.Thread(target=run, name="truedraft-call", daemon=True).start()
    return started.result()


def _result_of(call: "grpc.Future[_Response]") -> _Response:
    try:
        return call.result()
    finally:
        call.cancel()


class _Connection:
    """The channel, which a client shares with its streams."""

    def __init__(self, settings: ChannelSettings) -> None:
        self.settings = settings
        self._channel = (
            grpc.insecure_channel(settings.address, settings.options)
            if settings.credentials is None
            else grpc.secure_channel(settings.address, settings.credentials, settings.options)
        )
        self.stub = GenerationServiceStub(self._channel)
        self._closed = False
        self._closing = threading.Condition()

    def send(
        self,
        method: Callable[..., _Response],
        request: object,
        attempts: Attempts,
        *metadata: tuple[str, str],
    ) -> _Response:
        """Starts a call. `method` must not wait for its answer."""
        metadata += self.settings.metadata
        start = partial(method, request, timeout=attempts.seconds_left(), metadata=metadata)
        try:
            return _beyond_signals(start)
        except ValueError:
            # gRPC raises this for a closed channel.
            if self._closed:
                raise RequestCancelledError("the client is closed") from None
            raise

    def call(
        self,
        method: "grpc.UnaryUnaryMultiCallable[_Request, _Response]",
        request: _Request,
        timeout: float | None,
        retry: bool = True,
    ) -> _Response:
        attempts = Attempts(self.settings.max_retries if retry else 0, timeout)
        while True:
            try:
                return _result_of(self.send(method.future, request, attempts))
            except grpc.RpcError as failure:
                error = from_rpc_error(failure, self.settings.address)
            if not self.back_off(error, attempts):
                raise error

    def back_off(
        self, error: TruedraftError, attempts: Attempts, ended: Callable[[], bool] = lambda: False
    ) -> bool:
        """Whether to try again. If so, first waits for the pause, for `close` or for `ended`."""
        if (pause := attempts.pause_after(error)) is None:
            return False
        with self._closing:
            self._closing.wait_for(lambda: self._closed or ended(), pause)
        return True

    def wake(self) -> None:
        with self._closing:
            self._closing.notify_all()

    def close(self) -> None:
        self._closed = True
        self._channel.close()
        self.wake()


class Stream:
    """An iterator over an answer's chunks. Closing or dropping it cancels the request."""

    _call: "grpc._CallIterator[pb.GenerateStreamResponse] | None" = None

    def __init__(self, connection: _Connection, state: StreamState) -> None:
        self._connection = connection
        self._state = state
        self._closed = False
        self._start()

    @property
    def request_id(self) -> str:
        """What `Client.abort` takes. It is known before the first chunk."""
        return self._state.request_id

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        while self._call is not None and not self._closed:
            call = self._call
            try:
                response = next(call)
            except grpc.RpcError as failure:
                cause = from_rpc_error(failure, self._connection.settings.address)
            except KeyboardInterrupt:
                # A notebook keeps the traceback, which must not keep a dropped stream running.
                del self
                raise
            else:
                if chunk := self._state.decode(response):
                    return chunk
                continue
            if (error := self._state.on_failure(cause, call.initial_metadata())) is None:
                break
            again = self._connection.back_off(error, self._state.attempts, lambda: self._closed)
            if self._closed:
                break
            if not again:
                raise error
            self._start()
        raise StopIteration

    def close(self) -> None:
        """Cancels the request, if it is still running, and ends iteration on any thread."""
        self._closed = True
        self._cancel()
        self._connection.wake()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._cancel()

    def _start(self) -> None:
        method, state = self._connection.stub.GenerateStream, self._state
        request = state.next_request()
        self._call = self._connection.send(method, request, state.attempts, *state.metadata)
        # Another thread may have closed the stream, and cancelled only the call before this one.
        if self._closed:
            self._cancel()

    def _cancel(self) -> None:
        if self._call is not None:
            self._call.cancel()


class Client(BaseClient):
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

    _shows_progress = False

    def _connect(self, settings: ChannelSettings) -> None:
        self._connection = _Connection(settings)
        self._stub = self._connection.stub

    def generate(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion:
        """Generates a whole answer from exactly one of `prompt`, `messages` and `token_ids`.

        `prompt` is raw text, to which no chat template is applied. `Options` has the keywords.
        """
        request = encode_request("generate", prompt, options)
        return decode_response(self._connection.call(self._stub.Generate, request, timeout))

    def stream(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        on_prefill: OnPrefill | None = None,
        **options: Unpack[Options],
    ) -> Stream:
        """Starts what `generate` does. The server's errors are raised by iteration.

        Iteration calls `on_prefill` after each round that leaves part of the prompt to prefill.
        """
        request = encode_request("stream", prompt, options)
        state = StreamState(request, self._connection.settings, timeout, on_prefill)
        return Stream(self._connection, state)

    def generate_batch(
        self,
        requests: BatchRequests,
        *,
        timeout: float | None = None,
        progress: bool | None = None,
        **options: Unpack[Options],
    ) -> BatchResults:
        """Runs any number of requests, and returns each one's answer or error, in order.

        A request is a raw prompt, or a dict of `generate`'s arguments that overrides `options`.
        `progress` shows a bar on a terminal or in a notebook, as only an `LLM` does by default.
        A `KeyboardInterrupt` has the list so far as its `results`.
        """
        attempts = Attempts(self._connection.settings.max_retries, timeout)
        progress = self._shows_progress if progress is None else progress
        batch = Batch(requests, options, attempts, progress)
        with batch.running():
            self._attempt(batch)
            while (error := batch.retryable_error()) and self._connection.back_off(error, attempts):
                batch.begin_again()
                self._attempt(batch)
        return batch.results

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
        return tuple(self._connection.call(self._stub.Tokenize, request, timeout).token_ids)

    def detokenize(
        self,
        token_ids: Iterable[int],
        *,
        skip_special_tokens: bool = True,
        timeout: float | None = None,
    ) -> str:
        """The text of the tokens."""
        request = encode_detokenize(token_ids, skip_special_tokens)
        return self._connection.call(self._stub.Detokenize, request, timeout).text

    def abort(self, request_id: str, *, timeout: float | None = None) -> bool:
        """Ends a request with the reason `abort`. Returns whether the server had it open."""
        # Never retried: a second try could end a later request of the same name.
        request = encode_abort(request_id)
        return self._connection.call(self._stub.Abort, request, timeout, retry=False).found

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """Describes the server's model, drafter and arithmetic."""
        request = pb.GetServerInfoRequest()
        return decode_info(self._connection.call(self._stub.GetServerInfo, request, timeout))

    def close(self) -> None:
        """Disconnects. Calls in flight, and later ones, raise `RequestCancelledError`."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _attempt(self, batch: Batch) -> None:
        calls: dict[int, grpc.Future[pb.GenerateResponse]] = {}
        ended: queue.SimpleQueue[int] = queue.SimpleQueue()

        def start(index: int, request: pb.GenerateRequest) -> None:
            method = self._stub.Generate.future
            try:
                calls[index] = self._connection.send(method, request, batch.attempts)
            except TruedraftError as error:
                batch.settle(index, error)
            else:
                calls[index].add_done_callback(lambda _: ended.put(index))

        def settle(index: int) -> None:
            try:
                batch.settle(index, calls[index].result())
            except grpc.RpcError as failure:
                batch.settle(index, from_rpc_error(failure, self._connection.settings.address))
            del calls[index]  # Deleting it earlier could lose the answer to an interrupt.

        try:
            while True:
                for index, request in batch.to_send():
                    start(index, request)
                if not calls:
                    return
                with suppress(queue.Empty):
                    settle(ended.get(timeout=SIGNAL_POLL_SECONDS))
                batch.bar.redraw()
        finally:
            for index, call in list(calls.items()):
                if not call.cancel():  # It has ended.
                    settle(index)
