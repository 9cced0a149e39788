"""One replica on Ray: the life cycle of its actors, and the front door's handle to it."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from truedraft_cluster.placement.arrangement import choose_transport
from truedraft_cluster.placement.planner import ReplicaSpec
from truedraft_cluster.protocol.engine import EngineRequest, ReplicaInfo, ReplicaLostError, Update
from truedraft_cluster.runtime.actors import (
    NODE_LABEL,
    RayStore,
    log_traceback,
    loss_of,
    result_of,
    spawn,
)
from truedraft_cluster.runtime.coordinator_actor import CoordinatorActor
from truedraft_cluster.runtime.host_agent import AgentClient
from truedraft_cluster.runtime.janitor import SHARED_MEMORY
from truedraft_cluster.runtime.waiting import START_SECONDS, CancelScope
from truedraft_cluster.runtime.watchdog import Watchdog, WatchedActor
from truedraft_workers.protocol.rank_config import Group, RankInfo, Topology
from truedraft_workers.utils.startup import Progress, SetupError
from truedraft_workers.worker.actor import ProgressByLabel, RankActor


class RayReplica:
    """A `Replica` on Ray. One task at a time may call `receive`. After a loss, all calls fail."""

    def __init__(self, coordinator: WatchedActor, watchdog: Watchdog, info: ReplicaInfo) -> None:
        self._name = coordinator.name
        self._actor = coordinator.actor
        self._watchdog = watchdog
        self._receiving: Future[Any] | None = None
        self.info = info

    async def send(self, arrivals: Sequence[EngineRequest], cancelled: Sequence[str]) -> None:
        await self._result(self._call("send", list(arrivals), list(cancelled)))

    async def receive(self) -> list[Update]:
        # The call outlives a cancelled wait, so that the updates in its answer are not lost.
        self._receiving = self._receiving or self._call("receive")
        updates: list[Update] = await self._result(self._receiving)
        self._receiving = None
        return updates

    async def metrics(self) -> bytes:
        text: bytes = await self._result(self._call("metrics"))
        return text

    def close(self) -> None:
        """Drops Ray's objects, which must not be used once Ray has stopped."""
        self._actor = self._receiving = None

    def _call(self, method: str, *arguments: object) -> Future[Any]:
        actor = self._actor
        self._watchdog.scope.check()
        future: Future[Any] = getattr(actor, method).remote(*arguments).future()
        return future

    async def _result(self, call: Future[Any]) -> Any:
        await self._wait_for(call)
        self._watchdog.scope.check()
        result = loss_of(self._name, error) if (error := call.exception()) else call.result()
        if not isinstance(result, ReplicaLostError):
            return result
        self._watchdog.lose(result)
        log_traceback(result)
        raise result

    async def _wait_for(self, call: Future[Any]) -> None:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object = None) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(woken.set)

        self._watchdog.listeners.add(wake)
        try:
            call.add_done_callback(wake)
            self._watchdog.scope.check()
            await woken.wait()
        finally:
            self._watchdog.listeners.discard(wake)


class ReplicaActors:
    """A replica's coordinator and ranks, for one thread at a time. `kill` must always follow."""

    def __init__(self, spec: ReplicaSpec, agents: list[AgentClient], name: str) -> None:
        self._spec = spec
        self._agents = agents
        self._rank_agents = [agents[host] for host in spec.rank_hosts]
        self._name = name
        self._placement_group: Any = None
        self._actors: list[WatchedActor] = []
        self._watchdog: Watchdog | None = None
        self._replica: RayReplica | None = None

    def start(self, scope: CancelScope, ray_scope: CancelScope) -> None:
        cpus = self._reserve(scope)
        self._spawn("the coordinator", CoordinatorActor, rank=0, cpus=0)
        for rank, count in enumerate(cpus):
            self._spawn(f"rank {rank}", RankActor, rank, count)
        coordinator, *ranks = self._actors
        self._watchdog = Watchdog(coordinator, ranks, self._spec.options.cluster, ray_scope)
        self._scope = CancelScope(scope, self._watchdog.scope)

    def load(self, tokenizer_json: Any, progress: Progress) -> tuple[Group, list[RankInfo]]:
        """Loads the ranks. `tokenizer_json` is a reference into Ray's object store."""
        spec, (coordinator, *ranks) = self._spec, self._actors
        group = self._group(coordinator)
        loads = [
            rank.actor.load.remote(spec.rank_spec(index, group), tokenizer_json).future()
            for index, rank in enumerate(ranks)
        ]
        prepared = coordinator.actor.prepare.remote(
            {rank.name: rank.actor for rank in ranks},
            spec.limits,
            tokenizer_json,
            spec.target.generation.eos_token_ids,
            **spec.coordinator_flags,
        ).future()
        infos = _wait_for_ranks(ranks, loads, progress, self._scope)
        self._await_coordinator(prepared)
        return group, infos

    def open(self, info: ReplicaInfo) -> RayReplica:
        assert self._watchdog
        coordinator = self._actors[0]
        self._await_coordinator(coordinator.actor.describe.remote(info).future())
        self._replica = RayReplica(coordinator, self._watchdog, info)
        return self._replica

    def flush(self) -> list[Future[None]]:
        """Has a replica that keeps prefixes on disk end its rounds and write what is left."""
        if not (self._replica and self._spec.options.cache_dir):
            return []
        return [self._actors[0].actor.stop.remote().future()]

    def detach(self, reason: str) -> None:
        """Fails the replica's calls and stops its watchdog. It works even if Ray is gone."""
        if self._watchdog:
            self._watchdog.stop(reason)
        if self._replica:
            self._replica.close()

    def kill(self, reason: str) -> list[Future[None]]:
        """Returns a future for each host, and does not wait for them, since one may be cut off."""
        self.detach(reason)
        actors, self._actors = self._actors, []
        kills = [
            agent.kill([each.process for each in actors if each.agent is agent and each.process])
            for agent in self._agents
        ]
        for each in actors:
            ray.kill(each.actor)
        if self._placement_group:
            remove_placement_group(self._placement_group)
            self._placement_group = None
        return kills

    def _reserve(self, scope: CancelScope) -> list[int]:
        """Reserves a bundle for each rank on its planned host, and returns each rank's CPUs."""
        cpus = [0 if cores.shared else len(cores.ids) for cores in self._spec.rank_cores]
        needed: Counter[AgentClient] = Counter()
        for agent, count in zip(self._rank_agents, cpus, strict=True):
            needed[agent] += count
        if short := [agent for agent in needed if needed[agent] > agent.node.cpus]:
            raise SetupError(
                f"the ranks need {needed[short[0]]} CPUs on {short[0].name}, where Ray has "
                f"{short[0].node.cpus:g}; lower --threads, or start Ray there with more"
            )
        self._placement_group = placement_group(
            # A bundle cannot be empty.
            [{"CPU": count} if count else {"memory": 1} for count in cpus],
            bundle_label_selector=[{NODE_LABEL: agent.node.id} for agent in self._rank_agents],
        )
        ready = self._placement_group.ready().future()
        if not scope.wait([ready], START_SECONDS) or ready.exception():
            hosts = ", ".join(agent.name for agent in needed)
            raise SetupError(f"Ray did not grant the ranks' CPUs on {hosts}; another job has them?")
        return cpus

    def _spawn(self, name: str, actor_class: type, rank: int, cpus: int) -> None:
        bundle = PlacementGroupSchedulingStrategy(self._placement_group, rank)
        actor = spawn(actor_class, num_cpus=cpus, scheduling_strategy=bundle)
        self._actors.append(WatchedActor(name, actor, self._rank_agents[rank]))

    def _group(self, coordinator: WatchedActor) -> Group:
        node_ids = [agent.node.id for agent in self._rank_agents]
        transport = choose_transport(self._spec.options.transport, node_ids)
        folder: Path = SHARED_MEMORY if transport == "shm" else self._agents[0].node.folder
        topology = None
        if len(self._agents) > 1:
            addresses = tuple(agent.node.address for agent in self._agents)
            topology = Topology(self._spec.rank_hosts, addresses, RayStore(coordinator.actor))
        return Group(len(node_ids), transport, str(folder / self._name), topology)

    def _await_coordinator(self, call: Future[None]) -> None:
        self._scope.wait([call])
        result_of(self._actors[0].name, call)


def _wait_for_ranks(
    ranks: Sequence[WatchedActor],
    loads: Sequence[Future[Any]],
    progress: Progress,
    scope: CancelScope,
) -> list[RankInfo]:
    """Raises at the first failure, since the other ranks would wait for that one for ever."""
    summed = _SummedProgress(len(ranks), progress)
    polls = [rank.actor.next_progress.remote().future() for rank in ranks]
    loading = set(loads)
    while loading:
        done = scope.wait([*loading, *polls])
        loading -= done
        for index, rank in enumerate(ranks):
            if loads[index] in done:
                result_of(rank.name, loads[index], f"{rank.name}: " if rank.agent.suffix else "")
            if polls[index] in done:
                summed.update(index, result_of(rank.name, polls[index]))
                polls[index] = rank.actor.next_progress.remote().future()
    # A rank's last report may have come too late for its poll.
    for index, rank in enumerate(ranks):
        scope.wait([last := rank.actor.progress.remote().future()])
        summed.update(index, result_of(rank.name, last))
    return [load.result() for load in loads]


class _SummedProgress:
    """Reports each label's progress summed over the ranks."""

    def __init__(self, ranks: int, progress: Progress) -> None:
        self._reports: list[ProgressByLabel] = [{} for _ in range(ranks)]
        self._progress = progress

    def update(self, index: int, latest: ProgressByLabel) -> None:
        before, self._reports[index] = self._reports[index], latest
        for label, share in latest.items():
            if share != before.get(label):
                shares = [report[label] for report in self._reports if label in report]
                done, total = map(sum, zip(*shares, strict=True))
                self._progress(label, done, total)
