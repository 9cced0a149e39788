"""What all ops share: the threads, the program being recorded and its scratch buffers."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch

from truedraft_workers import _native
from truedraft_workers.config.attention import Window
from truedraft_workers.distributed.communicator import Communicator
from truedraft_workers.ops.cpu.program import Program
from truedraft_workers.ops.operands import Count, Layout, Rows
from truedraft_workers.protocol.rank_config import Cores, Dtype, KvDtype, Matmul, kv_format
from truedraft_workers.quantization.packed import FLOAT_FORMATS
from truedraft_workers.utils.arena import HostMemory

Placement = Literal["store", "add"]
"""Whether a result replaces what its buffer holds, or is added to it."""

CACHE_FORMATS = FLOAT_FORMATS | {torch.int8: _native.Format.int8}
_ATTENTION_PARTIALS = 4 << 20


class Recorder:
    matmul_kind: Matmul = "exact"
    memory = HostMemory()
    _program: Program

    def __init__(
        self,
        cores: Cores,
        kernel_set: str,
        dtype: Dtype,
        comm: Communicator,
        kv_dtype: KvDtype = "auto",
    ) -> None:
        self.cores = cores
        self.kernel_set = kernel_set
        self.dtype = dtype
        self.kv_format = kv_format(dtype, kv_dtype)
        self.comm = comm
        self._pool = _native.ThreadPool(cores.pins, not cores.shared)
        self._scratch: dict[tuple[str, int, int], torch.Tensor] = {}
        self._partials = torch.empty(_ATTENTION_PARTIALS, dtype=torch.float32)

    @contextmanager
    def record(self) -> Iterator[Program]:
        self._program = Program(self._pool, self.kernel_set)
        self.recorded: dict[Hashable, Rows] = {}
        """What the program being recorded has already computed, for layers to share."""
        yield self._program
        if self.comm.size > 1:
            self._program.call(self.comm.raise_if_broken)
        del self._program

    def allocate(self, count: Count, width: int) -> Rows:
        return Rows.allocate(count, width)

    def scratch(self, name: str, count: Count, width: int) -> Rows:
        """A buffer that every caller with the same name and shape reuses, in any program."""
        key = (name, count.capacity, width)
        if key not in self._scratch:
            self._scratch[key] = Rows.allocate(count, width).tensor
        return Rows(self._scratch[key], count)

    def all_gather(self, x: Rows, shards: Sequence[range]) -> None:
        """Rank r holds the columns `shards[r]` of `x`. Afterwards every rank holds them all."""
        require(len(shards) == self.comm.size and shards[-1].stop == x.width, "all_gather")
        self.comm.record_gather(self._program, x, shards)

    def _layout(self, layout: Layout, windowed: bool = False) -> _native.Layout:
        at = self._program.address
        rows = at(layout.position), at(layout.slot), at(layout.parent), at(layout.visible)
        return _native.Layout(*rows, at(layout.table), at(layout.pages_of(windowed)))


def native_window(window: Window) -> _native.Window:
    return _native.Window(window_limit(window.behind), window_limit(window.ahead), window.anchored)


def require(shapes_fit: bool, op: str) -> None:
    if not shapes_fit:
        raise ValueError(f"the operands of {op} do not fit each other")


def window_limit(positions: int | None) -> int:
    require(positions is None or positions >= 0, "attention")
    return _native.UNLIMITED if positions is None else min(positions, _native.UNLIMITED)
