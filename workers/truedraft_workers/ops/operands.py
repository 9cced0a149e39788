"""Activations and the description of a pass. A recorded op reads them afresh on every replay."""

import ctypes
from dataclasses import dataclass

import torch


class Count:
    """How many rows of some buffers are in use."""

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
    """The same tables for the window's pool, if it has its own."""
    entries: Count | None = None
    """How much of the tables is in use, if not all. A GPU is sent no more."""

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
    """Earlier ones hold nothing, and attention skips them."""
    windowed: bool = False
    """Its pages are those of the window's pool."""


@dataclass(frozen=True)
class RowPages:
    """One layer's cached vectors: [pages, entries, padded width and scales]."""

    tensor: torch.Tensor
    width: int
    every: int = 1
    """Tokens for each entry."""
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


class LogitsParams(ctypes.Structure):
    """One row's options. `csrc/ops.h` describes the fields. It keeps its bytes alive."""

    _fields_ = (
        ("seen", ctypes.c_char_p),
        ("biases", ctypes.c_char_p),
        ("allowed", ctypes.c_char_p),
        ("seen_count", ctypes.c_int32),
        ("prompt_count", ctypes.c_int32),
        ("bias_count", ctypes.c_int32),
        ("repetition_penalty", ctypes.c_float),
        ("frequency_penalty", ctypes.c_float),
        ("presence_penalty", ctypes.c_float),
        ("temperature", ctypes.c_float),
        ("top_k", ctypes.c_int32),
        ("top_p", ctypes.c_float),
        ("min_p", ctypes.c_float),
    )
