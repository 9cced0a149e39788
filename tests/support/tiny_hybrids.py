"""Tiny configs of Qwen3-Next, gpt-oss and LFM, for `tiny_families.py`."""

_LFM2 = {
    # llama.cpp's converter takes no default for these.
    "norm_eps": 1e-5,
    "conv_L_cache": 3,
    "layer_types": ["conv", "full_attention", "conv", "conv"],
    "rope_theta": 20000.0,
    "tie_word_embeddings": False,
}
SETTINGS = {
    "qwen3_next": {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 40,
        "linear_conv_kernel_dim": 4,
        "full_attention_interval": 2,
        "partial_rotary_factor": 0.5,
        "rope_theta": 10000.0,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 32,
    },
    "gpt_oss": {
        "intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "sliding_window": 24,
        "swiglu_limit": 1.5,
        "rms_norm_eps": 1e-5,
        "rope_theta": 15000.0,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 256,
            "truncate": False,
        },
    },
    "lfm2": _LFM2
    | {"intermediate_size": 200, "block_multiple_of": 32}
    | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.1},
    "lfm2_moe": _LFM2
    | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
    | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "lfm3": {
        "norm_eps": 1e-5,
        "conv_L_cache": 7,
        "layer_types": ["conv", "full_attention", "sliding_attention", "conv"],
        "sliding_window": 24,
        "tie_word_embeddings": False,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 20000.0,
                "partial_rotary_factor": 0.5,
            },
        },
    },
}
