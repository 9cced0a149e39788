from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.ops.cpu import CpuOps
from truedraft_workers.ops.operands import Rows


class RmsNorm:
    def __init__(self, reader: ShardReader, name: str, eps: float) -> None:
        self._weight = reader.vector(name)
        self._eps = eps

    def forward(self, ops: CpuOps, x: Rows) -> Rows:
        """The result lasts until the next norm."""
        out = ops.scratch("normed", x.count, x.width)
        ops.rms_norm(x, self._weight, self._eps, out)
        return out
