"""The one collective that tensor parallelism needs here. Nothing is ever summed across ranks.

Gathers between the ranks of one host. They run inside the recorded pass, without Python.

Notices a killed rank, which closes its sockets but leaves no mark in shared memory.

Gathers between the GPUs of one host. On AMD's, torch runs the same calls on RCCL.
"""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Protocol

import psutil
import torch
import torch.distributed as distributed
from torch._C._distributed_c10d import FileStore

from truedraft_workers import _native
from truedraft_workers.ops.cpu.program import Program
from truedraft_workers.ops.operands import Rows
from truedraft_workers.protocol.rank_config import Group
from truedraft_workers.utils.startup import SetupError

WAIT_SECONDS = 1800
"""How long a rank waits for the others, one of which may still be loading."""


class GroupBrokenError(Exception):
    """Another rank left the group or stopped answering."""


class Communicator(Protocol):
    """All ranks must run the same gathers, over the same rows, in the same order."""

    index: int
    size: int

    def record_gather(self, program: Program, x: Rows, shards: Sequence[range]) -> None: ...

    def raise_if_broken(self) -> None:
        """Raises `GroupBrokenError` if a gather failed, so that its result is never used."""

    def close(self) -> None: ...


class Alone:
    """A group of one."""

    index = 0
    size = 1

    def record_gather(self, program: Program, x: Rows, shards: Sequence[range]) -> None:
        """This rank already holds every column."""

    def raise_if_broken(self) -> None:
        """There is no other rank to lose."""

    def close(self) -> None:
        """Nothing is held."""


class SharedMemory:
    def __init__(self, meeting_path: str, index: int, size: int) -> None:
        self.index = index
        self.size = size
        try:
            self._group = _native.SharedGroup(meeting_path, index, size, WAIT_SECONDS)
        except RuntimeError as error:
            raise SetupError(
                f"cannot create the ranks' shared memory at {meeting_path}: {error}; "
                "give it 16 MiB of room or use --transport gloo"
            ) from error
        self.raise_if_broken()

    def record_gather(self, program: Program, x: Rows, shards: Sequence[range]) -> None:
        edges = [shard.start for shard in shards] + [x.width]
        program.native.all_gather(self._group, program.rows(x), edges)

    def raise_if_broken(self) -> None:
        if self._group.failed():
            raise GroupBrokenError("another rank left the group or stopped answering")

    def close(self) -> None:
        self._group.leave()


_POLL_SECONDS = 0.25


class Watch:
    """Calls `on_death` from a thread of its own once any of the processes has ended."""

    def __init__(self, pids: Iterable[int], on_death: Callable[[], None]) -> None:
        self._stopped = threading.Event()
        threading.Thread(
            target=self._run, args=(list(pids), on_death), name="rank-watch", daemon=True
        ).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, pids: list[int], on_death: Callable[[], None]) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            if any(map(_has_ended, pids)):
                on_death()
                return


def _has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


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
