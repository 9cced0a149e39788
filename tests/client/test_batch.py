"""A batch that is cut short keeps the answers that it has."""

import asyncio
import signal
import threading

import grpc
import pytest

import truedraft
from tests.support.scripted import answer
from tests.support.server import wait_until
from truedraft import _batch
from truedraft.v1 import generation_pb2 as pb
from truedraft.v1.generation_pb2_grpc import GenerationServiceStub

PROMPTS = ["slow", "a", "b"]


@pytest.fixture
def two_answered(served, monkeypatch):
    """The first prompt is never answered. Gives a check of whether the client has the others."""
    served.replica.script = lambda r: [] if bytes(r.prompt_ids) == b"slow" else answer(r)
    decoded, decode = [], _batch.decode_response
    monkeypatch.setattr(_batch, "decode_response", lambda *a: decoded.append(a) or decode(*a))
    return lambda: len(decoded) == 2


def summary(results):
    return [each.text if isinstance(each, truedraft.Completion) else type(each) for each in results]


def test_a_timeout_costs_only_the_unfinished(served, two_answered, connect):
    results = connect(served.address).generate_batch(PROMPTS, timeout=3)
    assert summary(results) == [truedraft.DeadlineExceededError, "aé!", "aé!"]


def test_ctrl_c_leaves_the_answers_on_the_exception(served, two_answered):
    def interrupt():
        wait_until(two_answered)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt) as stop:
        served.client.generate_batch(PROMPTS)
    assert summary(stop.value.results) == [truedraft.RequestCancelledError, "aé!", "aé!"]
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


@pytest.mark.full
def test_the_largest_batch_is_answered(served, connect):
    assert summary(connect(served.address).generate_batch(["a"] * 1024)) == ["aé!"] * 1024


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
