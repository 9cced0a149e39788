"""A pool of KV pages, or of slots for recurrent state, with the prefix cache's index.

Only page numbers live here. The memory is in the ranks.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from truedraft_workers.protocol.plan import NO_SLOT

_MINOR_SHARE = 0.25


class HeldPages(NamedTuple):
    read_only: Sequence[int]
    writable: Sequence[int]


class PagePool:
    """Reference-counted pages, with the prefix cache's index.

    A page is free, held by one or more tables, or cached, which means published under a key and
    held by none. Allocation takes the page freed last, then the lowest never used, and only then
    evicts the least recently used. Ranks touch pool memory lazily, so this order keeps only the
    peak load and the cache resident.

    A minor page is one that a sequence only passed through, so a hit on it is unlikely. Beyond
    their share of the cache those go first, or one long prompt would flush every other's state.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._freed: list[int] = []
        self._next_untouched = 0
        self._ref_counts: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._minor: OrderedDict[int, None] = OrderedDict()
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._ref_counts)

    @property
    def cached(self) -> int:
        return len(self._cached) + len(self._minor)

    @property
    def available(self) -> int:
        return self.size - self.used

    def __contains__(self, key: object) -> bool:
        return key in self._page_by_key

    def page_of(self, key: bytes) -> int:
        return self._page_by_key.get(key, NO_SLOT)

    def allocate(self) -> int:
        page = self._next_page()
        self._ref_counts[page] = 1
        return page

    def share(self, key: bytes) -> int:
        """Holds a published page, which nobody may write to."""
        page = self._page_by_key[key]
        self._cached.pop(page, None)
        self._minor.pop(page, None)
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

    def free(self, page: int, minor: bool = False) -> None:
        self._ref_counts[page] -= 1
        if self._ref_counts[page]:
            return
        del self._ref_counts[page]
        if page in self._key_by_page:
            (self._minor if minor else self._cached)[page] = None
        else:
            self._freed.append(page)

    def refresh(self, key: bytes) -> None:
        """Makes a cached page the most recently used, and no longer minor."""
        if key in self:
            self.free(self.share(key))

    def forget(self, key: bytes) -> None:
        """Frees a cached page, unless it is held or gone."""
        if key in self and self.page_of(key) not in self._ref_counts:
            self.free(self._unpublish(self.share(key)))

    def audit(self, tables: Sequence[HeldPages]) -> list[str]:
        """Lists the broken invariants, given what every table of the pool holds."""
        held = Counter(page for each in tables for page in (*each.read_only, *each.writable))
        writable = {page for each in tables for page in each.writable}
        shared = {page for page, count in held.items() if count > 1}
        published = self._key_by_page.keys()
        cached = [*self._cached, *self._minor]
        touched = sorted([*self._freed, *cached, *self._ref_counts])
        keys = {page: key for key, page in self._page_by_key.items()}
        checks = {
            "a page is lost, or in two states": touched == list(range(self._next_untouched)),
            "a page's count differs from its holders": dict(held) == self._ref_counts,
            "a cached or shared page has no key": published >= shared.union(cached),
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
        if not self.cached:
            raise IndexError("the page pool is empty")
        oldest = self._minor if len(self._minor) > _MINOR_SHARE * self.cached else self._cached
        return self._unpublish(oldest.popitem(last=False)[0])

    def _unpublish(self, page: int) -> int:
        del self._page_by_key[self._key_by_page.pop(page)]
        return page
