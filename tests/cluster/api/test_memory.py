"""Clients that stall, and too much at once. Limits are made small, so that nothing takes long."""

import http.client
import json
import logging
import socket
import time
from contextlib import ExitStack, closing, contextmanager, suppress

import grpc
import pytest

import truedraft
from tests.support.scripted import (
    FINISH,
    PATIENCE_SECONDS,
    ScriptedReplica,
    answer,
    saying,
    scripted_server,
    stay_queued,
)
from tests.support.web import CHAT, COMPLETIONS, HI, error_of, web_client
from truedraft.v1 import generation_pb2 as pb
from truedraft_cluster.frontend import state
from truedraft_cluster.protocol import limits
from truedraft_cluster.protocol.engine import Update

MIB = 2**20
SERVICE = "/truedraft.v1.GenerationService"
REQUEST = pb.GenerateRequest(prompt=pb.Prompt(text="hi")).SerializeToString()


@pytest.fixture
def serve(monkeypatch, caplog):
    """Takes the limits to change. Gives a server with `.web`, and `.enter` for other contexts."""
    caplog.set_level(logging.INFO, "truedraft_cluster")
    memories, new_memory = [], state.Memory
    monkeypatch.setattr(state, "Memory", lambda: memories.append(new_memory()) or memories[-1])
    with ExitStack() as stack:

        def start(script=answer, **changed):
            for name, value in changed.items():
                monkeypatch.setattr(limits, name, value)
            served = stack.enter_context(scripted_server(ScriptedReplica(script, 2**17)))
            served.web = stack.enter_context(web_client(served.server.http_address))
            served.enter, served.memory = stack.enter_context, memories[-1]
            return served

        yield start
    assert [pool.total for pool in vars(memories[-1]).values()] == [0, 0, 0]
    assert [r.getMessage() for r in caplog.get_records("call") if r.levelno > logging.INFO] == []


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_for_log(caplog, text, count=1):
    wait_until(lambda: caplog.text.count(text) >= count)


def flood(mebibytes, ends=False):
    def script(request):
        text = "a" * (MIB // 4)
        updates = [Update(request.id, (97,), text, pieces=(text,))] * (4 * mebibytes)
        return updates + [Update(request.id, finish=FINISH)] * ends

    return script


def post(served, body, missing=0):
    """Sends all but the last `missing` bytes, and reads nothing."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection = http.client.HTTPConnection(served.server.http_address, timeout=PATIENCE_SECONDS)
    served.enter(closing(connection))
    connection.request("POST", COMPLETIONS, data, {"Content-Length": str(len(data) + missing)})
    return connection


def connect(served):
    address = served.server.http_address.split(":")
    return served.enter(socket.create_connection(address, PATIENCE_SECONDS))


def is_hung_up(connection):
    with suppress(ConnectionResetError):
        while connection.recv(MIB):
            pass
    return True


def is_turned_away(served):
    """The server may hang up on a new connection before `connect` returns."""
    try:
        return is_hung_up(connect(served))
    except (BrokenPipeError, ConnectionResetError):
        return True


def channel_to(served):
    """On a connection of its own, which takes in little more than is read."""
    options = {"enable_http_proxy": 0, "use_local_subchannel_pool": 1, "http2.bdp_probe": 0}
    named = [(f"grpc.{name}", value) for name, value in options.items()]
    return served.enter(grpc.insecure_channel(served.address, named))


@contextmanager
def unsent_call(channel, method=f"{SERVICE}/Generate"):
    """A call whose request never comes."""
    with ExitStack() as stack:
        ours, theirs = (stack.enter_context(each) for each in socket.socketpair())
        call = channel.stream_unary(method).future(iter(lambda: theirs.recv(1), b""))
        yield call
        call.cancel()
        ours.shutdown(socket.SHUT_WR)


def assert_small_requests_are_served(served):
    served.replica.script = answer
    assert served.web.complete()["choices"][0]["text"] == "aé!"
    assert served.client.generate("hi").text == "aé!"


@pytest.mark.parametrize("stream", [True, False])
def test_an_http_reader_that_stops_is_hung_up_on(serve, caplog, stream):
    served = serve(flood(16, ends=not stream), READER_SECONDS=0.2)
    connection = post(served, {"prompt": "hi", "stream": stream})

    wait_for_log(caplog, "408: the client stopped reading its answer")
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        connection.getresponse().read()
    if stream:
        assert served.replica.next_cancellation() == served.replica.next_arrival().id


@pytest.mark.parametrize("characters", [MIB // 16, MIB], ids=["in the buffers", "in the server"])
def test_a_slow_reader_of_an_ordinary_answer_gets_all_of_it(serve, characters):
    text = "a" * characters
    served = serve(READER_SECONDS=0.05, IDLE_SECONDS=0.5)
    served.replica.script = lambda request: [Update(request.id, (97,), text, finish=FINISH)]
    connection = served.enter(closing(http.client.HTTPConnection("localhost")))
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    host, port = served.server.http_address.split(":")
    connection.sock.connect((host, int(port)))
    connection.request("POST", COMPLETIONS, json.dumps({"prompt": "hi", "stream": True}))
    response = connection.getresponse()

    assert is_turned_away(served)  # The time for an idle connection has gone by.
    assert is_turned_away(served)
    assert text.encode() in response.read()


def test_a_reader_that_stops_is_hung_up_on_however_little_it_holds(serve):
    served = serve(flood(1), READER_SECONDS=0.05, SLOW_READER_SECONDS=0.2)
    post(served, {"prompt": "hi", "stream": True})

    assert served.replica.next_cancellation() == served.replica.next_arrival().id


def test_a_grpc_reader_that_stops_is_cancelled_and_may_resume(serve):
    served = serve(flood(16), READER_SECONDS=0.2)
    call = channel_to(served).unary_stream(f"{SERVICE}/GenerateStream")(REQUEST)

    assert served.replica.next_cancellation() == served.replica.next_arrival().id
    with pytest.raises(grpc.RpcError, match="stopped reading"):
        list(call)
    assert call.code() == grpc.StatusCode.UNAVAILABLE


def test_an_unread_grpc_answer_is_dropped_once_its_room_is_needed(serve, caplog):
    small = {"SLOW_READER_BYTES": 0, "MAX_ANSWERS_BYTES": 8 * MIB}
    served = serve(flood(3, ends=True), READER_SECONDS=0.2, STALL_SECONDS=0, **small)
    unread = channel_to(served).unary_stream(f"{SERVICE}/Generate")(REQUEST)
    wait_for_log(caplog, "stopped reading")
    limits.READER_SECONDS = PATIENCE_SECONDS

    assert len(served.web.complete()["choices"][0]["text"]) == 3 * MIB
    wait_until(unread.done)
    assert unread.code() == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_unread_streams_together_stay_within_the_budget(serve, transport):
    served = serve(flood(8), MAX_ANSWERS_BYTES=40 * MIB)
    for _ in range(6):
        if transport == "http":
            post(served, {"prompt": "hi", "stream": True})
        else:
            call = channel_to(served).unary_stream(f"{SERVICE}/GenerateStream")(REQUEST)
            served.enter(ExitStack()).callback(call.cancel)

    assert len({served.replica.next_cancellation() for _ in range(3)}) == 3
    assert_small_requests_are_served(served)


def test_one_answer_has_a_limit_which_counts_only_what_is_unsent(serve):
    served = serve(flood(3, ends=True), MAX_ANSWER_BYTES=4 * MIB)

    assert "over 4 MiB" in served.web.refusal(COMPLETIONS, prompt="hi")["message"]
    with pytest.raises(truedraft.InvalidRequestError, match="over 4 MiB"):
        served.client.generate("hi")

    served.replica.arrivals.queue.clear()
    served.replica.script = stay_queued
    response = post(served, {"prompt": "hi", "stream": True}).getresponse()
    with served.client.stream("hi") as chunks:
        requests = [served.replica.next_arrival() for _ in range(2)]
        for _ in range(20):
            served.replica.emit([flood(1)(request)[0] for request in requests])
            assert len(next(chunks).text) == MIB // 4
            assert len(response.readline() + response.readline()) > MIB // 4


def test_a_long_unary_answer_takes_little_more_room_than_its_tokens(serve):
    served = serve(stay_queued, MAX_ANSWER_BYTES=MIB)
    served.replica.script = saying("x" * 5000)

    assert served.web.complete()["choices"][0]["text"] == "x" * 5000
    assert served.client.generate("hi").text == "x" * 5000


def test_an_echo_for_each_choice_counts_too(serve):
    served = serve(MAX_ANSWER_BYTES=MIB)

    error = served.web.refusal(COMPLETIONS, prompt="a" * 2**15, n=64, echo=True)

    assert "over 1 MiB" in error["message"]


def test_an_upload_that_stops_is_timed_out(serve):
    served = serve(UPLOAD_SECONDS=0.1, GRPC_UPLOAD_SECONDS=0.1)

    response = post(served, b" " * MIB, missing=1).getresponse()

    assert (response.status, response.getheader("connection")) == (408, "close")
    for method in (f"{SERVICE}/Generate", "/grpc.health.v1.Health/Check"):
        with unsent_call(channel_to(served), method) as call:
            assert call.exception(PATIENCE_SECONDS).details() == "the request stopped arriving"


def test_an_upload_that_only_trickles_is_timed_out(serve, caplog):
    served = serve(UPLOAD_SECONDS=0.2)
    connection = post(served, b" " * MIB, missing=MIB)

    for _ in range(20 * PATIENCE_SECONDS):
        if "stopped arriving" not in caplog.text:
            connection.send(b" ")
            time.sleep(0.05)

    assert connection.getresponse().status == 408


def test_uploads_over_the_budget_are_refused_and_leave_room_for_small_ones(serve, caplog):
    served = serve(MAX_UPLOADS_BYTES=8 * MIB, STALL_SECONDS=PATIENCE_SECONDS)
    body = b'{"prompt": "hi"}'.ljust(3 * MIB)
    uploads = [post(served, body, missing=1) for _ in range(5)]
    wait_for_log(caplog, "for uploads are in use", 3)

    assert_small_requests_are_served(served)
    for upload in uploads:
        upload.send(b" ")
    assert sorted(upload.getresponse().status for upload in uploads) == [200, 200, 429, 429, 429]


def test_a_stalled_upload_gives_way_to_one_that_goes_on(serve):
    served = serve(MAX_UPLOADS_BYTES=16 * MIB, STALL_SECONDS=0)
    body = b'{"prompt": "hi"}'.ljust(13 * MIB)
    stalled = post(served, body, missing=1)
    wait_until(lambda: served.memory.uploads.total == len(body))

    assert post(served, body).getresponse().status == 200
    assert stalled.getresponse().status == 408


def test_stalled_grpc_uploads_give_way_to_later_calls(serve, caplog):
    served = serve(STALL_SECONDS=0.5)
    channel = channel_to(served)
    for _ in range(20):
        served.enter(unsent_call(channel))

    assert channel.unary_unary(f"{SERVICE}/Generate")(REQUEST)
    wait_for_log(caplog, "RESOURCE_EXHAUSTED: too many requests are arriving", 12)


def test_waiting_requests_count_as_parsed_and_as_tokenized(serve):
    served = serve(stay_queued, MAX_REQUESTS_BYTES=8 * MIB)
    post(served, {"prompt": "a" * 120_000})
    served.replica.next_arrival()

    for body in ({"prompt": "a" * 120_000}, {"prompt": [1000] * 120_000}):
        assert "8 MiB for open requests" in served.web.refusal(COMPLETIONS, 429, **body)["message"]
    for prompt in (pb.Prompt(text="a" * 120_000), pb.Prompt(tokens={"ids": [1] * 600_000})):
        with pytest.raises(grpc.RpcError, match="8 MiB for open requests"):
            generate = channel_to(served).unary_unary(f"{SERVICE}/Generate")
            generate(pb.GenerateRequest(prompt=prompt).SerializeToString())
    kwargs = {"x": [{"a": "bc"}] * 50_000}
    never = served.web.post(CHAT, messages=HI, chat_template_kwargs=kwargs)
    assert "takes over 7 MiB" in error_of(never, 400)["message"]
    assert_small_requests_are_served(served)


@pytest.mark.parametrize(
    "sent", [b"", b"POST /generate HTTP/1.1\r\nHost: loc", b"GET /live HTTP/1.0\r\n", None]
)
def test_a_connection_without_a_whole_request_is_closed(serve, sent):
    connection = connect(serve(IDLE_SECONDS=0.2))
    whole = b"GET /live HTTP/1.1\r\nHost: localhost\r\n\r\n"
    connection.sendall(whole + b"GET /li" if sent is None else sent)

    assert is_hung_up(connection)


def test_idle_connections_give_way_to_new_ones_and_busy_ones_do_not(serve):
    served = serve(stay_queued, MAX_CONNECTIONS=4)
    busy = post(served, {"prompt": "hi"})
    request = served.replica.next_arrival()
    idle = [connect(served) for _ in range(6)]

    assert all(map(is_hung_up, idle[:3]))
    assert_small_requests_are_served(served)
    served.replica.emit(answer(request))
    assert busy.getresponse().status == 200


def test_a_request_right_behind_another_is_not_taken_for_an_idle_connection(serve, monkeypatch):
    served = serve(lambda request: answer(request) if request.prompt_ids == (97,) else [])
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 15\r\n\r\n"
    busy = connect(served)
    busy.sendall(head + b'{"prompt": "a"}' + head + b'{"prompt": "b"}')
    *_, second = [served.replica.next_arrival() for _ in "ab"]

    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 1)
    assert is_turned_away(served)
    served.replica.emit(answer(second))
    received = b""
    while received.count(b"text_completion") < 2:
        received += (part := busy.recv(MIB))
        assert part
