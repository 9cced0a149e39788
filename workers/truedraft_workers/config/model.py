"""The decoder layers of a model, from its embedding to its LM head.

Fingerprints hash the names and defaults of the fields in this package, so those must not change.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from truedraft_workers.config.attention import (
    AttentionConfig,
    CompressedAttentionConfig,
    LatentAttentionConfig,
    Window,
)
from truedraft_workers.config.kv_cache import Footprint, KvDtype, KvFormat, StateStore, Store
from truedraft_workers.config.recurrent import RecurrentConfig
from truedraft_workers.config.sharding import Shapes, linear, norms, under

Dtype = Literal["auto", "float32"]
"""The choices of `--dtype`. With "auto", activations are rounded to bf16 for bf16 weights."""
Quantization = Literal["int8", "int4"]
"""The weight formats that `--quantize` can make while the model loads."""
ScoringFunction = Literal["softmax", "sigmoid", "sqrt_softplus"]
Activation = Literal["silu", "gelu", "gelu_tanh", "swiglu_oai"]
"""gpt-oss's "swiglu_oai" is gate * sigmoid(1.702 * gate) * (up + 1)."""

BY_TOKEN = "gate.tid2eid"
"""The tensor that lists each token id's experts, in a layer that routes by token."""
BRANCH_NORMS = (
    "post_feedforward_layernorm_1",
    "router_norm",
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_2",
)
"""With `Layer.dense`: after that MLP, before the router, and before and after the experts."""


def kv_format(dtype: Dtype, kv_dtype: KvDtype) -> KvFormat:
    return "int8" if kv_dtype == "int8" else "f32" if dtype == "float32" else "bf16"


@dataclass(frozen=True)
class MlpConfig:
    """A gated MLP: down(activation(gate(x)) * up(x))."""

    size: int
    bias: bool = False
    limit: float = math.inf
    """Clamps the gate projection from above, and the up projection on both sides."""
    fused: bool = False
    """`gate_up_proj` has the rows of `gate_proj`, then those of `up_proj`."""
    activation: Activation = "silu"

    @property
    def row_floats(self) -> int:
        return 2 * self.size

    def with_activation(self, activation: Activation) -> "MlpConfig":
        return replace(self, activation=activation)

    def shapes(self, hidden: int, vocab_size: int = 0) -> Shapes:
        down = linear("down_proj", hidden, self.size, self.bias)
        if self.fused:
            return linear("gate_up_proj", 2 * self.size, hidden, self.bias) | down
        gate = linear("gate_proj", self.size, hidden, self.bias)
        return gate | linear("up_proj", self.size, hidden, self.bias) | down


@dataclass(frozen=True)
class Router:
    experts: int
    chosen: int
    """`num_experts_per_tok`."""
    scoring: ScoringFunction = "softmax"
    normalized: bool = True
    """The chosen experts' weights sum to `scale`. Otherwise they are just multiplied by it."""
    scale: float = 1.0
    choice: Literal["by_score", "with_bias", "by_token"] = "by_score"
    groups: int = 1
    kept_groups: int = 1
    bias: bool = False
    """Whether its linear layer has one."""


@dataclass(frozen=True)
class MoeConfig:
    """A mixture of experts, perhaps with a shared expert that every token goes through."""

    router: Router
    expert: MlpConfig
    shared: MlpConfig | None = None
    shared_name: str = "shared_experts"
    gated_shared: bool = False
    """The shared expert's output is scaled by a sigmoid."""
    scaled_experts: bool = False
    """Each expert's output is multiplied by its entry of `per_expert_scale`."""

    def with_activation(self, activation: Activation) -> "MoeConfig":
        shared = self.shared.with_activation(activation) if self.shared else None
        return replace(self, expert=self.expert.with_activation(activation), shared=shared)

    def shapes(self, hidden: int, vocab_size: int) -> Shapes:
        router, expert = self.router, self.expert.shapes(hidden)
        shapes = linear("gate", router.experts, hidden, router.bias)
        if router.choice == "with_bias":
            shapes["gate.e_score_correction_bias"] = (router.experts,)
        if router.choice == "by_token":
            shapes[BY_TOKEN] = (vocab_size, router.chosen)
        if self.scaled_experts:
            shapes["per_expert_scale"] = (router.experts,)
        for index in range(router.experts):
            shapes |= under(f"experts.{index}", expert)
        if self.shared:
            shapes |= under(self.shared_name, self.shared.shapes(hidden))
        if self.gated_shared:
            shapes |= linear(f"{self.shared_name}_gate", 1, hidden)
        return shapes

    def row_floats_at(self, hidden: int) -> int:
        pair = self.expert.row_floats + 2 * hidden + 4
        shared = self.shared.row_floats + hidden if self.shared else 0
        return self.router.chosen * pair + self.router.experts + shared


MixerConfig = AttentionConfig | RecurrentConfig | LatentAttentionConfig | CompressedAttentionConfig


@dataclass(frozen=True)
class Layer:
    mixer: MixerConfig
    """The attention or recurrent sublayer."""
    mlp: MlpConfig | MoeConfig
    dense: MlpConfig | None = None
    """An MLP beside the experts. Each of the two has norms of its own, as has the router."""

    @property
    def kv_layer(self) -> int | None:
        return self.mixer.kv_layer if isinstance(self.mixer, AttentionConfig) else None

    def with_activation(self, activation: Activation) -> "Layer":
        dense = self.dense.with_activation(activation) if self.dense else None
        return replace(self, mlp=self.mlp.with_activation(activation), dense=dense)


@dataclass(frozen=True)
class PerLayerInputs:
    """A vector for each layer, made from a table of token ids and from the token's embedding."""

    vocab_size: int
    size: int
    activation: Activation = "silu"

    def shapes(self, hidden: int, layers: int) -> Shapes:
        shapes = linear("embed_tokens_per_layer", self.vocab_size, layers * self.size)
        shapes |= linear("per_layer_model_projection", layers * self.size, hidden)
        return shapes | norms(self.size, "per_layer_projection_norm")

    def layer_shapes(self, hidden: int) -> Shapes:
        shapes = linear("per_layer_input_gate", self.size, hidden)
        shapes |= linear("per_layer_projection", hidden, self.size)
        return shapes | norms(hidden, "post_per_layer_input_norm")


@dataclass(frozen=True)
class Streams:
    """Hyper-connections: residual streams that sublayers read, write and mix by learned weights."""

    count: int
    iterations: int
    eps: float

    def shapes(self, name: str, hidden: int, *, only_reads: bool = False) -> Shapes:
        weights = self.count if only_reads else (2 + self.count) * self.count
        small: Shapes = {"base": (weights,), "scale": (1 if only_reads else 3,)}
        return under(name, linear("fn", weights, self.count * hidden) | small)


@dataclass(frozen=True)
class GatedStreams:
    """Residual streams that are read through a gate of low rank. Its norms replace the layers'."""

    count: int
    rank: int

    def shapes(self, name: str, hidden: int, *, only_reads: bool = False) -> Shapes:
        width = self.count * hidden
        shapes = norms(width, "hc_norm") | linear("input_mix_weight_down", self.rank, width)
        shapes |= linear("input_mix_weight_up", width, self.rank)
        if not only_reads:
            shapes |= linear("block_inject_weight", self.count, width)
        return under(name, shapes)


@dataclass(frozen=True)
class Stack:
    layers: tuple[Layer, ...]
    head_layer: Layer | None = None
    """The layer of an MTP head, if it differs from the model's last layer."""
    norm_offset: float = 0.0
    """RMS norms multiply by this plus their weights."""
    plain_final_norm: bool = False
    """Whether the final norm goes without `norm_offset`."""
    post_norm_eps: float | None = None
    """If set, each sublayer's output is normed too."""
    normed_embedding: bool = False
    streams: Streams | GatedStreams | None = None
    logit_multiplier: float = 1.0
    logit_cap: float | None = None
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    """Multiplies each sublayer's output before it is added to the residual stream."""
    layer_scalars: bool = False
    """After each layer, the residual stream is multiplied by its `layer_scalar`."""
    per_layer_inputs: PerLayerInputs | None = None

    @property
    def stream_count(self) -> int:
        return self.streams.count if self.streams else 1

    @property
    def reach(self) -> int | None:
        """The furthest back that any store with a window is read, if there is one."""
        return max((each.reach for each in self._stores() if each.reach is not None), default=None)

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(store, StateStore) for store in self._stores())

    def footprint(self, form: KvFormat, rank: int = 0, ranks: int = 1) -> Footprint:
        return Footprint.of(self._stores(rank, ranks), form)

    def with_windows(self, windows: Iterable[Window]) -> "Stack":
        layers = []
        for layer, window in zip(self.layers, windows, strict=True):
            assert not isinstance(layer.mixer, RecurrentConfig)
            layers.append(replace(layer, mixer=replace(layer.mixer, window=window)))
        return replace(self, layers=tuple(layers))

    def with_activation(self, activation: Activation) -> "Stack":
        head, inputs = self.head_layer, self.per_layer_inputs
        return replace(
            self,
            layers=tuple(layer.with_activation(activation) for layer in self.layers),
            head_layer=head.with_activation(activation) if head else None,
            per_layer_inputs=replace(inputs, activation=activation) if inputs else None,
        )

    def last_cache_for(self, reader: AttentionConfig) -> int | None:
        """The last layer with keys and values of its own that another model's layer can read."""

        def kind(attention: AttentionConfig) -> tuple[int, int, bool]:
            return attention.kv_heads, attention.head_dim, attention.window.behind is None

        for index, layer in reversed(list(enumerate(self.layers))):
            mixer = layer.mixer
            is_own = layer.kv_layer is None
            if isinstance(mixer, AttentionConfig) and is_own and kind(mixer) == kind(reader):
                return index
        return None

    def unused_modules(self, prefix: str) -> tuple[str, ...]:
        """A checkpoint may still have keys and values for a layer that reads another's."""
        return tuple(
            f"{prefix}layers.{index}.{layer.mixer.name}.{module}."
            for index, layer in enumerate(self.layers)
            if layer.kv_layer is not None
            for module in ("k_proj", "v_proj", "k_norm")
        )

    def row_floats(self, hidden: int, ranks: int = 1) -> int:
        """The floats of buffers that a pass needs for each token. Equal layers share buffers."""
        mixers = [layer.mixer for layer in self.layers]
        floats = sum(mixer.row_floats for mixer in set(mixers))
        floats += sum(mixer.held_floats for mixer in mixers if isinstance(mixer, RecurrentConfig))
        for mlp in {layer.mlp for layer in self.layers}:
            floats += mlp.row_floats_at(hidden) if isinstance(mlp, MoeConfig) else mlp.row_floats
        for dense in {layer.dense for layer in self.layers if layer.dense}:
            floats += dense.row_floats + 2 * hidden
        if inputs := self.per_layer_inputs:
            floats += ((ranks + 2) * len(self.layers) + 3) * inputs.size
        floats += self.stream_count * hidden  # The rows that go on through the last layer.
        if isinstance(self.streams, GatedStreams):
            floats += 2 * (self.streams.count * hidden + self.streams.rank)
        return floats + (4 * self.streams.count * hidden if self.streams else 0)

    def shapes(self, prefix: str, hidden: int, vocab_size: int) -> Shapes:
        shapes: Shapes = {}
        for index, layer in enumerate(self.layers):
            shapes |= under(f"{prefix}layers.{index}", self._layer(layer, hidden, vocab_size))
        if isinstance(self.streams, GatedStreams):
            mixer = f"{prefix}hyper_connection_mixer"
            return shapes | self.streams.shapes(mixer, hidden, only_reads=True)
        if self.streams:
            shapes |= self.streams.shapes(f"{prefix}hc_head", hidden, only_reads=True)
        if self.per_layer_inputs:
            own = self.per_layer_inputs.shapes(hidden, len(self.layers))
            shapes |= {prefix + name: shape for name, shape in own.items()}
        return shapes | norms(hidden, f"{prefix}norm")

    def _layer(self, layer: Layer, hidden: int, vocab_size: int) -> Shapes:
        shapes = norms(hidden, "input_layernorm")
        shapes |= under(layer.mixer.name, layer.mixer.shapes(hidden))
        shapes |= norms(hidden, "post_attention_layernorm")
        shapes |= under("mlp", layer.mlp.shapes(hidden, vocab_size))
        if self.post_norm_eps is not None:
            shapes |= norms(hidden, "pre_feedforward_layernorm", "post_feedforward_layernorm")
        if isinstance(self.streams, GatedStreams):
            del shapes["input_layernorm.weight"], shapes["post_attention_layernorm.weight"]
            for sublayer in ("attn", "mlp"):
                shapes |= self.streams.shapes(f"{sublayer}_hyper_connection", hidden)
        elif self.streams:
            shapes |= self.streams.shapes("attn_hc", hidden) | self.streams.shapes("ffn_hc", hidden)
        if layer.dense:
            shapes |= under("mlp", layer.dense.shapes(hidden)) | norms(hidden, *BRANCH_NORMS)
        if self.per_layer_inputs:
            shapes |= self.per_layer_inputs.layer_shapes(hidden)
        if self.layer_scalars:
            shapes["layer_scalar"] = (1,)
        return shapes

    def _stores(self, rank: int = 0, ranks: int = 1) -> list[Store]:
        return [each for layer in self.layers for each in layer.mixer.stores(rank, ranks).values()]
