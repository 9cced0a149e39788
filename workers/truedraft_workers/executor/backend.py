"""The device that a rank computes on, with its communicator and the ops that it could use."""

from collections.abc import Iterator

from truedraft_workers.distributed.communicator import Nccl, SingleRank
from truedraft_workers.distributed.group import join
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.cpu.ops import CpuOps, VendorOps
from truedraft_workers.ops.gpu.device import Gpu, Interpreter, open_gpu
from truedraft_workers.ops.gpu.discovery import HOPPER
from truedraft_workers.ops.gpu.weights import to_device
from truedraft_workers.ops.interface import Ops
from truedraft_workers.protocol.rank_config import RankSpec
from truedraft_workers.quantization.packed import PackedMatrix

_GPU_NUMERICS_VERSION = 2
"""Goes up when the bits change on GPUs alone."""


class CpuBackend:
    move = None
    compiler = ""
    """The compiler's part of the system fingerprint. On CPUs the compiler changes no bit."""

    def __init__(self, spec: RankSpec) -> None:
        self._spec = spec
        self.comm = join(spec.group, spec.index)

    def candidates(self) -> Iterator[tuple[str, Ops]]:
        """Yields the preferred ops and then the fallbacks, each with a name for messages."""
        spec, sets = self._spec, kernel_sets.candidates(self._spec.isa)
        settings = spec.dtype, self.comm, spec.kv_dtype
        if spec.matmul == "vendor":
            yield "--matmul vendor", VendorOps(spec.cores, sets[0], *settings)
        for name in sets:
            yield f"the {name} kernel set", CpuOps(spec.cores, name, *settings)

    def numerics_class(self, kernel_set: str) -> str:
        return kernel_sets.numerics_class(kernel_set)

    def caveats(self, kernel_set: str) -> list[str]:
        return kernel_sets.caveats(self._spec.isa, kernel_set)


class GpuBackend:
    def __init__(self, spec: RankSpec, gpu: Gpu) -> None:
        import triton

        self._spec, self._gpu = spec, gpu
        self.compiler = f" triton {triton.__version__} kernels {_GPU_NUMERICS_VERSION}"
        self.comm = (
            Nccl(gpu.device, spec.group, spec.index) if spec.group.size > 1 else SingleRank()
        )

    def move(self, matrix: PackedMatrix) -> PackedMatrix:
        return to_device(self._gpu, matrix)

    def candidates(self) -> Iterator[tuple[str, Ops]]:
        from truedraft_workers.ops.gpu.ops import GpuOps

        spec = self._spec
        ops = GpuOps(self._gpu, spec.cores, spec.dtype, self.comm, spec.kv_dtype)
        yield f"the GPU back end on {self._gpu.name}", ops

    def numerics_class(self, kernel_set: str) -> str:
        return self._gpu.numerics_class

    def caveats(self, kernel_set: str) -> list[str]:
        if isinstance(self._gpu, Interpreter):
            return ["TRITON_INTERPRET is set, so no GPU is used, and a token takes seconds"]
        untried = [f"a GPU like this {self._gpu.name}"] * (self._gpu.capability != HOPPER)
        untried += ["several GPUs"] * (self.comm.size > 1)
        return [
            f"the GPU back end has not run on {each}. `truedraft doctor --verify --device cuda` "
            "and `truedraft parity --in-process --device cuda` check it on this machine"
            for each in untried
        ]


Backend = CpuBackend | GpuBackend


def open_backend(spec: RankSpec) -> Backend:
    """Returns once every rank of the group has joined."""
    return CpuBackend(spec) if spec.gpu is None else GpuBackend(spec, open_gpu(spec.gpu))
