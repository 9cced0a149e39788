import threading
from dataclasses import replace

import pytest

from tests.support.coordinator import make_coordinator, make_request, run_requests
from tests.support.fake_ranks import FakeRanks, plain_tokens
from truedraft_cluster.protocol.engine import PrefillProgress, ReplicaLostError, Update
from truedraft_cluster.scheduler.coordinator import RoundLoop
from truedraft_workers.protocol.rank_config import Limits

LIMITS = Limits(context_length=64, sequences=4, width=0, prefill_tokens=32, pages=16)


@pytest.fixture
def ranks():
    return FakeRanks(LIMITS)


@pytest.fixture
def coordinator(ranks):
    return make_coordinator(ranks, LIMITS, has_drafter=False)


def test_arrivals_and_cancellations_are_taken_while_a_round_runs(ranks, coordinator):
    running, resume = threading.Event(), threading.Event()
    ranks.during_round = lambda: (running.set(), resume.wait())
    loop = RoundLoop(coordinator)
    coordinator.send([make_request("first", [1], 10)])
    running.wait()
    second = make_request("second", [2], 10)
    coordinator.send([second], ["first"])
    resume.set()

    aborted, *updates = loop.receive()
    assert (aborted.request_id, aborted.finish.reason) == ("first", "abort")
    while not (updates and updates[-1].finish):
        updates += loop.receive()
    assert {update.request_id for update in updates} == {"second"}
    assert sum((update.token_ids for update in updates), ()) == plain_tokens(second)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (ReplicaLostError("rank 1 died"), "rank 1 died"),
        (KeyError("x"), "the coordinator failed: KeyError('x')"),
    ],
)
def test_a_failed_round_is_reported_after_the_updates_before_it(ranks, coordinator, error, cause):
    def fail_third_round():
        if len(ranks.plans) == 3:
            raise error

    ranks.during_round = fail_third_round
    loop = RoundLoop(coordinator)
    coordinator.send([make_request("a", [1], 10)])
    updates = []
    while isinstance(answer := loop.receive(), list):
        updates += answer
    assert len(updates) == 2
    assert isinstance(answer, ReplicaLostError)
    assert str(answer) == cause
    assert loop.round is None


def test_only_a_round_that_is_under_way_has_a_number(ranks, coordinator):
    loop, numbers = RoundLoop(coordinator), []
    ranks.during_round = lambda: numbers.append(loop.round)
    assert loop.round is None
    coordinator.send([make_request("a", [1], 3)])
    while not loop.receive()[-1].finish:
        pass
    assert (numbers, loop.round) == ([1, 2, 3], None)
    loop.stop("the test is over")


def test_the_first_cause_of_a_loss_is_kept(coordinator):
    loop = RoundLoop(coordinator)
    loop.stop("rank 1 died")
    loop.stop("rank 0 failed")
    assert str(loop.receive()) == "rank 1 died"


def test_progress_is_reported_only_on_request_and_counts_cached_tokens():
    limits = replace(LIMITS, context_length=256)
    coordinator = make_coordinator(FakeRanks(limits), limits, has_drafter=False)
    (silent,) = run_requests(coordinator, [make_request("a", range(50), 2)])
    assert all(update.token_ids and not update.prefill for update in silent.updates)

    request = make_request("b", range(120), 2, progress=True)
    (output,) = run_requests(coordinator, [request])
    reports = [Update("b", prefill=PrefillProgress(done, 48, 120)) for done in (80, 112)]
    assert output.updates[:2] == reports
    assert [update.token_ids for update in output.updates[2:]] == list(zip(plain_tokens(request)))
