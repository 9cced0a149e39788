"""Checkpoints as real tools save them give the logits of the model that was saved."""

import copy
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from transformers import AutoTokenizer

from tests.support.decoding import LIMITS, Job
from tests.support.logits import decode_logits, error_over_range, reference_logits
from tests.support.ranks import LocalRanks
from tests.support.tiny import edit_json, save_byte_tokenizer, save_tiny, tiny_model
from truedraft_workers.loader.checkpoint import open_checkpoint, outline_checkpoint
from truedraft_workers.loader.tokenizer import load_tokenizer
from truedraft_workers.utils.startup import SetupError

WEIGHTS = "model.safetensors"


def assert_gives_the_logits_of(model, folder, prompt=(5, 200, 17, 90)):
    with LocalRanks(open_checkpoint(str(folder)), None, LIMITS, dtype="float32") as ranks:
        sequence, logits = decode_logits(ranks, Job(prompt, 3))
    expected = reference_logits(model.float().requires_grad_(False), sequence, len(logits))
    assert error_over_range(logits, expected) < 1e-4


class Wrapper(torch.nn.Module):
    """Names its model as DistributedDataParallel does, which would need a process group."""

    def __init__(self, module):
        super().__init__()
        self.module = module


def compiled_by_layer(model):
    model = copy.deepcopy(model)
    model.model.layers = torch.nn.ModuleList(map(torch.compile, model.model.layers))
    return model


def with_buffers(model):
    rope = {f"model.rotary_emb.{name}": torch.ones(8) for name in ("inv_freq", "original_inv_freq")}
    return {name: each.clone() for name, each in model.state_dict().items()} | rope


SAVERS = {
    "save_model": lambda model, folder: save_model(model, folder / WEIGHTS),
    "head alone": lambda model, folder: save_file(
        {name: each for name, each in model.state_dict().items() if "embed" not in name},
        folder / WEIGHTS,
    ),
    "buffers": lambda model, folder: save_file(with_buffers(model), folder / WEIGHTS),
    "compiled": lambda model, folder: save_model(torch.compile(model), folder / WEIGHTS),
    "by layer": lambda model, folder: save_model(compiled_by_layer(model), folder / WEIGHTS),
    "wrapped twice": lambda model, folder: torch.save(
        Wrapper(torch.compile(model)).state_dict(), folder / "pytorch_model.bin"
    ),
    "shards": lambda model, folder: model.save_pretrained(folder, max_shard_size="300KB"),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_a_tied_model_loads_whoever_saved_it(tmp_path, saver):
    model = tiny_model(tie_word_embeddings=True, num_hidden_layers=2)
    model.config.save_pretrained(tmp_path)
    SAVERS[saver](model, save_byte_tokenizer(tmp_path))
    assert_gives_the_logits_of(model, tmp_path)


def test_a_compiled_drafter_loads(dflash):
    before = open_checkpoint(str(dflash))
    tensors = load_file(dflash / WEIGHTS)
    save_file({f"_orig_mod.{name}": each for name, each in tensors.items()}, dflash / WEIGHTS)
    assert open_checkpoint(str(dflash)).tensors.keys() == before.tensors.keys()


def test_a_tensor_under_two_names_is_refused(llama, refusal):
    tensors = load_file(llama / WEIGHTS)
    save_file(tensors | {"module.lm_head.weight": -tensors["lm_head.weight"]}, llama / WEIGHTS)
    assert "module.lm_head.weight" in refusal(llama)


def test_a_config_of_transformers_4_after_fsdp(tmp_path):
    model = tiny_model()
    model.save_pretrained(save_byte_tokenizer(tmp_path))
    rope = dict(model.config.rope_parameters)
    edit_json(
        tmp_path / "config.json",
        remove=["rope_parameters", "dtype"],
        architectures=["FSDPLlamaForCausalLM"],
        rope_theta=rope.pop("rope_theta"),
        rope_scaling=rope,
        torch_dtype="float32",
    )
    assert_gives_the_logits_of(model, tmp_path)


def test_mixed_dtypes(tmp_path):
    model, dtypes = tiny_model("qwen2"), (torch.bfloat16, torch.float16, torch.float32)
    for index, parameter in enumerate(model.parameters()):
        parameter.data = parameter.data.to(dtypes[index % 3])
    model.save_pretrained(save_byte_tokenizer(tmp_path))
    assert_gives_the_logits_of(model, tmp_path)


@pytest.mark.parametrize(("tied", "multiple"), [(True, None), (False, 64)])
def test_added_tokens(tmp_path, tied, multiple):
    model = tiny_model(tie_word_embeddings=tied)
    tokenizer = AutoTokenizer.from_pretrained(save_byte_tokenizer(tmp_path))
    tokenizer.add_tokens(["<new>", "<newer>"])
    model.resize_token_embeddings(len(tokenizer), multiple, mean_resizing=False)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert load_tokenizer(tmp_path).encode("a<newer>") == [97, 258]
    assert_gives_the_logits_of(model, tmp_path, prompt=(97, 258))


@pytest.mark.parametrize("saver", ["save_pretrained", "save_model"])
def test_one_file_saved_over_shards_is_the_model(tmp_path, saver):
    model, folder = tiny_model(seed=1), save_tiny(tmp_path, sharded=True)
    if saver == "save_model":
        save_model(model, folder / WEIGHTS)
    else:
        model.save_pretrained(folder)
    assert_gives_the_logits_of(model, folder)


def test_shards_saved_over_one_file_are_not_passed_over(llama, refusal):
    os.utime(llama / WEIGHTS, (1e9, 1e9))
    save_tiny(llama, seed=1, sharded=True)
    assert f"{WEIGHTS} is left from an earlier save" in refusal(llama)


def test_the_config_may_name_the_weights(llama):
    model = tiny_model(seed=1)
    save_model(model, llama / "tuned.safetensors")
    edit_json(llama / "config.json", transformers_weights="tuned.safetensors")
    assert_gives_the_logits_of(model, llama)


def test_named_templates_come_from_the_hub(hub, llama):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(llama)
    (llama / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    hub.publish("acme/tiny", llama)
    folder = open_checkpoint("acme/tiny").folder
    assert load_tokenizer(folder).chat_template == tokenizer.chat_template
    assert (folder / "chat_template.json").is_file()


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
@pytest.mark.parametrize("beside", ["llama", "dflash", None])
def test_an_adapter_is_refused_before_any_weights_are_fetched(
    request, hub, tmp_path, refusal, beside, file
):
    folder = request.getfixturevalue(beside) if beside else tmp_path / "adapter"
    folder.mkdir(exist_ok=True)
    (folder / file).write_text('{"peft_type": "LORA"}')
    if not beside and file != "adapter_config.json":
        hub.publish("acme/tuned", folder)
        assert f"{file} without its adapter_config.json" in refusal("acme/tuned")
        (folder / (file := "adapter_config.json")).write_text("{}")
    hub.publish("acme/tuned", folder)
    for name in (folder, "acme/tuned"):
        base = name if beside else "ITS_BASE_MODEL"
        assert file in refusal(name) and f"--model {base} --lora {name}" in refusal(name)
    with pytest.raises(SetupError, match="merge_and_unload"):
        outline_checkpoint("acme/tuned", None, as_drafter=True)
    assert not [name for name in hub.downloads() if name.endswith(".safetensors")]


def test_an_adapter_among_the_weights_is_refused(llama, refusal):
    module, tensors = "model.layers.0.self_attn.q_proj", load_file(llama / WEIGHTS)
    tensors[f"{module}.base_layer.weight"] = tensors.pop(f"{module}.weight")
    tensors[f"{module}.lora_A.default.weight"] = torch.ones(2, 96)
    save_file({f"base_model.model.{name}": t for name, t in tensors.items()}, llama / WEIGHTS)
    assert "merge_and_unload" in refusal(llama)


def test_a_trainers_checkpoints_below_a_merged_model_are_no_adapter(llama):
    (llama / "checkpoint-500").mkdir()
    shutil.copy(llama / "config.json", llama / "checkpoint-500" / "adapter_config.json")
    assert open_checkpoint(str(llama)).config.model_type == "llama"
