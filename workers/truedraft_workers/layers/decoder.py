"""The causal language model of every family: an embedding, a stack of layers and an LM head.

A family's config says which kinds of layers the stack has. `forward` methods here and in the other
layers do not compute: they record ops, which a `ModelRunner` then replays for each pass.
"""

from collections.abc import Sequence
from functools import partial

import torch

from truedraft_workers.config.attention import (
    AttentionConfig,
    CompressedAttentionConfig,
    LatentAttentionConfig,
)
from truedraft_workers.config.drafter import LAST_OF_PAGES, LAST_STREAMS
from truedraft_workers.config.model import GatedStreams, Layer, MixerConfig, MoeConfig
from truedraft_workers.config.ngrams import NgramDeltaConfig
from truedraft_workers.config.sharding import side_by_side
from truedraft_workers.config.sparse_attention import SparseAttentionConfig
from truedraft_workers.layers.attention import Attention
from truedraft_workers.layers.batch import Batch
from truedraft_workers.layers.gated_streams import GatedResidual, StreamMixer
from truedraft_workers.layers.kv_cache import KvCache, LayerState
from truedraft_workers.layers.latent_attention import CompressedAttention, LatentAttention
from truedraft_workers.layers.linear import Vocabulary
from truedraft_workers.layers.mlp import DenseBesideExperts, GatedMlp, Moe
from truedraft_workers.layers.narrowed_batch import NarrowedBatch
from truedraft_workers.layers.ngrams import NgramDelta
from truedraft_workers.layers.norm import (
    HyperConnection,
    PreNorm,
    RmsNorm,
    SandwichNorm,
    ScaledResidual,
    StreamWeights,
    in_every_stream,
    mean_of_streams,
)
from truedraft_workers.layers.per_layer_inputs import PerLayerEmbedding, PerLayerInput
from truedraft_workers.layers.recurrent import Recurrent, recurrent_layer
from truedraft_workers.layers.sparse_attention import SparseAttention
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Rows

Mixer = Attention | Recurrent | LatentAttention | CompressedAttention


class DecoderLayer:
    """A token mixer (attention or a recurrent layer), then an MLP or a mixture of experts."""

    def __init__(self, reader: ShardReader, name: str, layer: Layer) -> None:
        self.to_mixer, self.to_mlp = _connections(reader, name)
        self.mixer = _mixer(reader, f"{name}.{layer.mixer.name}", layer.mixer)
        self.mlp = (
            Moe(reader, f"{name}.mlp", layer.mlp)
            if isinstance(layer.mlp, MoeConfig)
            else GatedMlp(reader, f"{name}.mlp", layer.mlp)
        )
        self._caches = layer.kv_layer is None
        self.branches = None
        if layer.dense and isinstance(self.mlp, Moe):
            self.branches = DenseBesideExperts(reader, name, layer.dense, self.mlp)
        stack = reader.checkpoint.config.stack
        inputs = stack.per_layer_inputs
        self.own_input = PerLayerInput(reader, name, inputs) if inputs else None
        self.scalar = reader.tensor(f"{name}.layer_scalar").item() if stack.layer_scalars else 1.0

    def forward(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> None:
        """Updates the residual stream `x` in place."""
        self._mix(ops, x, batch, state)
        self.feed_forward(ops, x, batch)

    def forward_narrowing(
        self, ops: Ops, x: Rows, whole: Batch, narrowed: NarrowedBatch, state: LayerState
    ) -> Rows:
        """Caches what all rows of `x` leave behind, and returns the stream of the narrowed rows."""
        if isinstance(self.mixer, Recurrent):
            self._mix(ops, x, whole, state)
            x = narrowed.narrow(ops, x, "narrowed")
            self.feed_forward(ops, x, narrowed)
            return x
        if self._caches:  # `forward` stores the same bytes again for its own rows.
            normed = self.to_mixer.read(ops, Rows(x.tensor, narrowed.to_cache.rows))
            self.cache_only(ops, normed, narrowed.to_cache, state)
        x = narrowed.narrow(ops, x, "narrowed")
        self.forward(ops, x, narrowed, state)
        return x

    def finish(self, ops: Ops, x: Rows, own_input: Rows | None = None) -> None:
        """What Gemma 4 does after `forward`: it adds the layer's own input, and scales."""
        if self.own_input and own_input:
            self.own_input.add_to(ops, x, own_input)
        if self.scalar != 1:
            ops.soft_cap(x, self.scalar, None)

    def feed_forward(self, ops: Ops, x: Rows, batch: Batch) -> None:
        if self.branches:
            self.to_mlp.around(ops, x, partial(self.branches.forward, ops, batch, x))
        else:
            self.to_mlp.around(ops, x, partial(self.mlp.forward, ops, batch))

    def cache_only(self, ops: Ops, normed: Rows, batch: Batch, state: LayerState) -> None:
        """Stores what later rows attend to, for rows whose own outputs nothing reads."""
        assert not isinstance(self.mixer, Recurrent), "no drafter has recurrent layers"
        self.mixer.cache_only(ops, normed, batch, state)

    def _mix(self, ops: Ops, x: Rows, batch: Batch, state: LayerState) -> None:
        if isinstance(self.mixer, NgramDelta):
            self.mixer.add_ngrams(ops, x, batch, state)
        self.to_mixer.around(ops, x, partial(self.mixer.forward, ops, batch, state))


class FinalNorm:
    """Turns the residual streams into the LM head's input."""

    def __init__(self, reader: ShardReader, prefix: str = "") -> None:
        stack = reader.checkpoint.stack
        offset, streams = 0 if stack.plain_final_norm else None, stack.streams
        assert not isinstance(streams, GatedStreams)
        self.norm = RmsNorm.read(reader, f"{prefix}norm", offset=offset)
        self.hc_head = StreamWeights(reader, f"{prefix}hc_head", streams) if streams else None

    @property
    def gains(self) -> torch.Tensor:
        return self.norm.weight

    def collapse(self, ops: Ops, x: Rows) -> Rows:
        return self.hc_head.collapse(ops, x)[0] if self.hc_head else x

    def forward(self, ops: Ops, x: Rows) -> Rows:
        return self.norm.forward(ops, self.collapse(ops, x))


def final_norm(reader: ShardReader, prefix: str = "") -> FinalNorm | StreamMixer:
    if isinstance(streams := reader.checkpoint.stack.streams, GatedStreams):
        return StreamMixer(reader, f"{prefix}hyper_connection_mixer", streams)
    return FinalNorm(reader, prefix)


class Decoder:
    def __init__(self, reader: ShardReader) -> None:
        self.config = config = reader.checkpoint.config
        self.stack = config.stack
        self.embed_tokens = Vocabulary(reader, "model.embed_tokens")
        inputs = self.stack.per_layer_inputs
        self.per_layer = PerLayerEmbedding(reader, inputs) if inputs else None
        self.layers = [
            DecoderLayer(reader, f"model.layers.{index}", layer)
            for index, layer in enumerate(self.stack.layers)
        ]
        self.mixtures = [layer.mlp for layer in self.layers if isinstance(layer.mlp, Moe)]
        self.norm = final_norm(reader, "model.")
        tied = config.tie_word_embeddings
        self.lm_head = self.embed_tokens if tied else Vocabulary(reader, "lm_head")

    def embed(self, ops: Ops, batch: Batch) -> Rows:
        """Looks up the batch's tokens, and gives the rows that `forward` takes."""
        x = self.embed_tokens.embed(ops, batch.tokens, batch.rows, self.stack.embedding_multiplier)
        if self.stack.normed_embedding:
            RmsNorm.bare(self.config.hidden_size, self.config.rms_norm_eps).forward(ops, x, x)
        return x

    def forward(
        self, ops: Ops, embeddings: Rows, batch: Batch, cache: KvCache, taps: Sequence[int]
    ) -> tuple[Rows, Rows]:
        """Returns the logits of the batch's outputs, and the hidden states in `taps` side by side.

        State 0 is the embeddings, and state j is what j layers make of them. The embeddings may be
        overwritten.
        """
        hidden, streams = self.config.hidden_size, self.stack.stream_count
        widths = [hidden * (streams if each == LAST_STREAMS else 1) for each in taps]
        tapped, places = ops.allocate(batch.rows, sum(widths)), side_by_side(*widths, unit=1)

        def tap(index: int) -> None:
            for each, place in zip(taps, places, strict=True):
                if each == index:
                    self._tap(ops, x, index, tapped.columns(place))

        x = in_every_stream(ops, embeddings, streams)
        tap(0)
        inputs = self.per_layer.forward(ops, x, batch) if self.per_layer else None
        narrowed, first_narrow = None, self._layers_for_all_rows(taps)
        for index, layer in enumerate(self.layers):
            if index == first_narrow:
                narrowed = NarrowedBatch(batch, page_ends=LAST_OF_PAGES in taps)
                x = layer.forward_narrowing(ops, x, batch, narrowed, cache.layers[index])
                batch = narrowed
            else:
                layer.forward(ops, x, batch, cache.layers[index])
            own_input = inputs[index] if inputs else None
            if narrowed and own_input:
                own_input = narrowed.narrow(ops, own_input, "narrowed input")
            layer.finish(ops, x, own_input)
            tap(index + 1)
        tap(LAST_STREAMS)
        if LAST_OF_PAGES in taps:
            normed, out = self.norm.forward(ops, x), tapped.columns(places[-1])
            ops.select_rows(normed, narrowed.places if narrowed else None, out)
        logits = self.lm_head.logits(ops, self.norm.forward(ops, batch.select_outputs(ops, x)))
        if self.stack.logit_cap or self.stack.logit_multiplier != 1:
            own = logits.columns(self.lm_head.own)
            ops.soft_cap(own, self.stack.logit_multiplier, self.stack.logit_cap)
        return logits, tapped

    def advance(self, ops: Ops, rows: torch.Tensor, batch: Batch, cache: KvCache) -> None:
        """Takes recurrent states through some `rows` of the last pass, as laid out in `batch`."""
        for layer, state in zip(self.layers, cache.layers, strict=True):
            if isinstance(layer.mixer, Recurrent):
                layer.mixer.advance(ops, rows, batch, state)

    def count_active_experts(self) -> list[int]:
        """How many experts the last pass used, in each layer that has any."""
        return [each.count_active() for each in self.mixtures]

    def mean_active_experts(self) -> float:
        """The mean of those counts, or 0 for a dense model. It is quick enough for every round."""
        if not self.mixtures:
            return 0.0
        starts = torch.cat([each.starts for each in self.mixtures])
        return int((starts.diff() > 0).sum()) / len(self.mixtures)

    def _layers_for_all_rows(self, taps: Sequence[int]) -> int:
        """The layers before the last that caches anything, and all whose rows a drafter reads."""
        if LAST_STREAMS in taps:
            return len(self.layers)
        layers = enumerate(self.stack.layers)
        return max((*taps, *(index for index, layer in layers if layer.kv_layer is None)))

    def _tap(self, ops: Ops, x: Rows, index: int, out: Rows) -> None:
        if x.width > out.width:
            mean_of_streams(ops, x, self.stack.stream_count, out)
        else:
            # Drafters are trained on transformers' states, whose last one is normed.
            ops.select_rows(
                self.norm.forward(ops, x) if index == len(self.layers) else x, None, out
            )


def _mixer(reader: ShardReader, name: str, config: MixerConfig) -> Mixer:
    match config:
        case SparseAttentionConfig(dense=False):
            return SparseAttention(reader, name, config)
        case NgramDeltaConfig():
            return NgramDelta(reader, name, config)
        case AttentionConfig():
            return Attention(reader, name, config)
        case LatentAttentionConfig():
            return LatentAttention(reader, name, config)
        case CompressedAttentionConfig():
            return CompressedAttention(reader, name, config)
    return recurrent_layer(reader, name, config)


def _connections(reader: ShardReader, name: str) -> tuple[PreNorm, PreNorm]:
    stack = reader.checkpoint.config.stack

    def norm(module: str, eps: float | None = None) -> RmsNorm:
        return RmsNorm.read(reader, f"{name}.{module}_layernorm", eps=eps)

    if eps := stack.post_norm_eps:
        return (
            SandwichNorm(norm("input"), norm("post_attention", eps)),
            SandwichNorm(norm("pre_feedforward"), norm("post_feedforward", eps)),
        )
    if isinstance(streams := stack.streams, GatedStreams):
        return (
            GatedResidual(reader, f"{name}.attn_hyper_connection", streams),
            GatedResidual(reader, f"{name}.mlp_hyper_connection", streams),
        )
    if streams:
        return (
            HyperConnection(norm("input"), StreamWeights(reader, f"{name}.attn_hc", streams)),
            HyperConnection(
                norm("post_attention"), StreamWeights(reader, f"{name}.ffn_hc", streams)
            ),
        )
    if (gain := stack.residual_multiplier) != 1:
        return ScaledResidual(norm("input"), gain), ScaledResidual(norm("post_attention"), gain)
    return PreNorm(norm("input")), PreNorm(norm("post_attention"))
