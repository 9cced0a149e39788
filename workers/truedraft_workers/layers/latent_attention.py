"""DeepSeek-style attention over shared latents: MLA, and attention over compressed entries.

Both are split by head, and every rank holds the whole cache.
"""

import math

import torch

from truedraft_workers._native import MAX_HEAD_DIM, MAX_LATENT_DIM
from truedraft_workers.config.attention import (
    CompressedAttentionConfig,
    CompressorConfig,
    IndexerConfig,
    LatentAttentionConfig,
    Rotary,
)
from truedraft_workers.config.sharding import columns_of, side_by_side, split
from truedraft_workers.layers.attention import angles_of
from truedraft_workers.layers.batch import Batch
from truedraft_workers.layers.kv_cache import LayerState
from truedraft_workers.layers.linear import Linear, LocalLinear, take_columns
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import MAX_INDEXER_COLUMNS, Entries, Placement, RowPages, Rows
from truedraft_workers.quantization.packed import PackedMatrix
from truedraft_workers.utils.startup import SetupError

_INDEX_NORM_EPS = 1e-6


class _Indexer:
    """Sparse attention's indexer, which picks the entries that a row attends to.

    Every rank makes the whole choice, and so the same one. Constant factors of the scores are left
    out, since they change no choice.
    """

    def __init__(
        self,
        reader: ShardReader,
        queries: str,
        weights: str,
        config: IndexerConfig,
        rotated_from: int,
    ) -> None:
        if (
            max(config.heads, config.head_dim) > MAX_HEAD_DIM
            or config.heads * config.head_dim > MAX_INDEXER_COLUMNS
        ):
            raise SetupError(
                f"an indexer with {config.heads} heads of {config.head_dim} is too large"
            )
        self.config, self._rotated_from = config, rotated_from
        self.q_proj = Linear(reader, queries)
        self.weights_proj = LocalLinear(reader, weights, small=True)

    def select(
        self, ops: Ops, x: Rows, q_latent: Rows, angles: Rows, batch: Batch, keys: Entries
    ) -> torch.Tensor:
        q = self.q_proj.into(ops, q_latent, "index queries")
        ops.rotate_pairs(q, self.config.head_dim, self._rotated_from, angles)
        weights = self.weights_proj.into(ops, x, "index weights")
        longest = batch.limits.context_length
        return ops.select_entries(q, weights, batch.layout, keys, self.config.chosen, longest)


class _TokenIndexer(_Indexer):
    """An indexer with a key for every token."""

    def __init__(self, reader: ShardReader, name: str, config: IndexerConfig) -> None:
        super().__init__(reader, f"{name}.wq_b", f"{name}.weights_proj", config, rotated_from=0)
        self.wk = Linear(reader, f"{name}.wk")
        self._gain, self._bias = reader.floats(f"{name}.k_norm"), reader.bias(f"{name}.k_norm")

    def keys(self, ops: Ops, x: Rows, angles: Rows) -> Rows:
        keys = self.wk.into(ops, x, "index keys")
        ops.rms_norm(keys, self._gain, _INDEX_NORM_EPS, keys, bias=self._bias)
        ops.rotate_pairs(keys, keys.width, 0, angles)
        return keys


class LatentAttention:
    """Multi-head latent attention, always in its absorbed form so that prefill equals decoding.

    Queries are projected into the latent space, and what they mix there is projected back out. The
    keys and values of single heads never exist.
    """

    def __init__(self, reader: ShardReader, name: str, config: LatentAttentionConfig) -> None:
        if (size := config.latent_dim) > MAX_LATENT_DIM:
            raise SetupError(f"a latent of {size} is above the largest supported, {MAX_LATENT_DIM}")
        self.config, hidden = config, reader.checkpoint.config.hidden_size
        head_shards = split(config.heads, reader.ranks)
        self._heads = heads = head_shards[reader.index]
        self._shards = [columns_of(each, config.value_dim) for each in head_shards]
        q_scale, kv_scale = math.sqrt(hidden / config.q_rank), math.sqrt(hidden / config.kv_rank)
        self.q_a_proj = Linear(reader, f"{name}.q_a_proj")
        self.q_a_layernorm = RmsNorm.read(reader, f"{name}.q_a_layernorm", scale=q_scale)
        self.q_b_proj = LocalLinear(reader, f"{name}.q_b_proj", columns_of(heads, config.query_dim))
        self.kv_a_proj = Linear(reader, f"{name}.kv_a_proj_with_mqa")
        self.kv_a_layernorm = RmsNorm.read(reader, f"{name}.kv_a_layernorm", scale=kv_scale)
        self.k_rope_norm = RmsNorm.read(reader, f"{name}.k_rope_only_layernorm")
        if heads and config.split_kv_b:
            self._to_latent = _by_group(reader, f"{name}.k_b_proj", heads, config.kv_rank)
            self._from_latent = _by_group(reader, f"{name}.v_b_proj", heads, config.value_dim)
        elif heads:
            kv_b = f"{name}.kv_b_proj"
            both = split(reader.outputs_of(kv_b), config.heads)[heads.start : heads.stop]
            self._to_latent = reader.transposed([(kv_b, rows[: config.nope_dim]) for rows in both])
            values = [(kv_b, rows[config.nope_dim :]) for rows in both]
            self._from_latent = reader.matrix(values, experts=len(values))
        self.g_proj = LocalLinear(reader, f"{name}.g_proj", heads, small=True)
        self.o_proj = Linear(reader, f"{name}.o_proj")
        self.indexer = (
            _TokenIndexer(reader, f"{name}.indexer", config.indexer) if config.indexer else None
        )

    def forward(
        self, ops: Ops, batch: Batch, state: LayerState, x: Rows, out: Rows, epilogue: Placement
    ) -> None:
        config, heads, cache = self.config, len(self._heads), state.rows["latent"]
        angles = angles_of(ops, batch, config.rotary)
        self.cache_only(ops, x, batch, state)
        q_latent = self.q_a_proj.into(ops, x, "query latent")
        self.q_a_layernorm.forward(ops, q_latent, q_latent)
        selection = None
        if self.indexer:
            keys = Entries(state.rows["index"], state.rows["index"])
            selection = self.indexer.select(ops, x, q_latent, angles, batch, keys)
        mixed = ops.scratch("mixed", x.count, self._shards[-1].stop)
        if heads:
            own = mixed.columns(self._shards[ops.comm.index])
            latents = ops.scratch("mixed latents", x.count, heads * config.kv_rank)
            slides = config.window.behind is not None
            ops.latent_attention(
                self._queries(ops, q_latent, angles),
                heads,
                batch.layout,
                1 / math.sqrt(config.query_dim),
                latents,
                entries=None if slides else Entries(cache, cache),
                selection=selection,
                recent=cache if slides else None,
                window=config.window,
            )
            ops.matmul_by_group(latents, self._from_latent, heads, own)
            ops.gate(own, self.g_proj.into(ops, x, "gates"), own)
        ops.all_gather(mixed, self._shards)
        self.o_proj.forward(ops, mixed, out, epilogue)

    def cache_only(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> None:
        config, angles = self.config, angles_of(ops, batch, self.config.rotary)
        both = self.kv_a_proj.into(ops, x, "latent")
        latent, rotated = map(
            both.columns, side_by_side(config.kv_rank, config.rotary.size, unit=1)
        )
        self.kv_a_layernorm.forward(ops, latent, latent)
        ops.rotate_pairs(self.k_rope_norm.forward(ops, rotated, rotated), rotated.width, 0, angles)
        ops.store_rows(both, batch.layout, state.rows["latent"])
        if self.indexer:
            ops.store_rows(self.indexer.keys(ops, x, angles), batch.layout, state.rows["index"])

    def _queries(self, ops: Ops, q_latent: Rows, angles: Rows) -> Rows:
        """Each head's query in the latent space, followed by its rotated columns."""
        config, heads = self.config, len(self._heads)
        raw, turned = side_by_side(heads * config.query_dim, heads * config.kv_rank)
        both = ops.scratch("queries", q_latent.count, turned.stop)
        ops.matmul(q_latent, self.q_b_proj.weight, both.columns(raw))
        ops.rotate_pairs(both.columns(raw), config.query_dim, config.nope_dim, angles)
        by_head = split(len(raw), heads)
        unrotated = take_columns(
            ops, both, (head[: config.nope_dim] for head in by_head), "unrotated"
        )
        ops.matmul_by_group(unrotated, self._to_latent, heads, both.columns(turned))
        spans: list[range] = []
        for index, head in enumerate(by_head):
            spans += turned[index * config.kv_rank :][: config.kv_rank], head[config.nope_dim :]
        return take_columns(ops, both, spans, "latent queries")


class CompressedAttention:
    """Attends to a window of recent tokens, and to entries that each compress a group of tokens."""

    def __init__(self, reader: ShardReader, name: str, config: CompressedAttentionConfig) -> None:
        size = config.head_dim
        if size > MAX_LATENT_DIM:
            raise SetupError(f"head_dim {size} is above the largest supported, {MAX_LATENT_DIM}")
        self.config = config
        head_shards = split(config.heads, reader.ranks)
        self._heads = head_shards[reader.index]
        self._shards = [columns_of(each, size) for each in head_shards]
        self.q_a_proj = Linear(reader, f"{name}.q_a_proj")
        self.q_a_norm = RmsNorm.read(reader, f"{name}.q_a_norm")
        self.q_b_proj = LocalLinear(reader, f"{name}.q_b_proj", self._shards[reader.index])
        self.q_b_norm = RmsNorm.bare(size, self.q_a_norm.eps)
        self.kv_proj = Linear(reader, f"{name}.kv_proj")
        self.kv_norm = RmsNorm.read(reader, f"{name}.kv_norm")
        self._sinks = reader.tensor(f"{name}.sinks", self._heads)
        self.output = _GroupedOutput(reader, name, config)
        self.compressors = {
            store: _Compressor(reader, f"{name}.{module}", each, config.rotary)
            for store, module, each in (
                ("compressed", "compressor", config.compressor),
                ("index", "compressor.indexer", config.index_compressor),
            )
            if each
        }
        self.indexer = None
        if indexer := config.indexer:
            module = f"{name}.compressor.indexer"
            rotated_from = indexer.head_dim - config.rotary.size
            names = f"{module}.q_b_proj", f"{module}.scorer.weights_proj"
            self.indexer = _Indexer(reader, *names, indexer, rotated_from)

    def forward(
        self, ops: Ops, batch: Batch, state: LayerState, x: Rows, out: Rows, epilogue: Placement
    ) -> None:
        config, angles = self.config, angles_of(ops, batch, self.config.rotary)
        size, rotated_from = config.head_dim, config.head_dim - config.rotary.size
        self.cache_only(ops, x, batch, state)
        q_latent = self.q_a_proj.into(ops, x, "query latent")
        self.q_a_norm.forward(ops, q_latent, q_latent)
        selection = None
        if self.indexer:
            selection = self.indexer.select(ops, x, q_latent, angles, batch, state.entries["index"])
        mixed = ops.scratch("mixed", x.count, self._shards[-1].stop)
        if self._heads:
            own = mixed.columns(self._shards[ops.comm.index])
            q = self.q_b_proj.into(ops, q_latent, "queries")
            ops.rotate_pairs(self.q_b_norm.forward(ops, q, q), size, rotated_from, angles)
            ops.latent_attention(
                q,
                len(self._heads),
                batch.layout,
                1 / math.sqrt(size),
                own,
                entries=state.entries.get("compressed"),
                selection=selection,
                recent=state.rows["recent"],
                window=config.window,
                sinks=self._sinks,
            )
            # The keys double as values, so their rotation must be undone in the output.
            ops.rotate_pairs(own, size, rotated_from, angles, backwards=True)
        ops.all_gather(mixed, self._shards)
        self.output.forward(ops, mixed, out, epilogue)

    def cache_only(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> None:
        kv = self.kv_proj.into(ops, x, "latent")
        self.kv_norm.forward(ops, kv, kv)
        _rotate_end(ops, kv, angles_of(ops, batch, self.config.rotary))
        ops.store_rows(kv, batch.layout, state.rows["recent"])
        for store, compressor in self.compressors.items():
            compressor.add(ops, x, batch, state.rows[f"{store} tokens"], state.entries[store])


class _Compressor:
    def __init__(
        self, reader: ShardReader, name: str, config: CompressorConfig, rotary: Rotary
    ) -> None:
        self.config, self._rotary = config, rotary
        self.projections = [Linear(reader, f"{name}.{kind}_proj") for kind in ("kv", "gate")]
        self._position_bias = reader.tensor(f"{name}.position_bias")
        self.kv_norm = RmsNorm.read(reader, f"{name}.kv_norm")

    def add(self, ops: Ops, x: Rows, batch: Batch, tokens: RowPages, entries: Entries) -> None:
        """Rows that end a group store its entry, at the position of the group's first token."""
        both = ops.scratch("compressor tokens", x.count, tokens.width)
        for linear, half in zip(self.projections, split(both.width, 2), strict=True):
            linear.forward(ops, x, both.columns(half))
        ops.store_rows(both, batch.layout, tokens)
        entry = ops.scratch("entry", x.count, self.config.width)
        ops.compress(tokens, batch.layout, self._position_bias, entry)
        angles = angles_of(ops, batch, self._rotary, back=self.config.ratio - 1)
        _rotate_end(ops, self.kv_norm.forward(ops, entry, entry), angles)
        ops.store_rows(entry, batch.layout, entries.in_place)
        ops.store_rows(entry, batch.layout, entries.displaced)


class _GroupedOutput:
    """The output projection: each group of heads goes to a low rank, and then all are joined."""

    def __init__(self, reader: ShardReader, name: str, config: CompressedAttentionConfig) -> None:
        group_shards = split(config.output_groups, reader.ranks)
        self._groups = groups = group_shards[reader.index]
        self._inputs = columns_of(groups, config.heads * config.head_dim // config.output_groups)
        self._shards = [columns_of(each, config.output_rank) for each in group_shards]
        if groups:
            self.o_a_proj = _by_group(reader, f"{name}.o_a_proj", groups, config.output_rank)
        self.o_b_proj = Linear(reader, f"{name}.o_b_proj")

    def forward(self, ops: Ops, mixed: Rows, out: Rows, epilogue: Placement) -> None:
        low = ops.scratch("low rank", mixed.count, self._shards[-1].stop)
        if self._groups:
            own = low.columns(self._shards[ops.comm.index])
            ops.matmul_by_group(mixed.columns(self._inputs), self.o_a_proj, len(self._groups), own)
        ops.all_gather(low, self._shards)
        self.o_b_proj.forward(ops, low, out, epilogue)


def _by_group(reader: ShardReader, name: str, groups: range, outputs: int) -> PackedMatrix:
    """Each group's outputs start on a new panel, as `matmul_by_group` needs."""
    slices = [(name, columns_of(range(each, each + 1), outputs)) for each in groups]
    return reader.matrix(slices, experts=len(slices))


def _rotate_end(ops: Ops, x: Rows, angles: Rows) -> None:
    ops.rotate_pairs(x, x.width, x.width - angles.width, angles)
