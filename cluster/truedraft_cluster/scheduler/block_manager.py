"""Gives sequences their KV pages, and shares equal prefixes between them."""

from collections.abc import Collection

from truedraft_cluster.scheduler.block_pool import PagePool
from truedraft_cluster.scheduler.block_tables import RecurrentTable, WindowTable
from truedraft_cluster.scheduler.disk_cache import DiskCache
from truedraft_cluster.scheduler.sequence import Sequence
from truedraft_workers.config.kv_cache import (
    DRAFT,
    DRAFT_RECURRENT,
    PAGE_TOKENS,
    RECURRENT,
    TARGET,
    WINDOW,
)
from truedraft_workers.protocol.plan import CacheState, StepResult
from truedraft_workers.protocol.rank_config import Limits


class BlockManager:
    """Owns a replica's pools, and keeps a sequence's tables in all of them in step."""

    def __init__(
        self, limits: Limits, has_drafter: bool, prefix_cache: bool, disk_cache: bool
    ) -> None:
        sizes = {
            TARGET: limits.pages,
            DRAFT: limits.for_drafter.pages if has_drafter else 0,
            WINDOW: limits.window.pages if limits.window else 0,
            RECURRENT: limits.states,
            DRAFT_RECURRENT: limits.draft_states,
        }
        self.pools = {kind: PagePool(size) for kind, size in sizes.items() if size}
        self.disk = DiskCache(self.pools) if disk_cache else None
        self._prefix_cache = prefix_cache

    def allocatable_positions(self, sequence: Sequence) -> int:
        """How many positions the sequence could cover without preempting another."""
        return min(table.reachable_tokens for table in sequence.tables.by_pool.values())

    def allocate(self, sequence: Sequence, positions: int) -> None:
        for table in sequence.tables.by_pool.values():
            table.resize(positions)

    def free(self, sequence: Sequence) -> None:
        """Its last snapshots stay cached, since a later prompt may go on from where it stopped."""
        for kind, table in sequence.tables.by_pool.items():
            if isinstance(table, RecurrentTable) and table.newest_pages:
                self._keep(sequence, kind, table.needs(table.newest_pages))
        self.allocate(sequence, 0)
        sequence.prefilled = False

    def match_prefix(self, sequence: Sequence) -> None:
        """Starts empty tables from the longest prefix in memory."""
        if not self._prefix_cache:
            return
        keys, tables = sequence.reusable_keys(), sequence.tables
        for kind, pages in tables.longest_hits(keys, self.pools).items():
            tables.by_pool[kind].start_from(keys[:pages])

    def admit(self, sequence: Sequence) -> None:
        """Allocates for the whole prefill, and renews what the caches have of its prefix."""
        if self._prefix_cache:
            keys, tables = sequence.reusable_keys(), sequence.tables
            cached = self.disk.with_memory(sequence) if self.disk else self.pools
            # Later prompts are also likely to branch where this one did, or to repeat it whole.
            branches = {tables.target.longest_hit(keys, cached[TARGET]), len(keys)}
            branches |= {min(n // PAGE_TOKENS, len(keys)) for n in sequence.request.branch_points}
            if self.disk:
                self.disk.admit(sequence)
            for kind, table in tables.by_pool.items():
                hit, earlier = table.length // PAGE_TOKENS, []
                if isinstance(table, WindowTable | RecurrentTable):
                    table.branch_pages = branches
                    earlier = sorted(pages for pages in branches if pages < hit)
                for pages in (*earlier, hit):
                    self._keep(sequence, kind, table.needs(pages))
        self.allocate(sequence, len(sequence.tokens))

    def pending_keys(self, sequence: Sequence, end: int) -> list[bytes]:
        """The keys that the sequence would publish by processing the positions below `end`."""
        return self._keys(sequence)[sequence.processed // PAGE_TOKENS : end // PAGE_TOKENS]

    def prepare(
        self, sequence: Sequence, end: int, width: int
    ) -> tuple[CacheState, CacheState | None]:
        """The target's and the drafter's state, for a step up to `end` and its drafts."""
        tables = sequence.tables
        for table in tables.by_pool.values():
            table.prepare(end, width)
        target = CacheState(
            tables.target.pages,
            tables.target.length,
            tables.window.pages if tables.window else (),
            tables.recurrent.recurrence if tables.recurrent else None,
        )
        if tables.draft is None:
            return target, None
        slots = tables.draft_recurrent.recurrence if tables.draft_recurrent else None
        return target, CacheState(tables.draft.pages, tables.draft.length, recurrence=slots)

    def commit(self, sequence: Sequence, result: StepResult) -> None:
        """Takes a step's valid lengths, frees rejected drafts' pages and publishes full ones."""
        tables, tokens, keys = sequence.tables, len(sequence.tokens), self._keys(sequence)
        covered = min(tables.target.capacity_tokens, tokens)
        for kind, table in tables.by_pool.items():
            length = result.draft_length if table in tables.of_drafter else result.target_length
            # The ranks' lengths also count accepted drafts that came after a stop.
            table.length = min(length, tokens - 1)
            table.resize(covered)
            published = table.commit(keys)
            if self.disk:
                self.disk.save(sequence, kind, published)

    def audit(self, sequences: Collection[Sequence]) -> list[str]:
        return [
            f"{kind}: {fault}"
            for kind, pool in self.pools.items()
            for fault in pool.audit([each.tables.by_pool[kind].held_pages() for each in sequences])
        ]

    def _keys(self, sequence: Sequence) -> list[bytes]:
        return sequence.page_keys() if self._prefix_cache else []

    def _keep(self, sequence: Sequence, kind: str, indices: range) -> None:
        keys = sequence.page_keys()
        for index in indices:
            self.pools[kind].refresh(keys[index])
        if self.disk:
            self.disk.save(sequence, kind, indices)
