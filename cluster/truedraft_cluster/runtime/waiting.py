"""Waits that can be cancelled, and sections that a signal must not interrupt.

The waits are on Python futures, because `ray.get` would replace what a signal handler raises. They
count short slices and read no clock, so time that the server spends suspended does not count.
"""

import math
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

START_SECONDS = 90
"""How long a new process may take to start, on a busy host with a cold disk."""

_SLICE_SECONDS = 0.1

T = TypeVar("T")


class CancelScope:
    """Once a scope or one of its parents is cancelled with an error, all its waits raise that."""

    def __init__(self, *parents: "CancelScope") -> None:
        self._parents = parents
        self._error: Exception | None = None

    @property
    def error(self) -> Exception | None:
        return next(filter(None, (parent.error for parent in self._parents)), self._error)

    def cancel(self, error: Exception) -> None:
        self._error = self._error or error

    def check(self) -> None:
        if error := self.error:
            raise error.with_traceback(None)

    def wait(self, calls: Collection[Future[Any]], seconds: float = math.inf) -> set[Future[Any]]:
        """Returns the finished calls as soon as there is one, or none when the time is up."""
        for _ in self._slices(seconds):
            if done := wait(calls, _SLICE_SECONDS, FIRST_COMPLETED).done:
                return done
        return set()

    def results(self, calls: Collection[Future[T]]) -> list[T]:
        """Waits for all the calls, and raises at the first failure."""
        pending = set(calls)
        while pending:
            for call in self.wait(pending):
                call.result()
                pending.remove(call)
        return [call.result() for call in calls]

    def sleep(self, seconds: float) -> None:
        for _ in self._slices(seconds):
            time.sleep(_SLICE_SECONDS)

    @contextmanager
    def holding(self, lock: threading.Lock) -> Iterator[None]:
        while not lock.acquire(timeout=_SLICE_SECONDS):
            self.check()
        try:
            yield
        finally:
            lock.release()

    def _slices(self, seconds: float) -> Iterator[None]:
        while seconds > 0:
            self.check()
            yield
            seconds -= _SLICE_SECONDS


def in_thread(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Runs it on a daemon thread. An executor's threads would keep the process from ending."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=function.__name__, daemon=True).start()
    return future


@contextmanager
def deferred_signals(hurry: Callable[[], object] | None = None) -> Iterator[None]:
    """Defers the first SIGINT or SIGTERM until after the block. For the main thread only.

    Long work passes `hurry`, which the first signal calls, and then a second signal is not
    deferred. A signal mask would not do: other threads would take the signal, and children inherit
    masks.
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
