import pytest

from tests.support.tiny import EOS_ID, edit_json, save_tiny
from truedraft_workers.checkpoint.load import open_checkpoint
from truedraft_workers.checkpoint.types import GenerationConfig


def generation(folder):
    return open_checkpoint(str(folder)).generation


@pytest.mark.parametrize(
    ("in_config", "in_generation_config", "eos_ids"),
    [(1, [2, 3], {1, 2, 3}), ([0], None, {0}), (None, None, set()), (151645, 4, {4})],
)
def test_eos_ids_are_gathered(llama, in_config, in_generation_config, eos_ids):
    edit_json(llama / "config.json", eos_token_id=in_config)
    edit_json(llama / "generation_config.json", eos_token_id=in_generation_config)
    assert generation(llama).eos_token_ids == eos_ids | {EOS_ID}


@pytest.mark.parametrize(
    ("filename", "named", "eos_ids"),
    [
        ("tokenizer_config.json", {"eos_token": {"content": "a", "__type": "AddedToken"}}, {97}),
        ("special_tokens_map.json", {"eos_token": "a"}, {97, EOS_ID}),
        ("tokenizer_config.json", {"eot_token": "b"}, {98, EOS_ID}),
        ("tokenizer_config.json", {"extra_special_tokens": {"eot_token": "b"}}, {98, EOS_ID}),
        ("tokenizer_config.json", {"eos_token": "</s>", "extra_special_tokens": ["b"]}, set()),
    ],
)
def test_an_end_token_that_only_the_tokenizer_names_counts(llama, filename, named, eos_ids):
    for config in ("config.json", "generation_config.json"):
        edit_json(llama / config, eos_token_id=0)
    if not (llama / filename).exists():
        (llama / filename).write_text("{}")
    edit_json(llama / filename, **named)
    assert generation(llama).eos_token_ids == {0} | eos_ids


def test_the_outer_config_and_the_text_config_both_name_end_tokens(llama):
    edit_json(llama / "config.json", eos_token_id=1, text_config={"eos_token_id": 2})
    assert generation(llama).eos_token_ids == {1, 2, EOS_ID}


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


def test_only_what_the_file_sets_becomes_a_default(llama):
    applied = {
        "max_new_tokens": 64,
        "top_k": 20,
        "top_p": 0.9,
        "presence_penalty": -0.5,
        "frequency_penalty": 2,
        "repetition_penalty": 1.05,
        "min_new_tokens": 3,
    }
    edit_json(llama / "generation_config.json", **applied, min_p=None, stop_strings="END")
    expected = GenerationConfig(frozenset({EOS_ID}), stop_strings=("END",), **applied)
    assert generation(llama) == expected


def test_settings_that_are_not_applied_are_listed(llama):
    edit_json(llama / "generation_config.json", top_k=-1, num_beams=4, typical_p=1.0)
    assert generation(llama) == GenerationConfig(frozenset({EOS_ID}), unapplied=("num_beams=4",))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("top_k", 2.5),
        ("top_k", True),
        ("top_p", 1.5),
        ("min_p", float("nan")),
        ("presence_penalty", "1"),
        ("repetition_penalty", 0),
        ("min_new_tokens", -1),
        ("stop_strings", ["a", ""]),
        ("stop_strings", 3),
    ],
)
def test_an_unusable_default_is_listed_and_left_out(llama, key, value):
    edit_json(llama / "generation_config.json", **{key: value})
    expected = GenerationConfig(frozenset({EOS_ID}), unapplied=(f"{key}={value!r}",))
    assert generation(llama) == expected


def test_config_json_stands_in_for_a_missing_file(llama):
    (llama / "generation_config.json").unlink()
    edit_json(llama / "config.json", do_sample=True, temperature=0.5)
    assert generation(llama) == GenerationConfig(frozenset({EOS_ID}), 0.5)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("eos_token_id", "</s>"),
        ("eos_token_id", [-1]),
        ("temperature", -1),
        ("temperature", 101),
        ("max_new_tokens", 0),
    ],
)
def test_nonsense_is_refused(llama, refusal, key, value):
    edit_json(llama / "generation_config.json", do_sample=True, **{key: value})
    assert f"{key} in generation_config.json must be" in refusal(llama)
