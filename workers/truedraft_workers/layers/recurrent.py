"""Gated DeltaNet layers, split by value head. A rank holds the key heads that its own read.

A pass stores the state after each sequence's committed rows, and drafts go on from a copy. The
accepted drafts then go through `advance`, with the projections that the pass left behind.
"""

import math

import torch

from truedraft_workers.config.recurrent import GatedDeltaConfig, RecurrentConfig
from truedraft_workers.config.sharding import columns_of, heads_read_by, side_by_side, split
from truedraft_workers.layers.batch import Batch
from truedraft_workers.layers.kv_cache import LayerState
from truedraft_workers.layers.linear import Linear, LocalLinear
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Count, DeltaInputs, Placement, Rows

_LENGTH_EPS = 1e-6


class GatedDelta:
    def __init__(self, reader: ShardReader, name: str, config: GatedDeltaConfig) -> None:
        self.config, self._name = config, name
        head_shards = split(config.value_heads, reader.ranks)
        self._heads = heads = head_shards[reader.index]
        self._shards = [columns_of(each, config.value_dim) for each in head_shards]
        q, v = (
            columns_of(heads_read_by(heads, config.group), config.key_dim),
            self._shards[reader.index],
        )
        keys = config.key_heads * config.key_dim
        spans = [
            range(at + own.start, at + own.stop) for at, own in ((0, q), (keys, q), (2 * keys, v))
        ]
        self.in_proj = [LocalLinear(reader, f"{name}.in_proj_qkv", span) for span in spans]
        self.in_proj += [
            LocalLinear(reader, f"{name}.in_proj_{kind}", heads, small=True) for kind in "ab"
        ]
        self._places = side_by_side(*(each.width for each in self.in_proj), unit=1)
        self.in_proj_z = LocalLinear(reader, f"{name}.in_proj_z", v)
        filters = torch.cat([reader.tensor(f"{name}.conv1d.weight", span) for span in spans])
        self._filters = filters[:, 0].T.contiguous()
        self._a_log = reader.tensor(f"{name}.A_log", heads)
        self._dt_bias = reader.tensor(f"{name}.dt_bias", heads)
        # These scale keys to unit length, and queries to a length of 1 / sqrt(size).
        size = config.key_dim
        self._q_norm = RmsNorm.bare(size, _LENGTH_EPS / size, 1 / size)
        self._k_norm = RmsNorm.bare(size, _LENGTH_EPS / size, 1 / math.sqrt(size))
        self.norm = RmsNorm.read(reader, f"{name}.norm", offset=0)
        self.out_proj = Linear(reader, f"{name}.out_proj")

    def forward(
        self, ops: Ops, batch: Batch, state: LayerState, x: Rows, out: Rows, epilogue: Placement
    ) -> None:
        mixed = ops.scratch("mixed", x.count, self._shards[-1].stop)
        if self._heads:
            own = mixed.columns(self._shards[ops.comm.index])
            projected = self._projected(ops, x.count)
            for linear, place in zip(self.in_proj, self._places, strict=True):
                ops.matmul(x, linear.weight, projected.columns(place))
            self._recur(ops, projected, batch, state, own)
            self.norm.forward(ops, own, own)
            ops.gate(own, self.in_proj_z.into(ops, x, "gates"), own, "silu")
        ops.all_gather(mixed, self._shards)
        self.out_proj.forward(ops, mixed, out, epilogue)

    def advance(self, ops: Ops, rows: torch.Tensor, batch: Batch, state: LayerState) -> None:
        """Advances the state through some `rows` of the last pass, as laid out in `batch`."""
        if self._heads:
            projected = self._projected(ops, batch.rows)
            kept = ops.scratch("kept projections", batch.rows, projected.width)
            ops.select_rows(projected, rows, kept)
            unread = ops.scratch("mixed", batch.rows, len(self._shards[ops.comm.index]))
            self._recur(ops, kept, batch, state, unread)

    def _projected(self, ops: Ops, count: Count) -> Rows:
        return ops.scratch(f"projections of {self._name}", count, self._places[-1].stop)

    def _recur(self, ops: Ops, projected: Rows, batch: Batch, state: LayerState, out: Rows) -> None:
        layout, slots = batch.layout, batch.slots
        raw = projected.columns(range(self._places[2].stop))
        filtered = ops.scratch("filtered", raw.count, raw.width)
        ops.convolve_history(raw, self._filters, layout, slots, state.states["history"], filtered)
        q, k, v = map(filtered.columns, self._places[:3])
        a, b = map(projected.columns, self._places[3:])
        self._q_norm.forward(ops, q, q)
        self._k_norm.forward(ops, k, k)
        head = self._a_log, self._dt_bias, self._heads, self.config.group
        ops.delta_rule(
            DeltaInputs(q, k, v, a, b), *head, layout, slots, state.states["matrices"], out
        )


Recurrent = GatedDelta


def recurrent_layer(reader: ShardReader, name: str, config: RecurrentConfig) -> Recurrent:
    return GatedDelta(reader, name, config)
