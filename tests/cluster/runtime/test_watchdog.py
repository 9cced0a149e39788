"""When a silence counts as a loss, tick by tick."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from truedraft_cluster.config import ClusterOptions
from truedraft_cluster.runtime import watchdog as watchdog_module
from truedraft_cluster.runtime.waiting import START_SECONDS, CancelScope
from truedraft_cluster.runtime.watchdog import Watchdog, WatchedActor
from truedraft_workers.utils.host import ProcessId


def answer(value):
    future = Future()
    future.set_result(value)
    return future


class Process:
    """An actor and its host."""

    suffix = ""

    def __init__(self, name, started=True):
        self.round, self.answers, self.working = None, True, False
        calls = {
            "identify": lambda: answer(ProcessId(1, 1)) if started else Future(),
            "beat": lambda: answer(self.round) if self.answers else Future(),
            "live": Future,
        }
        methods = {
            method: SimpleNamespace(remote=lambda call=call: SimpleNamespace(future=call))
            for method, call in calls.items()
        }
        self.watched = WatchedActor(name, SimpleNamespace(**methods), self)

    def submit(self, method, process):
        return Future() if self.working is None else answer(self.working)


@pytest.fixture
def replica(monkeypatch):
    """Ticks are a second long, and the test makes them."""
    monkeypatch.setattr(watchdog_module, "in_thread", lambda function: None)
    coordinator, rank = Process("the coordinator"), Process("rank 0")

    def until_lost(most, each_tick=lambda: None, rank=rank):
        options = ClusterOptions(step_timeout_seconds=200, heartbeat_timeout_seconds=10)
        watchdog = Watchdog(coordinator.watched, [rank.watched], options, CancelScope())
        for tick in range(1, most + 1):
            each_tick()
            if loss := watchdog.tick():
                return tick, str(loss)
        return None

    return SimpleNamespace(coordinator=coordinator, rank=rank, until_lost=until_lost)


@pytest.mark.parametrize("working", [False, None], ids=["frozen", "host silent too"])
def test_a_silent_process_is_lost_within_the_timeout(replica, working):
    assert replica.until_lost(1000) is None
    replica.rank.answers, replica.rank.working = False, working
    cause = "rank 0 froze: no heartbeat within --heartbeat-timeout (10 s)"
    assert replica.until_lost(1000) == (9, cause)


def test_a_silent_process_that_works_has_as_long_as_a_round(replica):
    replica.rank.answers, replica.rank.working = False, True
    assert replica.until_lost(1000) == (202, "rank 0 is stuck: it runs, but was silent for 200 s")


def test_a_process_gets_longer_to_start(replica):
    lost = replica.until_lost(1000, rank=Process("rank 0", started=False))
    assert lost == (START_SECONDS + 1, f"rank 0 did not start in {START_SECONDS} s")


@pytest.mark.parametrize(("rank_round", "culprit"), [(7, "rank 0"), (None, "the coordinator")])
def test_only_a_round_that_stays_the_same_is_late(replica, rank_round, culprit):
    def next_round():
        replica.coordinator.round = (replica.coordinator.round or 0) + 1

    assert replica.until_lost(1000, next_round) is None
    replica.rank.round = rank_round
    ticks, cause = replica.until_lost(1000)
    assert 200 <= ticks <= 203
    assert cause == f"{culprit} did not end a round within --step-timeout (200 s)"
