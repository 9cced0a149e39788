"""Supervises the replicas: rebuilds each one that is lost, and reports when none is up."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from truedraft_cluster.config import ServiceOptions
from truedraft_cluster.protocol.engine import Rebuild, Replica, ReplicaLostError
from truedraft_cluster.replicas.client import ReplicaClient
from truedraft_cluster.replicas.metrics import PoolMetrics, log_load
from truedraft_cluster.replicas.request_tracker import ReplicaSlot, RequestTracker
from truedraft_workers.utils.startup import SetupError, WeightsChangedError

FIRST_BACKOFF_SECONDS = 1.0
"""The backoff after a failed rebuild. It doubles with each further failure."""
_MAX_BACKOFF_SECONDS = 30.0
_SCRAPE_SECONDS = 4.0

logger = logging.getLogger(__name__)


class ReplicaPool:
    """It belongs to one event loop, and requests make progress only while `run` runs."""

    def __init__(
        self, replicas: Sequence[Replica], rebuild: Rebuild, options: ServiceOptions
    ) -> None:
        self.info = replicas[0].info
        self.max_running_requests = self.info.max_running_requests * len(replicas)
        self.outage: str | None = None
        """Why no replica is up, if none is."""
        self.refusal: str | None = None
        """Why new requests are refused, once they no longer wait for the outage to end."""
        self.on_change: Callable[[], None] = lambda: None
        self._rebuild = rebuild
        self._options = options
        self._slots = [
            ReplicaSlot(index, ReplicaClient(each)) for index, each in enumerate(replicas)
        ]
        self._metrics = PoolMetrics(len(replicas))
        self._outage_timer: asyncio.TimerHandle | None = None
        self._without_weights: set[int] = set()
        """The replicas whose last rebuild found that a checkpoint has changed."""
        self.tracker = RequestTracker(self._slots, self._metrics)

    async def metrics(self) -> bytes:
        """Leaves out a replica that does not answer, so that the others can still be seen."""
        pages: dict[int, bytes] = {}

        async def scrape(index: int, client: ReplicaClient) -> None:
            with suppress(ReplicaLostError, TimeoutError):
                async with asyncio.timeout(_SCRAPE_SECONDS):
                    pages[index] = await client.replica.metrics()

        await asyncio.gather(*(scrape(s.index, s.client) for s in self._slots if s.client))
        return self._metrics.render(dict(sorted(pages.items())))

    async def run(self) -> None:
        """Runs until it is cancelled, or raises the reason why no rebuild can ever succeed."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for slot in self._slots:
                    tasks.create_task(self._supervise(slot))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            if self._outage_timer:
                self._outage_timer.cancel()

    async def _supervise(self, slot: ReplicaSlot) -> None:
        index, fields = slot.index, {"replica": slot.index}
        while True:
            try:
                await self._serve(slot)
            except ReplicaLostError as loss:
                logger.error(
                    "replica %d is lost, and will be rebuilt: %s", index, loss, extra=fields
                )
                self._metrics.restarts[index].inc()
                self._metrics.up[index].set(0)
                self.tracker.lose(slot, str(loss))
                self._note_outage(f"recovering: {loss}")
            lost_at = time.monotonic()
            slot.client = ReplicaClient(await self._rebuild_with_retries(slot))
            seconds = time.monotonic() - lost_at
            self._metrics.recovery.observe(seconds)
            self._metrics.up[index].set(1)
            logger.info("replica %d serves again after %.1f s", index, seconds, extra=fields)
            self._end_outage()
            self.tracker.dispatch()

    async def _serve(self, slot: ReplicaSlot) -> None:
        client, logging_load = slot.client, None
        assert client
        if seconds := self._options.log_seconds:
            index = slot.index if self._slots[1:] else None
            logging_load = asyncio.create_task(log_load(client.replica, seconds, index))
        try:
            await client.run(partial(self.tracker.deliver, slot, client))
        finally:
            if logging_load:
                logging_load.cancel()

    async def _rebuild_with_retries(self, slot: ReplicaSlot) -> Replica:
        # Suspects wait for this replica, to spare the others, but not for ever.
        releasing = asyncio.get_running_loop().call_later(
            self._options.recovery_seconds, self.tracker.release_suspects, slot
        )
        backoff = FIRST_BACKOFF_SECONDS
        try:
            while True:
                try:
                    return await self._rebuild(slot.index)
                except SetupError as error:
                    logger.error(
                        "replica %d could not be rebuilt, and is tried again in %g s: %s",
                        *(slot.index, backoff, error),
                        extra={"replica": slot.index},
                    )
                    self._note_outage(f"recovering: {error}")
                    self.tracker.release_suspects(slot)
                    self._note_failed_rebuild(slot, error)
                await asyncio.sleep(backoff)
                backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
        finally:
            releasing.cancel()
            self._without_weights.discard(slot.index)

    def _note_failed_rebuild(self, slot: ReplicaSlot, error: SetupError) -> None:
        """Waiting cannot restore changed weights, so it refuses requests if all lack them."""
        self._without_weights.discard(slot.index)
        if isinstance(error, WeightsChangedError):
            self._without_weights.add(slot.index)
        if len(self._without_weights) == len(self._slots):
            self._refuse(f"no replica can be rebuilt: {error}")

    def _note_outage(self, cause: str) -> None:
        if any(slot.client for slot in self._slots):
            return
        self.outage = cause
        if self._outage_timer is None:
            loop = asyncio.get_running_loop()
            self._outage_timer = loop.call_later(self._options.recovery_seconds, self._give_up)
        self.on_change()

    def _give_up(self) -> None:
        seconds = self._options.recovery_seconds
        self._refuse(f"no replica has been up for {seconds:g} s; {self.outage}")

    def _refuse(self, cause: str) -> None:
        self.refusal = cause
        self.tracker.fail_all(cause)

    def _end_outage(self) -> None:
        if self._outage_timer:
            self._outage_timer.cancel()
        self._outage_timer = self.outage = self.refusal = None
        self.on_change()
