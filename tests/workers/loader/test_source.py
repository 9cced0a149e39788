import pickle
import subprocess
import sys

import pytest

from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.utils.startup import SetupError


def test_a_relative_folder_gives_paths_that_work_in_any_process(llama, monkeypatch):
    monkeypatch.chdir(llama.parent)
    checkpoint = pickle.loads(pickle.dumps(open_checkpoint("llama")))
    assert (checkpoint.name, checkpoint.folder) == ("llama", llama)
    assert {info.file for info in checkpoint.tensors.values()} == {llama / "model.safetensors"}


def test_opening_pairing_and_templating_do_not_import_torch(llama):
    script = """
import sys
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.loader.checkpoint import check_pair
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


def test_gguf_is_refused_as_a_file_and_in_a_folder(llama, refusal):
    file = (llama / "model.safetensors").rename(llama / "model-q4.gguf")
    assert "GGUF" in refusal(file)
    assert "GGUF" in refusal(llama)
    (llama / "config.json").unlink()
    assert "GGUF" in refusal(llama)


def test_a_name_that_is_no_folder_is_explained(llama, refusal):
    assert "no such folder" in refusal(llama / "absent")
    assert "give the folder" in refusal(llama / "model.safetensors")
    with pytest.raises(SetupError, match="empty"):
        open_checkpoint("")


def test_a_folder_has_no_revisions(llama, refusal):
    assert "needs a hub id" in refusal(llama, "main")
