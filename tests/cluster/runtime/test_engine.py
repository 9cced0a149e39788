"""The engine on real Ray actors, started again and again in this one process."""

import asyncio
import ipaddress
import os
import signal
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from llguidance import LLMatcher

from tests.support.coordinator import Output, make_request
from tests.support.tiny import save_tiny_dflash
from truedraft_cluster import engine as engine_module
from truedraft_cluster.config import EngineOptions
from truedraft_cluster.engine import start_engine
from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_workers.protocol.rank_config import Cores
from truedraft_workers.utils.startup import SetupError

REQUESTS = [
    make_request("greedy", range(40), 24, ignore_eos=True),
    make_request("sampled", range(7), 24, temperature=0.9, seed=5, ignore_eos=True),
]
CONSTRAINED = make_request("digits", range(40), 9, grammar=LLMatcher.grammar_from_regex("[0-9]{4}"))


# Those of a server that other tests still share.
_others = set()


def ray_processes():
    children = set(psutil.Process().children(recursive=True)) - _others
    return [p for p in children if p.name().startswith(("ray", "gcs_server"))]


def actors(kind):
    return [process for process in ray_processes() if kind in process.cmdline()[0]]


@pytest.fixture(autouse=True)
def nothing_is_left():
    handler = signal.getsignal(signal.SIGTERM)
    _others.update(ray_processes())
    yield
    assert ray_processes() == []
    assert "RAY_AUTH_TOKEN" not in os.environ
    assert signal.getsignal(signal.SIGTERM) is handler


async def generate(replica, requests):
    outputs = {request.id: Output() for request in requests}
    await replica.send(requests, [])
    while not all(output.updates and output.finish for output in outputs.values()):
        for update in await replica.receive():
            outputs[update.request_id].updates.append(update)
    return list(outputs.values())


async def receive_until_lost(replica):
    with pytest.raises(ReplicaLostError) as lost:
        while True:
            await replica.receive()
    for call in (replica.receive, replica.metrics, lambda: replica.send(REQUESTS[:1], [])):
        with pytest.raises(ReplicaLostError):
            await call()
    return str(lost.value)


def assert_closed_to_other_users():
    """Ray's Unix sockets ask for no token, and anybody can read a command line."""
    (raylet,) = [process for process in ray_processes() if process.name() == "raylet"]
    paths = {Path(each.laddr) for each in raylet.net_connections("unix") if each.laddr}
    assert paths
    for path in paths:
        assert any(folder.stat().st_mode & 0o077 == 0 for folder in path.parents)
    for process in ray_processes():
        assert os.environ["RAY_AUTH_TOKEN"] not in " ".join(process.cmdline())


@pytest.mark.full
def test_two_speculating_ranks_equal_one_plain_rank(model, monkeypatch, capfd):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    with start_engine(EngineOptions(model, prefix_cache=False)) as engine:
        assert_closed_to_other_users()
        plain = [
            asyncio.run(generate(engine.replicas[0], [r]))[0] for r in (*REQUESTS, CONSTRAINED)
        ]
    with pytest.raises(ReplicaLostError, match="stopped"):
        asyncio.run(engine.replicas[0].metrics())

    progress = []
    options = EngineOptions(
        model, draft=model, draft_quantize="none", width=3, tp=2, prefill_chunk=16
    )
    with start_engine(options, lambda *report: progress.append(report)) as engine:
        outputs = asyncio.run(generate(engine.replicas[0], REQUESTS))
        metrics = asyncio.run(engine.replicas[0].metrics()).decode()
        for _ in range(2):  # the first grammar's release is a plan without steps
            (constrained,) = asyncio.run(generate(engine.replicas[0], [CONSTRAINED]))

    plain_constrained = plain.pop()
    assert constrained.answer == plain_constrained.answer and constrained.text.isdigit()
    assert (plain_constrained.finish.cached_tokens, constrained.finish.cached_tokens) == (0, 32)
    assert [output.answer for output in outputs] == [output.answer for output in plain]
    assert [output.finish.spec.accept_rate for output in outputs] == [1, 1]
    assert "truedraft_spec_accept_rate 1.0" in metrics
    assert 'transport="shm"' in metrics
    _, done, total = progress[-1]
    assert done == total > 0
    assert os.environ["RAY_ADDRESS"] == "127.0.0.1:1"
    assert capfd.readouterr() == ("", "")


def test_ranks_are_pinned_listeners_are_local_and_an_idle_rank_s_death_is_noticed(model, capfd):
    with start_engine(EngineOptions(model, tp=2, transport="gloo")) as engine:
        processes = [psutil.Process(), *ray_processes()]
        listeners = [
            ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
            for process in processes
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert listeners
        assert all(address.is_loopback for address in listeners)
        assert {process.nice() for process in processes} == {os.nice(0)}

        ranks = actors("RankActor")
        pinned = [
            sorted(set().union(*(os.sched_getaffinity(thread.id) for thread in rank.threads())))
            for rank in ranks
        ]
        assert sorted(pinned) == sorted(map(sorted, engine.replicas[0].info.rank_cores))
        assert "libtorch" not in Path(f"/proc/{actors('Coordinator')[0].pid}/maps").read_text()

        ranks[0].kill()
        assert " died" in asyncio.run(receive_until_lost(engine.replicas[0]))
    assert capfd.readouterr() == ("", "")


@pytest.mark.full
@pytest.mark.parametrize(
    ("victim", "cause"),
    [("RankActor", r"rank [01] died"), ("CoordinatorActor", "the coordinator died")],
)
def test_a_death_in_mid_stream_loses_the_replica(model, victim, cause, capfd):
    async def stream(replica):
        # A wait that is given up must not swallow the updates that come later.
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(replica.receive(), 0.01)
        await replica.send([make_request("first", [1], 1)], [])
        assert (await replica.receive())[0].finish

        await replica.send([make_request(n, [n], 100, ignore_eos=True) for n in range(50)], [])
        await replica.receive()
        actors(victim)[-1].kill()
        raise ReplicaLostError(await receive_until_lost(replica))

    options = EngineOptions(model, tp=2, max_running_requests=1)
    with pytest.raises(ReplicaLostError, match=cause), start_engine(options) as engine:
        asyncio.run(stream(engine.replicas[0]))
    assert capfd.readouterr() == ("", "")


@pytest.mark.full
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rank_cores": (Cores((0,), True), Cores((99_999,), True))}, "^rank 1 failed: OSError"),
        ({"isa": "mmx"}, "^(?!rank).*mmx"),
    ],
    ids=["one rank crashes", "ranks refuse"],
)
def test_a_rank_that_cannot_start_gives_one_line(model, changes, message, monkeypatch, caplog):
    plan = engine_module.plan_replicas
    monkeypatch.setattr(
        engine_module, "plan_replicas", lambda *args: (replace(plan(*args)[0], **changes),)
    )
    with (
        pytest.raises(SetupError, match=message) as error,
        start_engine(EngineOptions(model, tp=2)),
    ):
        pytest.fail("the engine started")
    assert "\n" not in str(error.value)
    # A crash is a bug and gets its traceback. A refusal is not.
    assert ("in _pin_process" in caplog.text) == ("rank_cores" in changes)


def test_an_unknown_kernel_set_is_refused(model, monkeypatch):
    monkeypatch.setenv("TRUEDRAFT_ISA", "mmx")
    with pytest.raises(SetupError, match="mmx"), start_engine(EngineOptions(model)):
        pytest.fail("the engine started")


def test_a_dflash_drafter_is_refused_as_a_target(model, tmp_path):
    options = EngineOptions(str(save_tiny_dflash(tmp_path / "dflash", Path(model))))
    with pytest.raises(SetupError, match="is a DFlash drafter"), start_engine(options):
        pytest.fail("the engine started")
