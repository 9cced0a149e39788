"""Prompts with images, from the coordinator to the logits."""

import functools
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.families.replicas import answers, replica
from tests.support.coordinator import make_request, metric, run_requests
from tests.support.decoding import random_prompt
from tests.support.family_heads import Mtp
from tests.support.grid import grid, sampled
from tests.support.oracle import TreeOracleDrafter
from tests.support.tiny import edit_json
from tests.support.tiny_blocks import ZLab
from tests.support.tiny_chains import TinyEagle3
from tests.support.tiny_families import family_model
from tests.support.tiny_vision import (
    IMAGE_ID,
    VOCAB_SIZE,
    oracle_image_logits,
    random_image,
    save_tiny_vision,
    shared_vision_model,
)
from truedraft_workers.ops import kernel_sets

FAMILIES = ("smolvlm", "qwen3_5", "gemma3", "muse_glimmer", "dots3_note")
# One has M-RoPE and recurrent layers, and in the other an image's tokens see each other.
USUAL = sampled(FAMILIES, "qwen3_5", "gemma3")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: save_tiny_vision(tmp_path_factory.mktemp("v"), family))


def ask(name, family, *parts, max_tokens=20, **fields):
    """A part is a length of text, or an image's rows, columns and seed."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, int):
            tokens += random_prompt(part, part)
        else:
            images.append(random_image(family, *part[:2], start=len(tokens), seed=part[2]))
            tokens += [IMAGE_ID] * images[-1].tokens
    return make_request(name, tokens, max_tokens, images=tuple(images), **fields)


def mixed_requests(family):
    return [
        ask("two", family, 11, (3, 7, 0), 2, (6, 4, 1), 9, seed=0),
        ask("text", family, 30, seed=1),
        ask("first", family, (5, 5, 2), 3, seed=2, temperature=1.0),
    ]


@pytest.fixture(scope="module")
def plain(folder_of):
    @functools.cache
    def decode(family, requests=None, **options):
        with replica(folder_of(family), prefix_cache=False, **options) as coordinator:
            return [
                run_requests(coordinator, [each])[0] for each in requests or mixed_requests(family)
            ]

    return decode


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_those_of_transformers(plain, family):
    request = mixed_requests(family)[0]
    (output,) = plain(family, (request,), dtype="float32")
    tokens = [*request.prompt_ids, *output.token_ids[:-1]]
    assert IMAGE_ID not in output.token_ids
    logits = oracle_image_logits(shared_vision_model(family), tokens, request.images)
    expected = logits[len(request.prompt_ids) - 1 :].topk(2)
    assert [list(each.top_ids) for each in output.trace] == expected.indices.tolist()
    ours = torch.tensor([each.top_logits for each in output.trace])
    torch.testing.assert_close(ours, expected.values, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "cell",
    grid(
        {"family": FAMILIES, "tp": [1, 2, 3]},
        {
            "prefill_chunk": [5, 13, 128],
            "drafter": ["tree", "self", "model"],
            "isa": kernel_sets.available(),
        },
    ),
)
def test_the_grid(folder_of, plain, cell):
    options = dict(cell)
    family, drafter = options.pop("family"), options.pop("drafter")
    requests, expected = mixed_requests(family), plain(family)
    if drafter == "tree":
        texts = {
            request.sampling.seed: (*request.prompt_ids, *output.token_ids)
            for request, output in zip(requests, expected, strict=True)
        }
        options |= {"draft": "lookup", "oracle": TreeOracleDrafter(texts, lambda at: at % 3 == 0)}
    else:
        options["draft"] = "self" if drafter == "self" else str(folder_of(family))
    with replica(folder_of(family), width=5, **options) as coordinator:
        assert answers(run_requests(coordinator, requests)) == answers(expected)
        assert metric(coordinator, "vision_runs_total") == 3
        assert metric(coordinator, "spec_accepted_drafts_total") > 5


@pytest.mark.parametrize("kind", ["mtp", "eagle3", "dflash"])
def test_drafters_that_read_hidden_states_keep_drafting(plain, tmp_path, kind):
    family, draft = "qwen3_5", tmp_path / "draft"
    target = save_tiny_vision(tmp_path / "target", family)
    if kind == "mtp":
        draft, weights = kind, target / "model.safetensors"
        head = Mtp(family, shared_vision_model(family))
        save_file(load_file(weights) | head.tensors(), tmp_path / "both")
        (tmp_path / "both").replace(weights)
    else:
        text = family_model("qwen3_moe", vocab_size=VOCAB_SIZE)
        (TinyEagle3(text, draft_vocab_size=230) if kind == "eagle3" else ZLab(text)).save(draft)
        edit_json(draft / "config.json", vocab_size=VOCAB_SIZE)
    # The noise that they share makes a random drafter agree with its target now and then.
    request = ask(0, family, 11, (3, 7, 0), 2, (6, 4, 1), 9, max_tokens=40, temperature=6.0)
    with replica(target, draft=str(draft), width=3, prefill_chunk=13) as coordinator:
        (first,) = run_requests(coordinator, [request])
        (again,) = run_requests(coordinator, [request])
    assert answers([first, again]) == answers(plain(family, (request,))) * 2
    assert again.finish.cached_tokens == 64
    assert again.finish.spec == first.finish.spec and first.finish.spec.num_correct_drafts > 5


@pytest.mark.parametrize("family", sampled(FAMILIES, "qwen3_5"))
def test_the_target_s_copy_drafts_as_well_after_an_image(folder_of, family):
    with replica(folder_of(family), draft="self", draft_quantize="int8", width=4) as coordinator:
        (output,) = run_requests(coordinator, [ask(0, family, 4, (7, 8, 0), 3, max_tokens=41)])
    assert output.finish.spec.accept_rate > 0.7


@pytest.mark.parametrize("family", USUAL)
def test_the_caches_key_on_an_image_s_content(folder_of, plain, family):
    def about(seed, question, **fields):
        return ask(len(steps), family, 21, (4, 4, seed), question, max_tokens=3, **fields)

    steps = []
    for arguments, fields, hit, runs in [
        ((0, 12), {}, 0, 1),
        ((0, 12), {}, 48, 1),
        ((0, 13), {}, 0 if family == "qwen3_5" else 32, 1),
        ((0, 14), {}, 32, 1),
        ((1, 12), {}, 0 if family == "qwen3_5" else 16, 2),
        ((0, 12), {"cache_salt": "another tenant"}, 0, 3),
    ]:
        steps.append((about(*arguments, **fields), hit, runs))
    expected = plain(family, tuple(request for request, _, _ in steps))
    assert answers(expected[:1]) != answers(expected[4:5])
    with replica(folder_of(family)) as coordinator:
        for (request, hit, runs), answer in zip(steps, expected, strict=True):
            (output,) = run_requests(coordinator, [request])
            assert output.answer == answer.answer
            assert output.finish.cached_tokens == hit
            assert metric(coordinator, "vision_runs_total") == runs


@pytest.mark.parametrize("family", USUAL)
def test_images_side_by_side_at_either_end_and_several_in_a_round(folder_of, plain, family):
    one, other = (3, 7, 0), (6, 4, 1)
    requests = (
        ask("ends", family, one, other, max_tokens=4, prompt_logprobs=1),
        ask("swapped", family, 3, other, one, 2, max_tokens=4, prompt_logprobs=1),
        ask("last", family, 5, one, max_tokens=4),
    )
    expected = answers(plain(family, requests, prefill_chunk=5))
    with replica(folder_of(family), draft="self", width=2) as coordinator:
        for _ in range(2):
            assert answers(run_requests(coordinator, requests)) == expected
        assert metric(coordinator, "vision_runs_total") == 2


def test_without_the_prefix_cache_every_request_runs_the_tower(folder_of):
    with replica(folder_of("smolvlm"), prefix_cache=False, prefill_chunk=4) as coordinator:
        run_requests(coordinator, [ask(name, "smolvlm", (4, 4, 0), 2) for name in "ab"])
        assert metric(coordinator, "vision_runs_total") == 2


def test_old_embeddings_give_way_to_new_ones(folder_of, monkeypatch):
    monkeypatch.setattr("truedraft_cluster.scheduler.image_cache.image_cache_tokens", lambda _: 32)
    with replica(folder_of("smolvlm")) as coordinator:
        runs = []
        for text, seed in enumerate([0, 1, 0, 2, 0, 1], 1):
            run_requests(coordinator, [ask(text, "smolvlm", text, (4, 4, seed), 1, max_tokens=1)])
            runs.append(metric(coordinator, "vision_runs_total"))
    assert runs == [1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize("family", USUAL)
def test_preemption(folder_of, plain, family):
    first = ask("a", family, 14, (4, 6, 0), 9, max_tokens=40)
    requests = [replace(first, id=name, cache_salt=name) for name in "abcd"]
    with replica(folder_of(family), context_length=128, kv_cache_tokens=176) as coordinator:
        assert answers(run_requests(coordinator, requests)) == answers(plain(family, (first,))) * 4
        assert metric(coordinator, "preemptions_total") > 0


def test_a_stream_goes_on_between_a_tower_s_layers_and_an_abort_ends_them(folder_of, plain):
    family = "muse_glimmer"
    two, text, first = mixed_requests(family)
    with replica(folder_of(family)) as coordinator:
        coordinator.send([text, two])
        for _ in range(2):
            assert [update.request_id for update in coordinator.run_round()] == ["text"]
        assert (
            metric(coordinator, "vision_runs_total")
            == 0
            < metric(coordinator, "vision_seconds_total")
        )
        coordinator.send(cancelled=["text", "two"])
        coordinator.run_round()
        assert answers(run_requests(coordinator, [first])) == answers(plain(family)[2:])
        assert metric(coordinator, "vision_runs_total") == 1


@pytest.mark.parametrize("family", sampled(FAMILIES, "gemma3"))
def test_a_prefix_on_disk_needs_the_same_pixels_and_no_tower(folder_of, plain, family, tmp_path):
    same, other = (ask(seed, family, 20, (3, 7, seed), 30, max_tokens=4) for seed in range(2))
    with replica(folder_of(family), cache_dir=tmp_path) as coordinator:
        run_requests(coordinator, [same])
    with replica(folder_of(family), cache_dir=tmp_path) as coordinator:
        outputs = [run_requests(coordinator, [request])[0] for request in (same, other)]
        assert metric(coordinator, "vision_runs_total") == 1
    assert answers(outputs) == answers(plain(family, (same, other)))
    assert outputs[0].finish.cached_tokens >= 48
    assert outputs[1].finish.cached_tokens <= 16
