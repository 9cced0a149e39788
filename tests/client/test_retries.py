import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from grpc import StatusCode

import truedraft
from tests.support.plain_grpc import plain_grpc_server
from tests.support.scripted import PATIENCE_SECONDS
from truedraft import _batch, _retries
from truedraft.v1 import generation_pb2 as pb

HEADER = pb.Header(refuses_unknown_fields=True)
FINISH = pb.Finish(reason=pb.FINISH_REASON_STOP)
FULL = (StatusCode.RESOURCE_EXHAUSTED, "the queue is full")
LOADING = (StatusCode.UNAVAILABLE, "still loading")

CALLS = {
    "generate": lambda client, **timeout: client.generate("hi", **timeout).text,
    "stream": lambda client, **timeout: "".join(c.text for c in client.stream("hi", **timeout)),
    "batch": lambda client, **timeout: text_of(*client.generate_batch(["hi"], **timeout)),
    "detokenize": lambda client, **timeout: client.detokenize([1], **timeout),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def text_of(result):
    if isinstance(result, Exception):
        raise result
    return result.text


def said(text):
    return pb.GenerateResponse(header=HEADER, choices=[pb.Choice(text=text, finish=FINISH)])


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(_retries, "_FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture
def endless_pause(monkeypatch):
    """Gives an event that is set once a client has decided to pause."""
    pausing = threading.Event()
    decide = _retries.Attempts.pause_after

    def pause_after(self, error):
        pause = decide(self, error)
        pausing.set()
        return pause and 10 * PATIENCE_SECONDS

    monkeypatch.setattr(_retries.Attempts, "pause_after", pause_after)
    return pausing


@pytest.fixture
def flaky():
    """Fails each call with the next of `.failures`, unless that is None or there are no more."""
    state = SimpleNamespace(failures=[], requests=[], deadlines=[], breaks_off=False, full=[])

    def arrive(request, context):
        state.requests.append(request)
        state.deadlines.append(context.time_remaining())
        if state.failures and (failure := state.failures.pop(0)):
            context.abort(*failure)

    def answering(response):
        return lambda request, context: arrive(request, context) or response

    def stream(request, context):
        arrive(request, context)
        yield pb.GenerateStreamResponse(header=HEADER, text="h")
        if state.breaks_off:
            context.abort(*LOADING)
        yield pb.GenerateStreamResponse(text="i", finish=FINISH)

    def generate(request, context):
        arrive(request, context)
        if (text := request.prompt.text) in state.full:
            state.full.remove(text)
            context.abort(*FULL)
        if text == "bad":
            context.abort(StatusCode.INVALID_ARGUMENT, "bad")
        return said(text)

    with plain_grpc_server(
        Generate=generate,
        GenerateStream=stream,
        Detokenize=answering(pb.DetokenizeResponse(text="hi")),
        Abort=answering(pb.AbortResponse()),
    ) as state.address:
        yield state


@every_call
def test_a_full_queue_and_an_unavailable_server_are_tried_again(flaky, connect, call):
    flaky.failures = [FULL, LOADING]

    assert call(connect(flaky.address)) == "hi"
    assert flaky.requests == [flaky.requests[0]] * 3


@every_call
@pytest.mark.parametrize("max_retries", [0, 3])
def test_retries_run_out(flaky, connect, call, max_retries):
    flaky.failures = [FULL] * 9

    with pytest.raises(truedraft.OverloadedError):
        call(connect(flaky.address, max_retries=max_retries))
    assert len(flaky.requests) == max_retries + 1


@pytest.mark.parametrize(
    ("failure", "error"),
    [
        ((StatusCode.INVALID_ARGUMENT, "no"), truedraft.InvalidRequestError),
        ((StatusCode.INTERNAL, "no"), truedraft.InternalError),
        ((StatusCode.DEADLINE_EXCEEDED, "no"), truedraft.DeadlineExceededError),
        ((StatusCode.UNAUTHENTICATED, "no"), truedraft.AuthenticationError),
        ((StatusCode.CANCELLED, "no"), truedraft.RequestCancelledError),
        ((StatusCode.RESOURCE_EXHAUSTED, "larger than max"), truedraft.InvalidRequestError),
    ],
)
def test_no_other_failure_is_tried_again(flaky, connect, failure, error):
    client = connect(flaky.address)
    for call in CALLS.values():
        flaky.failures = [failure]
        with pytest.raises(error):
            call(client)

    assert len(flaky.requests) == len(CALLS)


def test_a_stream_that_has_given_a_chunk_and_no_resume_key_is_not_sent_again(flaky, connect):
    flaky.breaks_off = True
    stream = connect(flaky.address).stream("hi")

    assert next(stream).text == "h"
    with pytest.raises(truedraft.UnavailableError):
        next(stream)
    assert len(flaky.requests) == 1


def test_an_abort_is_not_sent_again(flaky, connect):
    flaky.failures = [LOADING]

    with pytest.raises(truedraft.UnavailableError):
        connect(flaky.address).abort("name")


def test_a_batch_sends_again_only_what_the_queue_refused(flaky, connect):
    flaky.full = ["b", "c", "c", "c", "c"]

    a, b, bad, c = connect(flaky.address).generate_batch(["a", "b", "bad", "c"])

    assert (a.text, b.text) == ("a", "b")
    assert (type(bad), type(c)) == (truedraft.InvalidRequestError, truedraft.OverloadedError)
    sent = sorted(request.prompt.text for request in flaky.requests)
    # The retries begin again after the second attempt, which got an answer.
    assert sent == ["a", "b", "b", "bad", "c", "c", "c", "c"]


def test_a_batch_goes_on_for_as_long_as_each_attempt_gets_answers(flaky, connect, monkeypatch):
    monkeypatch.setattr(_batch, "_MAX_CHOICES", 2)
    prompts = list("abcdefghij")
    flaky.full = prompts[1:]

    results = connect(flaky.address, max_retries=2).generate_batch(prompts)

    assert [text_of(result) for result in results] == prompts


@pytest.mark.parametrize("answered", [0, 1])
def test_a_lost_server_is_not_tried_with_every_request(flaky, connect, monkeypatch, answered):
    monkeypatch.setattr(_batch, "_MAX_CHOICES", 1)
    flaky.failures = [None] * answered + [LOADING] * 99
    client = connect(flaky.address)

    if answered:
        first, *rest = client.generate_batch(iter(["a"] * 50))
        assert first.text == "a" and list(map(type, rest)) == [truedraft.UnavailableError] * 49
    else:
        with pytest.raises(truedraft.UnavailableError):
            client.generate_batch(["a"] * 50)
    assert len(flaky.requests) == answered + 3


def test_a_batch_keeps_its_answers_when_a_retry_fails(flaky, connect):
    flaky.full, flaky.failures = ["b"], [None, None, (StatusCode.INTERNAL, "no")]

    a, b = connect(flaky.address).generate_batch(["a", "b"])

    assert (a.text, type(b)) == ("a", truedraft.InternalError)


@every_call
def test_all_attempts_share_one_timeout(flaky, connect, call, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 1000.0 * len(flaky.requests))
    monkeypatch.setattr(_retries, "time", clock)
    flaky.failures = [FULL] * 9

    with pytest.raises(truedraft.OverloadedError):
        call(connect(flaky.address, max_retries=9), timeout=3000)

    assert [round(seconds, -3) for seconds in flaky.deadlines] == [3000, 2000, 1000]


def test_pauses_double_up_to_a_cap_and_are_jittered(monkeypatch):
    monkeypatch.undo()
    error = truedraft.OverloadedError()
    runs = [_retries.Attempts(7, None) for _ in range(20)]

    for ceiling in (0.25, 0.5, 1, 2, 4, 4, 4):
        pauses = {run.pause_after(error) for run in runs}
        assert len(pauses) == len(runs)
        assert all(ceiling / 2 <= pause <= ceiling for pause in pauses)
    assert runs[0].pause_after(error) is None


@every_call
def test_closing_the_client_ends_a_pause(flaky, connect, call, endless_pause):
    flaky.failures = [FULL]
    client = connect(flaky.address)
    with ThreadPoolExecutor() as pool:
        calling = pool.submit(call, client)
        assert endless_pause.wait(PATIENCE_SECONDS)
        client.close()

        with pytest.raises(truedraft.RequestCancelledError):
            calling.result(PATIENCE_SECONDS)
    assert len(flaky.requests) == 1


def test_closing_a_stream_ends_its_pause(flaky, connect, endless_pause):
    flaky.failures = [FULL]
    stream = connect(flaky.address).stream("hi")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(list, stream)
        assert endless_pause.wait(PATIENCE_SECONDS)
        stream.close()

        assert reading.result(PATIENCE_SECONDS) == []
    assert len(flaky.requests) == 1


def test_a_wrong_address_is_unavailable_even_if_a_pause_would_outlast_the_timeout(
    connect, monkeypatch
):
    monkeypatch.setattr(_retries, "_FIRST_PAUSE_SECONDS", 10 * PATIENCE_SECONDS)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        client = connect(f"127.0.0.1:{not_listening.getsockname()[1]}")

        with pytest.raises(truedraft.UnavailableError):
            client.info(timeout=PATIENCE_SECONDS)
