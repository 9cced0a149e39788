"""The Ray actor around a coordinator, and the coordinator's calls to its rank actors."""

import pickle
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, ClassVar

import prometheus_client
import ray
from ray.exceptions import RayError, RayTaskError
from tokenizers import Tokenizer

from truedraft_cluster.protocol.engine import EngineRequest, ReplicaInfo, ReplicaLostError, Update
from truedraft_cluster.runtime.actors import StoreActor, loss_of
from truedraft_cluster.scheduler.coordinator import Coordinator, RoundLoop
from truedraft_workers.protocol.plan import Plan, RoundResult
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.utils.host import ProcessId, this_process
from truedraft_workers.worker.actor import PeerLostError

_CAUSE_SECONDS = 0.5
"""How long to wait for all errors, since a rank may report a dead peer before Ray does."""


class RayRanks:
    def __init__(self, actors: Mapping[str, Any]) -> None:
        """The actors are keyed by name, in rank order."""
        self._actors = actors

    def run(self, plan: Plan) -> RoundResult:
        # The plan is pickled once for all ranks, and bytes skip Ray's slower serializer.
        pickled_plan = pickle.dumps(plan)
        calls = {name: actor.run.remote(pickled_plan) for name, actor in self._actors.items()}
        try:
            # This returns at the first failure, while the other ranks may wait in a gather.
            result: RoundResult = pickle.loads(ray.get(list(calls.values()))[0])
        except RayError as error:
            raise _root_cause(calls) from error
        return result

    def prepare_grammar(
        self, key: str, grammar: str, emitted: tuple[int, ...] = ()
    ) -> Future[str | None]:
        calls = [
            actor.prepare_grammar.remote(key, grammar, emitted).future()
            for actor in self._actors.values()
        ]
        prepared: Future[str | None] = Future()

        def wait_from(index: int, _: object = None) -> None:
            if index < len(calls):
                calls[index].add_done_callback(partial(wait_from, index + 1))
                return
            try:
                prepared.set_result(_first_error(dict(zip(self._actors, calls, strict=True))))
            except ReplicaLostError as loss:
                prepared.set_exception(loss)

        wait_from(0)
        return prepared


def _first_error(calls: Mapping[str, Future[str | None]]) -> str | None:
    """A rank that raised while compiling can still run rounds. One that died cannot."""
    for name, call in calls.items():
        if error := call.exception():
            loss = loss_of(name, error)
            if not isinstance(error, RayTaskError):
                raise loss
            return str(loss)
        if (message := call.result()) is not None:
            return message
    return None


def _root_cause(calls: Mapping[str, Any]) -> ReplicaLostError:
    """The root cause of a failed round. A rank that only lost its peer is blamed last."""
    ended, _ = ray.wait(list(calls.values()), num_returns=len(calls), timeout=_CAUSE_SECONDS)
    errors = {}
    for name, call in calls.items():
        try:
            if call in ended:
                ray.get(call)
        except RayError as error:
            errors[name] = error
    name = min(errors, key=lambda name: isinstance(errors[name], PeerLostError))
    return loss_of(name, errors[name])


class CoordinatorActor(StoreActor):
    """It is also the replica's rendezvous store, so that old addresses end with their group.

    Calls return a `ReplicaLostError`, because Ray would bury the message of a raised one.
    """

    THREADS: ClassVar = {**StoreActor.THREADS, "updates": 1, "liveness": 2}
    """Ray concurrency groups, for calls that block or must not wait. The others run in order."""

    def __init__(self) -> None:
        super().__init__()
        self._serving = False

    def identify(self) -> ProcessId:
        return this_process()

    def prepare(
        self,
        rank_actors: Mapping[str, Any],
        limits: Limits,
        tokenizer_json: str,
        eos_token_ids: frozenset[int],
        **flags: Any,
    ) -> None:
        """Runs while the ranks load."""
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        ranks = RayRanks(rank_actors)
        tokenizer = Tokenizer.from_str(tokenizer_json)
        self._coordinator = Coordinator(ranks, limits, tokenizer, eos_token_ids, **flags)
        self._loop = RoundLoop(self._coordinator)
        self._serving = True

    def describe(self, info: ReplicaInfo) -> None:
        self._coordinator.describe(info)

    def send(self, arrivals: list[EngineRequest], cancelled: list[str]) -> ReplicaLostError | None:
        self._coordinator.send(arrivals, cancelled)
        return self._loop.lost

    @ray.method(concurrency_group="updates")
    def receive(self) -> list[Update] | ReplicaLostError:
        return self._loop.receive()

    def metrics(self) -> bytes | ReplicaLostError:
        return self._loop.lost or self._coordinator.metrics.render()

    def stop(self) -> None:
        """Returns once the round under way has ended, and prefixes are on disk."""
        self._loop.stop("the engine has stopped")

    @ray.method(concurrency_group="liveness")
    def beat(self) -> int | None:
        """The heartbeat. Returns the number of the round that is under way, if any."""
        return self._loop.round if self._serving else None

    @ray.method(concurrency_group="liveness")
    def live(self) -> None:
        """Never returns, so that the call fails as soon as this process dies."""
        threading.Event().wait()
