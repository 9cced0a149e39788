"""The hosts that replicas run on, and the spare that takes the place of a lost one."""

import logging
import threading
import time
from collections import Counter
from dataclasses import dataclass, field, replace

from truedraft_cluster.config import EngineOptions
from truedraft_cluster.placement.checkpoints import (
    check_same_checkpoints,
    hash_checkpoints,
    open_checkpoints,
    pin_revisions,
)
from truedraft_cluster.placement.machine import Host
from truedraft_cluster.placement.planner import ReplicaSpec
from truedraft_cluster.runtime.cluster import Cluster
from truedraft_cluster.runtime.head import RayNode
from truedraft_cluster.runtime.host_agent import AgentClient, RemoteAgentClient
from truedraft_cluster.runtime.waiting import CancelScope, in_thread
from truedraft_workers.utils.startup import Progress, SetupError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.3


class SingleHost:
    """Stands in for a `HostPool` on a private cluster, where no replica can move."""

    def __init__(self, cluster: Cluster) -> None:
        self._agent = AgentClient(cluster.node)

    def place(self, spec: ReplicaSpec, scope: CancelScope) -> tuple[ReplicaSpec, list[AgentClient]]:
        return spec, [self._agent]


@dataclass
class _Assignment:
    """The host that now has the ranks of a planned one. Replicas that shared it move together."""

    agent: RemoteAgentClient
    cores: set[int] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)


class HostPool:
    """The hosts of a shared cluster. Call `wait_for_hosts`, `assign`, and `place` at each start."""

    def __init__(self, cluster: Cluster, options: EngineOptions) -> None:
        self._cluster = cluster
        self._options = options
        self._agents: dict[str, RemoteAgentClient] = {}
        self._assignments: dict[str, _Assignment] = {}
        self._failures: Counter[str] = Counter()
        self._spares_lock = threading.Lock()

    def wait_for_hosts(self, progress: Progress) -> list[Host]:
        """All hosts download the checkpoints at once. The server's own comes first in the list."""
        scope = CancelScope(self._cluster.scope)
        try:
            return self._wait_for_hosts(scope, progress)
        finally:
            scope.cancel(SetupError("the start was called off"))

    def assign(self, specs: tuple[ReplicaSpec, ...]) -> tuple[ReplicaSpec, ...]:
        """Records which hosts the replicas use. The others are spares."""
        for spec in specs:
            for index, host in enumerate(spec.hosts):
                new = _Assignment(self._agents[host.id])
                self._assignments.setdefault(host.id, new).cores |= _cores_on(spec, index)
        pins = Counter(
            (each.agent.boot_id, core) for each in self._assignments.values() for core in each.cores
        )
        if max(pins.values()) == 1:
            return specs
        logger.warning(
            "some hosts are on one machine and share its cores, which is slower; "
            "give each its own CPU set"
        )
        return tuple(
            replace(spec, rank_cores=tuple(replace(c, shared=True) for c in spec.rank_cores))
            for spec in specs
        )

    def place(self, spec: ReplicaSpec, scope: CancelScope) -> tuple[ReplicaSpec, list[AgentClient]]:
        """Waits until the replica has all its hosts, and returns its spec as moved to them."""
        agents, hosts = [], list(spec.hosts)
        for index, planned in enumerate(spec.hosts):
            assignment = self._assignments[planned.id]
            with scope.holding(assignment.lock):
                self._acquire_host(assignment, spec, index, scope)
                agents.append(assignment.agent)
                hosts[index] = assignment.agent.host
        return _moved(spec, hosts), list(agents)

    def _wait_for_hosts(self, scope: CancelScope, progress: Progress) -> list[Host]:
        opening = in_thread(
            lambda: hash_checkpoints(open_checkpoints(self._options, progress), progress)
        )
        wanted, reported = self._options.cluster.hosts or 1, None
        while len(nodes := self._nodes()) < wanted:
            if reported != len(nodes):
                logger.info("Waiting for hosts: %d of %d", reported := len(nodes), wanted)
            if opening.done():
                opening.result()
            scope.sleep(_POLL_SECONDS)
        agents = [self._agent_on(node) for node in nodes[: self._options.cluster.hosts]]

        def inspect(agent: RemoteAgentClient) -> Host:
            opened = scope.results([opening])[0] if agent is agents[0] else None
            return agent.inspect(scope, self._options, progress, opened)

        hosts = scope.results([in_thread(inspect, agent) for agent in agents])
        self._own_host = hosts[0]
        for host in hosts[1:]:
            check_same_checkpoints(host, self._own_host)
        self._options = pin_revisions(self._options, opening.result())
        return hosts

    def _acquire_host(
        self, assignment: _Assignment, spec: ReplicaSpec, index: int, scope: CancelScope
    ) -> None:
        """A silent host gets the heartbeat timeout to answer, before a spare takes its place."""
        deadline = time.monotonic() + self._options.cluster.heartbeat_timeout_seconds
        agent, reported = assignment.agent, False
        while True:
            nodes = self._nodes()
            listed = agent.node in nodes
            if listed and agent.is_responsive(scope):
                self._admit(agent, spec, index, scope)
                return
            if not listed or time.monotonic() > deadline:
                with scope.holding(self._spares_lock):
                    if spare := self._find_spare(nodes, spec, index, scope):
                        logger.info("Host %s takes the place of %s", spare.node.address, agent.name)
                        assignment.agent = spare
                        return
                if not reported:
                    logger.warning("waiting for %s to come back or be replaced", agent.name)
                reported = True
            scope.sleep(_POLL_SECONDS)

    def _find_spare(
        self, nodes: list[RayNode], spec: ReplicaSpec, index: int, scope: CancelScope
    ) -> RemoteAgentClient | None:
        """A spare that is unfit fails this start, and is tried after the others in the next."""
        in_use = {each.agent.node.id for each in self._assignments.values()}
        for gone in self._agents.keys() - in_use - {node.id for node in nodes}:
            del self._agents[gone]
        spares = [node for node in nodes if node.id not in in_use]
        for node in sorted(spares, key=lambda node: self._failures[node.id]):
            try:
                if (agent := self._agent_on(node)).is_responsive(scope):
                    agent.inspect(scope, self._options)
                    self._admit(agent, spec, index, scope)
                    return agent
            except SetupError:
                self._failures[node.id] += 1
                raise
        return None

    def _admit(
        self, agent: RemoteAgentClient, spec: ReplicaSpec, index: int, scope: CancelScope
    ) -> None:
        """Checks that the host can stand at `spec.hosts[index]`, and locks the ranks' cores."""
        check_same_checkpoints(agent.host, self._own_host)
        hosts = list(spec.hosts)
        hosts[index] = agent.host
        cores = _cores_on(_moved(spec, hosts), index)
        # An earlier agent that froze would still hold its locks.
        agent.clean_up(scope)
        agent.call(scope, "lock_cores", cores)

    def _nodes(self) -> list[RayNode]:
        own = self._cluster.node.id
        nodes = self._cluster.head.nodes().values()
        return sorted(nodes, key=lambda node: (node.id != own, node.address))

    def _agent_on(self, node: RayNode) -> RemoteAgentClient:
        if node.id not in self._agents:
            self._agents[node.id] = RemoteAgentClient(node)
        return self._agents[node.id]


def _cores_on(spec: ReplicaSpec, index: int) -> set[int]:
    """The cores of the replica's ranks on `spec.hosts[index]`."""
    ranks = zip(spec.rank_hosts, spec.rank_cores, strict=True)
    return {core for host, cores in ranks if host == index for core in cores.ids}


def _moved(spec: ReplicaSpec, hosts: list[Host]) -> ReplicaSpec:
    if tuple(hosts) == spec.hosts:
        return spec
    moved = spec.moved(hosts)
    # Ranks that shared a machine's cores with another host's most likely still do.
    pairs = zip(moved.rank_cores, spec.rank_cores, strict=True)
    cores = tuple(replace(new, shared=new.shared or old.shared) for new, old in pairs)
    return replace(moved, rank_cores=cores)
