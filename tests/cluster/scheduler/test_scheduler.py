import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.coordinator import (
    Output,
    assert_no_page_in_use,
    make_coordinator,
    make_request,
    metric,
    run_requests,
)
from tests.support.fake_ranks import FakeRanks, plain_tokens
from tests.support.grid import examples
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.protocol.rank_config import Limits


def start(*, context_length=128, sequences=8, width=4, prefill_tokens=64, pages=64, eos=()):
    limits = Limits(context_length, sequences, width, prefill_tokens, pages)
    ranks = FakeRanks(limits)
    return make_coordinator(ranks, limits, has_drafter=width > 0, eos=eos), ranks


def request_of(seed, prompt_tokens, max_tokens):
    """Its seed tells its steps from others in a plan."""
    prompt = [(seed + position) % 256 for position in range(prompt_tokens)]
    return make_request(seed, prompt, max_tokens, temperature=0.8, seed=seed)


def seeds_in(plan):
    return [step.sampling.seed for step in plan.steps]


@examples(150)
@given(
    pages=st.integers(1, 8),
    sequences=st.integers(1, 6),
    width=st.sampled_from([0, 1, 4, 20]),
    prefill_tokens=st.sampled_from([1, 5, 16, 200]),
    seed=st.integers(0, 2**32),
)
def test_any_traffic_gives_each_request_its_solo_answer(seed, **shape):
    chance = random.Random(seed)
    context, eos = shape["pages"] * PAGE_TOKENS, (0, 1)
    coordinator, ranks = start(context_length=context, eos=eos, **shape)
    ranks.right_drafts = lambda step: chance.randint(0, step.width)
    prompts = [chance.randint(1, context // chance.choice([2, 4]) + 1) for _ in range(8)]
    requests = [request_of(i, n, chance.randint(1, context - n)) for i, n in enumerate(prompts)]
    outputs = {request.id: Output() for request in requests}
    unsent, live, cancelled = list(requests), [], set()

    def traffic():
        while unsent and chance.random() < 0.4:
            live.append(unsent[0].id)
            coordinator.send([unsent.pop(0)])
        if live and chance.random() < 0.01:
            victim = chance.choice(live)
            cancelled.add(victim)
            coordinator.send(cancelled=[victim])

    ranks.during_round = traffic
    while unsent or not coordinator.idle:
        traffic()
        oldest, rounds = [name for name in live if name not in cancelled][:1], len(ranks.plans)
        for update in coordinator.run_round():
            outputs[update.request_id].updates.append(update)
            assert update.request_id in live
            if update.finish:
                live.remove(update.request_id)
        if oldest:
            assert int(oldest[0]) in seeds_in(ranks.plans[rounds])

    assert_no_page_in_use(coordinator)
    for request in requests:
        output, expected = outputs[request.id], plain_tokens(request, eos)
        if request.id in cancelled:
            assert output.token_ids == expected[: len(output.token_ids)]
        else:
            assert output.token_ids == expected
            assert output.answer == run_requests(start(width=0, eos=eos)[0], [request])[0].answer


def test_a_long_prompt_is_prefilled_in_chunks_while_a_stream_keeps_moving():
    coordinator, ranks = start(prefill_tokens=16)
    coordinator.send([request_of(0, 4, 100)])
    coordinator.run_round()
    coordinator.send([request_of(1, 70, 5)])
    updated = [[update.request_id for update in coordinator.run_round()] for _ in range(5)]
    assert updated == [["0"]] * 4 + [["0", "1"]]
    chunks = [plan.steps[1] for plan in ranks.plans[1:]]
    assert [(step.end, step.width) for step in chunks] == [(n, 0) for n in (16, 32, 48, 64, 70)]


def test_prompts_share_a_round_s_prefill_budget():
    coordinator, ranks = start(prefill_tokens=16)
    coordinator.send([request_of(seed, 6, 5) for seed in range(4)])
    coordinator.run_round()
    assert [step.end for step in ranks.plans[0].steps] == [6, 6, 4]


def test_width_shrinks_to_the_tokens_that_remain():
    coordinator, ranks = start(context_length=16, width=8)
    run_requests(coordinator, [request_of(0, 3, 13)])
    assert [plan.steps[0].width for plan in ranks.plans] == [0, 8, 2]


def test_drafts_narrow_rather_than_preempt():
    coordinator, ranks = start(width=8, pages=3)
    coordinator.send([request_of(0, 12, 20), request_of(1, 12, 20)])
    coordinator.run_round()
    coordinator.run_round()
    assert [step.width for step in ranks.plans[1].steps] == [8, 3]
    assert metric(coordinator, "preemptions_total") == 0


@pytest.mark.parametrize("width", [0, 4])
def test_four_requests_in_a_pool_for_two_equal_their_solo_runs(width):
    coordinator, ranks = start(width=width, pages=8)
    ranks.right_drafts = lambda step: step.end % 5
    requests = [request_of(seed, 10, 54) for seed in range(4)]
    outputs = run_requests(coordinator, requests)
    assert [output.token_ids for output in outputs] == [plain_tokens(r) for r in requests]
    preemptions = metric(coordinator, "preemptions_total")
    assert preemptions > 0
    # Each prefill, first or repeated, yields one token that belongs to no pass.
    stats = [output.finish.spec for output in outputs]
    from_passes = sum(spec.verify_ct + spec.num_correct_drafts for spec in stats)
    assert 4 * 54 - from_passes == 4 + preemptions


def test_rejected_drafts_across_a_page_edge_give_their_page_back():
    coordinator, ranks = start(width=4)
    ranks.right_drafts = lambda step: 0
    first = request_of(0, 14, 20)
    coordinator.send([first])
    coordinator.run_round()
    coordinator.run_round()
    step = ranks.plans[1].steps[0]
    assert (step.end, step.width, len(step.target.pages)) == (15, 4, 2)
    assert [pool.used for pool in coordinator.pools.values()] == [1, 1]

    follower = make_request("follower", first.prompt_ids + plain_tokens(first)[:3], 10)
    assert run_requests(coordinator, [follower])[0].token_ids == plain_tokens(follower)


def test_a_request_that_fills_the_pool_finishes_among_smaller_ones():
    coordinator, _ = start(pages=4)
    requests = [request_of(0, 5, 20), request_of(1, 33, 32), request_of(2, 5, 20)]
    outputs = run_requests(coordinator, requests)
    assert [output.token_ids for output in outputs] == [plain_tokens(r) for r in requests]


@pytest.mark.parametrize("shape", [{"pages": 2}, {"context_length": 32}])
def test_a_request_that_can_never_fit_is_refused_and_blocks_nobody(shape):
    coordinator, _ = start(**shape)
    refused, served = run_requests(coordinator, [request_of(0, 30, 4), request_of(1, 3, 4)])
    assert "needs 33 positions" in refused.error
    assert served.finish.reason == "length"


@pytest.mark.parametrize("rounds", [0, 1, 3], ids=["queued", "prefilling", "streaming"])
def test_cancelling_frees_everything_at_once(rounds):
    coordinator, _ = start(prefill_tokens=16)
    coordinator.send([request_of(0, 20, 100)])
    for _ in range(rounds):
        coordinator.run_round()
    coordinator.send(cancelled=["0", "0", "unknown"])
    assert_no_page_in_use(coordinator)
    assert metric(coordinator, "running_requests") == metric(coordinator, "queued_requests") == 0
    assert metric(coordinator, "finished_requests_total", reason="cancelled") == 1
    (update,) = coordinator.run_round()
    assert (update.finish.reason, update.token_ids) == ("abort", ())
    assert update.finish.completion_tokens == metric(coordinator, "generation_tokens_total")
    assert coordinator.idle


def test_a_result_for_a_request_cancelled_during_the_round_is_dropped():
    coordinator, ranks = start()
    coordinator.send([request_of(0, 20, 100)])
    coordinator.run_round()
    successor = request_of(1, 30, 10)
    ranks.during_round = lambda: coordinator.send([successor], ["0"])
    (update,) = coordinator.run_round()
    assert (update.finish.reason, update.finish.completion_tokens) == ("abort", 1)
    assert metric(coordinator, "generation_tokens_total") == 1

    ranks.during_round = lambda: None
    tokens = []
    while not coordinator.idle:
        tokens += [token for update in coordinator.run_round() for token in update.token_ids]
    assert tuple(tokens) == plain_tokens(successor)
    assert_no_page_in_use(coordinator)
