"""A pass on a GPU, recorded once and replayed as a graph.

Kernels read their row counts from memory, so one graph serves every count up to its bound. What
the host writes between runs, such as tokens and page tables, is copied over before each.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from truedraft_workers.ops.gpu.device import Gpu, Step, run_all
from truedraft_workers.ops.operands import Count

Read = Callable[[], NDArray[Any]]


class Multiple(Count):
    """A fixed number of rows for each row of another count."""

    def __init__(self, of: Count, factor: int) -> None:
        super().__init__(of.capacity * factor)
        self.of, self.factor = of, factor

    def get(self) -> int:
        return self.of.get() * self.factor


def bound(count: Count) -> int:
    """The rows that grids and gathers cover: the next power of two."""
    if isinstance(count, Multiple):
        return bound(count.of) * count.factor
    rows = count.get()
    return rows and min(1 << (rows - 1).bit_length(), count.capacity)


class GpuProgram:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._plans: list[Callable[[], Sequence[Step]]] = []
        self._inputs: dict[Hashable, tuple[Read, torch.Tensor]] = {}
        self._counts: list[Count] = []
        self._graphs: dict[tuple[int, ...], Step] = {}
        self._captured: list[Step] = []
        """A graph holds only addresses, and these keep its buffers alive."""

    def add(self, plan: Callable[[], Sequence[Step]]) -> None:
        """`plan` gives the steps for the present bounds of counts that this program reads."""
        self._plans.append(plan)

    def input(
        self, key: Hashable, read: Read, shape: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        """Where each run puts what `read` gives, which may be only the first rows."""
        if key not in self._inputs:
            self._inputs[key] = read, self._gpu.zeros(shape, dtype)
        return self._inputs[key][1]

    def mirror(self, tensor: torch.Tensor, used: Count | None = None) -> torch.Tensor:
        """Of a vector that the host writes."""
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
        for read, place in self._inputs.values():
            self._gpu.send(read(), place)
        bounds = tuple(map(bound, self._counts))
        if graph := self._graphs.get(bounds):
            graph()
        elif steps := self.steps():
            run_all(steps)
            self._graphs[bounds] = self._gpu.capture(steps)
            self._captured += steps
