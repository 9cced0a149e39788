"""A batch's requests and results, over the attempts that it takes.

Each request is a call of its own. The protocol's `GenerateBatch` answers only when all have
finished, so a timeout, a lost server or Ctrl-C would cost the finished answers too.

An attempt reads and sends requests as room comes free. It stops sending once the server is full or
out of reach, and ends when its calls have ended.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any

from truedraft._errors import (
    AuthenticationError,
    DeadlineExceededError,
    InvalidRequestError,
    RequestCancelledError,
    TruedraftError,
    UnavailableError,
)
from truedraft._options import Options
from truedraft._progress import ProgressBar
from truedraft._requests import encode_options, encode_request
from truedraft._responses import decode_response
from truedraft._results import Completion
from truedraft._retries import Attempts, is_retryable
from truedraft._values import check_keywords, flag, ordered, record
from truedraft.v1 import generation_pb2 as pb

BatchRequests = Iterable[str | Mapping[str, Any]]
BatchResults = list[Completion | TruedraftError]

# What is in flight at once: the choices that a server's queue holds, and a small share of the
# memory that it has for requests. A request that is larger goes by itself.
_MAX_CHOICES = 1024
_MAX_BYTES = 32 * 2**20
_CONNECTION_ERRORS = (
    AuthenticationError,
    DeadlineExceededError,
    RequestCancelledError,
    UnavailableError,
)


class Batch:
    def __init__(
        self,
        requests: BatchRequests,
        shared: Mapping[str, Any],
        attempts: Attempts,
        progress: bool,
    ) -> None:
        check_keywords("generate_batch", shared, Options.__annotations__)
        # Every request reads the shared options, and the first would exhaust an iterator.
        self._shared = {k: list(v) if isinstance(v, Iterator) else v for k, v in shared.items()}
        encode_options(self._shared)
        self.attempts = attempts
        self._unread = iter(ordered("requests", requests))
        self._total = len(requests) if isinstance(requests, Sized) else None
        self._unfinished = RequestCancelledError("the batch was interrupted")
        self.results: BatchResults = []
        """One for each request that has been read."""
        self._unsendable = 0
        self._waiting: deque[tuple[int, pb.GenerateRequest]] = deque()
        self._running: dict[int, pb.GenerateRequest] = {}
        self._refused: dict[int, pb.GenerateRequest] = {}
        """Those that this attempt leaves to the next."""
        self._choices = self._bytes = 0
        self._halted_by: TruedraftError | None = None
        self.bar = ProgressBar(flag("progress", progress), self._total)

    def to_send(self) -> Iterator[tuple[int, pb.GenerateRequest]]:
        """The requests that there is room for now, each with its index."""
        while not self._halted_by and (self._waiting or self._read()):
            index, request = self._waiting[0]
            choices = self._choices + (request.options.n or 1)
            size = self._bytes + request.ByteSize()
            if self._running and (choices > _MAX_CHOICES or size > _MAX_BYTES):
                return
            self._running[index], self._choices, self._bytes = request, choices, size
            yield self._waiting.popleft()

    def settle(self, index: int, outcome: pb.GenerateResponse | TruedraftError) -> None:
        """Takes the outcome of a call. After an interrupt it may be given a second time."""
        result = outcome if isinstance(outcome, TruedraftError) else decode_response(outcome)
        self.results[index] = result
        if (request := self._running.pop(index, None)) is None:
            return
        self._choices -= request.options.n or 1
        self._bytes -= request.ByteSize()
        if isinstance(result, Completion):
            self.attempts.renew()
        elif is_retryable(result) or isinstance(result, _CONNECTION_ERRORS):
            self._halted_by = result
        if is_retryable(result):
            self._refused[index] = request
        else:
            self.bar.count(result)

    def retryable_error(self) -> TruedraftError | None:
        """The error of a request that the attempt has left to the next, if there is one."""
        errors = (self.results[index] for index in self._refused)
        return next((error for error in errors if isinstance(error, TruedraftError)), None)

    def begin_again(self) -> None:
        self._waiting.extendleft(sorted(self._refused.items(), reverse=True))
        self._refused, self._halted_by = {}, None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wraps all the attempts. An exception such as `KeyboardInterrupt` gets the results."""
        try:
            yield
            if self._halted_by:
                self._give_up(self._halted_by)
        except BaseException as error:
            unread = (self._total or 0) - len(self.results)
            error.results = self.results + [self._unfinished] * unread  # type: ignore[attr-defined]
            raise
        finally:
            self.bar.close()

    def _give_up(self, cause: TruedraftError) -> None:
        """Raises if the connection failed every request, since no answer is then lost."""
        for index, _ in self._waiting:
            self.results[index] = cause
        failures = [each for each in self.results if isinstance(each, _CONNECTION_ERRORS)]
        if len(failures) + self._unsendable == len(self.results):
            raise failures[0]
        read = len(self.results)
        self.results.extend(cause for _ in self._unread)
        for _ in range(len(self.results) - read + len(self._waiting) + len(self._refused)):
            self.bar.count(cause)

    def _read(self) -> bool:
        """Makes the next valid request wait, and returns whether there was one."""
        for item in self._unread:
            index = len(self.results)
            self.results.append(self._unfinished)
            try:
                request = _encode_item(f"requests[{index}]", item, self._shared)
            except InvalidRequestError as error:
                # Its traceback would keep the whole request in memory.
                self.results[index] = InvalidRequestError(str(error))
                self._unsendable += 1
                self.bar.count(error)
            else:
                self._waiting.append((index, request))
                return True
        return False


def _encode_item(name: str, item: object, shared: Mapping[str, Any]) -> pb.GenerateRequest:
    own = {"prompt": item} if isinstance(item, str) else item
    given = record(name, own, (), ["prompt", *Options.__annotations__])
    options = {**shared, **{key: value for key, value in given.items() if value is not None}}
    return encode_request("generate_batch", options.pop("prompt", None), options)
