"""A replica's pools, and all that one sequence holds in them."""

from collections.abc import Sequence

from truedraft_cluster.coordinator.pages import PagePool
from truedraft_cluster.coordinator.tables import PageTable, RecurrentTable, Table, WindowTable
from truedraft_workers.plan import PAGE_TOKENS, State
from truedraft_workers.spec import Limits

TARGET, DRAFT, WINDOW, RECURRENT = "target", "draft", "window", "recurrent"


def make_pools(limits: Limits, has_drafter: bool) -> dict[str, PagePool]:
    sizes = {
        TARGET: limits.pages,
        DRAFT: limits.for_drafter.pages if has_drafter else 0,
        WINDOW: limits.window.pages if limits.window else 0,
        RECURRENT: limits.states,
    }
    return {kind: PagePool(size) for kind, size in sizes.items() if size}


class Holdings:
    """The target's tables all have one length. So has the drafter's, if it is in lockstep."""

    def __init__(self, pools: dict[str, PagePool], limits: Limits, lockstep: bool) -> None:
        self.target = PageTable(pools[TARGET])
        self.window = WindowTable(pools[WINDOW], limits.window.reach) if limits.window else None
        self.recurrent = RecurrentTable(pools[RECURRENT]) if limits.states else None
        self.draft: PageTable | None = None
        if pool := pools.get(DRAFT):
            window = limits.draft_window
            self.draft = WindowTable(pool, window.reach) if window else PageTable(pool)
        kinds = {
            TARGET: self.target,
            WINDOW: self.window,
            RECURRENT: self.recurrent,
            DRAFT: self.draft,
        }
        self.tables: dict[str, Table] = {kind: table for kind, table in kinds.items() if table}
        self._lagging = None if lockstep else self.draft

    def start_from_cache(self, keys: Sequence[bytes]) -> None:
        """Starts empty tables from the longest prefix that every kind of state can supply."""
        together = [table for table in self.tables.values() if table is not self._lagging]
        known = keys[: self.target.longest_start(keys)]
        if self.recurrent:
            # Where this prompt leaves a known one, and where a repeat of it could start.
            self.recurrent.landmarks = {len(known) * PAGE_TOKENS, len(keys) * PAGE_TOKENS}
        while (start := min(table.longest_start(known) for table in together)) < len(known):
            known = known[:start]
        for table in self.tables.values():
            table.start_from(known[: table.longest_start(known)])

    def resize(self, positions: int) -> None:
        for table in self.tables.values():
            table.resize(positions)

    def prepare(self, positions: int) -> tuple[State, State | None]:
        """The target's and the drafter's state, for a step that writes below this position."""
        for table in self.tables.values():
            table.prepare(positions)
        target = State(
            self.target.pages,
            self.target.length,
            self.window.pages if self.window else (),
            self.recurrent.recurrence if self.recurrent else None,
        )
        return target, State(self.draft.pages, self.draft.length) if self.draft else None

    def settle(
        self, target_length: int, draft_length: int, tokens: int, keys: Sequence[bytes]
    ) -> None:
        """Takes a round's valid lengths, frees rejected drafts' pages and publishes full ones."""
        covered = min(self.target.capacity_tokens, tokens)
        for table in self.tables.values():
            # The ranks also keep accepted drafts that came after a stop.
            table.length = min(draft_length if table is self.draft else target_length, tokens - 1)
            table.resize(covered)
            table.settle(keys)
