"""Whatever keeps a server from starting gets exactly one line, with the cause."""

import json
import math
import os
import socket
import struct

import psutil
import pytest

from tests.support.grid import sampled
from tests.support.hub import MockHub
from tests.support.server import run_truedraft, untimed
from tests.support.tiny import edit_json, save_tiny, save_tiny_dflash


@pytest.fixture
def model(tmp_path):
    return save_tiny(tmp_path / "model")


def refusal(*arguments, env=None):
    result = run_truedraft("serve", "--grpc-port", 0, "--http-port", 0, *arguments, env=env)
    assert (result.returncode, result.stdout) == (1, "")
    line = untimed(result.stderr)
    assert line.startswith("error: ") and result.stderr.count("\n") == 1, result.stderr
    return f"{line}\n"


def test_an_unknown_model(tmp_path):
    with MockHub() as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        line = refusal("--model", "nobody/nothing", env=env)
        hub.shutdown()
    assert "nobody/nothing" in line and "no such model" in line


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "gpt2"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "awq"),
        pytest.param(
            {"quantization_config": {"quant_method": "gptq", "bits": 3}},
            "gptq",
            marks=pytest.mark.full,
        ),
    ],
)
def test_an_unsupported_checkpoint(model, changes, cause):
    edit_json(model / "config.json", **changes)
    assert f" {cause}" in refusal("--model", model).lower()


def test_a_truncated_gguf(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    assert "model.gguf is truncated" in refusal("--model", tmp_path)


@pytest.mark.full
def test_missing_weights(model):
    (model / "model.safetensors").unlink()
    assert "no model.safetensors" in refusal("--model", model)


@pytest.mark.full
def test_weights_cut_short(model):
    weights = model / "model.safetensors"
    os.truncate(weights, weights.stat().st_size // 2)
    assert "truncated" in refusal("--model", model)


def test_a_drafter_for_another_target(model, tmp_path):
    drafter = save_tiny_dflash(tmp_path / "dflash", save_tiny(tmp_path / "other", hidden_size=64))
    assert "does not fit" in refusal("--model", model, "--draft", drafter)


@pytest.mark.full
def test_an_algorithm_that_the_drafter_contradicts(model):
    line = refusal("--model", model, "--draft", model, "--speculative-algorithm", "DFLASH")
    assert "an ordinary model; give STANDALONE" in line


def test_an_unusable_key_is_not_shown(target):
    line = refusal("--model", target, "--api-key", "open sesame")
    assert "API key" in line and "sesame" not in line


def test_a_model_too_big_for_memory(model):
    vocabulary = psutil.virtual_memory().total // 96
    grow_vocabulary(model, vocabulary)
    assert "not enough memory" in refusal("--model", model)


def grow_vocabulary(folder, size):
    """The new weights are a hole in the file, which takes no room on disk."""
    with (folder / "model.safetensors").open("r+b") as file:
        header = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
        del header["__metadata__"]
        end = 0
        for name, tensor in header.items():
            if name in ("model.embed_tokens.weight", "lm_head.weight"):
                tensor["shape"][0] = size
            start, end = end, end + 2 * math.prod(tensor["shape"])
            tensor["data_offsets"] = [start, end]
        encoded = json.dumps(header).encode()
        file.seek(0)
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(file.tell() + end)
    edit_json(folder / "config.json", vocab_size=size)


@pytest.mark.parametrize("flag", ["--grpc-port", "--http-port"])
def test_a_port_in_use(target, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal("--model", target, flag, port)
    assert str(port) in line and "in use" in line


@pytest.mark.parametrize("flag", sampled(["--width", "--draft-revision"], "--width"))
def test_a_drafters_option_without_a_drafter(target, flag):
    assert f"{flag} needs a drafter" in refusal("--model", target, "--draft", "none", flag, 4)


def test_an_unknown_kernel_set(target):
    assert "abacus" in refusal("--model", target, env={"TRUEDRAFT_ISA": "abacus"})
