"""Tiny checkpoints of each family and drafter, converted by llama.cpp, against their sources."""

import functools
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.families.ggufs import JOB, check_damage, draft_logits_of, logits_of, opened, usual_error
from tests.families.replicas import answers, replica
from tests.support import tiny_blocks
from tests.support.coordinator import make_request, metric, run_requests
from tests.support.decoding import Job, random_prompt
from tests.support.family_heads import Mtp, V4DSpark, V4Mtp
from tests.support.llama_cpp import LlamaCpp
from tests.support.logits import error_over_range, load_reference
from tests.support.published import mxfp4_codes, save_published
from tests.support.tiny import LLAMA_FAMILIES, YARN, edit_json, save_tiny
from tests.support.tiny_chains import TinyEagle3
from tests.support.tiny_families import (
    CACHE_FAMILIES,
    PLAIN_FAMILIES,
    SETTINGS,
    STACKED_FAMILIES,
    family_model,
)
from tests.support.tiny_gguf import TinyGguf, coded
from truedraft_workers.loader.reader import ShardReader

pytestmark = pytest.mark.full

# Past the windows, the indexers' budgets and two groups of 128 tokens.
LONG = Job(random_prompt(260, 0), 6, JOB.sampling)
PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}
QWEN3_5_YARN = SETTINGS["qwen3_5"]["rope_parameters"] | YARN
# What GGUF can express, and the keys that the converter takes no default for.
OVERRIDES = {
    "qwen3_moe": {"mlp_only_layers": []},
    "qwen3_5": {"linear_conv_kernel_dim": 4, "linear_num_value_heads": 6},
    "qwen3_5_moe": {"linear_conv_kernel_dim": 4},
    "dots3_note": {
        "n_group": 1,
        "topk_group": 1,
        "shared_experts_intermediate_size": 64,
        "n_shared_experts": 1,
        "swa_q_lora_rank": 32,
        "swa_qk_nope_head_dim": 16,
        "swa_qk_rope_head_dim": 8,
        "swa_rope_theta": 5000.0,
        "first_k_dense_replace": 1,
    },
    "deepseek_v4": {"compress_rate_hca": 128},
    "gpt_oss": {"swiglu_limit": 7.0},
    "lfm2_moe": {"routed_scaling_factor": 1.0, "tie_word_embeddings": True},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
}
IMPLIED = {
    "muse_glimmer": "layer_types final_logit_softcapping output_multiplier qk_scale_factor",
    "dots3_note": "norm_topk_prob",
    "qwen4_exp": "linear_conv_kernel_dim ngram_size ple_conv_kernel_size",
    "glm4_moe": "norm_topk_prob n_shared_experts first_k_dense_replace",
    "deepseek_v4": "n_shared_experts routed_scaling_factor norm_topk_prob compress_rope_theta "
    "hc_mult hc_sinkhorn_iters hc_eps scoring_func",
}
LEFT_OUT = ("deepseek_v4", "glm", "qwen4", "qwen4_moe")
WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
WIDE_OVERRIDES = {
    "qwen3_5": WIDE
    | {"head_dim": 64, "linear_num_value_heads": 4}
    | dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 128),
    "dots3_note": WIDE
    | dict.fromkeys(("q_lora_rank", "kv_lora_rank", "swa_q_lora_rank", "swa_kv_lora_rank"), 256)
    | {"shared_experts_intermediate_size": 256, "qk_nope_head_dim": 32, "v_head_dim": 64}
    | {"swa_head_dim": 72, "swa_qk_nope_head_dim": 64, "swa_v_head_dim": 128},
}


@pytest.fixture(scope="module")
def llama_cpp():
    tools = LlamaCpp()
    yield tools
    tools.close()


@pytest.fixture(scope="module")
def llama(llama_cpp, tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("llama"), **PLAIN_ROPE)
    file = llama_cpp.convert(folder, tmp_path_factory.mktemp("gguf") / "llama.gguf")
    return SimpleNamespace(folder=folder, source=opened(folder), gguf=opened(file))


def save_source(folder, family, head=None, **overrides):
    if family in LLAMA_FAMILIES:
        return save_tiny(folder, family, **overrides)
    overrides = OVERRIDES.get(family, {}) | overrides
    model = family_model(family, **overrides)
    text = model.config.get_text_config()
    implied = {key: getattr(text, key) for key in IMPLIED.get(family, "").split()}
    if hasattr(text, "rms_norm_eps"):
        implied["rms_norm_eps"] = text.rms_norm_eps
    if family == "dots3_note":
        kinds = [kind.replace("indexed", "full") for kind in text.layer_types]
        implied |= {"layer_types": kinds, "scoring_func": "sigmoid"}
        implied["apply_mla_qkv_lora_rescale"] = True
    elif family in ("qwen3_moe", "muse_glimmer", "deepseek_v4"):
        implied["rope_theta"] = 10000.0
    elif family in PLAIN_FAMILIES and "rope_theta" in text.rope_parameters:
        implied["rope_theta"] = text.rope_parameters["rope_theta"]
    network = head and head(family, model, **overrides)
    extra, config = (network.tensors(), network.config) if network else (None, None)
    save_published(folder, family, model, extra=extra, config=config, **implied | overrides)
    if family == "deepseek_v4":
        code_as_v4(folder)
    return folder


def code_as_v4(folder):
    """The converter wants MXFP4 experts, and makes Q8_0 of the MTP head's two projections."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in list(tensors.items()):
        if ".experts." in name:
            tensors[name], tensors[name.replace(".weight", ".scale")] = mxfp4_codes(tensor.float())
        elif name.endswith(("e_proj.weight", "h_proj.weight")):
            codes = (tensor * 512).round().clamp(-127, 127)
            codes[:, ::32] = 127
            tensors[name] = codes / 512
    save_file(tensors, folder / "coded")
    (folder / "coded").replace(folder / "model.safetensors")
    method = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", quantization_config=method)


def without_mtp(family):
    return ("--no-mtp",) if family.startswith(("qwen3_5", "qwen3_next", "qwen4")) else ()


def in_floats(file):
    return opened(TinyGguf.read(file).dequantized().write(file.with_suffix(".f32.gguf")))


@pytest.mark.parametrize(
    ("family", "overrides", "options"),
    [
        ("llama", PLAIN_ROPE | {"tie_word_embeddings": True}, ()),
        ("llama", PLAIN_ROPE | {"attention_bias": True, "mlp_bias": True}, ("--fuse-qkv",)),
        ("qwen2", {}, ()),
        ("qwen3", {"tie_word_embeddings": True}, ()),
        ("qwen3", {"rope_parameters": YARN | {"truncate": False}}, ()),
        ("llama", {"rope_parameters": YARN | {"rope_type": "linear"}}, ()),
        ("qwen3_moe", {"rope_parameters": YARN}, ()),
        *((family, {}, ()) for family in STACKED_FAMILIES if family not in LEFT_OUT),
        ("qwen3_5", {"linear_num_key_heads": 6, "rope_parameters": QWEN3_5_YARN}, ()),
        ("qwen3_5_moe", {}, ("--fuse-qkv", "--fuse-gate-up-exps")),
        ("muse_glimmer", {"qk_scale_factor": 2.3}, ("--fuse-qkv",)),
    ],
)
def test_a_bf16_file_gives_the_bits_of_its_source(llama_cpp, tmp_path, family, overrides, options):
    folder = save_source(tmp_path / "source", family, **overrides)
    file = llama_cpp.convert(folder, tmp_path / "model.gguf", *options, *without_mtp(family))
    expected = logits_of(opened(folder), job=LONG)
    assert torch.equal(logits_of(opened(file), job=LONG), expected)
    assert torch.equal(logits_of(opened(file), tp=3, job=LONG), expected)
    check_damage(file)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_moe"])
def test_an_f32_file_gives_the_bits_of_its_source_in_float32(llama_cpp, tmp_path, family):
    folder = save_source(tmp_path / "source", family)
    file = llama_cpp.convert(folder, tmp_path / "model.gguf", *without_mtp(family), outtype="f32")
    found, expected = (logits_of(opened(each), dtype="float32") for each in (file, folder))
    assert torch.equal(found, expected)


def test_llama_3_s_rope_is_as_close_as_its_rounded_divisors_allow(llama_cpp, tmp_path):
    folder = save_source(tmp_path / "source", "llama")
    file = llama_cpp.convert(folder, tmp_path / "model.gguf")
    found, expected = (logits_of(opened(each), 1, LONG, dtype="float32") for each in (file, folder))
    assert error_over_range(found, expected) < 1e-5


def test_gpt_oss_in_mxfp4_gives_the_bits_of_its_source(llama_cpp, tmp_path):
    """The first files that were published do not say whether YaRN truncates."""
    overrides = OVERRIDES["gpt_oss"]
    model = family_model("gpt_oss", **overrides)
    folder = save_published(tmp_path / "source", "gpt_oss", model, coded=True, **overrides)
    file = TinyGguf.read(llama_cpp.convert(folder, tmp_path / "model.gguf"))
    assert file.types() == {"BF16", "MXFP4"}
    older = file.changed({"rope.scaling.yarn_truncate": None}).write(tmp_path / "older.gguf")
    expected = logits_of(opened(folder), job=LONG)
    for each in (tmp_path / "model.gguf", older):
        assert torch.equal(logits_of(opened(each), 3, LONG), expected)


def test_qwen3_next_s_first_files_keep_their_projections_fused(llama_cpp, tmp_path):
    folder = save_source(tmp_path / "source", "qwen3_next")
    file = TinyGguf.read(llama_cpp.convert(folder, tmp_path / "model.gguf", "--no-mtp"))
    stored, changes = load_file(folder / "model.safetensors"), {}
    for layer in (0, 2):
        fused = stored[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        changes[f"blk.{layer}.ssm_in.weight"] = coded(fused.float())
        changes |= {f"blk.{layer}.attn_{part}.weight": None for part in ("qkv", "gate")}
    older = file.changed(tensors=changes).write(tmp_path / "older.gguf")
    assert torch.equal(logits_of(opened(older), tp=3), logits_of(opened(folder)))


def test_deepseek_v4_gives_the_bits_of_its_source(llama_cpp, tmp_path):
    folder = save_source(tmp_path / "source", "deepseek_v4")
    file = llama_cpp.convert(folder, tmp_path / "model.gguf")
    assert TinyGguf.read(file).types() == {"BF16", "MXFP4"}
    check_damage(file)
    found, expected = (
        logits_of(each, job=LONG, dtype="float32") for each in (in_floats(file), opened(folder))
    )
    assert error_over_range(found, expected) < 1e-5
    assert torch.equal(logits_of(opened(file), 3, LONG), logits_of(opened(folder), 1, LONG))


@pytest.mark.parametrize(
    "family", ["qwen3_5", "qwen3_5_moe", "qwen3_next", "dots3_note", "glm4_moe"]
)
def test_an_mtp_head_gives_its_bits_in_the_model_s_file_and_in_its_own(llama_cpp, tmp_path, family):
    folder = save_source(tmp_path / "source", family, Mtp)
    source = opened(folder)
    whole = opened(llama_cpp.convert(folder, tmp_path / "whole.gguf"))
    model = opened(llama_cpp.convert(folder, tmp_path / "model.gguf", "--no-mtp"))
    head = opened(llama_cpp.convert(folder, tmp_path / "mtp-model.gguf", "--mtp"))
    assert model.mtp_head is None and head.drafter == source.mtp_head.drafter
    expected = draft_logits_of(source, source.mtp_head)
    for target, draft in (whole, whole.mtp_head), (model, head), (source, head):
        assert torch.equal(draft_logits_of(target, draft, tp=2), expected)


@pytest.mark.parametrize(("head", "option"), [(V4Mtp, "--mtp"), (V4DSpark, "--dspark")])
def test_deepseek_v4_s_drafters_match(llama_cpp, tmp_path, head, option):
    folder = save_source(tmp_path / "source", "deepseek_v4", head)
    source = opened(folder)
    file = llama_cpp.convert(folder, tmp_path / "draft.gguf", option, "--target-model-dir", folder)
    found, expected = (
        draft_logits_of(source, each, dtype="float32")
        for each in (in_floats(file), source.mtp_head)
    )
    assert error_over_range(found, expected) < 1e-5
    target = opened(llama_cpp.convert(folder, tmp_path / "model.gguf"))
    alone, split = (draft_logits_of(target, opened(file), tp) for tp in (1, 3))
    assert torch.equal(alone, split)
    assert usual_error(alone, expected) < 0.03
    check_damage(file)


def test_deepseek_v4_s_mtp_block_may_be_in_the_model_s_file(llama_cpp, tmp_path):
    """It then shares the model's `hc_head`, as in llama.cpp."""
    folder = save_source(tmp_path / "source", "deepseek_v4", V4Mtp)
    model = TinyGguf.read(llama_cpp.convert(folder, tmp_path / "model.gguf"))
    head = TinyGguf.read(llama_cpp.convert(folder, tmp_path / "head.gguf", "--mtp"))
    whole = opened(head.changed(tensors=model.tensors).write(tmp_path / "whole.gguf"))
    shared = {name: each for name, each in model.tensors.items() if "output_hc" in name}
    apart = opened(head.changed(tensors=shared).write(tmp_path / "apart.gguf"))
    expected = draft_logits_of(opened(tmp_path / "model.gguf"), apart)
    assert torch.equal(draft_logits_of(whole, whole.mtp_head), expected)


def test_a_replica_with_a_quantized_mtp_file_gives_plain_decoding_s_output(llama_cpp, tmp_path):
    folder = save_source(tmp_path / "source", "qwen3_5_moe", Mtp)
    model = llama_cpp.convert(folder, tmp_path / "model.gguf", "--no-mtp", outtype="q8_0")
    head = llama_cpp.convert(folder, tmp_path / "mtp-model.gguf", "--mtp", outtype="q8_0")
    request = make_request("only", random_prompt(100, 1), 60, temperature=6.0, seed=1)
    with replica(model) as coordinator:
        expected = answers(run_requests(coordinator, [request]))
    with replica(model, draft=str(head), width=4, tp=3) as coordinator:
        assert answers(run_requests(coordinator, [request])) == expected
        assert metric(coordinator, "spec_accepted_drafts_total") > 10


def save_eagle3(target, folder, **overrides):
    network = TinyEagle3(load_reference(target.folder), **overrides)
    return network.save(folder, torch.bfloat16)


def save_block(kind, *arguments, **overrides):
    def save(target, folder):
        oracle = kind(target, *arguments, **overrides)
        oracle.network.bfloat16()
        oracle.save(folder)
        return folder

    return save


SCALED = {"input_embedding_scale": 1.5, "output_multiplier": 0.7, "final_logit_softcapping": 5.0}
DRAFTERS = {
    "eagle3": functools.partial(save_eagle3, draft_vocab_size=230),
    "eagle3 with all tokens": functools.partial(
        save_eagle3,
        own_embedding=True,
        norm_before_residual=True,
        eagle_aux_hidden_state_layer_ids=[3, 1, 2],
    ),
    "dflash": save_block(tiny_blocks.ZLab, SCALED),
    "dflash with yarn": save_block(tiny_blocks.ZLab, rope_parameters=YARN),
    "dflash with a window": save_block(
        tiny_blocks.ZLab, **tiny_blocks.sliding(9, "sliding", "full")
    ),
    "dflash2": save_block(
        tiny_blocks.ZLab, tiny_blocks.dflash2(rank=64), is_causal=False, **tiny_blocks.sliding(9)
    ),
    "dspark": save_block(tiny_blocks.Speculators, "DSpark", draft_vocab_size=230, markov_rank=32),
}


@pytest.mark.parametrize("kind", DRAFTERS)
def test_a_drafter_gives_its_bits_beside_either_kind_of_target(llama_cpp, llama, tmp_path, kind):
    folder = DRAFTERS[kind](llama.source, tmp_path / "source")
    file = llama_cpp.convert(folder, tmp_path / "draft.gguf", "--target-model-dir", llama.folder)
    source, draft = opened(folder), opened(file)
    assert draft.kind == source.kind
    check_damage(file)
    expected = draft_logits_of(llama.source, source)
    for pair in (llama.gguf, draft), (llama.source, draft), (llama.gguf, source):
        assert torch.equal(draft_logits_of(*pair, tp=2), expected)


@pytest.mark.parametrize("kind", ["eagle3", "dflash2", "dspark"])
def test_a_quantized_drafter_stays_close_to_its_source(llama_cpp, llama, tmp_path, kind):
    folder = DRAFTERS[kind](llama.source, tmp_path / "source")
    options = "--target-model-dir", llama.folder
    draft = opened(llama_cpp.convert(folder, tmp_path / "draft.gguf", *options, outtype="q8_0"))
    alone, split = (draft_logits_of(llama.gguf, draft, tp) for tp in (1, 3))
    assert torch.equal(alone, split)
    # DFlash2 keeps only its best candidates, and rounding can change which those are.
    expected = draft_logits_of(llama.gguf, opened(folder))
    kept = (alone != 0) & (expected != 0)
    assert usual_error(alone * kept, expected * kept) < 0.03


def test_glimmer_s_drafter_gives_its_bits(llama_cpp, tmp_path):
    folder = save_source(tmp_path / "source", "muse_glimmer")
    source = opened(folder)
    save = save_block(tiny_blocks.Glimmer, sliding_window=9)
    assistant = save(family_model("muse_glimmer"), tmp_path / "assistant")
    expected = draft_logits_of(source, opened(assistant))
    # In transformers, this drafter's windows are one token longer than in llama.cpp.
    edit_json(assistant / "config.json", sliding_window=10)
    draft = llama_cpp.convert(assistant, tmp_path / "draft.gguf", "--target-model-dir", folder)
    target = llama_cpp.convert(folder, tmp_path / "model.gguf")
    assert torch.equal(draft_logits_of(opened(target), opened(draft)), expected)


def check_quantized(file):
    """Against the same file, dequantized by the `gguf` package."""
    checkpoint, reference = opened(file), in_floats(file)
    ours, theirs = ShardReader(checkpoint, 0, 1), ShardReader(reference, 0, 1)
    for name in reference.tensors:
        assert torch.equal(ours.tensor(name), theirs.tensor(name)), name
    logits, expected = logits_of(checkpoint), logits_of(reference, dtype="float32")
    # Both round the activations to int8, and `--quantize` rounds the weights again too.
    limit = usual_error(logits_of(reference, quantize="int8"), expected)
    assert usual_error(logits, expected) < 2 * limit < 0.1
    for tp in (2, 3):
        assert torch.equal(logits_of(checkpoint, tp), logits)


@pytest.mark.parametrize("family", ["llama", *(f for f in CACHE_FAMILIES if f != "deepseek_v4")])
def test_q8_0_files_match_the_weights_that_they_stand_for(llama_cpp, tmp_path, family):
    folder = save_source(tmp_path / "source", family)
    file = llama_cpp.convert(folder, tmp_path / "model.gguf", *without_mtp(family), outtype="q8_0")
    assert "Q8_0" in TinyGguf.read(file).types()
    check_quantized(file)


@pytest.mark.parametrize("family", ["qwen3_5", "dots3_note"])
def test_q4_k_m_files_match_the_weights_that_they_stand_for(llama_cpp, tmp_path, family):
    folder = save_source(tmp_path / "source", family, **WIDE_OVERRIDES[family])
    file = llama_cpp.convert(folder, tmp_path / "model.gguf", *without_mtp(family))
    file = llama_cpp.quantize(file, "Q4_K_M")
    assert {"Q4_K", "Q6_K"} <= TinyGguf.read(file).types()
    check_quantized(file)
