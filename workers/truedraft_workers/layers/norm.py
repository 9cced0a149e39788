from dataclasses import dataclass

import torch

from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.operands import Rows
from truedraft_workers.ops.recorder import Placement


@dataclass(frozen=True)
class RmsNorm:
    """Rows that are wider than its weight are normed a head at a time."""

    weight: torch.Tensor
    eps: float

    @staticmethod
    def read(
        reader: ShardReader,
        name: str,
        *,
        eps: float | None = None,
        offset: float | None = None,
        scale: float = 1.0,
    ) -> "RmsNorm":
        """It scales by `offset` plus the stored weight. The defaults are the checkpoint's."""
        config, weight = reader.checkpoint.config, reader.floats(name)
        offset = config.stack.norm_offset if offset is None else offset
        return RmsNorm((weight + offset if offset else weight) * scale, eps or config.rms_norm_eps)

    @staticmethod
    def bare(size: int, eps: float, scale: float = 1.0) -> "RmsNorm":
        return RmsNorm(torch.full((size,), scale, dtype=torch.float32), eps)

    def forward(
        self, ops: Ops, x: Rows, out: Rows | None = None, epilogue: Placement = "store"
    ) -> Rows:
        """Without `out`, the result lasts until the next norm."""
        out = out or ops.scratch("normed", x.count, x.width)
        ops.rms_norm(x, self.weight, self.eps, out, epilogue)
        return out
