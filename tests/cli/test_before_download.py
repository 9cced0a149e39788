"""What a server refuses, it refuses while the weights are still on the hub. So does `doctor`."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.machines import machine_of
from tests.support.published import save_published
from tests.support.tiny import edit_json, save_tiny, save_tiny_dflash
from tests.support.tiny_families import shared_model
from truedraft_cli.commands import doctor
from truedraft_cluster import engine
from truedraft_cluster.config import ClusterOptions, EngineOptions
from truedraft_cluster.engine import plan_engine, start_engine
from truedraft_workers.loader.checkpoint import is_outline
from truedraft_workers.loader.shapes import EMBEDDING
from truedraft_workers.utils.startup import SetupError

MODEL, DRAFTER = "acme/model", "acme/drafter"
SERVE = ("serve", "--port", 0, "--grpc-port", 0)


def weights_in(hub):
    return [name for name in hub.downloads() if name.endswith((".safetensors", ".bin"))]


def config(**keys):
    return lambda folder: edit_json(folder / "config.json", **keys)


def write(filename, text):
    return lambda folder: (folder / filename).write_text(text)


def tensors(change):
    def edit(folder):
        file = folder / "model.safetensors"
        save_file(change({name: each.clone() for name, each in load_file(file).items()}), file)

    return edit


def truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


BACKBONE = tensors(lambda old: {name.removeprefix("model."): each for name, each in old.items()})
REMOTE = {"architectures": ["NovelForCausalLM"], "auto_map": {"AutoModelForCausalLM": "a.B"}}
REFUSALS = [
    (config(model_type="llama4"), (), "lists the families that are, such as llama"),
    (config(model_type="bert", architectures=["BertModel"]), (), "an encoder or embedding model"),
    (config(model_type="t5", is_encoder_decoder=True), (), "an encoder-decoder model"),
    (config(architectures=["LlamaForSequenceClassification"]), (), "a classifier, reranker"),
    (config(model_type="novel", **REMOTE), (), "(auto_map) is never run"),
    (BACKBONE, (), "as those of an embedding model are"),
    (tensors(lambda old: old | {"extra": torch.ones(2)}), (), "does not account for extra"),
    (config(intermediate_size=32), (), "but config.json calls for"),
    (truncate, (), "model.safetensors is truncated or corrupt"),
    (write("model.safetensors", "version https://git-lfs"), (), "it has no header"),
    (write("generation_config.json", '{"num_beams": 4}'), (), "sets num_beams=4"),
    (write("tokenizer.json", "{}"), (), "cannot read the tokenizer"),
    (config(), ("--context-length", 5000), "is beyond the 1024 tokens"),
    (config(), ("--context-length", 512, "--kv-cache-tokens", 64), "does not fit the KV cache"),
    (config(num_nextn_predict_layers=1), ("--draft", "mtp"), "hold none"),
    (config(), ("--draft", "acme/absent"), "no such model"),
]


@pytest.fixture
def model(hub, tmp_path):
    hub.publish(MODEL, folder := save_tiny(tmp_path / "model"))
    return folder


@pytest.fixture
def refusal(truedraft, hub):
    """The one cause that all these commands give."""

    def run(*flags, commands=(SERVE, ("doctor",))):
        results = [truedraft(*command, "--model", MODEL, *flags) for command in commands]
        assert [each.status for each in results] == [1] * len(commands) and not weights_in(hub)
        (cause,) = {each.errors[-1] for each in results}
        return cause

    return run


@pytest.mark.parametrize(("edit", "flags", "cause"), REFUSALS, ids=[each[2] for each in REFUSALS])
def test_a_model_is_refused_with_the_cause(model, refusal, edit, flags, cause):
    edit(model)
    message = refusal(*flags)
    assert cause in message and len(message) < 400


def test_a_gated_model_is_refused(model, hub, refusal):
    hub.repositories[MODEL].token = "hf_test"
    assert "gated" in refusal()


def test_a_model_that_is_too_large_is_refused(model, refusal, monkeypatch):
    for module in (engine, doctor):
        monkeypatch.setattr(module, "inspect_machine", lambda: machine_of(4, node_gib=1))
    assert "not enough memory for acme/model" in refusal("--tp", 2)


@pytest.mark.parametrize("doubt", ["guessed", "copied head"])
def test_a_size_that_may_be_too_high_refuses_nothing(model, hub, monkeypatch, caplog, doubt):
    tensors(lambda old: {name: each.bfloat16() for name, each in old.items()})(model)
    if doubt == "guessed":
        config(dtype="float32")(model)
        hub.failures["RANGE", "model.safetensors"] = 416
    else:
        # This family ties them without a word in the config.
        shutil.rmtree(model)
        save_published(model, "gemma2", shared_model("gemma2"))
        tensors(lambda old: old | {"lm_head.weight": old[EMBEDDING].clone()})(model)
    memory = plan_engine(EngineOptions(str(model))).memory
    least = memory.loaded([0]) + memory.runtime([0]) + 2 * memory.page([0])
    machine = replace(machine_of(4), memory_available_bytes=least)
    monkeypatch.setattr(engine, "inspect_machine", lambda: machine)

    assert not is_outline(plan_engine(EngineOptions(MODEL, kv_cache_tokens=16)).target)
    assert "only the download will show" in caplog.text


def test_the_config_of_a_guessed_model_still_refuses(model, hub, refusal):
    hub.failures["RANGE", "model.safetensors"] = 416
    assert "is beyond the 1024 tokens" in refusal("--context-length", 5000)


def test_only_the_weights_of_a_guessed_model_show_that_it_has_no_mtp_head(model, hub):
    hub.failures["RANGE", "model.safetensors"] = 416
    with pytest.raises(SetupError, match="hold none"):
        plan_engine(EngineOptions(MODEL, draft="mtp"))
    assert weights_in(hub)


def test_a_warm_cache_asks_the_hub_for_nothing_twice(hub, tmp_path):
    hub.publish(MODEL, save_tiny(tmp_path / "model", sharded=True))
    plan_engine(EngineOptions(MODEL))
    hub.requests.clear()
    plan_engine(EngineOptions(MODEL))
    assert {method for method, _ in hub.requests} == {"HEAD"}
    assert max(Counter(name for _, name in hub.requests if name != "config.json").values()) == 1
    assert hub.requests.count(("HEAD", "config.json")) <= 2


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"num_target_layers": 6}, "layer count 6, not 4"), ({"use_rope": False}, "option use_rope")],
)
def test_a_drafter_is_refused_before_its_target(model, hub, refusal, tmp_path, keys, cause):
    drafter = save_tiny_dflash(tmp_path / "drafter", model)
    edit_json(drafter / "config.json", **keys)
    hub.publish(DRAFTER, drafter)
    assert cause in refusal("--draft", DRAFTER, commands=(SERVE, ("generate", "hi"), ("doctor",)))


@pytest.mark.parametrize(("template", "cause"), [("{% if %}", "failed"), ("", "has no chat")])
def test_a_chat_needs_a_template_that_parses(model, refusal, truedraft, template, cause):
    (model / "chat_template.jinja").write_text(template)
    assert cause in refusal(commands=(("generate", "hi"), ("chat",)))
    result = truedraft("doctor", "--model", MODEL)
    assert result.status == 0 and cause in result.stdout.partition("Chat ")[2].splitlines()[0]


def test_a_cluster_is_not_started_for_a_model_that_is_refused(model, hub, monkeypatch):
    monkeypatch.setattr(engine.environment, "read_token", lambda: "token")
    cluster = ClusterOptions(ray_head="127.0.0.1", hosts=2)
    options = EngineOptions(MODEL, context_length=5000, tp=64, cluster=cluster)
    with pytest.raises(SetupError, match="is beyond the 1024"), start_engine(options):
        pass
    assert not weights_in(hub)


def test_what_passes_is_downloaded_once_and_warned_of_once(model, hub, tmp_path, caplog):
    hub.publish(DRAFTER, save_tiny_dflash(tmp_path / "drafter", model))
    checked = []
    options = EngineOptions(MODEL, draft=DRAFTER, width=30)
    spec = plan_engine(options, check=lambda target: checked.append(weights_in(hub)))
    assert not is_outline(spec.target) and not is_outline(spec.draft)
    assert caplog.text.count("--width is lowered") == 1
    assert plan_engine(options, check=checked.append).target == spec.target
    assert checked == [[]] and weights_in(hub) == ["model.safetensors"] * 2


def test_modelopt_s_settings_in_a_file_apart_are_followed(model, hub, truedraft):
    name = "model.layers.0.mlp.down_proj.weight"
    scale = {f"{name}_scale": torch.tensor(1.0)}
    tensors(lambda old: old | scale | {name: old[name].to(torch.float8_e4m3fn)})(model)
    assert "gives no quantization_config" in truedraft("doctor", "--model", MODEL).errors[-1]
    settings = {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}}
    (model / "hf_quant_config.json").write_text(json.dumps(settings))
    assert plan_engine(EngineOptions(str(model))).target.tensors[name].scales


def test_a_cache_folder_that_cannot_be_made(model, refusal, tmp_path):
    (file := tmp_path / "file").touch()
    cause = refusal("--cache-dir", file, commands=[SERVE])
    assert f"--cache-dir cannot use {file}" in cause and "Not a directory" in cause
