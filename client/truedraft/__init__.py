"""The truedraft SDK: clients, a client with a server of its own, results and errors."""

from truedraft._async_client import AsyncClient, AsyncStream
from truedraft._client import Client, Stream
from truedraft._engine_options import EngineOptions
from truedraft._errors import (
    AuthenticationError,
    DeadlineExceededError,
    InternalError,
    InvalidRequestError,
    OverloadedError,
    RequestCancelledError,
    ResumeError,
    StartError,
    TruedraftError,
    UnavailableError,
)
from truedraft._llm import LLM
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
    "LLM",
    "AsyncClient",
    "AsyncStream",
    "AuthenticationError",
    "ChatOptions",
    "Chunk",
    "Client",
    "Completion",
    "DeadlineExceededError",
    "EngineOptions",
    "InternalError",
    "InvalidRequestError",
    "Options",
    "OverloadedError",
    "PrefillProgress",
    "RequestCancelledError",
    "ResumeError",
    "ServerInfo",
    "StartError",
    "Stream",
    "TokenLogprob",
    "TokenTrace",
    "ToolCall",
    "ToolCallDelta",
    "TruedraftError",
    "UnavailableError",
]
