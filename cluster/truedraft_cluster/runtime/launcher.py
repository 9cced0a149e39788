"""Starts the replicas on Ray, and rebuilds one that is lost. Each start has its own thread."""

import asyncio
import logging
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from pathlib import Path

import ray
from ray.exceptions import RayError

from truedraft_cluster.placement.planner import ReplicaSpec, numerics_hint
from truedraft_cluster.protocol.engine import Replica, ReplicaInfo, ReplicaLostError
from truedraft_cluster.runtime.cluster import Cluster
from truedraft_cluster.runtime.host_pool import HostPool, SingleHost
from truedraft_cluster.runtime.replica import ReplicaActors
from truedraft_cluster.runtime.waiting import CancelScope, deferred_signals, in_thread
from truedraft_workers.loader.tokenizer import read_tokenizer
from truedraft_workers.ops import kernel_sets
from truedraft_workers.protocol.rank_config import Group, RankInfo
from truedraft_workers.utils.startup import Progress, SetupError, no_progress

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 5
_FLUSH_SECONDS = 10
_POLL_SECONDS = 0.25


@dataclass
class _Slot:
    name: str
    spec: ReplicaSpec
    actors: ReplicaActors | None = None
    has_started: bool = False
    scope: CancelScope = field(default_factory=CancelScope)
    """The scope of the latest start, which a newer start cancels."""
    lock: threading.Lock = field(default_factory=threading.Lock)


class Launcher:
    def __init__(
        self,
        cluster: Cluster,
        hosts: HostPool | SingleHost,
        specs: Sequence[ReplicaSpec],
        folder: Path,
    ) -> None:
        self._cluster = cluster
        self._hosts = hosts
        self._slots = [_Slot(f"{cluster.name}-{n}", each) for n, each in enumerate(specs)]
        self._closing = CancelScope(cluster.scope)
        self._fingerprint: str | None = None
        self._warnings: set[str] = set()
        self._kernel_sets: set[str] = set()
        self._lock = threading.Lock()
        self._folder = folder
        self._tokenizer_json: Future[object] = Future()

    def start(self, progress: Progress, meanwhile: Callable[[], object]) -> tuple[Replica, ...]:
        """Loads all replicas at once, and reports the progress of the first.

        It calls `meanwhile` once the ranks have all that they need from this process.
        """
        first, *others = self._slots
        starts = [self._begin(first, progress), *(self._begin(s, no_progress) for s in others)]
        if self._tokenizer_json in self._closing.wait([self._tokenizer_json, *starts]):
            meanwhile()
        replicas = tuple(self._closing.results(starts))
        for note in filter(None, map(kernel_sets.unproven, sorted(self._kernel_sets))):
            logger.warning("%s", note)
        return replicas

    async def rebuild(self, index: int) -> Replica:
        """Replaces a replica with a new one. Raises `ReplicaLostError` if Ray itself is gone."""
        self._closing.check()
        slot = self._slots[index]
        building = asyncio.wrap_future(self._begin(slot, no_progress))
        scope = slot.scope
        try:
            # The thread may be stuck in a call to a head that will never answer.
            while not building.done():
                await asyncio.wait([building], timeout=_POLL_SECONDS)
                self._cluster.scope.check()
            return building.result()
        finally:
            scope.cancel(SetupError("the rebuild was called off"))
            building.cancel()

    def close(self) -> None:
        with deferred_signals():
            self._closing.cancel(ReplicaLostError("the engine has stopped"))
            stops = [in_thread(self._shut_down, slot) for slot in self._slots]
            wait(stops, _FLUSH_SECONDS + _CLOSE_SECONDS)
            for slot in self._slots:
                if actors := slot.actors:
                    actors.detach("the engine has stopped")
            # Ray's objects must not outlive Ray.
            self._slots.clear()
            del self._tokenizer_json, self._hosts

    def _shut_down(self, slot: _Slot) -> None:
        if not self._cluster.scope.error:
            with slot.lock:
                wait(slot.actors.flush() if slot.actors else [], _FLUSH_SECONDS)
                wait(self._stop_actors(slot, "the engine has stopped"), _CLOSE_SECONDS)

    def _begin(self, slot: _Slot, progress: Progress) -> Future[Replica]:
        slot.scope.cancel(SetupError("another rebuild has taken over"))
        slot.scope = CancelScope(self._closing)
        return in_thread(self._build, slot, slot.scope, progress)

    def _build(self, slot: _Slot, scope: CancelScope, progress: Progress) -> Replica:
        with scope.holding(slot.lock):
            try:
                self._cluster.check_health()
                scope.check()
                self._stop_actors(slot, "the replica is being rebuilt")
                return self._load(slot, scope, progress)
            except (SetupError, ReplicaLostError, RayError) as error:
                self._cluster.check_health()
                self._closing.check()
                self._stop_actors(slot, "the replica did not start")
                kind = type(error) if isinstance(error, SetupError) else SetupError
                raise kind(str(error).strip().partition("\n")[0]) from error

    def _load(self, slot: _Slot, scope: CancelScope, progress: Progress) -> Replica:
        spec, agents = self._hosts.place(slot.spec, scope)
        for agent, host in zip(agents, spec.hosts, strict=True):
            agent.clean_up(scope, f"{slot.name}-")
            if slot.has_started:
                # The host checks the weights once, so its ranks need only the cached digests.
                agent.call(scope, "check", (host.target, host.draft))
        slot.has_started = True
        if spec.limits != slot.spec.limits:
            raise SetupError(f"its limits would change to {spec.limits}")
        # Another user who could guess the name could make the ranks' shared memory first.
        slot.actors = actors = ReplicaActors(spec, agents, f"{slot.name}-{secrets.token_hex(8)}")
        actors.start(scope, self._cluster.scope)
        return actors.open(self._describe(spec, *actors.load(self._share_tokenizer(), progress)))

    def _share_tokenizer(self) -> object:
        """This is done once, since loading a tokenizer holds the GIL and stalls the front door."""
        with self._lock:
            if not self._tokenizer_json.done():
                self._tokenizer_json.set_result(ray.put(read_tokenizer(self._folder).to_str()))
            return self._tokenizer_json.result()

    def _describe(self, spec: ReplicaSpec, group: Group, ranks: list[RankInfo]) -> ReplicaInfo:
        """Logs only warnings that are new, and refuses a replica whose fingerprint has changed."""
        with self._lock:
            unlogged = [
                replace(rank, warnings=tuple(w for w in rank.warnings if w not in self._warnings))
                for rank in ranks
            ]
            info = replace(spec.replica_info(group, unlogged), rank=ranks[0])
            self._warnings.update(*(rank.warnings for rank in ranks))
            self._kernel_sets.update(rank.kernel_set for rank in ranks)
            found = info.rank.system_fingerprint
            self._fingerprint = self._fingerprint or found
        if found != self._fingerprint:
            raise SetupError(
                f"the numerics have changed: the fingerprint is {found}, "
                f"and the server started with {self._fingerprint}"
                + numerics_hint([found, self._fingerprint])
            )
        return info

    def _stop_actors(self, slot: _Slot, reason: str) -> list[Future[None]]:
        kills = slot.actors.kill(reason) if slot.actors else []
        slot.actors = None
        return kills
