import logging

import pytest
from huggingface_hub import constants

from tests.support.published import save_published
from tests.support.tiny import edit_json, save_tiny
from tests.support.tiny_families import shared_model
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.loader.hub import HubSource
from truedraft_workers.loader.tokenizer import load_tokenizer

REPO = "acme/tiny"


@pytest.mark.parametrize("error_codes", [True, False], ids=["hub", "mirror"])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_model_is_downloaded_once(hub, tmp_path, sharded, error_codes):
    folder = save_tiny(tmp_path / "model", sharded=sharded)
    (folder / "model.onnx").touch()
    commit = hub.publish(REPO, folder)
    hub.error_codes = error_codes

    checkpoint = open_checkpoint(REPO)
    assert open_checkpoint(REPO) == checkpoint
    assert (checkpoint.name, checkpoint.folder.name) == (REPO, commit)
    assert checkpoint.tensors.keys() == open_checkpoint(str(folder)).tensors.keys()
    assert load_tokenizer(checkpoint.folder).chat_template
    assert sorted([*hub.downloads(), "model.onnx"]) == sorted(f.name for f in folder.iterdir())


def test_deepseek_v4_s_prompt_encoder_is_downloaded_with_it(hub, tmp_path):
    folder = save_published(tmp_path / "model", "deepseek_v4", shared_model("deepseek_v4"))
    (encoder := folder / "encoding" / "encoding_dsv4.py").parent.mkdir()
    encoder.write_text("TOOLS_TEMPLATE = ''")
    hub.publish(REPO, folder)
    assert (open_checkpoint(REPO).folder / encoder.relative_to(folder)).is_file()


def test_progress_counts_bytes_and_nothing_else_is_shown(hub, llama, monkeypatch, capfd):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 100_000)
    hub.publish(REPO, llama)
    level = logging.getLogger("huggingface_hub").level
    reports = []
    open_checkpoint(REPO, progress=lambda *report: reports.append(report))

    size = (llama / "model.safetensors").stat().st_size
    label = f"Downloading {REPO}/model.safetensors"
    assert reports == [(label, done, size) for done in (*range(0, size, 100_000), size)]
    assert capfd.readouterr() == ("", "")
    assert logging.getLogger("huggingface_hub").level == level


def test_a_revision_is_a_branch_or_a_commit(hub, llama, tmp_path):
    hub.publish(REPO, llama)
    commit = hub.publish(REPO, save_tiny(tmp_path / "next", "qwen2"), branch="next")
    families = [open_checkpoint(REPO, at).config.model_type for at in (None, "next", commit)]
    assert families == ["llama", "qwen2", "qwen2"]


def test_a_push_during_the_download_does_not_mix_commits(hub, llama, tmp_path):
    hub.publish(REPO, llama)
    source = HubSource(REPO, None)
    hub.publish(REPO, save_tiny(tmp_path / "pushed", seed=1))
    fetched = source.require("model.safetensors")
    assert fetched.read_bytes() == (llama / "model.safetensors").read_bytes()


def test_a_gated_model_needs_the_token(hub, llama, refusal, monkeypatch):
    hub.publish(REPO, llama)
    hub.repositories[REPO].token = "hf_test"
    assert "gated" in refusal(REPO)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    assert open_checkpoint(REPO).config.model_type == "llama"


@pytest.mark.parametrize("error_codes", [True, False], ids=["hub", "mirror"])
def test_what_the_hub_lacks_is_named(hub, llama, refusal, error_codes):
    hub.publish(REPO, llama)
    hub.error_codes = error_codes
    assert "no such model" in refusal("acme/absent")
    assert "revision v9" in refusal(REPO, "v9")
    (llama / "model.safetensors").unlink()
    assert "has no model.safetensors" in refusal(REPO)


def test_a_bad_config_is_refused_before_any_other_download(hub, llama, refusal):
    edit_json(llama / "config.json", quantization_config={"quant_method": "awq", "bits": 3})
    hub.publish(REPO, llama)
    assert "AWQ" in refusal(REPO)
    assert hub.downloads() == ["config.json"]


def test_a_dflash_drafter_is_two_files(hub, dflash):
    hub.publish(REPO, dflash)
    assert open_checkpoint(REPO).dflash.block_size == 17
    assert hub.downloads() == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("outage", "cause"),
    [("offline", "HF_HUB_OFFLINE"), ("stopped", "cannot download"), ("failing", "HTTP 503")],
)
def test_without_the_hub_only_cached_models_open(
    hub, tmp_path, refusal, monkeypatch, outage, cause
):
    folder = save_tiny(tmp_path / "model", sharded=True)
    hub.publish(REPO, folder)
    hub.publish("acme/uncached", folder)
    online = open_checkpoint(REPO)
    hub.requests.clear()
    if outage == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif outage == "stopped":
        hub.stop()
    else:
        hub.failures["HEAD", "config.json"] = 503

    assert open_checkpoint(REPO) == online
    assert cause in refusal("acme/uncached")
    assert len(hub.requests) == (2 if outage == "failing" else 0)

    shard = max(online.folder.glob("*.safetensors"))
    shard.unlink()
    assert shard.name in refusal(REPO)


@pytest.mark.parametrize(
    "failing", [("HEAD", "generation_config.json"), ("GET", "model.safetensors")], ids=str
)
def test_a_failed_download_is_not_taken_for_an_absent_file(hub, llama, refusal, failing):
    hub.publish(REPO, llama)
    hub.failures[failing] = 400
    assert f"cannot download {failing[1]} from the hub (HTTP 400)" in refusal(REPO)
    hub.failures.clear()
    assert open_checkpoint(REPO).generation.eos_token_ids == {256}
