"""Whatever its options, a request that loses replicas on its way gets the undisturbed answer."""

import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tests.support import mixed
from tests.support.chat_models import VOCAB_SIZE, save_chat_model
from tests.support.inprocess import LocalReplica, inprocess_server
from tests.support.tiny import EOS_ID, save_tiny_dflash
from tests.support.web import web_client
from truedraft_cluster.protocol.engine import ReplicaLostError

CASES = [(1, "dflash", 0), (2, "lookup", 1)] + [
    pytest.param(1 + seed % 3, ("dflash", "self")[seed % 2], seed, marks=pytest.mark.full)
    for seed in range(2, 8)
]


def losing_updates(rng):
    """A `receive` whose replica dies with a round undelivered, but never with a lone request."""
    receive = LocalReplica.receive

    async def lossy(replica):
        updates = await receive(replica)
        running = replica.coordinator.metrics.registry.get_sample_value(
            "truedraft_running_requests"
        )
        if running > 1 and rng.random() < 0.04:
            raise ReplicaLostError("the coordinator died")
        return updates

    return mock.patch.object(LocalReplica, "receive", lossy)


@pytest.mark.parametrize(("replicas", "drafter", "seed"), CASES)
def test_any_request_outlives_its_replicas(tmp_path, replicas, drafter, seed):
    rng = random.Random(seed)
    model = save_chat_model(tmp_path / "model", num_hidden_layers=2)
    draft = str(save_tiny_dflash(tmp_path / "draft", model)) if drafter == "dflash" else drafter
    with (
        inprocess_server(model, draft=draft, width=3, replicas=replicas) as served,
        web_client(served.server.http_address) as web,
    ):
        cases = []
        for _ in range(24):
            request = mixed.random_request(rng, range(EOS_ID, VOCAB_SIZE), reasons=True)
            request |= mixed.random_stops(rng, served.client.generate(**request))
            way = rng.choice(list(mixed.WAYS))
            cases.append((way, request, way(served.client, web, request)))

        def check(case):
            way, request, expected = case
            assert way(served.client, web, request) == expected, (way.__name__, request)

        def resumed():
            lines = web.http.get("/metrics").text.splitlines()
            return next(float(x.split()[1]) for x in lines if x.startswith("truedraft_resumed_r"))

        with losing_updates(rng), ThreadPoolExecutor(8) as clients:
            while resumed() < 20:
                list(clients.map(check, cases))
        assert all(replica.coordinator.audit() == [] for replica in served.replicas)
