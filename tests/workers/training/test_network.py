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
from truedraft_workers.training import network as start
from truedraft_workers.training.data import PAST_THE_END, lay_out
from truedraft_workers.training.drafter_config import continued_design
from truedraft_workers.training.generation import Answerer
from truedraft_workers.training.job import Question
from truedraft_workers.training.network import Network
from truedraft_workers.training.trainer import block_loss, sampling_odds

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
def answers(target, draft):
    # The pages hold only some of them at a time.
    return answer(target, draft, Limits(128, 3, 0, 16, pages=9))


def answer(target, draft, limits):
    answerer = Answerer(target, draft.dflash.taps, limits, some_cores(1), None)
    questions = [Question(n, tuple(text), len(text) + 40) for n, text in enumerate(PROMPTS)]
    answerer.ask(questions)
    done = {}
    while len(done) < len(questions):
        done |= answerer.work(lambda: True, 1 << 30)
    return [done[question] for question in questions]


def network_of(target, draft, answers, kind=None):
    design = continued_design(target, draft, kind)
    network = Network(design.config, design.dflash)
    start.start_from(network, start.survey(answers, target.config.vocab_size)[1], draft)
    return network


def relative_error(found, expected):
    return (found.float() - expected).norm() / expected.norm()


def test_answers_do_not_depend_on_the_batch(target, draft, answers):
    for alone, batched in zip(
        answer(target, draft, Limits(128, 1, 0, 64, 8)), answers, strict=True
    ):
        assert all(map(torch.equal, vars(alone).values(), vars(batched).values()))


def test_answers_hold_the_targets_states_and_choices(draft, oracle, answers):
    for prompt, each in zip(PROMPTS, answers, strict=True):
        assert each.tokens[: each.start].tolist() == list(prompt)
        assert each.tokens[each.start :].tolist() == each.choices[:, 0].tolist()
        output = oracle(each.tokens[None, :-1], output_hidden_states=True)
        states = torch.cat([output.hidden_states[tap][0] for tap in draft.dflash.taps], dim=-1)
        assert relative_error(each.states, states) < 0.05
        chances = output.logits[0, each.start - 1 :].softmax(-1).gather(-1, each.choices)
        assert relative_error(each.chances, chances) < 0.1


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
@torch.no_grad()
def test_blocks_in_one_pass_give_the_packages_logits(target, draft, oracle, answers, dtype, error):
    package = DFlashDraftModel.from_pretrained(draft.folder, dtype=torch.float32)
    network = network_of(target, draft, answers)
    picked = [(answers[1], answers[1].anchors), (answers[0], answers[0].anchors[::9])]
    blocks = lay_out(picked, network.dflash, DRAFTS, CPU)
    assert len(blocks.groups) > len(picked)
    embedding, head = oracle.model.embed_tokens.weight, oracle.lm_head.weight
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        logits = network.logits(network(blocks, embedding.to(dtype)), blocks.previous, head)
    places = [(each, anchor) for each, anchors in picked for anchor in anchors]
    for (each, anchor), found, labels in zip(places, logits, blocks.labels, strict=True):
        block = [each.tokens[anchor], *[package.mask_token_id] * DRAFTS]
        states = package(
            position_ids=torch.arange(anchor + len(block))[None],
            noise_embedding=embedding[torch.tensor([block])],
            target_hidden=each.states[None, :anchor].float(),
        )
        assert relative_error(found, oracle.lm_head(states[0, 1:])) < error
        following = [*each.tokens[anchor + 1 :].tolist(), *[PAST_THE_END] * DRAFTS]
        assert labels.tolist() == following[:DRAFTS]


def test_an_untrained_continuation_publishes_the_same_weights(target, draft, answers):
    published = network_of(target, draft, answers).published()
    assert published.keys() == draft.tensors.keys()
    for name, tensor in published.items():
        assert torch.equal(tensor.float(), start.read_weight(draft, name))


def test_rows_past_the_end_teach_nothing(target, draft, oracle, answers):
    network = network_of(target, draft, answers, "dspark")
    blocks = lay_out([(answers[0], answers[0].anchors[-2:])], network.dflash, DRAFTS, CPU)
    ones = torch.ones(target.config.vocab_size)
    matrices = oracle.model.embed_tokens.weight, oracle.lm_head.weight

    def loss(changed):
        choices = blocks.choices.where(~changed[..., None], 7)
        return block_loss(network, replace(blocks, choices=choices), *matrices, ones, ones / 2)

    past = blocks.labels == PAST_THE_END
    assert loss(past) == loss(torch.zeros_like(past)) != loss(~past)


def test_a_sample_of_the_vocabulary_estimates_the_whole_loss(target, draft, oracle, answers):
    network = network_of(target, draft, answers)
    blocks = lay_out([(answers[0], answers[0].anchors[:2])], network.dflash, DRAFTS, CPU)
    matrices = oracle.model.embed_tokens.weight, oracle.lm_head.weight / 10
    ones = torch.ones(target.config.vocab_size)
    whole = block_loss(network, blocks, *matrices, ones, ones / 2)
    dice = (torch.arange(len(ones)) + 0.5) / len(ones)
    sampled = block_loss(network, blocks, *matrices, ones * 0.45, dice)
    assert sampled != whole
    assert abs(sampled / whole - 1) < 0.03


def test_frequent_tokens_are_always_sampled_and_unseen_ones_sometimes():
    counts = torch.cat([1e5 / torch.arange(1, 5001), torch.zeros(59_000)])
    odds = sampling_odds(counts)
    assert odds[:50].min() == 1
    assert 0 < odds[-1] < 0.05
    assert odds.sum() == pytest.approx(2000, rel=0.01)
