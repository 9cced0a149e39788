"""Attention in which all heads share one cached vector for each token."""

from dataclasses import dataclass
from typing import ClassVar

from truedraft_workers.parts.positions import NO_WINDOW, Rotary, Window
from truedraft_workers.parts.shapes import Shapes, linear, norms, under
from truedraft_workers.parts.stores import EntryStore, RowStore, Store


@dataclass(frozen=True)
class IndexerPart:
    """Scores a row's past with small heads of its own. Attention reads only the best `chosen`."""

    heads: int
    head_dim: int
    chosen: int

    @property
    def row_floats(self) -> int:
        return (self.heads + 8) * self.head_dim + self.heads + self.chosen


@dataclass(frozen=True)
class LatentPart:
    """Multi-head latent attention, with latents scaled by sqrt(hidden / rank) and gated heads."""

    name: ClassVar = "self_attn"

    heads: int
    q_rank: int
    kv_rank: int
    nope_dim: int
    value_dim: int
    rotary: Rotary
    window: Window = NO_WINDOW
    indexer: IndexerPart | None = None

    @property
    def query_dim(self) -> int:
        return self.nope_dim + self.rotary.size

    @property
    def latent_dim(self) -> int:
        return self.kv_rank + self.rotary.size

    @property
    def row_floats(self) -> int:
        head = 3 * self.query_dim + 4 * self.latent_dim + 2 * self.value_dim
        indexing = self.indexer.row_floats if self.indexer else 0
        return self.heads * head + 2 * self.q_rank + self.latent_dim + indexing

    def shapes(self, hidden: int) -> Shapes:
        shapes = {
            **linear("q_a_proj", self.q_rank, hidden),
            **norms(self.q_rank, "q_a_layernorm"),
            **linear("q_b_proj", self.heads * self.query_dim, self.q_rank),
            **linear("kv_a_proj_with_mqa", self.latent_dim, hidden),
            **norms(self.kv_rank, "kv_a_layernorm"),
            **norms(self.rotary.size, "k_rope_only_layernorm"),
            **linear("kv_b_proj", self.heads * (self.nope_dim + self.value_dim), self.kv_rank),
            **linear("g_proj", self.heads, hidden),
            **linear("o_proj", hidden, self.heads * self.value_dim),
        }
        if indexer := self.indexer:
            shapes |= {
                **linear("indexer.wq_b", indexer.heads * indexer.head_dim, self.q_rank),
                **linear("indexer.wk", indexer.head_dim, hidden),
                **linear("indexer.weights_proj", indexer.heads, hidden),
                **norms(indexer.head_dim, "indexer.k_norm"),
                "indexer.k_norm.bias": (indexer.head_dim,),
            }
        return shapes

    def stores(self, rank: int, ranks: int) -> dict[str, Store]:
        stores: dict[str, Store] = {"latent": RowStore(self.latent_dim, self.window.behind)}
        return stores | ({"index": RowStore(self.indexer.head_dim)} if self.indexer else {})


@dataclass(frozen=True)
class CompressorPart:
    """Makes one entry of each `ratio` tokens, and with `overlap` of the `ratio` before them too."""

    width: int
    ratio: int
    overlap: bool

    @property
    def projected(self) -> int:
        return self.width * (1 + self.overlap)

    def shapes(self, hidden: int) -> Shapes:
        return {
            **linear("kv_proj", self.projected, hidden),
            **linear("gate_proj", self.projected, hidden),
            "position_bias": (self.ratio, self.projected),
            **norms(self.width, "kv_norm"),
        }

    def stores(self, name: str) -> dict[str, Store]:
        tokens = RowStore(2 * self.projected, self.ratio * (1 + self.overlap) - 1, exact=True)
        return {f"{name} tokens": tokens, name: EntryStore(self.width, self.ratio)}


@dataclass(frozen=True)
class CompressedPart:
    """Attention over a window of tokens and over compressed entries, with keys that are the values.

    It has sinks, and an output projection of low rank in groups of heads.
    """

    name: ClassVar = "self_attn"

    heads: int
    head_dim: int
    q_rank: int
    output_groups: int
    output_rank: int
    rotary: Rotary
    window: Window
    ratio: int | None = None
    indexer: IndexerPart | None = None
    """Where there is one, groups overlap."""

    @property
    def compressor(self) -> CompressorPart | None:
        return CompressorPart(self.head_dim, self.ratio, bool(self.indexer)) if self.ratio else None

    @property
    def index_compressor(self) -> CompressorPart | None:
        indexer, ratio = self.indexer, self.ratio
        return CompressorPart(indexer.head_dim, ratio, True) if indexer and ratio else None

    @property
    def row_floats(self) -> int:
        low_ranks = 2 * (self.q_rank + self.output_groups * self.output_rank)
        indexing = self.indexer.row_floats if self.indexer else 0
        return (3 * self.heads + 6) * self.head_dim + low_ranks + indexing

    def shapes(self, hidden: int) -> Shapes:
        queries, low = self.heads * self.head_dim, self.output_groups * self.output_rank
        shapes = {
            **linear("q_a_proj", self.q_rank, hidden),
            **norms(self.q_rank, "q_a_norm"),
            **linear("q_b_proj", queries, self.q_rank),
            **linear("kv_proj", self.head_dim, hidden),
            **norms(self.head_dim, "kv_norm"),
            "sinks": (self.heads,),
            **linear("o_a_proj", low, queries // self.output_groups),
            **linear("o_b_proj", hidden, low),
        }
        if self.compressor:
            shapes |= under("compressor", self.compressor.shapes(hidden))
        if (indexer := self.indexer) and self.index_compressor:
            own = self.index_compressor.shapes(hidden)
            own |= linear("q_b_proj", indexer.heads * indexer.head_dim, self.q_rank)
            own |= linear("scorer.weights_proj", indexer.heads, hidden)
            shapes |= under("compressor.indexer", own)
        return shapes

    def stores(self, rank: int, ranks: int) -> dict[str, Store]:
        stores: dict[str, Store] = {"recent": RowStore(self.head_dim, self.window.behind)}
        for name, part in (("compressed", self.compressor), ("index", self.index_compressor)):
            stores |= part.stores(name) if part else {}
        return stores
