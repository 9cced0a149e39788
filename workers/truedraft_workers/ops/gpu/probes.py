"""A GPU's memory bandwidth and arithmetic peak, which bound how fast a pass can be."""

import timeit
from collections.abc import Callable
from typing import NamedTuple

import torch

from truedraft_workers.ops.gpu.device import Gpu, Interpreter


class Peaks(NamedTuple):
    bytes_per_second: float
    flops: float
    """Floating-point operations a second, in bf16."""


def measure_peaks(gpu: Gpu) -> Peaks:
    """Of torch's own kernels: the better of a read and a copy, and a large matrix product."""
    # The interpreter's figures are those of the CPU, which would take minutes over these sizes.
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
