"""The EAGLE-3 network: one layer, whose attention reads a token's embedding beside a state."""

from truedraft_workers.batch import Batch
from truedraft_workers.checkpoint.drafter_types import Eagle3Config
from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.kv_cache import KvCache
from truedraft_workers.layers.decoder import DecoderLayer
from truedraft_workers.layers.linear import Linear, Vocabulary
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.layers.reduced import load_head
from truedraft_workers.models.decoder import Decoder
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.operands import Rows
from truedraft_workers.sharding import split


class Eagle3:
    def __init__(self, reader: ShardReader, eagle: Eagle3Config, target: Decoder) -> None:
        self.stack = reader.checkpoint.stack
        self.eagle = eagle
        own_embedding = eagle.vocabulary.embedding
        self.embed_tokens = (
            Vocabulary(reader, "embed_tokens") if own_embedding else target.embed_tokens
        )
        self.input_norm = RmsNorm.read(reader, "input_norm") if eagle.norm_before_fc else None
        normed_taps = range(eagle.tap_count if eagle.fc_norm else 0)
        self.fc_norm = [RmsNorm.read(reader, f"fc_norm.{tap}") for tap in normed_taps]
        self.fc = Linear(reader, "fc")
        self.hidden_norm = RmsNorm.read(reader, "layers.0.hidden_norm")
        self.layer = DecoderLayer(reader, "layers.0", self.stack.layers[0])
        self.norm = RmsNorm.read(reader, "norm")
        self.lm_head = load_head(reader, eagle.vocabulary, target.lm_head)

    def states_of(self, ops: Ops, tapped: Rows) -> Rows:
        if self.input_norm:
            tapped = self.input_norm.forward(ops, tapped)
        if self.fc_norm:
            normed = ops.scratch("normed taps", tapped.count, tapped.width)
            for norm, tap in zip(self.fc_norm, split(tapped.width, len(self.fc_norm)), strict=True):
                norm.forward(ops, tapped.columns(tap), normed.columns(tap))
            tapped = normed
        states = ops.scratch("residual", tapped.count, self.fc.width)
        self.fc.forward(ops, tapped, states)
        return states

    def cache_only(self, ops: Ops, states: Rows, batch: Batch, cache: KvCache) -> None:
        pair, _ = self._pair(ops, states, batch)
        self.layer.cache_only(ops, pair, batch, cache.layers[0])

    def forward(self, ops: Ops, states: Rows, batch: Batch, cache: KvCache) -> tuple[Rows, Rows]:
        layer = self.layer
        pair, normed_states = self._pair(ops, states, batch)
        x = ops.scratch("residual", batch.rows, states.width)
        ops.select_rows(normed_states if self.eagle.norm_before_residual else states, None, x)
        layer.mixer.forward(ops, pair, batch, cache.layers[0], x, "add")
        layer.feed_forward(ops, x, batch)
        normed = self.norm.forward(ops, x)
        return self.lm_head.logits(ops, normed), normed if self.eagle.norm_output else x

    def _pair(self, ops: Ops, states: Rows, batch: Batch) -> tuple[Rows, Rows]:
        """The normed embeddings beside the normed states, and that second half alone."""
        pair = ops.scratch("pair", batch.rows, 2 * states.width)
        first, second = map(pair.columns, split(pair.width, 2))
        embedded = self.embed_tokens.embed(ops, batch.tokens, batch.rows)
        self.layer.to_mixer.norm.forward(ops, embedded, first)
        self.hidden_norm.forward(ops, states, second)
        return pair, second
