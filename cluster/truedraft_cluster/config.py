"""The options of an engine and of the server around it, as the command line sets them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from truedraft_workers.config.drafter import NetworkKind
from truedraft_workers.config.images import DEFAULT_MAX_IMAGE_TOKENS
from truedraft_workers.config.kv_cache import KvDtype
from truedraft_workers.config.model import Dtype, Quantization
from truedraft_workers.protocol.rank_config import Device, Matmul, Numerics, Transport

AUTO = "auto"
"""The target's MTP head if it has one, and otherwise prompt lookup."""
LOOKUP = "lookup"
MTP = "mtp"
SELF = "self"

DEFAULT_CACHE_DIR_GIB = 20

ToolFormat = Literal[
    "llama3",
    "qwen",
    "qwen-xml",
    "deepseek-v4",
    "dots",
    "muse",
    "granite",
    "mistral",
    "mistral-args",
    "harmony",
    "gemma4",
    "glm4",
    "glm4.5",
    "glm4.7",
    "lfm2",
    "generic",
    "none",
]
ReasoningFormat = Literal["think", "muse", "harmony", "gemma4", "mistral", "granite", "none"]


@dataclass(frozen=True)
class ClusterOptions:
    """Which Ray cluster the actors run on, and the timeouts after which one counts as lost.

    With neither address, the engine starts a private cluster on loopback.
    """

    ray_address: str | None = None
    """HOST:PORT of the head of a cluster that this host has joined."""
    ray_head: str | None = None
    """HOST[:PORT] at which to start a head, which ends with the engine."""
    hosts: int | None = None
    """How many hosts to wait for and use, or None for those that have already joined."""
    step_timeout_seconds: float = 300.0
    heartbeat_timeout_seconds: float = 10.0
    in_process: bool = False
    """Runs one replica on this host without Ray. Nothing watches it or rebuilds it."""


@dataclass(frozen=True)
class EngineOptions:
    model: str
    revision: str | None = None
    draft: str | None = None
    """A hub id, a folder, `AUTO`, `LOOKUP`, `MTP` or `SELF`, or None for plain decoding."""
    draft_revision: str | None = None
    lora: str | None = None
    """The hub id or folder of a PEFT adapter, which is merged into the target as it loads."""
    lora_revision: str | None = None
    width: int | None = None
    """Draft tokens per request in a round, or None for `auto`."""
    tp: int | None = 1
    """Ranks in each replica, or None for `auto`."""
    dtype: Dtype = "auto"
    context_length: int | None = None
    max_running_requests: int = 64
    prefill_chunk: int = 512
    """The most prompt tokens in a round, over all requests. Slow rounds get fewer."""
    kv_cache_tokens: int | None = None
    """The size of each KV pool, or None to size it from free memory."""
    threads: int | None = None
    """Compute threads for each rank, or None to divide the allowed cores."""
    transport: Transport | Literal["auto"] = "auto"
    matmul: Matmul = "exact"
    allow_inexact: bool = False
    quantize: Quantization | None = None
    draft_quantize: Quantization | Literal["auto", "none"] = "auto"
    kv_cache_gib: float | None = None
    """The size of all KV pools together, in place of `kv_cache_tokens`."""
    memory_fraction: float | None = None
    """The share of memory for weights plus KV pools, in place of either size."""
    prefix_cache: bool = True
    draft_kind: NetworkKind | None = None
    """The kind of drafter that the user named, which the checkpoint is checked against."""
    replicas: int = 1
    cpu_bind: str | None = None
    """A list of CPUs for each rank, as in `0-31|32-63`."""
    cluster: ClusterOptions = ClusterOptions()
    kv_dtype: KvDtype = "auto"
    numerics: Numerics | None = None
    """None is `fma`, unless TRUEDRAFT_ISA names a kernel set of another class."""
    device: Device = "cpu"
    mmproj: str | None = None
    """A GGUF model's vision tower, "none" to serve only text, or None for the one beside it."""
    max_image_tokens: int = DEFAULT_MAX_IMAGE_TOKENS
    """The most tokens of one picture, with all of its tiles. A larger one is scaled down."""
    cache_dir: Path | None = None
    """Where each host keeps prefixes, so that they outlive eviction and restarts."""
    cache_dir_gib: float | None = None
    """The most that they take there, or None for `DEFAULT_CACHE_DIR_GIB`."""

    @property
    def draft_checkpoint(self) -> str | None:
        """The drafter's hub id or folder, if it has a checkpoint of its own."""
        return None if self.draft in (AUTO, LOOKUP, MTP, SELF) else self.draft

    @property
    def draft_quantization(self) -> Quantization | None:
        if self.draft_quantize == "auto":
            return "int4" if self.draft == SELF else "int8"
        return None if self.draft_quantize == "none" else self.draft_quantize

    @property
    def adapts(self) -> bool:
        """Whether the number of draft tokens is chosen anew in each round (`--width auto`)."""
        return self.draft is not None and self.width is None

    @property
    def looks_up(self) -> bool:
        """Whether prompt lookup proposes draft tokens, alone or beside a drafter."""
        return self.adapts or self.draft == LOOKUP


@dataclass(frozen=True)
class Tls:
    """The paths of the server's PEM files."""

    certificate_chain: Path
    private_key: Path


@dataclass(frozen=True)
class ListenOptions:
    """Where the server listens, and who may call it. Port 0 takes any free port."""

    host: str = "127.0.0.1"
    grpc_port: int = 50051
    http_port: int = 8000
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    """Each key is a tenant of its own."""
    private: bool = False
    """Whether health checks and metrics need a key too, as on a server that a command starts."""
    tls: Tls | None = None
    keepalive_seconds: float = 60.0
    """How long a gRPC connection may be silent before the server pings it."""
    allow_unauthenticated: bool = False
    """Whether the server may listen beyond loopback without a key."""
    allowed_origins: tuple[str, ...] = ()
    """The origins of web pages that may call the server, as `scheme://host[:port]`, or `*`."""
    allowed_hosts: tuple[str, ...] = ()
    """Host names, besides loopback's, that a server without a key answers to, or `*`."""


@dataclass(frozen=True)
class ServiceOptions:
    """How requests are read and answers are presented."""

    model_name: str | None = None
    """What clients call the model, or None for its hub id or folder."""
    chat_template: Path | None = None
    """A Jinja file that replaces the checkpoint's template."""
    tool_format: ToolFormat | Literal["auto"] = "auto"
    reasoning_format: ReasoningFormat | Literal["auto"] = "auto"
    log_seconds: float = 0.0
    """The interval between log lines with speed and acceptance rate. Zero turns them off."""
    recovery_seconds: float = 600.0
    """How long a request waits while no replica is up."""
    log_requests: bool = False
    """Whether to log a line when a request ends."""
    allowed_media_domains: tuple[str, ...] = ()
    """The hosts from which a picture's URL may be fetched."""
    needs_chat: bool = False
    """Whether to refuse a model that cannot chat, instead of downloading it for raw prompts."""
