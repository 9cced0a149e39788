"""The ops on Triton kernels. Each has the signature and the meaning of its namesake in `CpuOps`.

Rows, caches and states must be on the GPU. Other tensors are the host's, and are copied there.

A GPU's memory bandwidth and arithmetic peak, which bound how fast a pass can be.
"""

import timeit
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

from truedraft_workers._native import MAX_STREAMS
from truedraft_workers.config.model import Streams
from truedraft_workers.ops.cpu.recorder import Placement, require
from truedraft_workers.ops.gpu.attention import AttentionOps, LatentOps, RecurrentOps
from truedraft_workers.ops.gpu.device import Gpu, Interpreter
from truedraft_workers.ops.gpu.kernels import elementwise
from truedraft_workers.ops.gpu.kernels import elementwise as stream_kernels
from truedraft_workers.ops.gpu.kernels.common import COLUMNS, ROWS
from truedraft_workers.ops.gpu.matmul import ProductOps
from truedraft_workers.ops.gpu.program import ceil_div, lanes_for
from truedraft_workers.ops.gpu.sampling import SamplingOps
from truedraft_workers.ops.operands import Layout, Rows

_NORMED_AT_ONCE = 4096


class GpuOps(ProductOps, AttentionOps, LatentOps, RecurrentOps, SamplingOps):
    def rms_norm(
        self,
        x: Rows,
        weight: torch.Tensor,
        eps: float,
        out: Rows,
        epilogue: Placement = "store",
        bias: torch.Tensor | None = None,
    ) -> None:
        size = len(weight)
        lanes = min(lanes_for(size), _NORMED_AT_ONCE)
        height = min(_NORMED_AT_ONCE // lanes, ROWS.value)
        self._launch(
            elementwise.rms_norm,
            x.count,
            (height, x.width // size, 1),
            *(x, size, self._constant(weight), self._constant(bias), float(eps), out),
            HEIGHT=height,
            LANES=lanes,
            ADD=epilogue == "add",
        )

    def gate(
        self,
        x: Rows,
        gates: Rows,
        out: Rows,
        activation: Literal["sigmoid", "silu"] = "sigmoid",
        epilogue: Placement = "store",
    ) -> None:
        operands = x, gates, x.width // max(gates.width, 1)
        self._over_tiles(
            elementwise.gate, out, *operands, SILU=activation == "silu", ADD=epilogue == "add"
        )

    def merge_owned(self, copies: Rows, out: Rows) -> None:
        self._over_tiles(elementwise.merge_owned, out, copies, copies.width // out.width)

    def select_rows(self, x: Rows, indices: torch.Tensor | None, out: Rows) -> None:
        self._over_tiles(elementwise.select_rows, out, x, self._mirror(indices))

    def select_columns(self, x: Rows, indices: torch.Tensor, out: Rows) -> None:
        self._over_tiles(elementwise.select_columns, out, x, self._constant(indices))

    def convolve(
        self,
        x: Rows,
        base: torch.Tensor,
        dynamic: Rows,
        layout: Layout,
        out: Rows,
        epilogue: Placement = "store",
    ) -> None:
        filters = self._constant(base), len(base), dynamic, dynamic.width // len(base)
        operands = x, *filters, self._layout(layout)
        self._over_tiles(elementwise.convolve, out, *operands, ADD=epilogue == "add")

    def stream_weights(
        self, x: Rows, scales: torch.Tensor, base: torch.Tensor, streams: Streams
    ) -> None:
        self._launch(
            stream_kernels.stream_weights,
            x.count,
            (1, 1, 1),
            *(x, self._constant(scales), self._constant(base)),
            *(streams.count, streams.iterations, float(streams.eps)),
            MIXES=x.width > streams.count,
        )

    def blend_streams(
        self, x: Rows, streams: int, mix: Rows, out: Rows, added: tuple[Rows, Rows] | None = None
    ) -> None:
        require(streams <= MAX_STREAMS, "blend_streams")
        width = x.width // streams
        self._launch(
            stream_kernels.blend_streams,
            x.count,
            (1, ceil_div(width, COLUMNS.value), 1),
            *(x, streams, mix, *(added or (None, 0, None, 0)), out, out.width // width, width),
        )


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
