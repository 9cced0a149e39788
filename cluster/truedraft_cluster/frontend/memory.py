"""Counts what each call makes the front door hold, and keeps the sums within their limits."""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import is_dataclass
from functools import partial
from types import TracebackType
from typing import Self

from truedraft_cluster.protocol import limits
from truedraft_cluster.protocol.engine import Update
from truedraft_cluster.protocol.errors import (
    InvalidRequestError,
    OverloadedError,
    RequestError,
    StalledError,
)

UPDATE_BYTES = 700
"""The size of the Python objects around an update's contents."""
ID_BYTES = 40
"""The size of a token id in a tuple."""

# The last eighth of a pool is kept for calls that hold no more than this.
_SMALL_BYTES = 2**18


class Pool:
    def __init__(self, what: str, limit: int) -> None:
        self.what = what
        self.limit = limit
        self.held: dict[Account, int] = {}
        self.total = 0

    def shed_stalled(self, wanted_total: int) -> bool:
        """Ends stalled calls, the largest first, and returns whether that freed enough."""
        if self.total > wanted_total:
            for account in sorted(self.held, key=self.held.__getitem__, reverse=True):
                if self.total > wanted_total and account.is_stalled:
                    account.cut(StalledError("the client stalled while the server needed the room"))
        return self.total <= wanted_total

    def full(self) -> OverloadedError:
        return OverloadedError(f"the server's {self.limit >> 20} MiB for {self.what} are in use")


class Memory:
    """Both transports share it. It lives on one event loop."""

    def __init__(self) -> None:
        self.uploads = Pool("uploads", limits.MAX_UPLOADS_BYTES)
        self.requests = Pool("open requests", limits.MAX_REQUESTS_BYTES)
        self.answers = Pool("unsent answers", limits.MAX_ANSWERS_BYTES)


class Account:
    """One call's tenant and memory. `cut` cancels its `async with` block with an error."""

    def __init__(self, memory: Memory, tenant: str = "") -> None:
        self.memory = memory
        self.tenant = tenant
        self._scope = asyncio.timeout(None)
        self.is_open = False
        self._error: RequestError | None = None
        self._waiting_since: float | None = None

    async def __aenter__(self) -> Self:
        await self._scope.__aenter__()
        self.is_open = True
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close()
        try:
            await self._scope.__aexit__(kind, error, traceback)
        except TimeoutError:
            if self._error is None:
                raise
            raise self._error from None

    @property
    def is_stalled(self) -> bool:
        since = self._waiting_since
        return since is not None and time.monotonic() - since >= limits.STALL_SECONDS

    def cut(self, error: RequestError) -> None:
        if self.is_open:
            self._close()
            self._error = error
            self._scope.reschedule(0)

    @contextmanager
    def waiting(
        self, seconds: float, complaint: str, since: float | None = None, if_light: float = 0
    ) -> Iterator[None]:
        """Wraps a wait for the client, and ends the call if the wait lasts for `seconds`.

        While the call holds little output, the wait may last for `if_light` seconds instead.
        """
        if self._error:  # The cancellation takes a few turns of the loop to arrive.
            raise self._error
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check(waited: float) -> None:
            nonlocal timer
            is_light = self.memory.answers.held.get(self, 0) <= limits.SLOW_READER_BYTES
            if is_light and waited < if_light:
                timer = loop.call_later(seconds, check, waited + seconds)
            else:
                self.cut(StalledError(complaint))

        timer = loop.call_later(seconds, check, seconds)
        self._waiting_since = since or time.monotonic()
        try:
            yield
        finally:
            self._waiting_since = None
            timer.cancel()

    def sending(self, seconds: float) -> AbstractContextManager[None]:
        """Wraps a write to the client."""
        complaint = "the client stopped reading its answer"
        return self.waiting(seconds, complaint, if_light=limits.SLOW_READER_SECONDS)

    def take(self, pool: Pool, size: int) -> None:
        """Reserves memory for input. If there is no room, this call is refused."""
        own, most = pool.held.get(self, 0) + size, pool.limit * 7 // 8
        if own > most:
            message = f"the request takes over {most >> 20} MiB of memory"
            raise InvalidRequestError(message, loggable=message)
        if not pool.shed_stalled((most if own > _SMALL_BYTES else pool.limit) - size):
            raise pool.full()
        self._add(pool, size)

    def release(self, pool: Pool) -> None:
        pool.total -= pool.held.pop(self, 0)

    def hold_output(self, size: int) -> None:
        """Counts output, or releases it if `size` is negative.

        Output exists already and cannot be refused, so a full pool ends the calls that hold most.
        """
        pool = self.memory.answers
        self._add(pool, size)
        if pool.held.get(self, 0) > limits.MAX_ANSWER_BYTES:
            self.cut(answer_too_large())
        while not pool.shed_stalled(pool.limit):
            max(pool.held, key=pool.held.__getitem__).cut(pool.full())

    def _add(self, pool: Pool, size: int) -> None:
        if self.is_open:
            pool.held[self] = pool.held.get(self, 0) + size
            pool.total += size

    def _close(self) -> None:
        self.is_open = False
        for pool in (self.memory.uploads, self.memory.requests, self.memory.answers):
            self.release(pool)


def answer_too_large() -> InvalidRequestError:
    return InvalidRequestError(
        f"the unsent part of the answer is over {limits.MAX_ANSWER_BYTES >> 20} MiB: "
        "ask for less, or stream it and read it as it comes",
        loggable="the unsent part of the answer is too large",
    )


def weigh_update(update: Update) -> int:
    """About how many bytes it keeps alive."""
    size = UPDATE_BYTES + 2 * len(update.text) + 100 * len(update.token_ids)
    for logprobs in (update.logprobs, update.prompt_logprobs):
        if logprobs:
            size += len(logprobs) * (160 + 120 * len(logprobs[0].top))
    return size + 400 * len(update.trace)


def weigh(request: object) -> int:
    """The bytes of a parsed request. A walk in Python, so that its thread shares the GIL."""
    size, seen, pending = 0, set(), [request]
    while pending:
        value = pending.pop()
        own = sys.getsizeof(value)
        if own > 100:  # The prompts of a batch share their options.
            if id(value) in seen:
                continue
            seen.add(id(value))
        size += own
        if isinstance(value, (str, int, float)):
            continue
        if isinstance(value, list) and set(map(type, value)) == {int}:
            size += sys.getsizeof(2**16) * len(value)
        elif isinstance(value, list | tuple | set):
            pending += value
        elif isinstance(value, dict):
            pending += value
            pending += value.values()
        elif isinstance(value, partial):
            pending += value.args
        elif is_dataclass(value):
            pending += (getattr(value, name) for name in value.__dataclass_fields__)
    return size
