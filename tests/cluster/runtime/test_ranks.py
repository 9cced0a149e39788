"""How the answers of several ranks about one grammar become one."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from ray.exceptions import RayActorError, RayTaskError

from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_cluster.runtime.coordinator_actor import RayRanks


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
