"""Turns the signals that ask for an exit into an exception, so that context managers unwind."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from truedraft_workers.utils.startup import SetupError


class Interrupted(KeyboardInterrupt):
    """Raised on the main thread. Libraries know to let a `KeyboardInterrupt` through."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


@contextmanager
def raised() -> Iterator[None]:
    """Raises `Interrupted` for a signal in the block, and ignores those that come after it."""
    received: list[int] = []

    def raise_unless_unwinding(number: int, frame: FrameType | None) -> None:
        # A handler sees the exception that the code under it is handling. If that one already ends
        # the command, the code is cleaning up. A flag would not do: if some `__del__` swallowed the
        # first signal, all later ones would be ignored.
        if not any(isinstance(each, Interrupted | SetupError) for each in _chain(sys.exception())):
            received.append(number)
            raise Interrupted(number)

    signal.signal(signal.SIGINT, raise_unless_unwinding)
    signal.signal(signal.SIGTERM, raise_unless_unwinding)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        yield
    except Exception:
        # An import or a call of torch that is cut short may report an error of its own instead,
        # with no link to the interrupt.
        if not received:
            raise
        raise Interrupted(received[-1]) from None
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__
