"""Failures in OpenAI's error shape, which SGLang's clients read too, and in Anthropic's."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus

from truedraft_cluster.api import auth
from truedraft_cluster.protocol import errors

_STATUSES: dict[type[Exception], tuple[HTTPStatus, str | None]] = {
    errors.ContextLengthError: (HTTPStatus.BAD_REQUEST, "context_length_exceeded"),
    errors.InvalidRequestError: (HTTPStatus.BAD_REQUEST, None),
    auth.AuthenticationError: (HTTPStatus.UNAUTHORIZED, "invalid_api_key"),
    auth.ForeignHostError: (HTTPStatus.FORBIDDEN, "host_not_allowed"),
    auth.ForeignOriginError: (HTTPStatus.FORBIDDEN, "origin_not_allowed"),
    errors.StalledError: (HTTPStatus.REQUEST_TIMEOUT, "timeout"),
    errors.OverloadedError: (HTTPStatus.TOO_MANY_REQUESTS, "overloaded"),
    errors.UnavailableError: (HTTPStatus.SERVICE_UNAVAILABLE, "unavailable"),
    errors.RequestError: (HTTPStatus.INTERNAL_SERVER_ERROR, None),
}
_MESSAGE_PATH = re.compile(r"(messages\[\d+\])(?:\.content\[\d+\])?")
_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
    # OpenAI's clients would otherwise repeat a request that is sure to fail again.
    HTTPStatus.INTERNAL_SERVER_ERROR: {"x-should-retry": "false"},
    # A load balancer sends a client elsewhere only when it connects again.
    HTTPStatus.SERVICE_UNAVAILABLE: {"Connection": "close"},
}
_ANTHROPIC_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_TIMEOUT: "timeout_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "api_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}


def speaks_anthropic(path: str, headers: Mapping[str, str]) -> bool:
    """Both APIs have `/v1/models`, and there only the header tells their clients apart."""
    if path.startswith("/v1/models"):
        return "anthropic-version" in headers
    return "/messages/" in f"{path}/"


class HttpError(errors.RequestError):
    """Here `param` is the field's path as the client wrote it."""

    def __init__(
        self,
        status: HTTPStatus,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
        loggable: str = "",
    ) -> None:
        super().__init__(message, param=param, loggable=loggable)
        self.status = status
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

    def anthropic_body(self) -> dict[str, object]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        error: dict[str, object] = {"type": kind, "message": str(self)}
        if self.param == "thread":
            # Anthropic's tool runner asks for a thread, and goes on without one only on this code.
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}


def as_http_error(error: Exception, paths: Mapping[str, str] | None = None) -> HttpError:
    """`paths` says where the client's body has each field of `GenerationRequest`."""
    if isinstance(error, HttpError):
        return error
    failure = errors.as_request_error(error)
    status, code = next(_STATUSES[kind] for kind in type(failure).mro() if kind in _STATUSES)
    message, paths = str(failure), paths or {}
    # Messages compare these two limits, which the dialects call by several names.
    for name in paths.keys() & {"max_tokens", "min_tokens"}:
        message = message.replace(name, paths[name].rpartition(".")[2])
    # A dialect may make several messages of one, or one of its system prompt.
    message = _MESSAGE_PATH.sub(lambda found: paths.get(found[1], found[0]), message)
    # Below the top level the layouts differ, so only the message says more.
    param = paths.get((failure.param or "").partition(".")[0].partition("[")[0])
    headers = _HEADERS.get(status)
    converted = HttpError(
        status, message, param=param, code=code, headers=headers, loggable=failure.cause
    )
    converted.__context__ = error  # So that the log of refusals frees its traceback too.
    return converted


@contextmanager
def naming_fields(paths: Mapping[str, str]) -> Iterator[None]:
    """Makes a refusal name the fields as the client wrote them."""
    try:
        yield
    except errors.InvalidRequestError as error:
        raise as_http_error(error, paths) from None
