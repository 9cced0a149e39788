"""Watches the replicas, and rebuilds each one that is lost."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from truedraft_cluster.config import ServiceOptions
from truedraft_cluster.protocol.engine import Rebuild, Replica, ReplicaLostError
from truedraft_cluster.replicas.member import Link, Member
from truedraft_cluster.replicas.metrics import PoolMetrics, log_load
from truedraft_cluster.replicas.request_tracker import RequestTracker
from truedraft_workers.utils.startup import SetupError, WeightsChangedError

FIRST_PAUSE_SECONDS = 1.0
"""After a rebuild that failed. It doubles with each further one."""
_LONGEST_PAUSE_SECONDS = 30.0
_SCRAPE_SECONDS = 4.0

logger = logging.getLogger(__name__)


class ReplicaPool:
    """Lives on one event loop. Nothing moves unless `run` is running."""

    def __init__(
        self, replicas: Sequence[Replica], rebuild: Rebuild, options: ServiceOptions
    ) -> None:
        self.info = replicas[0].info
        self.max_running_requests = self.info.max_running_requests * len(replicas)
        self.outage: str | None = None
        """Why no replica is up, if none is."""
        self.refusal: str | None = None
        """The same, once no request waits for its end."""
        self.on_change: Callable[[], None] = lambda: None
        self._rebuild = rebuild
        self._options = options
        self._members = [Member(index, Link(each)) for index, each in enumerate(replicas)]
        self._metrics = PoolMetrics(len(replicas))
        self._patience: asyncio.TimerHandle | None = None
        self._without_weights: set[int] = set()
        """The replicas whose last rebuild found that a checkpoint has changed."""
        self.ledger = RequestTracker(self._members, self._metrics)

    async def metrics(self) -> bytes:
        """Leaves out a replica that does not answer, so that the others can still be seen."""
        pages: dict[int, bytes] = {}

        async def scrape(index: int, link: Link) -> None:
            with suppress(ReplicaLostError, TimeoutError):
                async with asyncio.timeout(_SCRAPE_SECONDS):
                    pages[index] = await link.replica.metrics()

        await asyncio.gather(*(scrape(m.index, m.link) for m in self._members if m.link))
        return self._metrics.render(dict(sorted(pages.items())))

    async def run(self) -> None:
        """Runs until it is cancelled, or raises the reason why no rebuild can ever succeed."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for member in self._members:
                    tasks.create_task(self._supervise(member))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            if self._patience:
                self._patience.cancel()

    async def _supervise(self, member: Member) -> None:
        index, fields = member.index, {"replica": member.index}
        while True:
            try:
                await self._serve(member)
            except ReplicaLostError as loss:
                logger.error(
                    "replica %d is lost, and will be rebuilt: %s", index, loss, extra=fields
                )
                self._metrics.restarts[index].inc()
                self._metrics.up[index].set(0)
                self.ledger.lose(member, str(loss))
                self._note_outage(f"recovering: {loss}")
            lost_at = time.monotonic()
            member.link = Link(await self._rebuilt(member))
            seconds = time.monotonic() - lost_at
            self._metrics.recovery.observe(seconds)
            self._metrics.up[index].set(1)
            logger.info("replica %d serves again after %.1f s", index, seconds, extra=fields)
            self._end_outage()
            self.ledger.place()

    async def _serve(self, member: Member) -> None:
        link, logging_load = member.link, None
        assert link
        if seconds := self._options.log_seconds:
            index = member.index if self._members[1:] else None
            logging_load = asyncio.create_task(log_load(link.replica, seconds, index))
        try:
            await link.run(partial(self.ledger.deliver, member, link))
        finally:
            if logging_load:
                logging_load.cancel()

    async def _rebuilt(self, member: Member) -> Replica:
        # Suspects wait for this replica, to spare the others, but not for ever.
        releasing = asyncio.get_running_loop().call_later(
            self._options.recovery_seconds, self.ledger.release_suspects, member
        )
        pause = FIRST_PAUSE_SECONDS
        try:
            while True:
                try:
                    return await self._rebuild(member.index)
                except SetupError as error:
                    logger.error(
                        "replica %d could not be rebuilt, and is tried again in %g s: %s",
                        *(member.index, pause, error),
                        extra={"replica": member.index},
                    )
                    self._note_outage(f"recovering: {error}")
                    self.ledger.release_suspects(member)
                    self._note_obstacle(member, error)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        finally:
            releasing.cancel()
            self._without_weights.discard(member.index)

    def _note_obstacle(self, member: Member, error: SetupError) -> None:
        """Time does not bring a file back, so requests do not wait for that."""
        self._without_weights.discard(member.index)
        if isinstance(error, WeightsChangedError):
            self._without_weights.add(member.index)
        if len(self._without_weights) == len(self._members):
            self._refuse(f"no replica can be rebuilt: {error}")

    def _note_outage(self, cause: str) -> None:
        if any(member.link for member in self._members):
            return
        self.outage = cause
        if self._patience is None:
            loop = asyncio.get_running_loop()
            self._patience = loop.call_later(self._options.recovery_seconds, self._give_up)
        self.on_change()

    def _give_up(self) -> None:
        seconds = self._options.recovery_seconds
        self._refuse(f"no replica has been up for {seconds:g} s; {self.outage}")

    def _refuse(self, cause: str) -> None:
        self.refusal = cause
        self.ledger.fail_all(cause)

    def _end_outage(self) -> None:
        if self._patience:
            self._patience.cancel()
        self._patience = self.outage = self.refusal = None
        self.on_change()
