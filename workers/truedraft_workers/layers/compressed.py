"""Attention over a window and compressed entries, split by head. Each rank has the whole cache."""

import math

from truedraft_workers._native import MAX_LATENT_DIM
from truedraft_workers.batch import Batch
from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.errors import SetupError
from truedraft_workers.kv_cache import LayerState
from truedraft_workers.layers.indexer import Indexer
from truedraft_workers.layers.linear import Linear, LocalLinear
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.layers.rope import angles_of
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.operands import Entries, RowPages, Rows
from truedraft_workers.ops.recorder import Placement
from truedraft_workers.parts.latent import CompressedPart, CompressorPart
from truedraft_workers.parts.positions import Rotary
from truedraft_workers.sharding import columns_of, split


class CompressedAttention:
    def __init__(self, reader: ShardReader, name: str, part: CompressedPart) -> None:
        size = part.head_dim
        if size > MAX_LATENT_DIM:
            raise SetupError(f"head_dim {size} is above the largest supported, {MAX_LATENT_DIM}")
        self.part = part
        head_shards = split(part.heads, reader.ranks)
        self._heads = head_shards[reader.index]
        self._shards = [columns_of(each, size) for each in head_shards]
        self.q_a_proj = Linear(reader, f"{name}.q_a_proj")
        self.q_a_norm = RmsNorm.read(reader, f"{name}.q_a_norm")
        self.q_b_proj = LocalLinear(reader, f"{name}.q_b_proj", self._shards[reader.index])
        self.q_b_norm = RmsNorm.bare(size, self.q_a_norm.eps)
        self.kv_proj = Linear(reader, f"{name}.kv_proj")
        self.kv_norm = RmsNorm.read(reader, f"{name}.kv_norm")
        self._sinks = reader.tensor(f"{name}.sinks", self._heads)
        self.output = _GroupedOutput(reader, name, part)
        self.compressors = {
            store: _Compressor(reader, f"{name}.{module}", each, part.rotary)
            for store, module, each in (
                ("compressed", "compressor", part.compressor),
                ("index", "compressor.indexer", part.index_compressor),
            )
            if each
        }
        self.indexer = None
        if indexer := part.indexer:
            module, rotated_from = f"{name}.compressor.indexer", indexer.head_dim - part.rotary.size
            names = f"{module}.q_b_proj", f"{module}.scorer.weights_proj"
            self.indexer = Indexer(reader, *names, indexer, rotated_from)

    def forward(
        self, ops: Ops, x: Rows, batch: Batch, state: LayerState, out: Rows, epilogue: Placement
    ) -> None:
        part, angles = self.part, angles_of(ops, batch, self.part.rotary)
        size, rotated_from = part.head_dim, part.head_dim - part.rotary.size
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
                window=part.window,
                sinks=self._sinks,
            )
            # The values were rotated, being the keys.
            ops.rotate_pairs(own, size, rotated_from, angles, backwards=True)
        ops.all_gather(mixed, self._shards)
        self.output.forward(ops, mixed, out, epilogue)

    def cache_only(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> None:
        kv = self.kv_proj.into(ops, x, "latent")
        _rotate_end(ops, self.kv_norm.forward(ops, kv, kv), angles_of(ops, batch, self.part.rotary))
        ops.store_rows(kv, batch.layout, state.rows["recent"])
        for store, compressor in self.compressors.items():
            compressor.add(ops, x, batch, state.rows[f"{store} tokens"], state.entries[store])


class _Compressor:
    def __init__(
        self, reader: ShardReader, name: str, part: CompressorPart, rotary: Rotary
    ) -> None:
        self.part, self._rotary = part, rotary
        self.projections = [Linear(reader, f"{name}.{kind}_proj") for kind in ("kv", "gate")]
        self._position_bias = reader.tensor(f"{name}.position_bias")
        self.kv_norm = RmsNorm.read(reader, f"{name}.kv_norm")

    def add(self, ops: Ops, x: Rows, batch: Batch, tokens: RowPages, entries: Entries) -> None:
        """Rows that end a group store its entry, which has the position of the group's first."""
        both = ops.scratch("compressor tokens", x.count, tokens.width)
        for linear, half in zip(self.projections, split(both.width, 2), strict=True):
            linear.forward(ops, x, both.columns(half))
        ops.store_rows(both, batch.layout, tokens)
        entry = ops.scratch("entry", x.count, self.part.width)
        ops.compress(tokens, batch.layout, self._position_bias, entry)
        angles = angles_of(ops, batch, self._rotary, back=self.part.ratio - 1)
        _rotate_end(ops, self.kv_norm.forward(ops, entry, entry), angles)
        ops.store_rows(entry, batch.layout, entries.in_place)
        ops.store_rows(entry, batch.layout, entries.displaced)


class _GroupedOutput:
    """Each group of heads goes to a low rank by itself, and from there all go to the output."""

    def __init__(self, reader: ShardReader, name: str, part: CompressedPart) -> None:
        group_shards = split(part.output_groups, reader.ranks)
        self._groups = groups = group_shards[reader.index]
        self._inputs = columns_of(groups, part.heads * part.head_dim // part.output_groups)
        self._shards = [columns_of(each, part.output_rank) for each in group_shards]
        if groups:
            rows = (columns_of(range(group, group + 1), part.output_rank) for group in groups)
            self.o_a_proj = reader.matrix([(f"{name}.o_a_proj", each) for each in rows])
        self.o_b_proj = Linear(reader, f"{name}.o_b_proj")

    def forward(self, ops: Ops, mixed: Rows, out: Rows, epilogue: Placement) -> None:
        low = ops.scratch("low rank", mixed.count, self._shards[-1].stop)
        if self._groups:
            own = low.columns(self._shards[ops.comm.index])
            ops.matmul_by_group(mixed.columns(self._inputs), self.o_a_proj, len(self._groups), own)
        ops.all_gather(low, self._shards)
        self.o_b_proj.forward(ops, low, out, epilogue)


def _rotate_end(ops: Ops, x: Rows, angles: Rows) -> None:
    ops.rotate_pairs(x, x.width, x.width - angles.width, angles)
