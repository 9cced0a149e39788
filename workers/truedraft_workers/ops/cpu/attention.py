"""The CPU ops that keep or read a cache: paged attention, latent attention and recurrent layers."""

import torch

from truedraft_workers import _native
from truedraft_workers.config.attention import NO_WINDOW, Window
from truedraft_workers.config.recurrent import STRIP_COLUMNS
from truedraft_workers.config.sharding import heads_read_by
from truedraft_workers.ops.cpu.recorder import Recorder
from truedraft_workers.ops.operands import (
    MAX_INDEXER_COLUMNS,
    ChosenGroups,
    Count,
    DeltaInputs,
    Entries,
    HeadNorms,
    KvPages,
    Layout,
    NgramHashing,
    RowPages,
    Rows,
    Slots,
    require,
    window_limits,
)

_CACHE_FORMATS = {
    torch.bfloat16: _native.Format.bf16,
    torch.float32: _native.Format.f32,
    torch.int8: _native.Format.int8,
}


class AttentionOps(Recorder):
    def rope_angles(
        self, positions: torch.Tensor, frequencies: torch.Tensor, out: Rows, back: int = 0
    ) -> None:
        require(out.width == 2 * len(frequencies), "rope_angles")
        p = self._program
        p.native.rope_angles(p.address(positions), back, p.address(frequencies), p.rows(out))

    def rope_and_cache(
        self,
        q: Rows,
        k: Rows,
        v: Rows,
        norms: HeadNorms | None,
        angles: Rows,
        layout: Layout,
        cache: KvPages,
    ) -> None:
        kv_width = cache.tensor.shape[1] * cache.head_dim
        require(k.width == v.width == kv_width and angles.width <= cache.head_dim, "rope")
        p = self._program
        p.native.rope_and_cache(
            p.rows(q),
            p.rows(k),
            p.rows(v),
            p.address(norms.q if norms else None),
            p.address(norms.k if norms else None),
            norms.eps if norms else 0.0,
            p.rows(angles),
            self._layout(layout, cache.windowed),
            self._kv_pages(cache),
        )

    def attention(
        self,
        q: Rows,
        layout: Layout,
        cache: KvPages,
        heads: range,
        group: int,
        scale: float,
        out: Rows,
        window: Window = NO_WINDOW,
        cap: float | None = None,
        sinks: torch.Tensor | None = None,
        chosen: ChosenGroups | None = None,
    ) -> None:
        require(sinks is None or len(sinks) == len(heads), "attention")
        indices, group_tokens = chosen or (None, 1)
        require(q.width == out.width == len(heads) * cache.head_dim, "attention")
        p = self._program
        p.native.attention(
            p.rows(q),
            self._layout(layout, cache.windowed),
            _native.Window(*window_limits(window), window.anchored),
            self._kv_pages(cache),
            group,
            heads.start % group,
            scale,
            p.address(self._partials),
            len(self._partials),
            p.rows(out),
            cap or 0.0,
            p.address(sinks),
            self._selection(indices),
            group_tokens,
        )

    def rotate_pairs(
        self, x: Rows, head_dim: int, offset: int, angles: Rows, *, backwards: bool = False
    ) -> None:
        require(x.width % head_dim == 0 and 0 <= offset <= head_dim - angles.width, "rotate_pairs")
        p = self._program
        p.native.rotate_pairs(p.rows(x), head_dim, offset, p.rows(angles), backwards)

    def store_rows(self, x: Rows, layout: Layout, cache: RowPages) -> None:
        require(x.width == cache.width, "store_rows")
        p = self._program
        p.native.store_rows(p.rows(x), self._layout(layout), self._row_pages(cache, layout))

    def hash_ngrams(
        self,
        tokens: torch.Tensor,
        count: Count,
        layout: Layout,
        recent: RowPages,
        hashing: NgramHashing,
    ) -> torch.Tensor:
        heads = hashing.heads * (hashing.longest - 1)
        require(len(hashing.sizes) == len(hashing.offsets) == heads, "hash_ngrams")
        require(recent.tensor.dtype == torch.float32 and recent.every == 1, "hash_ngrams")
        ids = self.scratch("n-gram ids", Count(heads), count.capacity).tensor.view(torch.int32)
        p = self._program
        p.native.hash_ngrams(
            p.address(tokens),
            p.address(count.tensor),
            self._layout(layout),
            self._row_pages(recent, layout),
            hashing.longest,
            hashing.heads,
            hashing.end_token,
            p.address(hashing.multipliers),
            p.address(hashing.sizes),
            p.address(hashing.offsets),
            hashing.part_ids,
            hashing.part_stride,
            p.address(ids),
            count.capacity,
        )
        return ids

    def compress(self, tokens: RowPages, layout: Layout, bias: torch.Tensor, out: Rows) -> None:
        ratio, gates = bias.shape
        require(tokens.width == 2 * gates and gates in (out.width, 2 * out.width), "compress")
        require(tokens.tensor.dtype == torch.float32, "compress")
        p, source = self._program, self._row_pages(tokens, layout)
        overlap = gates > out.width
        p.native.compress(
            source, self._layout(layout), ratio, overlap, p.address(bias), p.rows(out)
        )

    def select_entries(
        self,
        q: Rows,
        weights: Rows,
        layout: Layout,
        entries: Entries,
        chosen: int,
        most_positions: int,
    ) -> torch.Tensor:
        width = entries.in_place.width
        require(q.width == weights.width * width <= MAX_INDEXER_COLUMNS, "select_entries")
        require(max(width, weights.width) <= _native.MAX_HEAD_DIM, "select_entries")
        most_entries = most_positions // entries.in_place.every + 1
        scores = self.scratch("index scores", Count(len(self.cores.ids)), most_entries).tensor
        selection = self.scratch("selection", q.count, min(chosen, most_entries))
        indices = selection.tensor.view(torch.int32)
        p = self._program
        p.native.select_entries(
            p.rows(q),
            p.rows(weights),
            self._layout(layout),
            self._entries(entries, layout),
            p.address(scores),
            most_entries,
            self._selection(indices),
        )
        return indices

    def latent_attention(
        self,
        q: Rows,
        heads: int,
        layout: Layout,
        scale: float,
        out: Rows,
        *,
        entries: Entries | None = None,
        selection: torch.Tensor | None = None,
        recent: RowPages | None = None,
        window: Window = NO_WINDOW,
        sinks: torch.Tensor | None = None,
    ) -> None:
        caches = [cache for cache in (entries and entries.in_place, recent) if cache]
        forms = {(cache.width * heads, cache.tensor.dtype) for cache in caches}
        require(len(forms) == 1 and forms.pop()[0] == q.width >= out.width, "latent_attention")
        require(caches[0].width <= _native.MAX_LATENT_DIM, "latent_attention")
        require(out.width % heads == 0, "latent_attention")
        require(sinks is None or len(sinks) == heads, "latent_attention")
        p = self._program
        p.native.latent_attention(
            p.rows(q),
            heads,
            self._layout(layout),
            self._entries(entries, layout),
            self._selection(selection),
            self._row_pages(recent, layout),
            _native.Window(*window_limits(window), window.anchored),
            p.address(sinks),
            scale,
            p.rows(out),
        )

    def convolve_history(
        self,
        x: Rows,
        weights: torch.Tensor,
        layout: Layout,
        slots: Slots,
        pool: torch.Tensor,
        out: Rows,
        silu: bool = True,
    ) -> None:
        taps = len(weights)
        require(x.width == weights.shape[1] == out.width and x is not out, "convolve_history")
        require(taps <= _native.MAX_TAPS, "convolve_history")
        require(pool.shape[1] == (taps - 1) * x.width, "convolve_history")
        p, states = self._program, self._states(pool, slots)
        p.native.convolve_history(
            p.rows(x), p.address(weights), taps, self._layout(layout), states, p.rows(out), silu
        )

    def delta_rule(
        self,
        inputs: DeltaInputs,
        a_log: torch.Tensor,
        dt_bias: torch.Tensor,
        heads: range,
        group: int,
        layout: Layout,
        slots: Slots,
        pool: torch.Tensor,
        out: Rows,
    ) -> None:
        q, k, v, a, b = inputs
        key_dim = k.width // len(heads_read_by(heads, group))
        strips = -(-v.width // len(heads) // STRIP_COLUMNS)
        require(a.width == b.width == len(a_log) == len(dt_bias) == len(heads), "delta_rule")
        require(q.width == k.width and v.width == out.width, "delta_rule")
        require(key_dim <= _native.MAX_HEAD_DIM, "delta_rule")
        require(pool.shape[1] == len(heads) * strips * key_dim * STRIP_COLUMNS, "delta_rule")
        p = self._program
        rows = p.rows(q), p.rows(k), p.rows(v), p.rows(a), p.rows(b)
        head = p.address(a_log), p.address(dt_bias), key_dim, group, heads.start % group
        p.native.delta_rule(
            *rows, *head, self._layout(layout), self._states(pool, slots), p.rows(out)
        )

    def _kv_pages(self, cache: KvPages) -> _native.KvPages:
        pages = cache.tensor
        address = self._program.address(pages)
        form = _CACHE_FORMATS[pages.dtype]
        return _native.KvPages(address, form, pages.shape[1], cache.head_dim, cache.first_slot)

    def _row_pages(self, cache: RowPages | None, layout: Layout) -> _native.RowPages:
        if cache is None:
            return _native.RowPages(0, _native.Format.f32, 0, 1, 0, 0)
        at, form = self._program.address, _CACHE_FORMATS[cache.tensor.dtype]
        pages = at(layout.pages_of(cache.windowed))
        return _native.RowPages(
            at(cache.tensor), form, cache.width, cache.every, pages, cache.first_slot
        )

    def _entries(self, entries: Entries | None, layout: Layout) -> _native.Entries:
        both = (entries.in_place, entries.displaced) if entries else (None, None)
        return _native.Entries(*(self._row_pages(cache, layout) for cache in both))

    def _selection(self, indices: torch.Tensor | None) -> _native.Selection:
        size = 0 if indices is None else indices.shape[1]
        return _native.Selection(self._program.address(indices), size)

    def _states(self, pool: torch.Tensor, slots: Slots) -> _native.States:
        at = self._program.address
        return _native.States(
            at(pool), pool.shape[1], at(slots.source), at(slots.keep), at(slots.snapshot)
        )
