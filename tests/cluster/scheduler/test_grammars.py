"""Waiting for grammars, releasing them, and throttling slow ones on a fake clock."""

import threading
from collections import Counter
from dataclasses import replace

import pytest

from tests.support.coordinator import Output, make_coordinator, make_request, metric
from tests.support.fake_ranks import FakeRanks, plain_tokens
from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_cluster.scheduler.grammar_throttle import (
    GRAMMAR_SHARE,
    GrammarThrottle,
    charge_round,
)
from truedraft_workers.protocol.plan import StepResult
from truedraft_workers.protocol.rank_config import Limits

LIMITS = Limits(context_length=4096, sequences=16, width=4, prefill_tokens=64, pages=1024)
CONSTRAINED = make_request("constrained", [1], 9, grammar="any")
FREE = make_request("free", [2], 9)


@pytest.fixture
def ranks():
    ranks = FakeRanks(LIMITS)
    ranks.holds_grammars = True
    return ranks


@pytest.fixture
def coordinator(ranks):
    return make_coordinator(ranks, LIMITS, has_drafter=True)


def rounds(coordinator, count):
    return Output([update for _ in range(count) for update in coordinator.run_round()])


def test_others_run_while_a_grammar_compiles_and_the_loop_sleeps(ranks, coordinator):
    coordinator.send([CONSTRAINED, FREE])
    assert rounds(coordinator, 5).token_ids == plain_tokens(FREE)
    assert metric(coordinator, "queued_requests") == 1
    assert not coordinator.idle

    sleeper = threading.Thread(target=coordinator.wait_for_work, daemon=True)
    sleeper.start()
    sleeper.join(0.05)
    assert sleeper.is_alive()
    ((key, compiled),) = ranks.grammars.items()
    compiled.set_result(None)
    sleeper.join()
    assert rounds(coordinator, 5).token_ids == plain_tokens(CONSTRAINED)
    assert {plan.steps[0].grammar for plan in ranks.plans[3:6]} == {key}
    assert coordinator.idle and ranks.grammars == {}


@pytest.mark.parametrize(
    ("resolve", "cause"),
    [
        (lambda call: call.set_result("too large"), "too large"),
        (lambda call: call.set_exception(MemoryError()), "could not be prepared: MemoryError()"),
    ],
)
def test_a_grammar_that_fails_ends_its_request_alone(ranks, coordinator, resolve, cause):
    coordinator.send([CONSTRAINED, FREE])
    resolve(*ranks.grammars.values())
    failed, *others = rounds(coordinator, 5).updates
    assert failed.request_id == CONSTRAINED.id and cause in failed.error
    assert Output(others).token_ids == plain_tokens(FREE)
    assert coordinator.idle and ranks.grammars == {}


def test_a_rank_that_dies_while_compiling_loses_the_replica(ranks, coordinator):
    coordinator.send([CONSTRAINED])
    (compiled,) = ranks.grammars.values()
    compiled.set_exception(ReplicaLostError("rank 1 died"))
    with pytest.raises(ReplicaLostError, match="rank 1 died"):
        coordinator.run_round()


def test_a_grammar_cancelled_while_compiling_is_released_once_it_is_there(ranks, coordinator):
    coordinator.send([CONSTRAINED], [CONSTRAINED.id])
    assert rounds(coordinator, 1).finish.reason == "abort"
    coordinator.send([CONSTRAINED, FREE])
    assert rounds(coordinator, 5).token_ids == plain_tokens(FREE)
    (_, stale), (key, fresh) = ranks.grammars.items()
    stale.set_result("of no interest")
    fresh.set_result(None)
    output = rounds(coordinator, 1)
    assert list(ranks.grammars) == [key]
    output.updates += rounds(coordinator, 5).updates
    assert (output.token_ids, output.error) == (plain_tokens(CONSTRAINED), None)


class TimedRanks(FakeRanks):
    """A request's seed is the microseconds that each of its masks takes."""

    def __init__(self, pass_seconds):
        super().__init__(LIMITS, lambda context, sampling: 0)
        self.mask_seconds = lambda step: step.sampling.seed / 1e6
        self.pass_seconds = pass_seconds
        self.now = self.grammar_seconds = 0.0
        self.coordinator = make_coordinator(self, LIMITS, has_drafter=False, clock=lambda: self.now)

    def run(self, plan):
        result = super().run(plan)
        seconds = sum(step.grammar_seconds for step in result.steps)
        self.grammar_seconds += seconds
        self.now += self.pass_seconds + seconds
        return result

    def serve(self, count, *requests):
        """The tokens that each request gets in so many rounds."""
        self.coordinator.send(requests)
        self.grammar_seconds = 0.0
        tokens = Counter()
        for update in rounds(self.coordinator, count).updates:
            tokens[update.request_id] += len(update.token_ids)
        return tokens


def masking(name, microseconds):
    return make_request(name, [1], 4000, seed=microseconds, grammar="any")


STREAM = replace(FREE, max_tokens=4000, width=0)


@pytest.mark.parametrize("slow_requests", [1, 8])
def test_slow_grammars_take_a_bounded_share_of_the_others_time_and_still_advance(slow_requests):
    ranks = TimedRanks(pass_seconds=0.02)
    ranks.serve(5, STREAM, *(masking(name, 20_000) for name in range(slow_requests)))
    tokens = ranks.serve(400)
    assert tokens.pop(STREAM.id) == 400
    assert ranks.grammar_seconds == pytest.approx(GRAMMAR_SHARE * 400 * 0.02, rel=0.25)
    assert len(tokens) == slow_requests and min(tokens.values()) >= 40 // slow_requests - 1
    assert not any(step.width for plan in ranks.plans[5:] for step in plan.steps)


@pytest.mark.parametrize("pass_seconds", [0.0005, 0.1])
def test_a_usual_grammar_is_never_held_back(pass_seconds):
    ranks = TimedRanks(pass_seconds)
    ranks.right_drafts = lambda step: 0
    assert ranks.serve(100, STREAM, masking("usual", 100))["usual"] == 100
    assert {plan.steps[1].width for plan in ranks.plans[1:]} == {LIMITS.width}


def test_a_slow_grammar_alone_runs_every_round_and_owes_nothing_for_it():
    ranks = TimedRanks(pass_seconds=0.02)
    assert ranks.serve(200, masking("slow", 20_000))["slow"] == 1 + 199 * (LIMITS.width + 1)
    assert ranks.serve(30, STREAM)["slow"] >= 2


def test_a_grammar_that_turns_quick_gets_its_drafts_back():
    ranks = TimedRanks(pass_seconds=0.02)
    ranks.serve(50, STREAM, masking("slow", 20_000))
    ranks.mask_seconds = lambda step: 0.0001
    ranks.serve(50)
    assert ranks.serve(10)["slow"] == 10 * (LIMITS.width + 1)


PASS_SECONDS = 0.02


def loses_drafts(mask_seconds, masks, alone):
    """Whether it ever loses drafts, in rounds that each yield one token."""
    throttle = GrammarThrottle()
    seconds = masks * mask_seconds
    ran = {
        throttle: StepResult((1,), masks - 1, 0, 0, grammar_seconds=seconds, grammar_masks=masks)
    }
    if not alone:
        ran[GrammarThrottle()] = StepResult((1,), 0, 0, 0)
    for _ in range(100):
        charge_round([throttle], ran, PASS_SECONDS + seconds)
        if throttle.undrafted_steps or throttle.is_paused:
            return True
    return False


@pytest.mark.parametrize("alone", [False, True])
def test_usual_masks_for_many_wrong_drafts_are_free(alone):
    assert not loses_drafts(0.0005, 32, alone)


def test_slow_masks_cost_drafts_only_where_others_wait():
    assert loses_drafts(0.02, 5, alone=False)
    assert not loses_drafts(0.02, 5, alone=True)


def test_a_request_alone_may_not_keep_the_next_arrival_waiting_for_long():
    assert loses_drafts(0.02, 32, alone=True)
