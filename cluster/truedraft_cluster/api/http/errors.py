"""Failures in OpenAI's error shape, which SGLang's clients read too.

JSON and server-sent events as bytes.
"""

import io
import json
import operator
import re
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from itertools import islice

from starlette.types import Message

from truedraft_cluster.frontend.memory import answer_too_large
from truedraft_cluster.protocol import errors, limits

_RETRY_SOON = {"Retry-After": "1"}
# A balancer moves only new connections.
_TRY_ELSEWHERE = {"Connection": "close"}
# OpenAI's clients would otherwise repeat a request that is sure to fail again, or to crash a rank.
_NEVER_RETRY = {"x-should-retry": "false"}

_BATCH_INDEX = re.compile(r"^requests\[\d+\]: ")
_QUOTED = re.compile(r"(: | ['\"]).*")
_WORD = re.compile(r"[\w']+")
_CONSTRAINTS = ("response_format", "structured_outputs")
_FIELDS = {
    "max_tokens": ("max_completion_tokens", "max_tokens", "max_new_tokens"),
    "min_tokens": ("min_tokens", "min_new_tokens"),
    "prompt": ("messages", "prompt", "text", "input_ids"),
    "request_id": ("request_id", "rid"),
    "schema": (*_CONSTRAINTS, "guided_json", "json_schema"),
    "regex": (*_CONSTRAINTS, "guided_regex", "regex"),
    "choices": (*_CONSTRAINTS, "guided_choice"),
}


class HttpError(errors.RequestError):
    def __init__(
        self,
        status: HTTPStatus,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers or {}

    def body(self) -> dict[str, object]:
        if self.status == HTTPStatus.TOO_MANY_REQUESTS:
            kind = "rate_limit_error"
        elif self.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            kind = "server_error"
        else:
            kind = "invalid_request_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def bad_field(param: str, complaint: str, code: str | None = None) -> HttpError:
    """`complaint` goes on from the field's name."""
    error = HttpError(HTTPStatus.BAD_REQUEST, f"{param} {complaint}", param=param, code=code)
    if code == "unsupported_parameter":
        error.literals.append(param)  # It comes from a table of ours, so the log may have it.
    return error


def refusal(error: errors.InvalidRequestError, given: Mapping[str, str]) -> HttpError:
    """Blames the first of the `given` fields that the service's message names in its own words."""
    message = str(error)
    own_words = _QUOTED.sub("", _BATCH_INDEX.sub("", message))
    named = (name for word in _WORD.findall(own_words) for name in _FIELDS.get(word, (word,)))
    param = next((given[name] for name in named if name in given), None)
    for limit in ("max", "min"):
        if f"{limit}_new_tokens" in given:
            message = message.replace(f"{limit}_tokens", f"{limit}_new_tokens")
    code = "context_length_exceeded" if isinstance(error, errors.ContextLengthError) else None
    return HttpError(HTTPStatus.BAD_REQUEST, message, param=param, code=code)


def as_http_error(error: Exception) -> HttpError:
    converted = _converted(error)
    if converted is not error:
        converted.__context__ = error
    return converted


def _converted(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case errors.InvalidRequestError():
            return HttpError(HTTPStatus.BAD_REQUEST, str(error))
        case errors.OverloadedError():
            status = HTTPStatus.TOO_MANY_REQUESTS
            return HttpError(status, str(error), code="overloaded", headers=_RETRY_SOON)
        case errors.StalledError():
            return HttpError(HTTPStatus.REQUEST_TIMEOUT, str(error), code="timeout")
        case errors.UnavailableError():
            status = HTTPStatus.SERVICE_UNAVAILABLE
            return HttpError(status, str(error), code="unavailable", headers=_TRY_ELSEWHERE)
        case errors.RequestError():
            return HttpError(HTTPStatus.INTERNAL_SERVER_ERROR, str(error), headers=_NEVER_RETRY)
    return HttpError(HTTPStatus.INTERNAL_SERVER_ERROR, str(errors.unexpected(error)))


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
