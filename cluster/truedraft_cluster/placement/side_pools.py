"""The pools whose size follows from how many requests run, and not from how long they are."""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from truedraft_cluster.placement.checks import MAX_WIDTH
from truedraft_workers.plan import pages_for
from truedraft_workers.spec import Limits, WindowPool

_CACHE_FACTOR = 2
"""Each pool has as much again for the prefix cache."""


@dataclass(frozen=True)
class WindowNeeds:
    reach: int
    page_bytes: tuple[int, ...]
    """For each rank."""

    def pool(self, limits: Limits) -> WindowPool:
        """A sequence never holds more pages here than in the pool that has all its positions."""
        behind = min(self.reach, limits.context_length)
        each = pages_for(behind + MAX_WIDTH + 1) + 2
        pages = _CACHE_FACTOR * limits.sequences * each + pages_for(limits.prefill_tokens)
        return WindowPool(self.reach, min(pages, limits.pages))


@dataclass(frozen=True)
class SidePools:
    window: WindowNeeds | None = None
    draft_window: WindowNeeds | None = None
    state_bytes: tuple[int, ...] = ()
    """For each rank, one recurrent state, if the target has any."""

    def added_to(self, limits: Limits) -> Limits:
        return replace(
            limits,
            window=self.window.pool(limits) if self.window else None,
            draft_window=self.draft_window.pool(limits) if self.draft_window else None,
            states=_CACHE_FACTOR * limits.sequences + 2 if self.state_bytes else 0,
        )

    def size(self, ranks: Sequence[int], limits: Limits) -> int:
        """Of the pools that `limits` has."""
        pools = [(self.state_bytes, limits.states)]
        for needs, pool in ((self.window, limits.window), (self.draft_window, limits.draft_window)):
            pools += [(needs.page_bytes, pool.pages)] if needs and pool else []
        return sum(count * each[rank] for each, count in pools if count for rank in ranks)


@dataclass(frozen=True)
class CacheBudget:
    """Memory for all pools of some ranks, counted in pages of those that hold every position."""

    side: SidePools
    ranks: Sequence[int]
    page_bytes: int
    pages: int
    context_length: int
    prefill_tokens: int

    def side_bytes(self, pages: int, sequences: int) -> int:
        limits = Limits(self.context_length, sequences, 0, self.prefill_tokens, pages)
        return self.side.size(self.ranks, self.side.added_to(limits))

    def most_pages(self, sequences: int) -> int:
        def cost(pages: int) -> int:
            return pages * self.page_bytes + self.side_bytes(pages, sequences)

        return bisect_right(range(1, self.pages + 1), self.pages * self.page_bytes, key=cost)

    def most_sequences(self, wanted: int, pages: int) -> int:
        """Fewer than wanted if their states would take over half, or leave less than `pages`."""

        def too_many(sequences: int) -> bool:
            crowded = 2 * self.side_bytes(0, sequences) > self.pages * self.page_bytes
            return crowded or self.most_pages(sequences) < min(pages, self.most_pages(1))

        if not too_many(wanted):
            return wanted
        return max(1, bisect_right(range(1, min(wanted, sys.maxsize)), False, key=too_many))
