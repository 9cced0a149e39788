import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.tiny import LLAMA_FAMILIES, edit_json, save_tiny
from truedraft_workers.config.checkpoint import TensorInfo
from truedraft_workers.loader import weight_files
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.loader.fingerprint import with_digests
from truedraft_workers.loader.reader import ShardReader

UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


def edit_weights(folder, changes):
    """A value of None removes the tensor."""
    weights = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in weights.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def assert_indexes_every_tensor(folder):
    checkpoint = open_checkpoint(str(folder))
    stored = {
        name: (file, tensor)
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }
    assert {name: (info.file, info.shape) for name, info in checkpoint.tensors.items()} == {
        name: (file, tuple(tensor.shape)) for name, (file, tensor) in stored.items()
    }
    assert checkpoint.weight_bytes == sum(tensor.nbytes for _, tensor in stored.values())
    return checkpoint


@pytest.mark.parametrize("family", LLAMA_FAMILIES)
@pytest.mark.parametrize(
    "options",
    [{}, {"tie_word_embeddings": True}, {"attention_bias": True}, {"mlp_bias": True}],
    ids=str,
)
def test_the_index_holds_what_transformers_saved(tmp_path, family, options):
    assert_indexes_every_tensor(save_tiny(tmp_path, family, **options))


@pytest.mark.parametrize(
    ("dtype", "spelling"), [("bfloat16", "BF16"), ("float16", "F16"), ("float32", "F32")]
)
def test_shards_of_each_dtype(tmp_path, dtype, spelling):
    tensors = assert_indexes_every_tensor(save_tiny(tmp_path, dtype=dtype, sharded=True)).tensors
    assert {info.dtype for info in tensors.values()} == {spelling}
    assert len({info.file for info in tensors.values()}) > 1


def test_a_dflash_drafter_needs_no_tokenizer(dflash):
    assert not (dflash / "tokenizer.json").exists()
    assert assert_indexes_every_tensor(dflash).drafter.taps == (1, 3)


def test_rope_buffers_are_left_out(llama):
    before = open_checkpoint(str(llama))
    edit_weights(llama, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert open_checkpoint(str(llama)) == before


@pytest.mark.parametrize("same", [True, False])
def test_a_head_beside_tied_embeddings_is_treated_as_in_transformers(tmp_path, same):
    save_tiny(tmp_path, tie_word_embeddings=True, vocab_size=8000)
    head = load_file(tmp_path / "model.safetensors")[EMBEDDING].clone()
    head[-1, -1] += 0 if same else 1
    edit_weights(tmp_path, {"lm_head.weight": head})

    checkpoint = open_checkpoint(str(tmp_path))
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == same
    assert checkpoint.config.tie_word_embeddings == same
    assert ("lm_head.weight" not in checkpoint.tensors) == same


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({UP: None}, f"lack {UP}"),
        ({"lm_head.weight": None}, "lack lm_head.weight"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(160)}, "account for model.layers.0.mlp"),
        ({UP: torch.ones(96, 160)}, "has shape [96, 160], but config.json calls for [160, 96]"),
        ({UP: torch.ones(160, 96, dtype=torch.int8)}, "dtype I8"),
        ({UP: torch.ones(160, 96).to(torch.float8_e4m3fn)}, "dtype F8_E4M3"),
    ],
)
def test_a_wrong_tensor_is_named(llama, refusal, changes, cause):
    edit_weights(llama, changes)
    assert cause in refusal(llama)


def test_a_config_with_too_few_layers_is_refused(llama, refusal):
    edit_json(llama / "config.json", num_hidden_layers=3)
    assert "model.layers.3" in refusal(llama)


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, 100_000, -1])
def test_a_truncated_file_is_named(llama, refusal, kept_bytes):
    path = llama / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert "model.safetensors is truncated" in refusal(llama)


def test_a_clone_without_git_lfs_is_recognised(llama, refusal):
    (llama / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(llama)


def test_a_missing_shard_is_named(tmp_path, refusal):
    shard = max(save_tiny(tmp_path, sharded=True).glob("*.safetensors"))
    shard.unlink()
    assert f"has no {shard.name}" in refusal(tmp_path)


def test_a_tensor_in_two_shards_is_refused(tmp_path, refusal):
    first, second, *_ = sorted(save_tiny(tmp_path, sharded=True).glob("*.safetensors"))
    second.write_bytes(first.read_bytes())
    assert f"in both {first.name} and {second.name}" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [({UP: "../other.safetensors"}, "outside"), ({UP: 3}, "a string"), ([], "an object")],
)
def test_a_bad_shard_index_is_refused(llama, refusal, weight_map, cause):
    (llama / "model.safetensors").unlink()
    (llama / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert cause in refusal(llama)


class RawSource:
    """A kind of weight file that has only the values of bf16 tensors, after a magic number."""

    MAGIC = b"RAW"

    def __init__(self, file, weights):
        self.tensors = {}
        with file.open("wb") as stream:
            stream.write(self.MAGIC)
            for name, values in weights.items():
                shape = tuple(values.shape)
                self.tensors[name] = TensorInfo(file, "BF16", shape, name, stream.tell())
                stream.write(values.view(torch.uint8).numpy().tobytes())

    def recognises(self, file):
        return file.read_bytes().startswith(self.MAGIC)

    def index(self, file):
        return self.tensors

    def start_of(self, tensor, path):
        return tensor.offset


def test_another_kind_of_file_needs_only_a_tensor_source(llama, monkeypatch):
    expected = with_digests(open_checkpoint(str(llama))).digests
    weights = load_file(llama / "model.safetensors")
    source = RawSource(llama / "model.raw", weights)
    monkeypatch.setattr(weight_files, "_SOURCES", {"raw": source, **weight_files._SOURCES})
    edit_json(llama / "config.json", transformers_weights="model.raw")

    checkpoint = with_digests(open_checkpoint(str(llama)))
    assert checkpoint.tensors[UP].source == "raw"
    assert checkpoint.digests == expected
    shard = ShardReader(checkpoint, 0, 1).matrix([(UP.removesuffix(".weight"), range(32, 96))])
    assert torch.equal(shard.unpack(), weights[UP][32:96])
