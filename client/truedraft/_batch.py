"""A batch's requests and results, over the attempts that it takes.

Each request is a call of its own. The protocol's `GenerateBatch` answers only when all have
finished, so a timeout, a lost server or Ctrl-C would cost the finished answers too.
"""

from collections.abc import Iterable, Iterator, Mapping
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
from truedraft._requests import check_keywords, each, encode_options, encode_request, record
from truedraft._responses import decode_response
from truedraft._results import Completion
from truedraft._retries import is_retryable
from truedraft.v1 import generation_pb2 as pb

BatchRequests = Iterable[str | Mapping[str, Any]]

# A server's queue holds this many choices.
_MAX_CHOICES = 1024
_CONNECTION_ERRORS = (
    AuthenticationError,
    DeadlineExceededError,
    RequestCancelledError,
    UnavailableError,
)


class Batch:
    def __init__(self, requests: BatchRequests, shared: Mapping[str, Any]) -> None:
        check_keywords("generate_batch", shared, Options.__annotations__)
        # Every request reads the shared options, and the first would exhaust an iterator.
        shared = {k: list(v) if isinstance(v, Iterator) else v for k, v in shared.items()}
        encode_options(shared)
        self.pending: dict[int, pb.GenerateRequest] = {}
        self._results: dict[int, Completion | TruedraftError] = {}
        for index, item in enumerate(each(lambda _, item: item, "requests", requests)):
            try:
                self.pending[index] = _encode_item(f"requests[{index}]", item, shared)
            except InvalidRequestError as error:
                self._results[index] = error
        self._sent = list(self.pending)
        # A request that is over the limit by itself fails alone, at the server.
        counts = [each.options.n or 1 for each in self.pending.values()]
        if (choices := sum(n for n in counts if n <= _MAX_CHOICES)) > _MAX_CHOICES:
            raise InvalidRequestError(f"a batch may have {_MAX_CHOICES} choices, not {choices}")

    def settle(self, index: int, outcome: pb.GenerateResponse | TruedraftError) -> None:
        self._results[index] = (
            outcome if isinstance(outcome, TruedraftError) else decode_response(outcome)
        )
        if not is_retryable(outcome):
            del self.pending[index]

    def retryable_error(self) -> TruedraftError | None:
        """The error of a request that is still pending after an attempt, if there is one."""
        errors = (self._results.get(index) for index in self.pending)
        return next((error for error in errors if isinstance(error, TruedraftError)), None)

    @contextmanager
    def keeping_results(self) -> Iterator[None]:
        """Attaches the results so far to an exception such as `KeyboardInterrupt`."""
        try:
            yield
        except TruedraftError as error:
            self._results.update(dict.fromkeys(self.pending, error))
        except BaseException as error:
            for index in self.pending:
                self._results.setdefault(index, RequestCancelledError("the batch was interrupted"))
            error.results = self._in_order()  # type: ignore[attr-defined]
            raise

    def results(self) -> list[Completion | TruedraftError]:
        """Raises if the connection failed every request, since no answer is then lost."""
        outcomes = [self._results[index] for index in self._sent]
        failures = [each for each in outcomes if isinstance(each, _CONNECTION_ERRORS)]
        if failures and len(failures) == len(outcomes):
            raise failures[0]
        return self._in_order()

    def _in_order(self) -> list[Completion | TruedraftError]:
        return [self._results[index] for index in range(len(self._results))]


def _encode_item(name: str, item: object, shared: Mapping[str, Any]) -> pb.GenerateRequest:
    own = {"prompt": item} if isinstance(item, str) else item
    given = record(name, own, (), ["prompt", *Options.__annotations__])
    options = {**shared, **{key: value for key, value in given.items() if value is not None}}
    return encode_request("generate_batch", options.pop("prompt", None), options)
