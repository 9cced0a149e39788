"""Granite: Llama's layers, with constant factors on the embedding, the attention scores, each
sublayer's output and the logits. Granite MoE has a softmax mixture of experts in every layer.
"""

from dataclasses import replace

from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.model import Layer, MlpConfig, MoeConfig, Stack
from truedraft_workers.models import llama
from truedraft_workers.models.base import (
    Family,
    family_name,
    layer_count,
    model_config,
    parse_attention,
    parse_router,
)
from truedraft_workers.models.gguf import (
    DENSE_KEYS,
    Gguf,
    Metadata,
    Settings,
    interleaved_rope,
)
from truedraft_workers.models.hf_config import Fields

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
_MOE_RENAMES = (
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
    (r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
    (r"\.mlp\.router(\.layer)?\.", ".mlp.gate."),
)


def _mlp(config: Fields) -> MlpConfig | MoeConfig:
    size = config.integer("intermediate_size")
    if family_name(config) == "granite":
        return MlpConfig(size, bias=config.flag("mlp_bias"))
    router = replace(parse_router(config, "num_local_experts"), normalized=True, scale=1.0)
    return MoeConfig(router, MlpConfig(size))


def _parse(config: Fields) -> DecoderConfig:
    config = config.over(_DEFAULTS)
    attention = replace(
        parse_attention(config),
        score_scale=config.number("attention_multiplier", 1.0),
    )
    stack = Stack(
        (Layer(attention, _mlp(config)),) * layer_count(config),
        embedding_multiplier=config.number("embedding_multiplier", 1.0),
        residual_multiplier=config.number("residual_multiplier", 1.0),
        logit_multiplier=1 / config.number("logits_scaling", 1.0),
    )
    return model_config(config, stack)


def _gguf_settings(file: Metadata) -> Settings:
    # For this architecture, llama.cpp takes the key as a switch for rope.
    if not file.flag("rope.scaling.finetuned", default=True):
        raise file.refusal("rope.scaling.finetuned")
    return llama.gguf_settings(file)


_KEYS = DENSE_KEYS | {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_MOE_KEYS = _KEYS | {
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
}
_GGUF = Gguf("granite", _KEYS, _gguf_settings, conversions=interleaved_rope)
_MOE_GGUF = replace(_GGUF, architecture="granitemoe", keys=_MOE_KEYS)
FAMILIES = {
    "granite": Family(("GraniteForCausalLM",), _parse, mtp_layouts=(), gguf=_GGUF),
    "granitemoe": Family(
        ("GraniteMoeForCausalLM",), _parse, _MOE_RENAMES, mtp_layouts=(), gguf=_MOE_GGUF
    ),
}
