"""Tiny random models of the families that define a `Stack`. `tiny.py` has Llama and its kin."""

import copy
import functools

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tiny import EOS_ID, YARN, longrope

# Three and five panels of 32 columns, so that shards come out uneven, or empty.
BASE = {
    "vocab_size": 257,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS_ID,
}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 64}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 40,
}
_MROPE = {
    "rope_type": "default",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.5,
    "mrope_section": [2, 1, 1],
}
_QWEN3_5 = _DELTA | {"full_attention_interval": 2, "rope_parameters": _MROPE}
# With few indexer heads, scores tie at zero, and transformers breaks ties in no fixed way.
_INDEXER = {"index_n_heads": 24, "index_head_dim": 16}
_QWEN4 = _DELTA | {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "hc_count": 3,
    "hc_lowrank": 40,
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 20,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
    "rope_parameters": _MROPE,
}
_QWEN4_MOE = _QWEN4 | {
    **_EXPERTS,
    "num_experts": 8,
    "shared_expert_intermediate_size": 40,
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [3],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 16,
    "split_ngram_parts": 1,
}
_LFM2 = {
    # llama.cpp's converter takes no default for these.
    "norm_eps": 1e-5,
    "conv_L_cache": 3,
    "layer_types": ["conv", "full_attention", "conv", "conv"],
    "rope_theta": 20000.0,
    "tie_word_embeddings": False,
}
_GRANITE = {
    # llama.cpp's converter takes heads to be this wide.
    "head_dim": 24,
    "attention_multiplier": 0.3,
    "embedding_multiplier": 1.7,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_GEMMA = {"sliding_window": 24, "query_pre_attn_scalar": 16, "pad_token_id": 0}
_GEMMA_4 = {
    "sliding_window": 24,
    "global_head_dim": 48,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 30.0,
    "pad_token_id": 0,
}
GEMMA_4_MOE = {
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 64,
}
"""Turns the small Gemma 4 into the shape of the 26B model."""
# These add no kind of cache to those below, so the tests of caches leave them out.
_PLAIN = {
    "smollm3": {"no_rope_layers": [1, 1, 0, 1], "tie_word_embeddings": False},
    "granite": _GRANITE,
    "granitemoe": _GRANITE
    | {"intermediate_size": 64, "num_local_experts": 8, "num_experts_per_tok": 3},
    "mistral": {"sliding_window": 24},
    "mistral3": {
        "model_type": "ministral3",
        "rope_parameters": YARN
        | {"original_max_position_embeddings": 1024, "factor": 2.0, "llama_4_scaling_beta": 0.1}
        | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "phi3": {
        "head_dim": 24,
        "sliding_window": 50,
        "partial_rotary_factor": 0.75,
        # transformers has the long factors only past this length, and we have them throughout.
        "original_max_position_embeddings": 3,
        "rope_scaling": longrope(9, 3),
    },
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 30.0},
    "gemma3": _GEMMA
    | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_unified": _GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "mixtral": {"sliding_window": 24, "intermediate_size": 64}
    | {"num_local_experts": 8, "num_experts_per_tok": 3},
    "qwen2_moe": _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 40},
    "glm": {"rms_norm_eps": 1e-5},
    "qwen4": _QWEN4,
    "qwen4_moe": _QWEN4_MOE | {"output_gate_type": None, "ple_layer_ids": [1]},
    "glm4": {"rms_norm_eps": 1e-5},
    "glm4_moe": _EXPERTS
    | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
    | {"attention_bias": True, "use_qk_norm": True, "num_nextn_predict_layers": 0},
}
SETTINGS = {
    "qwen3_moe": _EXPERTS | {"num_experts": 8, "norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5 | _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 40},
    "muse_glimmer": {"sliding_window": 24},
    "gemma4": _GEMMA_4
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 257}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "dots3_note": _EXPERTS
    | _INDEXER
    | {
        "num_key_value_heads": 4,
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 1.5,
        "shared_experts_intermediate_size": 32,
        "q_lora_rank": 32,
        "kv_lora_rank": 24,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "index_topk": 70,
        "sliding_window_size": 21,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 40,
        "swa_kv_lora_rank": 32,
        "swa_head_dim": 24,
        "swa_qk_nope_head_dim": 20,
        "swa_v_head_dim": 12,
        "rope_theta": 30000.0,
    },
    "deepseek_v4": _EXPERTS
    | _INDEXER
    | {
        "num_key_value_heads": 1,
        "head_dim": 24,
        "n_routed_experts": 8,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "o_groups": 2,
        "o_lora_rank": 24,
        "index_topk": 6,
        "sliding_window": 20,
        "num_hash_layers": 1,
        "compress_ratios": [0, 4, 128, 4, 0],
        "compress_rate_hca": 32,
        "swiglu_limit": 1.5,
        "compress_rope_theta": 1000.0,
        "rope_scaling": {
            "type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 256,
            "beta_fast": 32,
            "beta_slow": 1,
        },
    },
    **_PLAIN,
    "qwen3_next": _DELTA
    | _EXPERTS
    | {"linear_conv_kernel_dim": 4, "full_attention_interval": 2}
    | {"partial_rotary_factor": 0.5, "rope_theta": 10000.0}
    | {"num_experts": 8, "shared_expert_intermediate_size": 32},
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
    "qwen4_exp": _QWEN4_MOE,
}
STACKED_FAMILIES = tuple(SETTINGS)
PLAIN_FAMILIES = tuple(_PLAIN)
CACHE_FAMILIES = tuple(family for family in SETTINGS if family not in _PLAIN)
USUAL_FAMILIES = (
    "qwen3_moe",
    "qwen3_5_moe",
    "muse_glimmer",
    "dots3_note",
    "deepseek_v4",
    "qwen4_exp",
)
"""The sample of `CACHE_FAMILIES` that `make test` runs."""
_VISION = {"hidden_size": 32, "intermediate_size": 32}


def settings_of(family, **overrides):
    """The text model's `config.json`, in the spelling of the published checkpoints."""
    settings = copy.deepcopy(BASE | SETTINGS[family] | overrides)
    if family in ("deepseek_v4", "qwen3_5_moe"):
        del settings["intermediate_size"]
    return settings


def family_model(family, *, seed=0, **overrides):
    """In fp32, with weights that bf16 holds exactly. Some have a vision tower."""
    settings = settings_of(family, **overrides)
    if family == "muse_glimmer":
        vision = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.MuseGlimmerConfig(
            text_config=settings,
            vision_config=vision,
            out_hidden_size=128,
            projector_hidden_size=32,
        )
        model = transformers.MuseGlimmerForConditionalGeneration(config)
    elif family.startswith(("qwen3_5", "qwen4")):
        vision = _VISION | {
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": 96,
            "patch_size": 2,
            "num_position_embeddings": 4,
        }
        config = AutoConfig.for_model(family, text_config=settings, vision_config=vision)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    elif family == "mistral3":
        vision = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
        config = transformers.Mistral3Config(
            text_config=settings,
            vision_config=vision | {"model_type": "pixtral"},
            tie_word_embeddings=False,
        )
        model = transformers.Mistral3ForConditionalGeneration(config)
    elif family == "gemma3":
        vision = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
        vision |= {"image_size": 8, "vision_use_head": False}
        config = transformers.Gemma3Config(
            text_config=settings, vision_config=vision, mm_tokens_per_image=4
        )
        model = transformers.Gemma3ForConditionalGeneration(config)
    elif family.startswith("gemma4"):
        config = AutoConfig.for_model(family, text_config=settings)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    elif family == "dots3_note":
        model = transformers.Dots3NoteForCausalLM(
            AutoConfig.for_model("dots3_note_text", **settings)
        )
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    return randomised(model.float(), seed)


shared_model = functools.cache(family_model)


@torch.no_grad()
def randomised(model, seed):
    """The usual start (tiny matrices, neutral norms, one expert for all tokens) hides mistakes."""
    generator = torch.Generator().manual_seed(seed)
    is_gemma = type(model).__name__.startswith("Gemma")
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("tid2eid"):
            order = torch.rand(len(tensor), 8, generator=generator).argsort(dim=1)
            values = order[:, : tensor.shape[1]]
        elif not tensor.is_floating_point():
            continue
        elif name.endswith("norm.weight"):
            values = tensor.round() + 0.25 * noise
        elif is_gemma and ("embed_tokens" in name or "lm_head" in name):
            values = noise / 8  # The embedding is scaled up, and would drown the layers.
        elif "embed_tokens" in name or name.endswith(("position_bias", "sinks", "dt_bias")):
            values = noise
        elif name.endswith("A_log"):
            values = noise - 2
        elif tensor.dim() == 1:
            values = 0.2 * noise + name.endswith(("scale", "scalar"))
        else:
            gain = 3.0 if "lm_head" in name else 1.0
            values = gain * noise / tensor.shape[-1] ** 0.5
        tensor.copy_(values.bfloat16())
    return model.eval()


@torch.no_grad()
def oracle_logits(model, tokens):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
