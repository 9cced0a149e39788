"""Communicators that use gloo, for ranks that do not all share memory."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch._C._distributed_c10d import ProcessGroupGloo

from truedraft_workers.distributed.communicator import Communicator, GroupBrokenError
from truedraft_workers.ops.cpu.recorder import CpuProgram
from truedraft_workers.ops.operands import Count, Rows

_LAYOUTS_KEPT = 256
_POLL_SECONDS = 0.25


class _Block(NamedTuple):
    """One rank's columns of the rows in use, made contiguous for the wire."""

    rank: int
    columns: slice
    array: NDArray[np.float32]
    tensors: list[torch.Tensor]


class Gloo:
    """Each rank sends its block straight to every other, since a ring takes one hop per rank."""

    def __init__(self, connections: ProcessGroupGloo) -> None:
        self.index = connections.rank()
        self.size = connections.size()
        self._connections: ProcessGroupGloo | None = connections
        self._staging = torch.empty(0, dtype=torch.float32)
        self._blocks = lru_cache(_LAYOUTS_KEPT)(self._lay_out)
        # Each rank starts with its own successor, so that they do not all send to one at once.
        self._others = [(self.index + step) % self.size for step in range(1, self.size)]

    def record_gather(self, program: CpuProgram, x: Rows, shards: Sequence[range]) -> None:
        program.call(self.prepare(x, shards))

    def prepare(self, x: Rows, shards: Sequence[range]) -> Callable[[], None]:
        """A gather of whatever rows `x` has in use when it is called."""
        if len(self._staging) < x.tensor.numel():
            self._staging = torch.empty(x.tensor.numel(), dtype=torch.float32)
            self._blocks.cache_clear()
        return partial(self._gather, x.tensor.numpy(), x.count, tuple(shards))

    def raise_if_broken(self) -> None:
        """A gather that fails raises at once."""

    def close(self) -> None:
        self._connections = None

    def _lay_out(self, rows: int, shards: tuple[range, ...]) -> list[_Block]:
        blocks = []
        for rank, shard in enumerate(shards):
            if shard:
                tensor = self._staging[rows * shard.start : rows * shard.stop].view(rows, -1)
                blocks.append(
                    _Block(rank, slice(shard.start, shard.stop), tensor.numpy(), [tensor])
                )
        return blocks

    def _gather(self, x: NDArray[np.float32], count: Count, shards: tuple[range, ...]) -> None:
        rows = count.get()
        if not rows:
            return
        blocks = self._blocks(rows, shards)
        if failure := self._exchange(x[:rows], blocks):
            # Another rank may be waiting for this one, and learns only from the closed connection.
            self.close()
            raise GroupBrokenError(f"a gather failed: {failure}")
        for block in blocks:
            if block.rank != self.index:
                x[:rows, block.columns] = block.array

    def _exchange(self, x: NDArray[np.float32], blocks: list[_Block]) -> str | None:
        """Returns what went wrong. A traceback would hold the transfers, and so the connections."""
        connections: Any = self._connections  # torch's annotations lack `send` and `recv`.
        if connections is None:
            return "this rank has left the group"
        try:
            transfers = []
            own = None
            for block in blocks:
                if block.rank == self.index:
                    own = block
                else:
                    transfers.append(connections.recv(block.tensors, block.rank, 0))
            if own:
                own.array[:] = x[:, own.columns]
                transfers += [connections.send(own.tensors, rank, 0) for rank in self._others]
            for transfer in transfers:
                transfer.wait()
        except RuntimeError as error:
            return str(error).partition("\n")[0] or "the connection was lost"
        return None


class MultiHost:
    """Gathers through shared memory within each host, and over gloo between their first ranks."""

    def __init__(
        self,
        index: int,
        hosts: Sequence[range],
        within: Communicator,
        between: Gloo | None,
        neighbours: Sequence[int],
    ) -> None:
        """`hosts` has each host's ranks. Only the first rank of a host has `between`.

        `neighbours` are the process ids of this host's other ranks.
        """
        self.index = index
        self.size = hosts[-1].stop
        self._hosts = hosts
        self._host = next(host for host, ranks in enumerate(hosts) if index in ranks)
        self._within = within
        self._between = between
        self._closed = threading.Event()
        if neighbours:
            threading.Thread(None, self._watch, "rank-watch", [neighbours], daemon=True).start()

    def record_gather(self, program: CpuProgram, x: Rows, shards: Sequence[range]) -> None:
        spans = [range(shards[ranks[0]].start, shards[ranks[-1]].stop) for ranks in self._hosts]
        span = spans[self._host]
        own = [shards[rank] for rank in self._hosts[self._host]]
        shifted = [range(shard.start - span.start, shard.stop - span.start) for shard in own]
        self._within.record_gather(program, x.columns(span), shifted)
        if self._between:
            program.call(partial(self._cross, self._between.prepare(x, spans)))
        # A gather in which the first rank holds every column broadcasts them to the rest.
        nothing = [range(x.width, x.width)] * (len(own) - 1)
        self._within.record_gather(program, x, [range(x.width), *nothing])

    def raise_if_broken(self) -> None:
        try:
            self._within.raise_if_broken()
        except GroupBrokenError:
            self.close()
            raise

    def close(self) -> None:
        self._closed.set()
        self._within.close()
        if self._between:
            self._between.close()

    def _cross(self, gather: Callable[[], None]) -> None:
        try:
            # The other hosts could not tell that a rank's columns are missing from the block.
            self._within.raise_if_broken()
            gather()
        except BaseException:
            self.close()
            raise

    def _watch(self, pids: Sequence[int]) -> None:
        """A killed rank's sockets close, but it leaves no mark in shared memory."""
        while not self._closed.wait(_POLL_SECONDS):
            if any(map(_has_ended, pids)):
                self._within.close()
                return


def _has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
