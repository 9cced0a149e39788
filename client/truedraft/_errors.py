"""The errors that the SDK raises, and the gRPC statuses behind them."""

import grpc

USE_THE_GRPC_PORT = (
    "give the server's gRPC port, which is 50051 by default, or use an OpenAI client for HTTP"
)
# What gRPC says of a peer that speaks only HTTP/1, in the clear and under TLS.
_SIGNS_OF_HTTP = ("connect an http1.x server", "missing selected ALPN")


class TruedraftError(Exception):
    """The base of every SDK error. The message is one line with the cause."""


class InvalidRequestError(TruedraftError, ValueError):
    """The SDK or the server refused the arguments. Sending them again will not help."""


class AuthenticationError(TruedraftError):
    """The server has an API key, and the client sent none or another."""


class UnavailableError(TruedraftError):
    """The server cannot be reached, is starting or stopping, or could not recover a worker."""


class DeadlineExceededError(TruedraftError, TimeoutError):
    """The call's `timeout` passed, and the server has dropped the request."""


class OverloadedError(TruedraftError):
    """The server's queue is full. The request did not start, and can be sent again later."""


class RequestCancelledError(TruedraftError):
    """The call was cancelled, as happens when its client is closed."""


class ResumeError(UnavailableError):
    """A stream broke off, and the server that answers now cannot give the rest of it."""


class NotGrpcError(UnavailableError):
    """The address is an HTTP port, which no retry will change."""


class InternalError(TruedraftError):
    """The request failed inside the server."""


class StartError(TruedraftError):
    """`LLM` could not start its server."""


def cannot_resume(address: str, cause: object) -> ResumeError:
    return ResumeError(f"the server at {address} cannot resume the stream: {cause}")


def from_rpc_error(error: grpc.RpcError, address: str) -> TruedraftError:
    details = " ".join((error.details() or "no details").split())
    match error.code():
        case grpc.StatusCode.UNAVAILABLE if any(sign in details for sign in _SIGNS_OF_HTTP):
            return NotGrpcError(f"{address} speaks HTTP, and not gRPC: {USE_THE_GRPC_PORT}")
        case grpc.StatusCode.INVALID_ARGUMENT:
            return InvalidRequestError(details)
        # gRPC reports a message over its size limit with the status that a full queue has.
        case grpc.StatusCode.RESOURCE_EXHAUSTED if "larger than max" in details:
            return InvalidRequestError(f"the request is too large: {details}")
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return OverloadedError(details)
        case grpc.StatusCode.FAILED_PRECONDITION:
            return cannot_resume(address, details)
        case grpc.StatusCode.UNAUTHENTICATED:
            return AuthenticationError(f"the server at {address} refused the call: {details}")
        case grpc.StatusCode.UNIMPLEMENTED:
            return InternalError(
                f"the server at {address} is too old for this call, or is not truedraft's "
                f"(UNIMPLEMENTED: {details})"
            )
        case grpc.StatusCode.UNAVAILABLE:
            return UnavailableError(f"the server at {address} is unavailable: {details}")
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return DeadlineExceededError(f"the server at {address} did not finish in time")
        case grpc.StatusCode.CANCELLED:
            return RequestCancelledError(f"the request was cancelled: {details}")
        case grpc.StatusCode.INTERNAL:
            return InternalError(details)
        case code:
            return InternalError(f"the server at {address} answered {code.name}: {details}")
