"""Gathers over `torch.distributed`, for ranks that share no memory."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from torch import distributed

from truedraft_workers.comm.base import WAIT_SECONDS, GroupBrokenError
from truedraft_workers.errors import SetupError
from truedraft_workers.ops.operands import Rows
from truedraft_workers.ops.program import Program


class Gloo:
    def __init__(self, meeting_path: str, index: int, size: int) -> None:
        self.index = index
        self.size = size
        # The store would wait five minutes for a missing folder to appear.
        try:
            Path(meeting_path).touch()
        except OSError as error:
            raise SetupError(
                f"cannot create the ranks' meeting file at {meeting_path}: {error.strerror}"
            ) from error
        # torch's annotations lack `FileStore` here and `allgather` below.
        store = distributed.FileStore(meeting_path, size)  # type: ignore[attr-defined]
        try:
            self._group: distributed.ProcessGroupGloo | None = distributed.ProcessGroupGloo(
                store, index, size, timedelta(seconds=WAIT_SECONDS)
            )
        except RuntimeError as error:
            raise GroupBrokenError(f"the ranks could not meet: {error}") from error

    def record_gather(self, program: Program, x: Rows, shards: Sequence[range]) -> None:
        program.call(partial(self._gather, x, shards))

    def raise_if_broken(self) -> None:
        """A gather that fails raises at once."""

    def close(self) -> None:
        self._group = None

    def _gather(self, x: Rows, shards: Sequence[range]) -> None:
        if self._group is None:
            raise GroupBrokenError("this rank has left the group")
        rows = x.used()
        if not len(rows):
            return
        # Gloo moves blocks of one size, so narrower shards travel padded.
        blocks = torch.zeros(self.size + 1, len(rows), max(map(len, shards)), dtype=rows.dtype)
        sent, *received = blocks
        own = shards[self.index]
        sent[:, : len(own)] = rows[:, own.start : own.stop]
        try:
            self._group.allgather([received], [sent]).wait()  # type: ignore[attr-defined]
        except RuntimeError as error:
            # Blocks travel in a ring, so a rank further on may be waiting for this one.
            self.close()
            raise GroupBrokenError(f"a gather failed: {error}") from error
        for shard, block in zip(shards, received, strict=True):
            rows[:, shard.start : shard.stop] = block[:, : len(shard)]
