"""A causal language model of any family: an embedding, a stack of layers and an LM head."""

from collections.abc import Sequence

import torch

from truedraft_workers.batch import Batch
from truedraft_workers.checkpoint.drafter_types import LAST_STREAMS
from truedraft_workers.checkpoint.reader import ShardReader
from truedraft_workers.kv_cache import KvCache
from truedraft_workers.layers.decoder import DecoderLayer, FinalNorm
from truedraft_workers.layers.delta import GatedDelta
from truedraft_workers.layers.linear import Vocabulary
from truedraft_workers.layers.mlp import Mixture
from truedraft_workers.layers.norm import RmsNorm
from truedraft_workers.layers.residual import in_every_stream, mean_of_streams
from truedraft_workers.ops.backends import Ops
from truedraft_workers.ops.operands import Rows
from truedraft_workers.sharding import side_by_side


class Decoder:
    def __init__(self, reader: ShardReader) -> None:
        self.config = config = reader.checkpoint.config
        self.stack = config.stack
        self.embed_tokens = Vocabulary(reader, "model.embed_tokens")
        self.layers = [
            DecoderLayer(reader, f"model.layers.{index}", layer)
            for index, layer in enumerate(self.stack.layers)
        ]
        self.norm = FinalNorm(reader, "model.")
        tied = config.tie_word_embeddings
        self.lm_head = self.embed_tokens if tied else Vocabulary(reader, "lm_head")

    def forward(
        self, ops: Ops, batch: Batch, cache: KvCache, taps: Sequence[int]
    ) -> tuple[Rows, Rows]:
        """The logits of the batch's outputs, and the tapped states side by side.

        State 0 is the embedding, and state j is what j layers make of it.
        """
        hidden, streams = self.config.hidden_size, self.stack.stream_count
        widths = [hidden * (streams if each == LAST_STREAMS else 1) for each in taps]
        tapped, places = ops.allocate(batch.rows, sum(widths)), side_by_side(*widths, unit=1)

        def tap(index: int) -> None:
            for each, place in zip(taps, places, strict=True):
                if each == index:
                    self._tap(ops, x, index, tapped.columns(place))

        x = self.embed_tokens.embed(ops, batch.tokens, batch.rows)
        if self.stack.normed_embedding:
            RmsNorm.bare(hidden, self.config.rms_norm_eps).forward(ops, x, x)
        x = in_every_stream(ops, x, streams)
        tap(0)
        for index, layer in enumerate(self.layers):
            layer.forward(ops, x, batch, cache.layers[index])
            tap(index + 1)
        tap(LAST_STREAMS)
        logits = self.lm_head.logits(ops, self.norm.forward(ops, batch.select_outputs(ops, x)))
        if self.stack.logit_cap or self.stack.logit_multiplier != 1:
            own = logits.columns(self.lm_head.own)
            ops.soft_cap(own, self.stack.logit_multiplier, self.stack.logit_cap)
        return logits, tapped

    def advance(self, ops: Ops, rows: torch.Tensor, batch: Batch, cache: KvCache) -> None:
        """Takes recurrent states through some `rows` of the last pass, laid out anew in `batch`."""
        for layer, state in zip(self.layers, cache.layers, strict=True):
            if isinstance(layer.mixer, GatedDelta):
                layer.mixer.advance(ops, rows, batch, state)

    def count_woken_experts(self) -> list[int]:
        """In the last pass, for each layer that has any."""
        return [each.mlp.count_woken() for each in self.layers if isinstance(each.mlp, Mixture)]

    def _tap(self, ops: Ops, x: Rows, index: int, out: Rows) -> None:
        if x.width > out.width:
            mean_of_streams(ops, x, self.stack.stream_count, out)
        else:
            # Drafters are trained on transformers' states, whose last one is normed.
            ops.select_rows(
                self.norm.forward(ops, x) if index == len(self.layers) else x, None, out
            )
