"""What training computes, against the `dflash` package, transformers and plain formulas."""

from dataclasses import replace

import pytest
import torch
from dflash.model import DFlashDraftModel
from transformers import AutoModelForCausalLM

from tests.support.ranks import some_cores
from tests.support.tiny import save_tiny, save_tiny_dflash
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.training.data import PAST_THE_END, collate, sample_statistics
from truedraft_workers.training.drafter_config import drafter_config_from
from truedraft_workers.training.generation import SampleGenerator
from truedraft_workers.training.job import Prompt
from truedraft_workers.training.loss import block_loss, inclusion_probabilities
from truedraft_workers.training.model import DraftModel, load_weights, read_weight

CPU = torch.device("cpu")
DRAFTS = 6
PROMPTS = [b"One", b"A prompt that takes several chunks of prefill", b"Third", b"And a fourth"]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return open_checkpoint(str(save_tiny(tmp_path_factory.mktemp("target"), eos_token_id=None)))


@pytest.fixture(scope="module")
def draft(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("draft")
    return open_checkpoint(str(save_tiny_dflash(folder, target.folder, block_size=DRAFTS + 1)))


@pytest.fixture(scope="module")
def oracle(target):
    model = AutoModelForCausalLM.from_pretrained(target.folder, dtype=torch.float32)
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def samples(target, draft):
    # The pages hold only some of them at a time.
    return generate(target, draft, Limits(128, 3, 0, 16, pages=9))


def generate(target, draft, limits):
    generator = SampleGenerator(target, draft.dflash.taps, limits, some_cores(1), None)
    prompts = [Prompt(n, tuple(text), len(text) + 40) for n, text in enumerate(PROMPTS)]
    generator.add_prompts(prompts)
    done = {}
    while len(done) < len(prompts):
        done |= generator.generate(lambda: True, 1 << 30)
    return [done[prompt] for prompt in prompts]


def model_of(target, draft, samples, kind=None):
    drafter = drafter_config_from(target, draft, kind)
    model = DraftModel(drafter.config, drafter.dflash)
    load_weights(model, sample_statistics(samples, target.config.vocab_size)[1], draft)
    return model


def relative_error(found, expected):
    return (found.float() - expected).norm() / expected.norm()


def test_samples_do_not_depend_on_the_batch(target, draft, samples):
    for alone, batched in zip(
        generate(target, draft, Limits(128, 1, 0, 64, 8)), samples, strict=True
    ):
        assert all(map(torch.equal, vars(alone).values(), vars(batched).values()))


def test_samples_hold_the_targets_states_and_choices(draft, oracle, samples):
    for prompt, each in zip(PROMPTS, samples, strict=True):
        assert each.tokens[: each.start].tolist() == list(prompt)
        assert each.tokens[each.start :].tolist() == each.choices[:, 0].tolist()
        output = oracle(each.tokens[None, :-1], output_hidden_states=True)
        states = torch.cat([output.hidden_states[tap][0] for tap in draft.dflash.taps], dim=-1)
        assert relative_error(each.states, states) < 0.05
        chances = output.logits[0, each.start - 1 :].softmax(-1).gather(-1, each.choices)
        assert relative_error(each.chances, chances) < 0.1


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
@torch.no_grad()
def test_blocks_in_one_pass_give_the_packages_logits(target, draft, oracle, samples, dtype, error):
    package = DFlashDraftModel.from_pretrained(draft.folder, dtype=torch.float32)
    model = model_of(target, draft, samples)
    picked = [(samples[1], samples[1].anchors), (samples[0], samples[0].anchors[::9])]
    batch = collate(picked, model.dflash, DRAFTS, CPU)
    assert len(batch.groups) > len(picked)
    embedding, head = oracle.model.embed_tokens.weight, oracle.lm_head.weight
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        logits = model.logits(model(batch, embedding.to(dtype)), batch.previous, head)
    places = [(each, anchor) for each, anchors in picked for anchor in anchors]
    for (each, anchor), found, labels in zip(places, logits, batch.labels, strict=True):
        block = [each.tokens[anchor], *[package.mask_token_id] * DRAFTS]
        states = package(
            position_ids=torch.arange(anchor + len(block))[None],
            noise_embedding=embedding[torch.tensor([block])],
            target_hidden=each.states[None, :anchor].float(),
        )
        assert relative_error(found, oracle.lm_head(states[0, 1:])) < error
        following = [*each.tokens[anchor + 1 :].tolist(), *[PAST_THE_END] * DRAFTS]
        assert labels.tolist() == following[:DRAFTS]


def test_an_untrained_continuation_exports_the_same_weights(target, draft, samples):
    exported = model_of(target, draft, samples).export_weights()
    assert exported.keys() == draft.tensors.keys()
    for name, tensor in exported.items():
        assert torch.equal(tensor.float(), read_weight(draft, name))


def test_rows_past_the_end_add_no_loss(target, draft, oracle, samples):
    model = model_of(target, draft, samples, "dspark")
    batch = collate([(samples[0], samples[0].anchors[-2:])], model.dflash, DRAFTS, CPU)
    ones = torch.ones(target.config.vocab_size)
    matrices = oracle.model.embed_tokens.weight, oracle.lm_head.weight

    def loss(changed):
        choices = batch.choices.where(~changed[..., None], 7)
        return block_loss(model, replace(batch, choices=choices), *matrices, ones, ones / 2)

    past = batch.labels == PAST_THE_END
    assert loss(past) == loss(torch.zeros_like(past)) != loss(~past)


def test_a_sample_of_the_vocabulary_estimates_the_whole_loss(target, draft, oracle, samples):
    model = model_of(target, draft, samples)
    batch = collate([(samples[0], samples[0].anchors[:2])], model.dflash, DRAFTS, CPU)
    matrices = oracle.model.embed_tokens.weight, oracle.lm_head.weight / 10
    ones = torch.ones(target.config.vocab_size)
    whole = block_loss(model, batch, *matrices, ones, ones / 2)
    uniforms = (torch.arange(len(ones)) + 0.5) / len(ones)
    sampled = block_loss(model, batch, *matrices, ones * 0.45, uniforms)
    assert sampled != whole
    assert abs(sampled / whole - 1) < 0.03


def test_frequent_tokens_are_always_sampled_and_unseen_ones_sometimes():
    counts = torch.cat([1e5 / torch.arange(1, 5001), torch.zeros(59_000)])
    inclusion = inclusion_probabilities(counts)
    assert inclusion[:50].min() == 1
    assert 0 < inclusion[-1] < 0.05
    assert inclusion.sum() == pytest.approx(2000, rel=0.01)
