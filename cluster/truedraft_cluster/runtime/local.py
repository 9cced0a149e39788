"""A replica without Ray, for `--in-process`. Nothing watches it or rebuilds it.

Its coordinator is a thread of this process. A single rank runs here too, and several run in child
processes.
"""

import asyncio
import gc
import logging
import multiprocessing
import signal
import tempfile
import threading
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from truedraft_cluster.placement.arrangement import choose_transport
from truedraft_cluster.placement.planner import ReplicaSpec
from truedraft_cluster.protocol.engine import (
    EngineRequest,
    Replica,
    ReplicaInfo,
    ReplicaLostError,
    Update,
)
from truedraft_cluster.runtime.janitor import SHARED_MEMORY
from truedraft_cluster.scheduler.coordinator import Coordinator, Ranks, RoundLoop
from truedraft_workers.loader.tokenizer import load_tokenizer
from truedraft_workers.ops import kernel_sets
from truedraft_workers.protocol.plan import Plan, RoundResult
from truedraft_workers.protocol.rank_config import Group, RankInfo, RankSpec
from truedraft_workers.utils.startup import Progress, SetupError
from truedraft_workers.worker.rank import Rank

logger = logging.getLogger(__name__)


class _LocalRanks:
    """The ranks of a local replica. Call `close` even if `load` fails."""

    def __init__(self, spec: ReplicaSpec) -> None:
        self._spec = spec
        size = len(spec.rank_cores)
        transport = choose_transport(spec.options.transport, [""] * size)
        folder = SHARED_MEMORY if transport == "shm" else Path(tempfile.gettempdir())
        self.group = Group(size, transport, str(folder / f"truedraft-{uuid.uuid4().hex}"))
        self._rank: Rank | None = None
        self._children: list[Connection] = []
        self._cleanup = ExitStack()
        self._call_lock = threading.Lock()

    def load(self, progress: Progress) -> list[RankInfo]:
        rank_specs = [self._spec.rank_spec(index, self.group) for index in range(self.group.size)]
        if len(rank_specs) == 1:
            self._rank = Rank(rank_specs[0], progress)
            return [self._rank.info]
        self._cleanup.callback(Path(self.group.rendezvous_path).unlink, missing_ok=True)
        # A process that has used CUDA cannot be forked.
        context = multiprocessing.get_context("spawn")
        for rank_spec in rank_specs:
            ours, theirs = context.Pipe()
            child = context.Process(target=_serve, args=(rank_spec, theirs), daemon=True)
            child.start()
            theirs.close()
            self._children.append(ours)
            self._cleanup.callback(child.join)
            self._cleanup.callback(child.kill)
        return self._replies()

    def run(self, plan: Plan) -> RoundResult:
        result: RoundResult = self._rank.run(plan) if self._rank else self._call(plan)[0]
        return result

    def prepare_grammar(
        self, key: str, grammar: str, emitted: tuple[int, ...] = ()
    ) -> Future[str | None]:
        """A child process compiles the grammar between two rounds, so this waits for it."""
        if self._rank:
            return self._rank.prepare_grammar(key, grammar, emitted)
        prepared: Future[str | None] = Future()
        prepared.set_result(next(filter(None, self._call((key, grammar, emitted))), None))
        return prepared

    def close(self) -> None:
        self._cleanup.close()
        if self._rank:
            self._rank.close()
            self._rank = None
            # The next engine may want this memory for other processes.
            gc.collect()
            torch.cuda.empty_cache()

    def _call(self, message: object) -> list[Any]:
        with self._call_lock:
            for child in self._children:
                with suppress(BrokenPipeError):  # Reading its reply reports the death.
                    child.send(message)
            return self._replies()

    def _replies(self) -> list[Any]:
        """Raises at the first failure, since the other ranks would wait for that one for ever."""
        replies: dict[object, Any] = {}
        while waiting := [child for child in self._children if child not in replies]:
            ready = wait(waiting)
            child = next(each for each in waiting if each in ready)
            try:
                replies[child] = reply = child.recv()
            except (EOFError, ConnectionResetError):
                raise ReplicaLostError(f"rank {self._children.index(child)} died") from None
            if isinstance(reply, SetupError):
                raise reply
        return [replies[child] for child in self._children]


def _serve(spec: RankSpec, parent: Connection) -> None:
    """A child's main loop. An unexpected error ends it, with a traceback on standard error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        rank = Rank(spec)
    except SetupError as error:
        parent.send(error)
        return
    parent.send(rank.info)
    with suppress(EOFError):
        while True:
            message = parent.recv()
            is_plan = isinstance(message, Plan)
            parent.send(rank.run(message) if is_plan else rank.prepare_grammar(*message).result())


class LocalReplica:
    def __init__(self, spec: ReplicaSpec, ranks: Ranks, info: ReplicaInfo) -> None:
        tokenizer = Tokenizer.from_str(
            load_tokenizer(spec.target.folder).backend_tokenizer.to_str()
        )
        self.info = info
        eos_ids = spec.target.generation.eos_token_ids
        self.coordinator = Coordinator(
            ranks, spec.limits, tokenizer, eos_ids, **spec.coordinator_flags
        )
        self.coordinator.describe(info)
        self._loop = RoundLoop(self.coordinator)
        self._threads = ThreadPoolExecutor(2)

    async def send(self, arrivals: Sequence[EngineRequest], cancelled: Sequence[str]) -> None:
        await asyncio.wrap_future(self._threads.submit(self.coordinator.send, arrivals, cancelled))

    async def receive(self) -> list[Update]:
        updates = await asyncio.wrap_future(self._threads.submit(self._loop.receive))
        if isinstance(updates, ReplicaLostError):
            raise updates
        return updates

    async def metrics(self) -> bytes:
        return self.coordinator.metrics.render()

    async def rebuild(self, index: int) -> Replica:
        """A local replica cannot be rebuilt, so this ends the server with the cause of the loss."""
        raise self._loop.lost or ReplicaLostError("the replica is lost")

    def close(self) -> None:
        """Waits for the round that is under way."""
        self._loop.stop("the engine has stopped")
        self._threads.shutdown()


@contextmanager
def local_replica(spec: ReplicaSpec, progress: Progress) -> Iterator[LocalReplica]:
    with closing(_LocalRanks(spec)) as ranks:
        info = spec.replica_info(ranks.group, ranks.load(progress))
        if note := kernel_sets.unproven(info.rank.kernel_set):
            logger.warning("%s", note)
        with closing(LocalReplica(spec, ranks, info)) as replica:
            yield replica
