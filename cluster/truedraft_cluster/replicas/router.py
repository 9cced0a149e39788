"""Chooses a replica for a request, by load and by what it probably has cached."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate, takewhile
from weakref import WeakKeyDictionary

from truedraft_cluster.protocol.engine import EngineRequest
from truedraft_cluster.replicas.client import ReplicaClient
from truedraft_workers.config.kv_cache import PAGE_TOKENS

TOKENS_PER_REQUEST = 256
"""Each request already on a replica is taken to cost as much as prefilling this many tokens."""


class Router:
    """Remembers where it sent each page of a prompt. A wrong prediction costs only a prefill."""

    def __init__(self) -> None:
        self._sent: WeakKeyDictionary[ReplicaClient, OrderedDict[int, None]] = WeakKeyDictionary()
        self._last: tuple[object, list[int]] = None, []

    def choose(self, request: EngineRequest, clients: Sequence[ReplicaClient]) -> ReplicaClient:
        hashes = self._page_hashes(request) if clients[0].replica.info.prefix_cache else []
        client = min(clients, key=lambda each: self._cost(each, hashes))
        pages = self._sent[client]
        # The last pages are made the oldest, as the replica's prefix cache evicts those first.
        for key in reversed(hashes):
            pages[key] = None
            pages.move_to_end(key)
        while len(pages) * PAGE_TOKENS > client.replica.info.kv_cache_tokens:
            pages.popitem(last=False)
        return client

    def _cost(self, client: ReplicaClient, hashes: list[int]) -> tuple[bool, int, int]:
        pages = self._sent.setdefault(client, OrderedDict())
        cached_tokens = PAGE_TOKENS * sum(1 for _ in takewhile(pages.__contains__, hashes))
        return client.is_full, TOKENS_PER_REQUEST * len(client.requests) - cached_tokens, len(pages)

    def _page_hashes(self, request: EngineRequest) -> list[int]:
        """Chained hashes of the prompt's pages, cached for the request's next choice."""
        salt, ids = request.cache_salt, request.prompt_ids
        digests = {image.start // PAGE_TOKENS: image.digest for image in request.images}
        if (prompt := (salt, ids, digests)) != self._last[0]:
            ends = range(PAGE_TOKENS, len(ids), PAGE_TOKENS)
            pages = ((ids[end - PAGE_TOKENS : end], digests.get(n)) for n, end in enumerate(ends))
            hashes = accumulate(pages, lambda key, page: hash((key, page)), initial=hash(salt))
            self._last = prompt, list(hashes)[1:]
        return self._last[1]
