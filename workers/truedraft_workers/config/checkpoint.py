"""A checked checkpoint, as plain data that can be sent to any process."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from truedraft_workers.config.attention import (
    AttentionConfig,
    RopeScaling,
    Rotary,
    Window,
)
from truedraft_workers.config.drafter import DFlashConfig, DrafterConfig, Eagle3Config, NetworkKind
from truedraft_workers.config.images import ImageProcessing
from truedraft_workers.config.model import Layer, MlpConfig, Stack
from truedraft_workers.config.vision import TowerConfig


@dataclass(frozen=True)
class DecoderConfig:
    """A model of Llama's layers. Field names follow `config.json`."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None = None
    tie_word_embeddings: bool = False
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    rotary_dim: int | None = None
    """The columns of a head that rope covers, if not all."""
    windows: tuple[Window, ...] = ()
    """One for each layer, if any slides. A drafter's are in its `DrafterConfig`."""

    @property
    def stack(self) -> Stack:
        rotated = self.head_dim if self.rotary_dim is None else self.rotary_dim
        attention = AttentionConfig(
            self.num_attention_heads,
            self.num_key_value_heads,
            self.head_dim,
            Rotary(rotated, self.rope_theta, self.rope_scaling),
            qkv_bias=self.qkv_bias,
            o_bias=self.o_bias,
            qk_norm="weighted" if self.qk_norm else "none",
        )
        layer = Layer(attention, MlpConfig(self.intermediate_size, self.mlp_bias))
        stack = Stack((layer,) * self.num_hidden_layers)
        return stack.with_windows(self.windows) if self.windows else stack

    @property
    def table_scale(self) -> float:
        """What transformers' embedding module multiplies by. Granite's multiplier is outside it."""
        return self.stack.embedding_multiplier if self.model_type.startswith("gemma") else 1.0

    def as_head(self, layers: int = 1) -> "DecoderConfig":
        """The config of an MTP head or other drafter that is made of this model's layers."""
        windows = self.windows[-1:] * layers
        return replace(self, num_hidden_layers=layers, tie_word_embeddings=False, windows=windows)


@dataclass(frozen=True, kw_only=True)
class StackedConfig(DecoderConfig):
    """A model of any other layers. Only `parts` says what they do."""

    parts: Stack

    @property
    def stack(self) -> Stack:
        return self.parts

    def as_head(self, layers: int = 1) -> DecoderConfig:
        layer = self.parts.head_layer or self.parts.layers[-1]
        parts = replace(self.parts, layers=(layer,) * layers)
        return replace(self, num_hidden_layers=layers, tie_word_embeddings=False, parts=parts)


@dataclass(frozen=True)
class GenerationConfig:
    eos_token_ids: frozenset[int] = frozenset()
    sampling: Mapping[str, float] = field(default_factory=dict)
    """The `SAMPLING_OPTIONS` that have an effect. There is no temperature without `do_sample`."""
    max_new_tokens: int | None = None
    unapplied: tuple[str, ...] = ()
    """Settings such as `num_beams=4`, for which the model is refused unless it only drafts."""
    min_new_tokens: int = 0
    stop_strings: tuple[str, ...] = ()
    logit_bias: tuple[tuple[int, float], ...] = ()


class Stamp(NamedTuple):
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    """No program can set it back. It also moves when the file is renamed, replaced or linked."""

    @staticmethod
    def of(path: Path) -> "Stamp":
        status = path.stat()
        return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class OpenFile:
    """A file that a process keeps open, so that it can be read after it is replaced or deleted."""

    link: Path
    """The path of that process's descriptor, under /proc."""
    device: int
    stamp: Stamp


@dataclass(frozen=True)
class Reordering:
    """From `start` on, each [outer, inner] table of runs of `unit` indices is stored transposed."""

    outer: int
    inner: int
    unit: int = 1
    start: int = 0


@dataclass(frozen=True)
class Conversion:
    """How a file holds a tensor, where that differs from transformers."""

    rows: Reordering | None = None
    inputs: Reordering | None = None
    values: Literal["gains", "negated_exp", "ids", "widened"] | None = None
    """A norm's "gains" include its offset and scale. "ids" are `d2t` plus each index. A "widened"
    matrix is F32 whatever it came from."""
    transposed: bool = False
    """A matrix of floats is stored as [inputs, outputs]."""


@dataclass(frozen=True)
class TensorInfo:
    file: Path
    dtype: str
    """As safetensors spells it, such as BF16 or I64, or else as the table of formats does."""
    shape: tuple[int, ...]
    stored_as: str = ""
    """Its name in the file."""
    offset: int = 0
    """Where its bytes start, counted from a point that depends on its `source`."""
    scales: "Scales | None" = None
    source: str = "safetensors"
    """The kind of its file."""
    opened: OpenFile | None = field(default=None, compare=False)
    conversion: Conversion | None = None
    merge: "Merge | None" = None

    @property
    def as_loaded(self) -> "TensorInfo":
        """For sizing: it has the dtype that the tensor has after any merge."""
        return replace(self, dtype=self.merge.dtype) if self.merge else self

    @property
    def converted_values(self) -> str | None:
        return self.conversion.values if self.conversion else None


Tensors = dict[str, TensorInfo]

Packing = Literal["signed", "divided", "awq", "gptq", "gptq_words", "gptq_v2", "gptq_symmetric"]
"""How a matrix differs from rows of unsigned codes with their scales.

- "signed": the codes are int8.
- "divided": the weights are divided by the factor.
- "awq": all is transposed, and a word holds eight outputs.
- "gptq": all is transposed, a word of codes holds inputs, and each zero point is stored minus one.
- "gptq_words": the ones were taken from a whole word, so a zero point of 0 borrowed from the next.
- "gptq_v2": zero points are stored as they are.
- "gptq_symmetric": each zero point is the middle code.
"""


@dataclass(frozen=True)
class Scales:
    """What a matrix's codes are multiplied by: one factor for each block of outputs and inputs."""

    tensor: TensorInfo
    block: tuple[int, int]
    packing: Packing | None = None
    zeros: TensorInfo | None = None
    groups: TensorInfo | None = None
    """The group of each input, which need not be that of its neighbours."""
    factor: TensorInfo | None = None
    """One more scale, for the whole matrix."""


@dataclass(frozen=True)
class LowRank:
    """`scale * b @ a`, which a LoRA adapter adds to a matrix."""

    a: TensorInfo
    b: TensorInfo
    scale: float
    transposed: bool = False
    """As for an embedding."""
    experts: int = 1
    """Of fused experts, `a` has each one's rows together, and `b` has their columns in turns."""
    expert: int = 0
    first_row: int = 0
    """Where this matrix starts in the product, if that covers a gate and an up projection."""


@dataclass(frozen=True)
class Merge:
    """What an adapter does to a matrix as it is read."""

    dtype: str
    """The model's own, to which the result is rounded."""
    low_rank: LowRank | None = None


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path
    base_folder: Path
    """The model's own, since the checkpoint's `folder` is the adapter's if that has a tokenizer."""


@dataclass(frozen=True)
class Vision:
    """How a model takes images."""

    tower: TowerConfig
    processing: ImageProcessing
    token_id: int
    """Stands in a prompt at each position that an image's embeddings take."""
    tensors: Tensors
    """Exactly those that `tower` calls for, by our own names."""
    weight_bytes: int
    bidirectional: bool = False
    """Whether an image's tokens see each other in the text model."""
    rope_axes: tuple[int, ...] = ()
    """For M-RoPE, whether each pair of rotated columns takes the time (0), row (1) or column."""

    def buffer_bytes(self, ranks: int) -> int:
        """What each rank needs to encode the largest image. It takes none before the first."""
        return self.tower.buffer_bytes(self.processing.most_tokens, ranks)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """The hub id or folder, as the user gave it."""
    folder: Path
    config: DecoderConfig
    tensors: Tensors
    """Exactly the tensors that `config` calls for, with the right shapes, by our own names."""
    weight_bytes: int
    generation: GenerationConfig = GenerationConfig()
    drafter: DrafterConfig | None = None
    """None for a model that can stand alone."""
    mtp_head: "Checkpoint | None" = None
    """The drafter that is stored in this model's files. Its tensors are not among `tensors`."""
    digests: dict[str, str] = field(default_factory=dict, compare=False)
    """The hash of each tensor, config and tokenizer file, once `with_digests` has read them."""
    adapter: Adapter | None = None
    vision: Vision | None = None
    """Its tensors are neither among `tensors` nor in `weight_bytes`."""
    why_no_vision: str = "it has no vision tower"
    """For a request with an image, if there is no `vision`."""
    is_guessed: bool = False
    """Whether it is an outline whose tensors are inferred from the config."""

    @property
    def base_folder(self) -> Path:
        return self.adapter.base_folder if self.adapter else self.folder

    @property
    def tower(self) -> "Checkpoint":
        """The vision tower's tensors and width, for a reader and the layers that it shares."""
        assert self.vision
        return replace(
            self,
            name=f"{self.name} (vision tower)",
            config=replace(self.config, hidden_size=self.vision.tower.hidden_size),
            tensors=self.vision.tensors,
            weight_bytes=self.vision.weight_bytes,
        )

    @property
    def dflash(self) -> DFlashConfig | None:
        return self.drafter if isinstance(self.drafter, DFlashConfig) else None

    @property
    def stack(self) -> Stack:
        """Its layers, with any sliding windows that it has as a drafter."""
        stack, drafter = self.config.stack, self.drafter
        if isinstance(drafter, Eagle3Config):
            return stack.with_windows([Window(drafter.reach)])
        if isinstance(drafter, DFlashConfig) and drafter.masks:
            return stack.with_windows(
                Window(mask.reach, 0 if mask.causal else None, mask.from_anchor)
                for mask in drafter.masks
            )
        return stack

    @property
    def kind(self) -> NetworkKind:
        return self.drafter.kind if self.drafter else "model"

    @property
    def most_drafts(self) -> int | None:
        """The most draft tokens in a row that it can propose in a round, if there is a limit."""
        return self.dflash.most_drafts if self.dflash else None

    @property
    def lockstep(self) -> bool:
        """Whether its cache needs the target's hidden states, so that it cannot catch up later."""
        return self.drafter is not None

    @property
    def reads_next_token(self) -> bool:
        """Whether its cache at a position depends on the next token too."""
        return self.kind in ("eagle3", "mtp")

    def taps_in(self, target: DecoderConfig) -> tuple[int, ...]:
        """The target's hidden states that it reads, where 0 is the embedding."""
        return self.drafter.taps_in(target.num_hidden_layers) if self.drafter else ()
