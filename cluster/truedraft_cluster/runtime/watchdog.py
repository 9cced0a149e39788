"""Notices when one of a replica's actors dies, freezes or is cut off, or a round never ends.

Timeouts are counted in ticks of the watchdog's thread, which stop while the server is suspended.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from truedraft_cluster.config import ClusterOptions
from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_cluster.runtime.actors import loss_of
from truedraft_cluster.runtime.host_agent import AgentClient
from truedraft_cluster.runtime.waiting import START_SECONDS, CancelScope, in_thread
from truedraft_workers.utils.host import ProcessId

_LONGEST_TICK_SECONDS = 1.0


class WatchedActor:
    """The heartbeats of an actor that has the methods `identify`, `live` and `beat`."""

    def __init__(self, name: str, actor: Any, agent: AgentClient) -> None:
        self.name = f"{name}{agent.suffix}"
        self.actor = actor
        self.agent = agent
        self.identity: Future[ProcessId] = actor.identify.remote().future()
        self.round: int | None = None
        self.round_ticks = 0
        self.silent_ticks = 0
        self.idle_ticks = 0
        """The silent ticks since its host last saw the process at work."""
        self._beat: Future[int | None] | None = None
        self._working: Future[bool] | None = None

    @property
    def process(self) -> ProcessId | None:
        return self.identity.result() if _succeeded(self.identity) else None

    def tick(self) -> None:
        if self.process is None:
            self.silent_ticks += 1
        elif self._beat is None or self._beat.done():
            now = self._beat.result() if self._beat else None
            self.round_ticks = self.round_ticks + 1 if now and now == self.round else 0
            self.round, self.silent_ticks, self.idle_ticks, self._working = now, 0, 0, None
            self._beat = self.actor.beat.remote().future()
        else:
            self.silent_ticks += 1
            self.idle_ticks = 0 if self._is_working() else self.idle_ticks + 1

    def _is_working(self) -> bool:
        """A heartbeat needs the GIL and a core, and a healthy process can be short of both."""
        query = self._working
        if query is None or query.done():
            self._working = self.agent.submit("is_working", self.process)
        return query is not None and _succeeded(query) and query.result()


class Watchdog:
    def __init__(
        self,
        coordinator: WatchedActor,
        ranks: Sequence[WatchedActor],
        options: ClusterOptions,
        ray_scope: CancelScope,
    ) -> None:
        self.scope = CancelScope(ray_scope)
        self.listeners: set[Callable[[], None]] = set()
        """They are called, from any thread, once the replica is lost."""
        self._coordinator, self._ranks, self._options = coordinator, ranks, options
        shortest = min(options.heartbeat_timeout_seconds, options.step_timeout_seconds)
        self._tick_seconds = min(shortest / 10, _LONGEST_TICK_SECONDS)
        self._stopped = threading.Event()
        for each in (*ranks, coordinator):
            each.actor.live.remote().future().add_done_callback(partial(self._ended, each.name))
        self._thread = in_thread(self._run)

    def lose(self, loss: Exception) -> None:
        self.scope.cancel(loss)
        self._stopped.set()
        for listener in self.listeners.copy():
            listener()

    def stop(self, reason: str) -> None:
        """Once this returns, the watchdog makes no more calls to Ray."""
        self.lose(ReplicaLostError(reason))
        self._thread.result()

    def _ended(self, name: str, call: Future[None]) -> None:
        if error := call.exception():
            self.lose(loss_of(name, error))

    def _run(self) -> None:
        while not self._stopped.wait(self._tick_seconds):
            if loss := self.scope.error or self.tick():
                self.lose(loss)

    def tick(self) -> ReplicaLostError | None:
        for each in (*self._ranks, self._coordinator):
            try:
                each.tick()
            except Exception as error:
                return loss_of(each.name, error)
            if fault := self._fault_of(each):
                return ReplicaLostError(f"{each.name} {fault}")
        limit = self._options.step_timeout_seconds
        if (self._coordinator.round_ticks - 1) * self._tick_seconds < limit:
            return None
        busy = [rank for rank in self._ranks if rank.silent_ticks or rank.round_ticks]
        names = " and ".join(each.name for each in busy or [self._coordinator])
        return ReplicaLostError(f"{names} did not end a round within --step-timeout ({limit:g} s)")

    def _fault_of(self, each: WatchedActor) -> str | None:
        limit = self._options.heartbeat_timeout_seconds
        # One tick may pass before the heartbeat is sent, and the rest is a margin.
        if (each.idle_ticks + 2.5) * self._tick_seconds > limit:
            cause = "froze or was cut off" if each.agent.suffix else "froze"
            return f"{cause}: no heartbeat within --heartbeat-timeout ({limit:g} s)"
        silence = each.silent_ticks * self._tick_seconds
        if each.process is None:
            return f"did not start in {START_SECONDS} s" if silence > START_SECONDS else None
        limit = max(limit, self._options.step_timeout_seconds, START_SECONDS)
        return f"is stuck: it runs, but was silent for {limit:g} s" if silence > limit else None


def _succeeded(call: Future[Any]) -> bool:
    return call.done() and not call.exception()
