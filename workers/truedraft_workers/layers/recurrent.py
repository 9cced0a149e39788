"""The recurrent layers: Gated DeltaNet, and the gated short convolution.

A pass stores the state after each sequence's committed rows, and drafts go on from a copy. The
accepted drafts then go through `advance`, with the projections that the pass left behind.
"""

import math
from collections.abc import Sequence

import torch

from truedraft_workers.config.recurrent import GatedDeltaConfig, RecurrentConfig, ShortConvConfig
from truedraft_workers.config.sharding import (
    columns_of,
    heads_read_by,
    shifted,
    side_by_side,
    split,
    split_columns,
)
from truedraft_workers.layers.batch import Batch
from truedraft_workers.layers.kv_cache import LayerState
from truedraft_workers.layers.linear import Linear, LocalLinear
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Count, DeltaInputs, Placement, Rows

_LENGTH_EPS = 1e-6


class _Projections:
    """Some rows of several matrices, each of which fills a buffer of its own."""

    def __init__(
        self, reader: ShardReader, slices: Sequence[tuple[str, range]], *, small: bool = False
    ) -> None:
        self._linears = [LocalLinear(reader, *each, small=small) for each in slices]

    def forward(self, ops: Ops, x: Rows, outs: Sequence[Rows]) -> None:
        for linear, out in zip(self._linears, outs, strict=True):
            ops.matmul(x, linear.weight, out)


class _FusedProjections:
    """The same, where one matrix has all the projections of one key head after another."""

    def __init__(
        self,
        reader: ShardReader,
        name: str,
        parts: Sequence[tuple[int, range]],
        *,
        small: bool = False,
    ) -> None:
        """Each part is a projection's rows for one key head, and the rows of it that are wanted."""
        places = side_by_side(*(size for size, _ in parts), unit=1)
        key_heads, stride = heads_read_by(parts[0][1], parts[0][0]), places[-1].stop
        self._linear = LocalLinear(reader, name, columns_of(key_heads, stride), small=small)
        self._columns = []
        for (size, wanted), place in zip(parts, places, strict=True):
            rows = torch.arange(wanted.start, wanted.stop, dtype=torch.int32)
            self._columns.append((rows // size - key_heads.start) * stride + place[0] + rows % size)

    def forward(self, ops: Ops, x: Rows, outs: Sequence[Rows]) -> None:
        fused = self._linear.into(ops, x, "fused projections")
        for columns, out in zip(self._columns, outs, strict=True):
            ops.select_columns(fused, columns, out)


class GatedDelta:
    """Split by value head. A rank holds the key heads that its own read."""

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
        spans, in_proj = [q, shifted(q, keys), shifted(v, 2 * keys)], f"{name}.in_proj_"
        qkvz = [(config.key_dim, q)] * 2 + [(config.group * config.value_dim, v)] * 2
        self.in_proj_qkvz = (
            _FusedProjections(reader, f"{in_proj}qkvz", qkvz)
            if config.fused_qkvz
            else _Projections(reader, [*((f"{in_proj}qkv", s) for s in spans), (f"{in_proj}z", v)])
        )
        self.in_proj_ba = (
            _FusedProjections(reader, f"{in_proj}ba", [(config.group, heads)] * 2, small=True)
            if config.fused_ba
            else _Projections(reader, [(in_proj + kind, heads) for kind in "ba"], small=True)
        )
        self._places = side_by_side(*map(len, (q, q, v, heads, heads)), unit=1)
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
            q, k, v, a, b = map(projected.columns, self._places)
            z = ops.scratch("gates", x.count, own.width)
            self.in_proj_qkvz.forward(ops, x, (q, k, v, z))
            self.in_proj_ba.forward(ops, x, (b, a))
            self._recur(ops, projected, batch, state, own)
            self.norm.forward(ops, own, own)
            ops.gate(own, z, own, self.config.gate)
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


class ShortConv:
    """Split by column, since the convolution mixes none."""

    def __init__(self, reader: ShardReader, name: str, config: ShortConvConfig) -> None:
        self._name, self._shards = name, split_columns(config.channels, reader.ranks)
        self._own = own = self._shards[reader.index]
        thirds = [(f"{name}.in_proj", shifted(own, at * config.channels)) for at in range(3)]
        self.in_proj = reader.matrix(thirds)
        self._filters = reader.tensor(f"{name}.conv.weight", own)[:, 0].T.contiguous()
        self.out_proj = Linear(reader, f"{name}.out_proj")

    def forward(
        self, ops: Ops, batch: Batch, state: LayerState, x: Rows, out: Rows, epilogue: Placement
    ) -> None:
        mixed = ops.scratch("mixed", x.count, self._shards[-1].stop)
        if self._own:
            projected = ops.scratch("thirds", x.count, self.in_proj.padded_outputs)
            ops.matmul(x, self.in_proj, projected)
            before, after, values = map(projected.columns, side_by_side(*[len(self._own)] * 3))
            inputs, own = self._inputs(ops, x.count), mixed.columns(self._own)
            ops.gate(values, before, inputs, "identity")
            self._convolve(ops, inputs, batch, state, own)
            ops.gate(own, after, own, "identity")
        ops.all_gather(mixed, self._shards)
        self.out_proj.forward(ops, mixed, out, epilogue)

    def advance(self, ops: Ops, rows: torch.Tensor, batch: Batch, state: LayerState) -> None:
        """Advances the state through some `rows` of the last pass, as laid out in `batch`."""
        if self._own:
            kept = ops.scratch("kept projections", batch.rows, len(self._own))
            ops.select_rows(self._inputs(ops, batch.rows), rows, kept)
            self._convolve(ops, kept, batch, state, ops.scratch("mixed", batch.rows, kept.width))

    def _inputs(self, ops: Ops, count: Count) -> Rows:
        return ops.scratch(f"projections of {self._name}", count, len(self._own))

    def _convolve(self, ops: Ops, x: Rows, batch: Batch, state: LayerState, out: Rows) -> None:
        history = state.states["history"]
        ops.convolve_history(x, self._filters, batch.layout, batch.slots, history, out, silu=False)


Recurrent = GatedDelta | ShortConv


def recurrent_layer(reader: ShardReader, name: str, config: RecurrentConfig) -> Recurrent:
    if isinstance(config, ShortConvConfig):
        return ShortConv(reader, name, config)
    return GatedDelta(reader, name, config)
