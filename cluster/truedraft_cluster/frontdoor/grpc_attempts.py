"""Lets a new attempt at a stream end the one before it.

A client can give up on a connection long before the server learns that it is broken. Until then
the old call would go on generating, and keep its `request_id`.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from truedraft_cluster.frontdoor.errors import GenerationError


class StreamAttempts:
    """Lives on one event loop."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, str | bytes], tuple[asyncio.Timeout, asyncio.Event]] = {}

    @asynccontextmanager
    async def only(self, tenant: str, stream_id: str | bytes | None) -> AsyncIterator[None]:
        """Enters once any other block of the tenant with this id has been left, which it forces."""
        if not stream_id:
            yield
            return
        key = tenant, stream_id
        while key in self._open:
            scope, left = self._open[key]
            if not scope.expired():
                scope.reschedule(0)
            await left.wait()
        left = asyncio.Event()
        try:
            async with asyncio.timeout(None) as scope:
                self._open[key] = scope, left
                yield
        except TimeoutError:
            if not scope.expired():
                raise
            raise GenerationError("another call has taken over this stream") from None
        finally:
            del self._open[key]
            left.set()
