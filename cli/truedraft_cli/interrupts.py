"""Turns the signals that ask for an exit into an exception, so that context managers unwind."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from truedraft_workers.errors import SetupError


class Interrupted(KeyboardInterrupt):
    """Raised on the main thread. Libraries know to let a `KeyboardInterrupt` through."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


@contextmanager
def raised() -> Iterator[None]:
    """Raises `Interrupted` for a signal in the block, and ignores those that come after it."""
    signal.signal(signal.SIGINT, _raise_unless_unwinding)
    signal.signal(signal.SIGTERM, _raise_unless_unwinding)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        yield
    except Exception as error:
        # An import that is cut short may report an error of its own instead.
        interrupt = next((e for e in _chain(error) if isinstance(e, Interrupted)), None)
        if interrupt is None:
            raise
        raise interrupt from None
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)


def _raise_unless_unwinding(number: int, frame: FrameType | None) -> None:
    # A handler sees the exception that the code under it is handling. If that one already ends
    # the command, the code is cleaning up. A flag would do too, until some `__del__` swallowed
    # the first signal and left the process deaf.
    if not any(isinstance(error, Interrupted | SetupError) for error in _chain(sys.exception())):
        raise Interrupted(number)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__
