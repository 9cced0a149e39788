"""Keeps responses in memory, for the requests that continue them or refer to their items.

A tenant's conversations form a trie of items. A turn therefore costs only what it adds, whether its
client names the previous response or sends the whole history again.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from truedraft_cluster.api.http.responses.items import Item
from truedraft_cluster.frontend.memory import weigh
from truedraft_cluster.protocol import limits

_ENTRY_BYTES = 400
"""The size of a node or a response, with its places in the tables."""


@dataclass(eq=False, slots=True)
class _Node:
    parent: "_Node | None"
    item: Item
    size: int
    holders: int = 0
    """The nodes, responses and unfinished calls of `put` that point to it."""


@dataclass(frozen=True, slots=True)
class Stored:
    body: bytes
    output: Sequence[Item]
    last: _Node | None
    length: int
    """Of the conversation, in items."""
    size: int
    """The bytes of the conversation."""

    def conversation(self) -> list[Item]:
        """It ends with the output, and stays readable after the response has been dropped."""
        items, node = [], self.last
        while node:
            items.append(node.item)
            node = node.parent
        return items[::-1]


@dataclass
class _Tenant:
    responses: OrderedDict[str, Stored] = field(default_factory=OrderedDict)
    """The least recently used comes first."""
    outputs: dict[str, tuple[str, Item]] = field(default_factory=dict)
    """Each item of output, with the id of its response."""
    nodes: dict[tuple[_Node | None, Item], _Node] = field(default_factory=dict)
    size: int = 0

    def add(self, id_: str, stored: Stored) -> None:
        self.responses[id_] = stored
        self.outputs |= {item.id: (id_, item) for item in stored.output}
        self.size += _ENTRY_BYTES + len(stored.body)

    def pop(self, id_: str) -> _Node | None:
        """Returns the node that the response held, which the caller must release."""
        if (stored := self.responses.pop(id_, None)) is None:
            return None
        for item in stored.output:
            del self.outputs[item.id]
        self.size -= _ENTRY_BYTES + len(stored.body)
        return stored.last


class ResponseStore:
    """When it is full, the tenant that holds the most loses its least recently used responses.

    Long conversations are handled on other threads. They take the lock for one item at a time, so
    that the event loop never waits for long.
    """

    def __init__(self) -> None:
        self._tenants: dict[str, _Tenant] = {}
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return sum(tenant.size for tenant in self._tenants.values())

    def put(
        self, tenant: str, id_: str, body: bytes, before: Sequence[Item], output: Sequence[Item]
    ) -> bool:
        """Returns whether there was room. The ids of `output` must be new."""
        own, last, size = self._tenant(tenant), None, 0
        for item in (*before, *output):
            last = self._extend(own, last, item)
            size += last.size
        if size + len(body) > limits.MAX_STORED_BYTES:
            self._release(own, last)
            return False
        with self._lock:
            replaced = own.pop(id_)
            own.add(id_, Stored(body, output, last, len(before) + len(output), size))
        self._release(own, replaced)
        self._evict()
        return id_ in own.responses

    def get(self, tenant: str, id_: str) -> Stored | None:
        responses = self._tenant(tenant).responses
        with self._lock:
            if id_ in responses:
                responses.move_to_end(id_)
            return responses.get(id_)

    def item(self, tenant: str, id_: str) -> Item | None:
        own = self._tenant(tenant)
        with self._lock:
            if id_ not in own.outputs:
                return None
            response_id, item = own.outputs[id_]
            own.responses.move_to_end(response_id)
            return item

    def delete(self, tenant: str, id_: str) -> None:
        own = self._tenant(tenant)
        with self._lock:
            last = own.pop(id_)
        self._release(own, last)

    def _tenant(self, name: str) -> _Tenant:
        """There are only as many as the server has API keys."""
        with self._lock:
            return self._tenants.setdefault(name, _Tenant())

    def _extend(self, own: _Tenant, last: _Node | None, item: Item) -> _Node:
        """The caller's hold on `last` becomes one on the node that follows it."""
        with self._lock:
            if (node := own.nodes.get((last, item))) is None:
                node = own.nodes[last, item] = _Node(last, item, _ENTRY_BYTES + weigh(item))
                own.size += node.size
            elif last:
                last.holders -= 1  # The node holds it already.
            node.holders += 1
            return node

    def _release(self, own: _Tenant, node: _Node | None) -> None:
        while node:
            with self._lock:
                node.holders -= 1
                if node.holders:
                    return
                del own.nodes[node.parent, node.item]
                own.size -= node.size
            node = node.parent

    def _evict(self) -> None:
        while True:
            with self._lock:
                largest = max(self._tenants.values(), key=lambda tenant: tenant.size)
                # With no responses, its room is being taken or freed by another thread.
                if self.size <= limits.MAX_STORE_BYTES or not largest.responses:
                    return
                last = largest.pop(next(iter(largest.responses)))
            self._release(largest, last)
