"""Gathers between the ranks of one host. They run inside the recorded pass, without Python."""

from collections.abc import Sequence

from truedraft_workers import _native
from truedraft_workers.comm.base import WAIT_SECONDS, GroupBrokenError
from truedraft_workers.errors import SetupError
from truedraft_workers.ops.operands import Rows
from truedraft_workers.ops.program import Program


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
