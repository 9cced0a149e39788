"""Embeddings of hashed n-grams, which a recurrent layer adds to the streams before it reads them.

The table is split among the ranks by id, as the vocabulary is. Every rank convolves all channels.
"""

import math

import torch

from truedraft_workers.config.ngrams import HASH_CONSTANTS, TABLE, NgramConfig, NgramDeltaConfig
from truedraft_workers.config.sharding import PANEL_COLUMNS, split, split_columns
from truedraft_workers.layers.batch import Batch
from truedraft_workers.layers.gated_streams import StreamNorm
from truedraft_workers.layers.kv_cache import LayerState
from truedraft_workers.layers.linear import Linear
from truedraft_workers.layers.recurrent import GatedDelta
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Count, NgramHashing, Rows
from truedraft_workers.quantization.packed import MatrixShard, PackedMatrix, pack
from truedraft_workers.utils.arena import Arena
from truedraft_workers.utils.startup import SetupError


class NgramEmbedding:
    def __init__(self, reader: ShardReader, name: str, config: NgramConfig) -> None:
        self.config = config
        # Each part starts on a new panel, and the ids skip the padding.
        stride = -(-config.part_ids // PANEL_COLUMNS) * PANEL_COLUMNS
        constants = _hash_constants(reader, name, config)
        self._hashing = NgramHashing(*constants, config.end_token, config.part_ids, stride)
        last, rest = divmod(config.ids - 1, config.part_ids)
        self._own = own = split_columns(last * stride + rest + 1, reader.ranks)[reader.index]
        parts = [f"{name}.{TABLE}.shard_{index}" for index in range(last + 1)]
        slices = [
            (part, range(reader.outputs_of(part))[max(own.start - at, 0) : max(own.stop - at, 0)])
            for part, at in zip(parts, range(0, len(parts) * stride, stride), strict=True)
        ]
        self.table = reader.matrix(slices, precise=True, share=0)

    def forward(self, ops: Ops, batch: Batch, state: LayerState) -> Rows:
        config, count, layout = self.config, batch.rows, batch.layout
        ids = ops.hash_ngrams(batch.tokens, count, layout, state.rows["tokens"], self._hashing)
        copies = ops.scratch("embedded", count, ops.comm.size * config.width)
        places = split(copies.width, ops.comm.size)
        own = copies.columns(places[ops.comm.index])
        for head, columns in zip(ids, split(config.width, config.lookups), strict=True):
            ops.embed(head, self.table, self._own, 1.0, own.columns(columns))
        ops.all_gather(copies, places)
        embedded = ops.scratch("n-grams", count, config.width)
        ops.merge_owned(copies, embedded)
        return embedded


class NgramDelta(GatedDelta):
    def __init__(self, reader: ShardReader, name: str, config: NgramDeltaConfig) -> None:
        super().__init__(reader, name, config)
        self._ngrams, name = config.ngrams, f"{name}.ple"
        self.embedding = NgramEmbedding(reader, name, config.ngrams)
        self.key_proj = Linear(reader, f"{name}.key_proj")
        self.value_proj = Linear(reader, f"{name}.value_proj")
        self.norm_key, self.norm_query, self.norm_conv = (
            StreamNorm(reader, f"{name}.norm_{kind}") for kind in ("key", "query", "conv")
        )
        self._stream_sums = _stream_sums(config.ngrams)
        filters = reader.floats(f"{name}.conv1d")[:, 0].T
        self._dilated = filters.new_zeros(config.ngrams.span, filters.shape[1])
        self._dilated[:: config.ngrams.longest] = filters

    def add_ngrams(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> None:
        """Each stream takes as much of the n-grams' value as it agrees with its key."""
        embedded, streams = self.embedding.forward(ops, batch, state), self._ngrams.streams
        keys = self.key_proj.into(ops, embedded, "n-gram streams")
        self.norm_key.forward(ops, keys, keys)
        ops.gate(keys, self.norm_query.forward(ops, x), keys, "identity")
        gates = ops.scratch("stream weights", x.count, streams)
        ops.matmul(keys, self._stream_sums, gates)
        ops.activate(gates, gates, "signed_sqrt")
        ops.activate(gates, gates, "sigmoid")
        gated = ops.scratch("n-gram streams", x.count, x.width)
        ops.blend_streams(self.value_proj.into(ops, embedded, "update"), 1, gates, gated)
        ops.activate(gated, x, "identity", "add")
        normed = self.norm_conv.forward(ops, gated, self._unfiltered(ops, x.count))
        ops.activate(self._convolve(ops, normed, batch, state), x, "identity", "add")

    def advance(self, ops: Ops, rows: torch.Tensor, batch: Batch, state: LayerState) -> None:
        super().advance(ops, rows, batch, state)
        unfiltered = self._unfiltered(ops, batch.rows)
        kept = ops.scratch("kept n-grams", batch.rows, unfiltered.width)
        ops.select_rows(unfiltered, rows, kept)
        self._convolve(ops, kept, batch, state)

    def _unfiltered(self, ops: Ops, count: Count) -> Rows:
        return ops.scratch(f"n-grams of {self._name}", count, self._dilated.shape[1])

    def _convolve(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> Rows:
        out, pool = ops.scratch("n-gram streams", x.count, x.width), state.states["n-gram history"]
        ops.convolve_history(x, self._dilated, batch.layout, batch.slots, pool, out)
        return out


def _hash_constants(
    reader: ShardReader, name: str, config: NgramConfig
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    multipliers, sizes, offsets = (
        map(torch.tensor, config.constants)
        if config.constants
        else (reader.tensor(f"{name}.{each}") for each in HASH_CONSTANTS)
    )
    ranges = zip(offsets.tolist(), sizes.tolist(), strict=True)
    if not all(0 <= offset < offset + size <= config.ids for offset, size in ranges):
        raise SetupError(f"the n-gram heads of {name} reach outside its table of {config.ids} ids")
    last_token = max(reader.checkpoint.config.vocab_size - 1, config.end_token)
    if not all(0 <= each * last_token < 1 << 63 for each in multipliers.tolist()):
        raise SetupError(f"the n-gram multipliers of {name} are negative, or overflow 64 bits")
    return multipliers, sizes, offsets


def _stream_sums(config: NgramConfig) -> PackedMatrix:
    """Sums each stream's columns, and divides by the square root of their number."""
    scale = torch.eye(config.streams, dtype=torch.float32) / math.sqrt(config.hidden)
    sums = scale.repeat_interleave(config.hidden, 1)
    shard = MatrixShard(range(len(sums)), sums.shape[1], sums.dtype, lambda rows: sums[rows])
    return pack([shard], Arena())
