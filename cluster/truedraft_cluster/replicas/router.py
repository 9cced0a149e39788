"""Chooses a replica for a request, by load and by what it probably has cached."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate, takewhile
from weakref import WeakKeyDictionary

from truedraft_cluster.protocol.engine import EngineRequest
from truedraft_cluster.replicas.member import Link
from truedraft_workers.protocol.plan import PAGE_TOKENS

TOKENS_PER_REQUEST = 256
"""A neighbour on the replica is taken to cost as much as prefilling this many tokens."""


class Router:
    """It remembers where it sent each page of a prompt. A wrong guess costs only a prefill."""

    def __init__(self) -> None:
        self._sent: WeakKeyDictionary[Link, OrderedDict[int, None]] = WeakKeyDictionary()
        self._last: tuple[tuple[str, tuple[int, ...]], list[int]] = (("", ()), [])

    def choose(self, request: EngineRequest, links: Sequence[Link]) -> Link:
        keys = self._keys(request) if links[0].replica.info.prefix_cache else []
        link = min(links, key=lambda each: self._cost(each, keys))
        pages = self._sent[link]
        # From the end, which is how the replica's own cache gives pages up.
        for key in reversed(keys):
            pages[key] = None
            pages.move_to_end(key)
        while len(pages) * PAGE_TOKENS > link.replica.info.kv_cache_tokens:
            pages.popitem(last=False)
        return link

    def _cost(self, link: Link, keys: list[int]) -> tuple[bool, int, int]:
        pages = self._sent.setdefault(link, OrderedDict())
        cached_tokens = PAGE_TOKENS * sum(1 for _ in takewhile(pages.__contains__, keys))
        return link.is_full, TOKENS_PER_REQUEST * len(link.jobs) - cached_tokens, len(pages)

    def _keys(self, request: EngineRequest) -> list[int]:
        """The choices of a request come one after another, and have the same keys."""
        salt, ids = prompt = request.cache_salt, request.prompt_ids
        if prompt != self._last[0]:
            ends = range(PAGE_TOKENS, len(ids), PAGE_TOKENS)
            pages = (ids[end - PAGE_TOKENS : end] for end in ends)
            keys = accumulate(pages, lambda key, page: hash((key, page)), initial=hash(salt))
            self._last = prompt, list(keys)[1:]
        return self._last[1]
