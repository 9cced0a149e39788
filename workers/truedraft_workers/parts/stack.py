"""A model between its embedding and its LM head."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from truedraft_workers.parts.attention import AttentionPart
from truedraft_workers.parts.delta import DeltaPart
from truedraft_workers.parts.latent import CompressedPart, LatentPart
from truedraft_workers.parts.mlp import ExpertsPart, MlpPart
from truedraft_workers.parts.positions import Window
from truedraft_workers.parts.shapes import Shapes, linear, norms, under
from truedraft_workers.parts.stores import Footprint, KvFormat, StateStore, Store

MixerPart = AttentionPart | DeltaPart | LatentPart | CompressedPart


@dataclass(frozen=True)
class Layer:
    mixer: MixerPart
    """What brings in the earlier tokens."""
    mlp: MlpPart | ExpertsPart


@dataclass(frozen=True)
class Streams:
    """Several residual streams, which sublayers read, write and mix with learned weights."""

    count: int
    iterations: int
    eps: float

    def shapes(self, name: str, hidden: int, *, only_reads: bool = False) -> Shapes:
        weights = self.count if only_reads else (2 + self.count) * self.count
        small: Shapes = {"base": (weights,), "scale": (1 if only_reads else 3,)}
        return under(name, linear("fn", weights, self.count * hidden) | small)


@dataclass(frozen=True)
class Stack:
    layers: tuple[Layer, ...]
    head_layer: Layer | None = None
    """That of an MTP head, if it is not like the last."""
    norm_offset: float = 0.0
    """Norms scale by this plus their weights."""
    plain_final_norm: bool = False
    """The offset does not apply to it."""
    post_norm_eps: float | None = None
    """If set, each sublayer's output is normed too."""
    normed_embedding: bool = False
    streams: Streams | None = None
    logit_multiplier: float = 1.0
    logit_cap: float | None = None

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
            assert not isinstance(layer.mixer, DeltaPart)
            layers.append(replace(layer, mixer=replace(layer.mixer, window=window)))
        return replace(self, layers=tuple(layers))

    def row_floats(self, hidden: int) -> int:
        """The buffers of a pass, for one row. Layers that are alike share theirs."""
        mixers = [layer.mixer for layer in self.layers]
        floats = sum(mixer.row_floats for mixer in set(mixers))
        floats += sum(mixer.held_floats for mixer in mixers if isinstance(mixer, DeltaPart))
        for mlp in {layer.mlp for layer in self.layers}:
            floats += mlp.row_floats_at(hidden) if isinstance(mlp, ExpertsPart) else mlp.row_floats
        return floats + (4 * self.streams.count * hidden if self.streams else 0)

    def shapes(self, prefix: str, hidden: int, vocab_size: int) -> Shapes:
        shapes: Shapes = {}
        for index, layer in enumerate(self.layers):
            shapes |= under(f"{prefix}layers.{index}", self._layer(layer, hidden, vocab_size))
        if self.streams:
            shapes |= self.streams.shapes(f"{prefix}hc_head", hidden, only_reads=True)
        return shapes | norms(hidden, f"{prefix}norm")

    def _layer(self, layer: Layer, hidden: int, vocab_size: int) -> Shapes:
        shapes = norms(hidden, "input_layernorm")
        shapes |= under(layer.mixer.name, layer.mixer.shapes(hidden))
        shapes |= norms(hidden, "post_attention_layernorm")
        shapes |= under("mlp", layer.mlp.shapes(hidden, vocab_size))
        if self.post_norm_eps is not None:
            shapes |= norms(hidden, "pre_feedforward_layernorm", "post_feedforward_layernorm")
        if self.streams:
            shapes |= self.streams.shapes("attn_hc", hidden) | self.streams.shapes("ffn_hc", hidden)
        return shapes

    def _stores(self, rank: int = 0, ranks: int = 1) -> list[Store]:
        return [each for layer in self.layers for each in layer.mixer.stores(rank, ranks).values()]
