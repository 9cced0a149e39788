"""What a rank is told when it starts, and what it reports once it is ready."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Protocol

from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.config.kv_cache import KvDtype
from truedraft_workers.config.model import Dtype, Quantization
from truedraft_workers.protocol.cost_model import PassCosts

Device = Literal["cpu", "cuda"]
Matmul = Literal["exact", "vendor"]
Numerics = Literal["fma", "amx"]
Transport = Literal["shm", "gloo", "nccl"]


@dataclass(frozen=True)
class WindowPool:
    """The pool of sliding-window layers. A sequence frees pages over `reach` positions behind."""

    reach: int
    pages: int


@dataclass(frozen=True)
class Limits:
    """The largest plan that a rank must be able to run."""

    context_length: int
    """`Step.end + Step.width` never exceeds this."""
    sequences: int
    """The most sequences in a round."""
    width: int
    """The most drafts for a sequence in a round, unless its request chooses."""
    prefill_tokens: int
    """The most prefill rows in a round, over all sequences."""
    pages: int
    """Pages in each pool."""
    request_width: int = 0
    """A request may choose this many drafts, even if `width` is less."""
    round_drafts: int | None = None
    """A cap on the drafts of all sequences together, if memory cannot hold `widest` for each."""
    window: WindowPool | None = None
    """Without it, the target's sliding-window layers use the same pages as its other layers."""
    draft_window: WindowPool | None = None
    """Replaces the drafter's pool, if all of its layers have a sliding window."""
    states: int = 0
    """Slots for the target's recurrent state, if it has any."""
    draft_states: int = 0
    """The same for a draft model. Ranks add a scratch slot for each sequence."""
    whole_image: int = 0
    """If an image's tokens see each other, their most. A round exceeds its prefill to hold them."""

    @property
    def for_drafter(self) -> "Limits":
        """The limits of a drafter that has a pool of its own."""
        pages = self.draft_window.pages if self.draft_window else self.pages
        states = self.draft_states and self.draft_states + self.sequences
        return replace(self, pages=pages, window=None, draft_window=None, states=states)

    @property
    def widest(self) -> int:
        return max(self.width, self.request_width)

    @property
    def prefill_rows(self) -> int:
        return self.prefill_tokens + self.whole_image

    @property
    def rows(self) -> int:
        return self.prefill_rows + self.sequences * (self.widest + 1)

    def widest_among(self, sequences: int) -> int:
        """The most drafts for each, when this many sequences decode in one round."""
        if self.round_drafts is None:
            return self.widest
        return min(self.widest, self.round_drafts // max(1, sequences))


class RendezvousStore(Protocol):
    """A key-value store through which the ranks of a group rendezvous."""

    def post(self, key: str, value: bytes) -> None: ...

    def read(self, key: str) -> bytes:
        """Waits until some rank has posted it."""


@dataclass(frozen=True)
class Topology:
    """Where the ranks of a group on several hosts are."""

    rank_hosts: tuple[int, ...]
    """Each rank's index into `addresses`. They count up from 0, so a host's ranks are together."""
    addresses: tuple[str, ...]
    """Each host's IP address, the only one that its ranks listen on. Two may be equal."""
    store: RendezvousStore


@dataclass(frozen=True)
class Group:
    """How the ranks of one replica find each other."""

    size: int = 1
    transport: Transport = "shm"
    rendezvous_path: str = ""
    """A file that does not exist yet, under /dev/shm for `shm`. Unused by a group of one.

    The ranks create it and remove it. Whoever kills ranks that are starting removes it too.
    On several hosts, `shm` uses this path plus `-` and the host's index, and `gloo` uses none.
    """
    topology: Topology | None = None
    """With it, `shm` means shared memory within each host and gloo between them."""


@dataclass(frozen=True)
class Cores:
    """A rank computes on one thread for each entry of `ids`."""

    ids: tuple[int, ...]
    shared: bool = False
    """Other compute threads use the same cores, so waits sleep and never spin."""
    memory_nodes: tuple[int, ...] = ()
    """The NUMA nodes to take memory from. Empty leaves that to the kernel."""
    roam: tuple[int, ...] = ()
    """If there are any, no thread is pinned: the kernel moves them all among these CPUs."""

    @property
    def affinity(self) -> tuple[int, ...]:
        """Where the rank's process may run."""
        return self.roam or self.ids

    @property
    def pins(self) -> list[int]:
        """The CPU of each compute thread, or -1 for one that is not pinned."""
        return [-1] * len(self.ids) if self.roam else list(self.ids)


@dataclass(frozen=True)
class RankSpec:
    target: Checkpoint
    draft: Checkpoint | None
    limits: Limits
    cores: Cores
    index: int = 0
    group: Group = Group()
    dtype: Dtype = "auto"
    kv_dtype: KvDtype = "auto"
    matmul: Matmul = "exact"
    allow_inexact: bool = False
    isa: str | None = None
    """A kernel set by name, or None for the machine's best of class `fma`."""
    quantize: Quantization | None = None
    draft_quantize: Quantization | None = None
    drafts_itself: bool = False
    """`draft` is the target's checkpoint again, and uses the target's pool."""
    adaptive: bool = False
    """Plans will carry a cost model, so the rank times its passes during warm-up."""
    tokenizer_json: str | None = None
    """The target's tokenizer as the server loaded it, for grammars. None reads its file."""
    gpu: int | None = None
    """The index of the GPU that computes in place of the cores."""
    cache_dir: Path | None = None
    cache_dir_bytes: float = 0


@dataclass(frozen=True)
class RankInfo:
    kernel_set: str
    matmul: Matmul
    """The path in use, which is not the one asked for if that failed the start-up check."""
    exact: bool
    numerics_class: str
    numerics_version: int
    system_fingerprint: str
    weight_bytes: int
    """This rank's share of the target and the drafter."""
    warnings: tuple[str, ...]
    costs: PassCosts | None = None
    """Measured if the rank is adaptive."""
    rough_costs: PassCosts | None = None
    """Measured more briefly at a fixed width, to size chunks and to estimate the speed-up."""
