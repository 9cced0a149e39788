"""Moves a rank's shard of cached pages between its pools and their files."""

import hashlib
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from truedraft_workers.config.sharding import split
from truedraft_workers.loader.fingerprint import digest_of
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Count, Rows
from truedraft_workers.protocol.disk import (
    QUEUE_BYTES,
    DiskCounts,
    DiskResult,
    DiskStep,
    Entry,
    Save,
)
from truedraft_workers.worker import cache_folder
from truedraft_workers.worker.cache_folder import CacheFolder

FORMAT_VERSION = 1
"""Raise it when a page's bytes change their order or meaning, which no checksum can notice.

It is part of every file's name, so entries of another version are never read, and age out.
"""

LOAD_SECONDS = 0.25
"""A round starts no more loads after this long, since running streams wait for it."""
_FLUSH_SECONDS = 10
_MOST_READERS = 8
_GATHER_WIDTH = 1024


class _Pool:
    """`source` describes all that decides the values in the arrays, besides a page's key."""

    def __init__(self, ops: Ops, kind: str, arrays: Sequence[Any], source: object) -> None:
        self._memory, self._arrays = ops.memory, arrays
        self._forms = [(page.shape, page.dtype) for page in self._page(0)]
        self.page_bytes = sum(page.nbytes for page in self._page(0))
        layout = version("truedraft"), sys.byteorder, ops.memory.keys_by_token, str(self._forms)
        shard = ops.comm.index, ops.comm.size
        self._prefix = digest_of([FORMAT_VERSION, source, kind, layout, shard]).encode()

    def name_of(self, key: bytes) -> str:
        return hashlib.sha256(self._prefix + key).hexdigest()

    def take(self, page: int) -> list[bytes]:
        return [values.tobytes() for values in self._page(page)]

    def put(self, page: int, content: memoryview) -> None:
        for array, (shape, dtype) in zip(self._arrays, self._forms, strict=True):
            values: NDArray[Any] = np.ndarray(shape, dtype, content)
            array[page] = self._memory.array(self._memory.place(torch.from_numpy(values)))
            content = content[values.nbytes :]

    def _page(self, page: int) -> list[NDArray[Any]]:
        return [self._memory.fetch(array[page]) for array in self._arrays]


class DiskStore:
    """All ranks run the same steps. Only the rank's own thread touches the pools."""

    def __init__(
        self,
        ops: Ops,
        folder: CacheFolder,
        pools: Mapping[str, tuple[Sequence[Any], object]],
    ) -> None:
        """Each pool comes as its arrays, with a description of the model that fills them."""
        self._folder = folder
        self._pools = {kind: _Pool(ops, kind, *each) for kind, each in pools.items()}
        self._gather = _Gather(ops)
        self._batch = min(len(ops.cores.ids), _MOST_READERS)
        # A new thread would stay on the one core to which this one is pinned.
        unpin = partial(os.sched_setaffinity, 0, ops.cores.affinity)
        self._readers = ThreadPoolExecutor(self._batch, "disk reader", unpin)
        self._writer = _Writer(folder)

    def run(self, step: DiskStep) -> DiskResult:
        started = time.perf_counter()
        found, loaded, missed = [False] * len(step.lookups), 0, bool(step.loads)
        with ExitStack() as stack:
            try:
                folder = stack.enter_context(self._folder.opened())
            except OSError:
                self._writer.count("failed", len(step.saves))
            else:
                for save in step.saves:
                    self._save(folder, save)
                found = [cache_folder.exists(folder, self._name(each)) for each in step.lookups]
                loaded, missed = self._load(folder, step.loads)
        if step.flush:
            self._writer.flush()
        counts = self._writer.take_counts()
        ranks = self._gather.run([loaded, missed, self._folder.used_bytes, *counts, *found])
        loads, misses, sizes = ranks[:, :3].T
        all_counts, all_found = np.split(ranks[:, 3:], [len(counts)], axis=1)
        return DiskResult(
            found=tuple((all_found.min(axis=0) > 0).tolist()),
            loaded=int(loads.min()),
            missed=bool(misses[loads == loads.min()].any()),
            counts=DiskCounts(*map(int, all_counts.sum(axis=0))),
            folder_bytes=float(sizes.max()),
            seconds=time.perf_counter() - started,
        )

    def close(self) -> None:
        self._readers.shutdown()
        self._writer.close()

    def _name(self, entry: Entry) -> str:
        return self._pools[entry.pool].name_of(entry.key)

    def _save(self, folder: int, save: Save) -> None:
        entry, name = save.entry, self._name(save.entry)
        is_there = name in self._writer or cache_folder.touch(folder, name, save.used_at_ns)
        if entry.page < 0 or (is_there and not save.overwrite):
            return
        if self._writer.is_full:
            self._writer.count("dropped")
        else:
            self._writer.add(name, self._pools[entry.pool].take(entry.page), save.used_at_ns)

    def _load(self, folder: int, entries: Sequence[Entry]) -> tuple[int, bool]:
        """Returns how many of the leading entries it loaded, and whether the next is a miss."""
        loaded, deadline = 0, time.perf_counter() + LOAD_SECONDS
        while loaded < len(entries) and (not loaded or time.perf_counter() < deadline):
            batch = entries[loaded : loaded + self._batch]
            contents = list(self._readers.map(partial(self._read, folder), batch))
            for entry, content in zip(batch, contents, strict=True):
                if content is None:
                    return loaded, True
                self._pools[entry.pool].put(entry.page, content)
                loaded += 1
        return loaded, False

    def _read(self, folder: int, entry: Entry) -> memoryview | None:
        with suppress(OSError):
            size = self._pools[entry.pool].page_bytes
            if (content := cache_folder.read(folder, self._name(entry), size)) is not None:
                return content
            self._writer.count("damaged")
        return None


class _Writer:
    """Writes files beside the rounds. Its thread is a daemon, since a disk can hang."""

    def __init__(self, folder: CacheFolder) -> None:
        self._folder = folder
        self._queue: dict[str, tuple[list[bytes], int]] = {}
        self._queued_bytes = 0
        self._counts: Counter[str] = Counter()
        self._changed = threading.Condition()
        self._closed = False
        threading.Thread(target=self._run, name="disk writer", daemon=True).start()

    def __contains__(self, name: str) -> bool:
        return name in self._queue

    @property
    def is_full(self) -> bool:
        return self._queued_bytes >= QUEUE_BYTES

    def add(self, name: str, parts: list[bytes], used_at_ns: int) -> None:
        with self._changed:
            if name not in self._queue:
                self._queue[name] = parts, used_at_ns
                self._queued_bytes += sum(map(len, parts))
                self._changed.notify_all()

    def count(self, outcome: str, files: int = 1) -> None:
        with self._changed:
            self._counts[outcome] += files

    def take_counts(self) -> DiskCounts:
        with self._changed:
            counts, self._counts = self._counts, Counter()
        return DiskCounts(**counts)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queue, _FLUSH_SECONDS)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if self._closed:
                    return
                name = next(iter(self._queue))
            self._write(name, *self._queue[name])

    def _write(self, name: str, parts: list[bytes], used_at_ns: int) -> None:
        try:
            self._folder.write(name, parts, used_at_ns)
            self.count("written")
        except OSError:
            self.count("failed")
        with self._changed:
            del self._queue[name]
            self._queued_bytes -= sum(map(len, parts))
            self._changed.notify_all()


class _Gather:
    """Gives every rank the numbers of all, since each has files of its own."""

    def __init__(self, ops: Ops) -> None:
        self._memory, count = ops.memory, Count(1)
        count.set(1)
        rows = Rows(ops.memory.zeros((1, ops.comm.size * _GATHER_WIDTH), torch.float32), count)
        with ops.record() as self._program:
            ops.all_gather(rows, split(rows.width, ops.comm.size))
        self._ranks = ops.memory.array(rows.tensor.view(ops.comm.size, _GATHER_WIDTH))
        self._own = self._ranks[ops.comm.index]

    def run(self, numbers: Sequence[float]) -> NDArray[np.float32]:
        """Returns [rank, number]. All ranks must bring as many."""
        memory, parts = self._memory, []
        for part in torch.from_numpy(np.array(numbers, np.float32)).split(_GATHER_WIDTH):
            self._own[: len(part)] = memory.array(memory.place(part))
            self._program.run()
            parts.append(memory.fetch(self._ranks)[:, : len(part)].copy())
        return np.concatenate(parts, axis=1)
