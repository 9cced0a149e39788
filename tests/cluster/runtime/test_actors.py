"""How actors' answers and failures reach clients, as one line, and the log, with a traceback."""

import asyncio
import pickle
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest
from ray.exceptions import RayActorError, RayTaskError

from tests.support.coordinator import make_coordinator, make_request
from tests.support.fake_ranks import FakeRanks
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.engine import start_engine
from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_cluster.runtime.actors import log_traceback
from truedraft_cluster.runtime.coordinator_actor import RayRanks
from truedraft_cluster.scheduler.coordinator import RoundLoop
from truedraft_workers.protocol.rank_config import Limits

BROKEN = make_request("broken", [1], 1)


async def cause_after(replica, request):
    """Sends what the front door never would, and meets the failure twice."""
    with pytest.raises(ReplicaLostError) as first:
        await replica.send([request], [])
        await replica.receive()
    with pytest.raises(ReplicaLostError) as second:
        await replica.send([request], [])
    assert str(first.value) == str(second.value)
    return str(first.value)


@pytest.mark.full
def test_an_exception_in_an_actor_is_logged_once_with_its_traceback(model, caplog):
    unseeded = replace(BROKEN.sampling, temperature=1.0, seed=None)
    with start_engine(EngineOptions(model)) as engine:
        for broken, start, frame in [
            (None, "the coordinator failed: AttributeError", "in _sequence_of"),
            (replace(BROKEN, sampling=unseeded), "rank 0 failed: TypeError", "in verify"),
        ]:
            caplog.clear()
            replica = asyncio.run(engine.rebuild(0)) if broken else engine.replicas[0]
            cause = asyncio.run(cause_after(replica, broken))
            assert cause.startswith(start)
            assert "\n" not in cause and frame not in cause
            assert sum(message.endswith(frame) for message in caplog.messages) == 1
            assert all(message.isprintable() for message in caplog.messages)


def test_an_exception_in_a_round_keeps_its_traceback_between_processes(caplog):
    def faulty_code():
        raise KeyError("x")

    limits = Limits(context_length=64, sequences=4, width=0, prefill_tokens=32, pages=16)
    ranks = FakeRanks(limits)
    ranks.during_round = faulty_code
    coordinator = make_coordinator(ranks, limits, has_drafter=False)
    loop = RoundLoop(coordinator)
    coordinator.send([BROKEN])
    log_traceback(pickle.loads(pickle.dumps(loop.receive())))
    assert "in faulty_code" in caplog.text
    assert caplog.messages[-1] == "| KeyError: 'x'"


def preparing():
    """The future over two ranks, and each one's own."""
    calls = [Future(), Future()]

    def actor(call):
        method = SimpleNamespace(remote=lambda *arguments: SimpleNamespace(future=lambda: call))
        return SimpleNamespace(prepare_grammar=method)

    ranks = RayRanks({f"rank {index}": actor(call) for index, call in enumerate(calls)})
    return ranks.prepare_grammar("key", "grammar"), calls


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("answer", [None, "too large"])
def test_a_grammar_is_settled_only_when_every_rank_has_answered(first, answer):
    prepared, calls = preparing()
    calls[first].set_result(answer)
    assert not prepared.done()
    calls[1 - first].set_result(None)
    assert prepared.result(0) == answer


def test_a_rank_that_raises_fails_the_grammar_and_one_that_dies_loses_the_replica():
    prepared, calls = preparing()
    calls[0].set_result(None)
    calls[1].set_exception(RayTaskError("prepare_grammar", "", MemoryError("no room")))
    assert prepared.result(0) == "rank 1 failed: MemoryError: no room"

    prepared, calls = preparing()
    calls[0].set_result(None)
    calls[1].set_exception(RayActorError())
    with pytest.raises(ReplicaLostError, match="rank 1 died"):
        prepared.result(0)
