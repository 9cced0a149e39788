"""A whole server on loopback, with its coordinator and ranks in the test's own process."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from tokenizers import Tokenizer

from tests.support.ranks import LocalRanks
from tests.support.scripted import ANY_PORTS, DEFAULT_SERVICE, connect
from truedraft_cluster.coordinator.core import Coordinator
from truedraft_cluster.coordinator.loop import RoundLoop
from truedraft_cluster.engine import Engine, plan_engine
from truedraft_cluster.messages import ReplicaLostError, Request
from truedraft_cluster.options import EngineOptions
from truedraft_cluster.server import start_server
from truedraft_workers.checkpoint.tokenizer import load_tokenizer
from truedraft_workers.plan import Sampling
from truedraft_workers.spec import Group

_OWN_FIELDS = {"target", "draft", "limits", "cores", "index", "group"}


def ranks_of(blueprint, **changes):
    """Keywords change fields of `RankSpec`."""
    options, spec = blueprint.options, blueprint.rank_spec(0, Group())
    fields = {name: value for name, value in vars(spec).items() if name not in _OWN_FIELDS}
    return LocalRanks(
        spec.target,
        spec.draft,
        spec.limits,
        options.tp,
        threads=options.threads or 1,
        **fields | changes,
    )


class LocalReplica:
    """What the actors do, on threads."""

    def __init__(self, blueprint):
        options, target = blueprint.options, blueprint.target
        self.ranks = ranks_of(blueprint)
        self.info = blueprint.replica_info(self.ranks.group, [self.ranks.info])
        self.coordinator = Coordinator(
            self.ranks,
            blueprint.limits,
            Tokenizer.from_str(load_tokenizer(target.folder).backend_tokenizer.to_str()),
            target.generation.eos_token_ids,
            has_drafter=blueprint.draft is not None,
            looks_up=options.looks_up,
            lockstep=blueprint.lockstep,
            prefix_cache=options.prefix_cache,
        )
        self.coordinator.metrics.describe(self.info)
        if self.info.rank.costs:
            self.coordinator.adapt(self.info.rank.costs)
        before = set(threading.enumerate())
        self._loop = RoundLoop(self.coordinator)
        self._rounds = [t for t in set(threading.enumerate()) - before if t.name == "rounds"]
        self._threads = ThreadPoolExecutor(2)

    async def send(self, arrivals, cancelled):
        await self._call(self.coordinator.send, arrivals, cancelled)

    async def receive(self):
        return await self._call(self._loop.receive)

    async def metrics(self):
        return self.coordinator.metrics.render()

    async def _call(self, function, *arguments):
        result = await asyncio.wrap_future(self._threads.submit(function, *arguments))
        if isinstance(result, ReplicaLostError):
            raise result
        return result

    def close(self):
        """The rounds must be over before the ranks close. An idle loop wakes only for news."""
        self._loop.lose("the test is over")
        self.coordinator.send([Request("wake", (0,), 1, Sampling())], ["wake"])
        for thread in self._rounds:
            thread.join()
        self._threads.shutdown()
        self.ranks.close()


@contextmanager
def inprocess_server(
    target_folder, draft_folder=None, *, listen=ANY_PORTS, service=DEFAULT_SERVICE, **engine_options
):
    """Yields `.server`, `.address`, `.client` and `.replicas`, with the first one's parts.

    Further keywords are fields of `EngineOptions`, such as `draft="lookup"`.
    """
    if draft_folder is not None:
        engine_options["draft"] = str(draft_folder)
    options = EngineOptions(str(target_folder), **{"max_running_requests": 8, **engine_options})
    replicas = []

    @contextmanager
    def start_engine(options, progress):
        blueprint = plan_engine(replace(options, replicas=1), progress)

        def rebuild_now(index):
            replicas[index].close()
            replicas[index] = LocalReplica(blueprint)
            return replicas[index]

        async def rebuild(index):
            return await asyncio.wrap_future(builder.submit(rebuild_now, index))

        try:
            replicas.extend(LocalReplica(blueprint) for _ in range(options.replicas))
            with ThreadPoolExecutor(1) as builder:
                yield Engine(tuple(replicas), rebuild, blueprint.target, blueprint.draft, options)
        finally:
            for replica in replicas:
                replica.close()

    with ExitStack() as stack:
        with mock.patch("truedraft_cluster.server.start_engine", start_engine):
            server = stack.enter_context(start_server(options, listen, service=service))
        yield SimpleNamespace(
            server=server,
            address=server.grpc_address,
            client=stack.enter_context(connect(server, listen)),
            replicas=replicas,
            coordinator=replicas[0].coordinator,
            ranks=replicas[0].ranks,
        )
