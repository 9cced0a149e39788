"""What all ops on a GPU share: the program being recorded, its buffers and its launches."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from truedraft_workers.comm.base import Alone
from truedraft_workers.comm.nccl import Nccl
from truedraft_workers.ops.gpu.device import Gpu, Step
from truedraft_workers.ops.gpu.kernels import rows as row_kernels
from truedraft_workers.ops.gpu.kernels.declare import Kernel
from truedraft_workers.ops.gpu.kernels.layout import FIELDS
from truedraft_workers.ops.gpu.kernels.tiles import COLUMNS, ROWS
from truedraft_workers.ops.gpu.program import GpuProgram, bound
from truedraft_workers.ops.operands import Count, Layout, Rows
from truedraft_workers.ops.recorder import window_limit
from truedraft_workers.parts.positions import Window
from truedraft_workers.spec import Cores, Dtype, KvDtype, Matmul, kv_format


class GpuRecorder:
    kernel_set = "triton"
    matmul_kind: Matmul = "exact"
    _program: GpuProgram

    def __init__(
        self, gpu: Gpu, cores: Cores, dtype: Dtype, comm: Alone | Nccl, kv_dtype: KvDtype = "auto"
    ) -> None:
        self.memory = gpu
        self.cores = cores
        self.dtype = dtype
        self.kv_format = kv_format(dtype, kv_dtype)
        self.comm = comm
        self._scratch: dict[Hashable, torch.Tensor] = {}
        self._constants: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._multiples: dict[tuple[Count, int], Count] = {}
        self._wire = gpu.empty((0,), torch.float32)

    @contextmanager
    def record(self) -> Iterator[GpuProgram]:
        self._program = GpuProgram(self.memory)
        self.recorded: dict[Hashable, Rows] = {}
        yield self._program
        del self._program

    def allocate(self, count: Count, width: int) -> Rows:
        return Rows(self.memory.empty((count.capacity, width), torch.float32), count)

    def scratch(self, name: str, count: Count, width: int) -> Rows:
        return Rows(self._shared(name, (count.capacity, width), torch.float32), count)

    def all_gather(self, x: Rows, shards: Sequence[range]) -> None:
        """NCCL wants equal shards, so each travels padded to the widest."""
        comm, gpu, widest = self.comm, self.memory, max(map(len, shards))
        if isinstance(comm, Alone):
            return
        own = x.columns(shards[comm.index])
        edges = torch.tensor([*(shard.start for shard in shards), x.width], dtype=torch.int32)
        edges, count = gpu.place(edges), self._program.count(x.count)

        def plan() -> list[Step]:
            if not (rows := bound(x.count)) or not widest:
                return []
            wire = self._wire_of((comm.size + 1) * rows * widest)
            received, sent = wire.split(comm.size * rows * widest)
            tiles = ceil_div(rows, ROWS.value), ceil_div(widest, COLUMNS.value)
            pack = count, *spread(own), None, sent, widest, own.width
            unpack = count, received, rows, widest, edges, *spread(x)
            return [
                gpu.launch(row_kernels.select_rows, (*tiles, 1), pack, {}),
                partial(comm.gather, received, sent),
                gpu.launch(row_kernels.spread_shards, (*tiles, comm.size), unpack, {}),
            ]

        self._program.add(plan)

    def _launch(
        self,
        kernel: Kernel,
        count: Count,
        grid: tuple[int, int, int],
        *operands: object,
        most: int | None = None,
        **constants: Any,
    ) -> None:
        """`grid` is a program's rows, and then the other two axes. The first has at most `most`."""
        gpu, (height, second, third) = self.memory, grid
        arguments = [self._program.count(count)]
        for operand in operands:
            arguments += spread(operand)
        gpu.check(kernel, arguments)

        def plan() -> list[Step]:
            first = min(ceil_div(bound(count), height), most or count.capacity)
            if first * second * third == 0:
                return []
            return [gpu.launch(kernel, (first, second, third), arguments, constants)]

        self._program.add(plan)

    def _over_tiles(self, kernel: Kernel, out: Rows, *operands: object, **constants: Any) -> None:
        """For kernels whose last operands are `out` and its width."""
        grid = ROWS.value, ceil_div(out.width, COLUMNS.value), 1
        self._launch(kernel, out.count, grid, *operands, out, out.width, **constants)

    def _shared(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if (key := (name, shape, dtype)) not in self._scratch:
            self._scratch[key] = self.memory.empty(shape, dtype)
        return self._scratch[key]

    def _wire_of(self, floats: int) -> torch.Tensor:
        if len(self._wire) < floats:
            self._wire = self.memory.empty((max(floats, 2 * len(self._wire)),), torch.float32)
        return self._wire[:floats]

    def _constant(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        """A copy of a tensor that the host will not change."""
        if tensor is None:
            return None
        if id(tensor) not in self._constants:
            self._constants[id(tensor)] = tensor, self.memory.place(tensor)
        return self._constants[id(tensor)][1]

    def _mirror(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        return None if tensor is None else self._program.mirror(tensor)

    def _layout(self, layout: Layout) -> torch.Tensor:
        arrays = [getattr(layout, name).numpy() for name in FIELDS]
        shape = len(layout.position), len(FIELDS)
        key = "layout", layout.position.data_ptr()
        return self._program.input(key, partial(np.stack, arrays, 1), shape, torch.int32)

    def _pages(self, layout: Layout, windowed: bool) -> torch.Tensor:
        return self._program.mirror(layout.pages_of(windowed), layout.entries)


def spread(operand: object) -> list[Any]:
    """As a kernel takes it."""
    return [operand.tensor, operand.tensor.stride(0)] if isinstance(operand, Rows) else [operand]


def limits_of(window: Window) -> tuple[int, int]:
    return window_limit(window.behind), window_limit(window.ahead)


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def lanes_for(size: int, least: int = 16) -> int:
    """Triton's tiles have powers of two as their sides."""
    return max(least, 1 << (size - 1).bit_length())
