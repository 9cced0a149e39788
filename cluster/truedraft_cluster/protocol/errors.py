"""The errors that end a request without an answer, and what the log may say about a request.

Each transport maps the errors to its own statuses. The log never holds text that a client sent.
"""

import asyncio
import logging
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import ClassVar

MAX_LOGGED_REFUSALS = 100
LOG_WINDOW_SECONDS = 10
MAX_LOGGED_NAMES = 256

# gRPC drops a status message that is over 8 KiB once escaped, and a character can take 12 bytes.
_MAX_MESSAGE_CHARACTERS = 500
# A client chooses the names of its fields. One that no program would use may be somebody's text.
_IDENTIFIER = re.compile(r"[A-Za-z_$][\w$.-]{0,79}", re.ASCII)

_logged: set[str] = set()

logger = logging.getLogger(__name__)


class RequestError(Exception):
    """The message is one line for the client. It may quote the request, so the log gets `cause`."""

    summary: ClassVar[str | None] = "the request failed"
    """The default `cause`. It is None for a class whose messages never quote the request."""

    def __init__(self, message: str, *, param: str | None = None, loggable: str = "") -> None:
        """`loggable` says what is wrong in words that no client wrote."""
        super().__init__(" ".join(message[:_MAX_MESSAGE_CHARACTERS].split()))
        self.param = param
        """The path of the field at fault, in `GenerationRequest`'s names, if there is one.

        Sampling options and the fields of `Chat` go by their bare names, as in `temperature`,
        `messages[2].role` and `template_kwargs`. In a batch, the message gives the index.
        """
        self.loggable = loggable

    @property
    def cause(self) -> str:
        return self.loggable or self.summary or str(self)


class InvalidRequestError(RequestError):
    """The request cannot be served as written."""

    @property
    def cause(self) -> str:
        return self.loggable or f"{self.param or 'the request'} is invalid"


class ContextLengthError(InvalidRequestError):
    """Clients know it by the words "This model's maximum context length is", and then trim."""

    @property
    def cause(self) -> str:
        return f"{self.param or 'the request'} does not fit the context length"


class OverloadedError(RequestError):
    """The queue is full, or the memory for requests or answers."""

    summary = None


class UnavailableError(RequestError):
    """The server is starting or stopping, or has lost its replica."""

    summary = None


class StalledError(UnavailableError):
    """The client stopped sending its request or reading its answer. It may try again."""


class ResumeError(RequestError):
    """This server would not give the rest of a stream as the one that began it."""

    summary = "this server cannot resume the stream"


class GenerationError(RequestError):
    """This request alone failed while it ran."""


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Gives this field to any refusal from within the block that does not have one yet."""
    try:
        yield
    except InvalidRequestError as error:
        error.param = error.param or param
        raise


def as_request_error(error: Exception) -> RequestError:
    """The error that the client gets. Anything but a `RequestError` is a bug, which is logged."""
    return error if isinstance(error, RequestError) else log_bug(*locate_bug(error))


def locate_bug(error: Exception) -> tuple[str, str]:
    """The exception's class and where it was raised. Its message may quote the prompt."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return type(error).__name__, f"{frame.filename}:{frame.lineno}"


def log_bug(name: str, place: str) -> RequestError:
    logger.error("a request failed: %s at %s", name, place)
    message = f"the server failed with {name}"
    return RequestError(message, loggable=message)


class RefusalLog:
    """Logs refusals, and only counts those of a flood. It lives on one event loop."""

    def __init__(self) -> None:
        self._in_window = 0

    def write(self, route: str, status: object, error: RequestError) -> None:
        """`route` is one of the server's own names, never what a client sent."""
        if not self._in_window:
            asyncio.get_running_loop().call_later(LOG_WINDOW_SECONDS, self._end_window)
        self._in_window += 1
        if self._in_window <= MAX_LOGGED_REFUSALS:
            fields = {"route": route, "status": status, "cause": error.cause}
            logger.info("refused %s with %s: %s", *fields.values(), extra=fields)
        # A traceback's frames hold the request, in cycles that would wait for the collector.
        link: BaseException | None = error
        while link is not None:
            link.__traceback__, link = None, link.__context__

    def _end_window(self) -> None:
        if (left_out := self._in_window - MAX_LOGGED_REFUSALS) > 0:
            logger.info("refused %d more in the last %d s", left_out, LOG_WINDOW_SECONDS)
        self._in_window = 0


def log_ignored(names: Iterable[str]) -> None:
    """Tells the operator, once for each name, of fields that the server has no use for."""
    for name in names:
        if len(_logged) >= MAX_LOGGED_NAMES:
            return
        shown = name if _IDENTIFIER.fullmatch(name) else "(not an identifier)"
        if shown not in _logged:
            _logged.add(shown)
            logger.warning("ignoring the request field %s", shown)
