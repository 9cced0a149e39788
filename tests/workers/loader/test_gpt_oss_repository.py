"""gpt-oss's repository has two more copies of the weights, in folders for other programs."""

import shutil

from tests.support.published import save_published
from tests.support.tiny_families import family_model
from truedraft_workers.loader.checkpoint import is_outline, open_checkpoint, outline_checkpoint


def test_its_size_is_known_beforehand_and_the_other_copies_are_not_downloaded(hub, tmp_path):
    folder = save_published(tmp_path / "model", "gpt_oss", family_model("gpt_oss"), coded=True)
    for other in ("original/config.json", "original/model.safetensors", "metal/model.bin"):
        (folder / other).parent.mkdir(exist_ok=True)
        shutil.copy(folder / "config.json", folder / other)
    hub.publish("owner/model", folder)
    outline = outline_checkpoint("owner/model", None)
    assert is_outline(outline)
    assert outline.weight_bytes == open_checkpoint("owner/model").weight_bytes
    assert not [name for _, name in hub.requests if name.startswith(("original/", "metal/"))]
