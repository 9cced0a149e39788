"""The tables through which a sequence holds its part of each pool.

Each kind of state has its own pool and its own kind of table: full attention, sliding windows, and
recurrent state, whose pool has slots in place of pages.
"""

from collections.abc import Collection, Container, Mapping, Sequence

from truedraft_cluster.scheduler.block_pool import HeldPages, PagePool
from truedraft_workers.config.kv_cache import (
    DRAFT,
    DRAFT_RECURRENT,
    PAGE_TOKENS,
    RECURRENT,
    TARGET,
    WINDOW,
)
from truedraft_workers.protocol.plan import NO_SLOT, Recurrence, pages_for
from truedraft_workers.protocol.rank_config import Limits

SNAPSHOT_INTERVAL = 512
"""Besides those at branch points, one snapshot is kept for each stretch of this many tokens."""

_SNAPSHOT_GAP = 64
"""Two snapshots this far apart are worth a step each."""
_UNLIMITED = 1 << 40


class PageTable:
    """A page for every position. Positions below `length` hold committed tokens.

    A table that holds a published page also holds all before it, and frees the last one first. So a
    page is evicted before its prefix is, and every cached page can still be hit.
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
        """Allocates or frees pages, so as to cover `tokens` positions and no more."""
        pages = pages_for(tokens)
        while len(self._pages) < pages:
            self._pages.append(self._pool.allocate())
        while len(self._pages) > pages:
            self._pool.free(self._pages.pop())
        self.length = min(self.length, tokens)
        self._published = min(self._published, pages)

    def prepare(self, end: int, width: int) -> None:
        """Allocates for a step up to `end` and its drafts, if `resize` has not done so."""

    def longest_hit(self, keys: Sequence[bytes], cached: Container[bytes]) -> int:
        """How many of the leading keys a cache can supply."""
        return next((i for i, key in enumerate(keys) if key not in cached), len(keys))

    def needs(self, pages: int) -> range:
        """The indices of the keys whose entries a hit of this many pages reads."""
        return range(pages)

    def start_from(self, keys: Sequence[bytes]) -> None:
        """Fills an empty table with published pages."""
        self._pages = [self._pool.share(key) for key in keys]
        self._published = len(keys)
        self.length = self.capacity_tokens

    def commit(self, keys: Sequence[bytes]) -> Sequence[int]:
        """Publishes the pages that a round has filled, and returns the indices of their keys.

        Without prefix caching there are no keys.
        """
        filled = range(self._published, min(self.length // PAGE_TOKENS, len(keys)))
        for index in filled:
            self._pages[index] = self._pool.publish(self._pages[index], keys[index])
        self._published += len(filled)
        return filled

    def held_pages(self) -> HeldPages:
        full = self.length // PAGE_TOKENS
        return HeldPages(self._pages[:full], self._pages[full:])


class WindowTable(PageTable):
    """Pages only for the last `reach` positions and the next step. Other entries are 0.

    Its pool is sized for every running sequence, so it never causes a preemption.
    """

    def __init__(self, pool: PagePool, reach: int) -> None:
        super().__init__(pool)
        self._reach = reach
        self._dropped = 0
        self.branch_pages: Collection[int] = ()
        """The lengths, in pages, of the prefixes that other prompts are likely to share."""

    @property
    def reachable_tokens(self) -> int:
        return _UNLIMITED

    def resize(self, tokens: int) -> None:
        pages = pages_for(tokens)
        while len(self._pages) > max(pages, self._dropped):
            self._pool.free(self._pages.pop())
        del self._pages[pages:]
        self.length = min(self.length, tokens)
        self._published, self._dropped = min(self._published, pages), min(self._dropped, pages)

    def prepare(self, end: int, width: int) -> None:
        while len(self._pages) < pages_for(end + width):
            self._pages.append(self._pool.allocate())

    def longest_hit(self, keys: Sequence[bytes], cached: Container[bytes]) -> int:
        end = len(keys)
        for index in reversed(range(end)):
            if index not in self.needs(end):
                break
            if keys[index] not in cached:
                end = index
        return end

    def needs(self, pages: int) -> range:
        return range(max(pages - pages_for(self._reach), 0), pages)

    def start_from(self, keys: Sequence[bytes]) -> None:
        self.length, self._published = len(keys) * PAGE_TOKENS, len(keys)
        self._dropped = self.needs(len(keys)).start
        self._pages = [0] * self._dropped + [self._pool.share(key) for key in keys[self._dropped :]]

    def commit(self, keys: Sequence[bytes]) -> Sequence[int]:
        """It keeps the window of its last full page, where the next prompt's hit would end."""
        filled = super().commit(keys)
        while (index := self._dropped) < self.needs(self.length // PAGE_TOKENS).start:
            minor = not any(index in self.needs(pages) for pages in self.branch_pages)
            self._pool.free(self._pages[index], minor)
            self._pages[index] = 0
            self._dropped += 1
        return filled

    def held_pages(self) -> HeldPages:
        read_only, writable = super().held_pages()
        return HeldPages(read_only[self._dropped :], writable)


class RecurrentTable:
    """One slot, which is overwritten. A cache hit needs a snapshot at a page boundary.

    Snapshots stay in the cache at branch points, and once in each `SNAPSHOT_INTERVAL`. One more
    follows the sequence, every `stride` tokens, so that it can be continued wherever it stops.
    """

    def __init__(self, pool: PagePool, stride: int) -> None:
        self._pool = pool
        self._stride = stride
        self._own = self._source = self._snapshot = NO_SLOT
        self._source_length = self._snapshot_length = 0
        self._kept_length = 0
        self._follower: bytes | None = None
        self.length = 0
        self.newest_pages = 0
        """The length, in pages, of its last snapshot."""
        self.branch_pages: Collection[int] | None = None
        """As in `WindowTable`. None turns snapshots off."""

    @property
    def reachable_tokens(self) -> int:
        return _UNLIMITED if self._own != NO_SLOT or self._pool.available else 0

    @property
    def recurrence(self) -> Recurrence:
        source = self._own if self.length and self._source == NO_SLOT else self._source
        return Recurrence(source, self._own, self._snapshot, self._snapshot_length)

    def resize(self, tokens: int) -> None:
        if tokens and self._own == NO_SLOT:
            self._own = self._pool.allocate()
        if not tokens:
            self._free(self._snapshot, self._source, self._own)
            self._own = self._source = self._snapshot = NO_SLOT
            self.length = self._source_length = self._kept_length = self.newest_pages = 0
            self._follower = None

    def prepare(self, end: int, width: int) -> None:
        """A step takes at most one snapshot: at a branch point, or else as late as is sure."""
        if self.branch_pages is None or not self._pool.available:
            return
        latest = max(end, self.length + self._stride) // self._stride * self._stride
        length = min(self._branches_until(end + width), default=latest)
        # Under load, the slots are better spent on snapshots that stay.
        affordable = self._stays(length) or self._pool.used < self._pool.available
        if length <= end + width and affordable:
            self._snapshot, self._snapshot_length = self._pool.allocate(), length

    def chunk_end(self, end: int) -> int:
        """Ends a chunk of prefill early, rather than lose a snapshot that lies far from another."""
        lengths = self._branches_until(end)
        far = [length for length in lengths if length - min(lengths) >= _SNAPSHOT_GAP]
        return min(far) - PAGE_TOKENS if far else end

    def longest_hit(self, keys: Sequence[bytes], cached: Container[bytes]) -> int:
        return next((end for end in range(len(keys), 0, -1) if keys[end - 1] in cached), 0)

    def needs(self, pages: int) -> range:
        return range(max(pages - 1, 0), pages)

    def start_from(self, keys: Sequence[bytes]) -> None:
        self._source = self._pool.share(keys[-1]) if keys else NO_SLOT
        self.length = self._source_length = self._kept_length = len(keys) * PAGE_TOKENS

    def commit(self, keys: Sequence[bytes]) -> Sequence[int]:
        """Returns the index of the snapshot's key, if the round took one that stays."""
        if self.length > self._source_length:  # A drafter may not have run.
            self._free(self._source)
            self._source = NO_SLOT
        slot, length, self._snapshot = self._snapshot, self._snapshot_length, NO_SLOT
        if slot == NO_SLOT or length > self.length:
            self._free(slot)
            return ()
        if self._follower:
            self._pool.forget(self._follower)
        self.newest_pages = pages = length // PAGE_TOKENS
        key, stays = keys[pages - 1], self._stays(length)
        self._follower = None if stays or key in self._pool else key
        minor = stays and not self._is_branch(length) and key not in self._pool
        self._pool.free(self._pool.publish(slot, key), minor)
        if not stays:
            return ()
        self._kept_length = length
        return self.needs(pages)

    def held_pages(self) -> HeldPages:
        return HeldPages(_existing(self._source), _existing(self._own, self._snapshot))

    def _branches_until(self, end: int) -> list[int]:
        lengths = (pages * PAGE_TOKENS for pages in self.branch_pages or ())
        return [length for length in lengths if self.length < length <= end]

    def _is_branch(self, length: int) -> bool:
        return length // PAGE_TOKENS in (self.branch_pages or ())

    def _stays(self, length: int) -> bool:
        is_next_stretch = length // SNAPSHOT_INTERVAL > self._kept_length // SNAPSHOT_INTERVAL
        return is_next_stretch or self._is_branch(length)

    def _free(self, *slots: int) -> None:
        for slot in _existing(*slots):
            self._pool.free(slot)


Table = PageTable | RecurrentTable


def _existing(*slots: int) -> list[int]:
    return [slot for slot in slots if slot != NO_SLOT]


class BlockTables:
    """One sequence's table in each pool. A model's tables all have the same length."""

    def __init__(self, pools: dict[str, PagePool], limits: Limits, lockstep: bool) -> None:
        self.target = PageTable(pools[TARGET])
        self.window = WindowTable(pools[WINDOW], limits.window.reach) if limits.window else None
        self.recurrent = RecurrentTable(pools[RECURRENT], PAGE_TOKENS) if limits.states else None
        self.draft: PageTable | None = None
        if pool := pools.get(DRAFT):
            window = limits.draft_window
            self.draft = WindowTable(pool, window.reach) if window else PageTable(pool)
        states = pools.get(DRAFT_RECURRENT)
        # A draft model rereads tokens for each snapshot among its drafts, and can catch up anyway.
        self.draft_recurrent = RecurrentTable(states, SNAPSHOT_INTERVAL) if states else None
        self.of_drafter = [table for table in (self.draft, self.draft_recurrent) if table]
        kinds = {
            TARGET: self.target,
            WINDOW: self.window,
            RECURRENT: self.recurrent,
            DRAFT: self.draft,
            DRAFT_RECURRENT: self.draft_recurrent,
        }
        self.by_pool: dict[str, Table] = {kind: table for kind, table in kinds.items() if table}
        self._lagging = [] if lockstep else self.of_drafter

    def longest_hits(
        self, keys: Sequence[bytes], cached: Mapping[str, Container[bytes]]
    ) -> dict[str, int]:
        """For each pool, the pages of the longest prefix that every kind of state can supply.

        A drafter that can catch up by itself does not limit the hit, and may get a shorter one.
        """
        hits: dict[str, int] = {}
        for lags in (False, True):
            tables = {k: t for k, t in self.by_pool.items() if (t in self._lagging) == lags}
            while tables:
                pages = min(table.longest_hit(keys, cached[kind]) for kind, table in tables.items())
                if pages == len(keys):
                    break
                keys = keys[:pages]
            hits |= dict.fromkeys(tables, len(keys))
        return hits
