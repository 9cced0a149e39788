"""The pools of KV pages, and the tables through which a sequence holds its part of them.

Each kind of state has its own pool and its own kind of table: full attention, sliding windows, and
recurrent state, whose pool has slots in place of pages. Only page numbers live here. The memory is
in the ranks.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.protocol.plan import NO_SLOT, Recurrence, pages_for
from truedraft_workers.protocol.rank_config import Limits

TARGET, DRAFT, WINDOW, RECURRENT = "target", "draft", "window", "recurrent"
DRAFT_RECURRENT = "draft recurrent"

SNAPSHOT_INTERVAL = 512
"""A recurrent state is saved for the prefix cache at least once in this many tokens."""

_SNAPSHOT_GAP = 128
"""Two snapshots this far apart are worth a step each."""
_UNLIMITED = 1 << 40


class HeldPages(NamedTuple):
    read_only: Sequence[int]
    writable: Sequence[int]


class PagePool:
    """Reference-counted pages, with the prefix cache's index.

    A page is free, held by one or more tables, or cached, which means published under a key and
    held by none. Allocation takes the page freed last, then the lowest never used, and only then
    evicts the least recently used. Ranks touch pool memory lazily, so this order keeps only the
    peak load and the cache resident.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._freed: list[int] = []
        self._next_untouched = 0
        self._ref_counts: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._ref_counts)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return self.size - self.used

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_by_key

    def allocate(self) -> int:
        page = self._next_page()
        self._ref_counts[page] = 1
        return page

    def share(self, key: bytes) -> int:
        """Holds a published page, which nobody may write to."""
        page = self._page_by_key[key]
        self._cached.pop(page, None)
        self._ref_counts[page] = self._ref_counts.get(page, 0) + 1
        return page

    def publish(self, page: int, key: bytes) -> int:
        """Enters a full page in the prefix cache, and returns the page to hold from now on.

        That is another page if one was already published under the same key.
        """
        if key in self:
            self.free(page)
            return self.share(key)
        self._page_by_key[key], self._key_by_page[page] = page, key
        return page

    def free(self, page: int) -> None:
        self._ref_counts[page] -= 1
        if self._ref_counts[page]:
            return
        del self._ref_counts[page]
        if page in self._key_by_page:
            self._cached[page] = None
        else:
            self._freed.append(page)

    def audit(self, tables: Sequence[HeldPages]) -> list[str]:
        """Lists the broken invariants, given what every table of the pool holds."""
        held = Counter(page for each in tables for page in (*each.read_only, *each.writable))
        writable = {page for each in tables for page in each.writable}
        shared = {page for page, count in held.items() if count > 1}
        published = self._key_by_page.keys()
        touched = sorted([*self._freed, *self._cached, *self._ref_counts])
        keys = {page: key for key, page in self._page_by_key.items()}
        checks = {
            "a page is lost, or in two states": touched == list(range(self._next_untouched)),
            "a page's count differs from its holders": dict(held) == self._ref_counts,
            "a cached or shared page has no key": published >= shared | self._cached.keys(),
            "a published page is free or writable": published.isdisjoint([*self._freed, *writable]),
            "keys and pages do not pair up": keys == self._key_by_page,
        }
        return [fault for fault, holds in checks.items() if not holds]

    def _next_page(self) -> int:
        if self._freed:
            return self._freed.pop()
        if self._next_untouched < self.size:
            self._next_untouched += 1
            return self._next_untouched - 1
        if not self._cached:
            raise IndexError("the page pool is empty")
        page, _ = self._cached.popitem(last=False)
        del self._page_by_key[self._key_by_page.pop(page)]
        return page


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

    def prepare(self, positions: int) -> None:
        """Allocates for a step that writes below `positions`, if `resize` has not done so."""

    def longest_hit(self, keys: Sequence[bytes]) -> int:
        """How many of the leading keys the prefix cache can supply."""
        return next((i for i, key in enumerate(keys) if key not in self._pool), len(keys))

    def start_from(self, keys: Sequence[bytes]) -> None:
        """Fills an empty table with published pages."""
        self._pages = [self._pool.share(key) for key in keys]
        self._published = len(keys)
        self.length = self.capacity_tokens

    def commit(self, keys: Sequence[bytes]) -> None:
        """Publishes the pages that a round has filled. Without prefix caching there are no keys."""
        while self._published < min(self.length // PAGE_TOKENS, len(keys)):
            index = self._published
            self._pages[index] = self._pool.publish(self._pages[index], keys[index])
            self._published += 1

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

    def prepare(self, positions: int) -> None:
        while len(self._pages) < pages_for(positions):
            self._pages.append(self._pool.allocate())

    def longest_hit(self, keys: Sequence[bytes]) -> int:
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

    def commit(self, keys: Sequence[bytes]) -> None:
        super().commit(keys)
        while self._dropped < self._first_page(self.length):
            self._pool.free(self._pages[self._dropped])
            self._pages[self._dropped] = 0
            self._dropped += 1

    def held_pages(self) -> HeldPages:
        read_only, writable = super().held_pages()
        return HeldPages(read_only[self._dropped :], writable)

    def _first_page(self, length: int) -> int:
        return max(length - self._reach, 0) // PAGE_TOKENS


class RecurrentTable:
    """One slot, which is overwritten. A cache hit needs a snapshot at a page boundary."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._own = self._source = self._snapshot = NO_SLOT
        self._source_length = self._snapshot_length = 0
        self.length = 0
        self.shared_lengths: set[int] | None = None
        """Prefix lengths that other prompts are likely to share. None turns snapshots off."""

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
            self.length = self._source_length = 0

    def prepare(self, positions: int) -> None:
        """A step takes at most one snapshot, and prefers one of `shared_lengths`."""
        if lengths := self._snapshot_lengths(positions):
            self._snapshot, self._snapshot_length = self._pool.allocate(), lengths[0]

    def chunk_end(self, positions: int) -> int:
        """Ends a chunk of prefill early, rather than lose a snapshot that lies far from another."""
        lengths = self._snapshot_lengths(positions)
        far = [length for length in lengths if length - min(lengths) >= _SNAPSHOT_GAP]
        return min(far) - PAGE_TOKENS if far else positions

    def longest_hit(self, keys: Sequence[bytes]) -> int:
        return next((end for end in range(len(keys), 0, -1) if keys[end - 1] in self._pool), 0)

    def start_from(self, keys: Sequence[bytes]) -> None:
        self._source = self._pool.share(keys[-1]) if keys else NO_SLOT
        self.length = self._source_length = len(keys) * PAGE_TOKENS

    def commit(self, keys: Sequence[bytes]) -> None:
        if self._snapshot != NO_SLOT and self._snapshot_length <= self.length:
            key = keys[self._snapshot_length // PAGE_TOKENS - 1]
            self._snapshot = self._pool.publish(self._snapshot, key)
        if self.length > self._source_length:  # A drafter may not have run.
            self._free(self._source)
            self._source = NO_SLOT
        self._free(self._snapshot)
        self._snapshot = NO_SLOT

    def held_pages(self) -> HeldPages:
        return HeldPages(_existing(self._source), _existing(self._own, self._snapshot))

    def _snapshot_lengths(self, positions: int) -> list[int]:
        if self.shared_lengths is None or not self._pool.available:
            return []
        regular = positions // SNAPSHOT_INTERVAL * SNAPSHOT_INTERVAL
        lengths = (*sorted(self.shared_lengths), regular)
        return [length for length in lengths if self.length < length <= positions]

    def _free(self, *slots: int) -> None:
        for slot in _existing(*slots):
            self._pool.free(slot)


Table = PageTable | RecurrentTable


def _existing(*slots: int) -> list[int]:
    return [slot for slot in slots if slot != NO_SLOT]


class BlockTables:
    """One sequence's table in each pool. A model's tables all have the same length."""

    def __init__(self, pools: dict[str, PagePool], limits: Limits) -> None:
        self.target = PageTable(pools[TARGET])
        self.window = WindowTable(pools[WINDOW], limits.window.reach) if limits.window else None
        self.recurrent = RecurrentTable(pools[RECURRENT]) if limits.states else None
        self.draft: PageTable | None = None
        if pool := pools.get(DRAFT):
            window = limits.draft_window
            self.draft = WindowTable(pool, window.reach) if window else PageTable(pool)
        states = pools.get(DRAFT_RECURRENT)
        self.draft_recurrent = RecurrentTable(states) if states else None
        self.of_drafter = [table for table in (self.draft, self.draft_recurrent) if table]
        kinds = {
            TARGET: self.target,
            WINDOW: self.window,
            RECURRENT: self.recurrent,
            DRAFT: self.draft,
            DRAFT_RECURRENT: self.draft_recurrent,
        }
        self.by_pool: dict[str, Table] = {kind: table for kind, table in kinds.items() if table}
