"""A replica whose coordinator is a thread of this process. Nothing watches it or rebuilds it."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from tokenizers import Tokenizer

from truedraft_cluster.coordinator.core import Coordinator, Ranks
from truedraft_cluster.coordinator.loop import RoundLoop
from truedraft_cluster.messages import Replica, ReplicaInfo, ReplicaLostError, Request, Update
from truedraft_cluster.placement.blueprint import Blueprint
from truedraft_cluster.runtime.local_ranks import LocalRanks
from truedraft_workers.checkpoint.tokenizer import load_tokenizer
from truedraft_workers.ops import kernel_sets
from truedraft_workers.progress import Progress

logger = logging.getLogger(__name__)


class LocalReplica:
    def __init__(self, blueprint: Blueprint, ranks: Ranks, info: ReplicaInfo) -> None:
        options, target = blueprint.options, blueprint.target
        self.info = info
        self.coordinator = Coordinator(
            ranks,
            blueprint.limits,
            Tokenizer.from_str(load_tokenizer(target.folder).backend_tokenizer.to_str()),
            target.generation.eos_token_ids,
            has_drafter=blueprint.draft is not None,
            looks_up=options.looks_up,
            lockstep=blueprint.lockstep,
            prefix_cache=options.prefix_cache,
        )
        self.coordinator.metrics.describe(info)
        if info.rank.costs:
            self.coordinator.adapt(info.rank.costs)
        self._loop = RoundLoop(self.coordinator)
        self._threads = ThreadPoolExecutor(2)

    async def send(self, arrivals: Sequence[Request], cancelled: Sequence[str]) -> None:
        await asyncio.wrap_future(self._threads.submit(self.coordinator.send, arrivals, cancelled))

    async def receive(self) -> list[Update]:
        updates = await asyncio.wrap_future(self._threads.submit(self._loop.receive))
        if isinstance(updates, ReplicaLostError):
            raise updates
        return updates

    async def metrics(self) -> bytes:
        return self.coordinator.metrics.render()

    async def rebuild(self, index: int) -> Replica:
        """A `Rebuild` that ends the server with the cause of the loss."""
        raise self._loop.lost or ReplicaLostError("the replica is lost")

    def close(self) -> None:
        """Waits for the round that is under way."""
        self._loop.stop("the engine has stopped")
        self._threads.shutdown()


@contextmanager
def local_replica(blueprint: Blueprint, progress: Progress) -> Iterator[LocalReplica]:
    with closing(LocalRanks(blueprint)) as ranks:
        info = blueprint.replica_info(ranks.group, ranks.load(progress))
        if note := kernel_sets.unproven(info.rank.kernel_set):
            logger.warning("%s", note)
        with closing(LocalReplica(blueprint, ranks, info)) as replica:
            yield replica
