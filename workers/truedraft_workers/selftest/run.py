"""`doctor --verify`, which compares a back end with the portable kernels and times it."""

import os
import timeit
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truedraft_workers.config.kv_cache import KvDtype
from truedraft_workers.config.model import Dtype, Quantization
from truedraft_workers.distributed.communicator import SingleRank
from truedraft_workers.executor.backend import open_backend
from truedraft_workers.executor.model_runner import ModelRunner
from truedraft_workers.layers.batch import dummy_feed
from truedraft_workers.layers.decoder import Decoder
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.cpu import probes
from truedraft_workers.ops.cpu.ops import CpuOps
from truedraft_workers.ops.gpu.device import Gpu, measure_peaks, open_gpu
from truedraft_workers.ops.gpu.discovery import is_interpreted
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.kernel_sets import AMX, PORTABLE
from truedraft_workers.protocol.rank_config import Cores, Limits, RankSpec
from truedraft_workers.quantization.packed import Quantizer
from truedraft_workers.selftest import attention, elementwise, matmul, sampling
from truedraft_workers.selftest.harness import Check, DummyReader, OpTester, dummy_checkpoint
from truedraft_workers.utils.startup import SetupError
from truedraft_workers.worker import warmup

CHECKS = (*elementwise.CHECKS, *matmul.CHECKS, *attention.CHECKS, *sampling.CHECKS)

TOLERANCE = 1e-5
"""It is absolute for values up to one, and relative for larger ones."""

_TILE_TOLERANCES = {"product": TOLERANCE, "attention": 2**-7}
"""Attention on tiles rounds its queries and weights to bf16."""

_ROW_COUNTS = (1, 2, 4, 8, 16, 32, 64)
_REPEATS = 5


def check_ops(gpu: Gpu, checks: Iterable[Check] = CHECKS) -> Iterator[tuple[str, bool]]:
    """Each check's name, and whether it passed. The first run compiles, for a minute or two."""
    for check in checks:
        pairs = zip(run_on_gpu(gpu, check), _run_on_cpu(PORTABLE, _one_core(), check), strict=True)
        yield check.name, all(_agree(*pair) for pair in pairs)


def check_kernel_set(
    kernel_set: str, cores: Cores, checks: Iterable[Check] = CHECKS
) -> Iterator[tuple[str, bool]]:
    """As `check_ops`, for a CPU. Every byte must match, except on AMX's bf16 tiles."""
    for check in checks:
        expected = _run_on_cpu(PORTABLE, _one_core(), check)
        pairs = zip(_run_on_cpu(kernel_set, cores, check), expected, strict=True)
        if kernel_set == AMX and check.on_tiles:
            yield check.name, all(_agree(*pair, _TILE_TOLERANCES[check.on_tiles]) for pair in pairs)
        else:
            yield check.name, all(_same_bytes(*pair) for pair in pairs)


def run_on_gpu(gpu: Gpu, check: Check) -> list[NDArray[Any]]:
    from truedraft_workers.ops.gpu.ops import GpuOps

    return _results(GpuOps(gpu, _one_core(), check.dtype, SingleRank(), check.kv_dtype), check)


def _run_on_cpu(kernel_set: str, cores: Cores, check: Check) -> list[NDArray[Any]]:
    return _results(CpuOps(cores, kernel_set, check.dtype, SingleRank(), check.kv_dtype), check)


def _results(ops: Ops, check: Check) -> list[NDArray[Any]]:
    check.run(tester := OpTester(ops))
    return tester.results()


def _agree(values: NDArray[Any], expected: NDArray[Any], tolerance: float = TOLERANCE) -> bool:
    finite = np.isfinite(expected)
    errors = np.abs(values[finite] - expected[finite])
    near = errors <= tolerance * np.maximum(1, np.abs(expected[finite]))
    return bool(near.all()) and np.array_equal(values[~finite], expected[~finite], equal_nan=True)


def _same_bytes(values: NDArray[Any], expected: NDArray[Any]) -> bool:
    """A NaN's payload means nothing."""
    numbers = ~np.isnan(expected)
    return _agree(values, expected) and values[numbers].tobytes() == expected[numbers].tobytes()


def _one_core() -> Cores:
    allowed = tuple(sorted(os.sched_getaffinity(0)))
    return Cores(allowed[:1], shared=True, roam=allowed)


class SelfTest:
    def __init__(
        self,
        cores: Cores,
        isa: str | None,
        gpu: int | None,
        dtype: Dtype,
        kv_dtype: KvDtype,
        quantize: Quantization | None,
    ) -> None:
        """Loads the dummy model. It never falls back on kernels other than those asked for."""
        if isa == AMX and (obstacle := kernel_sets.amx_obstacle()):
            raise SetupError(f"AMX cannot be verified: {obstacle}")
        self._gpu = gpu
        self._interpreted = gpu is not None and is_interpreted()
        self.checkpoint = model = dummy_checkpoint(tiny=self._interpreted)
        limits = warmup.with_room_for_probe(Limits(1, 1, 0, 1, 1), max(_ROW_COUNTS))
        backend = open_backend(
            RankSpec(model, None, limits, cores, dtype=dtype, kv_dtype=kv_dtype, isa=isa, gpu=gpu)
        )
        self.name, ops = next(backend.candidates())
        self.numerics_class = backend.numerics_class(ops.kernel_set)
        quantizer = Quantizer(quantize, cores.pins, kernel_sets.choose(isa)) if quantize else None
        self._reader = DummyReader(model, 0, 1, quantizer=quantizer, move=backend.move)
        self._runner = ModelRunner(ops, Decoder(self._reader), limits)

    @property
    def step_bytes(self) -> int:
        """The size of the weights that a pass reads, which leaves out the embedding table."""
        return self._reader.packed_bytes - self._reader.matrices[0].panels.nbytes

    def check_ops(self) -> Iterator[tuple[str, bool]]:
        ops = self._runner.ops
        if isinstance(ops, CpuOps):
            return check_kernel_set(ops.kernel_set, ops.cores)
        return check_ops(open_gpu(self._gpu or 0))

    def find_fault(self) -> str | None:
        return warmup.find_fault(self._runner, self._reader.matrices)

    def peaks(self) -> tuple[float, float]:
        """The peak bytes per second and floating-point operations per second."""
        if self._gpu is not None:
            return measure_peaks(open_gpu(self._gpu))
        pins = self._runner.ops.cores.pins
        return probes.measure_bandwidth(pins), probes.measure_peak(pins)

    def pass_seconds(self) -> dict[int, float]:
        """The fastest pass for each row count. The counts are interleaved to share any noise."""
        vocab_size = self.checkpoint.config.vocab_size
        passes = [
            partial(self._runner.run, dummy_feed(rows, 0, vocab_size)) for rows in _ROW_COUNTS
        ]
        repeats = 1 if self._interpreted else _REPEATS
        rounds = [[timeit.timeit(each, number=1) for each in passes] for _ in range(repeats)]
        return dict(zip(_ROW_COUNTS, map(min, zip(*rounds, strict=True)), strict=True))
