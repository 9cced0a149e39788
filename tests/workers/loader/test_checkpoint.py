"""Opening a checkpoint in full or in outline, and pairing it with a drafter."""

import json
import pickle
import subprocess
import sys

import pytest

from tests.support.tiny import edit_json, save_byte_tokenizer, save_tiny, save_tiny_dflash
from truedraft_workers.loader.checkpoint import (
    check_pair,
    is_outline,
    open_checkpoint,
    outline_checkpoint,
)
from truedraft_workers.utils.startup import SetupError


def test_a_relative_folder_gives_paths_that_work_in_any_process(llama, monkeypatch):
    monkeypatch.chdir(llama.parent)
    checkpoint = pickle.loads(pickle.dumps(open_checkpoint("llama")))
    assert (checkpoint.name, checkpoint.folder) == ("llama", llama)
    assert {info.file for info in checkpoint.tensors.values()} == {llama / "model.safetensors"}


def test_opening_pairing_and_templating_do_not_import_torch(llama):
    script = """
import sys
from truedraft_workers.loader.checkpoint import check_pair, open_checkpoint
from truedraft_workers.loader.tokenizer import load_tokenizer

checkpoint = open_checkpoint(sys.argv[1])
check_pair(checkpoint, checkpoint)
load_tokenizer(checkpoint.folder).apply_chat_template([{"role": "user", "content": "Hi"}])
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script, llama], text=True) == "False\n"


@pytest.mark.parametrize("filename", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(llama, refusal, filename):
    (llama / filename).unlink()
    assert f"has no {filename}" in refusal(llama)


def test_a_name_that_is_no_folder_is_explained(llama, refusal):
    assert "no such folder" in refusal(llama / "absent")
    assert "give the folder" in refusal(llama / "model.safetensors")
    with pytest.raises(SetupError, match="empty"):
        open_checkpoint("")


def test_a_folder_has_no_revisions(llama, refusal):
    assert "needs a hub id" in refusal(llama, "main")


@pytest.mark.parametrize(
    "options", [{"sharded": True}, {"dtype": "float32", "tie_word_embeddings": True}], ids=str
)
def test_an_outline_has_the_real_sizes_and_downloads_no_weights(hub, tmp_path, options):
    hub.publish("owner/model", save_tiny(tmp_path / "model", **options))
    outline = outline_checkpoint("owner/model", None)
    check_pair(outline, outline)
    assert is_outline(outline)
    assert not [name for name in hub.downloads() if name.endswith(".safetensors")]

    real = open_checkpoint("owner/model")
    assert (outline.config, outline.weight_bytes) == (real.config, real.weight_bytes)
    assert outline_checkpoint("owner/model", None) == real
    assert not is_outline(real)


def test_a_dflash_drafter_has_an_outline(hub, llama, dflash):
    hub.publish("owner/drafter", dflash)
    outline, real = outline_checkpoint("owner/drafter", None), open_checkpoint(str(dflash))
    assert (outline.dflash, outline.weight_bytes) == (real.dflash, real.weight_bytes)


def test_what_cannot_be_opened_is_named(hub, llama):
    with pytest.raises(SetupError, match=r"^owner/absent: no such folder"):
        outline_checkpoint("owner/absent", None)
    (llama / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=r"the folder has no model\.safetensors"):
        outline_checkpoint(str(llama), None)


def mismatch(target, draft):
    try:
        check_pair(open_checkpoint(str(target)), draft and open_checkpoint(str(draft)))
    except SetupError as error:
        return str(error)
    return None


@pytest.mark.parametrize("same_files", [True, False])
def test_differently_padded_vocabularies_pair_both_ways(tmp_path, same_files):
    padded = save_tiny(tmp_path / "padded", vocab_size=260)
    bare = save_tiny(tmp_path / "bare", "qwen2", vocab_size=256)
    if same_files:
        save_byte_tokenizer(bare)
    assert mismatch(padded, bare) is None
    assert mismatch(bare, padded) is None


def test_the_same_size_with_another_token_mapping_is_refused(llama, tmp_path):
    draft = save_tiny(tmp_path / "draft")
    model = json.loads((draft / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {"a": ord("b"), "b": ord("a")}
    edit_json(draft / "tokenizer.json", model=model)
    assert "id 97 is 'b' to the drafter and 'a' to the target" in mismatch(llama, draft)


def test_a_drafter_may_have_a_shorter_context(llama, tmp_path):
    model = save_tiny(tmp_path / "model", "qwen3", max_position_embeddings=64)
    dflash = save_tiny_dflash(tmp_path / "dflash", llama, max_position_embeddings=64)
    assert mismatch(llama, model) is None
    assert mismatch(llama, dflash) is None


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"hidden_size": 64}, "hidden size 64, not 96"),
        ({"vocab_size": 300}, "vocabulary size 300, not 257"),
        ({"num_target_layers": 6}, "layer count 6, not 4"),
        ({"target_layer_ids": [1, 4]}, "taps layer 4"),
        ({"mask_token_id": 257}, "mask token 257"),
    ],
)
def test_dflash_for_another_target_is_refused(llama, tmp_path, overrides, cause):
    assert cause in mismatch(llama, save_tiny_dflash(tmp_path / "draft", llama, **overrides))


def test_dflash_need_not_state_its_targets_depth(llama, dflash):
    edit_json(dflash / "config.json", remove=["num_target_layers"])
    assert mismatch(llama, dflash) is None


def test_dflash_cannot_be_the_target(llama, dflash):
    assert "is a DFlash drafter" in mismatch(dflash, None)
    assert "is a DFlash drafter" in mismatch(dflash, llama)
    assert mismatch(llama, None) is None
