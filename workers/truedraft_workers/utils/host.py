"""What Linux offers for NUMA memory and for watching processes. It does not import torch."""

import ctypes
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}
_MPOL_BIND = 2
_WORD_BITS = 64
_STATE, _THREADS, _STARTED = 0, 17, 19
"""Fields of /proc/PID/stat, counted from after the name."""


def bind_memory(nodes: Sequence[int]) -> str | None:
    """Takes memory only from these NUMA nodes, if any. Returns a warning if the kernel refuses.

    The policy belongs to the calling thread, and to those that it starts later. So call this on
    the thread that loads and runs the rank, before it starts torch's or the kernels' threads.
    """
    if not nodes:
        return None
    error = _set_policy(nodes)
    if not error:
        return None
    return (
        f"memory is not bound to NUMA nodes {','.join(map(str, nodes))} "
        f"(set_mempolicy: {os.strerror(error)}), so some may be far from its cores; "
        "in a container, the SYS_NICE capability allows it"
    )


def _set_policy(nodes: Sequence[int]) -> int:
    """Returns the error number, or 0."""
    mask = (ctypes.c_uint64 * (max(nodes) // _WORD_BITS + 1))()
    for node in nodes:
        mask[node // _WORD_BITS] |= 1 << node % _WORD_BITS
    # The kernel reads one bit fewer than it is told to.
    bits = len(mask) * _WORD_BITS + 1
    number = _SET_MEMPOLICY[platform.machine()]
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    failed = syscall(ctypes.c_long(number), ctypes.c_long(_MPOL_BIND), mask, ctypes.c_ulong(bits))
    return ctypes.get_errno() if failed else 0


class ProcessId(NamedTuple):
    pid: int
    started: int
    """In ticks since boot. It tells the process apart from a later one that reuses its pid."""


def this_process() -> ProcessId:
    return ProcessId(os.getpid(), int(_status(Path("/proc/self"))[_STARTED]))


def is_alive(process: ProcessId) -> bool:
    """Whether it still holds memory. A zombie does while threads other than its first still run."""
    status = _status(Path(f"/proc/{process.pid}"))
    if not status or int(status[_STARTED]) != process.started:
        return False
    return status[_STATE] not in "ZX" or int(status[_THREADS]) > 1


def is_working(process: ProcessId) -> bool:
    """Whether one of its threads is running, or is waiting for a core or a disk."""
    try:
        threads = list(Path(f"/proc/{process.pid}/task").iterdir())
    except OSError:
        return False
    states = {status[_STATE] for status in map(_status, threads) if status}
    return bool(states & {"R", "D"}) and not states & {"T", "t"}


def _status(folder: Path) -> list[str]:
    """The fields after the name, which may hold anything. Empty if the process is gone."""
    try:
        return (folder / "stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []
