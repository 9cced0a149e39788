"""Chooses a rank's communicator."""

from truedraft_workers.comm.base import Alone, Communicator
from truedraft_workers.comm.gloo import Gloo
from truedraft_workers.comm.shared_memory import SharedMemory
from truedraft_workers.spec import Group


def join(group: Group, index: int) -> Communicator:
    """Returns once every rank of the group has joined."""
    if group.size == 1:
        return Alone()
    if group.transport == "shm":
        return SharedMemory(group.meeting_path, index, group.size)
    return Gloo(group.meeting_path, index, group.size)
