"""Grouped-query attention, split by query head. A rank holds the KV heads that its own read."""

import math

from truedraft_workers._native import MAX_HEAD_DIM
from truedraft_workers.batch import Batch
from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.errors import SetupError
from truedraft_workers.kv_cache import LayerState
from truedraft_workers.layers.linear import Linear, LocalLinear, picked
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.layers.rope import angles_of
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.operands import HeadNorms, Rows
from truedraft_workers.ops.recorder import Placement
from truedraft_workers.parts.attention import AttentionPart
from truedraft_workers.sharding import columns_of, heads_read_by, side_by_side, split


class Attention:
    def __init__(self, reader: ShardReader, name: str, part: AttentionPart) -> None:
        size = part.head_dim
        if size > MAX_HEAD_DIM:
            raise SetupError(f"head_dim {size} is above the largest supported, {MAX_HEAD_DIM}")
        self.part = part
        head_shards = split(part.heads, reader.ranks)
        self._heads = heads = head_shards[reader.index]
        self._shards = [columns_of(each, size) for each in head_shards]
        q = columns_of(heads, 2 * size if part.gate == "in_q_proj" else size)
        kv = columns_of(heads_read_by(heads, part.group), size)
        self.qkv_proj = reader.matrix(
            [(f"{name}.q_proj", q), (f"{name}.k_proj", kv), (f"{name}.v_proj", kv)]
        )
        self._q, self._k, self._v = side_by_side(len(q), len(kv), len(kv))
        self._norms = _head_norms(reader, name, part)
        self.gate_proj = (
            LocalLinear(reader, f"{name}.gate_proj", q) if part.gate == "gate_proj" else None
        )
        self.o_proj = Linear(reader, f"{name}.o_proj")

    def forward(
        self, ops: Ops, x: Rows, batch: Batch, state: LayerState, out: Rows, epilogue: Placement
    ) -> None:
        part, cache = self.part, state.kv["kv"]
        qkv = ops.scratch("qkv", x.count, self.qkv_proj.padded_outputs)
        mixed = ops.scratch("mixed", x.count, self._shards[-1].stop)
        own = mixed.columns(self._shards[ops.comm.index])
        ops.matmul(x, self.qkv_proj, qkv)
        q, gates = self._queries_and_gates(ops, x, qkv.columns(self._q))
        self._cache(ops, q, qkv, batch, state)
        scale = 1 / math.sqrt(part.head_dim)
        ops.attention(q, batch.layout, cache, self._heads, part.group, scale, own, part.window)
        if gates:
            ops.gate(own, gates, own)
        ops.all_gather(mixed, self._shards)
        self.o_proj.forward(ops, mixed, out, epilogue)

    def cache_only(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> None:
        """Stores the keys and values of rows that ask no queries."""
        qkv = ops.scratch("qkv", x.count, self.qkv_proj.padded_outputs)
        kv = range(self._k.start, self._v.stop)
        ops.matmul(x, self.qkv_proj.outputs(kv), qkv.columns(kv))
        self._cache(ops, qkv.columns(range(0)), qkv, batch, state)

    def _cache(self, ops: Ops, q: Rows, qkv: Rows, batch: Batch, state: LayerState) -> None:
        k, v = qkv.columns(self._k), qkv.columns(self._v)
        angles = angles_of(ops, batch, self.part.rotary)
        ops.rope_and_cache(q, k, v, self._norms, angles, batch.layout, state.kv["kv"])

    def _queries_and_gates(self, ops: Ops, x: Rows, q: Rows) -> tuple[Rows, Rows | None]:
        if self.part.gate != "in_q_proj":
            return q, self.gate_proj.into(ops, x, "gates") if self.gate_proj else None
        size = self.part.head_dim
        halves = [range(start, start + size) for start in range(0, q.width, size)]
        return picked(ops, q, halves[::2], "queries"), picked(ops, q, halves[1::2], "gates")


def _head_norms(reader: ShardReader, name: str, part: AttentionPart) -> HeadNorms | None:
    eps = reader.checkpoint.config.rms_norm_eps
    if part.qk_norm == "none":
        return None
    if part.qk_norm == "bare":
        q, k = (RmsNorm.bare(part.head_dim, eps, scale) for scale in (part.query_scale, 1.0))
    else:
        q, k = (RmsNorm.read(reader, f"{name}.{kind}_norm") for kind in "qk")
    return HeadNorms(q.weight, k.weight, eps)
