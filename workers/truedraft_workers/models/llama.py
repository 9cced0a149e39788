"""Llama: pre-norm layers of grouped-query attention with rope, and a SwiGLU MLP.

Qwen2 adds biases to q, k and v. Qwen3 adds an RMS norm to each head of q and k. DFlash and EAGLE-3
drafters are made of the same layers, so the loader parses theirs here too.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from truedraft_workers.config.attention import Window
from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.models.base import (
    Family,
    family_name,
    layer_count,
    model_config,
    parse_activation,
    require_multiple,
    require_silu,
)
from truedraft_workers.models.gguf import (
    DENSE_KEYS,
    Gguf,
    Metadata,
    Settings,
    interleaved_rope,
    rope_settings,
)
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.rope import flat_rope, parse_rotary, rotated_columns
from truedraft_workers.utils.startup import SetupError

_COMMON_DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
_LLAMA_DEFAULTS = _COMMON_DEFAULTS | {
    "vocab_size": 32000,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
}
_QWEN_DEFAULTS = _COMMON_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


@dataclass(frozen=True)
class _Variant:
    defaults: Mapping[str, Any]
    """What transformers assumes for keys that the file leaves out."""
    switches: Callable[[Fields], dict[str, bool]]
    """The biases and norms that it turns on in `DecoderConfig`."""


def _attention_biases(config: Fields) -> dict[str, bool]:
    bias = config.flag("attention_bias")
    return {"qkv_bias": bias, "o_bias": bias}


VARIANTS = {
    "llama": _Variant(
        _LLAMA_DEFAULTS,
        lambda config: _attention_biases(config) | {"mlp_bias": config.flag("mlp_bias")},
    ),
    "qwen2": _Variant(_QWEN_DEFAULTS, lambda config: {"qkv_bias": True}),
    "qwen3": _Variant(
        _QWEN_DEFAULTS | {"head_dim": 128},
        lambda config: _attention_biases(config) | {"qk_norm": True},
    ),
}


def parse_decoder(config: Fields, model_type: str) -> DecoderConfig:
    variant = VARIANTS[model_type]
    config = config.over(variant.defaults)
    hidden_size = config.integer("hidden_size")
    heads = config.integer("num_attention_heads")
    head_dim, rope = config.integer("head_dim", hidden_size // heads), flat_rope(config)
    if head_dim % 2:
        raise SetupError(f"head_dim ({head_dim}) must be even, since rope rotates pairs")
    rotary = parse_rotary(config, rope, rotated_columns(rope, head_dim))
    decoder = DecoderConfig(
        model_type=model_type,
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=config.integer("intermediate_size"),
        num_hidden_layers=layer_count(config),
        num_attention_heads=heads,
        num_key_value_heads=config.integer("num_key_value_heads", heads),
        head_dim=head_dim,
        max_position_embeddings=config.integer("max_position_embeddings", minimum=2),
        rms_norm_eps=config.number("rms_norm_eps"),
        rope_theta=rotary.theta,
        rope_scaling=rotary.scaling,
        rotary_dim=rotary.size if rotary.size < head_dim else None,
        tie_word_embeddings=config.flag("tie_word_embeddings"),
        windows=(),
        **variant.switches(config),
    )
    require_multiple(
        "num_attention_heads", heads, "num_key_value_heads", decoder.num_key_value_heads
    )
    require_silu(config)
    return decoder


def sliding_layers(config: Fields, decoder: DecoderConfig) -> tuple[bool, ...]:
    """Whether each layer has a sliding window."""
    layers = decoder.num_hidden_layers
    if "layer_types" not in config:
        config = config.over(VARIANTS[decoder.model_type].defaults)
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


def _parse(config: Fields) -> DecoderConfig:
    """A `DecoderConfig` has no field for another activation than SiLU."""
    decoder = _with_silu(replace(config, values={**config.values, "hidden_act": "silu"}))
    if parse_activation(config, "hidden_act") == "silu":
        return decoder
    return model_config(config.over(VARIANTS[decoder.model_type].defaults), decoder.stack)


def _with_silu(config: Fields) -> DecoderConfig:
    model_type = family_name(config)
    # transformers would ignore the factor in these models, and vLLM would follow it.
    if (fraction := flat_rope(config).number("partial_rotary_factor", 1.0)) != 1.0:
        raise SetupError(f"partial rope (partial_rotary_factor {fraction}) is not supported")
    decoder = parse_decoder(config, model_type)
    if not any(sliding := sliding_layers(config, decoder)):
        return decoder
    if not config.flag("use_sliding_window", default=model_type == "llama"):
        raise SetupError("sliding_attention layers (layer_types) need use_sliding_window")
    size = config.over(VARIANTS[model_type].defaults).integer("sliding_window")
    return replace(decoder, windows=tuple(Window(size - 1 if each else None) for each in sliding))


def gguf_settings(file: Metadata) -> Settings:
    return rope_settings(file) | {
        "attention_bias": file.has_tensor(".attn_output.bias"),
        "mlp_bias": file.has_tensor(".ffn_down.bias"),
    }


_GGUF = Gguf("llama", DENSE_KEYS, gguf_settings, conversions=interleaved_rope)
FAMILIES = {
    "llama": Family(("LlamaForCausalLM",), _parse, gguf=_GGUF),
    "qwen2": Family(("Qwen2ForCausalLM",), _parse, gguf=Gguf("qwen2", DENSE_KEYS, gguf_settings)),
    "qwen3": Family(("Qwen3ForCausalLM",), _parse, gguf=Gguf("qwen3", DENSE_KEYS, gguf_settings)),
}
