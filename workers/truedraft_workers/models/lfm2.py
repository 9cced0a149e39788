"""LFM2, dense and MoE: gated short convolutions, with attention in a few of the layers.

LFM2.5 has the same layers. LFM3 adds windows, a gate for each head, and norms after the sublayers.
"""

from collections.abc import Sequence
from dataclasses import replace

from truedraft_workers._native import MAX_TAPS
from truedraft_workers.config.attention import NO_WINDOW, ROPE_DIVISORS
from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.model import Layer, MixerConfig, MlpConfig, MoeConfig, Stack
from truedraft_workers.config.recurrent import ShortConvConfig
from truedraft_workers.models.base import (
    Family,
    layer_kinds,
    model_config,
    parse_attention,
    parse_router,
    parse_window,
    require_values,
)
from truedraft_workers.models.gguf import (
    DENSE_KEYS,
    EXPERT_KEYS,
    SANDWICH_NORMS,
    WINDOW,
    WINDOW_PATTERN,
    Gguf,
    Metadata,
    Settings,
    attention_types,
    rope_settings,
)
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.rope import STORED_DIVISORS, layer_rotary, rope_type
from truedraft_workers.utils.startup import SetupError

_CONV, _FULL, _SLIDING = "conv", "full_attention", "sliding_attention"
_COMMON = {
    "vocab_size": 65536,
    "hidden_size": 2048,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
}
_DENSE = _COMMON | {"hidden_size": 2560, "intermediate_size": 12288, "block_ffn_dim_multiplier": 1}
_MOE = _COMMON | {"num_experts": 32, "num_experts_per_tok": 4, "norm_topk_prob": True}
_LFM3 = _COMMON | {
    "vocab_size": 128000,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "sliding_window": 256,
    "conv_L_cache": 7,
}
_LFM3_ROPE = {
    _SLIDING: {"rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5},
}
_MAX_SIZE = 2**31

_SHARED_RENAMES = (
    (r"^model\.embedding_norm\.", "model.norm."),
    (r"\.operator_norm\.", ".input_layernorm."),
    (r"\.feed_forward\.", ".mlp."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
)
_RENAMES = (
    *_SHARED_RENAMES,
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.self_attn\.out_proj\.", ".self_attn.o_proj."),
    (r"\.([qk])_layernorm\.", r".\1_norm."),
    (r"\.expert_bias$", ".gate.e_score_correction_bias"),
)
_LFM3_RENAMES = (
    *_SHARED_RENAMES,
    (r"\.post_operator_norm\.", ".post_attention_layernorm."),
    (r"\.ffn_norm\.", ".pre_feedforward_layernorm."),
    (r"\.post_ffn_norm\.", ".post_feedforward_layernorm."),
    (r"\.g_proj\.", ".gate_proj."),
)


def _parse_dense(config: Fields) -> DecoderConfig:
    config = _completed(config, _DENSE)
    mlp = MlpConfig(_dense_size(config))
    layers = tuple(Layer(mixer, mlp) for mixer in _mixers(config))
    return model_config(config, Stack(layers), activation_key=None)


def _parse_moe(config: Fields) -> DecoderConfig:
    config = _completed(config, _MOE)
    if "layer_types" not in config:
        raise SetupError(f"{config.filename} gives no layer_types")
    router = replace(parse_router(config, "num_experts"), scoring="sigmoid")
    if config.flag("use_expert_bias", default=True):
        router = replace(router, choice="with_bias")
    moe = MoeConfig(router, MlpConfig(config.integer("moe_intermediate_size", 1792)))
    dense = MlpConfig(config.integer("intermediate_size", 7168))
    first = config.integer("num_dense_layers", 2, minimum=0)
    layers = (Layer(each, dense if i < first else moe) for i, each in enumerate(_mixers(config)))
    return model_config(config, Stack(tuple(layers)), activation_key=None)


def _parse_lfm3(config: Fields) -> DecoderConfig:
    config = _completed(config, _LFM3)
    require_values(config, use_sandwich_norm=True, rope_scaling=None)
    config = replace(config, values={**config.values, "rope_parameters": _lfm3_rope(config)})
    attention = parse_attention(replace(config, values={**config.values, "rope_parameters": None}))
    gated = config.flag("use_attention_gate", default=True)
    attention = replace(attention, qk_norm="weighted", gate="by_head" if gated else "none")
    mixers: dict[str, MixerConfig] = {_CONV: _short_conv(config)}
    for kind, window in ((_FULL, NO_WINDOW), (_SLIDING, parse_window(config))):
        rotary = layer_rotary(config, kind, attention.head_dim, {"rope_theta": 1e6})
        mixers[kind] = replace(attention, rotary=rotary, window=window)
    usual = (_SLIDING, _CONV, _FULL, _CONV)
    kinds = layer_kinds(config, "layer_types", mixers, lambda i: usual[i % 4] if i else _CONV)
    mlp = MlpConfig(config.integer("intermediate_size", 7680))
    layers = tuple(Layer(mixers[kind], mlp) for kind in kinds)
    stack = Stack(layers, post_norm_eps=config.number("rms_norm_eps"))
    return model_config(config, stack, activation_key=None)


def _lfm3_rope(config: Fields) -> Settings:
    """The first configs call partial rope "default". As in llama.cpp, it is proportional."""
    if "rope_parameters" not in config:
        return _LFM3_ROPE
    sections = config.section("rope_parameters")
    full = sections.section(_FULL)
    if rope_type(full) == "default" and full.number("partial_rotary_factor", 1.0) < 1:
        return {**sections.values, _FULL: {**full.values, "rope_type": "proportional"}}
    return dict(sections.values)


def _completed(config: Fields, defaults: Settings) -> Fields:
    """With the defaults, and under the keys that other families use."""
    eps = config.number("norm_eps", config.number("rms_norm_eps", 1e-5))
    require_values(config, conv_bias=False, block_use_swiglu=True, rms_norm_eps=eps)
    tied = config.flag("tie_embedding", config.flag("tie_word_embeddings", default=True))
    usual = {"rms_norm_eps": eps, "tie_word_embeddings": tied}
    return replace(config, values={**defaults, **config.values, **usual})


def _short_conv(config: Fields) -> ShortConvConfig:
    taps = config.integer("conv_L_cache", minimum=2, maximum=MAX_TAPS)
    return ShortConvConfig(config.integer("hidden_size"), taps)


def _mixers(config: Fields) -> list[MixerConfig]:
    require_values(config, attention_bias=False)
    attention = replace(parse_attention(config), qk_norm="weighted")
    mixers: dict[str, MixerConfig] = {_CONV: _short_conv(config), _FULL: attention}
    listed, full = "full_attn_idxs" in config, set(config.ids("full_attn_idxs"))
    kinds = layer_kinds(
        config, "layer_types", mixers, lambda i: _CONV if listed and i not in full else _FULL
    )
    return [mixers[kind] for kind in kinds]


def _dense_size(config: Fields) -> int:
    """A config may give the size of an MLP without a gate, which has two matrices and not three."""
    size = config.integer("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", default=True):
        return size
    size = 2 * size // 3
    if "block_ffn_dim_multiplier" in config:
        unit = config.integer("block_multiple_of", 256)
        scaled = int(min(config.number("block_ffn_dim_multiplier") * size, _MAX_SIZE))
        size = -(-scaled // unit) * unit
    if not 0 < size < _MAX_SIZE:
        raise SetupError(f"block_auto_adjust_ff_dim gives the MLPs a size of {size}")
    return size


def _gguf_kinds(file: Metadata, attention: Sequence[str]) -> Settings:
    """A layer without KV heads is a convolution."""
    counts = file.ids("attention.head_count_kv")
    if len(counts) != file.layers:
        raise SetupError(f"{file.prefix}attention.head_count_kv must have a value for each layer")
    kinds = [kind if count else _CONV for kind, count in zip(attention, counts, strict=True)]
    return {"layer_types": kinds}


def _gguf_dense(file: Metadata) -> Settings:
    kinds = _gguf_kinds(file, [_FULL] * file.layers)
    return rope_settings(file) | kinds | {"block_auto_adjust_ff_dim": False}


def _gguf_moe(file: Metadata) -> Settings:
    if file.integer("expert_gating_func", 2) != 2:  # sigmoid
        raise file.refusal("expert_gating_func")
    return _gguf_dense(file) | {
        "num_dense_layers": file.integer("leading_dense_block_count", 0, minimum=0),
        "routed_scaling_factor": file.number("expert_weights_scale", 1.0),
        "use_expert_bias": file.has_tensor(".exp_probs_b.bias"),
    }


def _gguf_lfm3(file: Metadata) -> Settings:
    """The stored divisors keep the last pairs of the full layers from turning."""
    full = {"rope_theta": file.number("rope.freq_base")}
    return _gguf_kinds(file, attention_types(file.flags(WINDOW_PATTERN))) | {
        "rope_parameters": {
            _FULL: full | {STORED_DIVISORS: ROPE_DIVISORS in file.tensors},
            _SLIDING: {"rope_theta": file.number("rope.freq_base_swa")},
        },
        "use_attention_gate": file.has_tensor(".attn_gate.weight"),
    }


_KEYS = DENSE_KEYS | {"conv_L_cache": "shortconv.l_cache"}
_NAMES = {f"conv.{name}": f"shortconv.{name}" for name in ("conv", "in_proj", "out_proj")}
_GGUF = Gguf("lfm2", _KEYS, _gguf_dense, _NAMES | {"norm": "token_embd_norm"})
_MOE_GGUF = Gguf("lfm2moe", _KEYS | EXPERT_KEYS, _gguf_moe, _GGUF.names)
_LFM3_GGUF = Gguf(
    "lfm3",
    _KEYS | {"sliding_window": WINDOW},
    _gguf_lfm3,
    _NAMES | SANDWICH_NORMS | {"self_attn.gate_proj": "attn_gate"},
)
FAMILIES = {
    "lfm2": Family(("Lfm2ForCausalLM", "LFM2ForCausalLM"), _parse_dense, _RENAMES, (), gguf=_GGUF),
    "lfm2_moe": Family(("Lfm2MoeForCausalLM",), _parse_moe, _RENAMES, (), gguf=_MOE_GGUF),
    "lfm3": Family(("Lfm3ForCausalLM",), _parse_lfm3, _LFM3_RENAMES, (), gguf=_LFM3_GGUF),
}
