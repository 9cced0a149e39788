"""How GPU ops are recorded, and replayed as CUDA graphs.

Kernels read their row counts from memory, so one graph serves every count up to a power of two.
What the host writes between runs, such as tokens and page tables, is copied over before each run.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from truedraft_workers.config.kv_cache import KvDtype
from truedraft_workers.config.model import Dtype, kv_format
from truedraft_workers.ops.gpu.device import Gpu, Grid, Step, run_all
from truedraft_workers.ops.gpu.kernels import elementwise
from truedraft_workers.ops.gpu.kernels.common import COLUMNS, FIELDS, ROWS, Kernel
from truedraft_workers.ops.interface import RankGroup
from truedraft_workers.ops.operands import Count, Layout, Rows
from truedraft_workers.protocol.rank_config import Cores, Matmul

_Read = Callable[[], NDArray[Any]]
Sizing = Callable[[int], tuple[Grid, dict[str, Any]]]
"""Gives a launch its grid and its constants, for at most so many rows."""


class GpuCommunicator(RankGroup, Protocol):
    def gather(self, received: torch.Tensor, sent: torch.Tensor) -> None:
        """Fills `received` with every rank's `sent`, in rank order."""


class Multiple(Count):
    """A fixed number of rows for each row of another count."""

    def __init__(self, of: Count, factor: int) -> None:
        super().__init__(of.capacity * factor)
        self.of, self.factor = of, factor

    def get(self) -> int:
        return self.of.get() * self.factor


def _bound(count: Count) -> int:
    """The rows that a graph is captured for: the count, rounded up to a power of two."""
    if isinstance(count, Multiple):
        return _bound(count.of) * count.factor
    rows = count.get()
    return rows and min(1 << (rows - 1).bit_length(), count.capacity)


class _Roundable(NamedTuple):
    """The last launch, if its last two arguments can take a copy of its result in bf16."""

    kernel: Kernel
    result: Rows
    arguments: list[Any]


class GpuProgram:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._plans: list[Callable[[], Sequence[Step]]] = []
        self._inputs: dict[Hashable, tuple[_Read, torch.Tensor]] = {}
        self._counts: list[Count] = []
        self._graphs: dict[tuple[int, ...], Step] = {}
        self._captured: list[Step] = []
        """A graph holds only addresses, and these keep its buffers alive."""
        self._sent: dict[Hashable, bytes] = {}
        self.roundable: _Roundable | None = None

    def add(self, plan: Callable[[], Sequence[Step]]) -> None:
        """`plan` gives the steps for the present bounds of counts that this program reads."""
        self._plans.append(plan)
        self.roundable = None

    def input(
        self, key: Hashable, read: _Read, shape: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        """A GPU tensor whose first rows get what `read` returns, before each run."""
        if key not in self._inputs:
            self._inputs[key] = read, self._gpu.zeros(shape, dtype)
        return self._inputs[key][1]

    def mirror(self, tensor: torch.Tensor, used: Count | None = None) -> torch.Tensor:
        """A GPU copy of a vector that the host may change between runs."""
        array = tensor.numpy()
        read = (lambda: array[: used.get()]) if used else (lambda: array)
        return self.input((tensor.data_ptr(), len(array)), read, array.shape, tensor.dtype)

    def count(self, count: Count) -> torch.Tensor:
        if count not in self._counts:
            self._counts.append(count)
        return self.input(count, lambda: np.array([count.get()], np.int32), (1,), torch.int32)

    def steps(self) -> list[Step]:
        return [step for plan in self._plans for step in plan()]

    def run(self) -> None:
        """Returns once the work is queued."""
        self._gpu.activate()
        for key, (read, place) in self._inputs.items():
            if (sent := (values := read()).tobytes()) != self._sent.get(key):
                self._gpu.send(values, place)
                self._sent[key] = sent
        bounds = tuple(map(_bound, self._counts))
        if graph := self._graphs.get(bounds):
            graph()
        elif steps := self.steps():
            run_all(steps)
            self._graphs[bounds] = self._gpu.capture(steps)
            self._captured += steps


class GpuRecorder:
    kernel_set = "triton"
    matmul_kind: Matmul = "exact"
    _program: GpuProgram

    def __init__(
        self,
        gpu: Gpu,
        cores: Cores,
        dtype: Dtype,
        comm: GpuCommunicator,
        kv_dtype: KvDtype = "auto",
    ) -> None:
        self.memory = gpu
        self.cores = cores
        self.dtype = dtype
        self.kv_format = kv_format(dtype, kv_dtype)
        self.comm = comm
        self._scratch: dict[Hashable, torch.Tensor] = {}
        self._constants: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._multiples: dict[tuple[Count, int], Count] = {}
        self._gather_buffer = gpu.empty((0,), torch.float32)
        self._unrounded = gpu.empty((1,), torch.bfloat16), 0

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
        if comm.size == 1:
            return
        own = x.columns(shards[comm.index])
        edges = torch.tensor([*(shard.start for shard in shards), x.width], dtype=torch.int32)
        edges, count = gpu.place(edges), self._program.count(x.count)

        def plan() -> list[Step]:
            if not (rows := _bound(x.count)) or not widest:
                return []
            buffer = self._gather_buffer_of((comm.size + 1) * rows * widest)
            received, sent = buffer.split(comm.size * rows * widest)
            tiles = ceil_div(rows, ROWS.value), ceil_div(widest, COLUMNS.value)
            pack = count, *_arguments(own), None, sent, widest, own.width
            unpack = count, received, rows, widest, edges, *_arguments(x)
            return [
                gpu.launch(elementwise.select_rows, (*tiles, 1), pack, {}),
                partial(comm.gather, received, sent),
                gpu.launch(elementwise.spread_shards, (*tiles, comm.size), unpack, {}),
            ]

        self._program.add(plan)

    def _launch(
        self,
        kernel: Kernel,
        count: Count,
        grid: Grid,
        *operands: object,
        most: int | None = None,
        result: Rows | None = None,
        **constants: Any,
    ) -> None:
        """`grid` is the rows of one program, then the sizes of the second and third axes.

        The first axis covers the rows in use, with at most `most` programs.
        """

        def sizing(rows: int) -> tuple[Grid, dict[str, Any]]:
            return (min(ceil_div(rows, grid[0]), most or rows), *grid[1:]), constants

        self._launch_sized(kernel, count, sizing, *operands, result=result)

    def _launch_sized(
        self,
        kernel: Kernel,
        count: Count,
        sizing: Sizing,
        *operands: object,
        result: Rows | None = None,
    ) -> None:
        """`result` is what the kernel stores, if it can round that for `_rounded`."""
        gpu = self.memory
        arguments: list[Any] = [self._program.count(count)]
        for operand in operands:
            arguments += _arguments(operand)
        if "rounded" in kernel.parameters:
            arguments += self._unrounded
        gpu.check(kernel, arguments)

        def plan() -> list[Step]:
            grid, constants = sizing(_bound(count))
            return [gpu.launch(kernel, grid, arguments, constants)] if all(grid) else []

        self._program.add(plan)
        self._program.roundable = _Roundable(kernel, result, arguments) if result else None

    def _rounded(self, x: Rows) -> torch.Tensor | None:
        """`x` in bf16, if the last launch wrote it and so can round it without another launch."""
        last = self._program.roundable
        if not (last and last.result.count is x.count and last.result.tensor.is_set_to(x.tensor)):
            return None
        name, shape = last.kernel.function.__name__, (x.count.capacity, x.width)
        rounded = self._shared(f"rounded by {name}", shape, torch.bfloat16)
        last.arguments[-2:] = rounded, x.width
        return rounded

    def _over_tiles(self, kernel: Kernel, out: Rows, *operands: object, **constants: Any) -> None:
        """For kernels whose last operands are `out` and its width."""
        grid = ROWS.value, ceil_div(out.width, COLUMNS.value), 1
        self._launch(kernel, out.count, grid, *operands, out, out.width, **constants)

    def _shared(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if (key := (name, shape, dtype)) not in self._scratch:
            self._scratch[key] = self.memory.empty(shape, dtype)
        return self._scratch[key]

    def _gather_buffer_of(self, floats: int) -> torch.Tensor:
        if len(self._gather_buffer) < floats:
            size = max(floats, 2 * len(self._gather_buffer))
            self._gather_buffer = self.memory.empty((size,), torch.float32)
        return self._gather_buffer[:floats]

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


def _arguments(operand: object) -> list[Any]:
    """A kernel takes `Rows` as a pointer and a stride."""
    return [operand.tensor, operand.tensor.stride(0)] if isinstance(operand, Rows) else [operand]


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def lanes_for(size: int, least: int = 16) -> int:
    """The sides of a Triton tile must be powers of two."""
    return max(least, 1 << (size - 1).bit_length())
