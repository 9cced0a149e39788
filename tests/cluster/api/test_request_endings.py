import asyncio
import logging
import subprocess
import sys

import pytest

import truedraft
from tests.support.scripted import FINISH, answer, start_and_stall, stay_queued
from truedraft_cluster.frontend import admission
from truedraft_cluster.protocol.engine import Update
from truedraft_cluster.protocol.limits import MAX_QUEUED_REQUESTS

running_or_queued = pytest.mark.parametrize("script", [start_and_stall, stay_queued])


def test_cancelling_after_one_chunk_reaches_the_replica(served):
    served.replica.script = start_and_stall
    stream = served.client.stream("hi")
    next(stream)
    stream.close()

    request = served.replica.next_arrival()
    assert served.replica.next_cancellation() == request.id

    # The replica may have finished it in the meantime.
    served.replica.emit(answer(request))
    served.replica.script = answer
    assert served.client.generate("hi").text == "aé!"


def test_cancelling_while_queued_reaches_the_replica(served):
    served.replica.script = stay_queued
    with served.client.stream("hi"):
        request = served.replica.next_arrival()

    assert served.replica.next_cancellation() == request.id


@running_or_queued
@pytest.mark.parametrize("streamed", [False, True])
def test_a_passed_deadline_reaches_the_replica(served, script, streamed):
    served.client.generate("warm")
    served.replica.next_arrival()
    served.replica.script = script
    call = served.client.stream if streamed else served.client.generate

    with pytest.raises(truedraft.DeadlineExceededError):
        list(call("hi", timeout=1))

    assert served.replica.next_cancellation() == served.replica.next_arrival().id


@running_or_queued
def test_a_killed_client_reaches_the_replica(served, script):
    served.replica.script = script
    code = f"import truedraft; truedraft.Client({served.address!r}).generate('hi')"
    with subprocess.Popen([sys.executable, "-c", code]) as client:
        try:
            request = served.replica.next_arrival()
        finally:
            client.kill()

    assert served.replica.next_cancellation() == request.id


def test_a_reader_that_never_reads_stalls_nobody_and_can_still_cancel(served, caplog):
    served.replica.script = lambda request: [Update(request.id, text="a" * 2**20)] * 64
    with served.client.stream("hi"):
        stalled = served.replica.next_arrival()
        served.replica.script = answer
        assert served.client.generate("hi").text == "aé!"

    assert served.replica.next_cancellation() == stalled.id
    assert served.client.generate("hi").text == "aé!"
    assert served.replica.cancellations.empty()
    assert not caplog.records


def test_interleaved_updates_go_to_their_own_requests(served):
    served.replica.script = stay_queued
    streams = {letter: served.client.stream(letter) for letter in "xyz"}
    letters = {r.id: chr(r.prompt_ids[0]) for r in (served.replica.next_arrival() for _ in streams)}

    served.replica.emit([Update(key, text=letter) for key, letter in letters.items()] * 2)
    served.replica.emit([Update(key, text=".", finish=FINISH) for key in reversed(letters)])

    for letter, stream in streams.items():
        assert [chunk.text for chunk in stream] == [letter, letter, "."]


def test_a_failed_request_is_internal_and_harms_no_other(served):
    served.replica.script = start_and_stall
    failing = served.client.stream("hi")
    failing_id = served.replica.next_arrival().id
    other = served.client.stream("hi")
    other_id = served.replica.next_arrival().id

    served.replica.emit(
        [Update(failing_id, error="the logits are not finite"), Update(other_id, finish=FINISH)]
    )

    assert next(failing).text == "a"
    with pytest.raises(truedraft.InternalError, match="the logits are not finite"):
        next(failing)
    assert list(other)[-1].completion.text == "a"


@pytest.mark.parametrize("queued", [8, pytest.param(MAX_QUEUED_REQUESTS, marks=pytest.mark.full)])
def test_a_full_queue_refuses_until_a_place_is_free(served, monkeypatch, queued):
    monkeypatch.setattr(admission, "MAX_QUEUED_REQUESTS", queued)
    served.replica.script = stay_queued
    capacity = served.client.info().max_running_requests + queued

    async def scenario():
        async with truedraft.AsyncClient(served.address) as client:
            streams = [client.stream("hi") for _ in range(capacity)]
            await asyncio.to_thread(lambda: [served.replica.next_arrival() for _ in streams])
            with pytest.raises(truedraft.OverloadedError, match=f"runs 8 .* lets {queued} more"):
                await client.generate("hi")

            await streams[0].aclose()
            await asyncio.to_thread(served.replica.next_cancellation)
            served.replica.script = answer
            with pytest.raises(truedraft.InvalidRequestError):
                await client.generate("")
            for _ in range(2):
                assert (await client.generate("hi")).text == "aé!"

    asyncio.run(scenario())


def test_prompts_stay_out_of_logs(served, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    served.replica.script = lambda request: [Update(request.id, error="not finite")]

    with pytest.raises(truedraft.InternalError):
        served.client.generate("my secret")
    with pytest.raises(truedraft.InvalidRequestError):
        served.client.generate(messages=[{"role": "secret", "content": "my secret"}])

    assert f"request {served.replica.next_arrival().id!r} failed: not finite" in caplog.text
    assert "secret" not in caplog.text + "".join(capfd.readouterr())
