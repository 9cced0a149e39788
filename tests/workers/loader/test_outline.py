import pytest

from tests.support.tiny import save_tiny
from truedraft_workers.loader.checkpoint import (
    check_pair,
    is_outline,
    open_checkpoint,
    outline_checkpoint,
)
from truedraft_workers.utils.startup import SetupError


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
