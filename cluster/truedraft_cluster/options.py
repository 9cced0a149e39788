"""What a user chooses about an engine and a server."""

from dataclasses import dataclass
from typing import Literal

from truedraft_workers.spec import Dtype, Matmul, Transport


@dataclass(frozen=True)
class EngineOptions:
    model: str
    revision: str | None = None
    draft: str | None = None
    """A hub id or folder, or None for plain decoding."""
    draft_revision: str | None = None
    width: int | None = None
    """Drafted tokens in a round, or None for `auto`."""
    tp: int = 1
    dtype: Dtype = "auto"
    context_length: int | None = None
    max_running_requests: int = 64
    prefill_chunk: int = 128
    """Prompt tokens processed in a round, over all requests."""
    kv_cache_tokens: int | None = None
    """The size of each KV pool, or None to size it from free memory."""
    threads: int | None = None
    """Compute threads for each rank, or None to divide the allowed cores."""
    transport: Transport | Literal["auto"] = "auto"
    matmul: Matmul = "exact"
    allow_inexact: bool = False


@dataclass(frozen=True)
class ListenOptions:
    """Port 0 takes any free port."""

    host: str = "127.0.0.1"
    grpc_port: int = 50051
    http_port: int = 8000
