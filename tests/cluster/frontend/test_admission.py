import asyncio
from contextlib import ExitStack

import pytest

from tests.support.scripted import DEFAULT_SERVICE, ScriptedReplica
from truedraft_cluster.frontend.admission import Dispatcher
from truedraft_cluster.protocol.engine import EngineRequest
from truedraft_cluster.protocol.errors import UnavailableError
from truedraft_cluster.replicas.pool import ReplicaPool
from truedraft_workers.protocol.sampling_params import SamplingParams


class SlowReplica(ScriptedReplica):
    """Holds each `send` until the test lets it go."""

    def __init__(self):
        super().__init__()
        self.batches = asyncio.Queue()
        self.go = asyncio.Semaphore(0)

    async def send(self, arrivals, cancelled):
        self.batches.put_nowait(([request.id for request in arrivals], list(cancelled)))
        await self.go.acquire()


def choices_of(handle):
    return [EngineRequest(id_, (1,), 1, SamplingParams()) for id_ in handle.choice_ids]


def test_whatever_comes_during_a_send_goes_in_order_in_the_next():
    async def scenario():
        replica = SlowReplica()
        replica_pool = ReplicaPool([replica], replica.rebuild, DEFAULT_SERVICE)
        dispatcher = Dispatcher(replica_pool)
        running = asyncio.create_task(replica_pool.run())
        with ExitStack() as open_handles:
            first, second, third = (open_handles.enter_context(dispatcher.admit()) for _ in "123")
            dispatcher.submit(first, choices_of(first))
            assert await replica.batches.get() == ([first.name], [])

            dispatcher.submit(second, choices_of(second))
            with dispatcher.admit() as brief:
                dispatcher.submit(brief, choices_of(brief))
            with dispatcher.admit():
                await asyncio.sleep(0)
            dispatcher.submit(third, choices_of(third))
            assert replica.batches.empty()

            replica.go.release()
            assert await replica.batches.get() == (
                [second.name, brief.name, third.name],
                [brief.name],
            )
        running.cancel()

    asyncio.run(scenario())


def test_a_request_that_is_still_tokenizing_fails_with_the_others():
    async def scenario():
        dispatcher = Dispatcher(ReplicaPool([ScriptedReplica()], None, DEFAULT_SERVICE))
        with dispatcher.admit() as handle:
            dispatcher.fail_all("rank 1 died")
            dispatcher.submit(handle, choices_of(handle))
            with pytest.raises(UnavailableError, match="rank 1 died"):
                await anext(handle.updates())

    asyncio.run(scenario())
