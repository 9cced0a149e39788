import pytest
from dflash.model import DFlashDraftModel, build_target_layer_ids
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import MuseGlimmerAssistantConfig, Qwen3Config

from truedraft_workers.config.drafter import (
    BlockMask,
    Convolution,
    DFlashConfig,
    OwnVocabulary,
    Selector,
)
from truedraft_workers.loader.checkpoint import parse_config
from truedraft_workers.loader.shapes import drafter_shapes
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.utils.startup import SetupError

MIXED = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 32,
}
Z_LAB = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "num_target_layers": 8,
    "mask_token_id": 7,
}
SPECULATORS = {
    "speculators_model_type": "dflash",
    "transformer_layer_config": {"model_type": "llama", **MIXED},
    "aux_hidden_state_layer_ids": [0, 3],
    "max_anchors": 512,
    "mask_token_id": 7,
}
EAGLE = {"model_type": "llama", "num_hidden_layers": 1, "draft_vocab_size": 100}
SPECULATORS_EAGLE = {
    "speculators_model_type": "eagle3",
    "transformer_layer_config": {"model_type": "qwen3", "num_hidden_layers": 1},
}
GLIMMER = {"model_type": "muse_glimmer_assistant"}
TAPS = "eagle_aux_hidden_state_layer_ids"


def parse(values, tensors=()):
    return parse_config(Fields("config.json", values), tensors)


def drafter(values, tensors=()):
    return parse(values, tensors)[1]


def test_dflash_keys_are_found_nested_first_and_then_at_the_top():
    nested = {"block_size": 8, "target_layer_ids": [3, 1], "output_multiplier": 0.5}
    top = {"block_size": 4, "input_embedding_scale": 2, "final_logit_softcapping": 20}
    layers, dflash = parse(Z_LAB | top | {"dflash_config": nested})
    assert layers.qk_norm
    assert dflash == DFlashConfig(8, 7, (4, 2), 8, 2.0, 0.5, 20.0, (BlockMask(),) * 2)
    assert (dflash.kind, dflash.most_drafts) == ("dflash", 7)


@given(st.integers(4, 80), st.integers(1, 8))
def test_default_taps_are_those_of_the_dflash_package(target_layers, layers):
    taps = drafter(Z_LAB | {"num_target_layers": target_layers, "num_hidden_layers": layers}).taps
    assert [tap - 1 for tap in taps] == build_target_layer_ids(target_layers, layers)


@pytest.mark.parametrize(
    "values",
    [
        MIXED,
        MIXED | {"is_causal": False},
        MIXED | {"is_causal": True},
        {"use_sliding_window": True, "sliding_window": 32, "max_window_layers": 1},
        {"use_sliding_window": False, "sliding_window": 32, "max_window_layers": 0},
    ],
    ids=str,
)
def test_z_lab_masks_are_those_of_the_dflash_package(values):
    small = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 2}
    layers = DFlashDraftModel(Qwen3Config(**Z_LAB | small | values)).layers
    attentions = [layer.self_attn for layer in layers]
    assert drafter(Z_LAB | values).masks == tuple(
        BlockMask(each.is_causal, each.sliding_window and each.sliding_window - 1)
        for each in attentions
    )


def test_vllms_window_keys_cover_every_layer_and_yield_to_is_causal():
    nested = {"use_swa": True, "swa_window_size": 20}
    assert drafter(Z_LAB | {"dflash_config": nested}).masks == (BlockMask(False, 19),) * 2
    causal = Z_LAB | {"dflash_config": nested | {"causal": True}}
    assert drafter(causal).masks == (BlockMask(True, 19),) * 2
    assert drafter(causal | {"is_causal": False}).masks == (BlockMask(False, 19),) * 2


def test_glimmer_has_the_defaults_of_transformers_and_a_window_one_longer():
    theirs = MuseGlimmerAssistantConfig()
    layers, dflash = parse(GLIMMER)
    assert (layers, dflash) == parse(theirs.to_dict())
    assert layers.rope_theta == theirs.rope_parameters["rope_theta"]
    assert dflash.masks == (BlockMask(reach=theirs.sliding_window),) * 5
    assert dflash.taps == (2, 14, 26, 38, 50)


@pytest.mark.parametrize(
    ("kind", "causal", "drafts"), [("dflash", True, 7), ("dflash2", False, 7), ("dspark", True, 8)]
)
def test_absent_speculators_keys_mean_what_they_do_in_training(kind, causal, drafts):
    layers, dflash = parse(SPECULATORS | {"speculators_model_type": kind})
    assert (dflash.kind, dflash.most_drafts, dflash.taps) == (kind, drafts, (0, 3))
    assert dflash.masks == (BlockMask(causal, 32, from_anchor=True), BlockMask())
    assert layers.qk_norm


def test_dflash2_and_dspark_are_found_in_flat_configs():
    second = drafter(Z_LAB | {"architectures": ["DFlash2DraftModel"], "selector_top_k": 4})
    assert (second.convolution, second.selector) == (Convolution(2, 16), Selector(256, 4))
    flat = Z_LAB | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 8}
    assert (drafter(flat).markov_rank, drafter(flat).most_drafts) == (8, 16)
    assert not drafter(flat).confidence_head
    assert drafter(flat, ["confidence_head.proj.bias"]).confidence_reads_markov


@pytest.mark.parametrize(
    ("values", "taps"),
    [
        (EAGLE, (2, 16, 29)),
        (EAGLE | {"eagle_config": {TAPS: [1, 5], "use_aux_hidden_state": True}}, (2, 6)),
        (EAGLE | {TAPS: [1, 5]}, (1, 5)),
        (SPECULATORS_EAGLE | {TAPS: [0, 5, 9, 11]}, (0, 5, 9, 11)),
    ],
    ids=["default", "sglang", "vllm", "speculators"],
)
def test_eagle3_taps_follow_each_format_s_numbering(values, taps):
    assert drafter(values).taps_in(32) == taps


def test_eagle3_s_vocabulary_switches_and_window():
    assert drafter(EAGLE).vocabulary == OwnVocabulary(head=True, reduced_size=100)
    assert drafter(EAGLE | {"use_aux_norm": True}).fc_norm
    assert not drafter(SPECULATORS_EAGLE).norm_before_residual
    sliding = MIXED | {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
    assert drafter(SPECULATORS_EAGLE | {"transformer_layer_config": sliding}).reach == 31


@pytest.mark.parametrize("base", [Z_LAB, EAGLE])
@pytest.mark.parametrize("kind", [{"type": "mrope"}, {"rope_type": "default"}])
def test_mrope_is_plain_rope_to_a_drafter(base, kind):
    rope = kind | {"mrope_section": [16, 24, 24], "mrope_interleaved": True}
    assert parse(base | {"rope_scaling": rope}) == parse(base)


def test_a_spec_config_means_what_the_older_sections_do():
    block = {"block_size": 7, "target_layer_ids": [1, 5], "markov_rank": 8}
    spec = {"schema_version": 1, "algorithm": "dspark", "shift_label": False} | block
    newer = {"spec_config": spec, "attention_config": {"type": "gqa", "is_causal": True}}
    assert parse(Z_LAB | newer) == parse(Z_LAB | {"dflash_config": block, "is_causal": True})

    spec = {"algorithm": "eagle3", "target_layer_ids": [1, 11, 21], "target_hidden_size": 64}
    eagle = drafter(EAGLE | {"spec_config": spec | {"norm_output": True}})
    assert (eagle.taps, eagle.target_hidden_size, eagle.norm_output) == ((2, 12, 22), 64, True)


def test_only_its_tensors_tell_eagle3_from_a_llama_of_one_layer():
    plain = {"model_type": "llama", "num_hidden_layers": 1}
    assert drafter(plain, ["model.norm.weight"]) is None
    assert drafter(plain, ["fc.weight", "midlayer.hidden_norm.weight"]).kind == "eagle3"
    with pytest.raises(SetupError, match="EAGLE-2"):
        drafter(plain, ["fc.weight", "layers.0.mlp.up_proj.weight"])


@pytest.mark.parametrize(
    ("base", "changes", "cause"),
    [
        (Z_LAB, {"block_size": 1}, "block_size"),
        (Z_LAB, {"mask_token_id": None}, "gives no mask_token_id"),
        (Z_LAB, {"target_layer_ids": [-1]}, "target_layer_ids"),
        (Z_LAB, {"dflash_config": {"clip_attn_output": 7}}, "option clip_attn_output"),
        (Z_LAB, {"dflash_config": {"projector_type": "domino"}}, "projector_type domino"),
        (Z_LAB, {"dflash_config": {"use_rope": False}}, "option use_rope"),
        (Z_LAB, {"residual_multiplier": 0.22}, "option residual_multiplier"),
        (Z_LAB, {"attention_sink_bias": True}, "option attention_sink_bias"),
        (Z_LAB, {"rope_is_neox_style": False}, "option rope_is_neox_style"),
        (Z_LAB, {"rope_scaling": {"type": "xdrope"}}, "xdrope rope scaling is not"),
        (Z_LAB, {"spec_config": {"algorithm": "domino"}}, "domino drafters"),
        (Z_LAB, {"spec_config": {"algorithm": "dflash", "shift_label": True}}, "option shift_l"),
        (Z_LAB, {"spec_config": {"algorithm": "dflash"}, "ffn_config": {"type": "moe"}}, "moe"),
        (EAGLE, {"use_rope": False}, "option use_rope"),
        (Z_LAB, MIXED | {"sliding_window": 15}, "shorter than block_size"),
        (Z_LAB, MIXED | {"sliding_window": None}, "gives no sliding_window"),
        (Z_LAB, MIXED | {"num_hidden_layers": 3}, "2 entries, for 3 layers"),
        (Z_LAB, {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        (Z_LAB, {"markov_rank": 8, "markov_head_type": "rnn"}, "rnn Markov head"),
        (Z_LAB, {"selector_rank": 8}, "gives no conv_kernel_size"),
        (SPECULATORS, {"speculators_model_type": "peagle"}, "peagle drafters"),
        (SPECULATORS, {"speculators_model_type": "dflash2", "conv_group_size": 7}, "not divide"),
        (SPECULATORS, {"speculators_model_type": "dflash2", "draft_vocab_size": 99}, "reduced"),
        (SPECULATORS, {"shift_label": True}, "option shift_label"),
        (SPECULATORS, {"aux_hidden_state_layer_ids": None}, "gives no aux_hidden_state_layer_ids"),
        (SPECULATORS, {"transformer_layer_config": None}, "gives no transformer_layer_config"),
        (SPECULATORS, {"transformer_layer_config": {"model_type": "gemma"}}, "gemma layers"),
        (SPECULATORS, {"target_hidden_size": 64}, "target_hidden_size"),
        (EAGLE, {"eagle_config": {"parallel_draft_step": 4}}, "parallel_draft_step"),
        (EAGLE, {"num_hidden_layers": 2}, "EAGLE-3 with 2 layers"),
        (EAGLE, {"draft_vocab_size": 32001}, "draft_vocab_size"),
        (EAGLE, {"fc_norm": True, "norm_before_fc": True}, "exclude each other"),
        (EAGLE, {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        (EAGLE, {"eagle_config": {"use_mtp_layernorm": True}}, "option use_mtp_layernorm"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_what_would_change_the_mathematics_is_refused_by_name(base, changes, cause):
    with pytest.raises(SetupError, match=cause):
        parse(base | changes)


BASES = [Z_LAB | MIXED, SPECULATORS, SPECULATORS_EAGLE, EAGLE, GLIMMER]
NAMES = {"spec_config", "algorithm", "rope_scaling"}
NAMES |= {"dflash_config", "eagle_config", "markov_rank", "selector_rank", "target_layer_ids", TAPS}
KEYS = st.sampled_from(sorted(NAMES.union(*BASES)))
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(KEYS, SCALARS, max_size=2)


@settings(max_examples=200)
@given(st.sampled_from(BASES), KEYS, VALUES)
def test_any_value_gives_a_usable_drafter_or_a_setup_error(base, key, value):
    try:
        layers, found = parse(base | {key: value})
    except SetupError:
        return
    if found:
        assert found.tap_count > 0
        assert all(size > 0 for shape in drafter_shapes(layers, found).values() for size in shape)
