"""Starts replicas, and starts them again. Each start runs on a thread of its own."""

import asyncio
import itertools
import logging
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from pathlib import Path

import ray
from ray.exceptions import RayError

from truedraft_cluster.placement.planner import ReplicaSpec, class_advice
from truedraft_cluster.protocol.engine import Replica, ReplicaInfo, ReplicaLostError
from truedraft_cluster.runtime.cluster import Cluster
from truedraft_cluster.runtime.host_pool import HostPool
from truedraft_cluster.runtime.replica import ReplicaActors
from truedraft_cluster.runtime.waiting import Alarm, deferred_signals, in_thread
from truedraft_workers.loader.tokenizer import load_tokenizer
from truedraft_workers.ops import kernel_sets
from truedraft_workers.protocol.rank_config import Group, RankInfo
from truedraft_workers.utils.startup import Progress, SetupError, no_progress

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 5
_LOOK_SECONDS = 0.25


@dataclass
class _Slot:
    name: str
    replica_spec: ReplicaSpec
    crew: ReplicaActors | None = None
    has_started: bool = False
    cancel: Alarm = field(default_factory=Alarm)
    """Of the latest start."""
    lock: threading.Lock = field(default_factory=threading.Lock)


class Launcher:
    def __init__(
        self,
        cluster: Cluster,
        roster: HostPool,
        replica_specs: Sequence[ReplicaSpec],
        tokenizer: Path,
    ) -> None:
        self._cluster = cluster
        self._roster = roster
        self._slots = [_Slot(f"{cluster.name}-{n}", each) for n, each in enumerate(replica_specs)]
        self._closing = Alarm(cluster.alarm)
        self._fingerprint: str | None = None
        self._warnings: set[str] = set()
        self._kernel_sets: set[str] = set()
        self._lock = threading.Lock()
        self._tokenizer_json: Future[object] = in_thread(_share_tokenizer, tokenizer)

    def start(self, progress: Progress) -> tuple[Replica, ...]:
        """All load at once, and the first one's progress stands for all."""
        meters = itertools.chain([progress], itertools.repeat(no_progress))
        starts = [
            self._begin(slot, meter) for slot, meter in zip(self._slots, meters, strict=False)
        ]
        replicas = tuple(self._closing.results(starts))
        for note in filter(None, map(kernel_sets.unproven, sorted(self._kernel_sets))):
            logger.warning("%s", note)
        return replicas

    async def rebuild(self, index: int) -> Replica:
        """A `Rebuild`. Raises `ReplicaLostError` if Ray itself is gone."""
        self._closing.check()
        slot = self._slots[index]
        building = asyncio.wrap_future(self._begin(slot, no_progress))
        cancel = slot.cancel
        try:
            # The thread may be stuck in a call to a head that will never answer.
            while not building.done():
                await asyncio.wait([building], timeout=_LOOK_SECONDS)
                self._cluster.alarm.check()
            return building.result()
        finally:
            cancel.ring(SetupError("the rebuild was called off"))
            building.cancel()

    def close(self) -> None:
        with deferred_signals():
            self._closing.ring(ReplicaLostError("the engine has stopped"))
            wait([in_thread(self._retire, slot) for slot in self._slots], _CLOSE_SECONDS)
            for slot in self._slots:
                if crew := slot.crew:
                    crew.let_go("the engine has stopped")
            # Ray's objects must not outlive Ray.
            self._slots.clear()
            del self._tokenizer_json, self._roster

    def _retire(self, slot: _Slot) -> None:
        if not self._cluster.alarm.error:
            with slot.lock:
                wait(self._end(slot, "the engine has stopped"), _CLOSE_SECONDS)

    def _begin(self, slot: _Slot, progress: Progress) -> Future[Replica]:
        slot.cancel.ring(SetupError("another rebuild has taken over"))
        slot.cancel = Alarm(self._closing)
        return in_thread(self._build, slot, slot.cancel, progress)

    def _build(self, slot: _Slot, cancel: Alarm, progress: Progress) -> Replica:
        with cancel.holding(slot.lock):
            try:
                self._cluster.look()
                cancel.check()
                self._end(slot, "the replica is being rebuilt")
                return self._load(slot, cancel, progress)
            except (SetupError, ReplicaLostError, RayError) as error:
                self._cluster.look()
                self._closing.check()
                self._end(slot, "the replica did not start")
                kind = type(error) if isinstance(error, SetupError) else SetupError
                raise kind(str(error).strip().partition("\n")[0]) from error

    def _load(self, slot: _Slot, cancel: Alarm, progress: Progress) -> Replica:
        replica_spec, sites = self._roster.place(slot.replica_spec, cancel)
        for site, host in zip(sites, replica_spec.hosts, strict=True):
            site.clear(cancel, f"{slot.name}-")
            if slot.has_started:
                # Once for all its ranks, which then need only the files' stamps and the cache.
                site.ask(cancel, "check", (host.target, host.draft))
        slot.has_started = True
        if replica_spec.limits != slot.replica_spec.limits:
            raise SetupError(f"its limits would change to {replica_spec.limits}")
        # Another user who could guess the name could make the ranks' shared memory first.
        slot.crew = crew = ReplicaActors(replica_spec, sites, f"{slot.name}-{secrets.token_hex(8)}")
        crew.start(cancel, self._cluster.alarm)
        (tokenizer_json,) = cancel.results([self._tokenizer_json])
        return crew.open(self._describe(replica_spec, *crew.load(tokenizer_json, progress)))

    def _describe(
        self, replica_spec: ReplicaSpec, group: Group, ranks: list[RankInfo]
    ) -> ReplicaInfo:
        with self._lock:
            news = [
                replace(rank, warnings=tuple(w for w in rank.warnings if w not in self._warnings))
                for rank in ranks
            ]
            info = replace(replica_spec.replica_info(group, news), rank=ranks[0])
            self._warnings.update(*(rank.warnings for rank in ranks))
            self._kernel_sets.update(rank.kernel_set for rank in ranks)
            found = info.rank.system_fingerprint
            self._fingerprint = self._fingerprint or found
        if found != self._fingerprint:
            raise SetupError(
                f"the numerics have changed: the fingerprint is {found}, "
                f"and the server started with {self._fingerprint}"
                + class_advice([found, self._fingerprint])
            )
        return info

    def _end(self, slot: _Slot, reason: str) -> list[Future[None]]:
        endings = slot.crew.end(reason) if slot.crew else []
        slot.crew = None
        return endings


def _share_tokenizer(folder: Path) -> object:
    """Once for all starts: loading or pickling it holds the GIL, and with it the front door."""
    return ray.put(load_tokenizer(folder).backend_tokenizer.to_str())
