"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5-MoE's layers, with fused projections in DeltaNet."""

from dataclasses import replace

from truedraft_workers.config.checkpoint import Conversion, DecoderConfig
from truedraft_workers.config.model import MlpConfig
from truedraft_workers.models.base import UNDER_MTP, Family, require_values
from truedraft_workers.models.gguf import Metadata, Settings
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.qwen3_5 import MOE_GGUF, parse_delta, parse_experts, parse_hybrid

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.25,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}
_SPLIT_QKVZ = "split_qkvz"


def _parse(config: Fields) -> DecoderConfig:
    config = config.over(_DEFAULTS)
    require_values(config, use_sliding_window=False)
    delta = replace(parse_delta(config), fused_qkvz=not config.flag(_SPLIT_QKVZ), fused_ba=True)
    dense, moe = MlpConfig(config.integer("intermediate_size")), parse_experts(config)
    step, mlp_only = config.integer("decoder_sparse_step", 1), set(config.ids("mlp_only_layers"))
    return parse_hybrid(
        config, delta, lambda index: dense if (index + 1) % step or index in mlp_only else moe
    )


def _gguf_settings(file: Metadata) -> Settings:
    """The converter splits `in_proj_qkvz` as Qwen3.5 has it. Its first versions left it whole."""
    return MOE_GGUF.settings(file) | {_SPLIT_QKVZ: not file.has_tensor(".ssm_in.weight")}


_GGUF = replace(
    MOE_GGUF,
    architecture="qwen3next",
    settings=_gguf_settings,
    names={
        **MOE_GGUF.names,
        "linear_attn.in_proj_qkvz": "ssm_in",
        "linear_attn.in_proj_ba": "ssm_ba",
    },
    conversions=lambda _: {"A_log": Conversion(values="negated_exp")},
)
FAMILIES = {
    "qwen3_next": Family(
        ("Qwen3NextForCausalLM",),
        _parse,
        mtp_layouts=(replace(UNDER_MTP, default_count=1),),
        gguf=_GGUF,
    )
}
