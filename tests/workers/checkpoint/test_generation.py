import pytest

from tests.support.tiny import EOS_ID, edit_json, save_tiny
from truedraft_workers.checkpoint.load import open_checkpoint
from truedraft_workers.checkpoint.types import GenerationConfig


def generation(folder):
    return open_checkpoint(str(folder)).generation


@pytest.mark.parametrize(
    ("in_config", "in_generation_config", "eos_ids"),
    [(1, [2, 3], {1, 2, 3}), ([0], None, {0}), (None, None, {EOS_ID}), (151645, 4, {4})],
)
def test_eos_ids_are_gathered(llama, in_config, in_generation_config, eos_ids):
    edit_json(llama / "config.json", eos_token_id=in_config)
    edit_json(llama / "generation_config.json", eos_token_id=in_generation_config)
    assert generation(llama).eos_token_ids == eos_ids


def test_a_model_may_have_no_eos(tmp_path):
    assert generation(save_tiny(tmp_path, vocab_size=256)) == GenerationConfig()


@pytest.mark.parametrize(
    ("settings", "temperature"),
    [
        ({"temperature": 0.7}, 0.0),
        ({"do_sample": True}, 1.0),
        ({"do_sample": True, "temperature": 0.7}, 0.7),
    ],
)
def test_temperature_needs_do_sample(llama, settings, temperature):
    edit_json(llama / "generation_config.json", **settings)
    assert generation(llama).temperature == temperature


def test_settings_that_are_not_applied_are_listed(llama):
    path = llama / "generation_config.json"
    edit_json(path, top_k=20, top_p=0.9, repetition_penalty=1.0, min_p=None, max_new_tokens=64)
    assert generation(llama).unapplied == ("top_k=20", "top_p=0.9")
    assert generation(llama).max_new_tokens == 64


def test_config_json_stands_in_for_a_missing_file(llama):
    (llama / "generation_config.json").unlink()
    edit_json(llama / "config.json", do_sample=True, temperature=0.5)
    assert generation(llama) == GenerationConfig(frozenset({EOS_ID}), 0.5)


@pytest.mark.parametrize(
    ("key", "value"),
    [("eos_token_id", "</s>"), ("eos_token_id", [-1]), ("temperature", -1), ("max_new_tokens", 0)],
)
def test_nonsense_is_refused(llama, refusal, key, value):
    edit_json(llama / "generation_config.json", **{key: value})
    assert f"{key} in generation_config.json must be" in refusal(llama)
