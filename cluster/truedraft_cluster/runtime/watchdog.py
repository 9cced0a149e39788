"""Notices when one of a replica's processes dies, freezes or is cut off, or a round never ends.

Everything is counted in ticks of this thread, which do not pass while the server is suspended.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from truedraft_cluster.config import ClusterOptions
from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_cluster.runtime.actors import loss_of
from truedraft_cluster.runtime.host_pool import Site
from truedraft_cluster.runtime.waiting import START_SECONDS, Alarm, in_thread
from truedraft_workers.utils.host import ProcessId

_LONGEST_TICK_SECONDS = 1.0


class Watched:
    """An actor with `identify`, `live`, and `beat`, which gives the round that it is in, if any."""

    def __init__(self, name: str, actor: Any, site: Site) -> None:
        self.name = f"{name}{site.suffix}"
        self.actor = actor
        self.site = site
        self.identity: Future[ProcessId] = actor.identify.remote().future()
        self.round: int | None = None
        self.round_ticks = 0
        self.silent_ticks = 0
        self.idle_ticks = 0
        """Silent ones since its host last saw it work."""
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
        """A beat needs the GIL and a core, and a healthy process can be short of both."""
        asked = self._working
        if asked is None or asked.done():
            self._working = self.site.call("is_working", self.process)
        return asked is not None and _succeeded(asked) and asked.result()


class Watch:
    def __init__(
        self, coordinator: Watched, ranks: Sequence[Watched], options: ClusterOptions, ray: Alarm
    ) -> None:
        self.alarm = Alarm(ray)
        self.listeners: set[Callable[[], None]] = set()
        """Called, from any thread, once the alarm has rung."""
        self._coordinator, self._ranks, self._options = coordinator, ranks, options
        shortest = min(options.heartbeat_timeout_seconds, options.step_timeout_seconds)
        self._tick_seconds = min(shortest / 10, _LONGEST_TICK_SECONDS)
        self._over = threading.Event()
        for each in (*ranks, coordinator):
            each.actor.live.remote().future().add_done_callback(partial(self._ended, each.name))
        self._watching = in_thread(self._watch)

    def lose(self, loss: Exception) -> None:
        self.alarm.ring(loss)
        self._over.set()
        for listener in self.listeners.copy():
            listener()

    def stop(self, reason: str) -> None:
        """Afterwards it makes no more calls."""
        self.lose(ReplicaLostError(reason))
        self._watching.result()

    def _ended(self, name: str, call: Future[None]) -> None:
        if error := call.exception():
            self.lose(loss_of(name, error))

    def _watch(self) -> None:
        while not self._over.wait(self._tick_seconds):
            if loss := self.alarm.error or self.tick():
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

    def _fault_of(self, each: Watched) -> str | None:
        limit = self._options.heartbeat_timeout_seconds
        # A tick may pass before the beat is sent, and one is to spare.
        if (each.idle_ticks + 2.5) * self._tick_seconds > limit:
            cause = "froze or was cut off" if each.site.suffix else "froze"
            return f"{cause}: no heartbeat within --heartbeat-timeout ({limit:g} s)"
        silence = each.silent_ticks * self._tick_seconds
        if each.process is None:
            return f"did not start in {START_SECONDS} s" if silence > START_SECONDS else None
        limit = max(limit, self._options.step_timeout_seconds, START_SECONDS)
        return f"is stuck: it runs, but was silent for {limit:g} s" if silence > limit else None


def _succeeded(call: Future[Any]) -> bool:
    return call.done() and not call.exception()
