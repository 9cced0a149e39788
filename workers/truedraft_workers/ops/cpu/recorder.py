"""How CPU ops are recorded: the program, the thread pool and the buffers that all ops share."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from numpy.typing import NDArray

from truedraft_workers import _native
from truedraft_workers.config.kv_cache import KvDtype
from truedraft_workers.config.model import Dtype, kv_format
from truedraft_workers.ops.interface import RankGroup
from truedraft_workers.ops.operands import Count, Layout, LogitsTable, Rows, require
from truedraft_workers.protocol.rank_config import Cores, Matmul
from truedraft_workers.utils.arena import Arena

_ATTENTION_PARTIALS = 4 << 20
"""Floats for the results of attention's segments, when threads divide one row's keys."""


class CpuProgram:
    """Consecutive native ops run in one call, with no Python between them."""

    def __init__(self, pool: _native.ThreadPool, kernel_set: str) -> None:
        self._pool = pool
        self._kernel_set = kernel_set
        self._steps: list[Callable[[], None]] = []
        self._open: _native.Program | None = None
        self._operands: list[object] = []

    @property
    def native(self) -> _native.Program:
        """Where the next native op is recorded."""
        if self._open is None:
            self._open = _native.Program(self._pool, self._kernel_set)
            self._steps.append(self._open.run)
        return self._open

    def call(self, step: Callable[[], None]) -> None:
        """Records a step that runs in Python."""
        self._open = None
        self._steps.append(step)

    def address(self, operand: torch.Tensor | LogitsTable | None) -> int:
        """The program keeps the operand alive, so that the address stays valid."""
        if operand is None:
            return 0
        self._operands.append(operand)
        return operand.data_ptr()

    def rows(self, x: Rows) -> _native.Rows:
        data, count = self.address(x.tensor), self.address(x.count.tensor)
        return _native.Rows(data, x.tensor.stride(0), x.width, count)

    def run(self) -> None:
        for step in self._steps:
            step()


class CpuCommunicator(RankGroup, Protocol):
    """All ranks must run the same gathers, over the same rows, in the same order."""

    def record_gather(self, program: CpuProgram, x: Rows, shards: Sequence[range]) -> None: ...

    def raise_if_broken(self) -> None:
        """Raises if a gather has failed, so that its result is never used."""


class HostMemory:
    keys_by_token = False

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return Arena().zeros(shape, dtype)

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def array(self, tensor: torch.Tensor) -> Any:
        # Unlike torch, numpy wakes no threads to copy a row.
        return tensor.numpy()

    def copy(self, array: Any) -> Any:
        return array.copy()

    def fetch(self, array: NDArray[Any]) -> NDArray[Any]:
        return array


class Recorder:
    matmul_kind: Matmul = "exact"
    memory = HostMemory()
    _program: CpuProgram

    def __init__(
        self,
        cores: Cores,
        kernel_set: str,
        dtype: Dtype,
        comm: CpuCommunicator,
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
    def record(self) -> Iterator[CpuProgram]:
        self._program = CpuProgram(self._pool, self.kernel_set)
        self.recorded: dict[Hashable, Rows] = {}
        yield self._program
        if self.comm.size > 1:
            self._program.call(self.comm.raise_if_broken)
        del self._program

    def allocate(self, count: Count, width: int) -> Rows:
        return Rows.allocate(count, width)

    def scratch(self, name: str, count: Count, width: int) -> Rows:
        key = (name, count.capacity, width)
        if key not in self._scratch:
            self._scratch[key] = Rows.allocate(count, width).tensor
        return Rows(self._scratch[key], count)

    def all_gather(self, x: Rows, shards: Sequence[range]) -> None:
        require(len(shards) == self.comm.size and shards[-1].stop == x.width, "all_gather")
        self.comm.record_gather(self._program, x, shards)

    def _layout(self, layout: Layout, windowed: bool = False) -> _native.Layout:
        at = self._program.address
        rows = at(layout.position), at(layout.slot), at(layout.parent), at(layout.visible)
        return _native.Layout(*rows, at(layout.table), at(layout.pages_of(windowed)))
