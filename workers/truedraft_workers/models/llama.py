"""Llama: pre-norm layers of grouped-query attention with rope, and a SwiGLU MLP.

Qwen2 adds biases to q, k and v. Qwen3 adds an RMS norm to each head of q and k. DFlash and EAGLE-3
drafters are made of the same layers, so the loader parses theirs here too.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from truedraft_workers.config.attention import ROPE_DIVISORS, StoredScaling
from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.models.base import (
    WITH_YARN,
    WITHOUT_YARN,
    Family,
    family_name,
    flat_rope,
    layer_count,
    parse_rotary,
    require_multiple,
    require_silu,
)
from truedraft_workers.models.gguf import (
    DENSE_KEYS,
    Gguf,
    Metadata,
    Settings,
    bias_settings,
    interleaved_rope,
    yarn_settings,
)
from truedraft_workers.models.hf_config import Fields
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


def parse_decoder(
    config: Fields, model_type: str, scalings: tuple[str, ...] = WITHOUT_YARN
) -> DecoderConfig:
    variant = VARIANTS[model_type]
    config = config.over(variant.defaults)
    hidden_size = config.integer("hidden_size")
    heads = config.integer("num_attention_heads")
    rope = flat_rope(config)
    if (fraction := rope.number("partial_rotary_factor", 1.0)) != 1.0:
        raise SetupError(f"partial rope (partial_rotary_factor {fraction}) is not supported")
    rotary = parse_rotary(config, rope, 0, scalings)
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
        rope_scaling=StoredScaling() if config.flag("stored_rope_scaling") else rotary.scaling,
        tie_word_embeddings=config.flag("tie_word_embeddings"),
        **variant.switches(config),
    )
    require_multiple(
        "num_attention_heads", heads, "num_key_value_heads", decoder.num_key_value_heads
    )
    if decoder.head_dim % 2:
        raise SetupError(f"head_dim ({decoder.head_dim}) must be even, since rope rotates pairs")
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
    decoder = parse_decoder(config, family_name(config), WITH_YARN)
    if any(sliding_layers(config, decoder)):
        if "layer_types" in config:
            raise SetupError("sliding_attention layers (layer_types) are not supported")
        raise SetupError("sliding-window attention (use_sliding_window) is not supported")
    return decoder


def gguf_settings(file: Metadata) -> Settings:
    return bias_settings(file) | {"stored_rope_scaling": ROPE_DIVISORS in file.tensors}


def _gguf_model(file: Metadata) -> Settings:
    return gguf_settings(file) | yarn_settings(file)


_LLAMA_GGUF = Gguf("llama", DENSE_KEYS, _gguf_model, conversions=interleaved_rope)
LLAMA = Family(("LlamaForCausalLM",), _parse, gguf=_LLAMA_GGUF)
QWEN2 = Family(("Qwen2ForCausalLM",), _parse, gguf=Gguf("qwen2", DENSE_KEYS, _gguf_model))
QWEN3 = Family(("Qwen3ForCausalLM",), _parse, gguf=Gguf("qwen3", DENSE_KEYS, _gguf_model))
