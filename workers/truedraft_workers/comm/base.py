"""The one collective that tensor parallelism needs here. Nothing is ever summed across ranks."""

from collections.abc import Sequence
from typing import Protocol

from truedraft_workers.ops.operands import Rows
from truedraft_workers.ops.program import Program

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
