"""What a family cannot serve is refused by name."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.families.replicas import replica
from tests.support.published import save_published
from tests.support.tiny import edit_json
from tests.support.tiny_families import family_model, settings_of
from truedraft_workers.loader.checkpoint import open_checkpoint, parse_config
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import SetupError

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ("qwen3_moe", {"quantization_config": FP8 | {"weight_block_size": [8, 8]}}, "block_size"),
        ("qwen3_moe", {"quantization_config": FP8 | {"fmt": "e5m2"}}, "fmt e5m2"),
        ("qwen3_5", {"linear_num_value_heads": 3}, "not a multiple of linear_num_key_heads"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 4}, "sliding_attention layers"),
        ("qwen3_5", {"layer_types": ["full_attention"]}, "1 entries, for 4 layers"),
        ("qwen3_5_moe", {"rope_scaling": {"rope_type": "axial", "rope_theta": 1e4}}, "axial"),
        ("qwen3_moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor 2.0"),
        ("qwen3_moe", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("dots3_note", {"apply_mla_qkv_lora_rescale": False}, "apply_mla_qkv_lora_rescale"),
        ("deepseek_v4", {"partial_rotary_factor": 1e308}, "more than a head"),
        ("muse_glimmer", {"hidden_activation": "relu"}, "relu"),
        ("qwen3_moe", {"hidden_act": "gelu"}, "not supported in experts"),
        ("muse_glimmer", {"layer_rope_theta": [5.0] * 4}, "layer_rope_theta"),
        ("qwen3_5", {"hidden_act": "gelu_pytorch_tanh"}, "only silu"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"rope_parameters": {"rope_theta": 1e4}}, "a section for each layer type"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all'"),
        ("gemma4", {"num_kv_shared_layers": 3}, "no earlier one of its kind"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 4}}}, "sliding_window in per"),
        ("gemma4", {"enable_moe_block": True}, "num_experts"),
        ("gemma4_unified", {"enable_moe_block": True}, "enable_moe_block"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "2 entries, for 4 layers"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "mistral4 text model"),
        ("phi3", {"partial_rotary_factor": 1.0}, "long_factor has 9 entries, for 12"),
        ("glm4_moe", {"topk_group": 1}, "topk_group"),
        ("dots3_note", {"attention_bias": True}, "attention_bias"),
        ("dots3_note", {"topk_group": 1}, "topk_group"),
        ("deepseek_v4", {"compress_ratios": [0, 8, 4, 4]}, "compress_ratios"),
        ("deepseek_v4", {"compress_rate_hca": 24}, "compress rate of 24"),
        ("deepseek_v4", {"scoring_func": "relu"}, "scoring_func relu"),
        ("deepseek_v4", {"num_key_value_heads": 2}, "num_key_value_heads"),
    ],
)
def test_options_that_would_change_the_mathematics(family, changes, cause):
    with pytest.raises(SetupError, match=cause):
        parse_config(
            Fields("config.json", {"model_type": family, **settings_of(family), **changes})
        )


def test_ministral_3_s_context_ends_where_its_queries_would_grow():
    config, _ = parse_config(Fields("config.json", {"model_type": "ministral3"}))
    assert config.max_position_embeddings == 16384


def test_mistral_3_s_null_window_is_none():
    text = {"model_type": "mistral", "sliding_window": None}
    config, _ = parse_config(Fields("config.json", {"model_type": "mistral3", "text_config": text}))
    assert config.stack.reach is None


@pytest.fixture(scope="module")
def coded(tmp_path_factory):
    return save_published(
        tmp_path_factory.mktemp("v4"), "deepseek_v4", family_model("deepseek_v4"), coded=True
    )


def changed(source, folder, changes):
    """A copy with some tensors replaced, or removed where the change is None."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors") | changes
    save_file(
        {name: each for name, each in tensors.items() if each is not None},
        folder / "model.safetensors",
    )
    return folder


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layers.1.attn.wkv.scale": None}, "lack the scales of layers.1.attn.wkv.weight"),
        ({"layers.1.attn.wkv.scale": torch.ones(2, 2)}, "layers.1.attn.wkv.scale has shape [2, 2]"),
        ({"layers.1.ffn.experts.0.w1.scale": torch.ones(64, 3)}, "w1.scale has dtype F32"),
        ({"layers.1.attn.extra": torch.ones(1)}, "does not account for layers.1.attn.extra"),
        ({"layers.1.attn.attn_sink": None}, "lack model.layers.1.self_attn.sinks"),
        ({"lm_head.weight": torch.ones(257, 96)}, "are the same weights"),
        ({"layers.0.ffn.gate.tid2eid": torch.full((257, 3), 8)}, "an expert outside 0 to 7"),
    ],
)
def test_damaged_tensors(coded, tmp_path, changes, cause):
    with (
        pytest.raises(SetupError, match=re.escape(cause)),
        replica(changed(coded, tmp_path, changes)),
    ):
        pass


def test_codes_without_a_quantization_config(coded, tmp_path):
    edit_json(changed(coded, tmp_path, {}) / "config.json", remove=["quantization_config"])
    with pytest.raises(SetupError, match="has dtype F8_E4M3"):
        open_checkpoint(str(tmp_path))
