"""One GPU: its memory, its launches and its graphs. Importing this does not import Triton."""

import gc
import re
import threading
import timeit
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from truedraft_workers.ops.gpu.discovery import (
    HOPPER,
    INTERPRETER,
    capability_of,
    is_interpreted,
    require_gpu,
    require_triton,
)
from truedraft_workers.utils.arena import Arena

if TYPE_CHECKING:
    from truedraft_workers.ops.gpu.kernels.common import Kernel

Step = Callable[[], object]
"""Puts work on the GPU's queue. It allocates nothing and never waits, so a graph can hold it."""

Grid = tuple[int, int, int]

_ALIGNMENT = 16


class Gpu:
    """Launches kernels and captures graphs. It is also the back end's `Memory`."""

    keys_by_token = True

    def __init__(self, device: torch.device, name: str, capability: int | None) -> None:
        self.device = device
        self.name = name
        self.capability = capability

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
        """Copies `values` from the host into the first rows of `to`."""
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
        return partial(kernel.function[grid], *arguments, **self.options(kernel) | constants)

    def options(self, kernel: "Kernel") -> dict[str, Any]:
        """Fusing multiplies with adds is off, since it could affect only some rows of a tile."""
        # AMD's GPUs have 64 KiB of shared memory, and NVIDIA's at least 99.
        stages = 1 if not kernel.pipelined else 4 if self.capability else 2
        options = {"num_warps": kernel.warps, "num_stages": stages, "enable_fp_fusion": False}
        overlaps = kernel.overlaps and (self.capability or 0) >= HOPPER
        return options | ({"launch_pdl": True} if overlaps else {})

    def capture(self, steps: Sequence[Step]) -> Step:
        """Captures a graph. The steps must have run once, to compile and to connect NCCL."""
        graph = torch.cuda.CUDAGraph()
        # Collecting an old graph would invalidate the capture.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            # NCCL's watchdog thread keeps querying its events during the capture.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                run_all(steps)
        finally:
            if was_collecting:
                gc.enable()
        return graph.replay


class Interpreter(Gpu):
    """Runs the kernels in numpy, which checks their indexing but not a GPU's exact bits."""

    _running = threading.Lock()
    """Triton's interpreter keeps the running program's index in a global."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), INTERPRETER, HOPPER)
        _patch_interpreter()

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


@cache
def _patch_interpreter() -> None:
    """Makes Triton's interpreter behave as a GPU does, where the kernels depend on that."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    binary_op = InterpreterBuilder.binary_op

    # The interpreter gives a comparison the type of its operands, and a load refuses such a mask.
    def typed_binary_op(*arguments: Any) -> Any:
        result = binary_op(*arguments)
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result

    # It multiplies with BLAS, whose rounding on some CPUs depends on a row's place in the tile.
    def ordered_dot(_: Any, a: Any, b: Any, sums: Any, *precision: Any) -> Any:
        dtype = sums.data.dtype
        terms = np.multiply(a.data[..., None], b.data[..., None, :, :], dtype=dtype, order="C")
        terms[..., 0, :] += sums.data
        return TensorHandle(terms.sum(-2, dtype=dtype), sums.dtype.scalar)

    InterpreterBuilder.binary_op = typed_binary_op
    InterpreterBuilder.create_dot = ordered_dot


def run_all(steps: Sequence[Step]) -> None:
    for step in steps:
        step()


def open_gpu(index: int = 0) -> Gpu:
    """Under TRITON_INTERPRET, it opens the interpreter instead. Raises `SetupError`."""
    if is_interpreted():
        require_triton()
        return Interpreter()
    require_gpu(index)
    require_triton()
    gpu = Gpu(torch.device("cuda", index), torch.cuda.get_device_name(index), capability_of(index))
    gpu.activate()
    return gpu


class Peaks(NamedTuple):
    bytes_per_second: float
    flops: float
    """Floating-point operations a second, in bf16."""


def measure_peaks(gpu: Gpu) -> Peaks:
    """Times torch's own kernels: the faster of a read and a copy, and a large matrix product."""
    # The interpreter runs on the CPU, where the full sizes would take minutes.
    size, side = (1 << 20, 64) if isinstance(gpu, Interpreter) else (1 << 28, 8192)
    gpu.activate()
    source, target = gpu.empty((2, size), torch.float32).normal_()
    read = source.nbytes / _least_seconds(gpu, source.sum)
    copy = 2 * source.nbytes / _least_seconds(gpu, lambda: target.copy_(source))
    a, b, product = gpu.empty((3, side, side), torch.bfloat16).normal_()
    seconds = _least_seconds(gpu, lambda: torch.mm(a, b.T, out=product))
    return Peaks(max(read, copy), 2 * side**3 / seconds)


def _least_seconds(gpu: Gpu, work: Callable[[], object], in_a_row: int = 10) -> float:
    def run() -> None:
        for _ in range(in_a_row):
            work()
        gpu.wait()

    return min(timeit.repeat(run, repeat=4, number=1)) / in_a_row
