"""A pool of replicas that count instead of decoding, and that a test can break at any round."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager
from dataclasses import replace

from prometheus_client.parser import text_string_to_metric_families

from tests.support.scripted import ABORTED, FINISH, METRICS, ScriptedReplica
from truedraft_cluster.config import ServiceOptions
from truedraft_cluster.protocol.engine import EngineRequest, ReplicaLostError, Update
from truedraft_cluster.replicas.pool import ReplicaPool
from truedraft_workers.protocol.sampling_params import SamplingParams

ROOM = 4
"""Requests that a replica runs at once."""


class ToyReplica:
    """The token at output position `i` is `i`. It dies in a round for which `crashes` is true."""

    def __init__(self, crashes):
        self.info = replace(ScriptedReplica().info, max_running_requests=ROOM)
        self.arrivals = []
        self.death = None
        self._crashes = crashes
        self._open = {}
        self._pending = []

    async def send(self, arrivals, cancelled):
        self._raise_if_dead()
        self.arrivals += arrivals
        for request in arrivals:
            self._open[request.id] = (request, len(request.emitted))
            if request.emitted:
                self._pending.append(Update(request.id, request.emitted, replayed=True))
        for request_id in cancelled:
            if self._open.pop(request_id, None):
                self._pending.append(Update(request_id, text="held back", finish=ABORTED))

    async def receive(self):
        await asyncio.sleep(0)
        running = dict(list(self._open.items())[:ROOM])
        if running and self._crashes({key: done for key, (_, done) in running.items()}):
            self.death = "rank 0 died"
        self._raise_if_dead()
        updates, self._pending = self._pending, []
        for key, (request, done) in running.items():
            self._open[key] = (request, done + 1)
            if is_last := done + 1 == request.max_tokens:
                del self._open[key]
            updates.append(Update(key, (done,), finish=FINISH if is_last else None))
        return updates

    async def metrics(self):
        self._raise_if_dead()
        return METRICS

    def _raise_if_dead(self):
        if self.death:
            raise ReplicaLostError(self.death)


class ToyPool:
    def __init__(self, size, crashes, options):
        self._crashes = crashes
        self.replicas = [ToyReplica(crashes) for _ in range(size)]
        self.rebuilds = 0
        self.obstacles = []
        """Each rebuild first takes one: an exception to raise, or an event to wait for."""
        self.updates = defaultdict(list)
        self.pool = ReplicaPool(list(self.replicas), self._rebuild, options)
        self.pool.tracker.listener = lambda key, update: self.updates[key].append(update)

    async def _rebuild(self, index):
        self.rebuilds += 1
        obstacle = self.obstacles.pop(0) if self.obstacles else None
        if isinstance(obstacle, Exception):
            raise obstacle
        await (obstacle.wait() if obstacle else asyncio.sleep(0))
        self.replicas[index] = ToyReplica(self._crashes)
        return self.replicas[index]

    def submit(self, key, max_tokens=40, prompt=(1,), **fields):
        self.pool.tracker.submit(
            EngineRequest(key, tuple(prompt), max_tokens, SamplingParams(), **fields), key
        )

    def tokens(self, key):
        return [
            t
            for update in self.updates[key]
            if isinstance(update, Update)
            for t in update.token_ids
        ]

    def ending(self, key):
        """A finish reason or an error, if the request has ended. Nothing may follow it."""
        endings = [_ending(update) for update in self.updates[key]]
        assert not any(endings[:-1])
        return endings[-1] if endings else None

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0)

    async def endings(self, *keys):
        await self.until(
            lambda: all(self.updates[k] and _ending(self.updates[k][-1]) for k in keys)
        )
        return [self.ending(key) for key in keys]

    async def metric(self, name):
        """Its values, by replica."""
        families = text_string_to_metric_families((await self.pool.metrics()).decode())
        samples = [
            s for family in families for s in family.samples if s.name == f"truedraft_{name}"
        ]
        return {sample.labels.get("replica"): sample.value for sample in samples}


def _ending(update):
    if isinstance(update, ReplicaLostError):
        return f"unavailable: {update}"
    return update.error or (update.finish and update.finish.reason)


@asynccontextmanager
async def toy_pool(size=1, crashes=lambda running: False, **options):
    toy = ToyPool(size, crashes, ServiceOptions(**options))
    running = asyncio.create_task(toy.pool.run())
    try:
        yield toy
    finally:
        if running.done():
            running.result()
        running.cancel()
