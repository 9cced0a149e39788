"""Communicators for the ranks of one host: shared memory between CPUs, and NCCL between GPUs.

Tensor parallelism needs only an all-gather here, because nothing is ever summed across ranks.
"""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as distributed
from torch._C._distributed_c10d import FileStore

from truedraft_workers import _native
from truedraft_workers.ops.cpu.recorder import CpuCommunicator, CpuProgram
from truedraft_workers.ops.operands import Rows
from truedraft_workers.protocol.rank_config import Group
from truedraft_workers.utils.startup import SetupError

WAIT_SECONDS = 1800
"""How long a rank waits for the others, one of which may still be loading."""


class GroupBrokenError(Exception):
    """Another rank left the group or stopped answering."""


class Communicator(CpuCommunicator, Protocol):
    def close(self) -> None:
        """Leaves the group, so that the other ranks' gathers raise `GroupBrokenError`."""


class SingleRank:
    """A group of one."""

    index = 0
    size = 1

    def record_gather(self, program: CpuProgram, x: Rows, shards: Sequence[range]) -> None:
        """This rank already holds every column."""

    def gather(self, received: torch.Tensor, sent: torch.Tensor) -> None:
        received.copy_(sent)

    def raise_if_broken(self) -> None:
        """There is no other rank to lose."""

    def close(self) -> None:
        """Nothing is held."""


class SharedMemory:
    """Its gathers run inside the recorded program, without Python."""

    def __init__(self, path: str, index: int, size: int) -> None:
        self.index = index
        self.size = size
        try:
            self._group = _native.SharedGroup(path, index, size, WAIT_SECONDS)
        except RuntimeError as error:
            raise SetupError(
                f"cannot create the ranks' shared memory at {path}: {error}; "
                "give it 16 MiB of room or use --transport gloo"
            ) from error
        self.raise_if_broken()

    def record_gather(self, program: CpuProgram, x: Rows, shards: Sequence[range]) -> None:
        edges = [shard.start for shard in shards] + [x.width]
        program.native.all_gather(self._group, program.rows(x), edges)

    def raise_if_broken(self) -> None:
        if self._group.failed():
            raise GroupBrokenError("another rank left the group or stopped answering")

    def close(self) -> None:
        self._group.leave()


class Nccl:
    """Uses torch's default process group, so a process can have only one.

    On AMD GPUs torch runs the same calls on RCCL. Under Triton's interpreter they run on gloo.
    """

    def __init__(self, device: torch.device, group: Group, index: int) -> None:
        self.index = index
        self.size = group.size
        on_gpu = device.type == "cuda"
        os.environ.setdefault("NCCL_SOCKET_IFNAME" if on_gpu else "GLOO_SOCKET_IFNAME", "lo")
        try:
            distributed.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=FileStore(group.rendezvous_path, group.size),
                rank=index,
                world_size=group.size,
                timeout=timedelta(seconds=WAIT_SECONDS),
                device_id=device if on_gpu else None,
            )
        except RuntimeError as error:
            raise GroupBrokenError(f"the ranks could not meet: {_first_line(error)}") from error
        renamed = getattr(distributed, "all_gather_single", None)  # Older torch lacks this name.
        self._gather = renamed or distributed.all_gather_into_tensor

    def gather(self, received: torch.Tensor, sent: torch.Tensor) -> None:
        try:
            self._gather(received, sent)
        except RuntimeError as error:
            raise GroupBrokenError(f"a gather failed: {_first_line(error)}") from error

    def close(self) -> None:
        """NCCL would wait for every graph that holds a gather, so the group ends with the process.

        Whoever starts the ranks ends them all once one has failed.
        """


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
