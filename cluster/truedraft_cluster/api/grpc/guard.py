"""What surrounds every gRPC method: who may call, how long they may take, and how it fails.

Every method is run as a stream both ways. Otherwise gRPC would itself read the request and send the
response, with no bound on time or on how many it holds at once.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health

from truedraft_cluster.api.auth import Access
from truedraft_cluster.api.grpc.responses import GrpcError, status_of
from truedraft_cluster.api.listeners import hang_up_on
from truedraft_cluster.frontend.memory import Account
from truedraft_cluster.frontend.state import ServerState
from truedraft_cluster.protocol import errors, limits

_READS_AT_ONCE = 8
_MAX_WAITING_READS = 2048
# The standard services are health and reflection.
_MAX_STANDARD_STREAMS = 1024
_STANDARD_READS_AT_ONCE = 4
_STANDARD_REQUEST_BYTES = 2**16
# A call takes about this much in gRPC's core, with what it has read ahead.
_CALL_BYTES = 2**17
# gRPC shows no progress within a write, so its timeout grows with its size, at this rate.
_SLOWEST_READER_RATE = 2**17
# How often a stream is checked for silence, which can then last for twice as long.
_SILENCE_SECONDS = 10.0

_Context = grpc.aio.ServicerContext[Any, Any]
_T = TypeVar("_T")


class _Reads:
    """A request's size shows only once it has all come, so only a few are read at once.

    The newest goes first, so that many stalled calls cannot keep a later one waiting.
    """

    def __init__(self, at_once: int) -> None:
        self._at_once = at_once
        self._reading: dict[Account, float] = {}
        self._waiting: dict[Account, asyncio.Event] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def read(self, account: Account, context: _Context) -> object:
        if len(self._waiting) >= _MAX_WAITING_READS:
            _evict_oldest(self._waiting)
        turn = self._waiting[account] = asyncio.Event()
        try:
            self._advance()
            await turn.wait()
            return await _shielded(context.read())
        finally:
            self._waiting.pop(account, None)
            self._reading.pop(account, None)
            self._advance()

    def _advance(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self._waiting:
            if len(self._reading) >= self._at_once:
                left = min(self._reading.values()) + limits.STALL_SECONDS - time.monotonic()
                if left > 0:
                    self._timer = asyncio.get_running_loop().call_later(left, self._advance)
                    return
                _evict_oldest(self._reading)
            account, turn = self._waiting.popitem()
            self._reading[account] = time.monotonic()
            turn.set()


def _evict_oldest(calls: dict[Account, Any]) -> None:
    oldest = next(iter(calls))
    del calls[oldest]
    oldest.cut(errors.OverloadedError("too many requests are arriving at once"))


def _shielded(operation: Coroutine[Any, Any, _T]) -> Awaitable[_T]:
    """Never cancels the operation, because gRPC's core uses its buffers until it ends."""
    return asyncio.shield(_quiet_task(operation))


def _quiet_task(operation: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """A task whose failure is not logged if nobody awaits it."""
    task = asyncio.create_task(operation)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task


class Call:
    """What a method has in place of gRPC's context."""

    def __init__(
        self,
        context: _Context,
        metadata: dict[str, str],
        account: Account,
        reads: _Reads,
        log: Callable[[errors.RequestError], None],
    ) -> None:
        self.account = account
        self.metadata = metadata
        self.log_refusal = log
        self.unsent_bytes = 0
        self._context = context
        self._reads = reads
        self._started = False
        self._writing = asyncio.Lock()
        self._has_written = False

    async def read(self) -> bytes | None:
        with self.account.waiting(limits.GRPC_UPLOAD_SECONDS, "the request stopped arriving"):
            wire = await self._reads.read(self.account, self._context)
        return wire if isinstance(wire, bytes) else None

    async def request(self) -> bytes:
        """Reads the call's one request, and counts it as an upload."""
        try:
            wire = await self.read()
        except asyncio.CancelledError:
            # gRPC's core refuses a request that is too large by cancelling its call.
            if self.account.is_open:
                self.log_refusal(_no_request())
            raise
        if wire is None:
            raise _no_request()
        self.account.take(self.account.memory.uploads, len(wire))
        return wire

    async def start(self, metadata: tuple[tuple[str, str], ...] = ()) -> None:
        if not self._started:
            self._started = True
            await self._context.send_initial_metadata(metadata)

    async def write(self, wire: bytes) -> None:
        async with self._writing:
            await self.start()
            size = self.unsent_bytes = _CALL_BYTES + len(wire)
            self.account.hold_output(size)
            seconds = limits.READER_SECONDS * (1 + len(wire) / (60 * _SLOWEST_READER_RATE))
            with self.account.sending(seconds):
                await _shielded(self._context.write(wire))
            self.account.hold_output(-size)
            self.unsent_bytes, self._has_written = 0, True

    @contextmanager
    def filling_silences(self, wire: bytes) -> Iterator[None]:
        """Writes `wire` whenever the block is silent, since pings do not pass through a proxy."""

        async def fill() -> None:
            while True:
                self._has_written = False
                await asyncio.sleep(_SILENCE_SECONDS)
                if not (self._has_written or self._writing.locked()):
                    await self.write(wire)

        filling = _quiet_task(fill())  # Whatever fails one of its writes ends the call too.
        try:
            yield
        finally:
            filling.cancel()


def _no_request() -> errors.InvalidRequestError:
    message = "the request was over the size limit, or did not arrive whole"
    return errors.InvalidRequestError(message, loggable=message)


Method = Callable[[Call], Awaitable[None]]


class Guard(grpc.aio.ServerInterceptor):
    """Refuses a call before reading its request."""

    def __init__(self, state: ServerState, access: Access, methods: dict[str, Method]) -> None:
        self.port = 0
        self._state = state
        self._access = access
        self._methods = methods
        self._reads = _Reads(_READS_AT_ONCE)
        # Anyone may call the health service, so its reads must not crowd out the others.
        self._standard_reads = _Reads(_STANDARD_READS_AT_ONCE)
        self._standard_streams = 0

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        name = handler_call_details.method
        method = self._methods.get(name)
        if method is None and (handler := await continuation(handler_call_details)):
            method = partial(self._run_standard, handler)

        async def handle(requests: object, context: _Context) -> None:
            await self._serve(name, method, context)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _serve(self, name: str, method: Method | None, context: _Context) -> None:
        route = name.rpartition("/")[2] if method else "a gRPC call"

        def log(error: errors.RequestError) -> None:
            self._state.refusals.write(route, status_of(error).name, error)

        unsent_bytes = 0
        try:
            metadata = {key: str(value) for key, value in context.invocation_metadata() or ()}
            is_probe = name.startswith(f"/{health.SERVICE_NAME}/")
            account = Account(self._state.memory, self._access.admit(metadata, is_probe))
            if method is None:
                raise GrpcError(grpc.StatusCode.UNIMPLEMENTED, "there is no such method")
            reads = self._reads if name in self._methods else self._standard_reads
            call = Call(context, metadata, account, reads, log)
            try:
                async with account:
                    await method(call)
                return
            finally:
                unsent_bytes = call.unsent_bytes
        except grpc.aio.BaseError:  # The client has left, or the server has stopped.
            raise
        except Exception as error:
            failure = errors.as_request_error(error)
            log(failure)
            status, message = status_of(failure), str(failure)
        # The status goes out behind what the client has not read, which gRPC holds until then.
        with suppress(errors.RequestError):
            async with Account(self._state.memory) as account:
                account.hold_output(unsent_bytes)
                with account.sending(limits.SLOW_READER_SECONDS):
                    await _shielded(context.abort(status, message))
        await asyncio.to_thread(hang_up_on, context.peer(), self.port)
        raise asyncio.CancelledError

    async def _run_standard(self, handler: Any, call: Call) -> None:
        """Runs a method of the health service or of reflection."""
        context = _StandardContext(call, handler)
        if not handler.response_streaming:
            await context.write(await handler.unary_unary(await anext(context.requests()), context))
            return
        if self._standard_streams >= _MAX_STANDARD_STREAMS:
            raise errors.OverloadedError("too many health watches and reflection calls are open")
        self._standard_streams += 1
        try:
            if handler.request_streaming:
                async for response in handler.stream_stream(context.requests(), context):
                    await context.write(response)
            else:
                await handler.unary_stream(await anext(context.requests()), context)
        finally:
            self._standard_streams -= 1


class _StandardContext:
    """As much of gRPC's context as the health service and reflection use."""

    def __init__(self, call: Call, handler: Any) -> None:
        self._call = call
        self._handler = handler

    async def requests(self) -> AsyncIterator[object]:
        while (wire := await self._call.read()) is not None:
            if len(wire) > _STANDARD_REQUEST_BYTES:
                raise _no_request()
            try:
                yield self._handler.request_deserializer(wire)
            except DecodeError:
                raise errors.InvalidRequestError("the request is malformed") from None
        if not self._handler.request_streaming:
            raise _no_request()

    async def write(self, response: object) -> None:
        await self._call.write(self._handler.response_serializer(response))

    async def abort(self, status: grpc.StatusCode) -> None:
        raise GrpcError(status, "there is no such service")
