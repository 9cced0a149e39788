import asyncio
import dataclasses

import pytest

import truedraft
from tests.support.scripted import start_and_stall, stay_queued


def run(served, scenario):
    """The client is made before the loop, as a module-level one would be."""
    client = truedraft.AsyncClient(served.address)

    async def main():
        async with client:
            return await scenario(client)

    return asyncio.run(main())


def test_results_equal_those_of_the_blocking_client(served):
    options = {"max_tokens": 9, "temperature": 0.5, "seed": 3, "ignore_eos": True, "trace": True}

    async def scenario(client):
        chunks = [chunk async for chunk in client.stream("hi", **options)]
        return await client.generate("hi", **options), chunks[-1].completion, await client.info()

    unary, streamed, info = run(served, scenario)

    expected = served.client.generate("hi", **options)
    for completion in (unary, streamed):
        assert dataclasses.replace(completion, request_id=expected.request_id) == expected
    assert info == served.client.info()
    assert len({dataclasses.replace(served.replica.next_arrival(), id="") for _ in range(3)}) == 1


def test_errors_are_typed(served):
    served.replica.script = stay_queued

    async def scenario(client):
        with pytest.raises(truedraft.InvalidRequestError, match="empty"):
            await client.generate("")
        with pytest.raises(truedraft.InvalidRequestError, match="empty"):
            await anext(client.stream(""))
        with pytest.raises(truedraft.DeadlineExceededError):
            await client.generate("hi", timeout=0.05)
        with pytest.raises(truedraft.DeadlineExceededError):
            await anext(client.stream("hi", timeout=0.05))

    run(served, scenario)


def test_leaving_or_dropping_a_stream_cancels_its_request(served):
    served.replica.script = start_and_stall

    async def expect_cancellation():
        cancelled = await asyncio.to_thread(served.replica.next_cancellation)
        assert cancelled == served.replica.next_arrival().id

    async def scenario(client):
        async with client.stream("hi") as stream:
            await anext(stream)
        await expect_cancellation()
        assert [chunk async for chunk in stream] == []

        async for _ in client.stream("hi"):
            break
        await expect_cancellation()

    run(served, scenario)


@pytest.mark.parametrize("streamed", [False, True])
def test_cancelling_a_task_cancels_its_request(served, streamed):
    served.replica.script = stay_queued

    async def scenario(client):
        task = asyncio.ensure_future(
            anext(client.stream("hi")) if streamed else client.generate("hi")
        )
        request = await asyncio.to_thread(served.replica.next_arrival)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await asyncio.to_thread(served.replica.next_cancellation) == request.id

    run(served, scenario)


def test_closing_the_client_is_an_error_for_its_calls_not_a_cancellation_of_their_tasks(served):
    served.replica.script = stay_queued

    async def scenario(client):
        task = asyncio.create_task(client.generate("hi"))
        await asyncio.to_thread(served.replica.next_arrival)
        await client.aclose()
        with pytest.raises(truedraft.RequestCancelledError):
            await task
        with pytest.raises(truedraft.RequestCancelledError, match="closed"):
            await client.info()

    run(served, scenario)
