"""A smaller model as drafter. Output cannot show its faults, so its guesses are checked too."""

import pytest
import torch

from tests.support.decoding import LIMITS, Job, decode, random_prompt
from tests.support.drafts import decode_rounds
from tests.support.logits import error_over_range, load_reference, reference_logits
from tests.support.ranks import LocalRanks
from truedraft_workers.protocol.plan import CATCH_UP_TOKENS, Plan, State, Step
from truedraft_workers.protocol.sampling_params import SamplingParams

JOBS = [Job(random_prompt(9, 0), 41), Job(random_prompt(240, 1), 41, SamplingParams(1.5, 1))]


@pytest.mark.parametrize("tp", [1, 2])
def test_guesses_logits_and_confidences_are_the_model_s_own(tiny, tp):
    draft = tiny(rms_norm_eps=0.05)
    with LocalRanks(tiny(), draft, LIMITS, tp, dtype="float32") as ranks:
        output, rounds = decode_rounds(ranks, Job(random_prompt(30, 2), 60), width=3, chunk=7)
    # Each of these leaves the drafter's cache in another state.
    assert {round_.accepted for round_ in rounds} == {0, 1, 2, 3}
    model = load_reference(draft.folder)
    for round_ in rounds:
        guesses = round_.draft.tokens
        expected = reference_logits(model, (*round_.committed, *guesses), len(guesses))
        assert error_over_range(round_.logits, expected[-1:]) < 1e-4
        confidences, tokens = expected.softmax(1).max(1)
        assert guesses == tokens.tolist()
        assert round_.confidences == pytest.approx(confidences.tolist(), rel=1e-3)
        truth = (*round_.committed[:30], *output.tokens)[len(round_.committed) :]
        right = torch.tensor(guesses) == torch.tensor(truth[: len(guesses)])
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


@pytest.mark.parametrize("tp", [1, 3])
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
        tokens, len(tokens), State(pages, head_start), State(pages, 0), True, 0, SamplingParams()
    )
    with LocalRanks(tiny(), tiny(), LIMITS) as ranks:
        assert ranks.run(Plan((step,))).steps[0].draft_length == read
