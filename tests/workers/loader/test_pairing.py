import json

import pytest

from tests.support.tiny import edit_json, save_byte_tokenizer, save_tiny, save_tiny_dflash
from truedraft_workers.loader.checkpoint import check_pair, open_checkpoint
from truedraft_workers.utils.startup import SetupError


def misfit(target, draft):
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
    assert misfit(padded, bare) is None
    assert misfit(bare, padded) is None


def test_the_same_size_with_another_token_mapping_is_refused(llama, tmp_path):
    draft = save_tiny(tmp_path / "draft")
    model = json.loads((draft / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {"a": ord("b"), "b": ord("a")}
    edit_json(draft / "tokenizer.json", model=model)
    assert "id 97 is 'b' to the drafter and 'a' to the target" in misfit(llama, draft)


def test_a_drafter_may_have_a_shorter_context(llama, tmp_path):
    model = save_tiny(tmp_path / "model", "qwen3", max_position_embeddings=64)
    dflash = save_tiny_dflash(tmp_path / "dflash", llama, max_position_embeddings=64)
    assert misfit(llama, model) is None
    assert misfit(llama, dflash) is None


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
    assert cause in misfit(llama, save_tiny_dflash(tmp_path / "draft", llama, **overrides))


def test_dflash_need_not_state_its_targets_depth(llama, dflash):
    edit_json(dflash / "config.json", remove=["num_target_layers"])
    assert misfit(llama, dflash) is None


def test_dflash_cannot_be_the_target(llama, dflash):
    assert "is a DFlash drafter" in misfit(dflash, None)
    assert "is a DFlash drafter" in misfit(dflash, llama)
    assert misfit(llama, None) is None
