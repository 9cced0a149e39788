"""The ways a request can end without an answer. Each transport maps them to its own statuses."""

# gRPC drops a status message that is over 8 KiB once escaped, and a character can take 12 bytes.
_MAX_MESSAGE_CHARACTERS = 500


class RequestError(Exception):
    """The message is one line with the cause. It is meant for the client, and never logged."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message[:_MAX_MESSAGE_CHARACTERS].split()))


class InvalidRequestError(RequestError):
    """The request cannot be served as written."""


class ContextLengthError(InvalidRequestError):
    """Clients know it by the words "This model's maximum context length is", and then trim."""


class OverloadedError(RequestError):
    """The queue is full."""


class UnavailableError(RequestError):
    """The server is starting or stopping, or has lost its replica."""


class ResumeError(RequestError):
    """This server would not give the rest of a stream as the one that began it."""


class GenerationError(RequestError):
    """This request alone failed while it ran."""
