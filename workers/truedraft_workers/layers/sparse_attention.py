"""Qwen's sparse attention (QSA). Every rank runs the whole indexer, so they all choose alike."""

import torch

from truedraft_workers.config.attention import DividedScaling, YarnScaling
from truedraft_workers.config.sharding import side_by_side
from truedraft_workers.config.sparse_attention import SparseAttentionConfig
from truedraft_workers.layers.attention import Attention, angles_of
from truedraft_workers.layers.batch import Batch
from truedraft_workers.layers.gated_streams import in_every_row
from truedraft_workers.layers.kv_cache import LayerState
from truedraft_workers.layers.linear import PreciseLinear
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import ChosenGroups, HeadNorms, KvPages, Rows


class SparseAttention(Attention):
    def __init__(self, reader: ShardReader, name: str, config: SparseAttentionConfig) -> None:
        super().__init__(reader, name, config)
        self._indexer, self._ratio, name = config.indexer, config.ratio, f"{name}.indexer"
        kinds = ("q", "k") if config.split_qk else ("index_qk",)
        self.projections = [PreciseLinear(reader, f"{name}.{kind}_proj") for kind in kinds]
        self.q_layernorm = RmsNorm.read(reader, f"{name}.q_layernorm")
        self.k_layernorm = RmsNorm.read(reader, f"{name}.k_layernorm")
        self._no_bias = torch.zeros(config.ratio, config.indexer.head_dim, dtype=torch.float32)

    def cache_only(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> None:
        super().cache_only(ops, x, batch, state)
        self._index(ops, x, batch, state)

    def _choose(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> ChosenGroups:
        """Constant factors of the scores are left out, since they change no choice."""
        indexer, q = self._indexer, self._index(ops, x, batch, state)
        self._rotate(ops, q, self.q_layernorm, batch, state)
        ones = in_every_row(ops, x.count, torch.ones(indexer.heads, dtype=torch.float32))
        keys, longest = state.entries["index"], batch.limits.context_length
        indices = ops.select_entries(q, ones, batch.layout, keys, indexer.chosen, longest)
        return ChosenGroups(indices, self._ratio)

    def _index(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> Rows:
        """Caches the key of each group that a row ends, and returns the rows' raw queries."""
        heads, size = self._indexer.heads, self._indexer.head_dim
        tokens, entries = state.rows["index tokens"], state.entries["index"]
        *outputs, gates = side_by_side(*(each.width for each in self.projections), size, unit=1)
        projected = ops.scratch("index projections", x.count, gates.stop)
        for linear, columns in zip(self.projections, outputs, strict=True):
            linear.forward(ops, x, projected.columns(columns))
        # Each key is followed by gates of zero, with which `compress` takes the mean.
        zeros = in_every_row(ops, x.count, self._no_bias[0])
        ops.select_rows(zeros, None, projected.columns(gates))
        ops.store_rows(projected.columns(range(heads * size, gates.stop)), batch.layout, tokens)
        key = ops.scratch("entry", x.count, size)
        ops.compress(tokens, batch.layout, self._no_bias, key)
        self._rotate(ops, key, self.k_layernorm, batch, state, back=self._ratio - 1)
        ops.store_rows(key, batch.layout, entries.in_place)
        ops.store_rows(key, batch.layout, entries.displaced)
        return projected.columns(range(heads * size))

    def _rotate(
        self, ops: Ops, x: Rows, norm: RmsNorm, batch: Batch, state: LayerState, back: int = 0
    ) -> None:
        """Norms and rotates the heads in place, as queries for a cache that has no heads."""
        scaling = self._rotary.scaling
        gain = scaling.attention_factor if isinstance(scaling, YarnScaling | DividedScaling) else 1
        angles, none = angles_of(ops, batch, self._rotary, back, gain), x.columns(range(0))
        cache = KvPages(state.kv["kv"].tensor[:, :0], self._indexer.head_dim)
        norms = HeadNorms(norm.weight, norm.weight, norm.eps)
        ops.rope_and_cache(x, none, none, norms, angles, batch.layout, cache)
