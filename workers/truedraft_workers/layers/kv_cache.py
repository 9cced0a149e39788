"""The tensors that hold a model's KV cache and recurrent state. The coordinator assigns pages."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from truedraft_workers.config.kv_cache import (
    PAGE_TOKENS,
    EntryStore,
    KvFormat,
    KvStore,
    RowStore,
    StateStore,
    Store,
    row_bytes,
)
from truedraft_workers.config.model import Stack
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Entries, KvPages, RowPages
from truedraft_workers.protocol.plan import CacheState
from truedraft_workers.protocol.rank_config import Limits

KV_DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32, "int8": torch.int8}


@dataclass
class LayerState:
    """One layer's stores, under the names that its config gives them."""

    kv: dict[str, KvPages] = field(default_factory=dict)
    rows: dict[str, RowPages] = field(default_factory=dict)
    entries: dict[str, Entries] = field(default_factory=dict)
    states: dict[str, torch.Tensor] = field(default_factory=dict)


class KvCache:
    def __init__(self, ops: Ops, stack: Stack, limits: Limits, first_slot: int = 0) -> None:
        """Slots below `first_slot` stay empty, and attention skips them."""
        self._form, self._limits, self._first_slot = ops.kv_format, limits, first_slot
        self._memory = ops.memory
        self.layers = [LayerState() for _ in stack.layers]
        self.pools: list[torch.Tensor] = []
        """Stores of the same shape share one tensor, as [layer, page or slot, ...]."""
        self.pages: list[Any] = []
        """The bytes of those that have a page for every position, as [page, layer, byte]."""
        self.window_pages: list[Any] = []
        self.slots: list[Any] = []
        self._tokens: list[tuple[Any, bool]] = []
        """Views of the pools as [page, token, ...], each with whether it is a window's."""
        self._entries: list[tuple[Any, Any, int]] = []
        alike: defaultdict[Store, list[tuple[LayerState, str]]] = defaultdict(list)
        for layer, state in zip(stack.layers, self.layers, strict=True):
            for name, store in layer.mixer.stores(ops.comm.index, ops.comm.size).items():
                alike[store].append((state, name))
        for store, owners in alike.items():
            self._allocate(store, owners)
        for layer, state in zip(stack.layers, self.layers, strict=True):
            if layer.kv_layer is not None:
                state.kv = self.layers[layer.kv_layer].kv
        footprint = stack.footprint(self._form, ops.comm.index, ops.comm.size)
        self.bytes_per_token = footprint.page // PAGE_TOKENS
        """It leaves out sliding windows, whose size does not grow with the context."""

    def keep(self, state: CacheState, start: int, slots: Sequence[int]) -> None:
        """Moves the accepted path of a draft tree from `slots` to the positions from `start` on."""
        tables = state.pages, state.window_pages or state.pages
        for position, slot in enumerate(slots, start):
            if slot == position:
                continue
            page, token = divmod(position, PAGE_TOKENS)
            for array, windowed in self._tokens:
                table = tables[windowed]
                array[table[page], token] = array[table[slot // PAGE_TOKENS], slot % PAGE_TOKENS]
            for in_place, displaced, every in self._entries:
                if (position + 1) % every == 0:
                    in_place[tables[0][page], token // every] = displaced[tables[1][page], token]

    def _allocate(self, store: Store, owners: Sequence[tuple[LayerState, str]]) -> None:
        layers = len(owners)
        match store:
            case KvStore():
                for (state, name), pages in zip(owners, self._kv(store, layers), strict=True):
                    state.kv[name] = pages
            case RowStore():
                for (state, name), rows in zip(owners, self._rows(store, layers), strict=True):
                    state.rows[name] = rows
            case EntryStore():
                for (state, name), both in zip(owners, self._grouped(store, layers), strict=True):
                    state.entries[name] = both
            case StateStore():
                shape = (layers, self._limits.states)
                pool = self._pool(self.slots, shape, 4 * store.floats, "f32")
                for (state, name), slots in zip(owners, pool, strict=True):
                    state.states[name] = slots

    def _kv(self, store: KvStore, layers: int) -> list[KvPages]:
        windowed, size = store.reach is not None, store.padded_head_dim
        group, pages = self._pages(windowed)
        shape = (layers, pages, store.heads, 2)
        pool = self._pool(group, shape, PAGE_TOKENS * store.vector_bytes(self._form), self._form)
        if self._form == "int8":
            codes, scales = pool.split([PAGE_TOKENS * size, PAGE_TOKENS * 4], dim=4)
            views = [scales.unflatten(4, (PAGE_TOKENS, 4)).movedim((1, 4), (0, 1))]
        else:  # Keys are interleaved in words of 4 bytes.
            codes, views = pool.view(torch.int32), []
        keys, values = codes.unbind(3)
        words = codes.shape[4] // PAGE_TOKENS
        if self._memory.keys_by_token:
            views.append(codes.unflatten(4, (PAGE_TOKENS, words)).movedim((1, 4), (0, 1)))
        else:
            views.append(keys.unflatten(3, (words, PAGE_TOKENS)).movedim((1, 4), (0, 1)))
            views.append(values.unflatten(3, (PAGE_TOKENS, words)).movedim((1, 3), (0, 1)))
        self._tokens += [(self._memory.array(view), windowed) for view in views]
        return [KvPages(layer, store.head_dim, self._first_slot, windowed) for layer in pool]

    def _rows(self, store: RowStore, layers: int) -> list[RowPages]:
        windowed = store.reach is not None
        form: KvFormat = "f32" if store.exact else self._form
        group, pages = self._pages(windowed)
        pool = self._pool(group, (layers, pages, PAGE_TOKENS), row_bytes(store.width, form), form)
        self._tokens.append((self._by_page(pool), windowed))
        return [RowPages(layer, store.width, 1, self._first_slot, windowed) for layer in pool]

    def _grouped(self, store: EntryStore, layers: int) -> list[Entries]:
        displaced = self._rows(RowStore(store.width, store.reach), layers)
        shape = (layers, self._limits.pages, store.in_page)
        pool = self._pool(self.pages, shape, row_bytes(store.width, self._form), self._form)
        self._entries.append((self._by_page(pool), self._tokens[-1][0], store.every))
        return [
            Entries(RowPages(layer, store.width, store.every), waiting)
            for layer, waiting in zip(pool, displaced, strict=True)
        ]

    def _pages(self, windowed: bool) -> tuple[list[Any], int]:
        if windowed and (window := self._limits.window):
            return self.window_pages, window.pages
        return self.pages, self._limits.pages

    def _pool(
        self, group: list[Any], shape: tuple[int, ...], item_bytes: int, form: KvFormat
    ) -> torch.Tensor:
        dtype = KV_DTYPES[form]
        pool = self._memory.zeros((*shape, item_bytes // dtype.itemsize), dtype)
        self.pools.append(pool)
        if pool.numel():
            group.append(self._memory.array(pool.flatten(2).view(torch.uint8).movedim(0, 1)))
        return pool

    def _by_page(self, pool: torch.Tensor) -> Any:
        return self._memory.array(pool.view(torch.uint8).movedim(0, 2))
