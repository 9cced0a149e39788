"""KV pages: a pool for each kind of state, and a sequence's page table in each pool."""

from truedraft_workers.plan import PAGE_TOKENS, State, pages_for


class PagePool:
    """Hands out the page freed last, else the lowest never used.

    Ranks touch pool memory lazily, so this keeps what is resident to the peak load.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._freed: list[int] = []
        self._next_untouched = 0

    @property
    def used(self) -> int:
        return self._next_untouched - len(self._freed)

    @property
    def free(self) -> int:
        return self.size - self.used

    def take(self) -> int:
        if self._freed:
            return self._freed.pop()
        if self._next_untouched == self.size:
            raise IndexError("the page pool is empty")
        self._next_untouched += 1
        return self._next_untouched - 1

    def give_back(self, page: int) -> None:
        self._freed.append(page)


class PageTable:
    """One sequence's pages in one pool. Positions below `length` hold committed tokens."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._pages: list[int] = []
        self.length = 0

    @property
    def capacity_tokens(self) -> int:
        return len(self._pages) * PAGE_TOKENS

    @property
    def reachable_tokens(self) -> int:
        """The capacity that this table would have with every free page of its pool."""
        return self.capacity_tokens + self._pool.free * PAGE_TOKENS

    def resize(self, tokens: int) -> None:
        """Takes or gives back pages, so as to cover `tokens` positions and no more."""
        pages = pages_for(tokens)
        while len(self._pages) < pages:
            self._pages.append(self._pool.take())
        while len(self._pages) > pages:
            self._pool.give_back(self._pages.pop())
        self.length = min(self.length, tokens)

    def state(self) -> State:
        return State(tuple(self._pages), self.length)
