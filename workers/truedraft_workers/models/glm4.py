"""GLM-4, with biases on q, k and v, and rope over half of each head.

The dense models rotate neighbouring columns, and from GLM-4-0414 on have a norm after each sublayer
too. GLM-4.5 and its successors have neither, but a sigmoid mixture of experts with a shared expert,
and an MTP head.
"""

from dataclasses import replace

from truedraft_workers.config.attention import AttentionConfig
from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.model import Layer, MlpConfig, MoeConfig, Stack
from truedraft_workers.models.base import (
    AFTER_THE_LAYERS,
    Family,
    family_name,
    layer_count,
    model_config,
    parse_attention,
    parse_router,
    with_expert_groups,
)
from truedraft_workers.models.gguf import (
    DENSE_KEYS,
    EXPERT_KEYS,
    SANDWICH_NORMS,
    Gguf,
    Metadata,
    Settings,
    rope_settings,
)
from truedraft_workers.models.hf_config import Fields

_COMMON_DEFAULTS = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "max_position_embeddings": 131072,
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.5,
}
_DENSE_DEFAULTS = _COMMON_DEFAULTS | {
    "intermediate_size": 13696,
    "num_hidden_layers": 40,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "rms_norm_eps": 1.5625e-7,
    "attention_bias": True,
}
_MOE_DEFAULTS = _COMMON_DEFAULTS | {
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
# To the names that other models with four norms in a layer have.
_DENSE_RENAMES = (
    (r"\.post_attention_layernorm\.", ".pre_feedforward_layernorm."),
    (r"\.post_self_attn_layernorm\.", ".post_attention_layernorm."),
    (r"\.post_mlp_layernorm\.", ".post_feedforward_layernorm."),
)


def _attention(config: Fields) -> AttentionConfig:
    return replace(parse_attention(config, partial_rope=True), o_bias=False)


def _parse_dense(config: Fields) -> DecoderConfig:
    config = config.over(_DENSE_DEFAULTS)
    attention = replace(_attention(config), interleaved=True)
    layer = Layer(attention, MlpConfig(config.integer("intermediate_size"), fused=True))
    eps = None if family_name(config) == "glm" else config.number("rms_norm_eps")
    return model_config(config, Stack((layer,) * layer_count(config), post_norm_eps=eps))


def _parse_moe(config: Fields) -> DecoderConfig:
    config = config.over(_MOE_DEFAULTS)
    attention = replace(
        _attention(config), qk_norm="weighted" if config.flag("use_qk_norm") else "none"
    )
    router = with_expert_groups(config, parse_router(config, "n_routed_experts"))
    size = config.integer("moe_intermediate_size")
    moe = MoeConfig(
        replace(router, scoring="sigmoid", choice="with_bias"),
        MlpConfig(size),
        shared=MlpConfig(size * config.integer("n_shared_experts", 1)),
    )
    dense = MlpConfig(config.integer("intermediate_size"))
    first = config.integer("first_k_dense_replace", 1, minimum=0)
    layers = (Layer(attention, dense if i < first else moe) for i in range(layer_count(config)))
    return model_config(config, Stack(tuple(layers)))


def _gguf_attention(file: Metadata) -> Settings:
    biased = file.has_tensor(".attn_q.bias") or file.has_tensor(".attn_qkv.bias")
    return rope_settings(file) | {"attention_bias": biased}


def _gguf_dense(file: Metadata) -> Settings:
    # For a model that sees images, the converter moves the rows of q and k.
    if "rope.dimension_sections" in file:
        raise file.refusal("rope.dimension_sections")
    return _gguf_attention(file)


def _gguf_moe(file: Metadata) -> Settings:
    if file.integer("expert_gating_func", 2) != 2:  # sigmoid
        raise file.refusal("expert_gating_func")
    return _gguf_attention(file) | {
        "use_qk_norm": file.has_tensor(".attn_q_norm.weight"),
        "norm_topk_prob": file.flag("expert_weights_norm"),
        "routed_scaling_factor": file.number("expert_weights_scale", 1.0),
        "first_k_dense_replace": file.integer("leading_dense_block_count", 0, minimum=0),
        "n_group": file.integer("expert_group_count", 1),
        "topk_group": file.integer("expert_group_used_count", 1),
    }


_DENSE_GGUF = Gguf("glm4", DENSE_KEYS, _gguf_dense, SANDWICH_NORMS)
_MOE_KEYS = {
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
}
_MOE_NAMES = {"post_attention_layernorm": "post_attention_norm"}
_MOE_GGUF = Gguf("glm4moe", DENSE_KEYS | EXPERT_KEYS | _MOE_KEYS, _gguf_moe, _MOE_NAMES)
FAMILIES = {
    "glm": Family(("GlmForCausalLM",), _parse_dense, mtp_layouts=()),
    "glm4": Family(
        ("Glm4ForCausalLM",), _parse_dense, _DENSE_RENAMES, mtp_layouts=(), gguf=_DENSE_GGUF
    ),
    "glm4_moe": Family(
        ("Glm4MoeForCausalLM",), _parse_moe, mtp_layouts=(AFTER_THE_LAYERS,), gguf=_MOE_GGUF
    ),
}
