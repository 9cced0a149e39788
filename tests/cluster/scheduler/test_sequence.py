"""What a request's options become in the plan, and what the ranks' answers become."""

from dataclasses import replace

import pytest

from tests.support.coordinator import make_coordinator, make_request, metric, run_requests
from tests.support.fake_ranks import FakeRanks, logprob_of, plain_tokens
from truedraft_workers.protocol.plan import END_OF_PREDICTION, NO_TOKEN
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams

LIMITS = Limits(128, sequences=4, width=4, prefill_tokens=64, pages=32, request_width=12)


def start(has_drafter=True, looks_up=False, **changes):
    ranks = FakeRanks(replace(LIMITS, **changes))
    return make_coordinator(ranks, ranks.limits, has_drafter=has_drafter, looks_up=looks_up), ranks


def steps_of(request, **options):
    coordinator, ranks = start(**options)
    (output,) = run_requests(coordinator, [request])
    assert output.token_ids == plain_tokens(request)
    return [plan.steps[0] for plan in ranks.plans]


def scores_of(request):
    prompt, top = request.prompt_ids, request.prompt_logprobs
    return tuple(logprob_of(prompt[:n], prompt[n], top) for n in range(1, len(prompt)))


PLAIN = {"has_drafter": False, "width": 0}


@pytest.mark.parametrize(
    ("replica", "fields", "width", "looks_up"),
    [
        ({}, {}, 4, False),
        ({}, {"width": 2}, 2, False),
        ({}, {"width": 9}, 9, False),
        ({}, {"width": 99}, 12, False),
        ({}, {"prediction": (5,)}, 4, True),
        ({"looks_up": True}, {"width": 0}, 0, False),
        (PLAIN, {}, 0, False),
        (PLAIN, {"width": 3}, 3, True),
        (PLAIN, {"prediction": (5,)}, 8, True),
        (PLAIN, {"prediction": (5,), "width": 0}, 0, False),
    ],
)
def test_a_request_chooses_its_width(replica, fields, width, looks_up):
    prefill, first_pass, *_ = steps_of(make_request("a", [1, 2], 30, **fields), **replica)
    assert (first_pass.width, bool(first_pass.history)) == (width, looks_up)
    assert (prefill.draftable, first_pass.draftable) == ((29, 28) if width else (0, 0))


@pytest.mark.parametrize("prompt_tokens", [3, 40])
def test_a_prediction_leads_the_history_after_the_end_of_the_prompt(prompt_tokens):
    request = make_request("a", range(prompt_tokens), 12, prediction=tuple(b"guess"))
    committed = "".join(map(chr, request.prompt_ids + plain_tokens(request)))
    lead = committed[:prompt_tokens][-32:] + "guess" + END_OF_PREDICTION
    _, *passes = (step for step in steps_of(request) if step.width or not step.decodes)
    assert len(passes) == 2
    for step in passes:
        assert (step.history, step.predicted) == (lead + committed[: step.end], len(lead))


def test_only_a_step_that_samples_with_penalties_carries_the_whole_sequence():
    request = make_request(
        "a", range(70), 9, sampling=SamplingParams(presence_penalty=1), min_tokens=5
    )
    steps = steps_of(request)
    assert [len(step.seen) // 4 for step in steps] == [0, 70, 71, 76]
    assert {(step.prompt_length, step.stops_from) for step in steps} == {(70, 75)}
    assert not any(step.seen for step in steps_of(make_request("b", range(70), 9)))


@pytest.mark.parametrize("chunk", [1, 7, 16, 64])
@pytest.mark.parametrize("prompt_tokens", [1, 2, 17, 33])
def test_prompt_logprobs_come_whole_with_the_first_token(prompt_tokens, chunk):
    request = make_request("a", range(prompt_tokens), 6, prompt_logprobs=2)
    (output,) = run_requests(start(prefill_tokens=chunk)[0], [request])
    assert (
        output.updates[0].prompt_logprobs == scores_of(request) == output.joined("prompt_logprobs")
    )


def test_a_prompt_to_score_is_computed_though_it_is_cached_and_still_serves_others():
    coordinator, _ = start()
    scored = make_request("scored", range(50), 2, prompt_logprobs=0)
    requests = [scored, replace(scored, id="again"), make_request("other", range(50), 2)]
    outputs = [run_requests(coordinator, [request])[0] for request in requests]
    assert [output.finish.cached_tokens for output in outputs] == [0, 0, 48]
    assert outputs[1].joined("prompt_logprobs") == scores_of(scored)


def test_a_prompt_preempted_halfway_scores_each_token_once():
    coordinator, ranks = start(width=12, prefill_tokens=8, pages=8)
    older = make_request("older", [9], 60)
    scored = make_request("scored", range(96), 2, prompt_logprobs=1)
    _, output = run_requests(coordinator, [older, scored])
    assert metric(coordinator, "preemptions_total") == 1
    assert output.joined("prompt_logprobs") == scores_of(scored)
    scorings = [step.scoring for plan in ranks.plans for step in plan.steps if step.scoring]
    assert sum(len(scoring.tokens) for scoring in scorings) == 95


@pytest.mark.parametrize(("end", "tokens"), [(16, ()), (20, (NO_TOKEN,)), (21, (7, NO_TOKEN))])
def test_an_error_from_the_ranks_ends_that_request_alone(end, tokens):
    coordinator, ranks = start(prefill_tokens=16)
    run = ranks.run

    def run_and_fail(plan):
        result = run(plan)
        steps = [
            replace(outcome, tokens=tokens, error="no good")
            if (step.sampling.seed, step.end) == (1, end)
            else outcome
            for step, outcome in zip(plan.steps, result.steps, strict=True)
        ]
        return replace(result, steps=tuple(steps))

    ranks.run = run_and_fail
    requests = [make_request(seed, range(20), 9, seed=seed) for seed in (1, 2)]
    failed, neighbour = run_requests(coordinator, requests)
    assert (failed.error, failed.updates[-1].token_ids) == ("no good", tokens[:-1])
    assert neighbour.token_ids == plain_tokens(requests[1])
    assert metric(coordinator, "finished_requests_total", reason="error") == 1
