"""A forward pass, recorded once and replayed without Python between its native ops."""

from collections.abc import Callable

import torch

from truedraft_workers import _native
from truedraft_workers.ops.operands import Rows


class Program:
    def __init__(self, pool: _native.ThreadPool, kernel_set: str) -> None:
        self._pool = pool
        self._kernel_set = kernel_set
        self._steps: list[Callable[[], None]] = []
        self._open: _native.Program | None = None
        self._tensors: list[torch.Tensor] = []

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

    def address(self, tensor: torch.Tensor | None) -> int:
        """The tensor's address, which stays valid for as long as this program lives."""
        if tensor is None:
            return 0
        self._tensors.append(tensor)
        return tensor.data_ptr()

    def rows(self, x: Rows) -> _native.Rows:
        data, count = self.address(x.tensor), self.address(x.count.tensor)
        return _native.Rows(data, x.tensor.stride(0), x.width, count)

    def run(self) -> None:
        for step in self._steps:
            step()
