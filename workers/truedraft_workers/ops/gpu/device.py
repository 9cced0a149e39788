"""One GPU: its memory, its launches and its graphs. Importing this does not import Triton."""

import gc
import re
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from truedraft_workers.ops.gpu.discovery import (
    INTERPRETER,
    is_interpreted,
    require_gpu,
    require_triton,
)
from truedraft_workers.ops.gpu.interpreter import repair_interpreter
from truedraft_workers.utils.arena import Arena

if TYPE_CHECKING:
    from truedraft_workers.ops.gpu.kernels.common import Kernel

Step = Callable[[], object]
"""Puts work on the GPU's queue. It allocates nothing and never waits, so a graph can hold it."""

Grid = tuple[int, int, int]

_ALIGNMENT = 16


class Gpu:
    """It also has the methods of `HostMemory`."""

    keys_by_token = True

    def __init__(self, device: torch.device, name: str, is_amd: bool = False) -> None:
        self.device = device
        self.name = name
        # AMD's GPUs have 64 KiB of shared memory, and NVIDIA's at least 99.
        self._stages = 2 if is_amd else 4

    @property
    def numerics_class(self) -> str:
        return re.sub("[^a-z0-9]+", "-", self.name.lower()).strip("-")

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self.empty(shape, dtype).zero_()

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.empty(tuple(tensor.shape), tensor.dtype).copy_(tensor)

    def array(self, tensor: torch.Tensor) -> Any:
        return tensor

    def copy(self, array: Any) -> Any:
        return array.clone()

    def fetch(self, array: Any) -> NDArray[Any]:
        return torch.empty(array.shape, dtype=array.dtype).copy_(array).numpy()

    def send(self, values: NDArray[Any], to: torch.Tensor) -> None:
        """Into its first rows."""
        to[: len(values)].copy_(torch.from_numpy(values))

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.device

    def activate(self) -> None:
        """Triton launches on the calling thread's current device."""
        torch.cuda.set_device(self.device)

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def check(self, kernel: "Kernel", arguments: Sequence[object]) -> None:
        for name, value in zip(kernel.parameters, arguments, strict=False):
            if not isinstance(value, torch.Tensor):
                continue
            if not self.holds(value):
                raise ValueError(f"{name} of {kernel.function.__name__} is not on the GPU")
            if name in kernel.aligned and value.data_ptr() % _ALIGNMENT:
                raise ValueError(f"{name} of {kernel.function.__name__} is not aligned")

    def launch(
        self, kernel: "Kernel", grid: Grid, arguments: Sequence[object], constants: dict[str, Any]
    ) -> Step:
        return partial(kernel.function[grid], *arguments, **constants, **self.options(kernel))

    def options(self, kernel: "Kernel") -> dict[str, Any]:
        """The compiler may not fuse, since it could do so for some rows of a tile only."""
        stages = self._stages if kernel.pipelined else 1
        return {"num_warps": kernel.warps, "num_stages": stages, "enable_fp_fusion": False}

    def capture(self, steps: Sequence[Step]) -> Step:
        """One step that does all these. They must have run once, which compiles and connects."""
        graph = torch.cuda.CUDAGraph()
        # Collecting an old graph would void the capture.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            # NCCL's watchdog thread goes on asking about its events.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                run_all(steps)
        finally:
            if was_collecting:
                gc.enable()
        return graph.replay


class Interpreter(Gpu):
    """Runs the kernels in numpy. It proves their indexing, and says nothing of a GPU's bits."""

    _running = threading.Lock()
    """It keeps the running program's index in a global."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), INTERPRETER)
        repair_interpreter()

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return Arena().zeros(shape, dtype)

    def activate(self) -> None:
        """There is no device to choose."""

    def wait(self) -> None:
        """Nothing is queued."""

    def launch(
        self, kernel: "Kernel", grid: Grid, arguments: Sequence[object], constants: dict[str, Any]
    ) -> Step:
        step = super().launch(kernel, grid, arguments, constants)

        def run() -> None:
            # Lanes that are masked off divide by zero and overflow.
            with self._running, np.errstate(all="ignore"):
                step()

        return run

    def capture(self, steps: Sequence[Step]) -> Step:
        return partial(run_all, steps)


def run_all(steps: Sequence[Step]) -> None:
    for step in steps:
        step()


def open_gpu(index: int = 0) -> Gpu:
    """Or the interpreter, under TRITON_INTERPRET. Raises `SetupError`."""
    if is_interpreted():
        require_triton()
        return Interpreter()
    require_gpu(index)
    require_triton()
    gpu = Gpu(
        torch.device("cuda", index), torch.cuda.get_device_name(index), bool(torch.version.hip)
    )
    gpu.activate()
    return gpu
