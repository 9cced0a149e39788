"""A whole server on loopback, with its coordinator and ranks in the test's own process."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from tests.support.ranks import LocalRanks
from tests.support.scripted import ANY_PORTS, DEFAULT_SERVICE, connect
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.engine import Engine, plan_engine
from truedraft_cluster.runtime import local
from truedraft_cluster.server import start_server
from truedraft_workers.protocol.rank_config import Group

_OWN_FIELDS = {"target", "draft", "limits", "cores", "index", "group"}


def ranks_of(replica_spec, **changes):
    """Keywords change fields of `RankSpec`."""
    options, spec = replica_spec.options, replica_spec.rank_spec(0, Group())
    fields = {name: value for name, value in vars(spec).items() if name not in _OWN_FIELDS}
    return LocalRanks(
        spec.target,
        spec.draft,
        spec.limits,
        options.tp,
        threads=options.threads or 1,
        **fields | changes,
    )


class LocalReplica(local.LocalReplica):
    """Its ranks are threads."""

    def __init__(self, replica_spec):
        self.ranks = ranks = ranks_of(replica_spec)
        super().__init__(replica_spec, ranks, replica_spec.replica_info(ranks.group, [ranks.info]))

    def close(self):
        super().close()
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
    def start_engine(options, progress, check, before_waiting):
        replica_spec = plan_engine(replace(options, replicas=1), progress)

        def rebuild_now(index):
            replicas[index].close()
            replicas[index] = LocalReplica(replica_spec)
            return replicas[index]

        async def rebuild(index):
            return await asyncio.wrap_future(builder.submit(rebuild_now, index))

        try:
            replicas.extend(LocalReplica(replica_spec) for _ in range(options.replicas))
            with ThreadPoolExecutor(1) as builder:
                yield Engine(
                    tuple(replicas), rebuild, replica_spec.target, replica_spec.draft, options
                )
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
