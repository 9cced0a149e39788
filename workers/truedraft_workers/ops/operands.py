"""The operands of the ops. A recorded op reads their contents afresh every time that it runs."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

import torch

from truedraft_workers import _native
from truedraft_workers.config.attention import Window
from truedraft_workers.protocol.sampling_params import SAMPLING_OPTIONS, SamplingParams

Placement = Literal["store", "add"]
"""Whether a result replaces what its buffer holds, or is added to it."""
Glu = Literal["swiglu", "geglu", "swiglu_oai"]
"""How a gate and an up projection are joined. `csrc/ops/operands.h` has the formulas."""
GLUS: tuple[Glu, ...] = get_args(Glu)
Epilogue = Literal[Placement, Glu]
"""For a matrix product. A `Glu` takes alternate panels of the weight as gate and up."""
Activation = Literal["identity", "sigmoid", "silu", "gelu", "gelu_tanh", "signed_sqrt"]

PICK_WIDTH = 1 + 2 * _native.PICK_CHOICES
TOP_LOGITS_WIDTH = 1 + 2 * _native.TOP_LOGPROBS
MAX_INDEXER_COLUMNS = 1 << 16
"""An indexer's queries must fit in a thread's scratch memory."""


class Count:
    """How many rows are in use, in all the buffers that share this count."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.tensor = torch.zeros(1, dtype=torch.int32)
        self._cell = self.tensor.numpy()

    def get(self) -> int:
        return int(self._cell[0])

    def set(self, rows: int) -> None:
        if rows > self.capacity:
            raise ValueError(f"{rows} rows do not fit in buffers of {self.capacity}")
        self._cell[0] = rows


@dataclass(frozen=True)
class Rows:
    """fp32 activations, [capacity, width], of which the first `count` rows are in use."""

    tensor: torch.Tensor
    count: Count

    @staticmethod
    def allocate(count: Count, width: int) -> "Rows":
        return Rows(torch.empty(count.capacity, width, dtype=torch.float32), count)

    @property
    def width(self) -> int:
        return self.tensor.shape[1]

    def columns(self, span: range) -> "Rows":
        return Rows(self.tensor[:, span.start : span.stop], self.count)

    def used(self) -> torch.Tensor:
        return self.tensor[: self.count.get()]


@dataclass(frozen=True)
class Layout:
    """Where each row of a pass sits, as int32. `csrc/ops/operands.h` describes the fields."""

    position: torch.Tensor
    slot: torch.Tensor
    parent: torch.Tensor
    visible: torch.Tensor
    table: torch.Tensor
    pages: torch.Tensor
    window_pages: torch.Tensor | None = None
    """The page tables of the sliding-window pool, if the model has one."""
    entries: Count | None = None
    """How much of the page tables is in use, so that a GPU is sent only that much."""

    def pages_of(self, windowed: bool) -> torch.Tensor:
        return self.window_pages if windowed and self.window_pages is not None else self.pages


@dataclass(frozen=True)
class Slots:
    """Each row's slots of recurrent state, as int32. `csrc/ops/recurrent.h` describes them."""

    source: torch.Tensor
    keep: torch.Tensor
    snapshot: torch.Tensor


@dataclass(frozen=True)
class KvPages:
    """One layer's keys and values: [pages, KV heads, 2, 16 tokens x padded head size and scale]."""

    tensor: torch.Tensor
    head_dim: int
    first_slot: int = 0
    """Earlier slots are empty, and attention skips them."""
    windowed: bool = False
    """Whether its pages come from the sliding-window pool."""


@dataclass(frozen=True)
class RowPages:
    """One layer's cached vectors: [pages, entries, padded width and scales]."""

    tensor: torch.Tensor
    width: int
    every: int = 1
    """How many tokens one entry stands for."""
    first_slot: int = 0
    windowed: bool = False


@dataclass(frozen=True)
class Entries:
    """An entry whose last token is on a tree's side branch is in `displaced`, under that slot."""

    in_place: RowPages
    displaced: RowPages


@dataclass(frozen=True)
class Routes:
    """Which experts the rows of a pass go to. `csrc/ops/products.h` describes the fields."""

    chosen: int
    experts: torch.Tensor
    weights: torch.Tensor
    places: torch.Tensor
    rows: torch.Tensor
    starts: torch.Tensor
    pairs: Count


@dataclass(frozen=True)
class HeadNorms:
    """RMSNorm weights that apply to each query and key head before it is rotated."""

    q: torch.Tensor
    k: torch.Tensor
    eps: float


class ChosenGroups(NamedTuple):
    """What a row attends to: the groups of positions that it has chosen, and the unfinished one."""

    indices: torch.Tensor
    """As `select_entries` gives them."""
    tokens: int
    """The positions in a group."""


@dataclass(frozen=True)
class NgramHashing:
    """The tensors are int64. `HashNgrams` in `csrc/ops.h` describes the fields."""

    multipliers: torch.Tensor
    sizes: torch.Tensor
    offsets: torch.Tensor
    end_token: int
    part_ids: int
    part_stride: int

    @property
    def longest(self) -> int:
        return len(self.multipliers)

    @property
    def heads(self) -> int:
        """For each length of n-gram."""
        return len(self.sizes) // (self.longest - 1)


class DeltaInputs(NamedTuple):
    q: Rows
    k: Rows
    v: Rows
    a: Rows
    b: Rows


class LogitsParams(NamedTuple):
    """What `process_logits` applies to one row. By default it changes nothing."""

    sampling: SamplingParams = SamplingParams()
    seen: bytes = b""
    """The tokens that penalties count, as int32: `prompt_count` of the prompt, then the output."""
    prompt_count: int = 0
    biases: bytes = b""
    """`sampling.logit_bias`, as pairs of an int32 and an fp32."""
    allowed: bytes | None = None
    """A bit for each token, in whole 32-bit words."""

    def with_only_top_k(self, top_k: int) -> "LogitsParams":
        """Replaces the filters with one that keeps `top_k` tokens, even in greedy decoding."""
        return self._replace(sampling=_only_top_k(self.sampling, top_k))


@lru_cache(256)
def _only_top_k(sampling: SamplingParams, top_k: int) -> SamplingParams:
    """It is cached because a drafter asks again for every row that it drafts."""
    return replace(sampling.without_filters(), temperature=1.0, top_k=top_k)


class LogitsTable:
    """The `LogitsParams` of each row of a pass, which the host sets before each run."""

    def __init__(self, capacity: int) -> None:
        self.rows = [LogitsParams()] * capacity
        self._native = _native.LogitsTable(capacity)
        """The same as C++ structs, which point to the bytes that `rows` keeps alive."""

    def __setitem__(self, row: int, params: LogitsParams) -> None:
        struct = self._native.row(row)
        struct.set_lists(params.seen, params.prompt_count, params.biases, params.allowed)
        self.rows[row] = params
        for name in SAMPLING_OPTIONS:
            setattr(struct, name, getattr(params.sampling, name))

    def data_ptr(self) -> int:
        return self._native.data_ptr()


def require(shapes_fit: bool, op: str) -> None:
    if not shapes_fit:
        raise ValueError(f"the operands of {op} do not fit each other")


def window_limits(window: Window) -> tuple[int, int]:
    """How many positions a row sees behind and ahead of its own, as the kernels take them."""
    behind, ahead = (_native.UNLIMITED if n is None else n for n in (window.behind, window.ahead))
    require(behind >= 0 and ahead >= 0, "attention")
    return min(behind, _native.UNLIMITED), min(ahead, _native.UNLIMITED)
