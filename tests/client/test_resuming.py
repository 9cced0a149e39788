"""Streams that outlive their server: real ranks behind servers that stop and start on one port."""

import random
import socket
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict

import pytest

from tests.support.chat_models import EOS_ID, chat_tokenizer, save_chat_model
from tests.support.inprocess import inprocess_server
from tests.support.mixed import random_request, random_stops
from tests.support.server import serve, wait_until
from tests.support.tiny import save_tiny
from truedraft import Client
from truedraft_cluster.config import ListenOptions

THINK_END = chat_tokenizer().convert_tokens_to_ids("</think>")
INCIDENTAL = ("request_id", "cached_tokens", "ttft_seconds", "decode_seconds", "spec_")
CALLING = {
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": [{"type": "function", "function": {"name": "visit"}}],
    "tool_choice": "required",
    "chat_template_kwargs": {"enable_thinking": True},
    "logit_bias": {THINK_END: 4, EOS_ID: -100},
    "temperature": 1,
    "max_tokens": 150,
    "seed": 1,
    "n": 3,
}


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def essence(completion):
    return {k: v for k, v in asdict(completion).items() if not k.startswith(INCIDENTAL)}


def answers_in(chunks):
    endings = sorted((c.completion for c in chunks if c.completion), key=lambda c: c.choice_index)
    return list(map(essence, endings))


@contextmanager
def breaking_off(served, rng, streams):
    """Lets each choice have a few rounds, and waits on leaving until all have had theirs."""
    coordinator, dropped = served.coordinator, []
    run_round, send, arrived = coordinator.run_round, coordinator.send, set()
    allowed = defaultdict(lambda: rng.choice([0, 1, 2, 5, 9, 20, 40]))

    def passes(update):
        allowed[update.request_id] -= not update.replayed
        if allowed[update.request_id] < 0:
            dropped.append(update)
        return allowed[update.request_id] >= 0

    def note(arrivals, cancelled):
        send(arrivals, cancelled)
        arrived.update(request.id.partition("-")[0] for request in arrivals)

    coordinator.run_round, coordinator.send = lambda: list(filter(passes, run_round())), note
    yield
    wait_until(lambda: len(arrived) == streams and coordinator.idle)
    assert dropped


@pytest.mark.parametrize(
    ("connect", "markers", "seed"),
    [
        ("blocking", "special", 0),
        pytest.param("asyncio", "special", 0, marks=pytest.mark.full),
        *(
            pytest.param(client, markers, 1, marks=pytest.mark.full)
            for client in ("blocking", "asyncio")
            for markers in ("added", "bytes")
        ),
    ],
    indirect=["connect"],
)
def test_streams_end_as_if_their_server_had_never_stopped(tmp_path, port, connect, markers, seed):
    folder, rng = save_chat_model(tmp_path, "qwen", markers), random.Random(seed)
    listen, client = ListenOptions(grpc_port=port, http_port=0), connect(f"127.0.0.1:{port}")
    requests = [CALLING, *(random_request(rng, [EOS_ID, THINK_END], True) for _ in range(14))]
    with ThreadPoolExecutor(len(requests)) as pool:
        try:
            with inprocess_server(folder, draft="lookup", listen=listen) as first:
                for request in requests[1:]:
                    request |= random_stops(rng, first.client.generate(**request))
                wholes = first.client.generate_batch(requests, trace=True)
                with breaking_off(first, rng, len(requests)):
                    streams = [client.stream(**request, trace=True) for request in requests]
                    readings = [pool.submit(list, stream) for stream in streams]
            assert sum(not reading.done() for reading in readings) >= 5
            with inprocess_server(folder, folder, width=3, replicas=2, listen=listen):
                for reading, whole in zip(readings, wholes, strict=True):
                    assert answers_in(reading.result()) == list(map(essence, whole.choices))
                assert client.info().replicas == 2
        finally:
            client.close()
    if markers != "bytes":  # No bias makes a random model spell out the end of its reasoning.
        assert all(choice.reasoning and choice.tool_calls for choice in wholes[0].choices)


@pytest.mark.full
def test_a_stream_outlives_a_server_that_is_killed(tmp_path, port):
    folder = save_tiny(tmp_path, max_position_embeddings=4096)
    request = {"n": 2, "temperature": 1, "frequency_penalty": 0.1, "max_tokens": 1000}
    request |= {"prompt": "Go on", "ignore_eos": True, "trace": True}
    arguments = "--model", folder, "--grpc-port", port
    with (
        ThreadPoolExecutor(1) as pool,
        Client(f"127.0.0.1:{port}", resume_timeout=600) as client,
    ):
        with serve(*arguments) as server:
            stream = client.stream(**request)
            chunks = [next(stream) for _ in range(20)]
            server.process.kill()
            rest = pool.submit(list, stream)
        assert not rest.done()
        with serve(*arguments, "--draft", "lookup") as server:
            chunks += rest.result()
            assert 0 < server.metric("truedraft_generation_tokens_total") <= 2000 - 20
            whole = client.generate(**request, seed=chunks[0].seed)
    assert answers_in(chunks) == list(map(essence, whole.choices))
