"""The machine's memory bandwidth and arithmetic peak, which bound how fast a pass can be."""

import itertools
import math
import timeit
from collections.abc import Sequence

import torch

from truedraft_workers import _native
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.memory import Arena

_STREAMS = (1, 2, 4, 8, 16)
_PREFETCH_BYTES = (0, 1024, 4096)


def measure_bandwidth(cores: Sequence[int], size: int = 2 << 30, repeats: int = 2) -> float:
    """Bytes a second, for the best of several ways to read `size` bytes on huge pages."""
    memory = Arena().zeros((size,), torch.uint8).fill_(1)
    pool = _native.ThreadPool(cores, True)
    best_seconds = math.inf
    for streams, prefetch_bytes in itertools.product(_STREAMS, _PREFETCH_BYTES):
        program = _native.Program(pool, kernel_sets.choose(None))
        program.read_memory(memory.data_ptr(), size, streams, prefetch_bytes)
        best_seconds = min(best_seconds, _least_seconds(program, repeats))
    return size / best_seconds


def measure_peak(cores: Sequence[int], steps: int = 10_000_000, repeats: int = 5) -> float:
    """Floating-point operations a second, in registers, on the best kernel set for it."""
    pool = _native.ThreadPool(cores, True)
    best_seconds = math.inf
    # The portable set comes last, and is far slower than any other.
    sets = kernel_sets.available()
    for kernel_set in sets[:-1] or sets:
        program = _native.Program(pool, kernel_set)
        program.arithmetic(steps)
        best_seconds = min(best_seconds, _least_seconds(program, repeats))
    return len(cores) * steps * _native.PROBE_FLOPS / best_seconds


def _least_seconds(program: _native.Program, repeats: int) -> float:
    return min(timeit.repeat(program.run, repeat=repeats, number=1))
