"""Page allocation and the prefix cache."""

import random
from dataclasses import replace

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
from truedraft_cluster.scheduler.block_pool import PagePool
from truedraft_cluster.scheduler.block_tables import PageTable
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams

DRAFTERS = ["none", "lagging", "lockstep"]


def start(drafter="lagging", *, pages=64, prefill_tokens=64, sequences=8, **options):
    width = 0 if drafter == "none" else 4
    ranks = FakeRanks(Limits(256, sequences, width, prefill_tokens, pages, request_width=20))
    ranks.lockstep = drafter == "lockstep"
    options |= {"has_drafter": width > 0, "lockstep": ranks.lockstep}
    return make_coordinator(ranks, ranks.limits, **options), ranks


def hits(coordinator, prompt, max_tokens=1, **fields):
    """Runs a request, checks its answer and returns its cached tokens."""
    request = make_request("a", prompt, max_tokens, **fields)
    (output,) = run_requests(coordinator, [request])
    assert output.token_ids == plain_tokens(request)
    assert {update.cached_tokens for update in output.updates} == {output.finish.cached_tokens}
    return output.finish.cached_tokens


def computed_rows(ranks):
    return sum(step.end - step.target.length for plan in ranks.plans for step in plan.steps)


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize(("length", "cached"), [(15, 0), (16, 0), (17, 16), (48, 32), (100, 96)])
def test_a_repeated_prompt_reuses_its_full_pages_but_computes_a_token(drafter, length, cached):
    coordinator, ranks = start(drafter)
    assert hits(coordinator, range(length), 8) == 0
    ranks.plans.clear()
    assert hits(coordinator, range(length), 8) == cached
    first = ranks.plans[0].steps[0]
    assert {state.length for state in (first.target, first.draft) if state} == {cached}
    assert metric(coordinator, "cached_prompt_tokens_total") == cached
    assert metric(coordinator, "prompt_tokens_total") == 2 * length


def test_a_page_is_reused_only_after_the_same_prefix():
    coordinator, _ = start()
    one, two, three = [1] * 16, [2] * 16, [3] * 16
    hits(coordinator, [*one, *two, *three, 0])
    assert hits(coordinator, [*two, *three, 0]) == 0
    assert hits(coordinator, [*one, *three, *three, 0]) == 16
    assert hits(coordinator, [*one, *two[:-1], 9, *three, 0]) == 16


def test_salts_keep_tenants_apart():
    coordinator, _ = start()
    salts = ["", "a", "b", "a\0", "\ud800"]
    assert [hits(coordinator, range(40), cache_salt=salt) for salt in salts] == [0] * 5
    assert [hits(coordinator, range(40), cache_salt=salt) for salt in salts] == [32] * 5


def test_the_cache_can_be_turned_off():
    coordinator, ranks = start(prefix_cache=False)
    assert [hits(coordinator, range(40)) for _ in range(2)] == [0, 0]
    assert computed_rows(ranks) == 80
    assert metric(coordinator, "kv_cache_cached_tokens", pool="target") == 0


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_conversation_reuses_the_answer_too(drafter):
    coordinator, _ = start(drafter)
    first = make_request("a", range(10), 39)
    run_requests(coordinator, [first])
    assert metric(coordinator, "kv_cache_used_tokens", pool="target") == 0
    assert metric(coordinator, "kv_cache_cached_tokens", pool="target") == 48
    assert hits(coordinator, [*first.prompt_ids, *plain_tokens(first), 1, 2], 9) == 48


def test_a_drafter_that_lagged_does_not_shorten_the_hit_and_leaves_its_pages_when_it_catches_up():
    coordinator, ranks = start()
    hits(coordinator, range(40), 9, width=0)
    for draft_length in (0, 32):
        ranks.plans.clear()
        assert hits(coordinator, range(40), 9) == 32
        assert ranks.plans[0].steps[0].draft.length == draft_length


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_accepted_drafts_after_a_stop_are_not_cached(drafter):
    coordinator, _ = start(drafter)
    whole = make_request("a", range(12), 20, width=12)
    tokens = plain_tokens(whole)
    run_requests(coordinator, [replace(whole, stop_token_ids=frozenset([tokens[3]]))])
    assert hits(coordinator, whole.prompt_ids + tokens) == 0


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize(("length", "cached"), [(40, 32), (150, 144)])
def test_equal_prompts_that_arrive_together_are_prefilled_once(drafter, length, cached):
    coordinator, ranks = start(drafter, pages=80)
    requests = [make_request(seed, range(length), 1, seed=seed) for seed in range(8)]
    outputs = run_requests(coordinator, requests)
    assert [output.token_ids for output in outputs] == [plain_tokens(r) for r in requests]
    assert [output.finish.cached_tokens for output in outputs] == [0] + [cached] * 7
    assert computed_rows(ranks) == length + 7 * (length - cached)
    assert len(ranks.plans[-1].steps) == 7


def test_requests_that_fill_equal_pages_side_by_side_end_up_sharing_them():
    coordinator, _ = start("none")
    coordinator.send([make_request(name, [1], 100) for name in "abc"])
    for _ in range(40):
        coordinator.run_round()
    assert coordinator.pools["target"].used == 2 + 3


def test_the_prefix_used_longest_ago_goes_first_and_from_its_end():
    coordinator, _ = start("none", pages=8)
    old, young, new = ([token] * length for token, length in [(1, 49), (2, 49), (3, 49)])
    for prompt in (young, old, young, new):
        hits(coordinator, prompt)
    assert [hits(coordinator, prompt) for prompt in (young, new, old)] == [48, 48, 16]


def test_a_preempted_request_resumes_from_its_own_pages_which_are_no_cached_tokens():
    def rows_with(prefix_cache):
        coordinator, ranks = start("none", pages=7, prefix_cache=prefix_cache)
        requests = [make_request(n, [n] * 40, 20) for n in range(2)]
        outputs = run_requests(coordinator, requests)
        assert [output.token_ids for output in outputs] == [plain_tokens(r) for r in requests]
        assert [output.finish.cached_tokens for output in outputs] == [0, 0]
        assert metric(coordinator, "preemptions_total") == 1
        return computed_rows(ranks)

    assert (rows_with(True), rows_with(False)) == (2 * 59, 2 * 59 + 48)


def test_a_request_cancelled_in_flight_leaves_only_the_pages_of_earlier_rounds():
    coordinator, ranks = start(prefill_tokens=32)
    coordinator.send([make_request("gone", range(100), 5)])
    coordinator.run_round()
    ranks.during_round = lambda: coordinator.send([make_request("b", [7] * 60, 9)], ["gone"])
    coordinator.run_round()
    ranks.during_round = lambda: None
    assert hits(coordinator, range(100), 5) == 32


def test_the_audit_finds_a_lost_page_and_a_wrong_count():
    coordinator, _ = start("none")
    coordinator.send([make_request("a", range(40), 9)])
    coordinator.run_round()
    assert coordinator.audit() == []
    coordinator.pools["target"].allocate()
    assert coordinator.audit() == ["target: a page's count differs from its holders"]


def random_requests(chance, context):
    """Few seeds and stems, so that prompts and answers overlap."""
    stems = [[chance.randrange(256) for _ in range(context)] for _ in range(2)]
    for name in range(12):
        prompt = chance.choice(stems)[: chance.randint(1, context - 2)]
        request = make_request(
            name,
            prompt,
            chance.randint(1, context - len(prompt)),
            sampling=SamplingParams(seed=chance.randrange(2), presence_penalty=chance.randrange(2)),
            cache_salt=chance.choice(["", "", "", "other"]),
            width=chance.choice([None, None, 0, 1, 20]),
            logprobs=chance.choice([None, 1]),
            prompt_logprobs=chance.choice([None, None, None, 1]),
            stop=tuple(chr(chance.randrange(128)) for _ in range(chance.randrange(3))),
            grammar=chance.choice([None, None, "any"]),
        )
        stems.append([*prompt, *plain_tokens(request), *stems[0]])
        yield request


@examples(60)
@given(
    drafter=st.sampled_from(DRAFTERS),
    pages=st.sampled_from([2, 4, 7, 12, 40]),
    sequences=st.sampled_from([1, 3, 8]),
    prefill_tokens=st.sampled_from([5, 16, 200]),
    seed=st.integers(0, 2**32),
)
def test_any_traffic_over_shared_prefixes_gives_solo_answers_and_loses_no_page(seed, **shape):
    chance = random.Random(seed)
    coordinator, ranks = start(**shape)
    ranks.right_drafts = lambda step: chance.randint(0, step.width)
    ranks.mask_seconds = lambda step: chance.choice([0, 0, 0.02])
    requests = list(random_requests(chance, min(96, shape["pages"] * PAGE_TOKENS)))
    outputs = {request.id: Output() for request in requests}
    unsent = list(requests)

    def traffic():
        while unsent and chance.random() < 0.3:
            coordinator.send([unsent.pop(0)])
        if chance.random() < 0.03:
            coordinator.send(cancelled=[chance.choice(requests).id])

    ranks.during_round = traffic
    while unsent or not coordinator.idle:
        traffic()
        for update in coordinator.run_round():
            outputs[update.request_id].updates.append(update)
        assert coordinator.audit() == []

    assert_no_page_in_use(coordinator)
    assert ranks.grammars == {}
    for request, output in zip(requests, outputs.values(), strict=True):
        plain = replace(request, width=0)
        (solo,) = run_requests(start("none", prefix_cache=False)[0], [plain])
        assert sum(bool(update.finish) for update in output.updates) == 1
        if output.finish.reason == "abort":
            assert output.trace == solo.trace[: output.finish.completion_tokens]
        else:
            assert output.answer == solo.answer


def test_freed_pages_are_reused_before_untouched_ones():
    pool = PagePool(1000)
    first, second, third = PageTable(pool), PageTable(pool), PageTable(pool)
    first.resize(33)
    second.resize(1)
    first.resize(0)
    third.resize(64)
    assert second.pages == (3,)
    assert third.pages == (0, 1, 2, 4)


def test_shrinking_a_table_shortens_its_valid_length():
    table = PageTable(PagePool(4))
    table.resize(40)
    table.length = 40
    table.resize(16)
    assert (table.pages, table.length) == ((0,), 16)


def test_a_pool_never_hands_out_more_than_it_has():
    with pytest.raises(IndexError):
        PageTable(PagePool(2)).resize(33)
