"""Times gathers between two processes of this machine, one on each half of its cores."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from truedraft_workers.config.sharding import split
from truedraft_workers.distributed.group import join
from truedraft_workers.distributed.rendezvous import connect_by_store
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.cpu.ops import CpuOps
from truedraft_workers.ops.operands import Count, Rows
from truedraft_workers.protocol.rank_config import Cores, Group, Topology

MANY_PEERS = 15
_GATHERS_PER_RUN = 32
_LOOPBACK = "127.0.0.1"

Case = tuple[str, int, int]
"""`shm`, `gloo` or `ring` with rows and width, or `peers` with their number and a block's width."""


@dataclass(frozen=True)
class FolderStore:
    folder: Path

    def post(self, key: str, value: bytes) -> None:
        path = self._path(key)
        unfinished = path.with_name(f".{path.name}")
        unfinished.write_bytes(value)
        unfinished.rename(path)

    def read(self, key: str) -> bytes:
        deadline = time.monotonic() + 60
        while not self._path(key).exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return self._path(key).read_bytes()

    def _path(self, key: str) -> Path:
        return self.folder / quote(key, safe="")


def measure(cases: Sequence[Case], repeats: int) -> dict[Case, float]:
    """Seconds a gather: the median over runs of each run's mean, since a pass pays the mean."""
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(prefix="truedraft-gathers-", dir="/dev/shm") as folder,
        ProcessPoolExecutor(2, context) as processes,
    ):
        first, _ = processes.map(partial(_measure_on_rank, Path(folder), cases, repeats), range(2))
    return first


def _measure_on_rank(
    folder: Path, cases: Sequence[Case], repeats: int, index: int
) -> dict[Case, float]:
    allowed = sorted(os.sched_getaffinity(0))
    own = [allowed[at] for at in split(len(allowed), 2)[index]] or allowed
    os.sched_setaffinity(0, own)
    torch.set_num_threads(1)
    cores = Cores((own[0],), shared=len(allowed) == 1)
    bare = folder / "bare"
    bare.mkdir(exist_ok=True)
    connections = connect_by_store(FolderStore(bare), _LOOPBACK, index, range(2))
    topology = Topology((0, 1), (_LOOPBACK, _LOOPBACK), FolderStore(folder))
    with (
        closing(join(Group(2, "shm", str(folder / "rendezvous")), index)) as shm,
        closing(join(Group(2, "shm", topology=topology), index)) as gloo,
    ):
        makers: dict[str, Callable[[int, int], Callable[[], None]]] = {
            "shm": partial(_recorded, CpuOps(cores, kernel_sets.PORTABLE, "auto", shm)),
            "gloo": partial(_recorded, CpuOps(cores, kernel_sets.PORTABLE, "auto", gloo)),
            "ring": partial(_ring, connections),
            "peers": partial(_peers, connections),
        }
        runs = {case: makers[case[0]](*case[1:]) for case in cases}
        seconds: dict[Case, list[float]] = {case: [] for case in cases}
        # The cases take turns, so that a busy spell falls on all of them. The first turn warms up.
        for _ in range(1 + repeats):
            for case, run in runs.items():
                started = time.perf_counter()
                run()
                seconds[case].append((time.perf_counter() - started) / _GATHERS_PER_RUN)
    return {case: statistics.median(times[1:]) for case, times in seconds.items()}


def _recorded(ops: CpuOps, rows: int, width: int) -> Callable[[], None]:
    x = Rows(torch.ones(rows, width), Count(rows))
    x.count.set(rows)
    with ops.record() as program:
        for _ in range(_GATHERS_PER_RUN):
            ops.all_gather(x, split(width, 2))
    return program.run


def _ring(connections: Any, rows: int, width: int) -> Callable[[], None]:
    """torch's own all-gather, without even the copies that would put the columns in place."""
    sent, *received = torch.ones(3, rows, width // 2)

    def run() -> None:
        for _ in range(_GATHERS_PER_RUN):
            connections.allgather([received], [sent]).wait()

    return run


def _peers(connections: Any, peers: int, width: int) -> Callable[[], None]:
    """The messages that a host would exchange with so many others, all with the one other."""
    other = 1 - connections.rank()
    sent, *received = ([block] for block in torch.ones(1 + peers, width))

    def run() -> None:
        for _ in range(_GATHERS_PER_RUN):
            transfers = [connections.recv(block, other, tag) for tag, block in enumerate(received)]
            transfers += [connections.send(sent, other, tag) for tag in range(peers)]
            for transfer in transfers:
                transfer.wait()

    return run
