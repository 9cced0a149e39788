"""Replicas on real Ray actors are lost in every way, and rebuilt."""

import asyncio
import os
import re
import shutil
import signal
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import ray
from safetensors.torch import load_file, save, save_file

from tests.support.coordinator import make_request
from tests.support.nodes import descendants, living, spawned
from tests.support.server import ServerProcess, wait_until
from tests.support.tiny import save_tiny_dflash
from truedraft_cluster.config import ClusterOptions, EngineOptions
from truedraft_cluster.engine import start_engine
from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_cluster.runtime.replica import ReplicaActors
from truedraft_workers.ops import kernel_sets
from truedraft_workers.utils.startup import SetupError, WeightsChangedError

QUICK = ClusterOptions(heartbeat_timeout_seconds=2)
REQUEST = make_request("traced", range(9), 8, temperature=0.9, seed=5, ignore_eos=True)


@pytest.fixture
def ours():
    """Finds the Ray processes that began with this test, and checks that none outlives it."""
    before = set(descendants(os.getpid()))

    def find(title="ray::"):
        return [each for each in descendants(os.getpid(), title) if each not in before]

    yield find
    assert find("ray") == []


async def tokens_of(replica):
    await replica.send([REQUEST], [])
    updates = []
    while not (updates and updates[-1].finish):
        updates += await replica.receive()
    return [token for update in updates for token in update.token_ids]


async def loss_of(*calls):
    losses = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(loss, ReplicaLostError) for loss in losses), losses
    (cause,) = set(map(str, losses))
    return cause


def untimed(info):
    return replace(info, rank=replace(info.rank, rough_costs=None))


def ray_folder():
    return Path(ray._private.worker._global_node.get_session_dir_path())


def resources(ours):
    groups = ray.util.placement_group_table().values()
    return {
        "processes": len(ours()),
        "groups": sum(group["state"] != "REMOVED" for group in groups),
        "files": Counter(
            re.sub(r"[0-9a-f]*\d[0-9a-f]*", "", path.name) for path in ray_folder().rglob("*")
        ),
        "shared": sorted(Path("/dev/shm").glob(f"{ray_folder().parents[1].name}*")),
    }


@pytest.mark.full
def test_frozen_processes_are_noticed_ended_and_leave_nothing(model, ours, caplog, capfd):
    async def scenario(engine):
        (replica,) = engine.replicas
        expected, before = await tokens_of(replica), resources(ours)

        (coordinator,) = ours("ray::CoordinatorActor")
        coordinator.suspend()
        cause = await loss_of(replica.receive(), replica.metrics(), replica.send([], []))
        assert cause == "the coordinator froze: no heartbeat within --heartbeat-timeout (2 s)"

        def load_on_a_frozen_rank(actors, *arguments, load=ReplicaActors.load):
            """A tiny model loads too soon for a poll to catch its rank at it."""
            _, rank = actors._actors
            psutil.Process(rank.identity.result().pid).suspend()
            assert coordinator not in ours()
            return load(actors, *arguments)

        (Path("/dev/shm") / f"{ray_folder().parents[1].name}-0-0").touch()
        with (
            patch.object(ReplicaActors, "load", load_on_a_frozen_rank),
            pytest.raises(SetupError, match=r"^rank 0 froze"),
        ):
            await engine.rebuild(0)

        rebuilt = await engine.rebuild(0)
        assert await tokens_of(rebuilt) == expected
        assert untimed(rebuilt.info) == untimed(replica.info)
        assert resources(ours) == before

        # The engine stops in the middle of this one.
        old = set(ours("ray::RankActor"))
        rebuilding = asyncio.create_task(engine.rebuild(0))
        await asyncio.to_thread(wait_until, lambda: set(ours("ray::RankActor")) - old)
        assert not rebuilding.done()
        assert await loss_of(rebuilt.receive()) == "the replica is being rebuilt"

    with start_engine(EngineOptions(model, cluster=QUICK)) as engine:
        asyncio.run(scenario(engine))
    output, errors = capfd.readouterr()
    # gRPC remarks on each fork if an earlier test has left its threads in this process.
    assert (output, [line for line in errors.splitlines() if "fork_posix" not in line]) == ("", [])
    assert set(caplog.messages) <= {kernel_sets.unproven(kernel_sets.choose(None))}


@pytest.mark.full
def test_a_round_has_a_deadline_and_other_weights_are_refused(model, ours, tmp_path):
    weights = shutil.copytree(model, tmp_path / "model") / "model.safetensors"

    async def scenario(engine):
        (replica,) = engine.replicas
        ours("ray::RankActor")[0].suspend()
        await replica.send([REQUEST], [])
        cause = await loss_of(replica.receive())
        assert cause == "rank 0 did not end a round within --step-timeout (1 s)"

        others = {name: each + 1 for name, each in load_file(weights).items()}
        weights.write_bytes(save(others))
        with pytest.raises(
            WeightsChangedError, match="has changed since it was opened: it differs"
        ):
            await engine.rebuild(0)

    slow = ClusterOptions(step_timeout_seconds=1, heartbeat_timeout_seconds=600)
    with start_engine(EngineOptions(str(weights.parent), cluster=slow)) as engine:
        asyncio.run(scenario(engine))


@pytest.mark.full
def test_a_rebuild_is_unharmed_by_files_that_took_the_names_of_the_old(model, ours, tmp_path):
    target = shutil.copytree(model, tmp_path / "model")
    draft = save_tiny_dflash(tmp_path / "draft", target)

    async def scenario(engine):
        expected = await tokens_of(engine.replicas[0])
        for weights in tmp_path.glob("*/model.safetensors"):
            save_file({n: each + 1 for n, each in load_file(weights).items()}, tmp_path / "new")
            (tmp_path / "new").replace(weights)
        (target / "tokenizer.json").unlink()
        rebuilt = await engine.rebuild(0)
        assert await tokens_of(rebuilt) == expected
        assert (
            rebuilt.info.rank.system_fingerprint == engine.replicas[0].info.rank.system_fingerprint
        )

    with start_engine(EngineOptions(str(target), draft=str(draft), width=3, tp=2)) as engine:
        asyncio.run(scenario(engine))


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_many_rebuilds_leak_nothing_and_spare_the_other_replica(model, ours, caplog):

    def usage():
        me = psutil.Process()
        return me.num_fds(), me.num_threads(), threading.active_count()

    async def scenario(engine):
        expected, before = await tokens_of(engine.replicas[0]), resources(ours)
        others, used = set(ours("ray::RankActor")), None
        for _ in range(50):
            assert await tokens_of(await engine.rebuild(1)) == expected
            others &= set(ours("ray::RankActor"))
            used = used or usage()
        assert len(others) == 2 and await tokens_of(engine.replicas[0]) == expected
        assert resources(ours) == before
        assert all(now <= first + 5 for now, first in zip(usage(), used, strict=True))

    with start_engine(EngineOptions(model, tp=2, replicas=2, cluster=QUICK)) as engine:
        caplog.clear()
        asyncio.run(scenario(engine))
    assert caplog.messages == []


@pytest.mark.full
@pytest.mark.parametrize("daemon", ["raylet", "gcs_server"])
def test_a_suspended_server_goes_on_and_one_without_ray_exits(model, daemon):
    flags = ("--grpc-port=0", "--http-port=0", "--heartbeat-timeout=2")
    with spawned("serve", "--model", model, *flags, env={}) as process:
        server = ServerProcess(process)
        everyone = [psutil.Process(process.pid), *descendants(process.pid)]
        for number in (signal.SIGSTOP, signal.SIGCONT):
            for each in everyone:
                each.send_signal(number)
            threading.Event().wait(4)
        assert server.is_healthy()
        assert not any("lost" in line for line in server.log)

        descendants(process.pid, daemon)[0].kill()
        assert server.wait() == 1
        assert server.log[-1] == (
            f"error: the Ray cluster is lost: its {daemon} process was killed by signal 9"
        )
        wait_until(lambda: not living(everyone))
