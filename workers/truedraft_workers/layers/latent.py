"""Multi-head latent attention, split by head. Every rank holds the whole cache.

It has one form for prefill and decoding: queries are taken into the latent space, and what they
mix there is taken back out. Keys and values of single heads never exist.
"""

import math

from truedraft_workers._native import MAX_LATENT_DIM
from truedraft_workers.batch import Batch
from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.errors import SetupError
from truedraft_workers.kv_cache import LayerState
from truedraft_workers.layers.indexer import Indexer
from truedraft_workers.layers.linear import Linear, LocalLinear, picked
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.layers.rope import angles_of
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.operands import Entries, Rows
from truedraft_workers.ops.recorder import Placement
from truedraft_workers.parts.latent import IndexerPart, LatentPart
from truedraft_workers.sharding import columns_of, side_by_side, split

_INDEX_NORM_EPS = 1e-6


class LatentAttention:
    def __init__(self, reader: ShardReader, name: str, part: LatentPart) -> None:
        if (size := part.latent_dim) > MAX_LATENT_DIM:
            raise SetupError(f"a latent of {size} is above the largest supported, {MAX_LATENT_DIM}")
        self.part, hidden = part, reader.checkpoint.config.hidden_size
        head_shards = split(part.heads, reader.ranks)
        self._heads = heads = head_shards[reader.index]
        self._shards = [columns_of(each, part.value_dim) for each in head_shards]
        q_scale, kv_scale = math.sqrt(hidden / part.q_rank), math.sqrt(hidden / part.kv_rank)
        self.q_a_proj = Linear(reader, f"{name}.q_a_proj")
        self.q_a_layernorm = RmsNorm.read(reader, f"{name}.q_a_layernorm", scale=q_scale)
        self.q_b_proj = LocalLinear(reader, f"{name}.q_b_proj", columns_of(heads, part.query_dim))
        self.kv_a_proj = Linear(reader, f"{name}.kv_a_proj_with_mqa")
        self.kv_a_layernorm = RmsNorm.read(reader, f"{name}.kv_a_layernorm", scale=kv_scale)
        self.k_rope_norm = RmsNorm.read(reader, f"{name}.k_rope_only_layernorm")
        if heads:
            kv_b = f"{name}.kv_b_proj"
            both = split(reader.outputs_of(kv_b), part.heads)[heads.start : heads.stop]
            self._to_latent = reader.transposed([(kv_b, rows[: part.nope_dim]) for rows in both])
            self._from_latent = reader.matrix([(kv_b, rows[part.nope_dim :]) for rows in both])
        self.g_proj = LocalLinear(reader, f"{name}.g_proj", heads, small=True)
        self.o_proj = Linear(reader, f"{name}.o_proj")
        self.indexer = (
            _TokenIndexer(reader, f"{name}.indexer", part.indexer) if part.indexer else None
        )

    def forward(
        self, ops: Ops, x: Rows, batch: Batch, state: LayerState, out: Rows, epilogue: Placement
    ) -> None:
        part, heads, cache = self.part, len(self._heads), state.rows["latent"]
        angles = angles_of(ops, batch, part.rotary)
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
            latents = ops.scratch("mixed latents", x.count, heads * part.kv_rank)
            slides = part.window.behind is not None
            ops.latent_attention(
                self._queries(ops, q_latent, angles),
                heads,
                batch.layout,
                1 / math.sqrt(part.query_dim),
                latents,
                entries=None if slides else Entries(cache, cache),
                selection=selection,
                recent=cache if slides else None,
                window=part.window,
            )
            ops.matmul_by_group(latents, self._from_latent, heads, own)
            ops.gate(own, self.g_proj.into(ops, x, "gates"), own)
        ops.all_gather(mixed, self._shards)
        self.o_proj.forward(ops, mixed, out, epilogue)

    def cache_only(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> None:
        part, angles = self.part, angles_of(ops, batch, self.part.rotary)
        both = self.kv_a_proj.into(ops, x, "latent")
        latent, rotated = map(both.columns, side_by_side(part.kv_rank, part.rotary.size, unit=1))
        self.kv_a_layernorm.forward(ops, latent, latent)
        ops.rotate_pairs(self.k_rope_norm.forward(ops, rotated, rotated), rotated.width, 0, angles)
        ops.store_rows(both, batch.layout, state.rows["latent"])
        if self.indexer:
            ops.store_rows(self.indexer.keys(ops, x, angles), batch.layout, state.rows["index"])

    def _queries(self, ops: Ops, q_latent: Rows, angles: Rows) -> Rows:
        """Each head's query in the latent space, followed by its rotated columns."""
        part, heads = self.part, len(self._heads)
        raw, turned = side_by_side(heads * part.query_dim, heads * part.kv_rank)
        both = ops.scratch("queries", q_latent.count, turned.stop)
        ops.matmul(q_latent, self.q_b_proj.weight, both.columns(raw))
        ops.rotate_pairs(both.columns(raw), part.query_dim, part.nope_dim, angles)
        by_head = split(len(raw), heads)
        unrotated = picked(ops, both, (head[: part.nope_dim] for head in by_head), "unrotated")
        ops.matmul_by_group(unrotated, self._to_latent, heads, both.columns(turned))
        spans: list[range] = []
        for index, head in enumerate(by_head):
            spans += turned[index * part.kv_rank :][: part.kv_rank], head[part.nope_dim :]
        return picked(ops, both, spans, "latent queries")


class _TokenIndexer(Indexer):
    """It has a key for every token."""

    def __init__(self, reader: ShardReader, name: str, part: IndexerPart) -> None:
        super().__init__(reader, f"{name}.wq_b", f"{name}.weights_proj", part, rotated_from=0)
        self.wk = Linear(reader, f"{name}.wk")
        self._gain, self._bias = reader.floats(f"{name}.k_norm"), reader.bias(f"{name}.k_norm")

    def keys(self, ops: Ops, x: Rows, angles: Rows) -> Rows:
        keys = self.wk.into(ops, x, "index keys")
        ops.rms_norm(keys, self._gain, _INDEX_NORM_EPS, keys, bias=self._bias)
        ops.rotate_pairs(keys, keys.width, 0, angles)
        return keys
