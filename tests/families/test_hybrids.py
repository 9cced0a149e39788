"""What is particular to Qwen3-Next, gpt-oss and LFM. They are also in the grids of every family."""

import math
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.families.ggufs import logits_of, opened
from tests.support.decoding import LIMITS, Job, random_prompt
from tests.support.logits import decode_logits, error_over_range
from tests.support.published import save_published
from tests.support.ranks import LocalRanks
from tests.support.tiny import save_byte_tokenizer
from tests.support.tiny_families import family_model, oracle_logits, settings_of, shared_model
from tests.workers.loader.test_lora import adapted, assert_computes, save_lora
from truedraft_workers.layers.mlp import Moe
from truedraft_workers.loader.checkpoint import parse_config
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.loader.shapes import model_shapes
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import SetupError

JOB = Job(random_prompt(50, 0), 4)
EXPERTS = "model.layers.0.mlp.experts"


def error(folder, model, tp=1):
    with LocalRanks(opened(folder), None, LIMITS, tp, dtype="float32") as ranks:
        sequence, logits = decode_logits(ranks, JOB, chunk=37)
    return error_over_range(logits, oracle_logits(model, sequence[:-1])[-JOB.max_tokens :])


def parsed(family, settings):
    return parse_config(Fields("config.json", {"model_type": family, **settings}))[0]


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss", "lfm2", "lfm2_moe", "lfm3"])
def test_uneven_ranks_match_transformers(published, family):
    assert error(published(family), shared_model(family), tp=3) < 2e-5


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_next", {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("qwen3_next", {"linear_num_key_heads": 3, "linear_num_value_heads": 9}),
        ("gpt_oss", {"rope_scaling": None, "attention_bias": False, "intermediate_size": 96}),
        ("gpt_oss", {"layer_types": ["full_attention"] + ["sliding_attention"] * 3}),
        ("lfm2", {"layer_types": None, "full_attn_idxs": [0, 3], "tie_embedding": True}),
        ("lfm2", {"block_ff_dim": 120, "block_auto_adjust_ff_dim": False, "hidden_size": 72}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "num_dense_layers": 0}),
        ("lfm3", {"layer_types": None, "num_hidden_layers": 5, "rope_parameters": None}),
        ("lfm3", {"use_attention_gate": False, "attention_bias": True, "norm_eps": 0.01}),
    ],
)
def test_options_are_followed(family, overrides, tmp_path):
    model = family_model(family, **overrides)
    assert error(save_published(tmp_path, family, model, **overrides), model, tp=2) < 2e-5


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_next", {"num_hidden_layers": 4}),
        ("gpt_oss", {"num_hidden_layers": 2}),
        ("lfm2", {"full_attn_idxs": [2, 5]}),
        ("lfm2_moe", {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8}),
        ("lfm3", {}),
    ],
)
def test_the_defaults_give_as_many_weights_as_in_transformers(family, settings):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    biases = [each for name, each in model.named_buffers() if name.endswith("expert_bias")]
    expected = sum(each.numel() for each in (*model.parameters(), *biases))
    assert sum(map(math.prod, model_shapes(parsed(family, settings)).values())) == expected


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3_next", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3_next", {"hidden_act": "gelu_new"}, "gelu_new"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha 1.0"),
        ("gpt_oss", {"layer_types": ["conv"] * 4}, "conv layers"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2", {"conv_L_cache": 17}, "conv_L_cache"),
        ("lfm2", {"block_ffn_dim_multiplier": 1e308}, "gives the MLPs a size"),
        ("lfm2", {"layer_types": ["sliding_attention"] * 4}, "sliding_attention layers"),
        ("lfm2_moe", {"layer_types": None}, "gives no layer_types"),
        ("lfm3", {"use_sandwich_norm": False}, "use_sandwich_norm"),
    ],
)
def test_options_that_would_change_the_mathematics(family, changes, cause):
    with pytest.raises(SetupError, match=cause):
        parsed(family, settings_of(family) | changes)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in ("qwen3_next", "gpt_oss", "lfm2", "lfm3", "qwen4_exp")),
        *(
            (family, {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]})
            for family in ("lfm2_moe", "mixtral", "qwen2_moe")
        ),
    ],
)
def test_an_adapter_is_merged(tmp_path, family, settings):
    base = shared_model(family)
    base.save_pretrained(tmp_path / "base")
    tuned = save_lora(tmp_path / "lora", family_model(family), **settings)
    assert_computes(adapted(save_byte_tokenizer(tmp_path / "base"), tmp_path / "lora"), tuned, base)


def test_lfm3_s_partial_rope_is_proportional_under_either_name():
    settings = settings_of("lfm3")
    expected = parsed("lfm3", settings)
    settings["rope_parameters"]["full_attention"]["rope_type"] = "default"
    assert parsed("lfm3", settings) == expected


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mxfp4")
    return save_published(folder, "gpt_oss", family_model("gpt_oss"), coded=True)


def with_experts(source, folder, changes):
    """A copy with some tensors of the first layer's experts replaced, or removed by None."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    tensors |= {f"{EXPERTS}.{name}": each for name, each in changes.items()}
    kept = {name: each for name, each in tensors.items() if each is not None}
    save_file(kept, folder / "model.safetensors")
    return folder


def test_mxfp4_experts_have_the_values_that_transformers_gives_them(mxfp4, tmp_path):
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (8, 128, 3, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(100, 140, (8, 128, 3), generator=generator, dtype=torch.uint8)
    with_experts(mxfp4, tmp_path, {"gate_up_proj_blocks": blocks, "gate_up_proj_scales": scales})
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[5].T
    found = ShardReader(opened(tmp_path), 0, 1).floats(f"{EXPERTS}.5.gate_up_proj")
    assert torch.equal(found, torch.cat([expected[0::2], expected[1::2]]))


@pytest.mark.full
def test_mxfp4_experts_of_the_real_depth_stay_in_four_bits(tmp_path):
    sizes = {"hidden_size": 2880, "num_hidden_layers": 1, "num_local_experts": 4}
    model = family_model("gpt_oss", **sizes)
    checkpoint = opened(save_published(tmp_path, "gpt_oss", model, coded=True, **sizes))
    moe = Moe(ShardReader(checkpoint, 0, 1), "model.layers.0.mlp", checkpoint.stack.layers[0].mlp)
    assert moe.gate_up_proj.panels.nbytes * 8 / (4 * 128 * 2880) < 4.4
    assert error(tmp_path, model) < 2e-5
    assert torch.equal(logits_of(checkpoint, tp=3), logits_of(checkpoint))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"down_proj_scales": None}, f"lack the scales of {EXPERTS}.down_proj_blocks"),
        ({"down_proj_scales": torch.ones(8, 96, 3).byte()}, "down_proj_scales has shape [96, 3]"),
        ({"down_proj_blocks": torch.ones(8, 96, 32).byte()}, "must have 4 dimensions"),
        ({"down_proj_bias": torch.ones(7, 96)}, f"lack {EXPERTS}.7.down_proj.bias"),
        ({"down_proj": torch.ones(8, 64, 96)}, "are the same weights"),
        ({"down_proj": torch.ones(8, 64, 96).byte()}, "must be floats, or MXFP4 blocks"),
    ],
)
def test_damaged_experts(mxfp4, tmp_path, changes, cause):
    with pytest.raises(SetupError, match=re.escape(cause)):
        opened(with_experts(mxfp4, tmp_path, changes))
