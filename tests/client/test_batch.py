"""A batch has any size, shows its progress, and keeps its answers if it is cut short."""

import asyncio
import io
import os
import pty
import signal
import threading

import grpc
import pytest

import truedraft
from tests.support.scripted import answer, saying
from tests.support.server import wait_until
from truedraft import _batch
from truedraft.v1 import generation_pb2 as pb
from truedraft.v1.generation_pb2_grpc import GenerationServiceStub

PROMPTS = ["slow", "a", "b"]


@pytest.fixture
def two_answered(served, monkeypatch):
    """The first prompt is never answered. Gives a check of whether the client has the others."""
    served.client.tokenize("a")  # The first request waits for a process to start.
    served.replica.script = lambda r: [] if bytes(r.prompt_ids) == b"slow" else answer(r)
    decoded, decode = [], _batch.decode_response
    monkeypatch.setattr(_batch, "decode_response", lambda *a: decoded.append(a) or decode(*a))
    return lambda: len(decoded) == 2


def summary(results):
    return [each.text if isinstance(each, truedraft.Completion) else type(each) for each in results]


def test_a_timeout_costs_only_the_unfinished(served, two_answered, connect):
    results = connect(served.address).generate_batch(PROMPTS, timeout=3)
    assert summary(results) == [truedraft.DeadlineExceededError, "aé!", "aé!"]


@pytest.mark.parametrize("unsent", [0, 3])
def test_ctrl_c_leaves_the_answers_on_the_exception(served, two_answered, monkeypatch, unsent):
    monkeypatch.setattr(_batch, "_MAX_CHOICES", 2)

    def interrupt():
        wait_until(two_answered)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt) as stop:
        served.client.generate_batch(PROMPTS + ["slow"] * unsent)
    cancelled = truedraft.RequestCancelledError
    assert summary(stop.value.results) == [cancelled, "aé!", "aé!"] + [cancelled] * unsent
    served.replica.next_cancellation()


def test_cancelling_the_task_leaves_the_answers_on_the_exception(served, two_answered):
    async def ask():
        async with truedraft.AsyncClient(served.address) as client:
            try:
                await client.generate_batch(PROMPTS)
            except asyncio.CancelledError as stop:
                return stop.results

    async def main():
        task = asyncio.create_task(ask())
        await asyncio.to_thread(wait_until, two_answered)
        task.cancel()
        return await task

    assert summary(asyncio.run(main())) == [truedraft.RequestCancelledError, "aé!", "aé!"]


def echo(request):
    return saying(bytes(request.prompt_ids).decode(), tokens_per_round=64)(request)


@pytest.mark.full
def test_a_batch_that_is_larger_than_the_queue_is_answered_in_order(served, connect):
    served.replica.script = echo
    prompts = list(map(str, range(1200)))
    assert summary(connect(served.address, max_retries=0).generate_batch(prompts)) == prompts


@pytest.mark.parametrize(
    ("limit", "most", "n", "at_once"),
    [("_MAX_CHOICES", 6, 2, 3), ("_MAX_BYTES", 120, 1, 2), ("_MAX_BYTES", 1, 1, 1)],
)
def test_requests_are_read_as_room_comes_free(
    served, connect, monkeypatch, limit, most, n, at_once
):
    monkeypatch.setattr(_batch, limit, most)
    served.replica.script = echo
    answered, decode = [], _batch.decode_response
    monkeypatch.setattr(_batch, "decode_response", lambda *a: answered.append(1) or decode(*a))
    prompts, ahead = [f"{index:40}" for index in range(12)], []

    def read():
        for index, prompt in enumerate(prompts):
            ahead.append(index - len(answered))
            yield prompt

    assert summary(connect(served.address).generate_batch(read(), n=n)) == prompts
    assert max(ahead) == at_once


def test_a_source_that_fails_leaves_the_answers_on_the_exception(served, connect, monkeypatch):
    monkeypatch.setattr(_batch, "_MAX_CHOICES", 1)

    def read():
        yield from "ab"
        raise truedraft.InvalidRequestError("from the source")

    with pytest.raises(truedraft.InvalidRequestError, match="from the source") as stop:
        connect(served.address).generate_batch(read())
    assert summary(stop.value.results)[0] == "aé!" and len(stop.value.results) == 2


def test_progress_is_shown_only_on_a_terminal_and_only_if_asked(served, connect, monkeypatch):
    client, (screen, device) = connect(served.address), pty.openpty()
    with open(device, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr("sys.stderr", piped := io.StringIO())
        client.generate_batch(["a"], progress=True)
        patch.setattr("sys.stderr", terminal)
        client.generate_batch(["a"])
        client.generate_batch(["a", "", "b", 5], progress=True)
        shown = ""
        while not shown.endswith("\n"):
            shown += os.read(screen, 2**16).decode()
    os.close(screen)

    _, first, *_, last, _ = shown.split("\r")
    assert first.startswith(f"[{'-' * 20}] 0/4") and piped.getvalue() == ""
    assert last.startswith(f"[{'#' * 20}] 4/4, 2 failed, ") and "tokens/s" in last


def test_the_protocols_own_batch_fails_request_by_request_within_its_limit(served):
    def batch(*texts):
        requests = [pb.GenerateRequest(prompt=pb.Prompt(text=text)) for text in texts]
        return stub.GenerateBatch(pb.GenerateBatchRequest(requests=requests)).results

    with grpc.insecure_channel(served.address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = GenerationServiceStub(channel)
        good, bad = batch("a", "")
        assert good.response.choices[0].text == "aé!" and "empty" in bad.error.message
        with pytest.raises(grpc.RpcError, match=r"1024 .*not 1025"):
            batch(*["a"] * 1025)


def test_a_data_frame_is_not_taken_for_the_names_of_its_columns(served):
    class DataFrame:
        columns = ("prompt",)

        def __iter__(self):
            return iter(self.columns)

    with pytest.raises(truedraft.InvalidRequestError, match="must be a list, not DataFrame"):
        served.client.generate_batch(DataFrame())
