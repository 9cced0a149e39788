"""The config of each kind of attention.

Each gives the `shapes` of its tensors, the `stores` that a rank caches for it, and for memory
planning the `row_floats` of buffers that it needs for each token in a pass.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from truedraft_workers.config.kv_cache import EntryStore, KvStore, RowStore, Store
from truedraft_workers.config.sharding import Shapes, heads_read_by, linear, norms, split, under


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    beta_fast: float
    beta_slow: float
    original_max_position_embeddings: int
    attention_factor: float = 1.0
    """Multiplies the rotated columns of both q and k."""
    truncate: bool = True
    """Whether the range of pairs that are blended is widened to whole indices."""


@dataclass(frozen=True)
class DividedScaling:
    """A divisor for each frequency, or one for all."""

    divisors: tuple[float, ...] = ()
    """If there are none, the tensor `ROPE_DIVISORS` has them. Infinity leaves a pair unrotated."""
    attention_factor: float = 1.0


ROPE_DIVISORS = "rope_freqs.weight"
RopeScaling = Llama3Scaling | YarnScaling | DividedScaling


@dataclass(frozen=True)
class Rotary:
    size: int
    """The columns of a head that are rotated, which may be none."""
    theta: float
    scaling: RopeScaling | None = None

    @property
    def reads_divisors(self) -> bool:
        return isinstance(self.scaling, DividedScaling) and not self.scaling.divisors


NO_ROTARY = Rotary(0, 1.0)


@dataclass(frozen=True)
class Window:
    """Limits the positions that a token attends to. None means no limit."""

    behind: int | None = None
    """Positions before the token's own: a `sliding_window` of W is W - 1."""
    ahead: int | None = None
    """Positions after it. Only the tokens of a DFlash block attend to later ones."""
    anchored: bool = False
    """Whether `behind` counts from the sequence's first token in the pass, for all its tokens."""


NO_WINDOW = Window()
IN_THE_TARGET = -1
"""The `kv_layer` of a drafter's layer that reads the cache of its target."""


@dataclass(frozen=True)
class AttentionConfig:
    """Grouped-query attention."""

    name: ClassVar = "self_attn"

    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary
    window: Window = NO_WINDOW
    qkv_bias: bool = False
    o_bias: bool = False
    qk_norm: Literal["none", "weighted", "bare"] = "none"
    """The RMS norm on each head of q and k. A bare one has no weights."""
    query_scale: float = 1.0
    """Multiplies the queries after a bare norm."""
    gate: Literal["none", "in_q_proj", "gate_proj", "by_head"] = "none"
    """What gives the sigmoid gate on the heads' outputs. In `q_proj` it follows each query. With
    "by_head", `gate_proj` has one output for each head."""
    score_scale: float | None = None
    """Multiplies the scores in place of 1 / sqrt(head_dim)."""
    fused: bool = False
    """`qkv_proj` has the rows of `q_proj`, `k_proj` and `v_proj`, one after another."""
    interleaved: bool = False
    """Rope pairs neighbouring columns, and not the two halves. It must have no `qk_norm`."""
    score_cap: float | None = None
    """The scaled scores become cap * tanh(score / cap)."""
    sinks: bool = False
    """Each head has a learned score, which joins the softmax and has no value."""
    v_norm: bool = False
    """A bare RMS norm on each head of v."""
    keys_as_values: bool = False
    """`k_proj` gives the values too, which then get `v_norm` and no rope."""
    kv_layer: int | None = None
    """The layer whose cached keys and values it reads, if it has none of its own."""
    owner_heads: int | None = None
    """That layer's query heads, by which ranks divide its cache, if it is in another model."""

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def row_floats(self) -> int:
        return (3 * self.heads * (1 + (self.gate != "none")) + 2 * self.kv_heads) * self.head_dim

    @property
    def projected(self) -> str:
        """Which of q, k and v it has weights for."""
        return "q" if self.kv_layer is not None else "qk" if self.keys_as_values else "qkv"

    def shapes(self, hidden: int) -> Shapes:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        outputs = {"q": queries * (1 + (self.gate == "in_q_proj")), "k": keys, "v": keys}
        outputs = {kind: outputs[kind] for kind in self.projected}
        shapes: Shapes = {}
        for kind, size in ({"qkv": sum(outputs.values())} if self.fused else outputs).items():
            shapes |= linear(f"{kind}_proj", size, hidden, self.qkv_bias)
        shapes |= linear("o_proj", hidden, queries, self.o_bias)
        if self.qk_norm == "weighted":
            shapes |= norms(self.head_dim, *(f"{kind}_norm" for kind in self.projected[:2]))
        if self.gate in ("gate_proj", "by_head"):
            shapes |= linear("gate_proj", self.heads if self.gate == "by_head" else queries, hidden)
        if self.sinks:
            shapes["sinks"] = (self.heads,)
        return shapes

    def stores(self, rank: int, ranks: int) -> dict[str, Store]:
        if self.kv_layer is not None:
            return {}
        own = heads_read_by(split(self.heads, ranks)[rank], self.group)
        return {"kv": KvStore(len(own), self.head_dim, self.window.behind)}


@dataclass(frozen=True)
class IndexerConfig:
    """Scores earlier tokens with small heads, so that attention reads only the top `chosen`."""

    heads: int
    head_dim: int
    chosen: int

    @property
    def row_floats(self) -> int:
        return (self.heads + 8) * self.head_dim + self.heads + self.chosen


@dataclass(frozen=True)
class LatentAttentionConfig:
    """Multi-head latent attention, with latents scaled by sqrt(hidden / rank) and gated heads."""

    name: ClassVar = "self_attn"

    heads: int
    q_rank: int
    kv_rank: int
    nope_dim: int
    value_dim: int
    rotary: Rotary
    window: Window = NO_WINDOW
    indexer: IndexerConfig | None = None
    split_kv_b: bool = False
    """`kv_b_proj` is stored as `v_b_proj`, and as `k_b_proj` with each head transposed."""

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
        if self.split_kv_b:
            del shapes["kv_b_proj.weight"]
            shapes |= linear("k_b_proj", self.heads * self.kv_rank, self.nope_dim)
            shapes |= linear("v_b_proj", self.heads * self.value_dim, self.kv_rank)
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
class CompressorConfig:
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
class CompressedAttentionConfig:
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
    indexer: IndexerConfig | None = None
    """With an indexer, the groups of tokens that are compressed overlap."""

    @property
    def compressor(self) -> CompressorConfig | None:
        return (
            CompressorConfig(self.head_dim, self.ratio, bool(self.indexer)) if self.ratio else None
        )

    @property
    def index_compressor(self) -> CompressorConfig | None:
        indexer, ratio = self.indexer, self.ratio
        return CompressorConfig(indexer.head_dim, ratio, True) if indexer and ratio else None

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
        for name, each in (("compressed", self.compressor), ("index", self.index_compressor)):
            stores |= each.stores(name) if each else {}
        return stores
