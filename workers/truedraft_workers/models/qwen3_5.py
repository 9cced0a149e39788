"""Qwen3.5, dense and MoE: Gated DeltaNet layers, with gated full attention in every fourth."""

from dataclasses import replace

from truedraft_workers._native import MAX_HEAD_DIM, MAX_TAPS
from truedraft_workers.config.attention import GatedDeltaConfig
from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.model import Layer, MixerConfig, MlpConfig, MoeConfig, Stack
from truedraft_workers.models.base import (
    UNDER_MTP,
    Family,
    layer_kinds,
    model_config,
    parse_attention,
    parse_router,
    require_multiple,
    require_silu,
    require_values,
)
from truedraft_workers.models.hf_config import Fields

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
    return _parse(config.over(_DENSE), mlp)


def _parse_moe(config: Fields) -> DecoderConfig:
    config = config.over(_MOE)
    moe = MoeConfig(
        replace(parse_router(config, "num_experts"), normalized=True),
        MlpConfig(config.integer("moe_intermediate_size", 512)),
        shared=MlpConfig(config.integer("shared_expert_intermediate_size", 512)),
        shared_name="shared_expert",
        gated_shared=True,
    )
    return _parse(config, moe)


def _parse(config: Fields, mlp: MlpConfig | MoeConfig) -> DecoderConfig:
    """For text, all three axes of M-RoPE have the same position, so it is ordinary rope."""
    require_values(config, attn_output_gate=True, routed_scaling_factor=1)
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
    return model_config(config, Stack(layers, head_layer=Layer(attention, mlp), norm_offset=1.0))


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
