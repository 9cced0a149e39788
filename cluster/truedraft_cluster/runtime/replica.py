"""A coordinator actor, as the front door sees it.

The processes of one replica, from their start to their end.

Waits for ranks that are loading.
"""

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
    RayBoard,
    answer_of,
    log_traceback,
    loss_of,
    spawn,
)
from truedraft_cluster.runtime.coordinator_actor import CoordinatorActor
from truedraft_cluster.runtime.host_pool import Site
from truedraft_cluster.runtime.janitor import SHARED_MEMORY
from truedraft_cluster.runtime.waiting import START_SECONDS, Alarm
from truedraft_cluster.runtime.watchdog import Watch, Watched
from truedraft_workers.protocol.rank_config import Group, RankInfo, Spread
from truedraft_workers.utils.startup import Progress, SetupError
from truedraft_workers.worker.actor import ProgressByLabel, RankActor


class RayReplica:
    """A `Replica`. One task at a time may call `receive`. A loss ends all calls, for good."""

    def __init__(self, coordinator: Watched, watch: Watch, info: ReplicaInfo) -> None:
        self._name = coordinator.name
        self._actor = coordinator.actor
        self._watch = watch
        self._receiving: Future[Any] | None = None
        self.info = info

    async def send(self, arrivals: Sequence[EngineRequest], cancelled: Sequence[str]) -> None:
        await self._answer(self._call("send", list(arrivals), list(cancelled)))

    async def receive(self) -> list[Update]:
        # The call outlives a cancelled wait, so that the updates in its answer are not lost.
        self._receiving = self._receiving or self._call("receive")
        updates: list[Update] = await self._answer(self._receiving)
        self._receiving = None
        return updates

    async def metrics(self) -> bytes:
        text: bytes = await self._answer(self._call("metrics"))
        return text

    def close(self) -> None:
        """Lets go of Ray's objects, which must not be used once Ray has stopped."""
        self._actor = self._receiving = None

    def _call(self, method: str, *arguments: object) -> Future[Any]:
        actor = self._actor
        self._watch.alarm.check()
        future: Future[Any] = getattr(actor, method).remote(*arguments).future()
        return future

    async def _answer(self, call: Future[Any]) -> Any:
        await self._answer_or_loss(call)
        self._watch.alarm.check()
        answer = loss_of(self._name, error) if (error := call.exception()) else call.result()
        if not isinstance(answer, ReplicaLostError):
            return answer
        self._watch.lose(answer)
        log_traceback(answer)
        raise answer

    async def _answer_or_loss(self, call: Future[Any]) -> None:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object = None) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(woken.set)

        self._watch.listeners.add(wake)
        try:
            call.add_done_callback(wake)
            self._watch.alarm.check()
            await woken.wait()
        finally:
            self._watch.listeners.discard(wake)


def wait_for_ranks(
    ranks: Sequence[Watched], loads: Sequence[Future[Any]], progress: Progress, alarm: Alarm
) -> list[RankInfo]:
    """Raises at the first failure, since the other ranks would wait for that one for ever."""
    meter = _Meter(len(ranks), progress)
    polls = [rank.actor.next_progress.remote().future() for rank in ranks]
    loading = set(loads)
    while loading:
        done = alarm.wait([*loading, *polls])
        loading -= done
        for index, rank in enumerate(ranks):
            if loads[index] in done:
                answer_of(rank.name, loads[index], f"{rank.name}: " if rank.site.suffix else "")
            if polls[index] in done:
                meter.update(index, answer_of(rank.name, polls[index]))
                polls[index] = rank.actor.next_progress.remote().future()
    # A rank's last report may have come too late for its poll.
    for index, rank in enumerate(ranks):
        alarm.wait([last := rank.actor.progress.remote().future()])
        meter.update(index, answer_of(rank.name, last))
    return [load.result() for load in loads]


class _Meter:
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


class ReplicaActors:
    """One thread at a time may use it. `end` must follow, however far it got."""

    def __init__(self, replica_spec: ReplicaSpec, sites: list[Site], name: str) -> None:
        self.replica_spec = replica_spec
        self._sites = sites
        self._rank_sites = [sites[host] for host in replica_spec.rank_hosts]
        self._name = name
        self._reservation: Any = None
        self._members: list[Watched] = []
        self._watch: Watch | None = None
        self._replica: RayReplica | None = None

    def start(self, cancel: Alarm, ray_loss: Alarm) -> None:
        cpus = self._reserve(cancel)
        self._spawn("the coordinator", CoordinatorActor, rank=0, cpus=0)
        for rank, count in enumerate(cpus):
            self._spawn(f"rank {rank}", RankActor, rank, count)
        coordinator, *ranks = self._members
        self._watch = Watch(coordinator, ranks, self.replica_spec.options.cluster, ray_loss)
        self._alarm = Alarm(cancel, self._watch.alarm)

    def load(self, tokenizer_json: Any, progress: Progress) -> tuple[Group, list[RankInfo]]:
        """The tokenizer is in Ray's object store."""
        replica_spec, (coordinator, *ranks) = self.replica_spec, self._members
        group = self._group(coordinator)
        loads = [
            rank.actor.load.remote(replica_spec.rank_spec(index, group), tokenizer_json).future()
            for index, rank in enumerate(ranks)
        ]
        prepared = coordinator.actor.prepare.remote(
            {rank.name: rank.actor for rank in ranks},
            replica_spec.limits,
            tokenizer_json,
            replica_spec.target.generation.eos_token_ids,
            has_drafter=replica_spec.draft is not None,
            looks_up=replica_spec.options.looks_up,
            lockstep=replica_spec.lockstep,
            prefix_cache=replica_spec.options.prefix_cache,
        ).future()
        infos = wait_for_ranks(ranks, loads, progress, self._alarm)
        self._await_coordinator(prepared)
        return group, infos

    def open(self, info: ReplicaInfo) -> RayReplica:
        assert self._watch
        coordinator = self._members[0]
        self._await_coordinator(coordinator.actor.describe.remote(info).future())
        self._replica = RayReplica(coordinator, self._watch, info)
        return self._replica

    def let_go(self, reason: str) -> None:
        """Makes no call to Ray, which may be gone."""
        if self._watch:
            self._watch.stop(reason)
        if self._replica:
            self._replica.close()

    def end(self, reason: str) -> list[Future[None]]:
        """Does not wait for hosts, which may be cut off. Their answers are in the futures."""
        self.let_go(reason)
        members, self._members = self._members, []
        endings = [
            site.dismiss([each.process for each in members if each.site is site and each.process])
            for site in self._sites
        ]
        for each in members:
            ray.kill(each.actor)
        if self._reservation:
            remove_placement_group(self._reservation)
            self._reservation = None
        return endings

    def _reserve(self, cancel: Alarm) -> list[int]:
        """A bundle for each rank, on the host that was planned for it. Gives their CPUs."""
        cpus = [0 if cores.shared else len(cores.ids) for cores in self.replica_spec.rank_cores]
        needed: Counter[Site] = Counter()
        for site, count in zip(self._rank_sites, cpus, strict=True):
            needed[site] += count
        if short := [site for site in needed if needed[site] > site.node.cpus]:
            raise SetupError(
                f"the ranks need {needed[short[0]]} CPUs on {short[0].name}, where Ray has "
                f"{short[0].node.cpus:g}; lower --threads, or start Ray there with more"
            )
        self._reservation = placement_group(
            # A bundle cannot be empty.
            [{"CPU": count} if count else {"memory": 1} for count in cpus],
            bundle_label_selector=[{NODE_LABEL: site.node.id} for site in self._rank_sites],
        )
        ready = self._reservation.ready().future()
        if not cancel.wait([ready], START_SECONDS) or ready.exception():
            hosts = ", ".join(site.name for site in needed)
            raise SetupError(f"Ray did not grant the ranks' CPUs on {hosts}; another job has them?")
        return cpus

    def _spawn(self, name: str, actor_class: type, rank: int, cpus: int) -> None:
        bundle = PlacementGroupSchedulingStrategy(self._reservation, rank)
        actor = spawn(actor_class, num_cpus=cpus, scheduling_strategy=bundle)
        self._members.append(Watched(name, actor, self._rank_sites[rank]))

    def _group(self, coordinator: Watched) -> Group:
        node_ids = [site.node.id for site in self._rank_sites]
        transport = choose_transport(self.replica_spec.options.transport, node_ids)
        folder: Path = SHARED_MEMORY if transport == "shm" else self._sites[0].node.folder
        spread = None
        if len(self._sites) > 1:
            addresses = tuple(site.node.address for site in self._sites)
            spread = Spread(self.replica_spec.rank_hosts, addresses, RayBoard(coordinator.actor))
        return Group(len(node_ids), transport, str(folder / self._name), spread)

    def _await_coordinator(self, call: Future[None]) -> None:
        self._alarm.wait([call])
        answer_of(self._members[0].name, call)
