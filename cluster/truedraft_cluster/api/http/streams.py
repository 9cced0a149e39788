"""How answers go on the wire: as JSON, and as the two kinds of server-sent events."""

import io
import json
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import islice

from truedraft_cluster.api.http.errors import HttpError
from truedraft_cluster.frontend.memory import answer_too_large
from truedraft_cluster.protocol import limits

KEEP_ALIVE_SECONDS = 5.0
"""How often a stream is checked for silence, which can therefore last twice as long."""

# ASCII only, because some clients end an event's line at U+2028 or U+0085.
_ENCODER = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, check_circular=False, default=operator.call
)
_PIECES_AT_ONCE = 64

Json = dict[str, object]
"""A function may stand for a value anywhere within. The encoder calls it when it gets there."""


class Stream:
    """Events without names that end with `[DONE]`, as in chat completions."""

    def opening(self) -> bytes:
        return b""

    def frame(self, events: Iterable[Json], large: bool = False) -> bytes:
        return b"".join(b"data: %b\n\n" % encode(event, large) for event in events)

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def ending(self) -> bytes:
        return b"data: [DONE]\n\n"

    def failure(self, error: HttpError) -> bytes:
        return self.frame([error.body()]) + self.ending()


class NamedStream(Stream, ABC):
    """Events that are named by their `type`. A `Reply` that writes those inherits from this."""

    def first_events(self) -> list[Json]:
        """Sent as soon as the request is queued."""
        return []

    @abstractmethod
    def keep_alive_events(self) -> list[Json]:
        """Sent whenever the stream has been silent. Some clients do not count a comment."""

    @abstractmethod
    def failure_events(self, error: HttpError) -> list[Json]:
        """Sent in place of the last events."""

    def opening(self) -> bytes:
        return self.frame(self.first_events())

    def frame(self, events: Iterable[Json], large: bool = False) -> bytes:
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (str(event["type"]).encode(), encode(event, large))
            for event in events
        )

    def keep_alive(self) -> bytes:
        return self.frame(self.keep_alive_events())

    def ending(self) -> bytes:
        return b""

    def failure(self, error: HttpError) -> bytes:
        return self.frame(self.failure_events(error))


def encode(value: object, large: bool = False) -> bytes:
    if not large:
        return _ENCODER.encode(value).encode()
    # Unlike `encode`, this runs in Python, and so lets go of the GIL.
    data, pieces = io.BytesIO(), _ENCODER.iterencode(value)
    while text := "".join(islice(pieces, _PIECES_AT_ONCE)):
        data.write(text.encode())
        # Each choice may repeat the prompt's logprobs, which are held only once until now.
        if data.tell() > limits.MAX_ANSWER_BYTES:
            raise answer_too_large()
    return data.getvalue()
