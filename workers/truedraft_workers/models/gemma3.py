"""Gemma 2 and 3: sliding and full attention by turns, GELU, and norms around each sublayer.

Gemma 2 caps its attention scores and its logits. Gemma 3 norms each head of q and k instead, and
gives its full layers a slower rope, which alone is scaled.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from truedraft_workers.config.attention import NO_WINDOW, AttentionConfig
from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.model import Layer, MlpConfig, Stack
from truedraft_workers.models.base import (
    Family,
    layer_kinds,
    model_config,
    parse_attention,
    parse_window,
    require_values,
)
from truedraft_workers.models.gguf import (
    DENSE_KEYS,
    SANDWICH_NORMS,
    WINDOW,
    Gguf,
    Metadata,
    Settings,
    attention_types,
    rope_settings,
    sliding_layers,
)
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.rope import layer_rotary

SLIDING, FULL = "sliding_attention", "full_attention"

DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA_2_DEFAULTS = DEFAULTS | {
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "rope_theta": 10000.0,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_GEMMA_3_DEFAULTS = DEFAULTS | {"vocab_size": 262208}


def layer_types(config: Fields, period: int) -> tuple[str, ...]:
    """Unless the config lists them, the last of every `period` layers is full."""
    return layer_kinds(
        config,
        "layer_types",
        (SLIDING, FULL),
        lambda index: SLIDING if (index + 1) % period else FULL,
    )


def plain_attention(config: Fields) -> AttentionConfig:
    """For a model whose rope depends on the layer's type, which the caller then sets."""
    rope = {"rope_scaling": None, "rope_parameters": {"rope_theta": 1.0}}
    require_values(config, partial_rotary_factor=1)
    return parse_attention(replace(config, values={**config.values, **rope}))


def gemma_config(config: Fields, stack: Stack) -> DecoderConfig:
    """Adds what every Gemma has. In bf16, transformers would round the embedding's multiplier."""
    stack = replace(
        stack,
        post_norm_eps=config.number("rms_norm_eps"),
        embedding_multiplier=math.sqrt(config.integer("hidden_size")),
        logit_cap=_cap(config, "final_logit_softcapping"),
    )
    return model_config(config, stack, "hidden_activation")


def _parse_gemma_2(config: Fields) -> DecoderConfig:
    config = config.over(_GEMMA_2_DEFAULTS)
    attention = replace(parse_attention(config), score_cap=_cap(config, "attn_logit_softcapping"))
    return _model(config, dict.fromkeys((SLIDING, FULL), attention), period=2)


def _parse_gemma_3(config: Fields) -> DecoderConfig:
    config = config.over(_GEMMA_3_DEFAULTS)
    # transformers would ignore the cap in this model, and vLLM would follow it.
    require_values(config, attn_logit_softcapping=None)
    attention = replace(plain_attention(config), qk_norm="weighted")
    older = {
        SLIDING: {"rope_theta": config.number("rope_local_base_freq", 1e4)},
        FULL: {"rope_theta": config.number("rope_theta", 1e6)},
    }
    ropes = config.section("rope_parameters")
    scaled = {**ropes.section(FULL).values, **config.section("rope_scaling").values}
    joined = {"rope_parameters": {**ropes.values, FULL: scaled}}
    config = replace(config, values={**config.values, **joined})
    attentions = {
        kind: replace(attention, rotary=layer_rotary(config, kind, attention.head_dim, rope))
        for kind, rope in older.items()
    }
    return _model(config, attentions, period=config.integer("sliding_window_pattern", 6))


def _model(config: Fields, attentions: Mapping[str, AttentionConfig], period: int) -> DecoderConfig:
    require_values(config, use_bidirectional_attention=False)
    windows = {SLIDING: parse_window(config), FULL: NO_WINDOW}
    scale = 1 / math.sqrt(config.number("query_pre_attn_scalar", 256))
    mlp = MlpConfig(config.integer("intermediate_size"))
    layers = tuple(
        Layer(replace(attentions[kind], window=windows[kind], score_scale=scale), mlp)
        for kind in layer_types(config, period)
    )
    return gemma_config(config, Stack(layers, norm_offset=1.0))


def _cap(config: Fields, key: str) -> float | None:
    return config.number(key) if key in config else None


def _gguf_layers(file: Metadata, period: int, layers_of_27b: int) -> Settings:
    """The file lacks the queries' scale. Like llama.cpp, this knows the 27B model by its depth."""
    sliding = sliding_layers(file, period)
    share = file.integer("embedding_length") // file.integer("attention.head_count")
    scalar = share if file.layers == layers_of_27b else file.integer("attention.key_length", share)
    return {"layer_types": attention_types(sliding), "query_pre_attn_scalar": scalar}


def gguf_logit_cap(file: Metadata, default: float = 0.0) -> Settings:
    key = "final_logit_softcapping"
    return {key: file.number(key, default, allow_zero=True) or None}


def _gemma_2_settings(file: Metadata) -> Settings:
    own = {
        "sliding_window": file.integer(WINDOW, 4096),
        "attn_logit_softcapping": file.number("attn_logit_softcapping", 50.0),
    }
    return _gguf_layers(file, 2, 46) | rope_settings(file) | gguf_logit_cap(file, 30.0) | own


def _gemma_3_settings(file: Metadata) -> Settings:
    own = {
        "sliding_window": file.integer(WINDOW, 0, minimum=0) or None,
        "rope_local_base_freq": file.number("rope.freq_base_swa", 10000.0),
    }
    layers = _gguf_layers(file, 6, 62)
    if own["sliding_window"] is None:
        layers["layer_types"] = [FULL] * file.layers
    return layers | rope_settings(file) | gguf_logit_cap(file) | own


FAMILIES = {
    "gemma2": Family(
        ("Gemma2ForCausalLM",),
        _parse_gemma_2,
        mtp_layouts=(),
        gguf=Gguf("gemma2", DENSE_KEYS, _gemma_2_settings, SANDWICH_NORMS),
    ),
    "gemma3": Family(
        ("Gemma3ForConditionalGeneration", "Gemma3ForCausalLM"),
        _parse_gemma_3,
        renames=((r"^language_model\.", ""),),
        mtp_layouts=(),
        gguf=Gguf("gemma3", DENSE_KEYS, _gemma_3_settings, SANDWICH_NORMS),
    ),
}
