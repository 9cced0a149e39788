"""Threads that parse requests and encode answers, so that large ones never hold up small ones."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

INLINE_BYTES = 2**14
"""Parsing this much takes about a millisecond, and a thread would only add delay."""

_LARGE_BYTES = 2**18
_ITEMS_PER_TURN = 16
# One thread each, because every busy thread takes its turn at the GIL before the event loop does,
# and a request can take over ten times its size while it is parsed.
_PARSER = ThreadPoolExecutor(1, "parser")
_LARGE_PARSER = ThreadPoolExecutor(1, "large-parser")
_WRITERS = ThreadPoolExecutor(2, "writer")

_T = TypeVar("_T")


async def parse(size: int, work: Callable[[], _T]) -> _T:
    """Parses a request of that many bytes. A large one waits only for other large ones."""
    if size <= INLINE_BYTES:
        return work()
    return await in_thread(_LARGE_PARSER if size > _LARGE_BYTES else _PARSER, work)


async def write(work: Callable[[], _T], large: bool) -> _T:
    """Makes the bytes of an answer."""
    return await in_thread(_WRITERS, work) if large else work()


async def in_turns(items: Iterable[_T]) -> AsyncIterator[_T]:
    """For work on each request of a batch that must stay on the event loop. Others run between."""
    for count, item in enumerate(items):
        if count and count % _ITEMS_PER_TURN == 0:
            await asyncio.sleep(0)
        yield item


async def in_thread(threads: ThreadPoolExecutor, work: Callable[[], _T]) -> _T:
    """Cancelled work stays in the executor's queue, but no longer keeps its request alive."""
    box = [work]
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, lambda: box.pop()())
    finally:
        box.clear()
