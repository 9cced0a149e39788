"""Qwen3.5, dense and MoE: mostly gated-delta layers, with gated attention between them."""

from dataclasses import replace

from truedraft_workers._native import MAX_HEAD_DIM, MAX_TAPS
from truedraft_workers.config.attention import GatedDeltaConfig
from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.model import Layer, MixerConfig, MlpConfig, MoeConfig, Stack
from truedraft_workers.models.base import UNDER_MTP, Family
from truedraft_workers.models.hf_config import (
    Fields,
    layer_kinds,
    parse_attention,
    parse_router,
    require_multiple,
    require_silu,
    require_usual,
    with_stack,
)

_COMMON = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.25,
}
_DENSE = _COMMON | {"hidden_size": 4096, "num_hidden_layers": 32, "num_key_value_heads": 4}
_MOE = _COMMON | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}


def _parse_dense(config: Fields) -> DecoderConfig:
    mlp = MlpConfig(config.integer("intermediate_size", 12288))
    return _parse(config.over(_DENSE), "qwen3_5", mlp)


def _parse_moe(config: Fields) -> DecoderConfig:
    config = config.over(_MOE)
    mixture = MoeConfig(
        replace(parse_router(config, "num_experts"), normalized=True),
        MlpConfig(config.integer("moe_intermediate_size", 512)),
        shared=MlpConfig(config.integer("shared_expert_intermediate_size", 512)),
        shared_name="shared_expert",
        gated_shared=True,
    )
    return _parse(config, "qwen3_5_moe", mixture)


def _parse(config: Fields, model_type: str, mlp: MlpConfig | MoeConfig) -> DecoderConfig:
    """For text, the three axes of its rope have the same position, which makes it ordinary."""
    require_usual(config, attn_output_gate=True, routed_scaling_factor=1)
    require_silu(config, "output_gate_type")
    attention = replace(
        parse_attention(config, partial_rope=True), qk_norm="weighted", gate="in_q_proj"
    )
    delta = GatedDeltaConfig(
        key_heads=config.integer("linear_num_key_heads", 16),
        value_heads=config.integer("linear_num_value_heads", 32),
        key_dim=config.integer("linear_key_head_dim", 128, maximum=MAX_HEAD_DIM),
        value_dim=config.integer("linear_value_head_dim", 128),
        taps=config.integer("linear_conv_kernel_dim", 4, maximum=MAX_TAPS),
    )
    require_multiple(
        "linear_num_value_heads", delta.value_heads, "linear_num_key_heads", delta.key_heads
    )
    mixers: dict[str, MixerConfig] = {"linear_attention": delta, "full_attention": attention}
    interval = config.integer("full_attention_interval", 4)
    kinds = layer_kinds(
        config,
        "layer_types",
        mixers,
        lambda index: "linear_attention" if (index + 1) % interval else "full_attention",
    )
    layers = tuple(Layer(mixers[kind], mlp) for kind in kinds)
    return with_stack(config, model_type, Stack(layers, Layer(attention, mlp), norm_offset=1.0))


DENSE = Family(
    ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"),
    _parse_dense,
    mtp_layouts=(UNDER_MTP,),
)
MOE = Family(
    ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
    _parse_moe,
    mtp_layouts=(UNDER_MTP,),
)
