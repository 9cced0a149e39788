"""The hosts that replicas run on, and who stands in for one that is lost.

One host, reached through its scout.

Checks that a host would compute what the server's own does.
"""

import logging
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import ray

from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.drafters import with_drafter_chosen
from truedraft_cluster.placement.machine import Host
from truedraft_cluster.placement.planner import ReplicaSpec
from truedraft_cluster.runtime.actors import NODE_LABEL, answer_of, spawn
from truedraft_cluster.runtime.cluster import Cluster
from truedraft_cluster.runtime.head import RayNode
from truedraft_cluster.runtime.host_agent import (
    SCOUT_THREADS,
    Checkpoints,
    HostAgent,
    Survey,
    hash_checkpoints,
    open_checkpoints,
    software,
)
from truedraft_cluster.runtime.waiting import START_SECONDS, Alarm, in_thread
from truedraft_workers.config.checkpoint import Checkpoint
from truedraft_workers.loader.fingerprint import difference
from truedraft_workers.utils.host import ProcessId
from truedraft_workers.utils.startup import Progress, SetupError, no_progress

_POLL_SECONDS = 0.5


class Site:
    """The only host of a private cluster, where this process is the scout."""

    suffix = ""
    """What follows the name of a process here."""

    def __init__(self, node: RayNode) -> None:
        self.node = node
        self.name = f"host {node.address}"
        self._scout: Any = self._new_scout()
        self._dismissed: set[ProcessId] = set()
        self._lock = threading.Lock()

    def call(self, method: str, *arguments: object) -> Future[Any]:
        return in_thread(getattr(self._scout, method), *arguments)

    def ask(
        self, alarm: Alarm, method: str, *arguments: object, progress: Progress = no_progress
    ) -> Any:
        """Waits for as long as the scout shows life, since a download can take hours."""
        call = self.call(method, *arguments)
        while not alarm.wait([call], _POLL_SECONDS):
            poll = self.call("take_progress")
            if not alarm.wait([poll], START_SECONDS):
                raise SetupError(f"{self.name} stopped answering")
            for label, (done, total) in answer_of(self.name, poll).items():
                progress(f"{label}{self.suffix}", done, total)
        return answer_of(self.name, call, prefix=f"{self.name}: ")

    def dismiss(self, victims: list[ProcessId]) -> Future[None]:
        """They are remembered until `clear`, because the host may be out of reach for now."""
        with self._lock:
            self._dismissed.update(victims)
        return self.call("end", victims)

    def clear(self, alarm: Alarm, prefix: str | None = None) -> None:
        """Waits until the dismissed are gone, and removes the meeting files with that prefix."""
        with self._lock:
            victims = list(self._dismissed)
        self.ask(alarm, "end", victims)
        if prefix:
            self.ask(alarm, "remove_meetings", prefix)
        with self._lock:
            self._dismissed.difference_update(victims)

    def _new_scout(self) -> Any:
        return HostAgent(self.node.folder, ray.get_runtime_context().get_job_id())


class RemoteSite(Site):
    """A node of a shared cluster. Even the server's own may be in another container."""

    def __init__(self, node: RayNode) -> None:
        super().__init__(node)
        self.suffix = f" on {node.address}"
        self._process: ProcessId | None = None
        self._greeting: Future[ProcessId] | None = None
        self._silent_seconds = 0.0

    def call(self, method: str, *arguments: object) -> Future[Any]:
        future: Future[Any] = getattr(self._scout, method).remote(*arguments).future()
        return future

    def answers(self, alarm: Alarm) -> bool:
        """Waits only a moment, for one caller at a time. Replaces a scout that died or froze.

        Raises `SetupError` if one could not even start.
        """
        self._greeting = greeting = self._greeting or self.call("identify")
        if alarm.wait([greeting], _POLL_SECONDS):
            self._greeting, self._silent_seconds = None, 0.0
            if not greeting.exception():
                self._process = greeting.result()
                return True
            had_started = self._process is not None
            self._replace_scout()
            if not had_started:
                answer_of(f"the scout{self.suffix}", greeting)
        else:
            self._silent_seconds += _POLL_SECONDS
            if self._silent_seconds > START_SECONDS:
                self._replace_scout()
        return False

    def _replace_scout(self) -> None:
        ray.kill(self._scout)
        self._scout = self._new_scout()
        if self._process:
            self.dismiss([self._process])
        self._process, self._greeting, self._silent_seconds = None, None, 0.0

    def _new_scout(self) -> Any:
        return spawn(
            HostAgent,
            self.node.folder,
            ray.get_runtime_context().get_job_id(),
            num_cpus=0,
            max_concurrency=SCOUT_THREADS,
            label_selector={NODE_LABEL: self.node.id},
        )


@dataclass(frozen=True)
class Report:
    host: Host
    boot_id: str


def _survey(site: Site, alarm: Alarm) -> Survey:
    found: Survey = site.ask(alarm, "survey")
    for what, ours in software().items():
        if (theirs := found.software.get(what)) != ours:
            raise SetupError(f"{site.name} has {what} {theirs}, and the server's host {ours}")
    return found


def report(site: Site, found: Survey, checkpoints: Checkpoints) -> Report:
    return Report(Host(site.node.id, site.node.address, found.machine, *checkpoints), found.boot_id)


def pinned(options: EngineOptions, own: Checkpoints) -> EngineOptions:
    """Names the commits that the server holds, since a branch may move before a host joins.

    It names the drafter too, since only some hosts' copies may have an MTP head.
    """
    target, draft = own
    options = with_drafter_chosen(options, draft)
    draft_revision = _commit(draft) if draft else None
    return replace(options, revision=_commit(target), draft_revision=draft_revision)


def _commit(checkpoint: Checkpoint) -> str | None:
    cached = f"models--{checkpoint.name.replace('/', '--')}"
    return checkpoint.folder.name if checkpoint.folder.parts[-3:-2] == (cached,) else None


def check_same(host: Host, own: Host) -> None:
    if bool(host.draft) != bool(own.draft):
        raise SetupError(
            f"host {host.address} holds another {host.target.name} than the server started with: "
            "only one of them has an MTP head"
        )
    for theirs, ours in ((host.target, own.target), (host.draft, own.draft)):
        if theirs and ours and (how := difference(theirs.digests, ours.digests)):
            raise SetupError(
                f"host {host.address} holds another {theirs.name} than the server started with: "
                + how
            )


_LOOK_SECONDS = 0.3

logger = logging.getLogger(__name__)


class HostPool(Protocol):
    def place(self, replica_spec: ReplicaSpec, alarm: Alarm) -> tuple[ReplicaSpec, list[Site]]:
        """Waits until there are hosts for the blueprint, and moves it there."""


class OneHost:
    def __init__(self, cluster: Cluster) -> None:
        self._site = Site(cluster.node)

    def place(self, replica_spec: ReplicaSpec, alarm: Alarm) -> tuple[ReplicaSpec, list[Site]]:
        return replica_spec, [self._site]


@dataclass
class _Seat:
    """Where one of the planned hosts is now."""

    site: RemoteSite
    cores: set[int] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)


class SeveralHosts:
    def __init__(self, cluster: Cluster, options: EngineOptions) -> None:
        self._cluster = cluster
        self._options = options
        self._sites: dict[str, RemoteSite] = {}
        self._reports: dict[str, Report] = {}
        self._seats: dict[str, _Seat] = {}
        self._refusals: Counter[str] = Counter()
        self._choosing = threading.Lock()

    def muster(self, progress: Progress) -> list[Host]:
        """Waits for the hosts, which all download at once. The server's own comes first."""
        alarm = Alarm(self._cluster.alarm)
        try:
            return self._muster(alarm, progress)
        finally:
            alarm.ring(SetupError("the start was called off"))

    def seat(self, replica_specs: tuple[ReplicaSpec, ...]) -> tuple[ReplicaSpec, ...]:
        """Hosts that no replica uses are spares."""
        for replica_spec in replica_specs:
            for host, cores in _cores_by_host(replica_spec):
                self._seats.setdefault(host.id, _Seat(self._sites[host.id])).cores |= cores
        boot_ids = {node_id: self._reports[node_id].boot_id for node_id in self._seats}
        pins = Counter(
            (boot_ids[i], core) for i, seat in self._seats.items() for core in seat.cores
        )
        if max(pins.values()) == 1:
            return replica_specs
        logger.warning(
            "some hosts are on one machine and share its cores, which is slower; "
            "give each its own CPU set"
        )
        return tuple(
            replace(each, rank_cores=tuple(replace(c, shared=True) for c in each.rank_cores))
            for each in replica_specs
        )

    def place(self, replica_spec: ReplicaSpec, alarm: Alarm) -> tuple[ReplicaSpec, list[Site]]:
        sites, hosts = [], list(replica_spec.hosts)
        for index, planned in enumerate(replica_spec.hosts):
            seat = self._seats[planned.id]
            with alarm.holding(seat.lock):
                self._fill(seat, replica_spec, index, alarm)
                sites.append(seat.site)
                hosts[index] = self._reports[seat.site.node.id].host
        return _moved(replica_spec, hosts), list(sites)

    def _muster(self, alarm: Alarm, progress: Progress) -> list[Host]:
        opening = in_thread(
            lambda: hash_checkpoints(open_checkpoints(self._options, progress), progress)
        )
        wanted, reported = self._options.cluster.hosts or 1, None
        while len(nodes := self._nodes()) < wanted:
            if reported != len(nodes):
                logger.info("Waiting for hosts: %d of %d", reported := len(nodes), wanted)
            if opening.done():
                opening.result()
            alarm.sleep(_LOOK_SECONDS)
        own, *others = (self._site(node) for node in nodes[: self._options.cluster.hosts])

        def examine(site: RemoteSite) -> Host:
            checkpoints = alarm.results([opening])[0] if site is own else None
            return self._report(site, alarm, progress, checkpoints).host

        hosts: list[Host] = alarm.results([in_thread(examine, site) for site in (own, *others)])
        self._own = hosts[0]
        for host in hosts[1:]:
            check_same(host, self._own)
        self._options = pinned(self._options, opening.result())
        return hosts

    def _fill(self, seat: _Seat, replica_spec: ReplicaSpec, index: int, alarm: Alarm) -> None:
        """A host that is silent gets as long as a process would, before a spare is taken."""
        patience = time.monotonic() + self._options.cluster.heartbeat_timeout_seconds
        reported = False
        while True:
            nodes = self._nodes()
            listed = seat.site.node in nodes
            if listed and seat.site.answers(alarm):
                self._admit(seat.site, replica_spec, index, alarm)
                return
            if not listed or time.monotonic() > patience:
                with alarm.holding(self._choosing):
                    if self._take_spare(seat, nodes, replica_spec, index, alarm):
                        return
                if not reported:
                    logger.warning("waiting for %s to come back or be replaced", seat.site.name)
                reported = True
            alarm.sleep(_LOOK_SECONDS)

    def _take_spare(
        self, seat: _Seat, nodes: list[RayNode], replica_spec: ReplicaSpec, index: int, alarm: Alarm
    ) -> bool:
        seated = {each.site.node.id for each in self._seats.values()}
        for gone in self._sites.keys() - seated - {node.id for node in nodes}:
            del self._sites[gone]
            self._reports.pop(gone, None)
        spares = [node for node in nodes if node.id not in seated]
        for node in sorted(spares, key=lambda node: self._refusals[node.id]):
            try:
                if not (site := self._site(node)).answers(alarm):
                    continue
                self._report(site, alarm, no_progress)
                self._admit(site, replica_spec, index, alarm)
            except SetupError:
                self._refusals[node.id] += 1
                raise
            logger.info("Host %s takes the place of %s", node.address, seat.site.name)
            seat.site = site
            return True
        return False

    def _admit(self, site: RemoteSite, replica_spec: ReplicaSpec, index: int, alarm: Alarm) -> None:
        found = self._reports[site.node.id]
        check_same(found.host, self._own)
        hosts = list(replica_spec.hosts)
        hosts[index] = found.host
        _, cores = _cores_by_host(_moved(replica_spec, hosts))[index]
        # A scout that froze would still hold its claims.
        site.clear(alarm)
        site.ask(alarm, "claim", cores)

    def _report(
        self, site: Site, alarm: Alarm, progress: Progress, opened: Checkpoints | None = None
    ) -> Report:
        survey = _survey(site, alarm)
        opened = opened or site.ask(alarm, "open", self._options, progress=progress)
        self._reports[site.node.id] = report(site, survey, opened)
        return self._reports[site.node.id]

    def _nodes(self) -> list[RayNode]:
        own = self._cluster.node.id
        nodes = self._cluster.head.nodes().values()
        return sorted(nodes, key=lambda node: (node.id != own, node.address))

    def _site(self, node: RayNode) -> RemoteSite:
        if node.id not in self._sites:
            self._sites[node.id] = RemoteSite(node)
        return self._sites[node.id]


def _cores_by_host(replica_spec: ReplicaSpec) -> list[tuple[Host, set[int]]]:
    cores: dict[int, set[int]] = defaultdict(set)
    for host, rank in zip(replica_spec.rank_hosts, replica_spec.rank_cores, strict=True):
        cores[host].update(rank.ids)
    return [(host, cores[index]) for index, host in enumerate(replica_spec.hosts)]


def _moved(replica_spec: ReplicaSpec, hosts: list[Host]) -> ReplicaSpec:
    if tuple(hosts) == replica_spec.hosts:
        return replica_spec
    moved = replica_spec.moved(hosts)
    # Ranks that shared a machine's cores with another host's most likely still do.
    pairs = zip(moved.rank_cores, replica_spec.rank_cores, strict=True)
    cores = tuple(replace(new, shared=new.shared or old.shared) for new, old in pairs)
    return replace(moved, rank_cores=cores)
