"""JSON and server-sent events as bytes."""

import io
import json
import operator
from collections.abc import Iterable
from itertools import islice

from starlette.types import Message

from truedraft_cluster.frontdoor import limits
from truedraft_cluster.frontdoor.memory import answer_too_large

_PIECES_AT_ONCE = 64

Json = dict[str, object]
"""A function may stand for a value anywhere within. It is called when its turn comes."""

END_OF_STREAM = b"data: [DONE]\n\n"
STREAM_START: Message = {
    "type": "http.response.start",
    "status": 200,
    "headers": [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"cache-control", b"no-cache"),
        # Otherwise nginx holds events back until it has a buffer full.
        (b"x-accel-buffering", b"no"),
    ],
}

# ASCII only, because some clients end an event's line at U+2028 or U+0085.
_ENCODER = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, check_circular=False, default=operator.call
)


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


def encode_events(events: Iterable[Json], large: bool = False) -> bytes:
    return b"".join(b"data: %b\n\n" % encode(event, large) for event in events)


def body_part(data: bytes, more: bool) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}
