"""The truedraft SDK: clients for a running server, their results and their errors."""

from truedraft._async_client import AsyncClient, AsyncStream
from truedraft._client import Client, Stream
from truedraft._errors import (
    AuthenticationError,
    DeadlineExceededError,
    InternalError,
    InvalidRequestError,
    OverloadedError,
    RequestCancelledError,
    ResumeError,
    TruedraftError,
    UnavailableError,
)
from truedraft._options import ChatOptions, Options
from truedraft._results import (
    Chunk,
    Completion,
    PrefillProgress,
    ServerInfo,
    TokenLogprob,
    TokenTrace,
    ToolCall,
    ToolCallDelta,
)

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "AuthenticationError",
    "ChatOptions",
    "Chunk",
    "Client",
    "Completion",
    "DeadlineExceededError",
    "InternalError",
    "InvalidRequestError",
    "Options",
    "OverloadedError",
    "PrefillProgress",
    "RequestCancelledError",
    "ResumeError",
    "ServerInfo",
    "Stream",
    "TokenLogprob",
    "TokenTrace",
    "ToolCall",
    "ToolCallDelta",
    "TruedraftError",
    "UnavailableError",
]
