"""Qwen4, dense and MoE: Qwen3.5's layers on gated residual streams, with sparse attention.

The mixtures add embeddings of hashed n-grams. `qwen4_exp` is their first name.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice

from truedraft_workers._native import MAX_HEAD_DIM, MAX_STREAMS, MAX_TAPS
from truedraft_workers.config.attention import IndexerConfig
from truedraft_workers.config.checkpoint import Conversion, DecoderConfig
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.config.model import (
    GatedStreams,
    Layer,
    MixerConfig,
    MlpConfig,
    MoeConfig,
    Stack,
)
from truedraft_workers.config.ngrams import TABLE, NgramConfig, NgramDeltaConfig
from truedraft_workers.config.recurrent import GatedDeltaConfig
from truedraft_workers.config.sparse_attention import SparseAttentionConfig
from truedraft_workers.models.base import (
    Family,
    MtpLayout,
    layer_kinds,
    model_config,
    parse_attention,
    require_multiple,
    require_silu,
    require_values,
)
from truedraft_workers.models.gguf import Gguf, Metadata, Settings
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.models.qwen3_5 import MOE_GGUF, parse_delta, parse_experts
from truedraft_workers.utils.startup import SetupError

_COMMON = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
_INDEXER = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_EXPERTS = {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
_SPARSE = ("indexed_attention", "full_attention", "qwen_sparse_attention")
_MAX_INDEXER_HEADS = 128
_MAX_NGRAM_HEADS = 64
_MAX_TABLE_IDS = 2**31 - 2**20
"""Ids are int32, with room to pad each part of the table."""
_MAX_TABLE_PARTS = 4096
_MAX_PLE_LAYERS = 16
_TABLE_IDS = "ple.table_ids"
_CONSTANTS = ("ple.layer_multipliers", "ple.head_vocab_sizes", "ple.head_offsets")


def _parse_dense(config: Fields) -> DecoderConfig:
    config = config.over(_COMMON | _INDEXER | {"indexer_n_heads": 16})
    require_values(config, ple_layer_ids=[])
    return _parse(config, MlpConfig(config.integer("intermediate_size", 12288)))


def _parse_moe(config: Fields) -> DecoderConfig:
    return _parse_exp(config.over(_INDEXER | {"indexer_n_heads": 4}))


def _parse_exp(config: Fields) -> DecoderConfig:
    config = config.over(_COMMON | _EXPERTS)
    return _parse(config, parse_experts(config))


def _parse(config: Fields, mlp: MlpConfig | MoeConfig) -> DecoderConfig:
    """For text, all three axes of M-RoPE have the same position, so it is ordinary rope."""
    require_silu(config)
    require_values(config, attn_output_gate=True, routed_scaling_factor=1, indexer_kv_heads=1)
    streams = GatedStreams(
        config.integer("hc_count", 4, minimum=2, maximum=MAX_STREAMS),
        config.integer("hc_lowrank", 320),
    )
    attention, delta = _parse_attention(config), parse_delta(config)
    if config.text("output_gate_type", "silu") == "sigmoid":
        delta = replace(delta, gate="sigmoid")
    else:
        require_silu(config, "output_gate_type")
    interval = config.integer("full_attention_interval", 4)
    kinds = layer_kinds(
        config,
        "layer_types",
        ("linear_attention", *_SPARSE),
        lambda index: "linear_attention" if (index + 1) % interval else _SPARSE[0],
    )
    mixers: list[MixerConfig] = [attention if kind in _SPARSE else delta for kind in kinds]
    for number, ngrams in _parse_ngrams(config, streams.count):
        if not 0 < number <= len(mixers) or not isinstance(mixers[number - 1], GatedDeltaConfig):
            raise SetupError(f"ple_layer_ids names layer {number} (from 1), which is not recurrent")
        mixers[number - 1] = NgramDeltaConfig(**vars(delta), ngrams=ngrams)
    layers = tuple(Layer(mixer, mlp) for mixer in mixers)
    # The MTP head caches each pair one slot later than it was trained to, which shifts the groups.
    head_layer = Layer(replace(attention, dense=True), mlp)
    return model_config(config, Stack(layers, head_layer, norm_offset=1.0, streams=streams))


def _parse_attention(config: Fields) -> SparseAttentionConfig:
    plain = parse_attention(config, partial_rope=True)
    ratio, budget = config.integer("indexer_compress_ratio"), config.integer("indexer_budget")
    if PAGE_TOKENS % ratio:
        raise SetupError(f"indexer_compress_ratio ({ratio}) must divide {PAGE_TOKENS}")
    require_multiple("indexer_budget", budget, "indexer_compress_ratio", ratio)
    indexer = IndexerConfig(
        config.integer("indexer_n_heads", maximum=_MAX_INDEXER_HEADS),
        config.integer("indexer_head_dim", minimum=plain.rotary.size or 1, maximum=MAX_HEAD_DIM),
        chosen=budget // ratio,
    )
    return SparseAttentionConfig(
        **vars(replace(plain, qk_norm="weighted", gate="in_q_proj")),
        indexer=indexer,
        ratio=ratio,
        split_qk=config.flag("split_indexer_projections"),
    )


def _parse_ngrams(config: Fields, streams: int) -> Iterator[tuple[int, NgramConfig]]:
    """With the number of each one's layer, from 1. Every head has the next prime number of ids."""
    if not (numbers := sorted(set(config.ids("ple_layer_ids")))):
        return
    if len(numbers) > _MAX_PLE_LAYERS:
        raise SetupError(f"ple_layer_ids has more than the {_MAX_PLE_LAYERS} that are supported")
    if not (ends := config.ids("eos_token_id")) or ends[0] >= config.integer("vocab_size"):
        raise SetupError("ple_layer_ids needs an eos_token_id in the vocabulary")
    longest = config.integer("ngram_size", 3, minimum=2, maximum=MAX_TAPS - 1)
    heads = config.integer("heads_per_ngram", 8, maximum=_MAX_NGRAM_HEADS // (longest - 1))
    taps = config.integer("ple_conv_kernel_size", 4, 2, (MAX_TAPS - 1) // longest + 1)
    hidden, lookups = config.integer("hidden_size"), (longest - 1) * heads
    width = config.integer("ple_embed_dim", hidden)
    require_multiple("ple_embed_dim", width, "the number of n-gram heads", lookups)
    primes = _primes(config.integer("ngram_vocab_size_base", 20_000_000, 2))
    unit = config.integer("make_ngram_vocab_size_divisible_by", 128)
    parts = config.integer("split_ngram_parts", 512, maximum=_MAX_TABLE_PARTS)
    constants = _listed_constants(config, longest, lookups) if _TABLE_IDS in config else ()
    for number in numbers:
        if constants:
            ids = config.integer(_TABLE_IDS)
        else:
            ids = -(-sum(islice(primes, lookups)) // unit) * unit
        if ids > _MAX_TABLE_IDS:
            raise SetupError(f"a table of {ids} n-grams (ngram_vocab_size_base) is too large")
        table = width // lookups, ids, parts
        yield number, NgramConfig(longest, heads, *table, ends[0], taps, streams, hidden, constants)


def _listed_constants(config: Fields, longest: int, lookups: int) -> tuple[tuple[int, ...], ...]:
    """A GGUF file has them in its metadata, and not as tensors."""
    for key, length in zip(_CONSTANTS, (longest, lookups, lookups), strict=True):
        if len(values := config.ids(key)) != length or max(values) >> 63:
            raise SetupError(f"{key} must be a list of {length} numbers below 2^63")
    return tuple(map(config.ids, _CONSTANTS))


def _primes(least: int) -> Iterator[int]:
    return (n for n in count(least) if all(n % d for d in range(2, math.isqrt(n) + 1)))


_MTP = MtpLayout(
    "mtp_num_hidden_layers",
    {
        "enorm.": "mtp.pre_fc_norm_embedding.",
        "hnorm.": "mtp.pre_fc_norm_hidden.",
        "e_proj.": "mtp.fc_embedding.",
        "h_proj.": "mtp.fc_hidden.",
        "eh_proj.": "mtp.fc.",
        "layers.0.": "mtp.layers.{head}.",
        "hyper_connection_mixer.": "mtp.hyper_connection_mixer.",
    },
)
_RENAMES = (
    (r"(layers\.\d+)\.ple\.", r"\1.linear_attn.ple."),
    (r"\.ngram_embedding\.weight$", ".ngram_embedding.shard_0.weight"),
)


def _gguf_settings(file: Metadata) -> Settings:
    """llama.cpp has no key for the gate of the recurrent layers, and always takes the sigmoid."""
    settings = MOE_GGUF.settings(file) | {"output_gate_type": "sigmoid", "split_ngram_parts": 1}
    settings |= dict.fromkeys(("split_indexer_projections", "joined_mtp_projections"), True)
    # The converter writes zeros where transformers has renamed the kind of the sparse layers.
    if (ratios := file.ids("attention.compress_ratios")) and not any(ratios):
        settings["indexer_compress_ratio"] = _INDEXER["indexer_compress_ratio"]
    if not (layers := file.ids("ple.layers")):
        return settings | {"ple_layer_ids": []}
    file.used.add("ple.image_token_id")
    table = file.tensors.get(f"{_GGUF_TABLE}.weight")
    if len(layers) > 1 or not table or len(table.shape) != 2:
        raise SetupError(f"{file.prefix}ple.layers needs one layer, and the matrix {_GGUF_TABLE}")
    longest, heads = file.integer("ple.ngram_size"), file.integer("ple.heads_per_ngram")
    width = (longest - 1) * heads * file.integer("embedding_length_per_layer_input", table.shape[1])
    return settings | {
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": longest,
        "heads_per_ngram": heads,
        "ple_embed_dim": width,
        "ple_conv_kernel_size": file.integer("ple.conv_kernel"),
        "eos_token_id": file.integer("ple.eos_token_id", minimum=0),
        _TABLE_IDS: table.shape[0],
        **{key: list(file.ids(key)) for key in _CONSTANTS},
    }


def _gguf_conversions(mixer: MixerConfig) -> dict[str, Conversion]:
    norms = dict.fromkeys((f"ple.{each}" for each in _PLE_NORMS), Conversion(values="gains"))
    return {**MOE_GGUF.conversions(mixer), **norms}


_GGUF_TABLE = "per_layer_token_embd"
_PLE_NORMS = ("norm_key", "norm_query", "norm_conv")
_GATED_RESIDUAL = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_GGUF = Gguf(
    "qwen4exp",
    {
        **MOE_GGUF.keys,
        "ple_layer_ids": "ple.layers",
        "hc_count": "hyper_connection.count",
        "hc_lowrank": "hyper_connection.low_rank",
        "indexer_n_heads": "attention.indexer.head_count",
        "indexer_head_dim": "attention.indexer.key_length",
        "indexer_budget": "attention.indexer.top_k",
        "indexer_compress_ratio": "attention.compress_ratios",
    },
    _gguf_settings,
    {
        **MOE_GGUF.names,
        **{
            f"{module}.{ours}": f"{prefix}_{theirs}"
            for module, prefix in (
                ("attn_hyper_connection", "hc_attn"),
                ("mlp_hyper_connection", "hc_ffn"),
                ("hyper_connection_mixer", "output_hc"),
            )
            for ours, theirs in _GATED_RESIDUAL.items()
        },
        **{f"self_attn.indexer.{each}_proj": f"indexer.{each}_proj" for each in "qk"},
        **{f"self_attn.indexer.{each}_layernorm": f"indexer.{each}_norm" for each in "qk"},
        **{f"linear_attn.ple.{each}_proj": f"ple_{each}" for each in ("key", "value")},
        **{f"linear_attn.ple.{each}": f"ple_{each}" for each in (*_PLE_NORMS, "conv1d")},
        f"linear_attn.ple.{TABLE}.shard_0": _GGUF_TABLE,
    },
    _gguf_conversions,
)


def _family(
    name: str, parse: Callable[[Fields], DecoderConfig], gguf: Gguf | None = None
) -> Family:
    architectures = f"{name}ForConditionalGeneration", f"{name}ForCausalLM"
    layouts = _MTP, replace(_MTP, count_key="num_mtp_layers")
    return Family(architectures, parse, _RENAMES, layouts, gguf=gguf)


FAMILIES = {
    "qwen4": _family("Qwen4", _parse_dense),
    "qwen4_moe": _family("Qwen4Moe", _parse_moe),
    "qwen4_exp": _family("Qwen4Exp", _parse_exp, _GGUF),
}
