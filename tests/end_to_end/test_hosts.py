"""`head`, `worker` and `serve --ray-address`, with every host on this machine's loopback."""

import json
import os
import shutil
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from tests.support.logits import load_reference
from tests.support.nodes import TOKEN, free_address, living, running, spawned
from tests.support.server import ServerProcess, wait_until
from tests.support.tiny_chains import TinyMtp

PORTS = ("--grpc-port=0", "--http-port=0")
REQUEST = {"max_tokens": 16, "temperature": 1, "seed": 1, "trace": True}
CHANGED = "model.layers.0.mlp.up_proj.weight"


def copy_model(target, folder, changed=False):
    """Each host finds its own `model`."""
    weights = shutil.copytree(target, folder / "model", dirs_exist_ok=True) / "model.safetensors"
    if changed:
        tensors = {name: each.clone() for name, each in load_file(weights).items()}
        tensors[CHANGED][3, 5] += 1
        save_file(tensors, weights)
    return folder


@contextmanager
def start_cluster(target, folder):
    address = free_address()
    near, far = copy_model(target, folder / "near"), copy_model(target, folder / "far")
    with ExitStack() as stack:

        def start(*arguments, cwd):
            return stack.enter_context(running(*arguments, "--log-format=json", cwd=cwd))

        def start_worker(cwd):
            return start(
                "worker", "--ray-address", address.replace("127.0.0.1", "localhost"), cwd=cwd
            )

        cluster = SimpleNamespace(
            address=address,
            near=near,
            far=far,
            start_worker=start_worker,
            start_head=lambda: start("head", "--address", address, cwd=near),
            serve=("serve", *PORTS, "--model=model", "--ray-address", address),
        )
        cluster.worker, cluster.head = start_worker(far), cluster.start_head()
        cluster.worker.wait_for("Joined the Ray cluster")
        yield cluster


@pytest.fixture(scope="module")
def cluster(target, tmp_path_factory):
    with start_cluster(target, tmp_path_factory.mktemp("hosts")) as cluster:
        yield cluster
        for command in (cluster.worker, cluster.head):
            children = command.children()
            assert command.stop() == 0
            assert not living(children)
            assert all(json.loads(line)["message"] for line in command.log)


def actors(cluster):
    titles = ("ray::Rank", "ray::Coord", "ray::HostAgent")
    return [p for node in (cluster.head, cluster.worker) for t in titles for p in node.children(t)]


@pytest.mark.parametrize("command", ["worker", pytest.param("serve", marks=pytest.mark.full)])
def test_a_wrong_token_is_refused(cluster, command):
    arguments = (
        cluster.serve if command == "serve" else ("worker", "--ray-address", cluster.address)
    )
    with running(*arguments, env={"RAY_AUTH_TOKEN": "another"}, cwd=cluster.near) as stranger:
        assert stranger.wait() == 1
    assert stranger.log == [
        f"error: the Ray head at {cluster.address} refused this host's token; "
        "RAY_AUTH_TOKEN must be the head's"
    ]


def test_a_host_with_other_weights_is_named(cluster, target):
    copy_model(target, cluster.far, changed=True)
    try:
        with running(*cluster.serve, "--tp=2", cwd=cluster.near) as server:
            assert server.wait() == 1
    finally:
        copy_model(target, cluster.far)
    assert server.log[-1] == (
        "error: host 127.0.0.1 holds another model than the server started with: "
        f"it differs in {CHANGED}"
    )
    wait_until(lambda: not actors(cluster))


@pytest.mark.full
def test_a_host_that_lacks_the_mtp_head_is_refused(cluster, target):
    TinyMtp(load_reference(target)).save(cluster.near / "model", target)
    try:
        with running(*cluster.serve, "--tp=2", cwd=cluster.near) as server:
            assert server.wait() == 1
    finally:
        copy_model(target, cluster.near)
    assert server.log[-1].endswith("only one of them has an MTP head")
    wait_until(lambda: not actors(cluster))


@pytest.mark.full
def test_cores_belong_to_one_server_until_it_is_killed(cluster):
    flags = (*cluster.serve, "--hosts=1", f"--cpu-bind={min(os.sched_getaffinity(0))}")
    with spawned(*flags, cwd=cluster.near) as process:
        first = ServerProcess(process)
        with running(*flags, cwd=cluster.near) as second:
            assert second.wait() == 1
        assert "another server on this Ray cluster has pinned CPU" in second.log[-1]
        assert first.is_healthy()
        (rank,) = cluster.head.children("ray::RankActor")
        rank.suspend()
        process.kill()
        wait_until(lambda: not actors(cluster))


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_a_host_is_replaced_by_a_sound_one_and_a_lost_head_ends_the_server(target, tmp_path):
    with (
        start_cluster(target, tmp_path) as cluster,
        spawned(*cluster.serve, "--tp=3", "--heartbeat-timeout=4", cwd=cluster.near) as process,
    ):
        server = ServerProcess(process)
        assert 'transport="shm+gloo"' in server.http_get("/metrics")
        with server.client() as client:
            before = client.generate("Go on", **REQUEST).logits_digest
            assert cluster.worker.stop() == 0
            cluster.start_worker(copy_model(target, tmp_path / "bad", changed=True))
            wait_until(lambda: any(f"differs in {CHANGED}" in line for line in server.log))
            assert not server.is_healthy()
            worker = cluster.start_worker(copy_model(target, tmp_path / "good"))
            assert client.generate("Go on", **REQUEST).logits_digest == before
            assert worker.children("ray::RankActor")

        assert cluster.head.stop() == 0
        assert server.wait() == 1
        assert server.log[-1].startswith("error: the Ray cluster is lost: "), server.log
        cluster.start_head()
        worker.wait_for("Joined the Ray cluster", times=2)


@pytest.mark.full
def test_a_token_can_come_from_a_file(cluster, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    (tmp_path / "token").write_text(TOKEN["RAY_AUTH_TOKEN"] + "\n")
    env = {"RAY_AUTH_TOKEN_PATH": str(tmp_path / "token")}
    with running("worker", "--ray-address", cluster.address, env=env) as worker:
        worker.wait_for("Joined the Ray cluster")
