"""An outline from the headers on the hub has the tensors of the checkpoint itself."""

import pytest
from safetensors.torch import load_file, save_file

from tests.support.hub import MockHub
from tests.support.published import save_published
from tests.support.tiny import edit_json, save_tiny
from tests.support.tiny_families import shared_model
from truedraft_workers.loader.checkpoint import is_outline, open_checkpoint, outline_checkpoint
from truedraft_workers.utils.startup import SetupError

REPO = "acme/tiny"


def described(checkpoint):
    tensors = {name: (t.dtype, t.shape, t.stored_as) for name, t in checkpoint.tensors.items()}
    return checkpoint.config, checkpoint.generation, checkpoint.weight_bytes, tensors


@pytest.mark.parametrize("has_ranges", [True, False])
def test_the_headers_of_shards_are_enough(hub, tmp_path, has_ranges):
    folder = save_tiny(tmp_path / "model", sharded=True, dtype="float32")
    edit_json(folder / "config.json", dtype="bfloat16")
    hub.publish(REPO, folder)
    hub.has_ranges = has_ranges
    outline = outline_checkpoint(REPO, None)
    assert is_outline(outline) and hub.range_bytes < outline.weight_bytes / 50
    assert described(outline) == described(open_checkpoint(str(folder)))


@pytest.mark.parametrize("has_head", [True, False])
def test_mistral_3_without_the_key_is_tied_unless_it_has_a_head(hub, tmp_path, has_head):
    folder = save_published(tmp_path / "model", "mistral3", shared_model("mistral3"))
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text.replace("tie_word_embeddings", "unread"))
    tensors = load_file(folder / "model.safetensors")
    kept = {name: t.clone() for name, t in tensors.items() if has_head or "lm_head" not in name}
    save_file(kept, folder / "model.safetensors")
    hub.publish(REPO, folder)
    real = open_checkpoint(str(folder))
    assert real.config.tie_word_embeddings is not has_head
    assert described(outline_checkpoint(REPO, None)) == described(real)


def test_a_busy_hub_leaves_a_guess_and_a_missing_shard_is_refused(hub, tmp_path):
    hub.publish(REPO, folder := save_tiny(tmp_path / "model", sharded=True))
    shard = min(folder.glob("*.safetensors"))
    hub.failures["HEAD", shard.name] = 429
    assert outline_checkpoint(REPO, None).is_guessed
    hub.failures.clear()
    assert not outline_checkpoint(REPO, None).is_guessed
    shard.unlink()
    with pytest.raises(SetupError, match=f"has no {shard.name}"):
        outline_checkpoint(REPO, None)


def test_the_token_does_not_follow_a_redirect(hub, tmp_path, monkeypatch):
    """The real hub sends every range of a large file on to another host."""
    folder, storage = save_tiny(tmp_path / "model"), MockHub()
    hub.publish(REPO, folder)
    storage.publish(REPO, folder)
    hub.repositories[REPO].token, hub.ranges_from = "hf_test", storage.url
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    try:
        assert not outline_checkpoint(REPO, None).is_guessed
    finally:
        storage.stop()
    assert storage.range_bytes and not storage.authorized
