"""The config of a vision tower: a transformer over an image's patches, and then a projector."""

from dataclasses import dataclass
from typing import Literal

from truedraft_workers.config.attention import AttentionConfig
from truedraft_workers.config.kv_cache import PAGE_TOKENS, KvStore
from truedraft_workers.config.model import MlpConfig, MoeConfig
from truedraft_workers.config.sharding import Shapes, linear, norms, under

CHUNK_PATCHES = 1024
"""The most patches in one pass. An image with more goes through each layer in several."""

Gelu = Literal["gelu", "gelu_tanh"]


@dataclass(frozen=True)
class NormConfig:
    kind: Literal["layer", "rms"]
    eps: float
    offset: float = 0.0
    """It multiplies by this plus its weights."""

    def shapes(self, name: str, size: int) -> Shapes:
        return norms(size, name) | ({f"{name}.bias": (size,)} if self.kind == "layer" else {})


@dataclass(frozen=True)
class PatchEmbedding:
    size: int
    """The pixels on a side of a patch."""
    kernel: tuple[int, ...]
    """The shape in which the weights of one output are stored."""
    frames: int = 1
    """A tower that also takes video has weights for several frames, which are all the image."""
    bias: bool = True
    second_frame: bool = False
    """Whether one more frame has its weights in a tensor of its own."""

    @property
    def inputs(self) -> int:
        return 3 * self.size**2

    def shapes(self, hidden: int) -> Shapes:
        shapes: Shapes = {"weight": (hidden, *self.kernel)}
        if self.second_frame:
            shapes["weight.1"] = shapes["weight"]
        return shapes | ({"bias": (hidden,)} if self.bias else {})


@dataclass(frozen=True)
class PositionTable:
    """Learned embeddings for a square grid, which is resized bilinearly to an image's."""

    side: int
    align_corners: bool = True
    """Otherwise the centres of the cells are aligned, and the grid has zeros around it."""
    swapped: bool = False
    """It is resized to the image's width by its height, and still read row after row."""


@dataclass(frozen=True)
class GeluMlpConfig:
    size: int
    activation: Gelu

    @property
    def row_floats(self) -> int:
        return 2 * self.size

    def shapes(self, hidden: int, vocab_size: int = 0) -> Shapes:
        return linear("fc1", self.size, hidden, True) | linear("fc2", hidden, self.size, True)


@dataclass(frozen=True)
class VisionLayer:
    mlp: GeluMlpConfig | MlpConfig | MoeConfig
    windowed: bool = False


@dataclass(frozen=True)
class Projector:
    """Merges each square of patches into one token, which then goes through linear layers."""

    merge: int
    """The patches on a side of a square."""
    sizes: tuple[int, ...]
    """The outputs of each linear layer. The last are the text model's hidden size."""
    pooling: Literal["by_patch", "by_column", "mean"] = "by_patch"
    """A token has its patches one after another, or the values of each column together."""
    norm: NormConfig | None = None
    """Of each patch, or of their mean."""
    bias: bool = False
    activation: Gelu = "gelu"
    """Between the linear layers."""
    output_eps: float | None = None
    """If set, the result goes through an RMS norm without weights."""

    def inputs(self, hidden: int) -> int:
        return hidden if self.pooling == "mean" else hidden * self.merge**2

    def shapes(self, hidden: int) -> Shapes:
        shapes = self.norm.shapes("norm", hidden) if self.norm else {}
        inputs = self.inputs(hidden)
        for index, outputs in enumerate(self.sizes):
            shapes |= linear(str(index), outputs, inputs, self.bias)
            inputs = outputs
        return shapes


@dataclass(frozen=True)
class TowerConfig:
    hidden_size: int
    patches: PatchEmbedding
    attention: AttentionConfig
    """Its `rotary` is that of each of the two axes, which rotate half of a head's pairs each."""
    layers: tuple[VisionLayer, ...]
    norm: NormConfig
    """Before each sublayer."""
    post_norm: NormConfig
    projector: Projector
    pre_norm: NormConfig | None = None
    positions: PositionTable | None = None
    window: int = 0
    """The patches on a side of the squares to which a `windowed` layer's attention keeps."""
    columns_first: bool = False
    """Rope takes a patch's column and then its row, and counts them from 1."""
    image_size: int = 0
    """The pixels on a side of every image, if it takes only one size."""

    @property
    def token_pixels(self) -> int:
        return self.patches.size * self.projector.merge

    def shapes(self) -> Shapes:
        hidden = self.hidden_size
        shapes = under("patch_embed", self.patches.shapes(hidden))
        if self.positions:
            shapes |= linear("position_embed", self.positions.side**2, hidden)
        if self.pre_norm:
            shapes |= self.pre_norm.shapes("pre_norm", hidden)
        for index, layer in enumerate(self.layers):
            own = self.norm.shapes("norm1", hidden) | self.norm.shapes("norm2", hidden)
            own |= under("attn", self.attention.shapes(hidden))
            shapes |= under(f"layers.{index}", own | under("mlp", layer.mlp.shapes(hidden, 0)))
        shapes |= self.post_norm.shapes("post_norm", hidden)
        return shapes | under("projector", self.projector.shapes(hidden))

    def pages_for(self, patches: int) -> int:
        """For the keys and values of one layer. Each window starts on a page of its own."""
        side = self.window
        windows = patches // side**2 + patches // side + 2 if side else 1
        return patches // PAGE_TOKENS + windows

    def buffer_bytes(self, tokens: int, ranks: int) -> int:
        """The most that one rank needs for an image of so many tokens."""
        hidden, size, projector = self.hidden_size, self.attention.head_dim, self.projector
        patches, heads = tokens * projector.merge**2, -(-self.attention.heads // ranks)
        pages = self.pages_for(patches) * PAGE_TOKENS * 2 * heads
        whole = patches * (hidden + heads * size) + pages * KvStore(1, size).padded_head_dim
        row = 16 * hidden + 3 * self.patches.inputs + self.attention.row_floats
        for mlp in {layer.mlp for layer in self.layers}:
            row += mlp.row_floats_at(hidden) if isinstance(mlp, MoeConfig) else mlp.row_floats
        row += 2 * sum(projector.sizes) // projector.merge**2
        return 4 * (whole + min(patches, CHUNK_PATCHES) * row + tokens * projector.sizes[-1])
