"""The ways a request can end without an answer, and the log of refusals.

Each transport maps the errors to its own statuses.

Tells the operator, once for each name, what clients send and the server has no use for.
"""

import asyncio
import inspect
import logging
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

MAX_LOGGED_REFUSALS = 100
LOG_WINDOW_SECONDS = 10

# gRPC drops a status message that is over 8 KiB once escaped, and a character can take 12 bytes.
_MAX_MESSAGE_CHARACTERS = 500
_FRAMES_THAT_WORD_A_MESSAGE = 12
_BATCH_INDEX = re.compile(r"^requests\[\d+\]: ")
_QUOTED = re.compile(r"(?<!\w)(?:'.*'|\".*\")|(?<=: ).*")

logger = logging.getLogger(__name__)


class RequestError(Exception):
    """The message is one line with the cause. It may quote the request, so it is never logged."""

    def __init__(self, message: str, *, param: str | None = None, loggable: str = "") -> None:
        """`loggable` is a part of the message that no client wrote, though it is no literal."""
        super().__init__(" ".join(message[:_MAX_MESSAGE_CHARACTERS].split()))
        self.param = param
        """The path of the field at fault, in `GenerationRequest`'s names, if there is one.

        Sampling options and the fields of `Chat` go by their bare names, as in `temperature`,
        `messages[2].role` and `template_kwargs`. In a batch, the message gives the index.
        """
        frames = islice(traceback.walk_stack(inspect.currentframe()), _FRAMES_THAT_WORD_A_MESSAGE)
        self.literals: list[object] = [loggable, *_texts(f.f_code.co_consts for f, _ in frames)]
        """The constants of the functions that wrote the message."""


class InvalidRequestError(RequestError):
    """The request cannot be served as written."""


class ContextLengthError(InvalidRequestError):
    """Clients know it by the words "This model's maximum context length is", and then trim."""


class OverloadedError(RequestError):
    """The queue is full, or the memory for requests or answers."""


class UnavailableError(RequestError):
    """The server is starting or stopping, or has lost its replica."""


class StalledError(UnavailableError):
    """The client stopped sending its request or reading its answer. It may try again."""


class ResumeError(RequestError):
    """This server would not give the rest of a stream as the one that began it."""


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


def unexpected(error: Exception) -> RequestError:
    """Logs a bug, and returns the error that the client gets for it."""
    return log_bug(*locate_bug(error))


def locate_bug(error: Exception) -> tuple[str, str]:
    """The exception's class and where it was raised. Its message may quote the prompt."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return type(error).__name__, f"{frame.filename}:{frame.lineno}"


def log_bug(name: str, place: str) -> RequestError:
    logger.error("a request failed: %s at %s", name, place)
    return RequestError(f"the server failed with {name}")


class RefusalLog:
    """Lives on one event loop."""

    def __init__(self) -> None:
        self._in_window = 0

    def write(self, route: str, status: object, error: RequestError) -> None:
        """`route` is one of the server's own names, never what a client sent."""
        if not self._in_window:
            asyncio.get_running_loop().call_later(LOG_WINDOW_SECONDS, self._end_window)
        self._in_window += 1
        if self._in_window <= MAX_LOGGED_REFUSALS:
            fields = {"route": route, "status": status, "cause": _own_words(error)}
            logger.info("refused %s with %s: %s", *fields.values(), extra=fields)
        # A traceback's frames hold the request, in cycles that would wait for the collector.
        for each in _chain(error):
            each.__traceback__ = None

    def _end_window(self) -> None:
        if (left_out := self._in_window - MAX_LOGGED_REFUSALS) > 0:
            logger.info("refused %d more in the last %d s", left_out, LOG_WINDOW_SECONDS)
        self._in_window = 0


def _own_words(error: RequestError) -> str:
    """The message, with "..." for all that is not a string literal of the code that wrote it.

    So no refusal, present or future, can put a client's text in the log.
    """
    message = _BATCH_INDEX.sub("", str(error))
    own = {text.strip() for each in _chain(error) for text in _texts(getattr(each, "literals", ()))}
    # A short literal such as "user" is common enough to occur in what the message quotes.
    unquoted = _QUOTED.sub(lambda found: "\0" * len(found[0]), message)
    shown = ["\0"] * len(message)
    for text in own:
        searched = message if text.count(" ") >= 2 else unquoted
        if re.search("[a-z]", text) and text in searched:
            before = r"(?<!\w)" if text[0].isalnum() else ""
            for found in re.finditer(rf"{before}{re.escape(text)}(?!\w)", searched):
                shown[found.start() : found.end()] = text
    kept = "".join(" " if old == " " else new for old, new in zip(message, shown, strict=True))
    return re.sub(r"\0(?:[\0 ]*\0)?", "...", kept)


def _texts(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _texts(constant)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


MAX_LOGGED_NAMES = 256
# A client chooses the names. One that no program would use may be somebody's text.
_IDENTIFIER = re.compile(r"[A-Za-z_$][\w$.-]{0,79}", re.ASCII)

_logged: set[str] = set()


def log_ignored(names: Iterable[str]) -> None:
    for name in names:
        if len(_logged) >= MAX_LOGGED_NAMES:
            return
        shown = name if _IDENTIFIER.fullmatch(name) else "(not an identifier)"
        if shown not in _logged:
            _logged.add(shown)
            logger.warning("ignoring the request field %s", shown)
