"""Muse Glimmer: gated sliding-window attention, with full attention and no rope in every fourth
layer, counted from the last. Norms come before and after each sublayer, and logits are soft-capped.
"""

from dataclasses import replace

from truedraft_workers.config.attention import NO_ROTARY, NO_WINDOW, Window
from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.model import Layer, MlpConfig, Stack
from truedraft_workers.models.base import (
    Family,
    layer_count,
    layer_kinds,
    model_config,
    parse_attention,
)
from truedraft_workers.models.gguf import (
    DENSE_KEYS,
    SANDWICH_NORMS,
    WINDOW,
    WINDOW_PATTERN,
    Gguf,
    Metadata,
    Settings,
    attention_types,
    interleaved_rope,
    rope_settings,
)
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import SetupError

_DEFAULTS = {
    "vocab_size": 202048,
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "num_hidden_layers": 52,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
}


def _parse(config: Fields) -> DecoderConfig:
    config = config.over(_DEFAULTS)
    attention = replace(
        parse_attention(config),
        qk_norm="bare",
        query_scale=config.number("qk_scale_factor", 3.87),
        gate="gate_proj",
    )
    if config.flag("weighted_qk_norm"):
        attention = replace(attention, qk_norm="weighted", query_scale=1.0)
    mlp, count = MlpConfig(config.integer("intermediate_size")), layer_count(config)
    windows = {
        "sliding_attention": Window(config.integer("sliding_window", 2048) - 1),
        "full_attention": NO_WINDOW,
    }
    fourth = [(count - 1 - index) % 4 == 0 for index in range(count)]
    kinds = layer_kinds(
        config,
        "layer_types",
        windows,
        lambda index: "full_attention" if fourth[index] else "sliding_attention",
    )
    theta = attention.rotary.theta
    thetas = config.numbers("layer_rope_theta") or [0 if full else theta for full in fourth]
    if len(thetas) != count or set(thetas) - {0, theta}:
        raise SetupError(f"layer_rope_theta must give 0 or {theta:g} for each of {count} layers")
    ropes = [attention.rotary if layer_theta else NO_ROTARY for layer_theta in thetas]
    layers = tuple(
        Layer(replace(attention, window=windows[kind], rotary=rope), mlp)
        for kind, rope in zip(kinds, ropes, strict=True)
    )
    stack = Stack(
        layers,
        norm_offset=1.0,
        plain_final_norm=True,
        post_norm_eps=config.number("post_norm_eps", 1e-8),
        normed_embedding=True,
        logit_multiplier=config.number("output_multiplier", 0.19611613513818404),
        logit_cap=config.number("final_logit_softcapping", 20.0),
    )
    return model_config(config, stack, "hidden_activation")


def _gguf_settings(file: Metadata) -> Settings:
    """Only sliding layers have rope. The weights of the queries' norm hold `qk_scale_factor`."""
    if type(file.values.get(WINDOW_PATTERN)) is list:
        sliding = file.flags(WINDOW_PATTERN)
    else:
        period = file.integer(WINDOW_PATTERN, 4)
        sliding = [(index + 1) % period > 0 for index in range(file.layers)]
    theta = file.number("rope.freq_base_swa", file.number("rope.freq_base", 10000.0))
    return rope_settings(file) | {
        "layer_types": attention_types(sliding),
        "rope_theta": theta,
        "layer_rope_theta": [theta * each for each in sliding],
        "weighted_qk_norm": True,
    }


_GGUF = Gguf(
    "muse-glimmer",
    {
        **DENSE_KEYS,
        "sliding_window": WINDOW,
        "output_multiplier": "logit_scale",
        "final_logit_softcapping": "final_logit_softcapping",
    },
    _gguf_settings,
    SANDWICH_NORMS | {"self_attn.gate_proj": "attn_gate"},
    interleaved_rope,
)
FAMILIES = {
    "muse_glimmer": Family(
        ("MuseGlimmerForConditionalGeneration",), _parse, mtp_layouts=(), gguf=_GGUF
    )
}
