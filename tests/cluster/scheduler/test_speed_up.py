"""The estimated speed-up, against plain decoding of the same requests on a simulated clock."""

import pytest

from tests.support.coordinator import make_coordinator, make_request, metric, run_requests
from tests.support.fake_ranks import FakeRanks
from tests.support.grid import grid
from tests.support.simulated import SimulatedReplica, costs_of, draft_seconds, verify_seconds
from truedraft_cluster.scheduler.metrics import PlainDecoding
from truedraft_workers.protocol.cost_model import Curve, PassCosts
from truedraft_workers.protocol.plan import CacheState, RoundResult, Step, StepResult
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams

WORK = ("decode", "prefill")


def seconds(replica, side, works=WORK):
    return sum(metric(replica, f"spec_{side}_seconds_total", work=work) for work in works)


def estimate(replica, works=WORK):
    return seconds(replica, "plain", works) / seconds(replica, "spent", works)


def closed_loop_speed(replica, concurrency, prompt_tokens):
    """Over twelve requests for each in flight."""
    while metric(replica, "generation_tokens_total") < 12 * 60 * concurrency:
        replica.serve(1, concurrency, prompt_tokens, max_tokens=60)
    return metric(replica, "generation_tokens_total") / replica.now


def real_speed_up(replica, concurrency=1, prompt_tokens=40):
    plain = SimulatedReplica(0, width=None)
    plain.verify_seconds = replica.verify_seconds
    speeds = [closed_loop_speed(each, concurrency, prompt_tokens) for each in (replica, plain)]
    return speeds[0] / speeds[1]


# A load is the number of requests in flight, and the tokens of each prompt.
CASES = {"width": [3, 8, "auto"], "acceptance": [0.1, 0.8], "load": [(1, 8), (1, 400), (4, 40)]}


@pytest.mark.parametrize("cell", grid(CASES, {}))
def test_it_is_what_a_plain_replica_shows(cell):
    replica = SimulatedReplica(cell["acceptance"], cell["width"])
    real = real_speed_up(replica, *cell["load"])
    assert estimate(replica) == pytest.approx(real, rel=0.04)
    assert seconds(replica, "spent") == pytest.approx(replica.now)


def test_it_shows_a_loss_although_drafts_are_accepted():
    replica = SimulatedReplica(0.6, width=8)
    replica.serve(60, concurrency=16)
    assert metric(replica, "spec_accept_length") > 2 and estimate(replica) < 0.7


def test_prompts_are_kept_apart_from_decoding():
    replica = SimulatedReplica(0.8, width=4)
    replica.serve(100, prompt_tokens=400)
    assert (
        estimate(replica, ["prefill"]) < 1 < estimate(replica) < 2 < estimate(replica, ["decode"])
    )


def test_a_machine_that_has_slowed_since_the_start_does_not_mislead_it():
    replica = SimulatedReplica(0.8, width=8)
    replica.verify_seconds = lambda rows: 3 * verify_seconds(rows)
    replica.draft_seconds = lambda rows: 3 * draft_seconds(rows)
    real = real_speed_up(replica)
    assert estimate(replica) == pytest.approx(real, rel=0.04)


def test_a_stall_in_the_start_ups_plain_pass_does_not_mislead_it():
    stalled = costs_of(lambda rows: verify_seconds(rows) + (rows == 1))
    replica = SimulatedReplica(0.8, width=3, measured=stalled)
    real = real_speed_up(replica)
    assert estimate(replica) == pytest.approx(real, rel=0.04)


def test_a_plain_replica_shows_one_and_leaves_out_rounds_with_drafts():
    limits = Limits(128, sequences=1, width=0, prefill_tokens=32, pages=8, request_width=3)
    coordinator = make_coordinator(FakeRanks(limits), limits, has_drafter=True)
    run_requests(coordinator, [make_request("a", [1, 2], 9)])
    spent = seconds(coordinator, "spent", ["decode"])
    run_requests(coordinator, [make_request("b", [1, 2], 9, width=3)])
    assert metric(coordinator, "spec_accepted_drafts_total") == 6
    assert seconds(coordinator, "spent", ["decode"]) == spent and estimate(coordinator) == 1


def plain_seconds(verified_in, *, context=1, masks=0.0, curve=(1.0, 1.0)):
    """For a pass of four rows that gave four tokens."""
    costs = PassCosts(Curve((1, 4), curve), None, key_seconds=0.001, row_key_seconds=0.001)
    step = Step((0,), context, CacheState((), context - 1), None, True, 3, SamplingParams())
    outcome = StepResult((1, 2, 3, 4), 3, context + 3, 0, grammar_seconds=masks)
    result = RoundResult((outcome,), 0.5, verified_in)
    return PlainDecoding(costs).seconds([step], result, control_seconds=0.1, gained=3)


def test_each_plain_round_pays_for_control_and_for_one_rows_attention():
    assert plain_seconds(1 + 4, context=1000) == pytest.approx(4 * (1 + 1 + 0.1))


def test_masks_are_not_counted_as_saved():
    assert plain_seconds(1 + 8, masks=8) == pytest.approx(plain_seconds(1) + 8)


def test_rows_never_cost_more_than_in_proportion():
    assert plain_seconds(4, curve=(1.0, 40.0)) == pytest.approx(4 * 1.1)
