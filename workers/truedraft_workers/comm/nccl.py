"""Gathers between the GPUs of one host. On AMD's, torch runs the same calls on RCCL."""

import os
from datetime import timedelta

import torch
import torch.distributed as distributed
from torch._C._distributed_c10d import FileStore

from truedraft_workers.comm.base import WAIT_SECONDS, GroupBrokenError
from truedraft_workers.spec import Group


class Nccl:
    """It is torch's default group, so a process has one. The interpreter gathers over gloo."""

    def __init__(self, device: torch.device, group: Group, index: int) -> None:
        self.index = index
        self.size = group.size
        on_gpu = device.type == "cuda"
        os.environ.setdefault("NCCL_SOCKET_IFNAME" if on_gpu else "GLOO_SOCKET_IFNAME", "lo")
        try:
            distributed.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=FileStore(group.meeting_path, group.size),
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
