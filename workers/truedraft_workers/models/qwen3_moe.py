"""Qwen3-MoE: Qwen3's attention, with a softmax mixture of experts in place of most MLPs."""

from dataclasses import replace

from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.model import Layer, MlpConfig, MoeConfig, Stack
from truedraft_workers.models.base import (
    Family,
    layer_count,
    model_config,
    parse_attention,
    parse_router,
    parse_window,
    require_values,
)
from truedraft_workers.models.gguf import EXPERT_KEYS, Gguf, rope_settings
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


def _parse(config: Fields) -> DecoderConfig:
    config = config.over(_DEFAULTS)
    require_values(config, routed_scaling_factor=1)
    attention = replace(parse_attention(config), qk_norm="weighted")
    if config.flag("use_sliding_window"):
        attention = replace(attention, window=parse_window(config))
    dense = MlpConfig(config.integer("intermediate_size"))
    expert = MlpConfig(config.integer("moe_intermediate_size"))
    moe = MoeConfig(parse_router(config, "num_experts"), expert)
    step, mlp_only = config.integer("decoder_sparse_step", 1), config.ids("mlp_only_layers")
    layers = tuple(
        Layer(attention, dense if (index + 1) % step or index in mlp_only else moe)
        for index in range(layer_count(config))
    )
    return model_config(config, Stack(layers))


_GGUF = Gguf("qwen3moe", EXPERT_KEYS, lambda file: rope_settings(file) | {"norm_topk_prob": True})
FAMILY = Family(("Qwen3MoeForCausalLM",), _parse, gguf=_GGUF)
