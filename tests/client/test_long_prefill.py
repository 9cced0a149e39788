"""What a stream carries before its first token: progress and keep-alives."""

import grpc
import pytest

import truedraft
from tests.support.scripted import PATIENCE_SECONDS, answer, stay_queued
from truedraft._retries import StreamState
from truedraft.v1 import generation_pb2 as pb
from truedraft.v1.generation_pb2_grpc import GenerationServiceStub
from truedraft_cluster.api.grpc import guard
from truedraft_cluster.protocol.engine import PrefillProgress, Update


def prefilling(request):
    reports = [PrefillProgress(done, cached=16, total=50) for done in (32, 48) if request.progress]
    return [*(Update(request.id, prefill=report) for report in reports), *answer(request)]


def test_progress_goes_to_the_callback_and_changes_no_chunk(served, connect):
    served.replica.script = prefilling
    client, reports, request = connect(served.address), [], {"seed": 1, "request_id": "same"}

    chunks = list(client.stream("hi", on_prefill=reports.append, **request))

    assert reports == [
        truedraft.PrefillProgress(done_tokens=done, total_tokens=50, cached_tokens=16)
        for done in (32, 48)
    ]
    assert chunks == list(client.stream("hi", **request))
    assert [served.replica.next_arrival().progress for _ in range(2)] == [True, False]
    with pytest.raises(truedraft.InvalidRequestError, match="on_prefill must be a function"):
        client.stream("hi", on_prefill=True)


def test_a_silent_stream_is_kept_alive_and_the_sdk_shows_none_of_it(served, connect, monkeypatch):
    monkeypatch.setattr(guard, "_SILENCE_SECONDS", 0.01)
    served.replica.script = stay_queued
    kinds, decode = [], StreamState.decode

    def answer_after_three(self, response):
        kinds.append(response.WhichOneof("notice"))
        if len(kinds) == 3:
            served.replica.emit(answer(served.replica.next_arrival()))
        return decode(self, response)

    monkeypatch.setattr(StreamState, "decode", answer_after_three)
    chunks = list(connect(served.address).stream("hi", timeout=PATIENCE_SECONDS))

    assert kinds[:3] == ["keep_alive"] * 3
    assert [chunk.text for chunk in chunks] == ["a", "", "é!"]
    assert chunks[-1].completion.prompt_token_ids == tuple(b"hi")


def test_a_call_that_does_not_ask_gets_only_chunks(served, monkeypatch):
    monkeypatch.setattr(guard, "_SILENCE_SECONDS", 0.01)
    served.replica.script = stay_queued
    request = pb.GenerateStreamRequest(prompt=pb.Prompt(text="hi"))
    with grpc.insecure_channel(served.address, [("grpc.enable_http_proxy", 0)]) as channel:
        stream = GenerationServiceStub(channel).GenerateStream
        plain, arrival = stream(request), served.replica.next_arrival()
        # The later call's keep-alives show that the first has been silent for long enough.
        asking = stream(request, metadata=[("truedraft-keep-alive", "1")])
        assert [next(asking).WhichOneof("notice") for _ in range(3)] == ["keep_alive"] * 3
        served.replica.emit(prefilling(arrival))

        assert [message.WhichOneof("notice") for message in plain] == [None] * 3
