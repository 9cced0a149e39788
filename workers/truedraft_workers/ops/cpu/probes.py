"""The machine's memory bandwidth and arithmetic peak, which bound how fast a pass can be."""

import itertools
import math
import statistics
import timeit
from collections.abc import Callable, Sequence
from functools import partial

import torch

from truedraft_workers import _native
from truedraft_workers.ops import kernel_sets
from truedraft_workers.utils.arena import Arena

_STREAMS = (1, 2, 4, 8, 16)
_PREFETCH_BYTES = (0, 1024, 4096)


def measure_bandwidth(cores: Sequence[int], size: int = 2 << 30, repeats: int = 2) -> float:
    """Bytes per second, for the best of several access patterns over `size` bytes on huge pages."""
    return max(read() for read in _readers(cores, size) for _ in range(repeats))


def bandwidth_meter(cores: Sequence[int], size: int = 1 << 30) -> Callable[[], float]:
    """A function that measures the present bandwidth, with the usually fastest access pattern.

    On a shared host, the best of many probes is a burst that a longer workload cannot sustain.
    """
    readers = _readers(cores, size)
    rounds = [[read() for read in readers] for _ in range(5)]
    medians = [statistics.median(speeds) for speeds in zip(*rounds, strict=True)]
    return readers[medians.index(max(medians))]


def _readers(cores: Sequence[int], size: int) -> list[Callable[[], float]]:
    memory = Arena().zeros((size,), torch.uint8).fill_(1)
    pool = _native.ThreadPool(cores, True)

    def read(streams: int, prefetch_bytes: int) -> float:
        program = _native.Program(pool, kernel_sets.choose(None))
        program.read_memory(memory.data_ptr(), size, streams, prefetch_bytes)
        return size / _least_seconds(program, 1)

    return [partial(read, *pattern) for pattern in itertools.product(_STREAMS, _PREFETCH_BYTES)]


def measure_peak(
    cores: Sequence[int], steps: int = 10_000_000, repeats: int = 5, integers: bool = False
) -> float:
    """Operations per second, two for a multiply-add, in registers, on the fastest kernel set.

    They are on floats, or with `integers` on the bytes that quantized products multiply.
    """
    pool = _native.ThreadPool(cores, True)
    best_seconds = math.inf
    # The portable set comes last, and is far slower than any other.
    sets = kernel_sets.available()
    for kernel_set in sets[:-1] or sets:
        program = _native.Program(pool, kernel_set)
        (program.integer_arithmetic if integers else program.arithmetic)(steps)
        best_seconds = min(best_seconds, _least_seconds(program, repeats))
    return len(cores) * steps * _native.PROBE_FLOPS / best_seconds


def _least_seconds(program: _native.Program, repeats: int) -> float:
    return min(timeit.repeat(program.run, repeat=repeats, number=1))
