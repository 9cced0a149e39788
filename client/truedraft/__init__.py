"""The truedraft SDK: clients for a running server, their results and their errors."""

from truedraft._async_client import AsyncClient, AsyncStream
from truedraft._client import Client, Stream
from truedraft._errors import (
    DeadlineExceededError,
    InternalError,
    InvalidRequestError,
    OverloadedError,
    RequestCancelledError,
    TruedraftError,
    UnavailableError,
)
from truedraft._results import Chunk, Completion, ServerInfo, TokenTrace

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Chunk",
    "Client",
    "Completion",
    "DeadlineExceededError",
    "InternalError",
    "InvalidRequestError",
    "OverloadedError",
    "RequestCancelledError",
    "ServerInfo",
    "Stream",
    "TokenTrace",
    "TruedraftError",
    "UnavailableError",
]
