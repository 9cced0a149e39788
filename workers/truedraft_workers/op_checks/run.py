"""Runs the checks on a GPU or a kernel set, and compares it with the portable kernels."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truedraft_workers.comm.base import Alone
from truedraft_workers.op_checks import attention, products, rows, sampling
from truedraft_workers.op_checks.bench import Bench, Check
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.cpu import CpuOps
from truedraft_workers.ops.gpu.device import Gpu
from truedraft_workers.ops.kernel_sets import AMX, PORTABLE
from truedraft_workers.spec import Cores

CHECKS = (*rows.CHECKS, *products.CHECKS, *attention.CHECKS, *sampling.CHECKS)

TOLERANCE = 1e-5
"""Of values up to one, and as a share of larger ones."""


def check_ops(gpu: Gpu, checks: Iterable[Check] = CHECKS) -> Iterator[tuple[str, bool]]:
    """Each check's name, and whether it passed. The first run compiles, for a minute or two."""
    for check in checks:
        pairs = zip(run_on_gpu(gpu, check), _run_on_cpu(PORTABLE, _one_core(), check), strict=True)
        yield check.name, all(_agree(*pair) for pair in pairs)


def check_kernel_set(
    kernel_set: str, cores: Cores, checks: Iterable[Check] = CHECKS
) -> Iterator[tuple[str, bool]]:
    """The same for a CPU, where only bf16 tiles may change a byte."""
    for check in checks:
        expected = _run_on_cpu(PORTABLE, _one_core(), check)
        pairs = zip(_run_on_cpu(kernel_set, cores, check), expected, strict=True)
        agree = _agree if kernel_set == AMX and check.multiplies_bf16 else _same_bytes
        yield check.name, all(agree(*pair) for pair in pairs)


def run_on_gpu(gpu: Gpu, check: Check) -> list[NDArray[Any]]:
    from truedraft_workers.ops.gpu.ops import GpuOps

    return _results(GpuOps(gpu, _one_core(), check.dtype, Alone(), check.kv_dtype), check)


def _run_on_cpu(kernel_set: str, cores: Cores, check: Check) -> list[NDArray[Any]]:
    return _results(CpuOps(cores, kernel_set, check.dtype, Alone(), check.kv_dtype), check)


def _results(ops: Ops, check: Check) -> list[NDArray[Any]]:
    check.run(bench := Bench(ops))
    return bench.results()


def _agree(values: NDArray[Any], expected: NDArray[Any]) -> bool:
    finite = np.isfinite(expected)
    errors = np.abs(values[finite] - expected[finite])
    near = errors <= TOLERANCE * np.maximum(1, np.abs(expected[finite]))
    return bool(near.all()) and np.array_equal(values[~finite], expected[~finite], equal_nan=True)


def _same_bytes(values: NDArray[Any], expected: NDArray[Any]) -> bool:
    """A NaN's payload means nothing."""
    numbers = ~np.isnan(expected)
    return _agree(values, expected) and values[numbers].tobytes() == expected[numbers].tobytes()


def _one_core() -> Cores:
    allowed = tuple(sorted(os.sched_getaffinity(0)))
    return Cores(allowed[:1], shared=True, roam=allowed)
