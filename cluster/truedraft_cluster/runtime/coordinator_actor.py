"""The Ray actor around a coordinator.

Rank actors, as the coordinator sees them.
"""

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
from truedraft_cluster.runtime.actors import loss_of
from truedraft_cluster.scheduler.coordinator import Coordinator, RoundLoop
from truedraft_workers.protocol.plan import Plan, RoundResult
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.utils.host import ProcessId, this_process
from truedraft_workers.worker.actor import PeerLostError

_CAUSE_SECONDS = 0.5
"""Ranks that lose a peer may say so before Ray does."""


class RayRanks:
    def __init__(self, actors: Mapping[str, Any]) -> None:
        """By name, in the order of their indices."""
        self._actors = actors

    def run(self, plan: Plan) -> RoundResult:
        # Once for all ranks, and Ray passes bytes on without running its slower serializer.
        pickled_plan = pickle.dumps(plan)
        calls = {name: actor.run.remote(pickled_plan) for name, actor in self._actors.items()}
        try:
            # This returns at the first failure, while the other ranks may wait in a gather.
            result: RoundResult = pickle.loads(ray.get(list(calls.values()))[0])
        except RayError as error:
            raise _cause(calls) from error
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
                prepared.set_result(_first_refusal(dict(zip(self._actors, calls, strict=True))))
            except ReplicaLostError as loss:
                prepared.set_exception(loss)

        wait_from(0)
        return prepared


def _first_refusal(calls: Mapping[str, Future[str | None]]) -> str | None:
    """A rank that raised while compiling can still run rounds. One that died cannot."""
    for name, call in calls.items():
        if error := call.exception():
            loss = loss_of(name, error)
            if not isinstance(error, RayTaskError):
                raise loss
            return str(loss)
        if (refusal := call.result()) is not None:
            return refusal
    return None


def _cause(calls: Mapping[str, Any]) -> ReplicaLostError:
    """The failure that is not just the echo of another, if there is one."""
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


class _CountingCoordinator(Coordinator):
    rounds_begun = 0
    in_round = False

    def run_round(self) -> list[Update]:
        self.rounds_begun += 1
        self.in_round = True
        try:
            return super().run_round()
        finally:
            self.in_round = False


class CoordinatorActor:
    """Calls return a `ReplicaLostError`, because Ray would bury the message of a raised one."""

    THREADS: ClassVar = {"updates": 1, "liveness": 2, "board": 1}
    """Ray concurrency groups, for calls that wait or must not. The others run in order."""

    _coordinator: _CountingCoordinator

    def __init__(self) -> None:
        self._notes: dict[str, bytes] = {}
        self._serving = False

    def identify(self) -> ProcessId:
        return this_process()

    def prepare(
        self,
        rank_actors: Mapping[str, Any],
        limits: Limits,
        tokenizer_json: str,
        eos_token_ids: frozenset[int],
        has_drafter: bool,
        looks_up: bool,
        lockstep: bool,
        prefix_cache: bool,
    ) -> None:
        """Runs while the ranks load."""
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        ranks = RayRanks(rank_actors)
        tokenizer = Tokenizer.from_str(tokenizer_json)
        self._coordinator = _CountingCoordinator(
            ranks,
            limits,
            tokenizer,
            eos_token_ids,
            has_drafter,
            looks_up=looks_up,
            lockstep=lockstep,
            prefix_cache=prefix_cache,
        )
        self._loop = RoundLoop(self._coordinator)
        self._serving = True

    def describe(self, info: ReplicaInfo) -> None:
        self._coordinator.metrics.describe(info)
        if info.rank.costs:
            self._coordinator.adapt(info.rank.costs)

    def send(self, arrivals: list[EngineRequest], cancelled: list[str]) -> ReplicaLostError | None:
        self._coordinator.send(arrivals, cancelled)
        return self._loop.lost

    @ray.method(concurrency_group="updates")
    def receive(self) -> list[Update] | ReplicaLostError:
        return self._loop.receive()

    def metrics(self) -> bytes | ReplicaLostError:
        return self._loop.lost or self._coordinator.metrics.render()

    @ray.method(concurrency_group="liveness")
    def beat(self) -> int | None:
        """The number of the round that is under way."""
        busy = self._serving and self._coordinator.in_round
        return self._coordinator.rounds_begun if busy else None

    @ray.method(concurrency_group="liveness")
    def live(self) -> None:
        """Never returns, so that the call fails as soon as this process dies."""
        threading.Event().wait()

    @ray.method(concurrency_group="board")
    def post(self, key: str, value: bytes) -> None:
        self._notes[key] = value

    @ray.method(concurrency_group="board")
    def read(self, key: str) -> bytes | None:
        return self._notes.get(key)
