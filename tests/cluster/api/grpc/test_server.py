import http.client
import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import truedraft
from tests.support.inprocess import inprocess_server
from tests.support.scripted import (
    ANY_PORTS,
    DEFAULT_SERVICE,
    METRICS,
    PATIENCE_SECONDS,
    ScriptedReplica,
    answer,
    scripted_engine,
    scripted_server,
    start_and_stall,
)
from tests.support.server import wait_until
from tests.support.tiny import edit_json, save_tiny
from tests.support.web import web_client
from truedraft_cluster.config import ListenOptions, ServiceOptions
from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_cluster.server import start_server
from truedraft_workers.utils.startup import SetupError


def get(address, path):
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read()


def grpc_health(address):
    """The statuses of the whole server and of the generation service."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        return {
            health_pb2.HealthCheckResponse.ServingStatus.Name(
                check(health_pb2.HealthCheckRequest(service=name)).status
            )
            for name in ("", "truedraft.v1.GenerationService")
        }


def ports_of(server):
    addresses = (server.grpc_address, server.http_address)
    return ListenOptions("127.0.0.1", *(int(address.rsplit(":", 1)[1]) for address in addresses))


def setup_error(listen, service=DEFAULT_SERVICE):
    def never(wait):
        pytest.fail("the engine was started")

    with (
        scripted_engine(ScriptedReplica(), on_start=never) as options,
        pytest.raises(SetupError) as refusal,
        start_server(options, listen, service=service),
    ):
        pass
    return str(refusal.value)


@pytest.fixture
def free_ports():
    with scripted_server() as served:
        return ports_of(served.server)


def test_a_serving_server_is_healthy_and_has_metrics_and_nothing_else(served):
    assert grpc_health(served.address) == {"SERVING"}
    assert get(served.server.http_address, "/health") == (200, b"ok\n")
    status, page = get(served.server.http_address, "/metrics")
    assert status == 200 and page.startswith(METRICS)
    for path in ("/", "/docs", "/redoc", "/openapi.json"):
        assert get(served.server.http_address, path)[0] == 404


def test_both_ports_answer_that_the_model_is_loading(free_ports):
    grpc_address = f"127.0.0.1:{free_ports.grpc_port}"

    def while_loading(wait):
        wait()
        assert grpc_health(grpc_address) == {"NOT_SERVING"}
        status, body = get(f"127.0.0.1:{free_ports.http_port}", "/health")
        assert (status, body) == (503, b"the model is still loading\n")
        assert get(f"127.0.0.1:{free_ports.http_port}", "/live") == (200, b"ok\n")
        with (
            truedraft.Client(grpc_address) as client,
            pytest.raises(truedraft.UnavailableError, match="still loading"),
        ):
            client.generate("hi")

    with (
        scripted_engine(ScriptedReplica(), on_start=while_loading) as options,
        start_server(options, free_ports),
    ):
        assert grpc_health(grpc_address) == {"SERVING"}


def test_health_follows_a_recovery_and_a_stream_outlives_it(served):
    http = served.server.http_address
    served.replica.script = start_and_stall
    stream = served.client.stream("hi")
    assert next(stream).text == "a"
    served.replica.script = lambda request: answer(request)[len(request.emitted) :]

    served.replica.emit(ReplicaLostError("rank 1 died"))

    wait_until(lambda: grpc_health(served.address) == {"NOT_SERVING"})
    assert get(http, "/health") == (503, b"recovering: rank 1 died\n")
    assert get(http, "/live") == (200, b"ok\n")
    assert b'truedraft_replica_up{replica="0"} 0.0' in get(http, "/metrics")[1]
    later = served.client.stream("later")

    served.replica.finish_rebuild()

    assert "".join(chunk.text for chunk in stream) == "é!"
    assert "".join(chunk.text for chunk in later) == "aé!"
    wait_until(lambda: grpc_health(served.address) == {"SERVING"})
    assert get(http, "/health") == (200, b"ok\n")


def test_a_loss_that_no_rebuild_can_mend_ends_every_request_and_the_server(served):
    served.replica.script = start_and_stall
    streams = [served.client.stream("hi") for _ in range(3)]
    for stream in streams:
        next(stream)

    served.replica.emit(ReplicaLostError("rank 1 died"))
    served.replica.finish_rebuild(ReplicaLostError("Ray has stopped"))

    with pytest.raises(ReplicaLostError, match="Ray has stopped"):
        served.server.wait()
    for stream in [*streams, served.client.stream("later")]:
        with pytest.raises(truedraft.UnavailableError, match="Ray has stopped"):
            next(stream)
    assert grpc_health(served.address) == {"NOT_SERVING"}
    for path in ("/health", "/metrics"):
        assert get(served.server.http_address, path) == (503, b"Ray has stopped\n")


def test_a_drain_refuses_new_requests_and_waits_for_open_ones(served):
    served.replica.script = start_and_stall
    next(stream := served.client.stream("hi"))
    request = served.replica.next_arrival()
    next(aborted := served.client.stream("hi", request_id="b"))

    assert not served.server.drain(0)

    wait_until(lambda: grpc_health(served.address) == {"NOT_SERVING"})
    assert get(served.server.http_address, "/health") == (503, b"the server is shutting down\n")
    assert get(served.server.http_address, "/metrics")[0] == 200
    with pytest.raises(truedraft.UnavailableError, match="shutting down"):
        served.client.generate("later")
    assert served.client.abort("b")
    served.replica.emit(answer(request)[1:])
    assert served.server.drain(PATIENCE_SECONDS)
    assert next(aborted).completion.finish_reason == "abort"
    assert "".join(chunk.text for chunk in stream) == "é!"


@contextmanager
def balancer(addresses):
    """Sends each new connection to whichever address is last, as a Service does."""

    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(addresses[-1].rsplit(":", 1)) as backend:
                threading.Thread(target=pump, args=(self.request, backend), daemon=True).start()
                pump(backend, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def test_a_drain_sends_connected_clients_to_another_server(served):
    addresses = [served.address]
    served.replica.script = start_and_stall
    with (
        scripted_server() as other,
        balancer(addresses) as address,
        truedraft.Client(address, resume_timeout=0) as client,
        web_client(served.server.http_address) as web,
    ):
        next(stream := client.stream("hi"))
        addresses.append(other.address)
        served.server.drain(0)

        assert client.generate("hi").text == "aé!"
        assert other.replica.next_arrival()
        refusal = web.post("/generate", text="hi")
        assert (refusal.status_code, refusal.headers["connection"]) == (503, "close")
        served.replica.emit(answer(served.replica.next_arrival())[1:])
        assert "".join(chunk.text for chunk in stream) == "é!"


def test_ctrl_c_interrupts_waiting_and_open_streams_end_as_unavailable():
    with pytest.raises(KeyboardInterrupt), scripted_server() as served:
        served.replica.script = start_and_stall
        client = truedraft.Client(served.address, resume_timeout=0)
        stream = client.stream("hi")
        next(stream)
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        served.server.wait()

    with client, pytest.raises(truedraft.UnavailableError, match="shutting down"):
        next(stream)


def test_servers_can_follow_one_another_on_the_same_ports(free_ports):
    for _ in range(3):
        with scripted_server(listen=free_ports) as served:
            assert served.client.generate("hi").text == "aé!"
            assert get(served.server.http_address, "/health")[0] == 200
        served.server.wait()

    assert "front-door" not in {thread.name for thread in threading.enumerate()}


def test_a_failed_start_gives_the_ports_back(free_ports):
    def fail(wait):
        wait()
        raise SetupError("no such model")

    with (
        scripted_engine(ScriptedReplica(), on_start=fail) as options,
        pytest.raises(SetupError, match="no such model"),
        start_server(options, free_ports),
    ):
        pass

    with scripted_server(listen=free_ports) as served:
        assert ports_of(served.server) == free_ports


@pytest.mark.parametrize(("protocol", "field"), [("gRPC", "grpc_port"), ("HTTP", "http_port")])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_another_servers_port_is_refused_before_the_engine_starts(served, protocol, field, host):
    port = getattr(ports_of(served.server), field)

    assert setup_error(replace(ANY_PORTS, host=host, **{field: port})) == (
        f"cannot listen for {protocol} on 127.0.0.1:{port}: the port is already in use"
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"grpc_port": 65536}, "the gRPC port must be from 0 to 65535, not 65536"),
        ({"http_port": -1}, "the HTTP port must be from 0 to 65535, not -1"),
        ({"grpc_port": 5, "http_port": 5}, "need different ports, but both have 5"),
        ({"host": "a..b"}, "cannot listen on 'a..b'"),
        ({"host": ""}, "cannot listen on ''"),
    ],
)
def test_a_bad_host_or_port_is_named(changes, cause):
    assert cause in setup_error(replace(ANY_PORTS, **changes))


@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_an_ipv6_host_works(host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")

    with scripted_server(listen=replace(ANY_PORTS, host=host)) as served:
        assert served.address.startswith("[::1]:")
        assert served.client.generate("hi").text == "aé!"
        assert get(served.server.http_address, "/health")[0] == 200


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("{{ messages }}".encode("utf-16"), "is not UTF-8"),
        (b"{{ messages }}\n{% if %}", "an error on line 2: Expected an expression"),
        (b"{{ messages | shout }}", "No filter named 'shout'"),
        (b"", "never reads `messages`"),
    ],
)
def test_a_bad_chat_template_is_refused_before_the_engine_starts(tmp_path, content, cause):
    path = tmp_path / "chat.jinja"
    if content is not None:
        path.write_bytes(content)

    message = setup_error(ANY_PORTS, ServiceOptions(chat_template=path))
    assert cause in message and str(path) in message


def test_a_chat_template_file_replaces_the_checkpoints(tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_bytes("é\r\n{{ messages[0].content }}\r\n".encode("utf-8-sig"))

    with scripted_server(service=ServiceOptions(chat_template=path)) as served:
        reply = served.client.generate(messages=[{"role": "user", "content": "hi"}])
    assert bytes(reply.prompt_token_ids).decode() == "é\nhi"


def test_code_in_a_checkpoint_is_never_run(tmp_path):
    folder, evidence = save_tiny(tmp_path / "model"), tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(evidence)!r}, 'w').close()\nclass Custom: ...\n")
    models = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForCausalLM"), "custom.Custom")
    edit_json(folder / "config.json", auto_map=models)
    edit_json(
        folder / "tokenizer_config.json",
        auto_map={"AutoTokenizer": ["custom.Custom"] * 2},
        tokenizer_class="Custom",
        trust_remote_code=True,
    )

    with inprocess_server(folder) as served:
        reply = served.client.generate(messages=[{"role": "user", "content": "hi"}], max_tokens=1)
    assert len(reply.token_ids) == 1
    assert not evidence.exists()


QUIET_SERVER = """
import subprocess
from tests.support.scripted import scripted_server

for _ in range(2):
    with scripted_server() as served:
        served.client.generate("hi")
        subprocess.run(["true"], preexec_fn=lambda: None)  # forks, as Ray does
"""


def test_serving_and_forking_print_nothing():
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("GRPC", "TOKENIZERS"))}
    ran = subprocess.run(
        [sys.executable, "-c", QUIET_SERVER],
        cwd=Path(__file__).parents[4],
        env=environment,
        capture_output=True,
        text=True,
    )

    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "", "")
