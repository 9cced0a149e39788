"""Qwen3.5, dense and MoE: Gated DeltaNet layers, with gated full attention in every fourth."""

from collections.abc import Callable
from dataclasses import replace

from truedraft_workers._native import MAX_HEAD_DIM, MAX_TAPS
from truedraft_workers.config.checkpoint import Conversion, DecoderConfig, Reordering
from truedraft_workers.config.model import Layer, MixerConfig, MlpConfig, MoeConfig, Stack
from truedraft_workers.config.recurrent import GatedDeltaConfig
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
from truedraft_workers.models.gguf import (
    DENSE_KEYS,
    EXPERT_KEYS,
    Gguf,
    Metadata,
    Settings,
    rope_settings,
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
    config, mlp = config.over(_DENSE), MlpConfig(config.integer("intermediate_size", 12288))
    return parse_hybrid(config, parse_delta(config), lambda _: mlp)


def _parse_moe(config: Fields) -> DecoderConfig:
    config = config.over(_MOE)
    moe = parse_experts(config)
    moe = replace(moe, router=replace(moe.router, normalized=True))
    return parse_hybrid(config, parse_delta(config), lambda _: moe)


def parse_experts(config: Fields) -> MoeConfig:
    return MoeConfig(
        parse_router(config, "num_experts"),
        MlpConfig(config.integer("moe_intermediate_size", 512)),
        shared=MlpConfig(config.integer("shared_expert_intermediate_size", 512)),
        shared_name="shared_expert",
        gated_shared=True,
    )


def parse_delta(config: Fields) -> GatedDeltaConfig:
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
    return delta


def parse_hybrid(
    config: Fields, delta: GatedDeltaConfig, mlp_of: Callable[[int], MlpConfig | MoeConfig]
) -> DecoderConfig:
    """For text, all three axes of M-RoPE have the same position, so it is ordinary rope."""
    require_values(config, attn_output_gate=True, routed_scaling_factor=1)
    require_silu(config, "output_gate_type")
    attention = replace(
        parse_attention(config, partial_rope=True), qk_norm="weighted", gate="in_q_proj"
    )
    mixers: dict[str, MixerConfig] = {"linear_attention": delta, "full_attention": attention}
    interval = config.integer("full_attention_interval", 4)
    kinds = layer_kinds(
        config,
        "layer_types",
        mixers,
        lambda index: "linear_attention" if (index + 1) % interval else "full_attention",
    )
    layers = tuple(Layer(mixers[kind], mlp_of(index)) for index, kind in enumerate(kinds))
    head_layer = Layer(attention, mlp_of(0))
    return model_config(config, Stack(layers, head_layer=head_layer, norm_offset=1.0))


def _gguf_settings(file: Metadata) -> Settings:
    size, heads = file.integer("ssm.inner_size"), file.integer("ssm.time_step_rank")
    if size % heads:
        raise file.refusal("ssm.inner_size")
    interval, kv_heads = file.integer("full_attention_interval", 4), "attention.head_count_kv"
    recurrent = [(index + 1) % interval > 0 for index in range(file.layers)]
    if "attention.recurrent_layers" in file:
        recurrent = file.flags("attention.recurrent_layers")
    elif len(counts := file.ids(kv_heads)) >= file.layers and 0 in counts:
        recurrent = [count == 0 for count in counts]
    kinds = ["linear_attention" if each else "full_attention" for each in recurrent]
    return rope_settings(file) | {"linear_value_head_dim": size // heads, "layer_types": kinds}


def _gguf_conversions(mixer: MixerConfig) -> dict[str, Conversion]:
    """The file has the first value head of every key head, then the second, and so on."""
    if not isinstance(mixer, GatedDeltaConfig):
        return {}
    if mixer.group == 1:
        return {"A_log": Conversion(values="negated_exp")}
    heads = Reordering(mixer.key_heads, mixer.group)
    values = replace(heads, unit=mixer.value_dim)
    after_keys = replace(values, start=2 * mixer.key_heads * mixer.key_dim)
    return {
        **dict.fromkeys(("in_proj_qkv", "conv1d"), Conversion(after_keys)),
        **dict.fromkeys(("in_proj_a", "in_proj_b", "dt_bias"), Conversion(heads)),
        "A_log": Conversion(heads, values="negated_exp"),
        "in_proj_z": Conversion(values),
        "out_proj": Conversion(inputs=values),
    }


_GGUF_KEYS = {
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_value_head_dim": "ssm.inner_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
}
_GGUF = Gguf(
    "qwen35",
    _GGUF_KEYS | DENSE_KEYS,
    _gguf_settings,
    {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    },
    _gguf_conversions,
    # These are Ollama's.
    renames=((r"\.ssm_dt$", ".ssm_dt.bias"), (r"^mtp\.layers\.0\.(?!mlp\.)", "blk.{layers}.")),
)
_SHARED_EXPERT = {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
MOE_GGUF = replace(_GGUF, architecture="qwen35moe", keys=_GGUF_KEYS | EXPERT_KEYS | _SHARED_EXPERT)
FAMILIES = {
    "qwen3_5": Family(
        ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"),
        _parse_dense,
        mtp_layouts=(UNDER_MTP,),
        gguf=_GGUF,
    ),
    "qwen3_5_moe": Family(
        ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
        _parse_moe,
        mtp_layouts=(UNDER_MTP,),
        gguf=MOE_GGUF,
    ),
}
