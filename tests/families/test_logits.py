"""Every family against transformers, in the forms in which its checkpoints come."""

import pytest
import torch
from transformers import MinistralForCausalLM

from tests.support.decoding import LIMITS, Job, random_prompt
from tests.support.grid import grid, sampled
from tests.support.logits import decode_logits, error_over_range, load_reference
from tests.support.published import save_published
from tests.support.ranks import LocalRanks
from tests.support.tiny import YARN, edit_json, longrope, save_byte_tokenizer, save_tiny
from tests.support.tiny_families import (
    CACHE_FAMILIES,
    PLAIN_FAMILIES,
    SETTINGS,
    STACKED_FAMILIES,
    USUAL_FAMILIES,
    family_model,
    oracle_logits,
    shared_model,
)
from truedraft_workers.loader.checkpoint import open_checkpoint

# Past the windows, the indexers' budgets, many compressor groups and an attention segment.
LONG = Job(random_prompt(250, 0), 20)
SHORT = Job(random_prompt(1, 1), 40)


@pytest.fixture(params=sampled(STACKED_FAMILIES, *USUAL_FAMILIES))
def family(request):
    return request.param


def error(folder, model, job=LONG, tp=1, **spec):
    spec = {"dtype": "float32", **spec}
    with LocalRanks(open_checkpoint(str(folder)), None, LIMITS, tp, **spec) as ranks:
        assert ranks.info.warnings == ()
        sequence, logits = decode_logits(ranks, job, chunk=37)
    return error_over_range(logits, oracle_logits(model, sequence[:-1])[-job.max_tokens :])


@pytest.mark.parametrize("job", [LONG, SHORT], ids=["long", "from one token"])
@pytest.mark.parametrize("family", sampled(CACHE_FAMILIES, *USUAL_FAMILIES))
def test_published_checkpoints_match_in_float32(published, family, job):
    assert error(published(family), shared_model(family), job) < 2e-5


@pytest.mark.parametrize("family", PLAIN_FAMILIES)
def test_plain_families_match_even_where_a_rank_has_no_head(published, family):
    assert error(published(family), shared_model(family), Job(LONG.prompt[:90], 4), tp=5) < 2e-5


def test_transformers_reads_the_published_names_as_we_do(published, family):
    model = shared_model(family)
    loaded, report = type(model).from_pretrained(
        published(family), dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    assert torch.equal(oracle_logits(loaded, LONG.prompt), oracle_logits(model, LONG.prompt))


@pytest.mark.parametrize("original_format", [True, False])
def test_checkpoints_saved_by_transformers_match(family, tmp_path, original_format):
    model = shared_model(family)
    model.save_pretrained(tmp_path, max_shard_size="400KB", save_original_format=original_format)
    assert error(save_byte_tokenizer(tmp_path), model, Job(LONG.prompt[:90], 4)) < 2e-5


@pytest.mark.parametrize("tp", sampled([1, 3], 3))
def test_fp8_and_mxfp4_match_the_weights_that_they_stand_for(family, tmp_path, tp):
    model = family_model(family)
    save_published(tmp_path, family, model, coded=True)
    assert error(tmp_path, model, Job(LONG.prompt[:90], 4), tp) < 2e-5


PLAIN_OPTIONS = [
    ("smollm3", {"no_rope_layers": None, "rope_parameters": YARN, "mlp_bias": True}),
    ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("mistral3", {"model_type": "mistral", "sliding_window": 30, "rope_parameters": YARN}),
    ("phi3", {"rope_scaling": longrope(9, 3) | {"rope_type": "su"}, "sliding_window": 262144}),
    ("gemma2", {"query_pre_attn_scalar": 40, "attn_logit_softcapping": None}),
    ("gemma3", {"query_pre_attn_scalar": 40, "sliding_window_pattern": 2, "rope_scaling": YARN}),
    ("gemma3", {"rope_local_base_freq": 300.0, "rope_theta": 5e4, "hidden_activation": "silu"}),
    ("gemma4", {"num_kv_shared_layers": 1, "attention_bias": True, "hidden_activation": "silu"}),
    ("gemma4_unified", {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    ("gemma4", {"hidden_activation": "gelu"}),
    ("phi3", {"hidden_act": "gelu"}),
    ("qwen3_moe", {"hidden_act": "gelu_new"}),
    ("muse_glimmer", {"hidden_activation": "gelu_pytorch_tanh"}),
    *(
        (family, {"hidden_act": "gelu_pytorch_tanh"})
        for family in ("phi3", "glm4_moe", "granitemoe", "dots3_note", "deepseek_v4")
    ),
    ("glm4", {"attention_bias": False, "rope_scaling": YARN}),
    ("glm4_moe", {"use_qk_norm": False, "n_shared_experts": 2, "first_k_dense_replace": 2}),
]


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": []}),
        ("qwen3_moe", {"rope_parameters": YARN, "use_sliding_window": True, "sliding_window": 30}),
        ("qwen3_5", {"rope_parameters": SETTINGS["qwen3_5"]["rope_parameters"] | YARN}),
        pytest.param("muse_glimmer", {"rope_parameters": YARN}, marks=pytest.mark.full),
        (
            "qwen3_5",
            {"linear_conv_kernel_dim": 2, "linear_num_key_heads": 4, "attention_bias": True},
        ),
        ("muse_glimmer", {"layer_rope_theta": [0, 10000.0, 10000.0, 0], "qk_scale_factor": 2.0}),
        *(pytest.param(*each, marks=pytest.mark.full) for each in PLAIN_OPTIONS),
        ("dots3_note", {"use_dsa": False, "norm_topk_prob": False, "n_shared_experts": 2}),
        ("deepseek_v4", {"compress_rate_hca": 128, "scoring_func": "sigmoid", "hc_mult": 2}),
        (
            "deepseek_v4",
            {"compress_rate_hca": 8, "num_attention_heads": 36, "hc_sinkhorn_iters": 1},
        ),
    ],
)
def test_options_are_followed(family, overrides, tmp_path):
    model = family_model(family, **overrides)
    assert error(save_published(tmp_path, family, model, **overrides), model) < 2e-5


SCALINGS = {
    "yarn": YARN,
    "yarn with factors": YARN | {"attention_factor": 1.5, "beta_fast": 4.0},
    "yarn with mscale": YARN | {"mscale": 1.3, "mscale_all_dim": 0.7, "truncate": False},
    "yarn without a factor": YARN | {"factor": None, "original_max_position_embeddings": 128},
    "linear": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.5},
    "dynamic": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.5},
    "longrope": longrope(8, 128),
    "longrope that stays short": longrope(8, 1024) | {"factor": 4.0},
}


@pytest.mark.parametrize("scaling", SCALINGS)
def test_rope_scalings_are_followed(scaling, tmp_path):
    """transformers sees the whole sequence, so it has longrope's long factors at every position."""
    folder = save_tiny(tmp_path, "qwen3", rope_parameters=SCALINGS[scaling])
    assert error(folder, load_reference(folder), Job(LONG.prompt[:140], 4)) < 2e-5


@pytest.mark.parametrize("activation", ["gelu_pytorch_tanh", "gelu"])
def test_llama_follows_gelu(tmp_path, activation):
    folder = save_tiny(tmp_path, hidden_act=activation, intermediate_size=100)
    assert error(folder, load_reference(folder), Job(LONG.prompt[:20], 2), tp=3) < 2e-5


def test_yarn_s_attn_factor_multiplies_the_usual_factor(tmp_path):
    folder = save_tiny(tmp_path, "qwen3", rope_parameters=YARN | {"attention_factor": 1.0})
    model = load_reference(folder)
    edit_json(folder / "config.json", rope_parameters=YARN | {"attn_factor": 0.8782488562869419})
    assert error(folder, model, SHORT) < 2e-5


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("qwen2", {"max_window_layers": 2}),
        ("qwen3", {"layer_types": ["sliding_attention", "full_attention"] * 2}),
    ],
)
def test_sliding_windows_are_followed(name, layers, tmp_path):
    folder = save_tiny(tmp_path, name, use_sliding_window=True, sliding_window=30, **layers)
    model = load_reference(folder)
    edit_json(folder / "config.json", **{"layer_types": None} | layers)
    assert error(folder, model, tp=2) < 2e-5


@pytest.mark.parametrize("name", ["Llama", "Mistral", "Ministral"])
def test_layer_types_choose_the_layers_that_slide_as_in_ministral(name, tmp_path):
    kinds = ["full_attention", "sliding_attention"] * 2
    folder = save_tiny(tmp_path, layer_types=kinds, sliding_window=30)
    model = MinistralForCausalLM.from_pretrained(folder, dtype=torch.float32)
    edit_json(folder / "config.json", model_type=name.lower(), architectures=[f"{name}ForCausalLM"])
    assert error(folder, model, SHORT) < 2e-5


COARSER = {"bf16": {}, "int8 kv": {"kv_dtype": "int8"}, "int8": {"quantize": "int8"}}


@pytest.mark.parametrize("cell", grid({"family": CACHE_FAMILIES, "form": COARSER}, {}))
def test_coarser_formats_stay_close(published, cell):
    """Rounding can change a choice of experts or keys, so single rows may be further off.

    A mistake in a format puts the usual row off by half its range.
    """
    family, spec = cell["family"], COARSER[cell["form"]]
    with LocalRanks(open_checkpoint(str(published(family))), None, LIMITS, **spec) as ranks:
        sequence, logits = decode_logits(ranks, SHORT)
    expected = oracle_logits(shared_model(family), sequence[:-1])
    errors = sorted(
        error_over_range(*rows) for rows in zip(logits[:, None], expected[:, None], strict=True)
    )
    assert 1e-5 < errors[len(errors) // 2] < 0.1
