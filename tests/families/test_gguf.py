"""GGUF files as llama.cpp, Ollama and Lucebox write them, made here with the `gguf` package.

`test_converted.py` has every family, from llama.cpp's own converter.
"""

import math
import re
from dataclasses import astuple
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.families.ggufs import check_damage, draft_logits_of, logits_of, opened, usual_error
from tests.support import tiny_blocks
from tests.support.logits import error_over_range
from tests.support.tiny import save_tiny
from tests.support.tiny_gguf import BYTE_TOKENIZER, TinyGguf, coded
from truedraft_workers.layers.attention import Attention
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.utils.startup import SetupError

SIZES = {
    "block_count": 4,
    "context_length": 1024,
    "embedding_length": 96,
    "feed_forward_length": 160,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 16,
    "attention.layer_norm_rms_epsilon": 1e-6,
}
LLAMA_NAMES = {
    "model.layers.": "blk.",
    "layers.": "blk.",
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
}
OLLAMA_NAMES = {
    "model.visual": "v",
    "model.language_model.": "model.",
    "mtp.layers.": "mtp.#.",
    "post_attention_layernorm": "post_attention_norm",
    **{name: theirs for name, theirs in LLAMA_NAMES.items() if name != "post_attention_layernorm"},
    "#": "layers",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.dt_bias": "ssm_dt",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.": "ssm_",
    "mlp.gate.": "ffn_gate_inp.",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{each}_proj": f"ffn_{each}_shexp" for each in ("gate", "up", "down")},
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}
LUCEBOX_NAMES = LLAMA_NAMES | {
    "fc.": "dflash.fc.",
    "hidden_norm": "dflash.hidden_norm",
    "attention_conv": "attn_conv",
    "mlp_conv": "ffn_conv",
    "base_kernel": "base",
    "kernel_projection": "proj",
    "candidate_selector.hidden_projection": "dflash.selector.hproj",
    "candidate_selector.predecessor_codebook": "dflash.selector.pred_cb",
    "candidate_selector.successor_codebook": "dflash.selector.succ_cb",
}


def arrays_of(folder, names):
    arrays = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for ours, theirs in names.items():
            name = name.replace(ours, theirs)
        arrays[name] = tensor.float().numpy()
    return arrays


def matrices_in(kind, file):
    """Like the converters, this leaves routers and what fills no block in F32."""
    block, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    matrices = {
        name: coded(array, kind)
        for name, array in file.tensors.items()
        if array.ndim > 1 and array.shape[-1] % block == 0 and not re.search("_inp|conv1d", name)
    }
    return file.changed(tensors=matrices)


def transposed(array, shape, start=0):
    """Swaps the last two of the dimensions that `shape` divides the rows into."""
    rows = array[start:].reshape(*shape, -1).swapaxes(-2, -3)
    return np.concatenate([array[:start], rows.reshape(array[start:].shape)])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    folder = save_tiny(
        tmp_path_factory.mktemp("llama"),
        rope_parameters=rope,
        rms_norm_eps=1e-6,
        attention_bias=True,
    )
    arrays = arrays_of(folder, LLAMA_NAMES)
    for name, array in arrays.items():
        if re.search(r"attn_[qk]\.", name):
            arrays[name] = transposed(array, (len(array) // 16, 2, 8))
    file = TinyGguf("llama", BYTE_TOKENIZER, arrays).changed(SIZES | {"rope.freq_base": 500.0})
    return SimpleNamespace(source=opened(folder), file=file)


@pytest.fixture(scope="module")
def ollama(pair_of):
    """Qwen3.5-MoE with its vision tower, and an MTP head that is only partly converted."""
    source = pair_of("qwen3_5_moe mtp").target
    arrays = arrays_of(source.folder, OLLAMA_NAMES)
    for name, array in arrays.items():
        if name.endswith("_norm.weight") and "ssm_norm" not in name:
            array = array + 1
        elif re.search(r"^blk.*(attn_qkv|ssm_conv1d)", name):
            array = transposed(array, (2, 2), start=64).squeeze()
        elif re.search("attn_gate|ssm_(a|beta|dt)", name):
            array = transposed(-np.exp(array) if name.endswith("ssm_a") else array, (2, 2))
        elif "ssm_out" in name:
            array = transposed(array.T, (2, 2)).T
        arrays[name] = array.reshape(array.shape[0], -1) if array.ndim > 3 else array
    keys = SIZES | {
        "context_length": 2048,
        "feed_forward_length": 0,
        "attention.head_count_kv": [0, 2, 0, 2],
        "expert_count": 8,
        "expert_used_count": 3,
        "expert_feed_forward_length": 64,
        "expert_shared_feed_forward_length": 40,
        "rope.dimension_count": 8,
        "rope.dimension_sections": [2, 1, 1],
        "rope.mrope_interleaved": True,
        "ssm.conv_kernel": 4,
        "ssm.group_count": 2,
        "ssm.time_step_rank": 4,
        "ssm.state_size": 16,
        "ssm.inner_size": 160,
        "ssm.v_head_reordered": True,
        "vision.block_count": 1,
        "image_token_id": 7,
    }
    file = TinyGguf("qwen35moe", BYTE_TOKENIZER, arrays).changed(keys)
    return SimpleNamespace(source=source, file=file)


def test_llama_in_bf16_gives_the_bits_of_its_safetensors(llama, tmp_path):
    checkpoint = opened(matrices_in("BF16", llama.file).write(tmp_path / "model.gguf"))
    assert checkpoint.config == llama.source.config
    assert torch.equal(logits_of(checkpoint, tp=3), logits_of(llama.source))


def test_rope_is_slowed_by_the_stored_divisors(llama, tmp_path):
    divisors = (np.float32(500 / 20) ** (np.arange(8) / 8)).astype(np.float32)
    file = llama.file.changed({"rope.freq_base": 20.0}, {"rope_freqs.weight": divisors})
    found = logits_of(opened(file.write(tmp_path / "model.gguf")), dtype="float32")
    assert error_over_range(found, logits_of(llama.source, dtype="float32")) < 1e-5


def test_a_rank_reads_only_its_own_rows_of_a_reordered_matrix(llama, tmp_path):
    checkpoint = opened(matrices_in("BF16", llama.file).write(tmp_path / "model.gguf"))
    read = []
    for each in checkpoint, llama.source:
        reader = ShardReader(each, 1, 3)
        Attention(reader, "model.layers.0.self_attn", each.stack.layers[0].mixer)
        read.append(reader.bytes_read)
    # The file has its biases in F32.
    assert read[0] == read[1] + 2 * (3 * 16 + 32)


def test_ollama_s_qwen3_5_and_its_mtp_head_give_the_bits_of_their_safetensors(ollama, tmp_path):
    model, source = opened(matrices_in("BF16", ollama.file).write(tmp_path / "blob")), ollama.source
    assert model.config == source.config
    found = draft_logits_of(model, model.mtp_head, tp=2)
    assert torch.equal(found, draft_logits_of(source, source.mtp_head))


def test_quantized_value_heads_stay_quantized_and_find_their_places(ollama, tmp_path):
    file = matrices_in("Q8_0", ollama.file)
    model = opened(file.write(tmp_path / "q8_0.gguf"))
    reader, name = ShardReader(model, 0, 1), "model.layers.0.linear_attn.out_proj"
    assert reader.matrix([(name, range(96))]).format.is_quantized
    logits = logits_of(model)
    assert torch.equal(logits_of(model, tp=3), logits)
    for each in logits, logits_of(model, quantize="int8"):
        assert usual_error(each, logits_of(ollama.source)) < 0.05


def test_each_nvfp4_expert_is_multiplied_by_its_own_scale(ollama, tmp_path):
    name, generator = "blk.0.ffn_down_exps", np.random.default_rng(0)
    blocks = generator.integers(0, 0x78, (8, 96, 36), np.uint8), gguf.GGMLQuantizationType.NVFP4
    scales = np.exp2(-np.arange(8, dtype=np.float32))
    extra = {f"{name}.weight": blocks, f"{name}.scale": scales, f"{name}.input_scale": scales}
    model = opened(ollama.file.changed(tensors=extra).write(tmp_path / "model.gguf"))
    found = ShardReader(model, 0, 1).floats("model.layers.0.mlp.experts.5.down_proj")
    assert np.array_equal(found, gguf.dequantize(*blocks)[5] * scales[5])


@pytest.mark.parametrize("listed", [True, False], ids=["listed taps", "counted taps"])
def test_a_lucebox_drafter_gives_the_bits_of_its_safetensors(llama, tmp_path, listed):
    layers = [0, 2] if listed else [1, 1]
    oracle = tiny_blocks.ZLab(llama.source, tiny_blocks.dflash2() | {"target_layer_ids": layers})
    source = oracle.checkpoint(tmp_path)
    arrays = arrays_of(tmp_path, LUCEBOX_NAMES)
    arrays["output_norm.weight"] = arrays.pop("norm.weight")
    keys = SIZES | {
        "block_count": 2,
        "feed_forward_length": 128,
        "vocab_size": 257,
        "rope.freq_base": 20000.0,
        "dflash.block_size": 4,
        "dflash.mask_token_id": 255,
        "dflash.n_target_layers": 2,
        "dflash.target_layer_ids": layers if listed else None,
        **{f"dflash.dflash2.{key}": value for key, value in tiny_blocks.dflash2().items()},
    }
    file = TinyGguf("qwen35-dflash-draft", {}, arrays).changed(keys).write(tmp_path / "draft.gguf")
    found, expected = (draft_logits_of(llama.source, each) for each in (opened(file), source))
    assert torch.equal(found, expected)


YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 256,
}


def test_yarn_is_read_as_from_a_config(llama, tmp_path):
    config = opened(llama.file.changed(YARN).write(tmp_path / "model.gguf")).config
    assert astuple(config.rope_scaling) == pytest.approx((4, 32, 1, 256, 1 + math.log(4) / 10, 1))


VECTOR = np.ones(96, np.float32)
REFUSALS = [
    ({"rope.scaling.type": "longrope"}, {}, "llama.rope.scaling.type 'longrope' is not supported"),
    (YARN | {"rope.scaling.yarn_attn_factor": 1.0}, {}, "yarn_attn_factor 1.0 is not"),
    (YARN, {"rope_freqs.weight": VECTOR[:8]}, "together with rope_freqs.weight"),
    (
        {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0},
        {"rope_freqs.weight": VECTOR[:8]},
        "llama.rope.scaling.factor 4",
    ),
    ({"attention.sliding_window": 64}, {}, "llama.attention.sliding_window 64 is not supported"),
    ({"final_logit_softcapping": 30.0}, {}, "llama.final_logit_softcapping 30.0 is not"),
    ({"expert_count": 8}, {"blk.0.ffn_up.weight": None}, "llama.expert_count 8 is not supported"),
    ({"attention.causal": False}, {}, "llama.attention.causal False is not supported"),
    ({"rope.dimension_count": 8}, {}, "partial rope (llama.rope.dimension_count"),
    ({"context_length": None}, {}, "gives no llama.context_length"),
    ({"context_length": "long"}, {}, "llama.context_length in the GGUF header must be an integer"),
    ({"attention.head_count": 0}, {}, "llama.attention.head_count in the GGUF header must be"),
    ({"attention.head_count_kv": 3}, {}, "not a multiple of llama.attention.head_count_kv (3)"),
    ({"feed_forward_length": [160, 160, 96, 160]}, {}, "llama.feed_forward_length [160,"),
    ({"block_count": 4000}, {}, "llama.block_count is 4000, and the file lacks blk.3999."),
    ({"block_count": 3}, {}, "does not account for blk.3."),
    ({"embedding_length": 64}, {}, "token_embd.weight has shape [257, 96], but the metadata calls"),
    ({".prism.hadamard.version": 1}, {}, "(prism.hadamard.version) are not supported"),
    ({}, {"blk.1.attn_v.weight": None}, "the file lacks blk.1.attn_v.weight"),
    ({}, {"blk.1.attn_sinks.weight": VECTOR}, "does not account for blk.1.attn_sinks.weight"),
    ({}, {"blk.1.ffn_down.scale": VECTOR[:1]}, "does not account for blk.1.ffn_down.scale"),
]


@pytest.mark.parametrize(("keys", "tensors", "message"), REFUSALS, ids=[m for *_, m in REFUSALS])
def test_a_refusal_names_the_file_s_own_key_or_tensor(llama, tmp_path, keys, tensors, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        opened(llama.file.changed(keys, tensors).write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(("name", "cause"), [("llama4", "such as llama"), ("bert", "an encoder")])
def test_an_unknown_architecture_is_named_with_the_cause(llama, tmp_path, name, cause):
    file = TinyGguf(name, llama.file.metadata, llama.file.tensors).write(tmp_path / "model.gguf")
    with pytest.raises(SetupError, match=f"'{name}' .* not supported.*{cause}"):
        opened(file)


def test_settings_without_an_effect_are_accepted(llama, tmp_path):
    keys = {
        "rope.scaling.type": "linear",
        "rope.scaling.factor": 1.0,
        "rope.scaling.finetuned": True,
        "expert_count": 0,
        "attention.causal": True,
        "tensor_data_layout": "Meta AI original pth",
        "nextn_predict_layers": 1,
    }
    file = llama.file.changed(keys).write(tmp_path / "model.gguf")
    assert opened(file).config == llama.source.config


@pytest.mark.parametrize("name", ["llama", "ollama"])
def test_damaged_metadata_is_refused_under_its_own_key(request, tmp_path, name):
    check_damage(request.getfixturevalue(name).file.write(tmp_path / "model.gguf"))
