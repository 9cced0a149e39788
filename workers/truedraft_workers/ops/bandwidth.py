"""The machine's memory bandwidth, which bounds how fast one sequence can be decoded."""

import itertools
import time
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
    best_seconds = float("inf")
    for streams, prefetch_bytes in itertools.product(_STREAMS, _PREFETCH_BYTES):
        program = _native.Program(pool, kernel_sets.choose(None))
        program.read_memory(memory.data_ptr(), size, streams, prefetch_bytes)
        for _ in range(repeats):
            started = time.perf_counter()
            program.run()
            best_seconds = min(best_seconds, time.perf_counter() - started)
    return size / best_seconds
