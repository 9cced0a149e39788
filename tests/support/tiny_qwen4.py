"""Tiny configs of the Qwen4 families, which join those of `tiny_families.py`."""

# With few indexer heads, scores tie at zero, and transformers breaks ties in no fixed way.
_DENSE = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 40,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "hc_count": 3,
    "hc_lowrank": 40,
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 20,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}
_MOE = _DENSE | {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 40,
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [3],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 16,
    "split_ngram_parts": 1,
}
SETTINGS = {"qwen4_exp": _MOE}
PLAIN = {"qwen4": _DENSE, "qwen4_moe": _MOE | {"output_gate_type": None, "ple_layer_ids": [1]}}
"""They have no layer that `qwen4_exp` lacks, and llama.cpp converts neither."""
