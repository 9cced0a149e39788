"""Reads `config.json`, and refuses by name whatever would change the mathematics."""

from dataclasses import replace

from truedraft_workers.checkpoint.drafter_config import parse_dflash, refuse_other_drafters
from truedraft_workers.checkpoint.families import FAMILIES
from truedraft_workers.checkpoint.fields import Fields
from truedraft_workers.checkpoint.types import DecoderConfig, DFlashConfig, Llama3Scaling
from truedraft_workers.errors import SetupError

_MAX_LAYERS = 4096


def parse_config(config: Fields) -> tuple[DecoderConfig, DFlashConfig | None]:
    _refuse_quantization(config)
    refuse_other_drafters(config)
    architectures = config.texts("architectures")
    if "DFlashDraftModel" in architectures or "dflash_config" in config:
        # Its layers are Qwen3's whatever the target is, and it has no embedding to tie.
        layers = replace(_parse_decoder(config, "qwen3"), tie_word_embeddings=False)
        return layers, parse_dflash(config, layers)

    model_type = config.text("model_type")
    family = FAMILIES.get(model_type)
    if family is None or (architectures and family.architecture not in architectures):
        found = f"architecture {architectures[0]}" if architectures else "this architecture"
        supported = ", ".join(known.architecture for known in FAMILIES.values())
        raise SetupError(f"{found} (model_type {model_type}) is not supported; use {supported}")
    if not config.flag("is_causal", default=True):
        raise SetupError("bidirectional attention (is_causal: false) is not supported")
    return _parse_decoder(config, model_type), None


def _refuse_quantization(config: Fields) -> None:
    # MLX writes the second key.
    for key in ("quantization_config", "quantization"):
        if key in config:
            method = config.section(key).text("quant_method", "").upper()
            raise SetupError(
                f"{method} quantized weights ({key}) are not supported; "
                "use the model's bf16, fp16 or fp32 checkpoint".lstrip()
            )


def _parse_decoder(config: Fields, model_type: str) -> DecoderConfig:
    family = FAMILIES[model_type]
    config = config.over(family.defaults)
    hidden_size = config.integer("hidden_size")
    heads = config.integer("num_attention_heads")
    rope_theta, rope_scaling = _parse_rope(config)
    decoder = DecoderConfig(
        model_type=model_type,
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=config.integer("intermediate_size"),
        num_hidden_layers=config.integer("num_hidden_layers", maximum=_MAX_LAYERS),
        num_attention_heads=heads,
        num_key_value_heads=config.integer("num_key_value_heads", heads),
        head_dim=config.integer("head_dim", hidden_size // heads),
        max_position_embeddings=config.integer("max_position_embeddings", minimum=2),
        rms_norm_eps=config.number("rms_norm_eps"),
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        tie_word_embeddings=config.flag("tie_word_embeddings"),
        **family.traits(config),
    )
    if heads % decoder.num_key_value_heads:
        raise SetupError(
            f"num_attention_heads ({heads}) is not a multiple of "
            f"num_key_value_heads ({decoder.num_key_value_heads})"
        )
    if decoder.head_dim % 2:
        raise SetupError(f"head_dim ({decoder.head_dim}) must be even, since rope rotates pairs")
    if (activation := config.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise SetupError(f"the activation {activation} (hidden_act) is not supported, only silu")
    _refuse_other_attention(config, decoder.num_hidden_layers)
    return decoder


def _parse_rope(config: Fields) -> tuple[float, Llama3Scaling | None]:
    # Where a file has both spellings, transformers takes the older one.
    key = "rope_scaling" if config.section("rope_scaling").values else "rope_parameters"
    rope = config.section(key)
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise SetupError(f"{key} for each layer type are not supported")
    rope = rope.over(
        {name: config.values.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    )
    if (fraction := rope.number("partial_rotary_factor", 1.0)) != 1.0:
        raise SetupError(f"partial rope (partial_rotary_factor {fraction}) is not supported")

    theta = rope.number("rope_theta")
    rope_type = rope.text("rope_type", rope.text("type", "default"))
    if rope_type == "default":
        return theta, None
    if rope_type != "llama3":
        raise SetupError(f"{rope_type} rope scaling is not supported, only llama3")

    original = "original_max_position_embeddings"
    scaling = Llama3Scaling(
        factor=rope.number("factor"),
        low_freq_factor=rope.number("low_freq_factor"),
        high_freq_factor=rope.number("high_freq_factor"),
        original_max_position_embeddings=config.integer(
            original, rope.integer(original, config.integer("max_position_embeddings"))
        ),
    )
    if scaling.high_freq_factor < scaling.low_freq_factor:
        raise SetupError("llama3 rope scaling has high_freq_factor below low_freq_factor")
    return theta, scaling


def _refuse_other_attention(config: Fields, layers: int) -> None:
    if "layer_types" in config:
        others = sorted(set(config.texts("layer_types")) - {"full_attention"})
        if others:
            raise SetupError(f"{others[0]} layers (layer_types) are not supported")
    elif (
        config.flag("use_sliding_window")
        and "sliding_window" in config
        and config.integer("max_window_layers", 0, minimum=0) < layers
    ):
        raise SetupError("sliding-window attention (use_sliding_window) is not supported")
