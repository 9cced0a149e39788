"""`Ops` on the C++ kernels. Each method checks its operands, because the kernels trust them."""

import math
from collections.abc import Callable

import torch

from truedraft_workers import _native
from truedraft_workers.config.model import Streams
from truedraft_workers.config.sharding import PANEL_COLUMNS
from truedraft_workers.ops.cpu.attention import AttentionOps
from truedraft_workers.ops.cpu.matmul import MatmulOps
from truedraft_workers.ops.operands import (
    PICK_WIDTH,
    TOP_LOGITS_WIDTH,
    Activation,
    Epilogue,
    Layout,
    LogitsTable,
    Placement,
    Rows,
    require,
)
from truedraft_workers.protocol.rank_config import Matmul
from truedraft_workers.quantization.packed import PackedMatrix

_MAX_RESCORE_DEPTH = 1 << 18
"""A row of the table must fit in a thread's scratch memory."""


class CpuOps(MatmulOps, AttentionOps):
    def rms_norm(
        self,
        x: Rows,
        weight: torch.Tensor,
        eps: float,
        out: Rows,
        epilogue: Placement = "store",
        bias: torch.Tensor | None = None,
    ) -> None:
        require(x.width == out.width and x.width % len(weight) == 0, "rms_norm")
        require(bias is None or (len(bias) == len(weight) and epilogue == "store"), "rms_norm")
        p = self._program
        scaling = len(weight), p.address(weight), p.address(bias), eps
        p.native.rms_norm(p.rows(x), *scaling, _native.Epilogue[epilogue], p.rows(out))

    def gate(
        self,
        x: Rows,
        gates: Rows,
        out: Rows,
        activation: Activation = "sigmoid",
        epilogue: Placement = "store",
    ) -> None:
        require(x.width == out.width and x.width % max(gates.width, 1) == 0, "gate")
        p, kind = self._program, _native.Activation[activation]
        p.native.gate(p.rows(x), p.rows(gates), kind, _native.Epilogue[epilogue], p.rows(out))

    def activate(
        self, x: Rows, out: Rows, activation: Activation, epilogue: Placement = "store"
    ) -> None:
        require(x.width == out.width and x.count.capacity <= out.count.capacity, "activate")
        p, kind = self._program, _native.Activation[activation]
        p.native.activate(p.rows(x), kind, _native.Epilogue[epilogue], p.rows(out))

    def embed(
        self, tokens: torch.Tensor, table: PackedMatrix, ids: range, scale: float, out: Rows
    ) -> None:
        require(out.width == table.depth and len(ids) <= table.padded_outputs, "embed")
        p = self._program
        p.native.embed(
            p.address(tokens), self._packed(table), ids.start, len(ids), scale, p.rows(out)
        )

    def merge_owned(self, copies: Rows, out: Rows) -> None:
        require(copies.width % out.width == 0, "merge_owned")
        p = self._program
        p.native.merge_owned(p.rows(copies), p.rows(out))

    def select_rows(self, x: Rows, indices: torch.Tensor | None, out: Rows) -> None:
        require(x.width == out.width, "select_rows")
        p = self._program
        p.native.select_rows(p.rows(x), p.address(indices), p.rows(out))

    def select_columns(self, x: Rows, indices: torch.Tensor, out: Rows) -> None:
        require(len(indices) == out.width and bool((indices < x.width).all()), "select_columns")
        p = self._program
        p.native.select_columns(p.rows(x), p.address(indices), p.rows(out))

    def convolve(
        self,
        x: Rows,
        base: torch.Tensor,
        dynamic: Rows,
        layout: Layout,
        out: Rows,
        epilogue: Placement = "store",
    ) -> None:
        taps, groups = len(base), dynamic.width // len(base)
        require(x.width == base.shape[1] == out.width and x.tensor is not out.tensor, "convolve")
        require(dynamic.width == taps * groups and x.width % groups == 0, "convolve")
        p = self._program
        filters = p.address(base), taps, p.rows(dynamic)
        p.native.convolve(
            p.rows(x), *filters, self._layout(layout), _native.Epilogue[epilogue], p.rows(out)
        )

    def stream_weights(
        self, x: Rows, scales: torch.Tensor, base: torch.Tensor, streams: Streams
    ) -> None:
        count = streams.count
        forms = (count, 1), ((2 + count) * count, 3)
        require((x.width, len(scales)) in forms and len(base) == x.width, "stream_weights")
        p = self._program
        p.native.stream_weights(
            p.rows(x), p.address(scales), p.address(base), count, streams.iterations, streams.eps
        )

    def blend_streams(
        self, x: Rows, streams: int, mix: Rows, out: Rows, added: tuple[Rows, Rows] | None = None
    ) -> None:
        width, nothing = x.width // streams, x.columns(range(0))
        require(
            streams <= _native.MAX_STREAMS and mix.width * width == streams * out.width,
            "blend_streams",
        )
        update, gains = added or (nothing, nothing)
        require(
            not added or (update.width, gains.width * width) == (width, out.width), "blend_streams"
        )
        p = self._program
        p.native.blend_streams(
            p.rows(x), streams, p.rows(mix), p.rows(update), p.rows(gains), p.rows(out)
        )

    def soft_cap(self, x: Rows, multiplier: float, cap: float | None) -> None:
        self._program.native.soft_cap(self._program.rows(x), multiplier, cap or 0.0)

    def rescore(self, kept: Rows, a: Rows, b: Rows, table: PackedMatrix, logits: Rows) -> None:
        require(a.width == b.width == table.depth <= _MAX_RESCORE_DEPTH, "rescore")
        require(kept.width == logits.width <= table.padded_outputs, "rescore")
        p = self._program
        p.native.rescore(p.rows(kept), p.rows(a), p.rows(b), self._packed(table), p.rows(logits))

    def process_logits(self, logits: Rows, params: LogitsTable, out: Rows) -> None:
        require(logits.width == out.width, "process_logits")
        require(len(params.rows) >= logits.count.capacity, "process_logits")
        work = torch.empty(*logits.tensor.shape, _native.CANDIDATE_BYTES, dtype=torch.uint8)
        p = self._program
        p.native.process_logits(p.rows(logits), p.address(params), p.address(work), p.rows(out))

    def pick(
        self,
        logits: Rows,
        first_id: int,
        temperature: torch.Tensor,
        noise_key: torch.Tensor,
        out: Rows,
    ) -> None:
        require(out.width == PICK_WIDTH, "pick")
        p = self._program
        p.native.pick(
            p.rows(logits), first_id, p.address(temperature), p.address(noise_key), p.rows(out)
        )

    def top_logits(self, logits: Rows, out: Rows) -> None:
        require(out.width == TOP_LOGITS_WIDTH, "top_logits")
        self._program.native.top_logits(self._program.rows(logits), self._program.rows(out))


_GLUS: dict[Epilogue, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "swiglu": lambda gate, up: torch.nn.functional.silu(gate) * up,
    "geglu": lambda gate, up: torch.nn.functional.gelu(gate, approximate="tanh") * up,
    "swiglu_oai": lambda gate, up: gate * torch.sigmoid(1.702 * gate) * (up + 1),
}


def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(x.to(weight.dtype), weight).float()


class VendorOps(CpuOps):
    """For `--matmul vendor`: torch's matrix product, which is not batch invariant.

    It holds a dense copy of every matrix that it multiplies. Quantized ones still use our kernels.
    """

    matmul_kind: Matmul = "vendor"

    def matmul(
        self,
        x: Rows,
        weight: PackedMatrix,
        out: Rows,
        epilogue: Epilogue = "store",
        limit: float = math.inf,
    ) -> None:
        if weight.format.is_quantized or weight.rest or weight.input_order is not None:
            super().matmul(x, weight, out, epilogue, limit)
            return
        dense = weight.unpack().float() if self.dtype == "float32" else weight.unpack()
        threads = len(self.cores.ids)

        def multiply() -> None:
            torch.set_num_threads(threads)
            y = product(x.used(), dense)
            if weight.bias is not None:
                y += weight.bias.flatten()
            if epilogue in _GLUS:
                gate, up = y.view(len(y), len(weight.panels) // 2, 2, PANEL_COLUMNS).unbind(2)
                gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
                y = _GLUS[epilogue](gate, up).flatten(1)
            if epilogue == "add":
                out.used().add_(y[:, : out.width])
            else:
                out.used().copy_(y[:, : out.width])

        self._program.call(multiply)
