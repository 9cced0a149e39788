"""Chunks of prefill are sized by time. Every second here is on a fake clock."""

import math
import random
from dataclasses import replace
from typing import NamedTuple

import pytest

from tests.support.coordinator import make_coordinator, make_request, run_requests
from tests.support.fake_ranks import FakeRanks, plain_tokens
from tests.support.scripted import RANK
from truedraft_cluster.protocol.engine import ReplicaInfo
from truedraft_cluster.scheduler.prefill_pacer import LEAST_ROWS
from truedraft_workers.protocol.cost_model import Curve, PassCosts
from truedraft_workers.protocol.plan import RoundResult, StepResult
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.worker.warmup import ROWS


def dense(step_seconds, row_seconds):
    return lambda rows: max(step_seconds, row_seconds * rows)


def experts(least, most, row_seconds):
    return lambda rows: most - (most - least) * 0.8 ** (rows - 1) + row_seconds * rows


MODELS = {
    "bf16": (dense(0.13, 0.011), 1e-6),
    "4 bits": (dense(0.05, 0.004), 1e-6),
    "long context": (dense(0.05, 0.004), 3e-6),
    "experts": (experts(0.03, 0.1, 0.002), 5e-7),
}
"""The seconds of a pass by its rows, and of a row's attention to one position."""


class Round(NamedTuple):
    prefilled: int
    streams: int
    seconds: float


class TimedReplica:
    """All drafts are verified and wrong. The warm-up misjudges by `error` and `key_error`."""

    def __init__(self, pass_seconds, key_seconds=0.0, error=1.0, key_error=1.0, width=0, **options):
        self.pass_seconds, self.key_seconds, self.slowdown = pass_seconds, key_seconds, lambda: 1.0
        self.now, self.rounds = 0.0, []
        limits = Limits(32768, 64, width, options.pop("chunk", 512), 4096)
        self.coordinator = make_coordinator(
            self, limits, has_drafter=False, clock=lambda: self.now, **options
        )
        curve = Curve(ROWS, tuple(error * pass_seconds(rows) for rows in ROWS))
        rank = replace(RANK, rough_costs=PassCosts(curve, None, 0.0, key_error * key_seconds))
        self.coordinator.describe(ReplicaInfo("lookup", width, 1, "none", 1, 1, 64, (), rank))

    def run(self, plan):
        spans = [(each.target.length, each.end + each.width) for each in plan.steps]
        seconds = self.pass_seconds(sum(end - start for start, end in spans))
        seconds += self.key_seconds * sum(end**2 - start**2 for start, end in spans) / 2
        seconds *= self.slowdown()
        self.now += seconds
        chunks = [step.end - step.target.length for step in plan.steps if not step.decodes]
        self.rounds.append(Round(sum(chunks), len(spans) - len(chunks), seconds))
        results = (StepResult((7,) * each.samples, each.width, each.end, 0) for each in plan.steps)
        return RoundResult(tuple(results), 0.0, seconds)

    def stream(self, count=1):
        self.coordinator.send(
            make_request(f"stream {index}", [index, 1], 20000, trace=False)
            for index in range(count)
        )
        while not (self.rounds and self.rounds[-1].streams == count):
            self.coordinator.run_round()
        return self

    def prefill(self, *prompts):
        """Returns the rounds that prefill the prompts."""
        first = len(self.rounds)
        left = {f"{first} {index}": prompt for index, prompt in enumerate(prompts)}
        self.coordinator.send(make_request(*each, 1, trace=False) for each in left.items())
        while left:
            for update in self.coordinator.run_round():
                assert not update.error
                left.pop(update.request_id, None)
        return self.rounds[first:]


def longest(rounds):
    return max(each.seconds for each in rounds)


def mean_seconds(rounds):
    return sum(each.seconds for each in rounds) / len(rounds)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("streams", "width"), [(1, 0), (16, 0), (4, 5)])
def test_rounds_beside_streams_take_half_a_second_from_the_first_on(model, streams, width):
    rounds = TimedReplica(*MODELS[model], width=width).stream(streams).prefill([2] * 4000)
    assert all(each.streams == streams for each in rounds)
    assert longest(rounds) < 0.6 and mean_seconds(rounds) > 0.4


def test_many_prompts_share_one_round_s_time():
    rounds = TimedReplica(*MODELS["bf16"]).stream().prefill(*([n] * 30 for n in range(2, 40)))
    assert longest(rounds) < 0.6 and mean_seconds(rounds) > 0.4


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("error", "key_error"), [(0.6, 0), (1, 0), (1, 100), (5, 1)])
def test_a_wrong_warm_up_and_a_noisy_host_leave_no_gap_of_a_second(model, error, key_error):
    replica, draw = TimedReplica(*MODELS[model], error, key_error).stream(), random.Random(0)
    replica.slowdown = lambda: draw.uniform(0.8, 1.2)
    rounds = replica.prefill([2] * 4000) + replica.prefill([3] * 1000)
    assert longest(rounds) < 1 and mean_seconds(rounds[10:]) > 0.38


def test_a_cache_hit_deep_in_a_prompt_gets_a_small_chunk_at_once():
    replica = TimedReplica(*MODELS["4 bits"], key_error=0)
    replica.prefill([2] * 16000)
    deep, shallow = (replica.stream().prefill([2] * 16500), replica.prefill([3] * 500))
    assert longest(deep + shallow) < 0.7
    assert shallow[0].prefilled > 2 * deep[0].prefilled


def test_chunks_shrink_at_once_on_a_slower_host_and_recover_from_a_stall():
    replica = TimedReplica(*MODELS["bf16"]).stream()
    replica.slowdown = lambda: 1.9
    assert longest(replica.prefill([2] * 300)[1:]) < 0.6
    factors = iter([1000.0])
    replica.slowdown = lambda: next(factors, 1.0)
    assert mean_seconds(replica.prefill([3] * 1000)[8:]) > 0.42


@pytest.mark.parametrize(("step_seconds", "most_seconds"), [(0.45, 0.7), (0.7, 1), (5, 7)])
def test_a_model_whose_step_is_near_the_aim_or_over_it_still_prefills(step_seconds, most_seconds):
    rounds = TimedReplica(dense(step_seconds, step_seconds / 12)).stream().prefill([2] * 400)
    assert longest(rounds) < most_seconds
    assert 400 / len(rounds) > 12


def test_where_every_row_costs_a_pass_the_least_chunk_goes_through():
    rounds = TimedReplica(dense(1, 1)).stream().prefill([2] * 5 * LEAST_ROWS)
    assert [each.prefilled for each in rounds] == [LEAST_ROWS] * 5


@pytest.mark.parametrize("chunk", [5, 512])
def test_alone_a_fast_model_gets_the_whole_chunk_that_the_flag_allows(chunk):
    rounds = TimedReplica(*MODELS["experts"], chunk=chunk).prefill([2] * 4 * chunk)
    assert [each.prefilled for each in rounds] == [chunk] * 4


def test_alone_a_slow_model_s_rounds_take_a_few_seconds():
    rounds = TimedReplica(*MODELS["bf16"]).prefill([2] * 8000)
    assert longest(rounds) < 5.1 and mean_seconds(rounds) > 3.5


def test_alone_a_large_mixture_gets_enough_rows_to_repay_reading_its_experts():
    rounds = TimedReplica(experts(0.3, 3, 0.02)).prefill([2] * 8000)
    assert 8000 / len(rounds) > 350


@pytest.mark.parametrize(("timeout", "row_seconds"), [(2, 0.011), (300, 2)])
def test_rounds_stay_far_from_the_watchdog_s_limit(timeout, row_seconds):
    replica = TimedReplica(dense(0.1, row_seconds), step_timeout_seconds=timeout)
    assert longest(replica.prefill([2] * 1000)) < 0.3 * timeout


@pytest.mark.parametrize("seconds", [0.0, 0.01, 1e6])
def test_any_timings_give_the_same_tokens(seconds):
    limits, ticks = Limits(256, 4, 2, 64, 24), random.Random(0)
    coordinator = make_coordinator(
        FakeRanks(limits), limits, has_drafter=True, clock=lambda: math.exp(9 * ticks.random())
    )
    coordinator.pace(PassCosts(Curve((1, 2), (seconds, 2 * seconds)), None, 0.0, 0.0))
    requests = [make_request(name, [name] * (1 + 37 * name), 30) for name in range(6)]
    outputs = run_requests(coordinator, requests)
    assert [output.token_ids for output in outputs] == list(map(plain_tokens, requests))
