"""A draft model, in chains and trees. Output cannot show its faults, so its drafts are checked."""

from dataclasses import replace

import pytest
import torch

from tests.support.cost_models import COST_MODELS
from tests.support.decoding import LIMITS, Job, decode, random_prompt
from tests.support.drafts import assert_choices_match, decode_rounds, decode_trees, nodes_below
from tests.support.grid import sampled
from tests.support.logits import error_over_range, load_reference, reference_logits
from tests.support.ranks import LocalRanks
from truedraft_workers.protocol.plan import CATCH_UP_TOKENS, CacheState, Plan, Step
from truedraft_workers.protocol.sampling_params import SamplingParams

JOBS = [Job(random_prompt(9, 0), 41), Job(random_prompt(240, 1), 41, SamplingParams(1.5, 1))]


@pytest.mark.parametrize("tp", [1, 2])
def test_drafts_logits_and_confidences_are_the_model_s_own(tiny, tp):
    draft = tiny(rms_norm_eps=0.05)
    with LocalRanks(tiny(), draft, LIMITS, tp, dtype="float32") as ranks:
        output, rounds = decode_rounds(ranks, Job(random_prompt(30, 2), 60), width=3, chunk=7)
    # Each of these leaves the drafter's cache in another state.
    assert {round_.accepted for round_ in rounds} == {0, 1, 2, 3}
    model = load_reference(draft.folder)
    for round_ in rounds:
        path = round_.draft.tokens
        expected = reference_logits(model, (*round_.committed, *path), len(path))
        assert error_over_range(round_.logits, expected[-1:]) < 1e-4
        confidences, tokens = expected.softmax(1).max(1)
        assert path == tokens.tolist()
        assert round_.confidences == pytest.approx(confidences.tolist(), rel=1e-3)
        truth = (*round_.committed[:30], *output.tokens)[len(round_.committed) :]
        right = torch.tensor(path) == torch.tensor(truth[: len(path)])
        assert round_.accepted == right.cumprod(0).sum()


@pytest.mark.parametrize("width", [1, 4, 9])
def test_the_target_s_twin_is_always_right_greedy_or_sampled(tiny, width):
    with LocalRanks(tiny(), tiny(), LIMITS) as ranks:
        outputs = decode(ranks, JOBS, width=width, chunk=50)
    for output in outputs:
        assert output.accepted == output.proposed
        assert output.passes == 40 // (width + 1)


def test_a_batch_accepts_what_its_requests_accept_alone(tiny):
    with LocalRanks(tiny(), tiny(rms_norm_eps=0.05), LIMITS) as ranks:
        alone = [decode(ranks, [job], width=5)[0] for job in JOBS]
        together = decode(ranks, JOBS, width=5, chunk=20)
    assert [(o.proposed, o.accepted) for o in together] == [(o.proposed, o.accepted) for o in alone]
    assert all(0 < output.accepted < output.proposed for output in alone)


@pytest.mark.parametrize("tp", sampled([1, 3], 3))
@pytest.mark.parametrize(("target_ids", "draft_ids"), [(260, 256), (256, 260), (256, 400)])
def test_differently_padded_vocabularies_equal_plain(tiny, target_ids, draft_ids, tp):
    target = tiny(vocab_size=target_ids, num_hidden_layers=1)
    draft = tiny("qwen2", vocab_size=draft_ids, num_hidden_layers=1)
    # So hot that both models reach for every id they have.
    job = Job((3, target_ids - 1, 5), 200, SamplingParams(50.0, 2))
    with LocalRanks(target, None, LIMITS) as ranks:
        (plain,) = decode(ranks, [job])
    with LocalRanks(target, draft, LIMITS, tp) as ranks:
        output, rounds = decode_rounds(ranks, job, width=4)
    assert output == plain
    assert output.accepted > 100
    assert max(token for round_ in rounds for token in round_.draft.tokens) < 256
    assert (max(plain.tokens) >= 256) == (target_ids > 256)


@pytest.mark.parametrize(("head_start", "read"), [(32, 72), (CATCH_UP_TOKENS + 16, 0)])
def test_it_reads_a_prompt_along_with_a_target_that_is_not_far_ahead(tiny, head_start, read):
    tokens, pages = random_prompt(head_start + 40, 3), tuple(range(24))
    step = Step(
        tokens,
        len(tokens),
        CacheState(pages, head_start),
        CacheState(pages, 0),
        True,
        0,
        SamplingParams(),
    )
    with LocalRanks(tiny(), tiny(), LIMITS) as ranks:
        assert ranks.run(Plan((step,))).steps[0].draft_length == read


(DEEP,) = COST_MODELS["deep"]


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


def moved_drafts(rounds):
    """Accepted drafts that the drafter had read into a slot other than their position's."""
    return sum(
        round_.tree.fed.index(node) != node.depth - 1
        for round_ in rounds
        for node in round_.tree.path(round_.tokens)
        if node in round_.tree.fed
    )


@pytest.mark.parametrize("tp", sampled([1, 3], 3))
@pytest.mark.parametrize("costs", ["deep", "changing"])
def test_choices_at_every_node_are_the_model_s_own(pair, costs, tp):
    jobs = greedy_jobs([5, 244], 32)
    with LocalRanks(*pair, LIMITS, tp, dtype="float32") as ranks:
        rounds = decode_trees(ranks, jobs, width=16, chunk=130, cost_model=COST_MODELS[costs])
    assert check_every_answer(pair[1], rounds) > 80
    assert moved_drafts(rounds) > 2
    assert max(node.depth for round_ in rounds for node in round_.tree.fed) > 2


def test_it_reads_a_run_of_lookup_s_drafts_in_one_pass(pair):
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
        rounds = decode_trees(ranks, jobs, width=12, chunk=130, cost_model=COST_MODELS["changing"])
    assert check_every_answer(target, rounds) > 40


@pytest.mark.parametrize("drafts_itself", [False, True])
@pytest.mark.parametrize(("draft_quantize", "least"), [("int8", 0.9), ("int4", 0.55)])
def test_a_quantized_copy_is_mostly_right(pair, drafts_itself, draft_quantize, least):
    spec = {"draft_quantize": draft_quantize, "drafts_itself": drafts_itself}
    with LocalRanks(pair[0], pair[0], LIMITS, **spec) as ranks:
        outputs = decode(ranks, greedy_jobs([5, 20, 40, 100], 100), width=1)
    accepted, proposed = sum(o.accepted for o in outputs), sum(o.proposed for o in outputs)
    assert least < accepted / proposed < 1
