"""DeepSeek-V4: attention over a sliding window and compressed KV entries, a mixture of experts,
and hyper-connections between several residual streams. Its files hold an MTP head or DSpark.
"""

from collections.abc import Collection
from dataclasses import replace
from itertools import count

from truedraft_workers._native import MAX_STREAMS
from truedraft_workers.config.attention import (
    CompressedAttentionConfig,
    IndexerConfig,
    Rotary,
    Window,
)
from truedraft_workers.config.checkpoint import DecoderConfig
from truedraft_workers.config.drafter import BlockMask, DFlashConfig
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.config.model import (
    Layer,
    MlpConfig,
    MoeConfig,
    ScoringFunction,
    Stack,
    Streams,
)
from truedraft_workers.models.base import (
    Family,
    MtpLayout,
    StoredDrafter,
    layer_kinds,
    model_config,
    parse_router,
    require_multiple,
    require_values,
)
from truedraft_workers.models.gguf import (
    EXPERT_KEYS,
    INDEXER_KEYS,
    WINDOW,
    Gguf,
    Metadata,
    Settings,
    yarn_settings,
)
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.rope import parse_rotary, rope_section, rotated_columns
from truedraft_workers.utils.startup import SetupError

_DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-6,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
}
_SLIDING = "sliding_attention"
_SPARSE = "compressed_sparse_attention"
_HEAVY = "heavily_compressed_attention"
_BY_RATIO = {0: _SLIDING, 4: _SPARSE, 128: _HEAVY}
_SCORINGS: dict[str, ScoringFunction] = {
    "sqrtsoftplus": "sqrt_softplus",
    "sigmoid": "sigmoid",
    "softmax": "softmax",
}

# These accept the published tensor names, those of transformers, and the mix of both that it saves.
_RENAMES = (
    (r"^(model\.)?(embed|embed_tokens)\.", "model.embed_tokens."),
    (r"^(model\.)?head\.", "lm_head."),
    (r"^(?=layers\.|norm\.|hc_head)", "model."),
    (r"^(mtp\.\d+)\.(embed|emb\.tok_emb)\.", r"\1.embed_tokens."),
    (r"^(mtp\.\d+)\.head\.", r"\1.lm_head."),
    (r"\.hc_head(_|\.hc_)", ".hc_head."),
    (r"\.hc_(attn|ffn)_", r".\1_hc."),
    (r"\.fn$", ".fn.weight"),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.attn\.", ".self_attn."),
    (r"\.ffn\.", ".mlp."),
    (r"\.attn_sink$", ".sinks"),
    (r"\.indexer\.compressor\.", ".indexer."),
    (r"\.self_attn\.indexer\.", ".self_attn.compressor.indexer."),
    (r"\.indexer\.weights_proj\.", ".indexer.scorer.weights_proj."),
    (r"\.(self_attn|compressor|indexer)\.norm\.", r".\1.kv_norm."),
    (r"\.q_norm\.", ".q_a_norm."),
    (r"\.ape$", ".position_bias"),
    (r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.", r".\1_proj."),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
)

_BESIDE_THE_LAYER = (
    "enorm", "hnorm", "e_proj", "h_proj", "eh_proj", "hc_head", "norm", "embed_tokens", "lm_head",
)  # fmt: skip
_MTP_LAYOUT = MtpLayout(
    "num_nextn_predict_layers",
    {f"{name}.": f"mtp.{{head}}.{name}." for name in _BESIDE_THE_LAYER}
    | {"layers.0.": "mtp.{head}."},
)
_IN_THE_LAST_STAGE = ("hc_head", "norm", "markov_head", "confidence_head", "lm_head")


def _parse(config: Fields) -> DecoderConfig:
    config = config.over(_DEFAULTS)
    require_values(config, attention_bias=False, mlp_bias=False, hc_pre_from_prev_sublayer=False)
    require_values(config, num_key_value_heads=1, n_shared_experts=1, norm_topk_prob=True)
    mixers, moe = _attentions(config), _moe(config)
    mlps = {
        "moe": moe,
        "hash_moe": replace(moe, router=replace(moe.router, choice="by_token")),
    }
    hashed, ratios = config.integer("num_hash_layers", 3, minimum=0), config.ids("compress_ratios")

    def default_attention(index: int) -> str:
        if not ratios:
            return _SPARSE if index >= 2 and index % 2 else _HEAVY
        if index >= len(ratios) or ratios[index] not in _BY_RATIO:
            raise SetupError("compress_ratios must give 0, 4 or 128 for each layer")
        return _BY_RATIO[ratios[index]]

    kinds = zip(
        layer_kinds(config, "layer_types", mixers, default_attention),
        layer_kinds(config, "mlp_layer_types", mlps, lambda i: "hash_moe" if i < hashed else "moe"),
        strict=True,
    )
    streams = Streams(
        config.integer("hc_mult", 4, maximum=MAX_STREAMS),
        config.integer("hc_sinkhorn_iters", 20),
        config.number("hc_eps", 1e-6),
    )
    layers = tuple(Layer(mixers[mixer], mlps[mlp]) for mixer, mlp in kinds)
    stack = Stack(layers, head_layer=Layer(mixers[_SLIDING], moe), streams=streams)
    return model_config(config, stack)


def _attentions(config: Fields) -> dict[str, CompressedAttentionConfig]:
    head_dim = config.integer("head_dim", 512)
    main, compress = _rotaries(config, head_dim)
    sliding = CompressedAttentionConfig(
        heads=config.integer("num_attention_heads", 64),
        head_dim=head_dim,
        q_rank=config.integer("q_lora_rank", 1024),
        output_groups=config.integer("o_groups", 8),
        output_rank=config.integer("o_lora_rank", 1024),
        rotary=main,
        window=Window(config.integer("sliding_window", 128) - 1),
    )
    require_multiple("num_attention_heads", sliding.heads, "o_groups", sliding.output_groups)
    indexer = IndexerConfig(
        config.integer("index_n_heads", 64),
        config.integer("index_head_dim", 128, minimum=compress.size),
        config.integer("index_topk", 512),
    )
    compressed = replace(sliding, rotary=compress)
    return {
        _SLIDING: sliding,
        _SPARSE: replace(compressed, ratio=_ratio(config, _SPARSE, "csa", 4), indexer=indexer),
        _HEAVY: replace(compressed, ratio=_ratio(config, _HEAVY, "hca", 128)),
    }


def _ratio(config: Fields, kind: str, short: str, default: int) -> int:
    ratio = config.section("compress_rates").integer(kind, default, minimum=2, maximum=4096)
    ratio = config.integer(f"compress_rate_{short}", ratio, minimum=2, maximum=4096)
    if ratio % PAGE_TOKENS and PAGE_TOKENS % ratio:
        raise SetupError(f"a compress rate of {ratio} must divide {PAGE_TOKENS} or be a multiple")
    return ratio


def _rotaries(config: Fields, head_dim: int) -> tuple[Rotary, Rotary]:
    """The rope of layers without and with compression. As published, only the latter has YaRN."""
    rope = rope_section(config)
    size = config.integer("qk_rope_head_dim", head_dim // 8)
    size = rotated_columns(config, head_dim, size / head_dim)
    if "main" in rope and "compress" in rope:
        main, compress = rope.section("main"), rope.section("compress")
    else:
        main = Fields(config.filename, {"rope_theta": config.number("rope_theta", 1e4)})
        theta = {"rope_theta": config.number("compress_rope_theta", 1.6e5)}
        compress = Fields(config.filename, {"attention_factor": 1.0, **rope.values, **theta})
    return _rotary(config, main, size), _rotary(config, compress, size)


def _rotary(config: Fields, rope: Fields, size: int) -> Rotary:
    rotary = parse_rotary(config, rope, size, ("yarn",))
    if rotary.scaling and rope.values.get("attention_factor") != 1:
        raise SetupError("yarn rope scaling needs attention_factor 1 in this family")
    return rotary


def _moe(config: Fields) -> MoeConfig:
    router = parse_router(config, "n_routed_experts")
    scoring = config.text("scoring_func", "sqrtsoftplus")
    if scoring not in _SCORINGS:
        raise SetupError(f"scoring_func {scoring} is not supported; use {', '.join(_SCORINGS)}")
    expert = MlpConfig(
        config.integer("moe_intermediate_size", 2048), limit=config.number("swiglu_limit", 10.0)
    )
    router = replace(router, scoring=_SCORINGS[scoring], choice="with_bias")
    return MoeConfig(router, expert, shared=expert)


def _find_dspark(
    config: Fields, model: DecoderConfig, tensors: Collection[str]
) -> StoredDrafter | None:
    """DSpark's layers are like the MTP head's. Each sees the block and a window before it."""
    if not ("mtp.0.main_proj.weight" in tensors if tensors else "dspark_block_size" in config):
        return None
    taps = tuple(layer + 1 for layer in config.ids("dspark_target_layer_ids"))
    if not taps:
        raise SetupError(f"{config.filename} gives no dspark_target_layer_ids")
    stored = next(i for i in count() if f"mtp.{i}.input_layernorm.weight" not in tensors)
    stages, layer = stored or config.integer("dspark_stages", len(taps)), model.stack.head_layer
    assert layer and isinstance(layer.mixer, CompressedAttentionConfig)
    window = BlockMask(reach=(layer.mixer.window.behind or 0) + 1, from_anchor=True)
    dspark = DFlashConfig(
        block_size=config.integer("dspark_block_size"),
        mask_token_id=config.integer("dspark_noise_token_id", minimum=0),
        taps=taps,
        masks=(window,) * stages,
        sample_from_anchor=True,
        markov_rank=config.integer("dspark_markov_rank"),
        confidence_head=True,
        confidence_reads_markov=True,
        raw_confidence=True,
    )
    prefixes = {
        "fc.": "mtp.0.main_proj.",
        "hidden_norm.": "mtp.0.main_norm.",
        "embed_tokens.": "mtp.0.embed_tokens.",
        **{f"layers.{stage}.": f"mtp.{stage}." for stage in range(stages)},
        **{f"{name}.": f"mtp.{stages - 1}.{name}." for name in _IN_THE_LAST_STAGE},
    }
    return StoredDrafter(model.as_head(stages), dspark, prefixes)


def _gguf_settings(file: Metadata) -> Settings:
    scorings = {1: "softmax", 2: "sigmoid", 4: "sqrtsoftplus"}
    if (scoring := file.integer("expert_gating_func", 4)) not in scorings:
        raise file.refusal("expert_gating_func")
    shared_limit = "swiglu_clamp_shexp"
    if shared_limit in file and file.uniform(shared_limit) != file.uniform("swiglu_clamp_exp"):
        raise file.refusal(shared_limit)
    return yarn_settings(file) | {
        "scoring_func": scorings[scoring],
        "compress_ratios": list(file.ids("attention.compress_ratios")) or [-1],
        "joined_mtp_projections": True,
    }


GGUF = Gguf(
    "deepseek4",
    {
        **EXPERT_KEYS,
        **INDEXER_KEYS,
        "sliding_window": WINDOW,
        "q_lora_rank": "attention.q_lora_rank",
        "o_groups": "attention.output_group_count",
        "o_lora_rank": "attention.output_lora_rank",
        "compress_ratios": "attention.compress_ratios",
        "compress_rope_theta": "attention.compress_rope_freq_base",
        "n_shared_experts": "expert_shared_count",
        "norm_topk_prob": "expert_weights_norm",
        "routed_scaling_factor": "expert_weights_scale",
        "swiglu_limit": "swiglu_clamp_exp",
        "num_hash_layers": "hash_layer_count",
        "hc_mult": "hyper_connection.count",
        "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
        "hc_eps": "hyper_connection.epsilon",
    },
    _gguf_settings,
    {
        "self_attn.q_a_norm": "attn_q_a_norm",
        "self_attn.kv_proj": "attn_kv",
        "self_attn.kv_norm": "attn_kv_a_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "self_attn.o_a_proj": "attn_output_a",
        "self_attn.o_b_proj": "attn_output_b",
        "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
        "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
        "mlp.gate.tid2eid": "ffn_gate_tid2eid.weight",
        **{
            f"self_attn.{module}.{ours}": f"{owner}_compressor_{theirs}.weight"
            for module, owner in (("compressor", "attn"), ("compressor.indexer", "indexer"))
            for ours, theirs in (
                ("kv_proj.weight", "kv"),
                ("gate_proj.weight", "gate"),
                ("position_bias", "ape"),
                ("kv_norm.weight", "norm"),
            )
        },
        **{
            f"{ours}.{part}": f"{theirs}_{part.removesuffix('.weight')}.weight"
            for ours, theirs in (
                ("attn_hc", "hc_attn"),
                ("ffn_hc", "hc_ffn"),
                ("hc_head", "output_hc"),
            )
            for part in ("fn.weight", "base", "scale")
        },
    },
)
ENCODER_FILE = "encoding/encoding_dsv4.py"
FAMILIES = {
    "deepseek_v4": Family(
        ("DeepseekV4ForCausalLM",),
        _parse,
        _RENAMES,
        (_MTP_LAYOUT,),
        _find_dspark,
        GGUF,
        (ENCODER_FILE,),
    )
}
