"""Threads for requests and answers, arranged so that large ones never make small ones wait.

Resolving starts in the quick lane. Once it proves large or slow, it starts again in the other.
"""

import asyncio
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.limits import MAX_TEMPLATE_SECONDS

QUICK_THREADS = 4
SLOW_THREADS = 2
QUICK_SIZE = 2**16
_QUICK_TEMPLATE_SECONDS = 0.05
_CALLS_BETWEEN_CHECKS = 1024

INLINE_BYTES = 2**14
"""Parsing this much takes about a millisecond, and a thread would only add delay."""
_LARGE_BYTES = 2**18
# One each, since a busy thread takes its turn at the GIL before the event loop does, and a request
# can take over ten times its size while it is parsed.
_PARSER = ThreadPoolExecutor(1, "parser")
_LARGE_PARSER = ThreadPoolExecutor(1, "large-parser")
_WRITERS = ThreadPoolExecutor(2, "writer")

_T = TypeVar("_T")


class OverBudget(BaseException):
    """Not an `Exception`, so that no handler around a template takes it for a failure."""


class Budget:
    """What one piece of work may take. The default has no bounds."""

    def __init__(self, size: float = math.inf, template_seconds: float = math.inf) -> None:
        self._size = size
        self._template_seconds = template_seconds

    def allow(self, size: int) -> None:
        """Call it before a pass over that many characters or tokens."""
        if size > self._size:
            raise OverBudget

    def withdraw(self) -> None:
        """Nobody waits for the result any more."""
        self._size = self._template_seconds = -math.inf

    @contextmanager
    def timing_template(self) -> Iterator[None]:
        """A thread cannot be stopped from outside, so this one looks at its clock as it runs."""
        started_at = time.thread_time()
        calls = itertools.count(1)

        def on_call(*_: object) -> None:
            if next(calls) % _CALLS_BETWEEN_CHECKS == 0:
                if time.thread_time() - started_at > self._template_seconds:
                    raise OverBudget
                # Otherwise the event loop would wait 5 ms for the GIL after each system call.
                time.sleep(0)

        previous = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(previous)


class Executors:
    def __init__(self) -> None:
        self._quick = ThreadPoolExecutor(QUICK_THREADS, "quick-lane")
        self._slow = ThreadPoolExecutor(SLOW_THREADS, "slow-lane")

    async def run(self, work: Callable[[Budget], _T]) -> _T:
        """It may call `work` twice."""
        try:
            return await _run(self._quick, work, Budget(QUICK_SIZE, _QUICK_TEMPLATE_SECONDS))
        except OverBudget:
            pass
        try:
            return await _run(self._slow, work, Budget(template_seconds=MAX_TEMPLATE_SECONDS))
        except OverBudget:
            raise InvalidRequestError(
                f"the chat template took more than {MAX_TEMPLATE_SECONDS} s over these messages",
                param="messages",
            ) from None

    def close(self) -> None:
        for lane in (self._quick, self._slow):
            lane.shutdown(wait=False)


async def parse(size: int, work: Callable[[], _T]) -> _T:
    """For a request of that many bytes. A large one waits only for others like it."""
    if size <= INLINE_BYTES:
        return work()
    return await _in_thread(_LARGE_PARSER if size > _LARGE_BYTES else _PARSER, work)


async def write(work: Callable[[], _T], large: bool) -> _T:
    """For making the bytes of an answer."""
    return await _in_thread(_WRITERS, work) if large else work()


async def _in_thread(threads: ThreadPoolExecutor, work: Callable[[], _T]) -> _T:
    """Cancelled work keeps its place in the executor's queue, but lets go of its request."""
    box = [work]
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, lambda: box.pop()())
    finally:
        box.clear()


async def _run(lane: ThreadPoolExecutor, work: Callable[[Budget], _T], budget: Budget) -> _T:
    try:
        return await _in_thread(lane, partial(work, budget))
    finally:
        budget.withdraw()
