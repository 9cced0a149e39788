"""The books of one pool of pages, or of slots for recurrent state.

The prefix cache, as one sequence uses it. The pools keep the pages.
"""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from truedraft_workers.protocol.plan import PAGE_TOKENS


class Holding(NamedTuple):
    """What one sequence has of a pool."""

    read_only: Sequence[int]
    writable: Sequence[int]


class PagePool:
    """A page is free, held by one or more tables, or cached: published, and held by none.

    It hands out the page freed last, else the lowest never used, else the one cached longest ago.
    Ranks touch pool memory lazily, so only the peak load and the cache are resident.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._freed: list[int] = []
        self._next_untouched = 0
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return self.size - self.used

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_by_key

    def take(self) -> int:
        page = self._unheld_page()
        self._holders[page] = 1
        return page

    def share(self, key: bytes) -> int:
        """Holds a published page, which nobody may write to."""
        page = self._page_by_key[key]
        self._cached.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def publish(self, page: int, key: bytes) -> int:
        """Returns the page to hold from now on, which is another if that one was there first."""
        if key in self:
            self.give_back(page)
            return self.share(key)
        self._page_by_key[key], self._key_by_page[page] = page, key
        return page

    def give_back(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if page in self._key_by_page:
            self._cached[page] = None
        else:
            self._freed.append(page)

    def audit(self, holdings: Sequence[Holding]) -> list[str]:
        """What is wrong with the books, if nothing else is held."""
        held = Counter(page for each in holdings for page in (*each.read_only, *each.writable))
        writable = {page for each in holdings for page in each.writable}
        shared = {page for page, holders in held.items() if holders > 1}
        published = self._key_by_page.keys()
        touched = sorted([*self._freed, *self._cached, *self._holders])
        keys = {page: key for key, page in self._page_by_key.items()}
        checks = {
            "a page is lost, or in two states": touched == list(range(self._next_untouched)),
            "a page's count differs from its holders": dict(held) == self._holders,
            "a cached or shared page has no key": published >= shared | self._cached.keys(),
            "a published page is free or writable": published.isdisjoint([*self._freed, *writable]),
            "keys and pages do not pair up": keys == self._key_by_page,
        }
        return [fault for fault, holds in checks.items() if not holds]

    def _unheld_page(self) -> int:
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


class Prefix:
    """A page's key is a hash of the salt and of every token up to the page's end."""

    def __init__(self, salt: str, tokens: "array[int]") -> None:
        """`tokens` grows with the sequence."""
        self._tokens = tokens
        self._keys: list[bytes] = []
        # Of a fixed length, so that no salt can spell another salt and some tokens.
        self._hash = hashlib.sha256(hashlib.sha256(salt.encode(errors="surrogatepass")).digest())

    def keys(self, start: int, end: int) -> list[bytes]:
        """Of the pages that the positions from `start` to `end - 1` complete."""
        self._hash_new_pages()
        return self._keys[start // PAGE_TOKENS : end // PAGE_TOKENS]

    def all_keys(self) -> Sequence[bytes]:
        self._hash_new_pages()
        return self._keys

    def _hash_new_pages(self) -> None:
        for page in range(len(self._keys), len(self._tokens) // PAGE_TOKENS):
            self._hash.update(self._tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS])
            self._keys.append(self._hash.digest())
