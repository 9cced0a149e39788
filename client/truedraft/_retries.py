"""When a call is retried, and how a broken stream is resumed. Both clients decide it here.

A request changes nothing on the server, so it is safe to repeat until the caller has seen some of
its answer. That holds without a seed too, because nobody saw the first draw. A stream that a server
has accepted is resumed instead, for a length of time rather than a number of tries.
"""

import random
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from truedraft._channel import ChannelSettings
from truedraft._errors import (
    InvalidRequestError,
    NotGrpcError,
    OverloadedError,
    RequestCancelledError,
    ResumeError,
    TruedraftError,
    UnavailableError,
    cannot_resume,
)
from truedraft._requests import encode_stream_request
from truedraft._responses import StreamDecoder, decode_prefill
from truedraft._results import Chunk, PrefillProgress
from truedraft._values import seconds, wrong_type
from truedraft.v1 import generation_pb2 as pb

OnPrefill = Callable[[PrefillProgress], object]

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 4.0
# Drawing from the `random` module's own generator would disturb a caller who has seeded it.
_JITTER = random.SystemRandom()
# A server sends this in its initial metadata once it has queued the request.
_ACCEPTED = "truedraft-accepted"


def is_retryable(outcome: object) -> bool:
    is_final = isinstance(outcome, ResumeError | NotGrpcError)
    return isinstance(outcome, OverloadedError | UnavailableError) and not is_final


class Attempts:
    """One call's allowance of retries and of time."""

    def __init__(self, max_retries: int, timeout: float | None) -> None:
        self._max_retries = max_retries
        self.renew()
        limit = None if timeout is None else seconds("timeout", timeout)
        self._deadline = None if limit is None else time.monotonic() + limit
        self._retry_until: float | None = None

    def renew(self) -> None:
        """Allows all the retries again, within the same time."""
        self._retries_left = self._max_retries
        self._pause_seconds = _FIRST_PAUSE_SECONDS

    def seconds_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0.0)

    def forbid_retries(self) -> None:
        self._retries_left, self._retry_until = 0, None

    def retry_for(self, duration: float) -> None:
        """Allows any number of retries for that long. Calling it again does not add time."""
        if self._retry_until is None:
            self._retry_until = time.monotonic() + duration
            self._pause_seconds = _FIRST_PAUSE_SECONDS

    def pause_after(self, error: TruedraftError) -> float | None:
        """Seconds to wait before the next attempt, or None if `error` is final."""
        if not is_retryable(error):
            return None
        pause = self._pause_seconds * _JITTER.uniform(0.5, 1.0)
        if self._retry_until is not None:
            pause = min(pause, self._retry_until - time.monotonic())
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


class StreamState:
    """One streamed answer, over however many calls it takes: what to send, and what has come."""

    def __init__(
        self,
        request: pb.GenerateRequest,
        settings: ChannelSettings,
        timeout: float | None,
        on_prefill: OnPrefill | None,
    ) -> None:
        if on_prefill is not None and not callable(on_prefill):
            raise wrong_type("on_prefill", "a function", on_prefill)
        self.attempts = Attempts(settings.max_retries, timeout)
        # By the id, a server that still has the last call open knows to end it.
        self.metadata = [("truedraft-stream-id", uuid.uuid4().hex), ("truedraft-keep-alive", "1")]
        if on_prefill is not None:
            self.metadata.append(("truedraft-progress", "1"))
        self._on_prefill = on_prefill
        self._settings = settings
        self._request = encode_stream_request(request)
        self._decoder = StreamDecoder()
        self._choices = request.options.n or 1
        self._accepted = self._begun = False
        self._resuming = False
        """Whether the call goes on from earlier chunks, and has given none of its own yet."""

    @property
    def request_id(self) -> str:
        return self._decoder.header.request_id or self._request.options.request_id

    def next_request(self) -> pb.GenerateStreamRequest:
        if not self._begun:
            return self._request
        self._resuming, header = True, self._decoder.header
        resume = pb.Resume(
            seed=header.seed,
            prompt_token_ids=header.prompt_token_ids,
            system_fingerprint=header.system_fingerprint,
            max_tokens=header.max_tokens,
            resume_key=header.resume_key,
            choices=map(self._decoder.progress, range(self._choices)),
        )
        prompt, options = self._request.prompt, self._request.options
        return pb.GenerateStreamRequest(prompt=prompt, options=options, resume=resume)

    def decode(self, response: pb.GenerateStreamResponse) -> Chunk | None:
        """Returns None for a notice, which is no part of the answer."""
        if response.WhichOneof("notice"):
            if self._on_prefill is not None and response.HasField("prefill"):
                self._on_prefill(decode_prefill(response.prefill))
            return None
        self.attempts.forbid_retries()
        self._begun, self._resuming = True, False
        return self._decoder.decode(response)

    def on_failure(
        self, error: TruedraftError, metadata: Iterable[Any] | None
    ) -> TruedraftError | None:
        """Returns the error to retry or raise, or None if the answer is already complete."""
        if self._resuming and isinstance(error, InvalidRequestError):
            return cannot_resume(self._settings.address, error)
        self._accepted |= any(key == _ACCEPTED for key, _ in metadata or ())
        waits = self._settings.resume_seconds and (
            self._resumable if self._begun else self._accepted
        )
        if waits and isinstance(error, RequestCancelledError):
            # A server that is stopping cancels new calls. If instead the client was closed, the
            # retry fails in `send`.
            error = UnavailableError(f"the server at {self._settings.address} cancelled the call")
        if not isinstance(error, UnavailableError):
            return error
        if len(self._decoder.finish_reasons) == self._choices:
            return None
        if waits:
            self.attempts.retry_for(self._settings.resume_seconds)
        return error

    @property
    def _resumable(self) -> bool:
        """Resuming would undo an abort that has reached only some of the choices."""
        decoder = self._decoder
        return bool(decoder.header.resume_key) and "abort" not in decoder.finish_reasons.values()
