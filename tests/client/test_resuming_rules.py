"""When a stream is resumed and when it is not, before servers that say what a test tells them."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest
from grpc import StatusCode

import truedraft
from tests.support.plain_grpc import plain_grpc_server
from tests.support.scripted import (
    ABORTED,
    DEFAULT_SERVICE,
    FINISH,
    PATIENCE_SECONDS,
    ScriptedReplica,
    scripted_server,
    start_and_stall,
    stay_queued,
)
from truedraft import _retries
from truedraft.v1 import generation_pb2 as pb
from truedraft_cluster.config import ListenOptions, ServiceOptions
from truedraft_cluster.protocol.engine import Update

HELLO = [{"role": "user", "content": "hi"}]
HEADER = pb.Header(resume_key="key")
FIRST = pb.GenerateStreamResponse(header=HEADER, text="h", token_ids=[104])
STOP = pb.Finish(reason=pb.FINISH_REASON_STOP)
RESUMED = pb.Header(resumed=True)
LAST = pb.GenerateStreamResponse(header=RESUMED, text="i", finish=STOP)
GONE = (StatusCode.UNAVAILABLE, "gone")
STOPPING = (StatusCode.CANCELLED, "CANCELLED")
FULL = (StatusCode.RESOURCE_EXHAUSTED, "the queue is full")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(_retries, "_FIRST_PAUSE_SECONDS", 0.001)


@contextmanager
def playing(*calls):
    """Each call is a list of chunks, and maybe a failure. The last call repeats."""
    state = SimpleNamespace(requests=[], retried=threading.Event())

    def stream(request, context):
        steps = calls[min(len(state.requests), len(calls) - 1)]
        state.requests.append(request)
        if state.requests[1:]:
            state.retried.set()
        for step in steps:
            yield context.abort(*step) if isinstance(step, tuple) else step

    with plain_grpc_server(GenerateStream=stream) as state.address:
        yield state


def text_of(stream):
    return "".join(chunk.text for chunk in stream)


def test_a_stream_waits_through_any_number_of_refusals_and_breaks(connect):
    more = pb.GenerateStreamResponse(header=RESUMED, text="m", token_ids=[109])
    with playing([FIRST, GONE], [GONE], [FULL], [STOPPING], [more, GONE], [LAST]) as server:
        assert text_of(connect(server.address, max_retries=0).stream("hi")) == "hmi"
    emitted = [list(request.resume.choices[0].token_ids) for request in server.requests[1:]]
    assert emitted == [[104]] * 4 + [[104, 109]]


@pytest.mark.parametrize(
    ("settings", "timeout", "tries"),
    [({"resume_timeout": 0}, None, 1), ({"resume_timeout": 2500}, None, 4), ({}, 1900, 2)],
)
def test_waiting_ends_with_either_timeout(connect, monkeypatch, settings, timeout, tries):
    with playing([FIRST, GONE], [GONE]) as server:
        clock = SimpleNamespace(monotonic=lambda: 1000.0 * len(server.requests))
        monkeypatch.setattr(_retries, "time", clock)
        client = connect(server.address, **{"resume_timeout": 9000} | settings)
        with pytest.raises(truedraft.UnavailableError, match="gone"):
            text_of(client.stream("hi", timeout=timeout))
    assert len(server.requests) == tries


@pytest.mark.parametrize("value", [-1, float("nan"), "1", None])
def test_a_bad_resume_timeout_is_refused(value):
    with pytest.raises(truedraft.InvalidRequestError, match="resume_timeout"):
        truedraft.Client(resume_timeout=value)


def test_closing_the_stream_or_the_client_ends_the_wait(connect):
    for closes_client in (False, True):
        with playing([FIRST, GONE], [GONE]) as server, ThreadPoolExecutor() as pool:
            client = connect(server.address, resume_timeout=10 * PATIENCE_SECONDS)
            stream = client.stream("hi")
            reading = pool.submit(text_of, stream)
            assert server.retried.wait(PATIENCE_SECONDS)
            (client if closes_client else stream).close()
            if closes_client:
                error = reading.exception(PATIENCE_SECONDS)
                assert isinstance(error, truedraft.RequestCancelledError)
            else:
                assert reading.result(PATIENCE_SECONDS) == "h"


def test_a_server_that_finds_the_resumed_request_invalid_ends_the_stream(connect):
    with playing([FIRST, GONE], [(StatusCode.INVALID_ARGUMENT, "it is too large")]) as server:
        stream = connect(server.address).stream("hi")
        assert next(stream).text == "h"
        with pytest.raises(truedraft.ResumeError, match="it is too large"):
            next(stream)
    assert len(server.requests) == 2


def test_a_break_after_the_last_chunk_is_no_failure(connect):
    with playing([FIRST, LAST, GONE]) as server:
        assert text_of(connect(server.address).stream("hi")) == "hi"
    assert len(server.requests) == 1


def goes_on(request):
    """Says "b" after whatever was said."""
    said = tuple(map(chr, request.emitted))
    replayed = Update(request.id, request.emitted, "".join(said), pieces=said, replayed=True)
    last = Update(request.id, (98,), "b", pieces=("b",), finish=FINISH)
    return [replayed, last] if said else [last]


@pytest.fixture
def listen():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return ListenOptions(grpc_port=probe.getsockname()[1], http_port=0)


@pytest.fixture
def broken(listen):
    """Gives a stream that has said "a", and whose server has stopped."""
    client = truedraft.Client(f"127.0.0.1:{listen.grpc_port}")

    def broken(replica=None, service=DEFAULT_SERVICE, **options):
        with scripted_server(replica or ScriptedReplica(start_and_stall), listen, service) as first:
            stream = client.stream(messages=HELLO, **options)
            assert next(stream).text == "a"
        return stream, first.replica.next_arrival()

    with client:
        yield broken


def with_template(folder, source):
    (folder / "template").write_text(source + "{{ messages[0].content }}")
    return ServiceOptions(chat_template=folder / "template")


def test_the_drawn_seed_and_the_default_length_outlive_a_longer_context(broken, listen):
    stream, before = broken(temperature=1)
    with scripted_server(ScriptedReplica(goes_on, context_length=999), listen) as second:
        [last] = stream
    assert (last.text, last.completion.text) == ("b", "ab")
    assert replace(second.replica.next_arrival(), id=before.id) == replace(before, emitted=(97,))


def test_a_shorter_context_fails_only_an_answer_that_fills_it(broken, listen):
    def fills_it(request):
        finish = replace(FINISH, reason="length", completion_tokens=request.max_tokens)
        return [Update(request.id, finish=finish)]

    stream, before = broken()
    with scripted_server(ScriptedReplica(goes_on, context_length=63), listen) as second:
        assert [chunk.text for chunk in stream] == ["b"]
    assert second.replica.next_arrival().max_tokens == before.max_tokens - 1

    stream, _ = broken()
    with (
        scripted_server(ScriptedReplica(fills_it, context_length=63), listen),
        pytest.raises(truedraft.ResumeError, match="more than this server's context of 63"),
    ):
        next(stream)


@pytest.mark.parametrize(
    ("replica", "generation", "cause"),
    [
        ({"system_fingerprint": "other"}, {}, "fingerprint is other, and the stream's is 'fp-s"),
        ({"exact": False}, {}, "inexact"),
        ({"context_length": 8}, {}, "needs more than this server's context of 8"),
        ({}, {"repetition_penalty": 1.1}, "generation config"),
        ({}, {"eos_token_ids": frozenset({3})}, "generation config"),
    ],
)
def test_a_server_that_could_answer_otherwise_refuses(broken, listen, replica, generation, cause):
    stream, _ = broken()
    with (
        scripted_server(ScriptedReplica(goes_on, **replica), listen, **generation) as second,
        pytest.raises(truedraft.ResumeError, match=cause),
    ):
        next(stream)
    assert second.replica.arrivals.empty()


@pytest.mark.parametrize("before", ["1", "{{ strftime_now('%Y') }}"])
def test_another_template_is_refused(broken, listen, tmp_path, before):
    stream, _ = broken(service=with_template(tmp_path, before))
    service = with_template(tmp_path, before + "!")
    with (
        scripted_server(ScriptedReplica(goes_on), listen, service),
        pytest.raises(truedraft.ResumeError, match="chat template"),
    ):
        next(stream)


def test_a_stream_keeps_the_date_with_which_it_began(broken, listen, tmp_path):
    service = with_template(tmp_path, "{{ strftime_now('%M%S%f') }}")
    stream, before = broken(service=service)
    with scripted_server(ScriptedReplica(goes_on), listen, service) as second:
        assert text_of(stream) == "b"
        assert tuple(second.client.tokenize(messages=HELLO)) != before.prompt_ids
    assert second.replica.next_arrival().prompt_ids == before.prompt_ids


def test_an_inexact_stream_is_not_resumed(broken, listen):
    stream, _ = broken(ScriptedReplica(start_and_stall, exact=False))
    with (
        scripted_server(ScriptedReplica(goes_on), listen),
        pytest.raises(truedraft.UnavailableError, match="shutting down"),
    ):
        next(stream)


def test_a_stream_that_was_still_queued_waits_too(connect, listen):
    with scripted_server(ScriptedReplica(stay_queued), listen) as first:
        stream = connect(first.address, max_retries=0).stream("hi")
        first.replica.next_arrival()
    with scripted_server(ScriptedReplica(goes_on), listen):
        assert text_of(stream) == "b"


def flood(request):
    """More than gRPC buffers, so that the server has to wait for its reader."""
    return [Update(request.id, (97,), "a" * 2**20, pieces=("a" * 2**20,))] * 30


def test_a_reader_that_lags_behind_a_stopping_server_resumes(connect, listen):
    with scripted_server(ScriptedReplica(flood), listen) as first:
        stream = connect(first.address).stream("hi")
        next(stream)
    with scripted_server(ScriptedReplica(goes_on), listen) as second:
        *_, last = stream
    emitted = second.replica.next_arrival().emitted
    assert len(emitted) < 30 and last.completion.token_ids == (*emitted, 98)


def test_a_request_that_the_server_failed_is_not_resumed(served, connect):
    served.replica.script = lambda r: [*start_and_stall(r), Update(r.id, error="it crashes ranks")]
    with pytest.raises(truedraft.InternalError, match="it crashes ranks"):
        text_of(connect(served.address).stream("hi"))
    assert served.replica.arrivals.qsize() == 1


def test_an_abort_that_reached_one_choice_is_not_undone(connect, listen):
    def script(request):
        return [] if request.sampling.choice else [Update(request.id, finish=ABORTED)]

    with scripted_server(ScriptedReplica(script), listen) as first:
        stream = connect(first.address).stream("hi", n=2)
        assert next(stream).completion.finish_reason == "abort"
    with pytest.raises(truedraft.UnavailableError, match="shutting down"):
        next(stream)


@contextmanager
def relay_to(address):
    """Yields its own address, and a way to cut its client off without telling the server."""
    host, port = address.split(":")
    sockets, threads = [], ThreadPoolExecutor(8)

    def copy(source, sink):
        while data := source.recv(2**16):
            sink.sendall(data)

    def accept():
        while True:
            near, far = listener.accept()[0], socket.create_connection((host, int(port)))
            sockets.extend((near, far))
            threads.submit(copy, near, far)
            threads.submit(copy, far, near)

    with socket.create_server(("127.0.0.1", 0)) as listener, threads:
        threads.submit(accept)
        try:
            own = f"127.0.0.1:{listener.getsockname()[1]}"
            yield own, lambda: sockets[0].shutdown(socket.SHUT_RDWR)
        finally:
            for each in (listener, *sockets):
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
                each.close()


@pytest.mark.parametrize("script", [start_and_stall, flood])
def test_a_resumed_stream_replaces_its_own_call_that_the_server_still_has_open(
    served, connect, script
):
    served.replica.script = script
    with relay_to(served.address) as (address, cut):
        stream = connect(address).stream("hi", request_id="mine")
        next(stream)
        served.replica.script = goes_on
        cut()
        assert text_of(stream).lstrip("a") == "b"
    assert served.replica.next_cancellation() == served.replica.next_arrival().id


def test_a_resumed_stream_spares_another_request_of_the_same_name_alone(broken, listen):
    stream, _ = broken(request_id="mine")
    with scripted_server(ScriptedReplica(start_and_stall), listen) as second:
        other = second.client.stream("hi", request_id="mine")
        next(other)
        with pytest.raises(truedraft.ResumeError, match="already in flight"):
            next(stream)
        assert second.replica.cancellations.empty()
