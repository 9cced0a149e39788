"""Gives a check the same operands on any back end, and collects whatever its ops could change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray

from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.operands import Count, Rows
from truedraft_workers.spec import Dtype, KvDtype

_SPARE_ROWS = 3
_MARGIN = 3


class Bench:
    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self._generator = torch.Generator().manual_seed(0)
        self._watched: list[torch.Tensor] = []

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator)

    def integers(self, low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self._generator, dtype=torch.int32)

    def count(self, rows: int) -> Count:
        count = Count(rows + _SPARE_ROWS)
        count.set(rows)
        return count

    def rows(self, count: Count, width: int, first: torch.Tensor | None = None) -> Rows:
        """Random but for the `first` rows. It has margins, which no op may write."""
        buffer = self.normal(count.capacity, width + 2 * _MARGIN)
        if first is not None:
            buffer[: len(first), _MARGIN:-_MARGIN] = first
        return Rows(self.watch(self.ops.memory.place(buffer))[:, _MARGIN:-_MARGIN], count)

    def watch(self, tensor: torch.Tensor) -> torch.Tensor:
        self._watched.append(tensor)
        return tensor

    @contextmanager
    def run(self) -> Iterator[Ops]:
        with self.ops.record() as program:
            yield self.ops
        program.run()

    def results(self) -> list[NDArray[Any]]:
        memory = self.ops.memory
        return [memory.fetch(memory.array(tensor)) for tensor in self._watched]


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Bench], None]
    dtype: Dtype = "float32"
    kv_dtype: KvDtype = "auto"
    multiplies_bf16: bool = False
