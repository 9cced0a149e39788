"""When a call is sent again.

A request changes nothing on the server, so it is safe to repeat until the caller has seen some of
its answer. That holds without a seed too: nobody saw the first draw, and an answer reports its own.
A stream that a server has accepted is resumed instead, for a time rather than a number of tries.
"""

import random
import time

from truedraft._errors import (
    InvalidRequestError,
    OverloadedError,
    ResumeError,
    TruedraftError,
    UnavailableError,
)
from truedraft._requests import number

DEFAULT_MAX_RETRIES = 2
DEFAULT_RESUME_SECONDS = 120.0
RETRYABLE = (OverloadedError, UnavailableError)

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 4.0
# A year. gRPC overflows on far larger deadlines, and takes them to have passed.
_MAX_TIMEOUT_SECONDS = 365 * 24 * 3600
# Not the module's generator: drawing from that would disturb a caller who has seeded it.
_JITTER = random.SystemRandom()


class Attempts:
    """One call's allowance of retries and of time."""

    def __init__(self, max_retries: int, timeout: float | None) -> None:
        self._retries_left = max_retries
        self._pause_seconds = _FIRST_PAUSE_SECONDS
        seconds = None if timeout is None else checked_seconds("timeout", timeout)
        self._deadline = None if seconds is None else time.monotonic() + seconds
        self._persists_until: float | None = None

    def seconds_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0.0)

    def forbid_retries(self) -> None:
        self._retries_left, self._persists_until = 0, None

    def persist(self, seconds: float) -> None:
        """Allows any number of retries for that long. Until they are forbidden, it counts once."""
        if self._persists_until is None:
            self._persists_until = time.monotonic() + seconds
            self._pause_seconds = _FIRST_PAUSE_SECONDS

    def pause_after(self, error: TruedraftError) -> float | None:
        """Seconds to wait before the next attempt, or None if `error` is final."""
        if not isinstance(error, RETRYABLE) or isinstance(error, ResumeError):
            return None
        pause = self._pause_seconds * _JITTER.uniform(0.5, 1.0)
        if self._persists_until is not None:
            pause = min(pause, self._persists_until - time.monotonic())
            if pause <= 0:
                return None
        elif not self._retries_left:
            return None
        # An attempt with next to no time could only replace the real cause with a deadline.
        if (left := self.seconds_left()) is not None and left < 2 * pause:
            return None
        self._retries_left = max(0, self._retries_left - 1)
        self._pause_seconds = min(2 * self._pause_seconds, _LONGEST_PAUSE_SECONDS)
        return pause


def checked_seconds(name: str, value: float) -> float:
    seconds = number(name, value)
    if not seconds >= 0:
        raise InvalidRequestError(f"{name} must be 0 or more seconds, not {seconds}")
    return min(seconds, _MAX_TIMEOUT_SECONDS)
