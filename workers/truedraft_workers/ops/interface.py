"""What models are written against. Importing this does not import Triton."""

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from truedraft_workers.ops.cpu.ops import CpuOps
    from truedraft_workers.ops.gpu.ops import GpuOps

Ops: TypeAlias = "CpuOps | GpuOps"
