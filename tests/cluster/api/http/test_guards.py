import asyncio
import http.client
import json
import socket
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from unittest import mock

import httpx2
import pytest

from tests.support.scripted import (
    ANY_PORTS,
    PATIENCE_SECONDS,
    ScriptedReplica,
    answer,
    saying,
    scripted_server,
    start_and_stall,
    stay_queued,
)
from tests.support.tls import make_tls
from tests.support.web import CHAT, COMPLETIONS, GENERATE, HI, MESSAGES, error_of, web_client
from truedraft_cluster.api.http import endpoint, streams
from truedraft_cluster.config import ServiceOptions
from truedraft_cluster.frontend.memory import Account
from truedraft_cluster.protocol.engine import ReplicaLostError
from truedraft_cluster.protocol.limits import MAX_BATCH, MAX_BODY_BYTES

BODIES = {CHAT: {"messages": HI}, COMPLETIONS: {"prompt": "hi"}, GENERATE: {"text": "hi"}}


@contextmanager
def posting(address, path, body=b"", length=None):
    """Yields a connection on which a request has been sent, or only begun, and nothing read."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE_SECONDS)) as connection:
        connection.request("POST", path, data, {"Content-Length": str(length or len(data))})
        yield connection


@contextmanager
def flooding(address, replica):
    """A stream of more than the sockets' buffers hold, whose reader has stopped."""
    replica.script = lambda request: saying("x" * 400, 400)(request)[:1] * 40
    body = {"messages": HI, "stream": True, "logprobs": True, "top_logprobs": 20}
    with posting(address, CHAT, body) as connection:
        request = replica.next_arrival()
        connection.sock.recv(1)
        yield request


def test_the_key_guards_everything_but_health_and_metrics():
    with (
        scripted_server(listen=replace(ANY_PORTS, api_keys=("secret",))) as served,
        web_client(served.server.http_address) as web,
    ):
        assert [web.http.get(path).status_code for path in ("/health", "/metrics")] == [200, 200]
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xff"}):
            for path in (*BODIES, "/abort_request", "/v1/models", "/nowhere"):
                response = web.http.post(path, json=BODIES.get(path), headers=headers)
                assert error_of(response, 401)["code"] == "invalid_api_key"
                assert response.headers["www-authenticate"] == "Bearer"
        with posting(served.server.http_address, CHAT, length=100) as unsent:
            assert unsent.getresponse().status == 401
        assert served.replica.arrivals.empty()
        web.http.headers["Authorization"] = "Bearer secret"
        web.chat()


def test_tls_serves_those_who_trust_it_and_no_plain_text(tmp_path):
    tls, ca_path = make_tls(tmp_path)
    with scripted_server(listen=replace(ANY_PORTS, tls=tls)) as served:
        address = served.server.http_address
        for scheme in ("http", "https"):
            with web_client(address, scheme) as web, pytest.raises(httpx2.TransportError):
                web.chat()
        with web_client(address, "https", verify=ssl.create_default_context(cafile=ca_path)) as web:
            assert web.chat_chunks()[1]["choices"][0]["delta"] == {"content": "a"}


def test_unknown_paths_and_methods_have_the_error_shape(web):
    for path in ("/v1/embeddings", "/v1/chat/completions/", "/v1"):
        assert path in error_of(web.http.post(path), 404)["message"]
    listed = error_of(web.http.post("/" + "x" * 999), 404)["message"].split(" are ")[1]
    assert {"/abort_request", "/v1/models/{name}", "/v1/responses/input_tokens"} < set(
        listed.split(", ")
    )
    response = web.http.get(CHAT)
    assert error_of(response, 405)["message"].endswith("use POST")
    assert response.headers["allow"] == "POST"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b"\xff", "not valid UTF-8"),
        (b'{"temperature": NaN}', "not a finite number"),
        (b'{"prompt": "\\ud800"}', "lone surrogate"),
        (b"[" * 100_000, "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_is_no_json_object_is_refused(web, body, cause):
    for path in (*BODIES, "/abort_request"):
        assert cause in error_of(web.http.post(path, content=body), 400)["message"]


def test_a_declared_length_over_the_limit_is_refused_before_the_body(web):
    with posting(web.address, CHAT, length=MAX_BODY_BYTES + 1) as unsent:
        assert unsent.getresponse().status == 413


def test_the_limit_is_exact_however_the_body_is_sent(web):
    def post(size, chunked):
        body = b'{"prompt": "hi"}'.ljust(size)
        return web.http.post(COMPLETIONS, content=iter([body]) if chunked else body)

    for chunked in (False, True):
        assert post(MAX_BODY_BYTES, chunked).status_code == 200
        assert "48 MiB" in error_of(post(MAX_BODY_BYTES + 1, chunked), 413)["message"]


def test_a_client_that_writes_everything_first_still_reads_its_refusal(web):
    with posting(web.address, CHAT, b" " * (2 * MAX_BODY_BYTES)) as connection:
        assert connection.getresponse().status == 413


def test_others_are_served_while_a_large_body_is_parsed(web):
    parse_json, parsing, served = endpoint.parse_json, threading.Event(), threading.Event()

    def parse_slowly(body, what):
        if len(body) > 2**20:
            parsing.set()
            assert served.wait(PATIENCE_SECONDS)
        return parse_json(body, what)

    with mock.patch.object(endpoint, "parse_json", parse_slowly), ThreadPoolExecutor() as pool:
        large = pool.submit(web.complete, metadata={"note": "u" * 2**20})
        assert parsing.wait(PATIENCE_SECONDS)
        web.chat_chunks()
        served.set()
        large.result()


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [stay_queued, start_and_stall])
def test_a_client_that_leaves_cancels_its_request(web, path, stream, script):
    web.replica.script = script
    with posting(web.address, path, BODIES[path] | {"stream": stream}):
        request = web.replica.next_arrival()

    assert web.replica.next_cancellation() == request.id


@pytest.mark.parametrize("script", [stay_queued, start_and_stall])
@pytest.mark.parametrize(
    ("path", "body"),
    [(CHAT, {"messages": HI}), (COMPLETIONS, {"prompt": "hi"}), (GENERATE, {"text": "hi"})],
)
def test_a_silent_stream_is_kept_alive(web, monkeypatch, path, body, script):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.01)
    web.replica.script = script

    with web.http.stream("POST", path, json=body | {"stream": True}) as response:
        comments = (line for line in response.iter_lines() if line.startswith(":"))
        assert [next(comments) for _ in "123"] == [": keep-alive"] * 3

    assert web.replica.next_cancellation() == web.replica.next_arrival().id


def test_a_client_that_leaves_in_mid_body_starts_nothing(web):
    with posting(web.address, COMPLETIONS, {"prompt": "gone"}, length=100):
        pass

    web.complete("next")
    assert bytes(web.replica.next_arrival().prompt_ids) == b"next"


def test_a_reader_that_has_stopped_stalls_nobody_and_can_leave(web):
    with flooding(web.address, web.replica) as request:
        web.replica.script = answer
        assert web.chat()["choices"][0]["message"]["content"] == "aé!"

    assert web.replica.next_cancellation() == request.id


def test_stopping_hangs_up_quietly_on_clients_that_linger():
    with ExitStack() as clients:
        with scripted_server() as served:
            address = served.server.http_address
            unsent = clients.enter_context(posting(address, CHAT, length=100))
            clients.enter_context(flooding(address, served.replica))

        with pytest.raises(ConnectionResetError):
            unsent.getresponse()


def test_a_full_queue_says_when_to_retry(web):
    web.replica.script = stay_queued
    with posting(web.address, COMPLETIONS, {"prompt": ["a"] * 8, "n": 128}):
        web.replica.next_arrival()
        response = web.post(CHAT, messages=HI, n=9, stream=True)

    assert error_of(response, 429)["type"] == "rate_limit_error"
    assert response.headers["retry-after"] == "1"
    assert len({web.replica.next_cancellation() for _ in range(1024)}) == 1024


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (MESSAGES, {"messages": [{"role": "user", "content": "a" * 2**17}]}),
        ("/v1/responses", {"input": "a" * 2**17}),
        ("/tokenize", {"prompt": "a" * 2**17}),
        ("/detokenize", {"tokens": [97] * 2**15}),
    ],
    ids=["messages", "responses", "tokenize", "detokenize"],
)
def test_a_request_is_weighed_and_told_when_to_retry(web, path, body):
    def take(account, pool, size):
        if pool is account.memory.requests and size > 2**17:
            raise pool.full()

    with mock.patch.object(Account, "take", take):
        response = web.post(path, **body)

    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert response.json()["error"]["type"] == "rate_limit_error"
    assert response.json().get("type") == ("error" if path == MESSAGES else None)


def test_too_long_an_outage_ends_streams_with_an_error_and_refuses_the_rest(caplog):
    impatient = ServiceOptions(recovery_seconds=0)
    with (
        scripted_server(ScriptedReplica(start_and_stall), service=impatient) as served,
        web_client(served.server.http_address) as web,
        ThreadPoolExecutor() as pool,
    ):
        events = pool.submit(web.events, CHAT, messages=HI)
        served.replica.next_arrival()
        served.replica.emit(ReplicaLostError("rank 1 died"))

        last = events.result()[-1]

        assert last["error"]["message"] == "no replica has been up for 0 s; recovering: rank 1 died"
        assert web.refusal(CHAT, 503, messages=HI, stream=True) == last["error"]
        assert web.refusal("/v1/responses", 503, input=HI, stream=True) == last["error"]
        refused = web.post(MESSAGES, messages=HI, stream=True)
        error = {"type": "overloaded_error", "message": last["error"]["message"]}
        assert (refused.status_code, refused.json()) == (503, {"type": "error", "error": error})
    assert caplog.messages == ["replica 0 is lost, and will be rebuilt: rank 1 died"]
    caplog.clear()


def test_a_bug_is_a_500_and_one_log_line_without_the_prompt(web, caplog):
    with mock.patch.object(endpoint, "_runnable", side_effect=KeyError("private words")):
        error = web.refusal(COMPLETIONS, 500, prompt="private words")

    [record] = caplog.records
    assert "KeyError" in record.getMessage() and record.exc_info is None
    assert "private" not in caplog.text + error["message"]
    caplog.clear()


def test_chunks_are_not_held_back_to_fill_a_packet(web):
    accept, delays = socket.socket.accept, []

    def noting(listener):
        connection, peer = accept(listener)
        delays.append(not connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))
        return connection, peer

    with mock.patch.object(socket.socket, "accept", noting):
        web.chat()

    assert delays == [False]


@contextmanager
def calls_in_each_turn():
    """Counts Python calls in each turn of the server's loop, which unlike time is repeatable."""
    run_once, turns = asyncio.BaseEventLoop._run_once, []

    def count(frame, event, _):
        turns[-1] += event == "call"

    def counted(loop):
        turns.append(0)
        sys.setprofile(count)
        try:
            run_once(loop)
        finally:
            sys.setprofile(None)

    with mock.patch.object(asyncio.BaseEventLoop, "_run_once", counted):
        yield turns


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_batch_takes_turns_with_other_requests(web, stream):
    web.replica.script = saying("")
    with calls_in_each_turn() as turns:
        web.complete()  # The loop was waiting within a turn that is not counted.
        response = web.post(COMPLETIONS, prompt=["a"] * MAX_BATCH, stream=stream)

    assert response.text.count('"finish_reason":"stop"') == MAX_BATCH
    # A neighbour's token takes about five turns from the replica to its socket. Only admission,
    # which is all or nothing, does work for every prompt at once.
    longest_pause = max(sum(turns[start : start + 5]) for start in range(len(turns)))
    assert 0 < longest_pause < 40 * MAX_BATCH
