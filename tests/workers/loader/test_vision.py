"""Opening a model with its vision tower, or without it and with the reason."""

import copy
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import edit_json
from tests.support.tiny_vision import (
    as_bytes,
    encode,
    oracle_embeddings,
    random_image,
    save_tiny_vision,
    shared_vision_model,
)
from tests.support.written_gguf import HIDDEN, byte_vocabulary, write_gguf, write_llama
from tests.workers.loader.test_lora import adapted, save_lora
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.checkpoints import (
    check_same_checkpoints,
    open_checkpoints,
    pin_revisions,
)
from truedraft_cluster.training import run, version_1
from truedraft_workers.loader import checkpoint as loader
from truedraft_workers.loader.checkpoint import is_outline, open_checkpoint, outline_checkpoint
from truedraft_workers.loader.fingerprint import difference, unchanged, with_digests
from truedraft_workers.utils.startup import SetupError, WeightsChangedError, no_progress

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

REPO, PROCESSOR = "tiny/vision", "preprocessor_config.json"
QKV = "model.visual.blocks.1.attn.qkv.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return save_tiny_vision(folder, "qwen3_5", save_original_format=False)


@pytest.fixture
def qwen(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "qwen")


def edit_tensors(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


def edit_tower(folder, **changes):
    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_json(folder / "config.json", vision_config=vision | changes)


def digests(folder, **options):
    target, _ = open_checkpoints(EngineOptions(str(folder), **options), no_progress)
    return with_digests(target).digests


def without(word):
    return lambda tensors: {name: each for name, each in tensors.items() if word not in name}


FAULTS = {
    "no preprocessor_config.json": lambda folder: (folder / PROCESSOR).unlink(),
    "not valid JSON": lambda folder: (folder / PROCESSOR).write_text("{"),
    "none of its tensors": lambda folder: edit_tensors(folder, without("visual")),
    "lack layers.1.attn.qkv_proj.weight": lambda folder: edit_tensors(folder, without(QKV)),
    "has shape": lambda folder: edit_tower(folder, intermediate_size=64),
    "activation relu": lambda folder: edit_tower(folder, hidden_act="relu"),
    "deepstack_visual_indexes": lambda folder: edit_tower(folder, deepstack_visual_indexes=[0]),
    "vision_config.patch_size": lambda folder: edit_tower(folder, patch_size=[4, 4]),
    "not a multiple": lambda folder: edit_tower(folder, num_heads=5),
    "no vision tower": lambda folder: edit_json(folder / "config.json", remove=["vision_config"]),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_text_is_served_as_ever_if_the_tower_cannot_be(qwen, saved, reason):
    FAULTS[reason](qwen)
    checkpoint = with_digests(open_checkpoint(str(qwen)))
    assert checkpoint.vision is None and reason in checkpoint.why_no_vision
    assert checkpoint.digests == digests(saved, mmproj="none")


def test_a_drafter_has_no_tower_and_only_a_gguf_takes_another(saved):
    assert open_checkpoint(str(saved), as_drafter=True).vision is None
    with pytest.raises(SetupError, match=r"--mmproj x\.gguf needs a GGUF model"):
        open_checkpoint(str(saved), mmproj="x.gguf")


def test_the_digests_cover_the_tower_and_the_processing(qwen, saved):
    before = digests(saved)
    assert digests(qwen) == before
    assert "vision tower" in difference(digests(qwen, max_image_tokens=20), before)
    edit_json(qwen / PROCESSOR, image_mean=[0.5] * 3)
    assert "vision tower" in difference(digests(qwen), before)
    before, opened = digests(qwen), with_digests(open_checkpoint(str(qwen)))
    edit_tensors(qwen, lambda tensors: tensors | {QKV: -tensors[QKV]})
    assert difference(digests(qwen), before) == "it differs in vision.layers.1.attn.qkv_proj.weight"
    # As on another host, where the file that was opened is out of reach.
    tensors = {
        k: replace(t, opened=replace(t.opened, device=0)) for k, t in opened.vision.tensors.items()
    }
    moved = replace(opened, tensors={}, vision=replace(opened.vision, tensors=tensors))
    with pytest.raises(WeightsChangedError, match=r"vision\.layers\.1"), unchanged(moved):
        pass


def test_hosts_must_agree_on_taking_images(qwen, saved):
    (qwen / PROCESSOR).unlink()
    theirs, ours = (
        SimpleNamespace(address="b", target=open_checkpoint(str(each)), draft=None)
        for each in (qwen, saved)
    )
    with pytest.raises(SetupError, match=f"one of them takes no images, since .*{PROCESSOR}"):
        check_same_checkpoints(theirs, ours)


def test_a_training_run_knows_its_target_with_or_without_the_tower(saved):
    whole, text = (with_digests(open_checkpoint(str(saved), mmproj=m)) for m in (None, "none"))
    assert whole.vision and run._identity(whole) == run._identity(text)
    assert version_1.identity(whole) == version_1.identity(text)


@pytest.mark.parametrize("by_headers", [True, False])
def test_an_outline_knows_the_tower_before_the_weights_come(hub, saved, monkeypatch, by_headers):
    edit_json(saved / "config.json", dtype="bfloat16")
    hub.publish(REPO, saved)
    if not by_headers:
        monkeypatch.setattr(loader, "preview_safetensors", lambda *_: None)
    outline = outline_checkpoint(REPO, None)
    assert is_outline(outline) and "model.safetensors" not in hub.downloads()
    assert PROCESSOR in hub.downloads()
    assert replace(outline.vision, tensors={}) == replace(open_checkpoint(REPO).vision, tensors={})


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_5", "muse_glimmer"])
def test_a_lora_is_merged_into_the_tower(tmp_path, family):
    base, image = shared_vision_model(family), random_image(family)
    folder = save_tiny_vision(tmp_path / "base", family, dtype="float32")
    whole = ["multi_modal_projector"] if family == "gemma3" else None
    tuned = save_lora(tmp_path / "lora", copy.deepcopy(base), modules_to_save=whole)
    (ours,) = encode(adapted(folder, tmp_path / "lora"), [image], dtype="float32")
    theirs = oracle_embeddings(tuned.merge_and_unload(), image)
    torch.testing.assert_close(torch.from_numpy(ours), theirs, rtol=1e-4, atol=1e-4)
    assert (theirs - oracle_embeddings(base, image)).abs().max() > 0.1


def test_a_lora_for_the_tower_alone(tmp_path, qwen):
    model = shared_vision_model("qwen3_5")
    save_lora(tmp_path / "qkv", copy.deepcopy(model), target_modules=["qkv"])
    shutil.copy(qwen / PROCESSOR, tmp_path / "qkv")
    edit_json(tmp_path / "qkv" / PROCESSOR, image_std=[0.5] * 3)
    assert adapted(qwen, tmp_path / "qkv").vision.processing.std == (0.5,) * 3
    save_lora(tmp_path / "conv", copy.deepcopy(model), target_modules=["patch_embed.proj"])
    with pytest.raises(SetupError, match=r"patch_embed\.proj, which is no matrix"):
        adapted(qwen, tmp_path / "conv")
    (qwen / PROCESSOR).unlink()
    with pytest.raises(SetupError, match=f"no tensors for a language model, and .*{PROCESSOR}"):
        adapted(qwen, tmp_path / "qkv")


def write_model(path, changes=None):
    return write_llama(path, byte_vocabulary(("<image>", 3)) | (changes or {}))


def write_mmproj(path, changes=None, *, up="ffn_up", down="ffn_down", more=()):
    """A SmolVLM tower of one layer, for `write_model`."""
    matrices = {f"attn_{each}": (16, 16) for each in ("q", "k", "v", "out")}
    block = matrices | {"ln1": (16,), "ln2": (16,), up: (24, 16), down: (16, 24)}
    biased = {f"v.blk.0.{name}": shape for name, shape in block.items()}
    biased |= {"v.patch_embd": (16, 3, 4, 4), "v.post_ln": (16,)}
    shapes = {"v.position_embd.weight": (64, 16), "mm.model.fc.weight": (HIDDEN, 64), **dict(more)}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    keys = {
        "projection_dim": HIDDEN,
        "image_size": 32,
        "patch_size": 4,
        "embedding_length": 16,
        "feed_forward_length": 24,
        "block_count": 1,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
        "projector.scale_factor": 2,
    }
    metadata = {f"clip.vision.{key}": value for key, value in keys.items()} | {
        "general.architecture": "clip",
        "clip.has_vision_encoder": True,
        "clip.projector_type": "idefics3",
        "clip.use_gelu": True,
    }
    random = np.random.default_rng(0)
    tensors = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return write_gguf(path, metadata | (changes or {}), tensors)


def tower_file(model, **options):
    checkpoint = open_checkpoint(str(model), **options)
    assert checkpoint.vision, checkpoint.why_no_vision
    return checkpoint.vision.tensors["post_norm.bias"].file.name


def test_the_mmproj_nearest_in_bits_is_taken_unless_another_is_named(tmp_path):
    small, large = (write_model(tmp_path / f"m/a-1b-{tag}.gguf") for tag in ("Q4_K_M", "F32"))
    assert "no mmproj file beside it" in open_checkpoint(str(small)).why_no_vision
    for tag in ("F16", "F32", "Q8_0"):
        write_mmproj(tmp_path / f"m/mmproj-{tag}.gguf")
    assert tower_file(small) == tower_file(small.parent) == "mmproj-Q8_0.gguf"
    assert tower_file(large) == "mmproj-F32.gguf"
    for selector in ("f16", "mmproj-F16.gguf"):
        assert tower_file(small, mmproj=selector) == "mmproj-F16.gguf"
    assert tower_file(small, mmproj=str(write_mmproj(tmp_path / "elsewhere"))) == "elsewhere"
    assert open_checkpoint(str(small), mmproj="none").vision is None
    for selector, cause in (("bf16", "beside it: mmproj-F16.gguf, "), (" ", "is empty")):
        with pytest.raises(SetupError, match=cause):
            open_checkpoint(str(small), mmproj=selector)


def test_a_folder_of_several_models_gives_none_a_stray_tower(tmp_path):
    named = {"general.name": "C 1B"}
    a, b = (write_model(tmp_path / f"{each}-1b-Q8_0.gguf") for each in "ab")
    c = write_model(tmp_path / "c.gguf", named)
    write_mmproj(tmp_path / "mmproj-a-1b-f16.gguf")
    write_mmproj(tmp_path / "mmproj-model-f16.gguf", named)
    assert (tower_file(a), tower_file(c)) == ("mmproj-a-1b-f16.gguf", "mmproj-model-f16.gguf")
    assert "may be another model's" in open_checkpoint(str(b)).why_no_vision
    assert tower_file(b, mmproj="mmproj-a-1b-f16.gguf") == "mmproj-a-1b-f16.gguf"


MISFITS = {
    "hidden size 7": {"clip.vision.projection_dim": 7},
    "gemma3, is not for a llama model": {"clip.projector_type": "gemma3"},
    "projector pixtral is not supported": {"clip.projector_type": "pixtral"},
    "holds no vision tower": {"clip.has_vision_encoder": None},
    "clip.use_gelu": {"clip.use_gelu": None},
    "lacks v.blk.1": {"clip.vision.block_count": 2},
    "has shape": {"clip.vision.feed_forward_length": 32},
    "gives no clip.vision.patch_size": {"clip.vision.patch_size": None},
}


@pytest.mark.parametrize("reason", [*MISFITS, "account for v.class_embd", "<image>", "truncated"])
def test_an_mmproj_that_does_not_fit_is_passed_over_unless_it_was_named(tmp_path, reason):
    model = (write_llama if reason == "<image>" else write_model)(tmp_path / "a.gguf")
    more = {"v.class_embd": (16,)} if "class" in reason else {}
    file = write_mmproj(tmp_path / "mmproj.gguf", MISFITS.get(reason), more=more)
    if reason == "truncated":
        file.write_bytes(file.read_bytes()[:-999])
    assert reason in open_checkpoint(str(model)).why_no_vision
    with pytest.raises(SetupError, match=reason):
        open_checkpoint(str(model), mmproj=str(file))


def test_an_older_converter_s_names_for_the_mlp(tmp_path):
    model, images = str(write_model(tmp_path / "a.gguf")), [random_image("idefics3")]
    files = (
        write_mmproj(tmp_path / "new"),
        write_mmproj(tmp_path / "old", up="ffn_down", down="ffn_up"),
    )
    new, old = (encode(open_checkpoint(model, mmproj=str(each)), images) for each in files)
    assert as_bytes(new) == as_bytes(old)


def test_an_ollama_blob_has_the_tower_of_its_manifest(tmp_path):
    model = write_model(tmp_path / "blobs/sha256-aa")
    (tmp_path / "manifests/library").mkdir(parents=True)
    (tmp_path / "manifests/library/broken").write_text("[")
    for own, tower in (("aa", "cc"), ("dd", "bb")):
        write_mmproj(tmp_path / f"blobs/sha256-{tower}")
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
            for kind, digest in (("model", own), ("projector", tower))
        ]
        (tmp_path / "manifests/library" / own).write_text(json.dumps({"layers": layers}))
    assert tower_file(model) == "sha256-cc"


def test_an_mmproj_on_the_hub(hub, tmp_path):
    write_model(tmp_path / "repo/Q4_K_M/a-Q4_K_M.gguf")
    write_mmproj(tmp_path / "repo/mmproj-Q8_0.gguf", {"clip.vision.projection_dim": 7})
    for name in ("mmproj-F16.gguf", "mmproj-F32.gguf", "other/mmproj-Q4_0.gguf"):
        write_mmproj(tmp_path / "repo" / name)
    hub.publish(REPO, tmp_path / "repo")
    assert outline_checkpoint(REPO, None).vision and not hub.downloads()

    open_checkpoint(REPO, mmproj="none")
    outline = outline_checkpoint(REPO, None)
    assert is_outline(outline) and hub.downloads() == ["Q4_K_M/a-Q4_K_M.gguf"]

    options = EngineOptions(REPO)
    own = open_checkpoints(options, no_progress)
    assert hub.downloads()[1:] == ["mmproj-F16.gguf"]
    assert own[0].vision.weight_bytes == outline.vision.weight_bytes
    assert not is_outline(outline_checkpoint(REPO, None))
    pinned = pin_revisions(options, own)
    assert pinned.mmproj == "mmproj-F16.gguf"
    assert open_checkpoints(pinned, no_progress)[0].vision == own[0].vision
