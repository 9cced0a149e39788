import math
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.coordinator import make_coordinator, run_requests
from tests.support.decoding import LIMITS
from tests.support.ranks import LocalRanks
from tests.support.tiny import EOS_ID, edit_json, save_tiny
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.engine import plan_engine
from truedraft_cluster.frontend.input_processor import resolve_sampling
from truedraft_cluster.protocol.engine import EngineRequest
from truedraft_cluster.protocol.request import GenerationRequest
from truedraft_workers.config.checkpoint import GenerationConfig
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.utils.startup import SetupError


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
    assert generation(llama).sampling.get("temperature", 0) == temperature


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
    lengths = {key: applied.pop(key) for key in ("max_new_tokens", "min_new_tokens")}
    expected = GenerationConfig(frozenset({EOS_ID}), applied, stop_strings=("END",), **lengths)
    assert generation(llama) == expected


def test_settings_that_do_nothing_are_passed_over(llama):
    idle = {"top_k": -1, "num_beams": 1, "min_length": 0, "typical_p": 0.5, "bad_words_ids": []}
    edit_json(
        llama / "generation_config.json", **idle, top_p=1, suppress_tokens=[999], max_length=20
    )
    assert generation(llama) == GenerationConfig(frozenset({EOS_ID}))


def test_a_setting_that_cannot_be_applied_refuses_a_target_and_not_a_drafter(llama, tmp_path):
    edit_json(llama / "generation_config.json", do_sample=True, num_beams=4, typical_p=0.5)
    options = EngineOptions(str(llama), max_running_requests=2, kv_cache_gib=0.01, tp=1)
    with pytest.raises(SetupError, match=r"sets num_beams=4, typical_p=0\.5, which this server"):
        plan_engine(options)
    plan_engine(replace(options, model=str(save_tiny(tmp_path / "target")), draft=str(llama)))


@pytest.mark.parametrize(
    "settings",
    [
        {"suppress_tokens": list(range(250))},
        {"bad_words_ids": [[token] for token in (*range(255), EOS_ID)]},
        {"sequence_bias": [[[65], 90.0], [[66], 50.0]], "suppress_tokens": [65]},
        {"sequence_bias": [[[token], -math.inf] for token in range(1, 250)]},
    ],
)
def test_bans_and_biases_give_the_tokens_of_transformers(tmp_path, settings):
    folder, prompt = save_tiny(tmp_path, dtype="float32"), (1, 2, 3)

    def expected():
        model = AutoModelForCausalLM.from_pretrained(folder)
        return model.generate(torch.tensor([prompt]), max_new_tokens=12)[0, 3:].tolist()

    plain = expected()
    edit_json(folder / "generation_config.json", **settings)
    checkpoint = open_checkpoint(str(folder))
    sampling = resolve_sampling(GenerationRequest(""), 0, checkpoint.generation, 257)
    request = EngineRequest("a", prompt, 12, sampling)
    with LocalRanks(checkpoint, None, LIMITS) as ranks:
        coordinator = make_coordinator(ranks, ranks.limits, has_drafter=False, eos=[EOS_ID])
        [result] = run_requests(coordinator, [request])

    assert list(result.token_ids) == expected() != plain


def test_a_requests_bias_replaces_the_checkpoints_for_that_token_alone():
    defaults = GenerationConfig(logit_bias=((1, -1e6), (2, -1e6), (3, 4.0)))
    request = GenerationRequest("", logit_bias={2: 0, 3: 1})
    assert resolve_sampling(request, 0, defaults, 9).logit_bias == ((1, -1e6), (3, 1.0))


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
        ("suppress_tokens", 3),
        ("suppress_tokens", [-1]),
        ("bad_words_ids", [[1], [2, 3]]),
        ("sequence_bias", [[[1], math.nan]]),
        ("begin_suppress_tokens", [1]),
        ("no_repeat_ngram_size", 3),
    ],
)
def test_an_unusable_default_is_listed(llama, key, value):
    edit_json(llama / "generation_config.json", **{key: value})
    expected = GenerationConfig(frozenset({EOS_ID}), unapplied=(f"{key}={value!r}",))
    assert generation(llama) == expected


def test_config_json_stands_in_for_a_missing_file(llama):
    (llama / "generation_config.json").unlink()
    edit_json(llama / "config.json", do_sample=True, temperature=0.5)
    assert generation(llama) == GenerationConfig(frozenset({EOS_ID}), {"temperature": 0.5})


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
