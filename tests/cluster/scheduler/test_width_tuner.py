"""`--width auto` on a simulated replica. Every speed is in the seconds of a fake clock."""

import random
from dataclasses import replace

import pytest

from tests.support.grid import sampled
from tests.support.simulated import SimulatedReplica, costs_of, draft_seconds, verify_seconds
from truedraft_cluster.scheduler.width_tuner import WidthTuner
from truedraft_workers.protocol.cost_model import Curve, ExpertCounts
from truedraft_workers.protocol.plan import CacheState, RoundResult, Step, StepResult
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.worker.warmup import EXPERT_ROWS

GOOD = 0.8
GOOD_TOKENS_PER_STEP = 3
"""Five drafts that are each right four times in five give 3.7, less at the end of an answer."""


def over_plain(acceptance, rounds, **load):
    """From a cold start, so that learning and the drafter's prefill count."""
    auto, plain = (SimulatedReplica(acceptance, w).serve(rounds, **load) for w in ("auto", None))
    return auto.speed / plain.speed


def settled_speed(replica, concurrency=1, after=100):
    replica.serve(after, concurrency)
    return replica.serve(300, concurrency).speed


def test_a_poor_drafter_is_no_loss_where_a_fixed_width_is():
    assert over_plain(0.15, 300) > 0.95
    assert settled_speed(SimulatedReplica(0.15, 15)) < 0.5 * settled_speed(
        SimulatedReplica(0, None)
    )


@pytest.mark.parametrize("concurrency", sampled([1, 4, 16, 64], 1, 16))
def test_a_useless_drafter_costs_under_five_percent(concurrency):
    assert over_plain(0, 200, concurrency=concurrency, max_tokens=50) > 0.95


def test_a_useless_drafter_stops_reading_a_steady_stream_of_prompts():
    assert over_plain(0, 300, concurrency=8, prompt_tokens=200, max_tokens=12) > 0.98


@pytest.mark.parametrize("max_tokens", [1, 4])
def test_a_long_prompt_is_not_read_for_the_sake_of_a_short_answer(max_tokens):
    assert over_plain(GOOD, 200, prompt_tokens=3000, max_tokens=max_tokens) > 0.99


def test_a_busy_batch_costs_what_plain_costs_and_drafting_resumes_after_it():
    auto, plain = SimulatedReplica(GOOD), SimulatedReplica(GOOD, None)
    assert auto.serve(100, max_tokens=1000).tokens_per_step > GOOD_TOKENS_PER_STEP
    for replica in (auto, plain):
        replica.serve(40, 32, max_tokens=1000)
    busy, reference = (replica.serve(100, 32, max_tokens=1000) for replica in (auto, plain))
    assert busy.tokens_per_step < 1.05 and busy.speed > 0.98 * reference.speed
    assert auto.serve(60).tokens_per_step > GOOD_TOKENS_PER_STEP


@pytest.mark.parametrize(("prompt_tokens", "patience"), [(40, 150), (1000, 600)])
def test_a_drafter_that_turns_good_is_found_again(prompt_tokens, patience):
    """The long prompts take several rounds of catching up, and more time than one answer saves."""
    replica = SimulatedReplica(0)
    assert replica.serve(300, prompt_tokens=prompt_tokens).tokens_per_step < 1.05
    replica.acceptance = GOOD
    replica.serve(patience, prompt_tokens=prompt_tokens)
    assert replica.serve(200, prompt_tokens=prompt_tokens).tokens_per_step > GOOD_TOKENS_PER_STEP


@pytest.mark.parametrize(
    ("acceptance", "concurrency", "widths"),
    [
        (0.7, 1, (4, 5, 6)),
        (0.8, 4, (1, 2, 3)),
        pytest.param(0.4, 1, (1, 2, 3), marks=pytest.mark.full),
        pytest.param(0.9, 1, (5, 8, 11), marks=pytest.mark.full),
    ],
)
def test_auto_is_close_to_the_best_fixed_width(acceptance, concurrency, widths):
    auto, *fixed = (
        settled_speed(SimulatedReplica(acceptance, width), concurrency)
        for width in ("auto", *widths)
    )
    assert auto > 0.95 * max(fixed)


def test_noise_and_stalls_do_not_mislead_it():
    def speed(width):
        replica, draw = SimulatedReplica(GOOD, width), random.Random(1).random
        replica.verify_seconds = lambda rows: (
            verify_seconds(rows) * (1 + 0.15 * draw()) * (5 if draw() < 0.02 else 1)
        )
        return settled_speed(replica)

    assert speed("auto") > 0.95 * speed(5)


def test_where_every_row_costs_a_whole_pass_nothing_is_lost():
    def linear(rows):
        return 0.125 * rows

    auto, plain = (SimulatedReplica(0.7, width, costs_of(linear)) for width in ("auto", None))
    auto.verify_seconds = plain.verify_seconds = linear
    speed, reference = (replica.serve(400, max_tokens=1000).speed for replica in (auto, plain))
    assert speed > 0.97 * reference


@pytest.fixture(scope="module")
def best_speed():
    return settled_speed(SimulatedReplica(GOOD, 5))


WRONG_STARTS = {
    "slow": (costs_of(lambda rows: 10 * verify_seconds(rows)), 100, 0.9),
    "fast": (costs_of(lambda rows: verify_seconds(rows) / 10), 100, 0.9),
    "flat": (costs_of(lambda rows: 0.125), 200, 0.9),
    "steep": (costs_of(lambda rows: 0.125 * rows), 200, 0.75),
    "slow drafter": (costs_of(draft=lambda rows: 20 * draft_seconds(rows)), 700, 0.9),
    "attention above the whole": (costs_of(key_seconds=0.01, row_key_seconds=0.002), 200, 0.9),
    "zero": (costs_of(lambda rows: 0.0, lambda rows: 0.0), 700, 0.9),
    "huge": (costs_of(lambda rows: 1e3, lambda rows: 1e3), 800, 0.9),
}


@pytest.mark.parametrize("start", sampled(WRONG_STARTS, "slow", "steep", "slow drafter", "zero"))
def test_wrong_start_up_times_mend(best_speed, start):
    measured, rounds, share = WRONG_STARTS[start]
    replica = SimulatedReplica(GOOD, measured=measured)
    assert settled_speed(replica, after=rounds) > share * best_speed


@pytest.mark.parametrize("seconds", sampled([0.0, 1e6], 1e6))
def test_a_spell_of_absurd_times_leaves_no_mark(best_speed, seconds):
    replica = SimulatedReplica(GOOD)
    replica.verify_seconds = replica.draft_seconds = lambda rows: seconds
    replica.serve(100)
    replica.verify_seconds, replica.draft_seconds = verify_seconds, draft_seconds
    assert settled_speed(replica, after=700) > 0.9 * best_speed


@pytest.mark.parametrize("concurrency", [1, 8])
def test_requests_of_width_zero_cost_what_plain_costs(concurrency):
    auto, plain = (
        SimulatedReplica(GOOD, width).serve(200, concurrency, max_tokens=20, width=0)
        for width in ("auto", None)
    )
    assert auto == plain


def test_requests_of_width_zero_do_not_lower_the_value_of_time():
    replica = SimulatedReplica(GOOD)
    replica.serve(200)
    before = replica.cost_model.tokens_per_second
    replica.serve(0, concurrency=0)
    replica.serve(300, width=0)
    assert replica.cost_model.tokens_per_second == pytest.approx(before, rel=0.1)


def decoding(width):
    state = CacheState((0,), 8)
    return Step((1,), 9, state, state, True, width, SamplingParams(), draftable=width)


def test_requests_of_width_zero_do_not_count_against_a_drafter_that_lookup_keeps_idle():
    tuner, steps = WidthTuner(costs_of()), [decoding(4), *[decoding(0)] * 3]
    outcomes = (StepResult((1, 2, 3), 4, 11, 8), *[StepResult((1,), 0, 9, 8)] * 3)
    for _ in range(100):
        tuner.observe(steps, RoundResult(outcomes, 0.0, 0.15), 0.15)
    assert tuner.cost_model(steps).follow_prefill


def test_a_slow_grammar_does_not_make_passes_seem_slow():
    tuner, steps = WidthTuner(costs_of()), [decoding(0)]
    before = tuner.cost_model(steps)
    outcome = StepResult((1,), 0, 9, 8, grammar_seconds=0.1)
    tuner.observe(steps, RoundResult((outcome,), 0.0, 0.225), 0.225)
    assert tuner.cost_model(steps) == before


def test_a_request_s_width_is_a_ceiling():
    assert 1.5 < SimulatedReplica(GOOD).serve(100, width=1).tokens_per_step <= 2
    auto, plain = SimulatedReplica(0).serve(300, width=8), SimulatedReplica(0, None).serve(300)
    assert auto.speed > 0.95 * plain.speed


def distinct_experts(rows, sharing=0.8):
    """Each row chooses 8 of 32. With a `sharing` of 1, rows choose independently."""
    return 32 * (1 - 0.75 ** (rows**sharing))


def mixture_seconds(rows, active):
    return 0.1 + 0.005 * rows + 0.025 * active


def mixture_costs(sharing=0.8):
    active = tuple(distinct_experts(rows, sharing) for rows in EXPERT_ROWS)
    verify = Curve(EXPERT_ROWS, tuple(map(mixture_seconds, EXPERT_ROWS, active)))
    return replace(costs_of(), verify=verify, experts=ExpertCounts(active, 32))


def mixture(acceptance, width):
    replica, draw = SimulatedReplica(acceptance, width, mixture_costs()), random.Random(0)
    replica.verify_seconds, replica.expert_seconds = lambda rows: mixture_seconds(rows, 0), 0.025
    replica.active_experts = lambda rows: 8 + (distinct_experts(rows) - 8) * draw.uniform(0.7, 1.3)
    return replica


def test_among_experts_a_good_drafter_gets_past_the_dear_first_rows():
    auto, fixed = (settled_speed(mixture(0.85, width)) for width in ("auto", 9))
    assert auto > 0.93 * fixed


def test_among_experts_a_poor_drafter_is_no_loss_where_one_draft_is():
    auto, one, plain = (settled_speed(mixture(0.25, width)) for width in ("auto", 1, None))
    assert one < 0.92 * plain and auto > 0.97 * plain


def priced_after(tuner, rows, counts):
    """The cost of a pass by its rows, after passes of `rows` that used these many experts."""
    steps, outcome = [decoding(rows - 1)], StepResult((1,), rows - 1, 9, 8)
    for active in counts:
        seconds = mixture_seconds(rows, active)
        tuner.observe(steps, RoundResult((outcome,), 0.0, seconds, active_experts=active), seconds)
    return tuner.cost_model(steps).costs.verify.at


def test_the_experts_of_real_passes_reprice_rows_that_were_never_tried():
    tuner, true = WidthTuner(mixture_costs(sharing=1.0)), distinct_experts(4, sharing=0.5)
    before = priced_after(tuner, 4, [])
    after = priced_after(tuner, 4, [true] * 200)
    assert after(4) == pytest.approx(mixture_seconds(4, true), rel=0.02)
    assert after(1) == pytest.approx(before(1), rel=0.05)
    assert after(8) < 0.9 * before(8)


def test_a_pass_that_happens_to_use_few_experts_does_not_make_its_rows_seem_free():
    tuner = WidthTuner(mixture_costs())
    before = priced_after(tuner, 1, [8] * 100)
    assert before(2) == pytest.approx(mixture_seconds(2, distinct_experts(2)), rel=0.02)
    after = priced_after(tuner, 2, [8])
    assert after(2) - after(1) > 0.85 * (before(2) - before(1))
