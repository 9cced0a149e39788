"""Runs the rendered pods' own commands, with TLS, a key, and a gated model on a mock hub."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.helm.chart import KUBERAY, NAME
from tests.helm.cluster import MODEL, PROMPT, TOKENS, Cluster
from tests.support.decoding import LIMITS, Job, decode
from tests.support.ranks import LocalRanks
from tests.support.server import PATIENCE_SECONDS, wait_until
from tests.support.tiny import save_tiny
from tests.support.tools import find_tool
from truedraft_workers.loader.checkpoint import open_checkpoint

SERVER, WORKER = f"{NAME}-server-0", f"{NAME}-worker1-0"
TWO_HOSTS = {"hostsPerServer": 2, "tp": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def answer(model):
    """What every layout must answer to `Cluster.generate`."""
    with LocalRanks(open_checkpoint(str(model)), None, LIMITS) as ranks:
        return decode(ranks, [Job(tuple(PROMPT.encode()), TOKENS)])[0].tokens


@pytest.fixture
def cluster(tmp_path, model):
    find_tool("bwrap")
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path, model)


@pytest.mark.full
@pytest.mark.parametrize("preset", ["cpu", "numa"])
def test_one_pod_is_alive_while_it_downloads_and_then_answers(cluster, answer, preset):
    cluster.hub.open.clear()
    node = cluster.install(preset, revision=cluster.commit)
    [pod] = node.start()
    server = pod.containers["server"]
    wait_until(lambda: pod.passes("startupProbe"))
    assert pod.passes("livenessProbe")
    assert not pod.passes("readinessProbe")

    cluster.hub.open.set()
    node.wait_until_ready()
    assert cluster.generate() == answer
    assert cluster.complete(key="wrong").status == 401
    assert list(pod.volumes["cache"].rglob("model.safetensors"))
    assert server.execute("id", "-u").stdout == "10001\n"
    assert "Read-only" in server.execute("touch", "/file").stdout

    server.terminate()
    assert server.wait() == 0
    assert [json.loads(line) for line in server.log.splitlines()]


def test_two_pods_answer_and_the_worker_outlives_the_servers_drain(cluster, answer):
    node = cluster.install("cpu", **TWO_HOSTS, drainSeconds=2 * PATIENCE_SECONDS)
    [worker] = node.start(WORKER)
    assert not worker.passes("readinessProbe")
    server = node.start(SERVER)[0].containers["server"]
    node.wait_until_ready()
    assert cluster.generate() == answer
    assert list(worker.volumes["cache"].rglob("model.safetensors"))

    with ThreadPoolExecutor() as pool:
        statuses = pool.submit(worker.stop)
        try:
            server.run_pre_stop()
            stream = cluster.complete(stream=True, max_tokens=100)
            stream.readline()
        finally:
            server.terminate()
        *_, last, done = stream.read().decode().split("data: ")
        assert json.loads(last)["choices"][0]["finish_reason"] == "length"
        assert done.strip() == "[DONE]"
        assert server.wait() == 0
        # Sooner than the drain may take, or it would be there to join the next server.
        assert statuses.result(PATIENCE_SECONDS) == [0]


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="there is a GPU")
def test_the_gpu_preset_stops_with_one_line_without_a_gpu(cluster):
    [pod] = cluster.install("gpu").start()
    server = pod.containers["server"]
    assert server.wait() != 0
    [line] = server.log.splitlines()
    assert "--device cuda needs a GPU" in line


@pytest.mark.full
def test_a_later_server_gives_the_same_answer_after_the_hub_has_moved_on(cluster, answer, tmp_path):
    node = cluster.install("cpu", servers=2)
    node.start(SERVER)
    cluster.hub.publish(MODEL, save_tiny(tmp_path / "later", seed=1))
    node.kill(SERVER)
    [pod] = node.start(f"{NAME}-server-1")
    node.wait_until_ready()
    assert cluster.generate() == answer
    snapshots = pod.volumes["cache"].glob("hub/*/snapshots/*")
    assert [folder.name for folder in snapshots] == [cluster.commit]


@pytest.mark.full
def test_either_pod_can_come_back_at_a_new_address(cluster, answer):
    node = cluster.install("cpu", **TWO_HOSTS)
    server, _ = node.start()
    node.wait_until_ready()
    downloads = cluster.hub.downloads().count("model.safetensors")

    node.kill(WORKER)
    wait_until(lambda: not server.passes("readinessProbe"))
    assert server.passes("livenessProbe")
    for name in (WORKER, SERVER):
        node.start(name)
        node.wait_until_ready()
        assert cluster.generate() == answer
    assert cluster.hub.downloads().count("model.safetensors") == downloads == 2


@pytest.mark.full
def test_either_container_can_restart_among_its_leftovers(cluster, answer):
    node = cluster.install("cpu", **TWO_HOSTS)
    server, worker = node.start()
    node.wait_until_ready()
    for pod in (worker, server):
        pod.restart()
        wait_until(lambda: not server.passes("readinessProbe"))
        node.wait_until_ready()
        assert cluster.generate() == answer


@pytest.mark.full
def test_a_worker_joins_the_server_with_its_own_index(cluster, answer):
    node = cluster.install("cpu", **TWO_HOSTS, servers=2, drainSeconds=0)
    server, worker = node.start(f"{NAME}-server-1", f"{NAME}-worker1-1")
    node.wait_until_ready()
    assert cluster.generate() == answer

    # Evicted alone, it does not wait for ever for a server that stays.
    assert worker.stop() == [0]
    assert server.passes("livenessProbe")


@pytest.mark.full
def test_a_ray_clusters_pods_answer(cluster, answer):
    node = cluster.install("cpu", **TWO_HOSTS, **KUBERAY)
    head, worker = node.start()
    node.wait_until_ready()
    assert cluster.generate() == answer

    # KubeRay holds each worker back until this passes.
    check = "env", "RAY_AUTH_MODE=token", "ray", "health-check", "--address", f"{head.ip}:6379"
    ran = worker.containers["worker"].execute(*check)
    assert ran.returncode == 0, ran.stdout

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda pod: pod.stop(), (head, worker))) == [[0, 0], [0]]
