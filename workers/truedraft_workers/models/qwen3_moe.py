"""Qwen3-MoE: Qwen3's attention, with a softmax mixture of experts in place of most MLPs.

Qwen2-MoE has Qwen2's attention, and a gated shared expert too.
"""

from dataclasses import replace

from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.model import Layer, MlpConfig, MoeConfig, Stack
from truedraft_workers.models.base import (
    Family,
    layer_count,
    layer_kinds,
    model_config,
    parse_attention,
    parse_router,
    parse_window,
    require_values,
)
from truedraft_workers.models.gguf import EXPERT_KEYS, Gguf, Metadata, Settings, rope_settings
from truedraft_workers.models.hf_config import Fields

# What transformers assumes for keys that `config.json` leaves out.
_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "sliding_window": 4096,
}
_QWEN2_DEFAULTS = _DEFAULTS | {
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}


def _mlps(config: Fields, shared: MlpConfig | None = None) -> list[MlpConfig | MoeConfig]:
    require_values(config, routed_scaling_factor=1)
    dense = MlpConfig(config.integer("intermediate_size"))
    expert = MlpConfig(config.integer("moe_intermediate_size"))
    moe = MoeConfig(parse_router(config, "num_experts"), expert)
    if shared:
        moe = replace(moe, shared=shared, shared_name="shared_expert", gated_shared=True)
    step, mlp_only = config.integer("decoder_sparse_step", 1), config.ids("mlp_only_layers")
    return [dense if (i + 1) % step or i in mlp_only else moe for i in range(layer_count(config))]


def _parse(config: Fields) -> DecoderConfig:
    config = config.over(_DEFAULTS)
    attention = replace(parse_attention(config), qk_norm="weighted")
    if config.flag("use_sliding_window"):
        attention = replace(attention, window=parse_window(config))
    return model_config(config, Stack(tuple(Layer(attention, mlp) for mlp in _mlps(config))))


def _parse_qwen2(config: Fields) -> DecoderConfig:
    config = config.over(_QWEN2_DEFAULTS)
    require_values(config, use_sliding_window=False)
    layer_kinds(config, "layer_types", ["full_attention"], lambda _: "full_attention")
    bias = config.flag("qkv_bias", default=True)
    attention = replace(parse_attention(config), qkv_bias=bias, o_bias=False)
    mlps = _mlps(config, MlpConfig(config.integer("shared_expert_intermediate_size")))
    return model_config(config, Stack(tuple(Layer(attention, mlp) for mlp in mlps)))


def _qwen2_gguf_settings(file: Metadata) -> Settings:
    """Early files do not give the experts' sizes."""
    settings = rope_settings(file) | {"qkv_bias": file.has_tensor(".attn_q.bias")}
    for key, name in (("moe", "exps"), ("shared_expert", "shexp")):
        if (down := file.tensors.get(f"blk.0.ffn_down_{name}.weight")) and down.shape:
            settings[f"{key}_intermediate_size"] = down.shape[-1]
    return settings


_GGUF = Gguf("qwen3moe", EXPERT_KEYS, lambda file: rope_settings(file) | {"norm_topk_prob": True})
_QWEN2_GGUF = Gguf("qwen2moe", EXPERT_KEYS, _qwen2_gguf_settings)
FAMILIES = {
    "qwen2_moe": Family(("Qwen2MoeForCausalLM",), _parse_qwen2, mtp_layouts=(), gguf=_QWEN2_GGUF),
    "qwen3_moe": Family(("Qwen3MoeForCausalLM",), _parse, gguf=_GGUF),
}
