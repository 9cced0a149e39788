"""dots3note: multi-head latent attention (MLA), and a sigmoid mixture of experts.

A layer either attends to the tokens that an indexer picks, or has a sliding window and other sizes.
"""

from dataclasses import replace

from truedraft_workers.config.attention import IndexerConfig, LatentAttentionConfig, Window
from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.model import Layer, MlpConfig, MoeConfig, Stack
from truedraft_workers.models.base import (
    AFTER_THE_LAYERS,
    Family,
    layer_kinds,
    model_config,
    parse_router,
    require_values,
    with_expert_groups,
)
from truedraft_workers.models.gguf import (
    DENSE_KEYS,
    EXPERT_KEYS,
    INDEXER_KEYS,
    WINDOW,
    WINDOW_PATTERN,
    Gguf,
    Metadata,
    Settings,
    attention_types,
)
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.rope import parse_rotary, rope_section
from truedraft_workers.utils.startup import SetupError

_DEFAULTS = {
    "vocab_size": 152064,
    "hidden_size": 5120,
    "num_hidden_layers": 46,
    "max_position_embeddings": 524288,
    "rms_norm_eps": 1e-5,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_FULL, _INDEXED, _SLIDING = "full_attention", "indexed_attention", "sliding_attention"
_SLIDING_SHAPE = {
    "num_attention_heads": 64,
    "q_lora_rank": 1024,
    "kv_lora_rank": 1024,
    "head_dim": 256,
    "qk_nope_head_dim": 192,
    "v_head_dim": 128,
}


def _parse(config: Fields) -> DecoderConfig:
    config = config.over(_DEFAULTS)
    require_values(config, attention_bias=False, mlp_bias=False, scoring_func="sigmoid")
    require_values(config, apply_mla_qkv_lora_rescale=True, indexer_rope_interleave=True)
    dense = MlpConfig(config.integer("intermediate_size", 13824))
    mlps: dict[str, MlpConfig | MoeConfig] = {"dense": dense, "sparse": _moe(config)}
    first = config.integer("first_k_dense_replace", 1, minimum=0)
    pattern = config.ids("moe_layer_freq")

    def default_mlp(index: int) -> str:
        listed = (
            any(pattern[index : index + 1]) if len(pattern) > 1 else index % max([*pattern, 1]) == 0
        )
        return "sparse" if index >= first and listed else "dense"

    kinds = _attention_kinds(config)
    mlp_kinds = layer_kinds(config, "mlp_layer_types", mlps, default_mlp)
    mixers = [_attention(config, kind, index) for index, kind in enumerate(kinds)]
    layers = tuple(Layer(mixer, mlps[kind]) for mixer, kind in zip(mixers, mlp_kinds, strict=True))
    sliding = (
        mixers[kinds.index(_SLIDING)] if _SLIDING in kinds else _attention(config, _SLIDING, -1)
    )
    return model_config(config, Stack(layers, head_layer=Layer(sliding, dense)))


def _attention_kinds(config: Fields) -> list[str]:
    """`use_dsa` says whether full layers are indexed. transformers writes them out instead."""
    slides = config.flag("use_sliding_window", default=True)
    kinds = layer_kinds(
        config,
        "layer_types",
        (_FULL, _INDEXED, _SLIDING),
        lambda index: _SLIDING if slides and index >= 2 and index % 4 != 1 else _INDEXED,
    )
    if "per_layer_config" in config and "use_dsa" not in config:
        return list(kinds)
    full = _INDEXED if config.flag("use_dsa", default=True) else _FULL
    return [kind if kind == _SLIDING else full for kind in kinds]


def _attention(config: Fields, kind: str, index: int) -> LatentAttentionConfig:
    shape = _shape(config, kind, index)
    theta_key, default = ("swa_rope_theta", 5e4) if kind == _SLIDING else ("rope_theta", 8e7)
    theta = config.number(theta_key, default)
    rope = rope_section(config)
    if nested := [key for key in (kind, _FULL, _INDEXED) if key in rope]:
        rope = rope.section(nested[0])
    rotated = shape.integer("qk_rope_head_dim", 64)
    attention = LatentAttentionConfig(
        heads=shape.integer("num_attention_heads", 128),
        q_rank=shape.integer("q_lora_rank", 1024),
        kv_rank=shape.integer("kv_lora_rank", 512),
        nope_dim=shape.integer("qk_nope_head_dim", 128),
        value_dim=shape.integer("v_head_dim", 128),
        rotary=parse_rotary(config, rope.over({"rope_theta": theta}), rotated, ("llama3",)),
        split_kv_b=config.flag("split_kv_b_proj"),
    )
    if kind == _SLIDING:
        size = config.integer("sliding_window", config.integer("sliding_window_size", 512))
        return replace(attention, window=Window(size - 1))
    indexer = IndexerConfig(
        shape.integer("index_n_heads", 64),
        shape.integer("index_head_dim", 128, minimum=rotated),
        shape.integer("index_topk", 2048),
    )
    return replace(attention, indexer=indexer) if kind == _INDEXED else attention


def _shape(config: Fields, kind: str, index: int) -> Fields:
    """The sizes of one layer's attention, under the keys of a full layer."""
    if "per_layer_config" in config:
        layers = config.section("per_layer_config")
        keys = [key for key in layers.values if key.isdecimal() and int(key) == index]
        return layers.section(keys[0]).over(config.values) if keys else config
    if kind != _SLIDING:
        return config
    own = {key: config.integer(f"swa_{key}", default) for key, default in _SLIDING_SHAPE.items()}
    rotated = config.integer("swa_qk_rope_head_dim", own["head_dim"] - own["qk_nope_head_dim"])
    return Fields(config.filename, own | {"qk_rope_head_dim": rotated})


def _moe(config: Fields) -> MoeConfig:
    router = with_expert_groups(config, parse_router(config, "n_routed_experts"))
    size = config.integer("shared_experts_intermediate_size", 1536)
    size = config.integer("moe_shared_expert_intermediate_size", size)
    return MoeConfig(
        replace(router, scoring="sigmoid", choice="with_bias"),
        MlpConfig(config.integer("moe_intermediate_size", 1536)),
        shared=MlpConfig(size * config.integer("n_shared_experts", 1)),
    )


def _gguf_settings(file: Metadata) -> Settings:
    sliding, heads = file.flags(WINDOW_PATTERN), file.ids("attention.head_count")
    if file.flags("attention.indexer.types") != [not each for each in sliding]:
        raise file.refusal("attention.indexer.types")
    if file.integer("expert_gating_func") != 2:  # sigmoid
        raise file.refusal("expert_gating_func")
    settings: Settings = {
        "layer_types": attention_types(sliding),
        "norm_topk_prob": file.flag("expert_weights_norm"),
        "routed_scaling_factor": file.number("expert_weights_scale", 1.0),
        "split_kv_b_proj": True,
    }
    rotated = file.integer("rope.dimension_count")
    for ours, theirs, slides in (("", "", False), ("swa_", "_swa", True)):
        # MTP blocks slide.
        own = {n for i, n in enumerate(heads) if all(sliding[i : i + 1]) == slides} or set(heads)
        if len(own) != 1:
            raise SetupError(f"{file.prefix}attention.head_count must agree for layers of a kind")
        size = file.integer(f"attention.key_length_mla{theirs}", minimum=rotated + 1)
        settings[f"{ours}num_attention_heads"] = own.pop()
        settings[f"{ours}qk_nope_head_dim"] = size - rotated
    return settings


_GGUF = Gguf(
    "dots3note",
    {
        **DENSE_KEYS,
        **EXPERT_KEYS,
        **INDEXER_KEYS,
        "first_k_dense_replace": "leading_dense_block_count",
        "n_shared_experts": "expert_shared_count",
        "shared_experts_intermediate_size": "expert_feed_forward_length",
        "sliding_window": WINDOW,
        **dict.fromkeys(("q_lora_rank", "swa_q_lora_rank"), "attention.q_lora_rank"),
        **dict.fromkeys(("qk_rope_head_dim", "swa_qk_rope_head_dim"), "rope.dimension_count"),
        "kv_lora_rank": "attention.kv_lora_rank",
        "v_head_dim": "attention.value_length_mla",
        "swa_num_attention_heads": "attention.head_count",
        "swa_kv_lora_rank": "attention.kv_lora_rank_swa",
        "swa_v_head_dim": "attention.value_length_mla_swa",
        "swa_rope_theta": "rope.freq_base_swa",
    },
    _gguf_settings,
    {
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.k_rope_only_layernorm": "attn_k_norm",
        "self_attn.k_b_proj": "attn_k_b",
        "self_attn.v_b_proj": "attn_v_b",
        "self_attn.g_proj": "attn_gate",
        "self_attn.indexer.wq_b": "indexer.attn_q_b",
        "self_attn.indexer.wk": "indexer.attn_k",
        "self_attn.indexer.weights_proj": "indexer.proj",
        "self_attn.indexer.k_norm": "indexer.k_norm",
    },
)
_PREFIXES = {**AFTER_THE_LAYERS.prefixes, "embed_tokens.": "model.mtp.embed_tokens."}
FAMILIES = {
    "dots3_note": Family(
        ("Dots3NoteForCausalLM", "Dots3NoteForConditionalGeneration"),
        _parse,
        mtp_layouts=(replace(AFTER_THE_LAYERS, prefixes=_PREFIXES, default_count=1),),
        gguf=_GGUF,
    )
}
