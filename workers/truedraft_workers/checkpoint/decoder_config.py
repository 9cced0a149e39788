"""The part of `config.json` that describes a stack of layers, in a model or in a drafter."""

import reprlib
from collections.abc import Callable, Collection

from truedraft_workers.checkpoint.fields import Fields
from truedraft_workers.checkpoint.plain_kinds import PLAIN_KINDS
from truedraft_workers.checkpoint.rope_config import flat_rope, parse_rotary
from truedraft_workers.checkpoint.types import DecoderConfig, StackedConfig
from truedraft_workers.errors import SetupError
from truedraft_workers.parts.attention import AttentionPart
from truedraft_workers.parts.positions import Rotary
from truedraft_workers.parts.stack import Stack

_MAX_LAYERS = 4096


def parse_decoder(config: Fields, model_type: str) -> DecoderConfig:
    kind = PLAIN_KINDS[model_type]
    config = config.over(kind.defaults)
    hidden_size = config.integer("hidden_size")
    heads = config.integer("num_attention_heads")
    rope = flat_rope(config)
    if (fraction := rope.number("partial_rotary_factor", 1.0)) != 1.0:
        raise SetupError(f"partial rope (partial_rotary_factor {fraction}) is not supported")
    rotary = parse_rotary(config, rope, 0)
    decoder = DecoderConfig(
        model_type=model_type,
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=config.integer("intermediate_size"),
        num_hidden_layers=layer_count(config),
        num_attention_heads=heads,
        num_key_value_heads=config.integer("num_key_value_heads", heads),
        head_dim=config.integer("head_dim", hidden_size // heads),
        max_position_embeddings=config.integer("max_position_embeddings", minimum=2),
        rms_norm_eps=config.number("rms_norm_eps"),
        rope_theta=rotary.theta,
        rope_scaling=rotary.scaling,
        tie_word_embeddings=config.flag("tie_word_embeddings"),
        **kind.traits(config),
    )
    require_multiple(
        "num_attention_heads", heads, "num_key_value_heads", decoder.num_key_value_heads
    )
    if decoder.head_dim % 2:
        raise SetupError(f"head_dim ({decoder.head_dim}) must be even, since rope rotates pairs")
    require_silu(config)
    return decoder


def with_stack(config: Fields, model_type: str, stack: Stack) -> StackedConfig:
    """The sizes that every model has. The rest describe attention as a drafter would copy it."""
    require_silu(config)
    hidden = config.integer("hidden_size")
    usual = AttentionPart(max(hidden // 128, 1), 1, 128, Rotary(128, 1e6))
    mixers = (layer.mixer for layer in stack.layers)
    attention = next((mixer for mixer in mixers if isinstance(mixer, AttentionPart)), usual)
    return StackedConfig(
        model_type=model_type,
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden,
        intermediate_size=0,
        num_hidden_layers=len(stack.layers),
        num_attention_heads=attention.heads,
        num_key_value_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        max_position_embeddings=config.integer("max_position_embeddings", minimum=2),
        rms_norm_eps=config.number("rms_norm_eps"),
        rope_theta=(attention if attention.rotary.size else usual).rotary.theta,
        tie_word_embeddings=config.flag("tie_word_embeddings"),
        parts=stack,
    )


def parse_attention(config: Fields, *, partial_rope: bool = False) -> AttentionPart:
    """Grouped-query attention with the usual keys, and rope over all or the start of each head."""
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    require_multiple("num_attention_heads", heads, "num_key_value_heads", kv_heads)
    head_dim = config.integer("head_dim", config.integer("hidden_size") // heads)
    rope, bias = flat_rope(config), config.flag("attention_bias")
    if not partial_rope:
        require_usual(rope, partial_rotary_factor=1)
    rotary = parse_rotary(config, rope, rotated_columns(rope, head_dim, 1.0))
    return AttentionPart(heads, kv_heads, head_dim, rotary, qkv_bias=bias, o_bias=bias)


def layer_count(config: Fields) -> int:
    return config.integer("num_hidden_layers", maximum=_MAX_LAYERS)


def layer_kinds(
    config: Fields, key: str, known: Collection[str], usual: Callable[[int], str]
) -> tuple[str, ...]:
    """One for each layer, from a list in the config or else by the layer's index."""
    layers = layer_count(config)
    kinds = config.texts(key) if key in config else tuple(map(usual, range(layers)))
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


def require_usual(config: Fields, **usual: object) -> None:
    """For keys that would change the mathematics in a way that the family does not follow."""
    for key, value in usual.items():
        if key in config and config.values[key] != value:
            found = reprlib.repr(config.values[key])
            raise SetupError(f"{key} {found} is not supported in this family, only {value!r}")


def rotated_columns(config: Fields, head_dim: int, usual_share: float) -> int:
    if (share := config.number("partial_rotary_factor", usual_share)) > 1:
        raise SetupError("rope cannot cover more than a head (partial_rotary_factor above 1)")
    return int(head_dim * share)


def sliding_layers(config: Fields, decoder: DecoderConfig) -> tuple[bool, ...]:
    """Whether each layer has a sliding window."""
    layers = decoder.num_hidden_layers
    if "layer_types" not in config:
        config = config.over(PLAIN_KINDS[decoder.model_type].defaults)
        slides = config.flag("use_sliding_window") and "sliding_window" in config
        first = config.integer("max_window_layers", 0, minimum=0) if slides else layers
        return tuple(layer >= first for layer in range(layers))
    kinds = config.texts("layer_types")
    if others := sorted(set(kinds) - {"full_attention", "sliding_attention"}):
        raise SetupError(f"{others[0]} layers (layer_types) are not supported")
    if "sliding_attention" not in kinds:
        return (False,) * layers
    if len(kinds) != layers:
        raise SetupError(
            f"layer_types has sliding_attention among {len(kinds)} entries, for {layers} layers"
        )
    return tuple(kind == "sliding_attention" for kind in kinds)
