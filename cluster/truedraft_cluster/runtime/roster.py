"""The hosts that replicas run on, and who stands in for one that is lost."""

import logging
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Protocol

from truedraft_cluster.options import EngineOptions
from truedraft_cluster.placement.blueprint import Blueprint
from truedraft_cluster.placement.hosts import Host
from truedraft_cluster.runtime import vetting
from truedraft_cluster.runtime.cluster import Cluster
from truedraft_cluster.runtime.head import RayNode
from truedraft_cluster.runtime.scout import Checkpoints, hash_checkpoints, open_checkpoints
from truedraft_cluster.runtime.site import RemoteSite, Site
from truedraft_cluster.runtime.waiting import Alarm, in_thread
from truedraft_workers.errors import SetupError
from truedraft_workers.progress import Progress, no_progress

_LOOK_SECONDS = 0.3

logger = logging.getLogger(__name__)


class Roster(Protocol):
    def place(self, blueprint: Blueprint, alarm: Alarm) -> tuple[Blueprint, list[Site]]:
        """Waits until there are hosts for the blueprint, and moves it there."""


class OneHost:
    def __init__(self, cluster: Cluster) -> None:
        self._site = Site(cluster.node)

    def place(self, blueprint: Blueprint, alarm: Alarm) -> tuple[Blueprint, list[Site]]:
        return blueprint, [self._site]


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
        self._reports: dict[str, vetting.Report] = {}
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

    def seat(self, blueprints: tuple[Blueprint, ...]) -> tuple[Blueprint, ...]:
        """Hosts that no replica uses are spares."""
        for blueprint in blueprints:
            for host, cores in _cores_by_host(blueprint):
                self._seats.setdefault(host.id, _Seat(self._sites[host.id])).cores |= cores
        boot_ids = {node_id: self._reports[node_id].boot_id for node_id in self._seats}
        pins = Counter(
            (boot_ids[i], core) for i, seat in self._seats.items() for core in seat.cores
        )
        if max(pins.values()) == 1:
            return blueprints
        logger.warning(
            "some hosts are on one machine and share its cores, which is slower; "
            "give each its own CPU set"
        )
        return tuple(
            replace(each, rank_cores=tuple(replace(c, shared=True) for c in each.rank_cores))
            for each in blueprints
        )

    def place(self, blueprint: Blueprint, alarm: Alarm) -> tuple[Blueprint, list[Site]]:
        sites, hosts = [], list(blueprint.hosts)
        for index, planned in enumerate(blueprint.hosts):
            seat = self._seats[planned.id]
            with alarm.holding(seat.lock):
                self._fill(seat, blueprint, index, alarm)
                sites.append(seat.site)
                hosts[index] = self._reports[seat.site.node.id].host
        return _moved(blueprint, hosts), list(sites)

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
            vetting.check_same(host, self._own)
        self._options = vetting.pinned(self._options, opening.result())
        return hosts

    def _fill(self, seat: _Seat, blueprint: Blueprint, index: int, alarm: Alarm) -> None:
        """A host that is silent gets as long as a process would, before a spare is taken."""
        patience = time.monotonic() + self._options.cluster.heartbeat_timeout_seconds
        reported = False
        while True:
            nodes = self._nodes()
            listed = seat.site.node in nodes
            if listed and seat.site.answers(alarm):
                self._admit(seat.site, blueprint, index, alarm)
                return
            if not listed or time.monotonic() > patience:
                with alarm.holding(self._choosing):
                    if self._take_spare(seat, nodes, blueprint, index, alarm):
                        return
                if not reported:
                    logger.warning("waiting for %s to come back or be replaced", seat.site.name)
                reported = True
            alarm.sleep(_LOOK_SECONDS)

    def _take_spare(
        self, seat: _Seat, nodes: list[RayNode], blueprint: Blueprint, index: int, alarm: Alarm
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
                self._admit(site, blueprint, index, alarm)
            except SetupError:
                self._refusals[node.id] += 1
                raise
            logger.info("Host %s takes the place of %s", node.address, seat.site.name)
            seat.site = site
            return True
        return False

    def _admit(self, site: RemoteSite, blueprint: Blueprint, index: int, alarm: Alarm) -> None:
        found = self._reports[site.node.id]
        vetting.check_same(found.host, self._own)
        hosts = list(blueprint.hosts)
        hosts[index] = found.host
        _, cores = _cores_by_host(_moved(blueprint, hosts))[index]
        # A scout that froze would still hold its claims.
        site.clear(alarm)
        site.ask(alarm, "claim", cores)

    def _report(
        self, site: Site, alarm: Alarm, progress: Progress, opened: Checkpoints | None = None
    ) -> vetting.Report:
        survey = vetting.survey(site, alarm)
        opened = opened or site.ask(alarm, "open", self._options, progress=progress)
        self._reports[site.node.id] = vetting.report(site, survey, opened)
        return self._reports[site.node.id]

    def _nodes(self) -> list[RayNode]:
        own = self._cluster.node.id
        nodes = self._cluster.head.nodes().values()
        return sorted(nodes, key=lambda node: (node.id != own, node.address))

    def _site(self, node: RayNode) -> RemoteSite:
        if node.id not in self._sites:
            self._sites[node.id] = RemoteSite(node)
        return self._sites[node.id]


def _cores_by_host(blueprint: Blueprint) -> list[tuple[Host, set[int]]]:
    cores: dict[int, set[int]] = defaultdict(set)
    for host, rank in zip(blueprint.rank_hosts, blueprint.rank_cores, strict=True):
        cores[host].update(rank.ids)
    return [(host, cores[index]) for index, host in enumerate(blueprint.hosts)]


def _moved(blueprint: Blueprint, hosts: list[Host]) -> Blueprint:
    if tuple(hosts) == blueprint.hosts:
        return blueprint
    moved = blueprint.moved(hosts)
    # Ranks that shared a machine's cores with another host's most likely still do.
    pairs = zip(moved.rank_cores, blueprint.rank_cores, strict=True)
    cores = tuple(replace(new, shared=new.shared or old.shared) for new, old in pairs)
    return replace(moved, rank_cores=cores)
