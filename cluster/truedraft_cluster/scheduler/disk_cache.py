"""Decides what the ranks save to disk and load from it. The files are theirs.

Whatever is published is saved. A waiting sequence's keys are looked up, and what memory lacks of
its longest prefix is loaded into the pools as cached pages. From there on it is a hit in memory.

The coordinator remembers nothing of what is on disk, so other servers may share the folder.
"""

import time
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import compress
from weakref import WeakKeyDictionary

from truedraft_cluster.scheduler.block_pool import PagePool
from truedraft_cluster.scheduler.sequence import Sequence
from truedraft_workers.protocol.disk import DiskResult, DiskStep, Entry, Save
from truedraft_workers.protocol.plan import NO_SLOT

_ROUND_LOOKUPS = 16384
"""A round looks up no further sequence once it has this many entries."""
_PAGE_AGE_NS = 1000
"""Each page counts as this much older than the one before it, so that it is evicted first."""


@dataclass
class _Visit:
    """What is known of one sequence."""

    found: set[tuple[str, bytes]] | None = None
    """The pool and key of its entries on disk, from its lookup until its admission."""
    used_at_ns: int = 0
    met_damage: bool = False
    """The entries after a damaged one were never read, and may be damaged too."""


@dataclass(frozen=True)
class _MemoryOrDisk:
    kind: str
    pool: PagePool
    found: Container[object]

    def __contains__(self, key: object) -> bool:
        return key in self.pool or (self.kind, key) in self.found


@dataclass
class _Round:
    saves: tuple[Save, ...] = ()
    lookups: dict[Sequence, list[Entry]] = field(default_factory=dict)
    loading: Sequence | None = None
    held: list[Entry] = field(default_factory=list)
    """All of the prefix that is being loaded, so that no part of it is evicted for another."""
    loads: list[Entry] = field(default_factory=list)


class DiskCache:
    """A round calls `begin_round`, schedules, and then calls `plan` and `commit`."""

    def __init__(self, pools: Mapping[str, PagePool]) -> None:
        self._pools = pools
        self._visits: WeakKeyDictionary[Sequence, _Visit] = WeakKeyDictionary()
        self._unsaved: dict[tuple[str, bytes], tuple[int, bool]] = {}
        self._round = _Round()

    @property
    def has_work(self) -> bool:
        return bool(self._unsaved)

    def save(self, sequence: Sequence, kind: str, indices: Iterable[int]) -> None:
        """Has the next round save the entries with these of the sequence's keys."""
        visit, keys = self._visit(sequence), sequence.page_keys()
        for index in indices:
            used_at_ns = visit.used_at_ns - index * _PAGE_AGE_NS
            self._unsaved[kind, keys[index]] = used_at_ns, visit.met_damage

    def holds_back(self, sequence: Sequence) -> bool:
        """Whether a sequence that has room to start should wait for the disk in this round."""
        if self._visit(sequence).found is None:
            return bool(sequence.reusable_keys())
        if all(key in self._pools[kind] for kind, key in self._longest_prefix(sequence)):
            return False
        self._round.loading = sequence
        return True

    def with_memory(self, sequence: Sequence) -> dict[str, Container[bytes]]:
        """For each pool, the keys of the sequence that memory or the disk has."""
        found = self._visit(sequence).found or set()
        return {kind: _MemoryOrDisk(kind, pool, found) for kind, pool in self._pools.items()}

    def admit(self, sequence: Sequence) -> None:
        """If the sequence is preempted, it will be looked up again."""
        visit = self._visit(sequence)
        visit.found, visit.used_at_ns = None, time.time_ns()

    def begin_round(self) -> None:
        """Finds the pages of the saves, before scheduling can evict any."""
        saves = (
            Save(Entry(kind, key, self._pools[kind].page_of(key)), *how)
            for (kind, key), how in self._unsaved.items()
        )
        self._round, self._unsaved = _Round(tuple(saves)), {}

    def plan(self, waiting: Iterable[Sequence], flush: bool = False) -> DiskStep | None:
        work = self._round
        lookups: list[Entry] = []
        for sequence in waiting:
            if self._visit(sequence).found is None and len(lookups) < _ROUND_LOOKUPS:
                keys = sequence.reusable_keys()
                if entries := [Entry(kind, key, NO_SLOT) for kind in self._pools for key in keys]:
                    work.lookups[sequence] = entries
                    lookups += entries
        if work.loading:
            self._allocate_loads(work.loading)
        if not (work.saves or lookups or work.loading or flush):
            return None
        return DiskStep(work.saves, tuple(lookups), tuple(work.loads), flush)

    def commit(self, result: DiskResult) -> None:
        work, self._round, start = self._round, _Round(), 0
        for sequence, entries in work.lookups.items():
            found = compress(entries, result.found[start : start + len(entries)])
            self._visit(sequence).found = {(kind, key) for kind, key, _ in found}
            start += len(entries)
        if work.loading and result.missed:
            visit, (kind, key, _) = self._visit(work.loading), work.loads[result.loaded]
            assert visit.found
            visit.found.remove((kind, key))
            visit.met_damage = True
        loaded = set(work.loads[: result.loaded])
        for entry in reversed(work.held):
            pool, page = self._pools[entry.pool], entry.page
            pool.free(pool.publish(page, entry.key) if entry in loaded else page)

    def _visit(self, sequence: Sequence) -> _Visit:
        return self._visits.setdefault(sequence, _Visit())

    def _longest_prefix(self, sequence: Sequence) -> list[tuple[str, bytes]]:
        """The entries of the hit that memory and the disk can supply together."""
        keys, tables = sequence.reusable_keys(), sequence.tables
        hits = tables.longest_hits(keys, self.with_memory(sequence))
        return [(kind, keys[i]) for kind in hits for i in tables.by_pool[kind].needs(hits[kind])]

    def _allocate_loads(self, sequence: Sequence) -> None:
        work, pools, prefix = self._round, self._pools, self._longest_prefix(sequence)
        pages = {(kind, key): pools[kind].share(key) for kind, key in prefix if key in pools[kind]}
        for kind, key in prefix:
            if (kind, key) not in pages and pools[kind].available:
                pages[kind, key] = pools[kind].allocate()
                work.loads.append(Entry(kind, key, pages[kind, key]))
        work.held = [Entry(*each, pages[each]) for each in prefix if each in pages]
