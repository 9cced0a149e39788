"""`Ops` on the Triton kernels.

Rows, caches and states must be on the GPU. Other tensors are on the host, and are copied over.
"""

import torch

from truedraft_workers._native import MAX_STREAMS
from truedraft_workers.config.model import Streams
from truedraft_workers.ops.gpu.attention import AttentionOps
from truedraft_workers.ops.gpu.kernels import elementwise
from truedraft_workers.ops.gpu.kernels.common import COLUMNS, ROWS
from truedraft_workers.ops.gpu.matmul import MatmulOps
from truedraft_workers.ops.gpu.program import ceil_div, lanes_for
from truedraft_workers.ops.gpu.sampling import SamplingOps
from truedraft_workers.ops.operands import Activation, Layout, Placement, Rows, require

_NORMED_AT_ONCE = 4096


class GpuOps(MatmulOps, AttentionOps, SamplingOps):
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
            result=out if epilogue == "store" else None,
            HEIGHT=height,
            LANES=lanes,
            ADD=epilogue == "add",
        )

    def gate(
        self,
        x: Rows,
        gates: Rows,
        out: Rows,
        activation: Activation = "sigmoid",
        epilogue: Placement = "store",
    ) -> None:
        operands = x, gates, x.width // max(gates.width, 1)
        self._over_tiles(
            elementwise.gate, out, *operands, ACTIVATION=activation, ADD=epilogue == "add"
        )

    def activate(
        self, x: Rows, out: Rows, activation: Activation, epilogue: Placement = "store"
    ) -> None:
        self._over_tiles(elementwise.activate, out, x, ACTIVATION=activation, ADD=epilogue == "add")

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
            elementwise.stream_weights,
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
            elementwise.blend_streams,
            x.count,
            (1, ceil_div(width, COLUMNS.value), 1),
            *(x, streams, mix, *(added or (None, 0, None, 0)), out, out.width // width, width),
        )
