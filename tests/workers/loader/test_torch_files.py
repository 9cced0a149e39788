import json
import os
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors.torch import load_file

from tests.support.tiny import save_tiny
from truedraft_workers.loader import torch_files
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.loader.fingerprint import with_digests
from truedraft_workers.loader.reader import read_rows
from truedraft_workers.utils.startup import SetupError


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def take_tensors(folder):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


@pytest.mark.parametrize("shards", [1, 2])
def test_a_pickled_model_is_the_same_model(tmp_path, shards):
    original = open_checkpoint(str(save_tiny(tmp_path, tie_word_embeddings=True)))
    expected = with_digests(original).digests
    tensors = take_tensors(tmp_path)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    files = ["pytorch_model.bin"] if shards == 1 else ["first.bin", "second.bin"]
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        own = {name: each for name, each in tensors.items() if weight_map[name] == file}
        torch.save(own, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    again = open_checkpoint(str(tmp_path))
    assert with_digests(again).digests == expected


def test_rows_are_read_from_a_view_of_a_larger_storage_and_never_past_the_file(llama):
    tensors = take_tensors(llama)
    head = tensors["lm_head.weight"] = torch.cat([tensors["lm_head.weight"]] * 3)[100:357]
    torch.save(tensors, llama / "pytorch_model.bin")
    checkpoint = open_checkpoint(str(llama))
    assert torch.equal(read_rows(checkpoint.tensors["lm_head.weight"], range(5, 9)), head[5:9])
    os.truncate(llama / "pytorch_model.bin", checkpoint.tensors["lm_head.weight"].offset + 10)
    with pytest.raises(SetupError, match=r"cannot read lm_head\.weight"):
        read_rows(checkpoint.tensors["lm_head.weight"], range(5, 9))


def test_pickled_code_is_never_run(llama, refusal):
    tensors = take_tensors(llama) | {"extra": Call(os.mkdir, str(llama / "made"))}
    torch.save(tensors, llama / "pytorch_model.bin")
    assert "holds more than tensors" in refusal(llama)
    assert not (llama / "made").exists()


def rewrite(file, compression=zipfile.ZIP_STORED, change=lambda name, data: data):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))


def halve(ending):
    return lambda name, data: data[: len(data) // 2] if name.endswith(ending) else data


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: os.truncate(file, 300), "truncated, corrupt"),
        (lambda file: torch.save({}, file, _use_new_zipfile_serialization=False), "torch 1.6"),
        (lambda file: torch.save([torch.ones(2)], file), "holds a list"),
        (lambda file: torch.save({"w": torch.ones(2, 3).T}, file), "w in .* is not contiguous"),
        (lambda file: rewrite(file, zipfile.ZIP_DEFLATED), "compressed"),
        (lambda file: rewrite(file, change=halve("data/0")), "lacks the values of w"),
        (lambda file: rewrite(file, change=halve("data.pkl")), "is corrupt"),
        (lambda file: rewrite(file, change=halve("byteorder")), "little-endian"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_a_file_that_cannot_be_sliced_is_refused(tmp_path, damage, cause):
    file = tmp_path / "pytorch_model.bin"
    torch.save({"w": torch.ones(4, 4)}, file)
    damage(file)
    with pytest.raises(SetupError, match=cause):
        torch_files.index(file)


@pytest.mark.full
def test_the_child_refuses_a_pickle_that_asks_for_much_memory(tmp_path):
    torch.save({"w": Call(bytearray, 3 << 29)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(SetupError, match="MemoryError"):
        torch_files._describe_in_child(tmp_path / "pytorch_model.bin")


@pytest.mark.full
def test_a_process_without_torch_leaves_it_to_a_child(tmp_path):
    file = tmp_path / "pytorch_model.bin"
    torch.save({"a": torch.ones(3), "b": torch.ones(2, 5).half()}, file)
    code = (
        "import sys, pathlib\n"
        "from truedraft_workers.loader import torch_files\n"
        "print(torch_files.index(pathlib.Path(sys.argv[1])), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, file], text=True)
    assert printed == f"{torch_files.index(file)} False\n"
