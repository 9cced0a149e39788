"""Gives sequences their KV pages, and shares equal prefixes between them."""

from collections.abc import Collection

from truedraft_cluster.scheduler.block_pool import (
    DRAFT,
    DRAFT_RECURRENT,
    RECURRENT,
    TARGET,
    WINDOW,
    PagePool,
    Table,
)
from truedraft_cluster.scheduler.sequence import Sequence
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.protocol.plan import CacheState, StepResult
from truedraft_workers.protocol.rank_config import Limits


class BlockManager:
    """Owns a replica's pools, and keeps a sequence's tables in all of them in step."""

    def __init__(
        self, limits: Limits, has_drafter: bool, lockstep: bool, prefix_cache: bool
    ) -> None:
        sizes = {
            TARGET: limits.pages,
            DRAFT: limits.for_drafter.pages if has_drafter else 0,
            WINDOW: limits.window.pages if limits.window else 0,
            RECURRENT: limits.states,
            DRAFT_RECURRENT: limits.draft_states,
        }
        self.pools = {kind: PagePool(size) for kind, size in sizes.items() if size}
        self._lockstep = lockstep
        self._prefix_cache = prefix_cache

    def allocatable_positions(self, sequence: Sequence) -> int:
        """How many positions the sequence could cover without preempting another."""
        return min(table.reachable_tokens for table in sequence.tables.by_pool.values())

    def allocate(self, sequence: Sequence, positions: int) -> None:
        for table in sequence.tables.by_pool.values():
            table.resize(positions)

    def free(self, sequence: Sequence) -> None:
        self.allocate(sequence, 0)
        sequence.prefilled = False

    def match_prefix(self, sequence: Sequence) -> None:
        """Starts empty tables from the longest prefix that every kind of state can supply."""
        if not self._prefix_cache:
            return
        tables = sequence.tables
        keys = self._keys(sequence)[: sequence.skippable_positions // PAGE_TOKENS]
        hit = keys[: tables.target.longest_hit(keys)]
        for states in filter(None, (tables.recurrent, tables.draft_recurrent)):
            # Later prompts are likely to branch where this one did, or to repeat it whole.
            states.shared_lengths = {len(hit) * PAGE_TOKENS, len(keys) * PAGE_TOKENS}
        # A drafter that can catch up by itself does not limit the hit.
        lagging = [] if self._lockstep else tables.of_drafter
        together = [table for table in tables.by_pool.values() if table not in lagging]
        hit = _start_together(together, hit)
        if lagging:
            _start_together(lagging, hit)

    def pending_keys(self, sequence: Sequence, end: int) -> list[bytes]:
        """The keys that the sequence would publish by processing the positions below `end`."""
        return self._keys(sequence)[sequence.processed // PAGE_TOKENS : end // PAGE_TOKENS]

    def prepare(self, sequence: Sequence, positions: int) -> tuple[CacheState, CacheState | None]:
        """The target's and the drafter's state, for a step that writes below `positions`."""
        tables = sequence.tables
        for table in tables.by_pool.values():
            table.prepare(positions)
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
        for table in tables.by_pool.values():
            length = result.draft_length if table in tables.of_drafter else result.target_length
            # The ranks' lengths also count accepted drafts that came after a stop.
            table.length = min(length, tokens - 1)
            table.resize(covered)
            table.commit(keys)

    def audit(self, sequences: Collection[Sequence]) -> list[str]:
        return [
            f"{kind}: {fault}"
            for kind, pool in self.pools.items()
            for fault in pool.audit([each.tables.by_pool[kind].held_pages() for each in sequences])
        ]

    def _keys(self, sequence: Sequence) -> list[bytes]:
        return sequence.page_keys() if self._prefix_cache else []


def _start_together(tables: Collection[Table], keys: list[bytes]) -> list[bytes]:
    """Starts the tables from the most leading keys that all can supply, and returns those."""
    while (pages := min(table.longest_hit(keys) for table in tables)) < len(keys):
        keys = keys[:pages]
    for table in tables:
        table.start_from(keys)
    return keys
