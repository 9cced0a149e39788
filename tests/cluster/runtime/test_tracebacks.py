"""A bug in an actor gives clients one line, and the server's log a traceback."""

import asyncio
import pickle
from dataclasses import replace

import pytest

from tests.support.coordinator import make_coordinator, make_request
from tests.support.fake_ranks import FakeRanks
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.engine import start_engine
from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_cluster.runtime.actors import log_traceback
from truedraft_cluster.scheduler.coordinator import RoundLoop
from truedraft_workers.protocol.rank_config import Limits

REQUEST = make_request("broken", [1], 1)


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
    unseeded = replace(REQUEST.sampling, temperature=1.0, seed=None)
    with start_engine(EngineOptions(model)) as engine:
        for broken, start, frame in [
            (None, "the coordinator failed: AttributeError", "in _sequence_of"),
            (replace(REQUEST, sampling=unseeded), "rank 0 failed: TypeError", "in verify"),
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
    coordinator.send([REQUEST])
    log_traceback(pickle.loads(pickle.dumps(loop.receive())))
    assert "in faulty_code" in caplog.text
    assert caplog.messages[-1] == "| KeyError: 'x'"
