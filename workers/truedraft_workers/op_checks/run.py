"""Runs the checks on a GPU and on the portable CPU kernels, and compares them."""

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
from truedraft_workers.ops.kernel_sets import PORTABLE
from truedraft_workers.spec import Cores

CHECKS = (*rows.CHECKS, *products.CHECKS, *attention.CHECKS, *sampling.CHECKS)

TOLERANCE = 1e-5
"""Of values up to one, and as a share of larger ones."""


def check_ops(gpu: Gpu, checks: Iterable[Check] = CHECKS) -> Iterator[tuple[str, bool]]:
    """Each check's name, and whether it passed. The first run compiles, for a minute or two."""
    for check in checks:
        cpu = CpuOps(_one_core(), PORTABLE, check.dtype, Alone(), check.kv_dtype)
        pairs = zip(run_on_gpu(gpu, check), _results(cpu, check), strict=True)
        yield check.name, all(_agree(*pair) for pair in pairs)


def run_on_gpu(gpu: Gpu, check: Check) -> list[NDArray[Any]]:
    from truedraft_workers.ops.gpu.ops import GpuOps

    return _results(GpuOps(gpu, _one_core(), check.dtype, Alone(), check.kv_dtype), check)


def _results(ops: Ops, check: Check) -> list[NDArray[Any]]:
    check.run(bench := Bench(ops))
    return bench.results()


def _agree(values: NDArray[Any], expected: NDArray[Any]) -> bool:
    finite = np.isfinite(expected)
    errors = np.abs(values[finite] - expected[finite])
    near = errors <= TOLERANCE * np.maximum(1, np.abs(expected[finite]))
    return bool(near.all()) and np.array_equal(values[~finite], expected[~finite], equal_nan=True)


def _one_core() -> Cores:
    allowed = tuple(sorted(os.sched_getaffinity(0)))
    return Cores(allowed[:1], shared=True, roam=allowed)
