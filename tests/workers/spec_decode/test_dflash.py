"""DFlash against the `dflash` package. Output cannot show a drafter's faults; its logits do."""

from dataclasses import replace

import pytest
import torch
from dflash.model import DFlashDraftModel, extract_context_feature

from tests.support.cost_models import COST_MODELS
from tests.support.decoding import LIMITS, Job, decode, random_prompt
from tests.support.drafts import assert_choices_match, decode_rounds, decode_trees, nodes_below
from tests.support.grid import sampled
from tests.support.logits import error_over_range, load_reference
from tests.support.ranks import LocalRanks
from truedraft_workers.protocol.sampling_params import SamplingParams

# The noise that they share makes a random drafter agree with its target now and then.
HOT = SamplingParams(8.0, 1)
JOB = Job(random_prompt(27, 0), 30, HOT)
WIDTH = 3

VARIANTS = {
    "usual": {},
    "multiplier": {"output_multiplier": 0.6},
    "softcap": {"output_multiplier": 1.5, "final_logit_softcapping": 5.0},
    "embedding scale": {"input_embedding_scale": 0.3},
    "last layer": {"target_layer_ids": [1, 3]},
    "taps out of order": {"target_layer_ids": [2, 0, 1]},
    "own geometry": {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 24},
}


def package_logits(target, draft, rounds, size_of=lambda round_: len(round_.draft.tokens)):
    """Each round's block, computed from nothing but the committed tokens."""
    model = load_reference(target.folder)
    network = DFlashDraftModel.from_pretrained(draft.folder, dtype=torch.float32)
    scale = network.config.dflash_config.get("input_embedding_scale", 1.0)
    for round_ in rounds:
        *context, anchor = round_.committed
        block = [anchor] + [network.mask_token_id] * size_of(round_)
        states = model(torch.tensor([context]), output_hidden_states=True).hidden_states
        hidden = network(
            position_ids=torch.arange(len(context) + len(block))[None],
            noise_embedding=scale * model.get_input_embeddings()(torch.tensor([block])),
            target_hidden=extract_context_feature(states, network.target_layer_ids),
        )
        yield network.compute_logits(hidden[0, 1:], model.lm_head).detach()


def errors(target, draft, rounds):
    expected = package_logits(target, draft, rounds)
    return [error_over_range(r.logits, e) for r, e in zip(rounds, expected, strict=True)]


def rounds_of(target, draft, job=JOB, tp=1, width=WIDTH, dtype="float32"):
    with LocalRanks(target, draft, LIMITS, tp, dtype=dtype) as ranks:
        return decode_rounds(ranks, job, width=width, chunk=11)[1]


@pytest.mark.parametrize("tp", sampled([1, 2], 2))
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_the_package_s_over_rounds_with_rejections(tiny, tiny_dflash, variant, tp):
    target = tiny("qwen3")
    draft = tiny_dflash(target, **VARIANTS[variant])
    rounds = rounds_of(target, draft, tp=tp)
    none_some_all = {(r.accepted > 0) + (r.accepted == WIDTH) for r in rounds}
    assert none_some_all == {0, 1, 2}
    assert max(errors(target, draft, rounds)) < 1e-4


def test_a_full_block_across_a_segment_s_edge_and_past_its_own_context(tiny, tiny_dflash):
    target = tiny(tie_word_embeddings=True)
    draft = tiny_dflash(target, max_position_embeddings=64)
    rounds = rounds_of(target, draft, Job(random_prompt(243, 0), 22, HOT), width=16)
    assert len(rounds[0].draft.tokens) == 16
    assert max(errors(target, draft, rounds)) < 1e-4


@pytest.mark.parametrize("early", [(0, 3), (1, 2), (0, 2)])
def test_a_tap_one_layer_early_fails_the_comparison(tiny, tiny_dflash, early):
    target = tiny("qwen3")
    draft = tiny_dflash(target, target_layer_ids=[1, 3])
    misread = replace(draft, drafter=replace(draft.drafter, taps=tuple(at + 1 for at in early)))
    assert min(errors(target, draft, rounds_of(target, misread))) > 1e-2


def test_by_default_logits_are_close_to_the_package_s(tiny, tiny_dflash):
    target = tiny("qwen3")
    draft = tiny_dflash(target)
    assert max(errors(target, draft, rounds_of(target, draft, dtype="auto"))) < 1e-2


@pytest.mark.parametrize("tp", sampled([1, 2], 2))
def test_greedy_drafts_and_confidences_come_from_those_logits(tiny, tiny_dflash, tp):
    target = tiny("qwen3")
    draft = tiny_dflash(target, **VARIANTS["softcap"])
    rounds = rounds_of(target, draft, replace(JOB, max_tokens=8, sampling=SamplingParams()), tp)
    assert len(rounds) > 2
    for round_, logits in zip(rounds, package_logits(target, draft, rounds), strict=True):
        confidences, tokens = logits.softmax(1).max(1)
        assert round_.draft.tokens == tokens.tolist()
        assert round_.confidences == pytest.approx(confidences.tolist(), rel=1e-3)


def test_a_batch_accepts_what_its_requests_accept_alone(tiny, tiny_dflash):
    jobs = [Job(random_prompt(length, 0), 60, replace(HOT, seed=length)) for length in (1, 30, 90)]
    with LocalRanks(tiny(), tiny_dflash(tiny()), LIMITS) as ranks:
        alone = [decode(ranks, [job], width=5)[0] for job in jobs]
        together = decode(ranks, jobs, width=5, chunk=8)
    assert [(o.proposed, o.accepted) for o in together] == [(o.proposed, o.accepted) for o in alone]
    assert all(0 < output.accepted < output.proposed for output in alone)


@pytest.mark.parametrize("tp", sampled([1, 2], 2))
def test_a_tree_has_the_block_s_choices_at_every_node(tiny, tiny_dflash, tp):
    # With so few ids, a random drafter's runners-up are often right.
    target = tiny("qwen3", vocab_size=5, seed=5)
    draft = tiny_dflash(target, block_size=5, mask_token_id=4, output_multiplier=0.3)
    jobs = [
        Job(random_prompt(9 + seed, seed, 4), 16, SamplingParams(seed=seed)) for seed in range(3)
    ]
    with LocalRanks(target, draft, LIMITS, tp, dtype="float32") as ranks:
        rounds = decode_trees(ranks, jobs, width=16, cost_model=COST_MODELS["deep"])
    blocks = package_logits(target, draft, rounds, lambda round_: len(round_.tree.block))
    runners_up = 0
    for round_, logits in zip(rounds, blocks, strict=True):
        tree = round_.tree
        assert len(tree.block) == min(4, tree.step.width)
        for choices, row in zip(tree.block, logits, strict=True):
            assert_choices_match(choices, row)
        for node, path in nodes_below(tree.root):
            if node.children:
                assert list(node.children) == [choice.token for choice in tree.block[len(path)]]
        accepted = zip(round_.tokens[:-1], tree.block, strict=False)
        runners_up += sum(token != choices[0].token for token, choices in accepted)
    assert runners_up > 3, "later blocks must be drafted from states of displaced rows"
