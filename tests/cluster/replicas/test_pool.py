"""Requests outlive their replicas, and only one that causes the losses is failed."""

import asyncio
import logging
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tests.support import mixed
from tests.support.chat_models import VOCAB_SIZE, save_chat_model
from tests.support.inprocess import LocalReplica, inprocess_server
from tests.support.tiny import EOS_ID, save_tiny_dflash
from tests.support.toy_pool import ROOM, toy_pool
from tests.support.web import web_client
from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_cluster.replicas import pool
from truedraft_cluster.replicas.client import CLEARING_ROUNDS
from truedraft_workers.utils.startup import SetupError, WeightsChangedError

WHOLE = list(range(40))
BLAMED = "it brought a replica down while running alone: rank 0 died"
CASES = [(2, "lookup", 1)] + [
    pytest.param(1 + seed % 3, ("dflash", "self")[seed % 2], seed, marks=pytest.mark.full)
    for seed in (0, *range(2, 8))
]


async def kill_after(toy, key, tokens, index=0):
    await toy.until(lambda: len(toy.tokens(key)) >= tokens)
    victim, rebuilds = toy.replicas[index], toy.rebuilds
    victim.death = "rank 0 died"
    await toy.until(lambda: toy.rebuilds > rebuilds)


async def test_a_request_that_runs_alone_outlives_any_number_of_losses_if_it_gets_on(caplog):
    caplog.set_level(logging.INFO)
    async with toy_pool() as toy:
        toy.submit("a", 200)
        for _ in range(5):
            await kill_after(toy, "a", len(toy.tokens("a")) + CLEARING_ROUNDS)

        assert await toy.endings("a") == ["stop"]
        assert toy.tokens("a") == list(range(200))
        assert await toy.metric("replica_restarts_total") == {"0": 5}
        assert await toy.metric("resumed_requests_total") == {None: 5}
        assert await toy.metric("recovery_seconds_count") == {None: 5}
    assert "replica 0 is lost, and will be rebuilt: rank 0 died" in caplog.text
    assert [r.request_id for r in caplog.records if "will go on" in r.message] == ["a"] * 5


async def test_requests_go_on_elsewhere_while_their_replica_is_rebuilt():
    async with toy_pool(2) as toy:
        toy.obstacles.append(asyncio.Event())
        for key in "ab":
            toy.submit(key)
        await kill_after(toy, "a", 5)

        assert await toy.endings("a", "b") == ["stop", "stop"]
        assert toy.tokens("a") == toy.tokens("b") == WHOLE
        assert toy.pool.outage is None
        assert await toy.metric("replica_up") == {"0": 0, "1": 1}
        assert await toy.metric("spec_accept_length") == {"1": 2.5}


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("position", [0, 30])
@pytest.mark.parametrize("place", [0, 2, 11])
async def test_only_the_request_that_crashes_alone_is_failed(size, position, place):
    rounds = []

    def crashes(running):
        if crashed := running.get("bad") == position:
            rounds.append(set(running))
        return crashed

    keys = [str(number) for number in range(3 * ROOM)]
    async with toy_pool(size, crashes) as toy:
        for key in [*keys[:place], "bad", *keys[place:]]:
            toy.submit(key)

        assert await toy.endings("bad", *keys) == [BLAMED] + ["stop"] * len(keys)
        assert all(toy.tokens(key) == WHOLE for key in keys)
        assert toy.tokens("bad") == WHOLE[:position]
        assert len(rounds) == 3 and rounds[-1] == {"bad"}
        assert await toy.metric("crashing_requests_total") == {None: 1}


async def test_a_request_that_gets_a_token_further_with_each_crash_is_failed_too():
    async with toy_pool(1, lambda running: running["a"] > toy.rebuilds) as toy:
        toy.submit("a")

        assert await toy.endings("a") == [BLAMED]
        assert toy.tokens("a") == WHOLE[:5]


async def test_losses_in_quick_succession_blame_nobody_who_gets_on():
    async with toy_pool() as toy:
        keys = "abcd"
        for key in keys:
            toy.submit(key)
        for _ in range(8):
            rebuilds, before = toy.rebuilds, sum(map(len, map(toy.tokens, keys)))
            await toy.until(lambda n=before: sum(map(len, map(toy.tokens, keys))) > n)
            toy.replicas[0].death = "rank 0 died"
            await toy.until(lambda n=rebuilds: toy.rebuilds > n)

        assert await toy.endings(*keys) == ["stop"] * 4
        assert all(toy.tokens(key) == WHOLE for key in keys)


async def test_requests_that_crash_only_together_both_finish():
    async with toy_pool(1, lambda running: {"a", "b"} <= set(running)) as toy:
        for key in "ab":
            toy.submit(key)

        assert await toy.endings("a", "b") == ["stop", "stop"]
        assert toy.tokens("a") == toy.tokens("b") == WHOLE
        assert not any(update.text for key in "ab" for update in toy.updates[key])


async def test_replicas_that_are_lost_together_blame_nobody():
    async with toy_pool(4) as toy:
        toy.obstacles += [host_is_back := asyncio.Event()] * 4
        toy.submit("a")
        for index in range(4):
            await kill_after(toy, "a", 1, index)
        assert toy.pool.outage == "recovering: rank 0 died"
        host_is_back.set()

        assert await toy.endings("a") == ["stop"]
        assert toy.tokens("a") == WHOLE


async def test_a_host_with_two_replicas_takes_no_stream_with_it():
    async with toy_pool(4) as toy:
        toy.obstacles += [asyncio.Event()] * 2
        keys = "abcdefgh"
        for key in keys:
            toy.submit(key)
        await toy.until(lambda: all(map(toy.tokens, keys)))
        toy.replicas[0].death = toy.replicas[1].death = "rank 0 was cut off"

        assert await toy.endings(*keys) == ["stop"] * len(keys)
        assert all(toy.tokens(key) == WHOLE for key in keys)


async def test_a_suspect_whose_replica_stays_away_goes_on_elsewhere():
    async with toy_pool(3, recovery_seconds=0.01) as toy:
        toy.obstacles += [asyncio.Event()] * 2
        toy.submit("a")
        for index in range(2):
            await kill_after(toy, "a", len(toy.tokens("a")) + 3, index)

        assert await toy.endings("a") == ["stop"]
        assert toy.tokens("a") == WHOLE


async def test_a_failed_rebuild_is_tried_again_and_a_long_outage_refuses(monkeypatch, caplog):
    monkeypatch.setattr(pool, "FIRST_BACKOFF_SECONDS", 0.001)
    async with toy_pool(recovery_seconds=0.01) as toy:
        toy.obstacles += [SetupError("no memory"), SetupError("no memory"), gate := asyncio.Event()]
        toy.submit("a")
        await kill_after(toy, "a", 3)

        (ending,) = await toy.endings("a")
        assert ending.startswith("unavailable: no replica has been up for 0.01 s; recovering: ")
        assert toy.pool.refusal

        gate.set()
        await toy.until(lambda: toy.pool.outage is None)
        toy.submit("b")
        assert await toy.endings("b") == ["stop"]
        assert toy.pool.refusal is None
    assert caplog.text.count("could not be rebuilt") == 2


async def test_a_request_can_be_cancelled_while_it_waits():
    async with toy_pool() as toy:
        toy.obstacles.append(gate := asyncio.Event())
        for key in "ab":
            toy.submit(key)
        await kill_after(toy, "a", 3)
        assert await toy.metric("waiting_requests") == {None: 2}
        toy.pool.tracker.cancel("a")

        assert await toy.endings("a") == ["abort"]
        assert toy.updates["a"][-1].finish.completion_tokens == len(toy.tokens("a"))
        gate.set()
        assert await toy.endings("b") == ["stop"]
        assert [request.id for request in toy.replicas[0].arrivals] == ["b"]


@pytest.mark.parametrize("seed", range(60))
async def test_any_mix_of_losses_and_cancellations_repeats_and_skips_nothing(seed):
    rng = random.Random(seed)
    rate, lone_crashes = rng.choice([0.01, 0.05, 0.2]), set()

    def crashes(running):
        if (crashed := rng.random() < rate) and len(running) == 1:
            lone_crashes.update(running)
        return crashed

    keys, cancelled = [str(number) for number in range(20)], set()
    async with toy_pool(rng.randint(1, 3), crashes) as toy:
        for count, key in enumerate(keys, 1):
            toy.submit(key, emitted=tuple(range(rng.choice([0, 0, 7]))))
            for _ in range(rng.randint(0, 12)):
                await asyncio.sleep(0)
            if rng.random() < 0.3:
                cancelled.add(victim := rng.choice(keys[:count]))
                toy.pool.tracker.cancel(victim)

        for key, ending in zip(keys, await toy.endings(*keys), strict=True):
            tokens = toy.tokens(key)
            assert tokens == WHOLE[: len(tokens)]
            expected = {"stop": tokens == WHOLE, "abort": key in cancelled}
            assert expected.get(ending, ending == BLAMED and key in lone_crashes)
        assert await toy.metric("waiting_requests") == {None: 0}
        assert not toy.pool.tracker._requests


async def test_requests_do_not_wait_for_weights_that_have_changed(monkeypatch):
    monkeypatch.setattr(pool, "FIRST_BACKOFF_SECONDS", 0.001)
    async with toy_pool(recovery_seconds=5) as toy:
        toy.obstacles += [WeightsChangedError("m has changed"), gate := asyncio.Event()]
        toy.submit("a")
        await kill_after(toy, "a", 3)
        assert await toy.endings("a") == ["unavailable: no replica can be rebuilt: m has changed"]

        gate.set()
        await toy.until(lambda: toy.pool.refusal is None)
        toy.submit("b")
        assert await toy.endings("b") == ["stop"]


async def test_requests_wait_for_a_replica_whose_weights_may_be_sound(monkeypatch):
    monkeypatch.setattr(pool, "FIRST_BACKOFF_SECONDS", 600)
    async with toy_pool(2) as toy:
        toy.obstacles += [WeightsChangedError("m has changed"), gate := asyncio.Event()]
        for replica in toy.replicas:
            replica.death = "rank 0 died"
        toy.submit("a")
        await toy.until(lambda: toy.rebuilds == 2)
        gate.set()
        assert await toy.endings("a") == ["stop"]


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
