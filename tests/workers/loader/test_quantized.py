"""AWQ, GPTQ, compressed-tensors and FP8 checkpoints, against the weights that they stand for."""

import functools
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.decoding import LIMITS, Job, decode, random_prompt
from tests.support.grid import sampled
from tests.support.logits import decode_logits, error_over_range, load_reference, reference_logits
from tests.support.quantized import KINDS, compressed, gptq, packed, save_quantized
from tests.support.ranks import LocalRanks
from tests.support.tiny import edit_json, save_tiny
from truedraft_workers.loader.checkpoint import open_checkpoint, outline_checkpoint
from truedraft_workers.loader.fingerprint import with_digests
from truedraft_workers.loader.quantization_config import parse_quantization
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.quantization.formats import size_in_memory
from truedraft_workers.utils.startup import SetupError

JOB = Job(random_prompt(20, 0), 3)
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """It has biases, and its down projection ends within a group of 64 or 128."""
    folder = tmp_path_factory.mktemp("source")
    sizes = {"num_hidden_layers": 1, "intermediate_size": 288, "vocab_size": 264}
    return save_tiny(folder, "qwen2", tie_word_embeddings=False, **sizes)


@pytest.fixture(scope="module")
def saved(source, tmp_path_factory):
    return functools.cache(lambda kind: save_quantized(source, tmp_path_factory.mktemp("q"), kind))


def edited(source, folder, kind, edit):
    """`edit` takes the tensors of the down projection, and returns those to replace or remove."""
    folder, _ = save_quantized(source, folder, kind)
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    own = {name.removeprefix(f"{DOWN}."): each for name, each in tensors.items()}
    tensors |= {f"{DOWN}.{name}": each for name, each in edit(own).items()}
    kept = {name: each for name, each in tensors.items() if each is not None}
    save_file(kept, folder / "model.safetensors")
    return folder


def reader_of(folder):
    return ShardReader(open_checkpoint(str(folder)), 0, 1)


def logits_of(folder, tp=1, **spec):
    with LocalRanks(open_checkpoint(str(folder)), None, LIMITS, tp, **spec) as ranks:
        return decode_logits(ranks, JOB)


def error(folder, floats, **spec):
    sequence, logits = logits_of(folder, **spec)
    expected = reference_logits(load_reference(floats), sequence, JOB.max_tokens)
    return error_over_range(logits, expected)


def assert_same_weights(folder, floats):
    reader = reader_of(folder)
    for name, weight in load_file(floats / "model.safetensors").items():
        assert torch.equal(reader.tensor(name), weight.float()), name
        assert torch.equal(reader.tensor(name, range(3, 21)), weight[3:21].float()), name


@pytest.mark.parametrize("kind", KINDS)
def test_weights_keep_their_values_from_any_output_on(saved, kind):
    """The asymmetric kinds have zero points of 0, which version 1 of GPTQ stores in two ways."""
    assert_same_weights(*saved(kind))


@pytest.mark.parametrize("kind", sampled(KINDS, "awq", "gptq act-order", "w4a16", "fp8", "nvfp4"))
def test_logits_match_transformers_and_any_number_of_ranks(saved, kind):
    folder, floats = saved(kind)
    assert error(folder, floats, dtype="float32") < 2e-5
    assert error(folder, floats) < 0.02
    assert torch.equal(logits_of(folder)[1], logits_of(folder, tp=3)[1])


@pytest.mark.parametrize("tied", [False, True])
def test_mixed_schemes_and_a_quantized_head(source, tmp_path, tied):
    """A stored head overrules `tie_word_embeddings`. The gate's partner is not quantized."""
    config, encode = gptq(4, 32, desc_act=True)
    config |= {"lm_head": True, "dynamic": {r"+:.*v_proj": {"bits": 8, "group_size": 64}}}
    others = {"v_proj": gptq(8, 64, desc_act=True)[1]}
    folder, floats = save_quantized(
        source, tmp_path, (config, encode), left_alone="embed|up_proj", others=others
    )
    edit_json(folder / "config.json", tie_word_embeddings=tied)
    assert open_checkpoint(str(folder)).tensors["lm_head.weight"].dtype == "INT4_G32"
    assert error(folder, floats, dtype="float32", tp=2) < 2e-5


def test_schemes_whose_tensors_have_the_same_shapes(source, tmp_path):
    (config, encode), (wide, others) = packed(4, -1), packed(8, -1, symmetric=False)
    config["config_groups"]["group_1"] = wide["config_groups"]["group_0"]
    assert_same_weights(*save_quantized(source, tmp_path, (config, encode), others={"mlp": others}))


def test_a_quantized_embedding_that_is_also_the_head(tmp_path):
    tied = save_tiny(
        tmp_path / "tied", num_hidden_layers=1, vocab_size=264, tie_word_embeddings=True
    )
    assert error(*save_quantized(tied, tmp_path, "w4a16", left_alone="^$"), dtype="float32") < 2e-5
    folder, _ = save_quantized(tied, tmp_path / "order", "gptq act-order", left_alone="^$")
    with pytest.raises(SetupError, match="an embedding in act-order"):
        logits_of(folder)


def test_quantize_keeps_the_order_of_inputs(saved):
    folder, floats = saved("gptq 8 by words")
    assert 1e-3 < error(folder, floats, quantize="int4") < 0.15


def test_a_quantized_model_drafts(source, saved):
    target, draft = (open_checkpoint(str(each)) for each in (source, saved("w8a16")[0]))
    with LocalRanks(target, None, LIMITS) as ranks:
        (plain,) = decode(ranks, [Job(JOB.prompt, 20)])
    rounds = []
    with LocalRanks(target, draft, LIMITS) as ranks:
        (drafted,) = decode(
            ranks, [Job(JOB.prompt, 20)], width=5, after_round=lambda *_: rounds.append(1)
        )
    assert drafted.tokens == plain.tokens
    assert len(rounds) < 10


@pytest.mark.parametrize("kind", KINDS)
def test_the_plan_has_the_packed_size_before_the_download(saved, hub, kind):
    folder, _ = saved(kind)
    hub.publish("acme/quantized", folder)
    hub.failures["RANGE", "model.safetensors"] = 416  # So the outline goes by the config.
    outline, reader = outline_checkpoint("acme/quantized", None), reader_of(folder)
    assert "model.safetensors" not in hub.downloads()
    tensors = reader.checkpoint.tensors
    assert {name: each.dtype for name, each in outline.tensors.items()} == {
        name: each.dtype for name, each in tensors.items()
    }
    assert outline.weight_bytes == pytest.approx(reader.checkpoint.weight_bytes, rel=0.001)
    matrix = reader.matrix([(DOWN, range(96))])
    assert matrix.panels.nbytes == size_in_memory(outline.tensors[f"{DOWN}.weight"])


def test_the_outline_leaves_out_what_the_config_does(source, tmp_path, hub):
    config = KINDS["w4a16"][0] | {"ignore": ["re:.*self_attn", DOWN]}
    folder, _ = save_quantized(source, tmp_path, (config, KINDS["w4a16"][1]))
    hub.publish("acme/quantized", folder)
    hub.failures["RANGE", "model.safetensors"] = 416  # So the outline goes by the config.
    tensors = outline_checkpoint("acme/quantized", None).tensors
    quantized = {name.split(".")[-2] for name, each in tensors.items() if each.scales}
    assert quantized == {"gate_proj", "up_proj", "lm_head"}


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        ("awq", "qzeros"),
        ("gptq act-order", "g_idx"),
        ("w4a16 asymmetric", "weight_zero_point"),
        ("nvfp4", "weight_global_scale"),
    ],
)
def test_the_fingerprint_covers_every_part(source, saved, tmp_path, kind, part):
    other = edited(source, tmp_path, kind, lambda own: {part: own[part] + 1})
    before, after = (with_digests(open_checkpoint(str(f))).digests for f in (saved(kind)[0], other))
    assert [name for name in before if before[name] != after[name]] == [f"{DOWN}.weight"]


def test_the_fingerprint_covers_the_version_of_gptq(source, saved, tmp_path):
    config, encode = KINDS["gptq 8"]
    other, _ = save_quantized(source, tmp_path, (config | {"checkpoint_format": "gptq_v2"}, encode))
    first, second = (with_digests(open_checkpoint(str(f))) for f in (saved("gptq 8")[0], other))
    assert first.digests[f"{DOWN}.weight"] != second.digests[f"{DOWN}.weight"]


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        ("gptq", lambda _: {"bias": torch.zeros(96, dtype=torch.float16)}),
        ("gptq", lambda own: {"qzeros": own["qzeros"] + 0x11111111}),
        ("gptq", lambda _: {"g_idx": None}),
        ("fp8", lambda _: {"k_scale": torch.ones(()), "output_scale": torch.ones(1)}),
        ("fp8", lambda own: {"weight_scale": None, "weight_scale_inv": own["weight_scale"][None]}),
    ],
    ids=["a spare bias", "sym with version 2's zeros", "no g_idx", "cache scales", "other names"],
)
def test_files_as_other_tools_write_them(source, saved, tmp_path, kind, edit):
    assert_same_weights(edited(source, tmp_path, kind, edit), saved(kind)[1])


def test_a_nan_code_is_not_read_as_a_number(source, tmp_path):
    def edit(own):
        own["weight"].view(torch.uint8)[5, 7] = 0xFF
        return {}

    weights = reader_of(edited(source, tmp_path, "fp8", edit)).floats(DOWN)
    assert weights.isnan().all(dim=1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize(
    ("kind", "edit", "cause"),
    [
        ("awq", lambda _: {"qzeros": None}, "lack the zero points of"),
        ("awq", lambda _: {"scales": None}, "lack the scales of"),
        ("awq", lambda own: {"scales": own["scales"][:2]}, "scales has shape [2, 96]"),
        ("awq", lambda own: {"qzeros": own["qzeros"].long()}, "qzeros has dtype I64"),
        ("awq", lambda own: {"qweight": own["qweight"].short()}, "qweight has dtype I16"),
        ("awq", lambda _: {"weight": torch.ones(96, 288)}, "are the same weights"),
        ("gptq", lambda _: {"bias": torch.ones(96)}, "does not account for"),
        ("gptq", lambda own: {"qzeros": own["qzeros"] - 1}, "zero points off the middle"),
        ("gptq", lambda own: {"g_idx": own["g_idx"] - 1}, "does not give each group 128 inputs"),
        ("gptq act-order", lambda _: {"g_idx": None}, "lack the g_idx of"),
        ("w4a16 asymmetric", lambda _: {"weight_zero_point": None}, "lack the zero points of"),
        ("nvfp4", lambda _: {"weight_global_scale": None}, "lack the weight_global_scale of"),
        ("fp8", lambda _: {"weight_zero_point": torch.ones(1)}, "does not account for"),
    ],
)
def test_damaged_tensors(source, tmp_path, kind, edit, cause):
    folder = edited(source, tmp_path, kind, edit)
    with pytest.raises(SetupError, match=re.escape(cause)):
        reader_of(folder).matrix([(DOWN, range(96))])


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("awq", {"version": "gemv"}, "AWQ with version gemv"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"group_size": 48}, "group_size 48"),
        ("awq", {"quant_method": "bitsandbytes"}, "BITSANDBYTES"),
        ("gptq", {"bits": 3}, "GPTQ with 3 bits"),
        ("gptq", {"dynamic": {".*": {"bits": 2}}}, "2 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype int16"),
        ("gptq", {"adapter": {"name": "lora"}}, "adapter"),
        ("w4a16", {"format": "marlin-24"}, "format marlin-24"),
        ("w4a16", {"format": "dense"}, "format dense"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("w4a16", compressed("pack-quantized", group_size=16), "group_size 16"),
        ("w4a16", compressed("pack-quantized", type="codebook"), "type codebook"),
        ("w4a16", compressed("float-quantized", type="float", group_size=32), "8-bit floats"),
        ("fp8", {"weight_block_size": [1, 32]}, "weight_block_size"),
        ("modelopt nvfp4", {"quant_algo": "W4A8_AWQ"}, "quant_algo W4A8_AWQ"),
    ],
)
def test_what_the_kernels_cannot_hold_is_refused_from_the_config(kind, changes, cause):
    with pytest.raises(SetupError, match=cause):
        parse_quantization(Fields("config.json", {"quantization_config": KINDS[kind][0] | changes}))
