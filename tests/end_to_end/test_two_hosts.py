"""Two hosts, which are network namespaces, run the commands of docs/deployment.md."""

import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.inprocess import inprocess_server
from tests.support.network import two_hosts
from tests.support.nodes import descendants, running, spawned
from tests.support.server import ServerProcess, wait_until

PAGE = Path(__file__).parents[2] / "docs/deployment.md"
LONG = {"max_tokens": 400, "ignore_eos": True, "temperature": 1, "seed": 1, "trace": True}
GREEDY = {"max_tokens": 24, "ignore_eos": True, "temperature": 0, "trace": True}
STATUS = health_pb2.HealthCheckResponse


def from_the_page(start, first_host, model):
    line = re.search(rf"^\$ truedraft ({start}.*)$", PAGE.read_text(), re.MULTILINE)[1]
    line = re.sub(r"--model \S+", f"--model {model}", line)
    return shlex.split(line.replace("10.0.0.1", first_host.address))


def health(server):
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status


@contextmanager
def cluster(model, *flags):
    with two_hosts() as (first, second), ExitStack() as stack:
        joining = from_the_page("worker", first, model)
        worker = stack.enter_context(running(*joining, host=second))
        serving = from_the_page("serve .*--ray-head", first, model)
        process = stack.enter_context(spawned(*serving, *flags, host=first))
        server = ServerProcess(process)
        server.grpc_address = stack.enter_context(first.forwarded(server.grpc_address))
        server.http_address = stack.enter_context(first.forwarded(server.http_address))
        yield server, worker, second
        process.terminate()
        assert server.wait() == 0
        wait_until(lambda: not worker.children("ray"))
        assert worker.stop() == 0


@pytest.fixture(scope="module")
def digests(target):
    """Of one host at TP 1."""
    with inprocess_server(target) as alone:
        return [alone.client.generate("Go on", **each).logits_digest for each in (GREEDY, LONG)]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("given_up", [False, pytest.param(True, marks=pytest.mark.full)])
def test_two_hosts_equal_one_and_outlive_a_cut_link(target, digests, given_up):
    with (
        cluster(target, "--heartbeat-timeout=4", "--draft=none") as (server, worker, second),
        ThreadPoolExecutor() as pool,
        server.client() as client,
    ):
        # Waiting in shared memory for a rank on another host would never end.
        assert 'transport="gloo"' in server.http_get("/metrics")
        assert len(descendants(server.process.pid, "ray::RankActor")) == 1
        (far_rank,) = worker.children("ray::RankActor")
        assert client.generate("Go on", **GREEDY).logits_digest == digests[0]
        assert health(server) == STATUS.SERVING

        stream = client.stream("Go on", **LONG)
        next(stream)
        second.plug(False)
        rest = pool.submit(list, stream)
        wait_until(lambda: health(server) == STATUS.NOT_SERVING)
        cause = f"rank 1 on {second.address} froze or was cut off: no heartbeat within"
        wait_until(lambda: any(cause in line for line in server.log))
        if given_up:
            worker.wait_for("left the cluster")
        assert not rest.done() and not server.is_healthy()

        second.plug(True)
        assert rest.result()[-1].completion.logits_digest == digests[1]
        assert health(server) == STATUS.SERVING
        assert server.metric("truedraft_resumed_requests_total") >= 1
        (new_rank,) = worker.children("ray::RankActor")
        assert new_rank != far_rank
