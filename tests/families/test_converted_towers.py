"""The mmproj files of llama.cpp's converter, against the checkpoints that they were made from."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.support.llama_cpp import LlamaCpp
from tests.support.tiny import edit_json
from tests.support.tiny_vision import (
    IMAGE_ID,
    MEAN,
    as_bytes,
    drawn_tile,
    encode,
    random_image,
    save_tiny_vision,
    vision_model,
)
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.loader.mmproj import read_mmproj
from truedraft_workers.loader.tokenizer import read_tokenizer
from truedraft_workers.loader.weight_files import index_gguf

pytestmark = pytest.mark.full

# As dots3note is published, which is all that the converter takes.
DOTS_VISION = {
    "embed_dim": 72,
    "hidden_size": 96,
    "pyramid_num_routed": [-1, 3, 5],
    "capacity_factor": 2.0,
    "adapter_type": "patch_merger",
    "pre_pixel_shuffle": True,
    "use_qk_norm": True,
}
DOTS_AUDIO = dict.fromkeys(("use_conv2d_stem", "use_rope", "use_rms_norm"), True) | {
    "chunk_seconds": 60,
    "whisper_config": {"activation_function": "swiglu"}
    | dict.fromkeys(("d_model", "encoder_ffn_dim", "num_mel_bins"), 32)
    | dict.fromkeys(("encoder_attention_heads", "encoder_layers"), 1),
}


@pytest.fixture(scope="module")
def llama_cpp():
    tools = LlamaCpp()
    yield tools
    tools.close()


def save_as_published(folder, family, **options):
    save_tiny_vision(folder, family, **options)
    tensors, config = load_file(folder / "model.safetensors"), folder / "config.json"
    if family == "gemma3":
        tensors = {k.replace("_tower.", "_tower.vision_model."): v for k, v in tensors.items()}
    elif family == "idefics3":
        text = json.loads(config.read_text())["text_config"]
        edit_json(config, text_config=text | {"architectures": ["VLlama3ForCausalLM"]})
    elif family == "dots3_note":
        tensors = {name: each for name, each in tensors.items() if "audio" not in name}
        old = json.loads(config.read_text())
        vision, audio = old["vision_config"] | DOTS_VISION, old["audio_config"] | DOTS_AUDIO
        del vision["mlp_layer_types"], vision["per_layer_config"], vision["num_experts_per_tok"]
        edit_json(config, vision_config=vision, audio_config=audio)
        edit_json(folder / "preprocessor_config.json", min_pixels=256, max_pixels=4096)
    save_file(tensors, folder / "renamed")
    (folder / "renamed").replace(folder / "model.safetensors")
    return folder


def with_tower_of(file, source):
    vocabulary = read_tokenizer(source.folder).get_vocab()
    metadata = {
        "general.architecture": "any",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
    }
    return replace(source, vision=read_mmproj(file.name, index_gguf(file), source, metadata))


def error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_5", "muse_glimmer", "dots3_note"])
def test_a_tower_in_floats_has_the_bits_of_its_source(llama_cpp, tmp_path, family):
    source = open_checkpoint(str(save_as_published(tmp_path / "source", family)))
    assert source.vision, source.why_no_vision
    file = llama_cpp.convert(source.folder, tmp_path / "mmproj.gguf", "--mmproj")
    converted, images = with_tower_of(file, source), [random_image(family)]
    assert converted.vision.processing.mean == pytest.approx(MEAN)
    assert converted.vision.token_id == IMAGE_ID
    # The converter keeps Gemma's last matrix in F16, whose products do not round their inputs.
    for dtype in ("float32",) if family == "gemma3" else ("float32", "auto"):
        ours, theirs = (encode(each, images, dtype=dtype) for each in (converted, source))
        if family == "gemma3":
            assert error(ours[0], theirs[0]) < 1e-6
        else:
            assert as_bytes(ours) == as_bytes(theirs)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_a_model_finds_its_quantized_tower(llama_cpp, tmp_path, family):
    model = vision_model(family, vision={"hidden_size": 96, "intermediate_size": 128})
    source = open_checkpoint(str(save_as_published(tmp_path / "source", family, model=model)))
    options = ["--no-mtp"] * (family == "qwen3_5")
    file = llama_cpp.convert(source.folder, tmp_path / "tiny-BF16.gguf", *options)
    llama_cpp.convert(source.folder, tmp_path / "mmproj-tiny-Q8_0.gguf", "--mmproj", outtype="q8_0")
    converted, images = open_checkpoint(str(file)), [random_image(family)]
    assert converted.vision, converted.why_no_vision
    assert converted.vision.rope_axes == source.vision.rope_axes
    assert "Q8_0" in {each.dtype for each in converted.vision.tensors.values()}
    ours = encode(converted, images)
    assert 0 < error(ours[0], encode(source, images)[0]) < 0.05
    assert as_bytes(encode(converted, images, tp=2, chunk=20)) == as_bytes(ours)


def test_the_real_smolvlm(llama_cpp, tmp_path):
    source = open_checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct")
    file = llama_cpp.convert(source.folder, tmp_path / "SmolVLM-256M-Instruct-BF16.gguf")
    llama_cpp.convert(source.folder, tmp_path / "mmproj-BF16.gguf", "--mmproj")
    converted = open_checkpoint(str(file))
    assert converted.vision, converted.why_no_vision
    assert converted.vision.processing == source.vision.processing
    assert converted.vision.token_id == source.vision.token_id
    assert as_bytes(encode(converted, [drawn_tile()])) == as_bytes(encode(source, [drawn_tile()]))
