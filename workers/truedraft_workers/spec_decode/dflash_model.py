"""The DFlash network: a few layers that fill in a block of masked tokens in one pass.

Its context is not tokens but the target's hidden states. It borrows the target's embedding and LM
head unless it brings its own. DSpark and DFlash2 are the same network, with small heads that finish
a row of the block once the token before it is known.
"""

from collections.abc import Sequence
from functools import partial

import torch

from truedraft_workers.config.drafter import DFlashConfig
from truedraft_workers.config.model import Layer
from truedraft_workers.config.sharding import split
from truedraft_workers.layers.batch import Batch
from truedraft_workers.layers.decoder import Decoder, DecoderLayer, FinalNorm
from truedraft_workers.layers.kv_cache import KvCache, LayerState
from truedraft_workers.layers.linear import (
    Linear,
    PreciseLinear,
    ReducedHead,
    Vocabulary,
    load_embedding,
    load_head,
)
from truedraft_workers.layers.norm import RmsNorm, Sublayer, in_every_stream
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Layout, LogitsTable, Rows
from truedraft_workers.quantization.packed import MatrixShard, PackedMatrix, pack
from truedraft_workers.utils.arena import Arena


class MarkovHead:
    """DSpark's low-rank bigram bias, split as the LM head's outputs are."""

    def __init__(self, reader: ShardReader) -> None:
        self.markov_w1 = Vocabulary(reader, "markov_head.markov_w1")
        self.markov_w2 = Vocabulary(reader, "markov_head.markov_w2")

    def add_bias(self, ops: Ops, previous: torch.Tensor, logits: Rows) -> Rows:
        """Returns its embeddings of the previous tokens."""
        embedded = self.markov_w1.embed(ops, previous, logits.count)
        ops.matmul(embedded, self.markov_w2.weight, logits.columns(self.markov_w2.own), "add")
        return embedded


class ConfidenceHead:
    """DSpark's estimate of whether a draft token will be accepted."""

    def __init__(self, reader: ShardReader) -> None:
        self.proj = PreciseLinear(reader, "confidence_head.proj")

    def forward(self, ops: Ops, *features: Rows) -> Rows:
        """Each row's logit of being accepted."""
        count, start = features[0].count, 0
        joined = ops.allocate(count, self.proj.weight.depth)
        for feature in features:
            ops.select_rows(feature, None, joined.columns(range(start, start + feature.width)))
            start += feature.width
        logit = ops.allocate(count, 1)
        self.proj.forward(ops, joined, logit)
        return logit


class CandidateSelector:
    """DFlash2's head, which scores a row's best few tokens again and rules out the rest."""

    def __init__(self, reader: ShardReader) -> None:
        self.hidden_projection = Linear(reader, "candidate_selector.hidden_projection")
        self.predecessor_codebook = Vocabulary(reader, "candidate_selector.predecessor_codebook")
        self.successor_codebook = Vocabulary(reader, "candidate_selector.successor_codebook")

    def rescore(
        self,
        ops: Ops,
        states: Rows,
        previous: torch.Tensor,
        candidates: LogitsTable,
        logits: Rows,
    ) -> None:
        """Takes whole rows, of which `candidates` keep a few. Finishes this rank's columns."""
        kept = ops.allocate(logits.count, logits.width)
        projected = ops.allocate(logits.count, self.hidden_projection.width)
        ops.process_logits(logits, candidates, kept)
        self.hidden_projection.forward(ops, states, projected)
        embedded = self.predecessor_codebook.embed(ops, previous, logits.count)
        table, own = self.successor_codebook.weight, self.successor_codebook.own
        ops.rescore(kept.columns(own), embedded, projected, table, logits.columns(own))


class DynamicConvolution:
    """Two filters, whose weights are a fixed part plus one projected from the sublayer's input."""

    def __init__(self, reader: ShardReader, name: str) -> None:
        self._before, self._after = reader.floats(f"{name}.base_kernel").contiguous()
        self.kernel_projection = Linear(reader, f"{name}.kernel_projection")

    def around(self, ops: Ops, sublayer: Sublayer, x: Rows, layout: Layout, residual: Rows) -> None:
        dynamic = ops.scratch("dynamic kernels", x.count, self.kernel_projection.width)
        before, after = map(dynamic.columns, split(dynamic.width, 2))
        filtered = ops.scratch("filtered", x.count, x.width)
        unfiltered = ops.scratch("unfiltered", x.count, x.width)
        self.kernel_projection.forward(ops, x, dynamic)
        ops.convolve(x, self._before, before, layout, filtered)
        sublayer(filtered, unfiltered, "store")
        ops.convolve(unfiltered, self._after, after, layout, residual, "add")


class ConvolvedLayer(DecoderLayer):
    """DFlash2's layer, which convolves each sublayer's input and output along the block."""

    def __init__(self, reader: ShardReader, name: str, layer: Layer) -> None:
        super().__init__(reader, name, layer)
        self.attention_conv = DynamicConvolution(reader, f"{name}.attention_conv")
        self.mlp_conv = DynamicConvolution(reader, f"{name}.mlp_conv")

    def forward(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> None:
        attend = partial(self.mixer.forward, ops, batch, state)
        mlp = partial(self.mlp.forward, ops, batch)
        self.attention_conv.around(ops, attend, self.to_mixer.read(ops, x), batch.layout, x)
        self.mlp_conv.around(ops, mlp, self.to_mlp.read(ops, x), batch.layout, x)


class DFlash:
    def __init__(self, reader: ShardReader, dflash: DFlashConfig, target: Decoder) -> None:
        self.stack = reader.checkpoint.stack
        self.dflash = dflash
        self.embed_tokens = load_embedding(reader, dflash.vocabulary, target.embed_tokens)
        self._embedding_scale = dflash.embedding_scale(target.config.table_scale)
        self.mask_embedding = _one_row(reader, "mask_embedding") if dflash.mask_embedding else None
        # An id past the table embeds as zeros, which leaves room for the mask's own vector.
        self.mask_token = self.embed_tokens.width if self.mask_embedding else dflash.mask_token_id
        self.fc = Linear(reader, "fc")
        self.hidden_norm = RmsNorm.read(reader, "hidden_norm")
        kind = ConvolvedLayer if dflash.convolution else DecoderLayer
        self.layers = [
            kind(reader, f"layers.{index}", layer) for index, layer in enumerate(self.stack.layers)
        ]
        self.norm = FinalNorm(reader)
        self._logit_scaling = dflash.output_multiplier, dflash.final_logit_softcapping
        if self._logit_scaling == (1, None) and not dflash.vocabulary.head:
            # The target's head gives its logits only through the target's scaling.
            self._logit_scaling = target.stack.logit_multiplier, target.stack.logit_cap
        self.lm_head = head = load_head(reader, dflash.vocabulary, target.lm_head)
        self.stored_head = head.stored if isinstance(head, ReducedHead) else head
        self.markov_head = MarkovHead(reader) if dflash.markov_rank else None
        self.confidence_head = ConfidenceHead(reader) if dflash.confidence_head else None
        self.candidate_selector = CandidateSelector(reader) if dflash.selector else None

    @property
    def has_row_heads(self) -> bool:
        return any((self.markov_head, self.confidence_head, self.candidate_selector))

    def add_context(self, ops: Ops, tapped: Rows, batch: Batch, cache: KvCache) -> None:
        """Every layer reads the same context, without its own input norm."""
        fused = ops.scratch("residual", tapped.count, self.fc.width)
        self.fc.forward(ops, tapped, fused)
        context = self.hidden_norm.forward(ops, fused)
        for layer, state in zip(self.layers, cache.layers, strict=True):
            layer.cache_only(ops, context, batch, state)

    def forward(self, ops: Ops, batch: Batch, cache: KvCache) -> tuple[Rows, Rows]:
        """The outputs' logits, in the columns of `stored_head`, and what the row heads read."""
        x = in_every_stream(ops, self._embed(ops, batch), self.stack.stream_count)
        for layer, state in zip(self.layers, cache.layers, strict=True):
            layer.forward(ops, x, batch, state)
        last = self.norm.collapse(ops, batch.select_outputs(ops, x))
        normed = self.norm.norm.forward(ops, last)
        states = ops.allocate(batch.outputs, last.width)
        ops.select_rows(last if self.dflash.raw_confidence else normed, None, states)
        logits = self.stored_head.logits(ops, normed)
        ops.soft_cap(logits.columns(self.stored_head.own), *self._logit_scaling)
        return logits, states

    def under_target_ids(self, ops: Ops, logits: Rows) -> Rows:
        return (
            self.lm_head.scatter(ops, logits) if isinstance(self.lm_head, ReducedHead) else logits
        )

    def finish_rows(
        self,
        ops: Ops,
        logits: Rows,
        states: Rows,
        previous: torch.Tensor,
        candidates: LogitsTable,
    ) -> tuple[Rows, Sequence[range], Rows | None]:
        """Takes copies of some of the outputs of `forward`, and the token before each.

        Returns the logits under the target's ids, each rank's columns of them, and the confidence
        head's logits.
        """
        features = [states]
        if self.markov_head:
            embedded = self.markov_head.add_bias(ops, previous, logits)
            if self.dflash.confidence_reads_markov:
                features.append(embedded)
        acceptance = self.confidence_head.forward(ops, *features) if self.confidence_head else None
        logits, shards = self.under_target_ids(ops, logits), self.lm_head.shards
        if selector := self.candidate_selector:
            ops.all_gather(logits, shards)
            selector.rescore(ops, states, previous, candidates, logits)
            shards = selector.successor_codebook.shards
        return logits, shards, acceptance

    def _embed(self, ops: Ops, batch: Batch) -> Rows:
        scale = self._embedding_scale
        x = self.embed_tokens.embed(ops, batch.tokens, batch.rows, scale)
        if self.mask_embedding:
            both = ops.scratch("token or mask", batch.rows, 2 * x.width)
            tokens, masks = map(both.columns, split(both.width, 2))
            ops.select_rows(x, None, tokens)
            ids = range(self.mask_token, self.mask_token + 1)
            ops.embed(batch.tokens, self.mask_embedding, ids, scale, masks)
            ops.merge_owned(both, x)
        return x


def _one_row(reader: ShardReader, name: str) -> PackedMatrix:
    row = reader.floats(name)
    return pack([MatrixShard(range(1), len(row), row.dtype, lambda _: row[None])], Arena())
