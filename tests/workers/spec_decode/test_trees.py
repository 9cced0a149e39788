"""A model drafter under tree search. Output cannot show its faults; its choices do."""

from dataclasses import replace

import pytest
import torch

from tests.support.decoding import LIMITS, Job, decode, random_prompt
from tests.support.drafts import assert_choices_match, decode_trees, nodes_below
from tests.support.logits import load_reference
from tests.support.ranks import LocalRanks
from tests.workers.markets import MARKETS
from truedraft_workers.protocol.plan import CATCH_UP_TOKENS
from truedraft_workers.protocol.sampling_params import SamplingParams

(DEEP,) = MARKETS["deep"]


@pytest.fixture(scope="module")
def pair(tiny):
    """The drafter's blunter norms make the target's token its second choice now and then."""
    return tiny(num_hidden_layers=2), tiny(num_hidden_layers=2, rms_norm_eps=0.2)


def greedy_jobs(lengths, max_tokens):
    return [
        Job(random_prompt(length, seed), max_tokens, SamplingParams(seed=seed))
        for seed, length in enumerate(lengths)
    ]


def check_every_answer(draft, rounds):
    """Returns how many nodes the drafter was asked about."""
    model, count = load_reference(draft.folder), 0
    for round_ in rounds:
        asked = [pair for pair in nodes_below(round_.tree.root) if pair[0].choices is not None]
        if not asked:
            continue
        # A causal model ignores the padding that makes the paths one batch.
        longest = max(len(path) for _, path in asked)
        texts = [(*round_.committed, *path, *[0] * (longest - len(path))) for _, path in asked]
        logits = model(torch.tensor(texts), logits_to_keep=longest + 1).logits
        for (node, path), rows in zip(asked, logits, strict=True):
            assert_choices_match(node.choices, rows[len(path)])
        count += len(asked)
    return count


def moved_guesses(rounds):
    """Accepted guesses that the drafter had read into a slot other than their position's."""
    return sum(
        round_.tree.fed.index(node) != node.depth - 1
        for round_ in rounds
        for node in round_.tree.path(round_.tokens)
        if node in round_.tree.fed
    )


@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.parametrize("market", ["deep", "changing"])
def test_choices_at_every_node_are_the_model_s_own(pair, market, tp):
    jobs = greedy_jobs([5, 244], 32)
    with LocalRanks(*pair, LIMITS, tp, dtype="float32") as ranks:
        rounds = decode_trees(ranks, jobs, width=16, chunk=130, cost_model=MARKETS[market])
    assert check_every_answer(pair[1], rounds) > 80
    assert moved_guesses(rounds) > 2
    assert max(node.depth for round_ in rounds for node in round_.tree.fed) > 2


def test_it_reads_a_run_of_lookup_s_guesses_in_one_pass(pair):
    (job,) = greedy_jobs([20], 40)
    with LocalRanks(*pair, LIMITS, dtype="float32") as ranks:
        (plain,) = decode(ranks, [job])
        lookup = {job: (*job.prompt, *plain.tokens[:14], 0, *plain.tokens[15:])}
        passes, choices = [], ranks.ranks[0].drafter.runner.choices
        ranks.ranks[0].drafter.runner.choices = lambda feed: passes.append(feed) or choices(feed)
        rounds = decode_trees(ranks, [job], width=12, cost_model=[DEEP], lookup=lookup)
    assert check_every_answer(pair[1], rounds) > 30
    assert len(passes[1].output_rows) == 13


def test_it_catches_up_in_chunks_that_requests_share(pair):
    jobs = greedy_jobs([2 * CATCH_UP_TOKENS + 30, CATCH_UP_TOKENS - 50], 14)
    with LocalRanks(*pair, LIMITS, dtype="float32") as ranks:
        rounds = decode_trees(
            ranks, jobs, width=6, chunk=600, cost_model=[replace(DEEP, follow_prefill=False)]
        )
    assert [round_.tree.waits for round_ in rounds[:6]] == [True] * 4 + [False] * 2
    assert all(len(round_.tokens) == 1 for round_ in rounds[:4])
    assert check_every_answer(pair[1], rounds) > 20


@pytest.mark.parametrize("tp", [1, 2])
def test_a_self_drafter_finds_its_context_in_the_target_s_cache(pair, tp):
    target, jobs = pair[0], greedy_jobs([5, 250], 20)
    with LocalRanks(target, target, LIMITS, tp, dtype="float32", drafts_itself=True) as ranks:
        assert all(rank.drafter.runner.cache is rank.target.cache for rank in ranks.ranks)
        rounds = decode_trees(ranks, jobs, width=12, chunk=130, cost_model=MARKETS["changing"])
    assert check_every_answer(target, rounds) > 40


@pytest.mark.parametrize("drafts_itself", [False, True])
@pytest.mark.parametrize(("draft_quantize", "least"), [("int8", 0.9), ("int4", 0.55)])
def test_a_quantized_copy_is_mostly_right(pair, drafts_itself, draft_quantize, least):
    spec = {"draft_quantize": draft_quantize, "drafts_itself": drafts_itself}
    with LocalRanks(pair[0], pair[0], LIMITS, **spec) as ranks:
        outputs = decode(ranks, greedy_jobs([5, 20, 40, 100], 100), width=1)
    accepted, proposed = sum(o.accepted for o in outputs), sum(o.proposed for o in outputs)
    assert least < accepted / proposed < 1
