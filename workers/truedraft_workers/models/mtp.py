"""A multi-token prediction head: one more of the target's own layers, for the token after next.

Families differ in the names of its tensors, which the checkpoint has already mapped, and in its
parts, which its config lists.
"""

from truedraft_workers.batch import Batch
from truedraft_workers.checkpoint.drafter_types import MtpConfig
from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.kv_cache import KvCache
from truedraft_workers.layers.decoder import DecoderLayer, FinalNorm
from truedraft_workers.layers.linear import Linear, Vocabulary
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.layers.reduced import load_head
from truedraft_workers.layers.residual import in_every_stream
from truedraft_workers.models.decoder import Decoder
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.operands import Rows
from truedraft_workers.sharding import split


class Mtp:
    def __init__(self, reader: ShardReader, mtp: MtpConfig, target: Decoder) -> None:
        self.stack = reader.checkpoint.stack
        self._whole_streams = mtp.whole_streams
        own_embedding = mtp.vocabulary.embedding
        self.embed_tokens = (
            Vocabulary(reader, "embed_tokens") if own_embedding else target.embed_tokens
        )
        self.enorm = RmsNorm.read(reader, "enorm")
        self.hnorm = RmsNorm.read(reader, "hnorm")
        if mtp.whole_streams:
            self.e_proj, self.h_proj = Linear(reader, "e_proj"), Linear(reader, "h_proj")
        else:
            self.eh_proj = Linear(reader, "eh_proj")
        self.layer = DecoderLayer(reader, "layers.0", self.stack.layers[0])
        self.norm = FinalNorm(reader)
        self.lm_head = load_head(reader, mtp.vocabulary, target.lm_head)

    def states_of(self, ops: Ops, tapped: Rows) -> Rows:
        return tapped

    def cache_only(self, ops: Ops, states: Rows, batch: Batch, cache: KvCache) -> None:
        normed = self.layer.to_mixer.read(ops, self._combine(ops, states, batch))
        self.layer.cache_only(ops, normed, batch, cache.layers[0])

    def forward(self, ops: Ops, states: Rows, batch: Batch, cache: KvCache) -> tuple[Rows, Rows]:
        x = self._combine(ops, states, batch)
        self.layer.forward(ops, x, batch, cache.layers[0])
        normed = self.norm.forward(ops, x)
        return self.lm_head.logits(ops, normed), x if self._whole_streams else normed

    def _combine(self, ops: Ops, states: Rows, batch: Batch) -> Rows:
        embedded = self.embed_tokens.embed(ops, batch.tokens, batch.rows)
        if self._whole_streams:
            projected = self.e_proj.into(ops, self.enorm.forward(ops, embedded), "pair")
            x = in_every_stream(ops, projected, self.stack.stream_count)
            normed = self.hnorm.forward(ops, states)
            for stream in split(x.width, self.stack.stream_count):
                self.h_proj.forward(ops, normed.columns(stream), x.columns(stream), "add")
            return x
        pair = ops.scratch("pair", batch.rows, 2 * states.width)
        first, second = map(pair.columns, split(pair.width, 2))
        self.enorm.forward(ops, embedded, first)
        self.hnorm.forward(ops, states, second)
        return self.eh_proj.into(ops, pair, "residual")
