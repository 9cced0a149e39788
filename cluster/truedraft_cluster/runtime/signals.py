"""Keeps Ctrl-C and SIGTERM out of work that must not stop halfway."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals(hurry: Callable[[], object] | None = None) -> Iterator[None]:
    """Delivers the first such signal after the block. For the main thread only.

    Long work gives a way to `hurry` it, which the first signal calls. A second is not deferred.
    A signal mask would not do: other threads would take the signal, and children inherit masks.
    """
    received: list[int] = []

    def defer(caught: int, _: object) -> None:
        received.append(caught)
        if hurry:
            restore()
            hurry()

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        restore()
        if received:
            signal.raise_signal(received[0])
