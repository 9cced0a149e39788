"""The `Family` that each file here lists in `FAMILIES`, and parsers for the keys that they share.

A family reads `config.json` into a `Stack` of layer configs. The loader derives the names and
shapes of its tensors from those, and `layers/` runs them. `qwen3_moe.py` is a short example.
"""

import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from truedraft_workers._native import MAX_EXPERTS
from truedraft_workers.config.attention import AttentionConfig, Rotary, Window
from truedraft_workers.config.checkpoint import DecoderConfig, StackedConfig, TensorInfo, Tensors
from truedraft_workers.config.drafter import DrafterConfig, MtpConfig
from truedraft_workers.config.model import Activation, MoeConfig, Router, Stack
from truedraft_workers.models.gguf import Gguf
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.rope import flat_rope, parse_rotary, rotated_columns
from truedraft_workers.utils.startup import SetupError

MAX_LAYERS = 4096
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new"), "gelu_tanh"),
    **dict.fromkeys(("gelu_fast", "gelu_accurate"), "gelu_tanh"),
}


@dataclass(frozen=True)
class MtpLayout:
    """Where a family keeps its MTP heads among the model's tensors."""

    count_key: str
    """The key of `config.json` that counts the heads. Without it there is at most one."""
    prefixes: Mapping[str, str]
    """Maps our prefixes of tensor names to the published ones. In those, `{head}` is the head's
    index, and `{layer}` is that index plus the number of the model's layers."""
    default_count: int = 0
    """How many heads the published checkpoints hold, if their config does not say."""

    def drafter(self, fields: Fields, config: DecoderConfig, head: int = 0) -> "StoredDrafter":
        layer = config.num_hidden_layers + head
        prefixes = {
            ours: each.format(head=head, layer=layer) for ours, each in self.prefixes.items()
        }
        mtp = MtpConfig(
            whole_streams=bool(config.stack.streams),
            joined_projections=fields.flag("joined_mtp_projections"),
        )
        return StoredDrafter(config.as_head(), mtp, prefixes)


AFTER_THE_LAYERS = MtpLayout(
    "num_nextn_predict_layers",
    {
        "enorm.": "model.layers.{layer}.enorm.",
        "hnorm.": "model.layers.{layer}.hnorm.",
        "eh_proj.": "model.layers.{layer}.eh_proj.",
        "layers.0.": "model.layers.{layer}.",
        "norm.": "model.layers.{layer}.shared_head.norm.",
        "embed_tokens.": "model.layers.{layer}.embed_tokens.",
        "lm_head.": "model.layers.{layer}.shared_head.head.",
    },
)
UNDER_MTP = MtpLayout(
    "mtp_num_hidden_layers",
    {
        "enorm.": "mtp.pre_fc_norm_embedding.",
        "hnorm.": "mtp.pre_fc_norm_hidden.",
        "eh_proj.": "mtp.fc.",
        "layers.0.": "mtp.layers.{head}.",
        "norm.": "mtp.norm.",
    },
)


@dataclass(frozen=True)
class StoredDrafter:
    """A drafter among a model's own tensors."""

    config: DecoderConfig
    drafter: DrafterConfig
    prefixes: Mapping[str, str]
    """Maps the drafter's prefixes of tensor names to those in the model's files."""


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    """The class names that `config.json` may give under this key."""
    parse: Callable[[Fields], DecoderConfig]
    """Takes `config.json`, with any `text_config` merged into it."""
    renames: tuple[tuple[str, str], ...] = ()
    """Regex substitutions, applied in order, that turn stored tensor names into transformers'."""
    mtp_layouts: tuple[MtpLayout, ...] = (AFTER_THE_LAYERS, UNDER_MTP)
    other_drafter: (
        Callable[[Fields, DecoderConfig, Collection[str]], StoredDrafter | None] | None
    ) = None
    """Finds a drafter that is stored in place of an MTP head, given any known tensor names."""
    gguf: Gguf | None = None
    prompt_files: tuple[str, ...] = ()
    """What a checkpoint may have in place of a chat template."""
    split_experts: Callable[[str, TensorInfo], Tensors] | None = None
    """Cuts a stored tensor into one for each expert, if they are not fused in the usual way."""


def with_prefix(prefixes: Mapping[str, str], name: str) -> str:
    """Replaces our prefix of a tensor's name with the published one."""
    for ours, theirs in prefixes.items():
        if name.startswith(ours):
            return theirs + name.removeprefix(ours)
    return name


def family_name(config: Fields) -> str:
    """The family's key in the registry. A multimodal model's text part may be saved alone."""
    return config.text("model_type").removesuffix("_text")


def model_config(
    config: Fields, stack: Stack, activation_key: str | None = "hidden_act"
) -> StackedConfig:
    """Completes a family's stack with its activation, and the sizes that every model has.

    The fields about attention only say what a drafter that is trained for the model copies.
    """
    if activation_key and stack.is_recurrent:  # Their convolutions would follow the key too.
        require_silu(config, activation_key)
    if activation_key and (activation := parse_activation(config, activation_key)) != "silu":
        mlps = (layer.mlp for layer in stack.layers)
        if activation == "gelu" and any(isinstance(mlp, MoeConfig) for mlp in mlps):
            raise SetupError(f"the activation gelu ({activation_key}) is not supported in experts")
        stack = stack.with_activation(activation)
    hidden = config.integer("hidden_size")
    default = AttentionConfig(max(hidden // 128, 1), 1, 128, Rotary(128, 1e6))
    mixers = (layer.mixer for layer in stack.layers)
    attention = next((mixer for mixer in mixers if isinstance(mixer, AttentionConfig)), default)
    return StackedConfig(
        model_type=family_name(config),
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden,
        intermediate_size=0,
        num_hidden_layers=len(stack.layers),
        num_attention_heads=attention.heads,
        num_key_value_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        max_position_embeddings=config.integer("max_position_embeddings", minimum=2),
        rms_norm_eps=config.number("rms_norm_eps"),
        rope_theta=(attention if attention.rotary.size else default).rotary.theta,
        tie_word_embeddings=config.flag("tie_word_embeddings"),
        parts=stack,
    )


def parse_activation(config: Fields, key: str) -> Activation:
    if (name := config.text(key, "silu")) not in _ACTIVATIONS:
        raise SetupError(
            f"the activation {name} ({key}) is not supported, only silu, gelu and gelu_pytorch_tanh"
        )
    return _ACTIVATIONS[name]


def parse_attention(config: Fields, *, partial_rope: bool = False) -> AttentionConfig:
    """Grouped-query attention with Llama's keys, and rope over all or the start of each head."""
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    require_multiple("num_attention_heads", heads, "num_key_value_heads", kv_heads)
    head_dim = config.integer("head_dim", config.integer("hidden_size") // heads)
    rope, bias = flat_rope(config), config.flag("attention_bias")
    if not partial_rope:
        require_values(rope, partial_rotary_factor=1)
    rotary = parse_rotary(config, rope, rotated_columns(rope, head_dim))
    return AttentionConfig(heads, kv_heads, head_dim, rotary, qkv_bias=bias, o_bias=bias)


def parse_window(config: Fields) -> Window:
    """A `sliding_window` counts the token itself, and null or the whole context means none."""
    longest = config.integer("max_position_embeddings")
    size = config.integer("sliding_window", longest)
    return Window(size - 1 if size < longest else None)


def parse_router(config: Fields, count_key: str) -> Router:
    """transformers may write the number of experts under a key of its own."""
    key = "num_local_experts" if "num_local_experts" in config else count_key
    experts = config.integer(key, maximum=MAX_EXPERTS)
    return Router(
        experts,
        chosen=config.integer("num_experts_per_tok", maximum=experts),
        normalized=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor", 1.0),
    )


def with_expert_groups(config: Fields, router: Router) -> Router:
    groups = config.integer("n_group", 1, maximum=max(router.experts // 2, 1))
    kept = config.integer("topk_group", 1, maximum=groups)
    require_multiple("the number of experts", router.experts, "n_group", groups)
    if router.chosen > router.experts // groups * kept:
        raise SetupError("num_experts_per_tok is more than topk_group groups hold")
    return replace(router, groups=groups, kept_groups=kept)


def layer_count(config: Fields) -> int:
    return config.integer("num_hidden_layers", maximum=MAX_LAYERS)


def layer_kinds(
    config: Fields, key: str, known: Collection[str], default: Callable[[int], str]
) -> tuple[str, ...]:
    """The kind of each layer, from a list in the config or else from the layer's index."""
    layers = layer_count(config)
    kinds = config.texts(key) if key in config else tuple(map(default, range(layers)))
    if others := sorted(set(kinds) - set(known)):
        raise SetupError(f"{others[0]} layers ({key}) are not supported")
    if len(kinds) < layers:
        raise SetupError(f"{key} has {len(kinds)} entries, for {layers} layers")
    return kinds[:layers]


def require_multiple(key: str, value: int, unit_key: str, unit: int) -> None:
    if value % unit:
        raise SetupError(f"{key} ({value}) is not a multiple of {unit_key} ({unit})")


def require_silu(config: Fields, key: str = "hidden_act") -> None:
    if (activation := config.text(key, "silu")) not in ("silu", "swish"):
        raise SetupError(f"the activation {activation} ({key}) is not supported, only silu")


def require_values(config: Fields, **supported: object) -> None:
    """Refuses any other value of these keys, which the family does not implement."""
    for key, value in supported.items():
        if key in config and config.values[key] != value:
            found = reprlib.repr(config.values[key])
            raise SetupError(f"{key} {found} is not supported in this family, only {value!r}")
