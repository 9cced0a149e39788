"""What one sequence holds in a pool. Each kind of state has its own rules for that.

A replica's pools, and all that one sequence holds in them.
"""

from collections.abc import Sequence

from truedraft_cluster.scheduler.block_pool import Holding, PagePool
from truedraft_workers.protocol.plan import NO_SLOT, PAGE_TOKENS, Recurrence, State, pages_for
from truedraft_workers.protocol.rank_config import Limits

SNAPSHOT_INTERVAL = 512
"""Tokens between the snapshots of a recurrent state that no prompt asks for."""

_PLENTY = 1 << 40


class PageTable:
    """Pages for every position. Those below `length` hold committed tokens.

    Whoever holds a published page holds those before it too, and gives the last back first. So a
    page is evicted before its prefix is, and every cached page can be reached.
    """

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._pages: list[int] = []
        self._published = 0
        self.length = 0

    @property
    def pages(self) -> tuple[int, ...]:
        return tuple(self._pages)

    @property
    def capacity_tokens(self) -> int:
        return len(self._pages) * PAGE_TOKENS

    @property
    def reachable_tokens(self) -> int:
        """The capacity that this table would have with every available page of its pool."""
        return self.capacity_tokens + self._pool.available * PAGE_TOKENS

    def resize(self, tokens: int) -> None:
        """Takes or gives back pages, so as to cover `tokens` positions and no more."""
        pages = pages_for(tokens)
        while len(self._pages) < pages:
            self._pages.append(self._pool.take())
        while len(self._pages) > pages:
            self._pool.give_back(self._pages.pop())
        self.length = min(self.length, tokens)
        self._published = min(self._published, pages)

    def prepare(self, positions: int) -> None:
        """Takes whatever else a step needs that writes below this. Here `resize` has taken all."""

    def longest_start(self, keys: Sequence[bytes]) -> int:
        """The most leading keys from which the pool can start a table."""
        return next((i for i, key in enumerate(keys) if key not in self._pool), len(keys))

    def start_from(self, keys: Sequence[bytes]) -> None:
        """Fills an empty table with published pages."""
        self._pages = [self._pool.share(key) for key in keys]
        self._published = len(keys)
        self.length = self.capacity_tokens

    def settle(self, keys: Sequence[bytes]) -> None:
        """After a round, offers its full pages to other sequences, as far as there are keys."""
        while self._published < min(self.length // PAGE_TOKENS, len(keys)):
            index = self._published
            self._pages[index] = self._pool.publish(self._pages[index], keys[index])
            self._published += 1

    def holding(self) -> Holding:
        full = self.length // PAGE_TOKENS
        return Holding(self._pages[:full], self._pages[full:])


class WindowTable(PageTable):
    """Pages only for the last `reach` positions and for the next step. The rest read as page 0.

    Its pool is made large enough for every running sequence, so it never causes a preemption.
    """

    def __init__(self, pool: PagePool, reach: int) -> None:
        super().__init__(pool)
        self._reach = reach
        self._dropped = 0

    @property
    def reachable_tokens(self) -> int:
        return _PLENTY

    def resize(self, tokens: int) -> None:
        pages = pages_for(tokens)
        while len(self._pages) > max(pages, self._dropped):
            self._pool.give_back(self._pages.pop())
        del self._pages[pages:]
        self.length = min(self.length, tokens)
        self._published, self._dropped = min(self._published, pages), min(self._dropped, pages)

    def prepare(self, positions: int) -> None:
        while len(self._pages) < pages_for(positions):
            self._pages.append(self._pool.take())

    def longest_start(self, keys: Sequence[bytes]) -> int:
        end = len(keys)
        for index in reversed(range(end)):
            if index < self._first_page(end * PAGE_TOKENS):
                break
            if keys[index] not in self._pool:
                end = index
        return end

    def start_from(self, keys: Sequence[bytes]) -> None:
        self.length, self._published = len(keys) * PAGE_TOKENS, len(keys)
        self._dropped = self._first_page(self.length)
        self._pages = [0] * self._dropped + [self._pool.share(key) for key in keys[self._dropped :]]

    def settle(self, keys: Sequence[bytes]) -> None:
        super().settle(keys)
        while self._dropped < self._first_page(self.length):
            self._pool.give_back(self._pages[self._dropped])
            self._pages[self._dropped] = 0
            self._dropped += 1

    def holding(self) -> Holding:
        read_only, writable = super().holding()
        return Holding(read_only[self._dropped :], writable)

    def _first_page(self, length: int) -> int:
        return max(length - self._reach, 0) // PAGE_TOKENS


class RecurrentTable:
    """A slot that every step overwrites. Others can start only from a snapshot at a page's end."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._own = self._source = self._snapshot = NO_SLOT
        self._snapshot_length = 0
        self.length = 0
        self.landmarks: set[int] | None = None
        """Lengths that other prompts are likely to share. With None it takes no snapshots."""

    @property
    def reachable_tokens(self) -> int:
        return _PLENTY if self._own != NO_SLOT or self._pool.available else 0

    @property
    def recurrence(self) -> Recurrence:
        source = self._own if self.length and self._source == NO_SLOT else self._source
        return Recurrence(source, self._own, self._snapshot, self._snapshot_length)

    def resize(self, tokens: int) -> None:
        if tokens and self._own == NO_SLOT:
            self._own = self._pool.take()
        if not tokens:
            self._give_back(self._snapshot, self._source, self._own)
            self._own = self._source = self._snapshot = NO_SLOT
            self.length = 0

    def prepare(self, positions: int) -> None:
        """A step has one snapshot at most, and a landmark goes first."""
        if self.landmarks is None or not self._pool.available:
            return
        regular = positions // SNAPSHOT_INTERVAL * SNAPSHOT_INTERVAL
        for length in (*sorted(self.landmarks), regular):
            if self.length < length <= positions:
                self._snapshot, self._snapshot_length = self._pool.take(), length
                return

    def longest_start(self, keys: Sequence[bytes]) -> int:
        return next((end for end in range(len(keys), 0, -1) if keys[end - 1] in self._pool), 0)

    def start_from(self, keys: Sequence[bytes]) -> None:
        self._source = self._pool.share(keys[-1]) if keys else NO_SLOT
        self.length = len(keys) * PAGE_TOKENS

    def settle(self, keys: Sequence[bytes]) -> None:
        if self._snapshot != NO_SLOT and self._snapshot_length <= self.length:
            key = keys[self._snapshot_length // PAGE_TOKENS - 1]
            self._snapshot = self._pool.publish(self._snapshot, key)
        self._give_back(self._source, self._snapshot)
        self._source = self._snapshot = NO_SLOT

    def holding(self) -> Holding:
        return Holding(_real(self._source), _real(self._own, self._snapshot))

    def _give_back(self, *slots: int) -> None:
        for slot in _real(*slots):
            self._pool.give_back(slot)


Table = PageTable | RecurrentTable


def _real(*slots: int) -> list[int]:
    return [slot for slot in slots if slot != NO_SLOT]


TARGET, DRAFT, WINDOW, RECURRENT = "target", "draft", "window", "recurrent"


def make_pools(limits: Limits, has_drafter: bool) -> dict[str, PagePool]:
    sizes = {
        TARGET: limits.pages,
        DRAFT: limits.for_drafter.pages if has_drafter else 0,
        WINDOW: limits.window.pages if limits.window else 0,
        RECURRENT: limits.states,
    }
    return {kind: PagePool(size) for kind, size in sizes.items() if size}


class BlockManager:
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
