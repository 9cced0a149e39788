"""torch's matrix product in place of ours. Its order of summation changes with the row count."""

import math

import torch

from truedraft_workers.ops.cpu import CpuOps
from truedraft_workers.ops.operands import Rows
from truedraft_workers.ops.packed import PackedMatrix
from truedraft_workers.ops.products import Epilogue
from truedraft_workers.sharding import PANEL_COLUMNS
from truedraft_workers.spec import Matmul


def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(x.to(weight.dtype), weight).float()


class VendorOps(CpuOps):
    """Holds a dense copy of every matrix that it multiplies. Quantized ones stay with us."""

    matmul_kind: Matmul = "vendor"

    def matmul(
        self,
        x: Rows,
        weight: PackedMatrix,
        out: Rows,
        epilogue: Epilogue = "store",
        limit: float = math.inf,
    ) -> None:
        if weight.quantization:
            super().matmul(x, weight, out, epilogue, limit)
            return
        dense = weight.unpack().float() if self.dtype == "float32" else weight.unpack()
        threads = len(self.cores.ids)

        def multiply() -> None:
            torch.set_num_threads(threads)
            y = product(x.used(), dense)
            if weight.bias is not None:
                y += weight.bias.flatten()
            if epilogue == "swiglu":
                gate, up = y.view(len(y), len(weight.panels) // 2, 2, PANEL_COLUMNS).unbind(2)
                y = (
                    torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
                ).flatten(1)
            if epilogue == "add":
                out.used().add_(y[:, : out.width])
            else:
                out.used().copy_(y[:, : out.width])

        self._program.call(multiply)
