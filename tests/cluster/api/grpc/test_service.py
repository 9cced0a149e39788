import asyncio
import functools
from contextlib import AsyncExitStack

import pytest

from tests.support.scripted import (
    FINISH,
    ScriptedReplica,
    answer,
    saying,
    scripted_service,
    start_and_stall,
    stay_queued,
)
from truedraft_cluster.config import ServiceOptions
from truedraft_cluster.protocol.engine import Update
from truedraft_cluster.protocol.errors import (
    GenerationError,
    InvalidRequestError,
    OverloadedError,
)
from truedraft_cluster.protocol.limits import MAX_DETOKENIZE_TOKENS, MAX_TOKENIZE_CHARACTERS
from truedraft_cluster.protocol.request import Chat, GenerationRequest, Message, Tool

HI = GenerationRequest("hi")


def on_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 60))

    return run


async def choices(service, request=HI):
    async with service.generate(request) as generation:
        return await generation.choices()


async def taken(items, count):
    return await asyncio.to_thread(lambda: [items.get(timeout=60) for _ in range(count)])


@on_a_loop
async def test_choices_are_joined_and_in_order_however_they_end():
    replica = ScriptedReplica(stay_queued)
    request = GenerationRequest("hi", n=2, logprobs=1, prompt_logprobs=0, trace=True)
    async with scripted_service(replica) as service, service.generate(request) as generation:
        first, second = map(answer, await taken(replica.arrivals, 2))
        replica.emit([first[0], *second, *first[1:]])
        joined = await generation.choices()

    assert [(delta.choice, delta.content) for delta in joined] == [(0, "aé!"), (1, "aé!")]
    assert [len(delta.update.prompt_logprobs) for delta in joined] == [1, 0]
    for update in (delta.update for delta in joined):
        assert update.text == "".join(update.pieces) == "aé!"
        assert update.token_ids == tuple(entry.token for entry in update.logprobs)
        assert update.token_ids == tuple(position.top_ids[0] for position in update.trace)
    assert replica.cancellations.empty()


@on_a_loop
async def test_reasoning_and_calls_are_split_out_of_a_chat_alone():
    call = '<tool_call>\n{"name": "f", "arguments": {"n": 7}}\n</tool_call>'
    text = f"<think>so.</think>Hi{call}\n{call}"
    options = ServiceOptions(tool_format="qwen", reasoning_format="think")
    chat = GenerationRequest(Chat([Message("user", "hi")], [Tool("f")]), seed=1)
    replica = ScriptedReplica(saying(text, tokens_per_round=3))
    async with scripted_service(replica, options, "{{ tools | length }}") as service:
        [parsed], [again], [raw] = [await choices(service, each) for each in (chat, chat, HI)]

    assert (parsed.update.text, parsed.reasoning, parsed.content) == (text, "so.", "Hi")
    assert [(call.name, call.arguments) for call in parsed.tool_calls] == [("f", '{"n": 7}')] * 2
    assert len({call.id for call in parsed.tool_calls}) == 2
    assert parsed.tool_calls == again.tool_calls
    assert (raw.content, raw.reasoning, raw.tool_calls) == (text, "", ())


@on_a_loop
async def test_a_failed_choice_ends_its_request_and_cancels_the_rest(caplog):
    replica = ScriptedReplica(stay_queued)
    request = GenerationRequest("hi", n=3, request_id="a\nERROR forged\x1b[0m\u2028")
    async with scripted_service(replica) as service, service.generate(request) as generation:
        done, failing, running = await taken(replica.arrivals, 3)
        replica.emit([Update(done.id, finish=FINISH), Update(failing.id, error="not finite")])

        assert await taken(replica.cancellations, 1) == [running.id]
        with pytest.raises(GenerationError, match="not finite"):
            await generation.choices()

    assert caplog.messages == [r"request 'a\nERROR forged\x1b[0m\u2028' failed: not finite"]


@pytest.mark.parametrize("name", ["mine", None])
@on_a_loop
async def test_abort_ends_every_choice_and_keeps_what_it_had(name):
    replica = ScriptedReplica(start_and_stall)
    async with (
        scripted_service(replica) as service,
        service.generate(GenerationRequest("hi", n=2, request_id=name)) as generation,
    ):
        assert not service.abort("unknown")
        assert service.abort(name or generation.id)
        ended = await generation.choices()
        assert not service.abort(generation.id)

    assert [(d.update.text, d.update.finish.reason) for d in ended] == [("a", "abort")] * 2


@on_a_loop
async def test_a_name_is_taken_while_in_flight_and_its_next_use_is_another_request():
    replica, named = ScriptedReplica(stay_queued), GenerationRequest("hi", request_id="mine")
    async with scripted_service(replica) as service:
        async with service.generate(named) as generation:
            assert generation.id == "mine"
            with pytest.raises(InvalidRequestError, match="'mine' is already in flight"):
                await choices(service, named)
            [old] = await taken(replica.arrivals, 1)

        replica.script = lambda request: [*saying("stale")(old), *answer(request)]
        assert (await choices(service, named))[0].content == "aé!"


@pytest.mark.parametrize(
    ("requests", "cause"),
    [
        ([HI, HI, GenerationRequest("")], r"^requests\[2\]: the prompt is empty"),
        ([HI, GenerationRequest("hi", n=0)], r"^requests\[1\]: n must be"),
        ([GenerationRequest("hi", request_id="a")] * 2, r"^requests\[1\]: request_id 'a'"),
        ([], "the batch is empty"),
        ([HI] * 1025, "1025 requests, over the limit of 1024"),
        ([GenerationRequest("hi", n=128)] * 9, "1152 choices, over the limit of 1024"),
    ],
)
@on_a_loop
async def test_a_bad_batch_starts_nothing(requests, cause):
    replica = ScriptedReplica()
    async with scripted_service(replica) as service:
        with pytest.raises(InvalidRequestError, match=cause):
            await service.generate_all(requests).__aenter__()
        await choices(service, GenerationRequest("hi", request_id="a"))

    assert replica.arrivals.qsize() == 1


@on_a_loop
async def test_every_choice_takes_a_place_in_the_queue_or_none_does():
    replica = ScriptedReplica(stay_queued)
    async with scripted_service(replica) as service, AsyncExitStack() as stack:

        def start(*sizes):
            batch = [GenerationRequest("hi", n=n) for n in sizes]
            return stack.enter_async_context(service.generate_all(batch))

        await start(*[128] * 8)
        with pytest.raises(OverloadedError):
            await start(4, 5)
        await start(4, 4)
        for call in (start(1), service.tokenize("hi", True), service.detokenize([1], True)):
            with pytest.raises(OverloadedError):
                await call

        # Answers that nobody has read yet hold no place.
        arrivals = await taken(replica.arrivals, 1032)
        replica.emit([Update(request.id, finish=FINISH) for request in arrivals])
        await asyncio.sleep(0.01)
        await start(*[128] * 8)


@on_a_loop
async def test_tokenize_and_detokenize_have_limits_of_their_own():
    async with scripted_service(ScriptedReplica()) as service:
        chat = await service.tokenize(Chat([Message("user", "a" * 100)]), True)
        assert bytes(chat) == b"[user] " + b"a" * 100 + b"\n[assistant] "
        assert await service.tokenize("", True) == ()
        assert await service.detokenize([104, 256], True) == "h"
        assert await service.detokenize([104, 256], False) == "h<|end|>"

        for call, cause in (
            (service.tokenize("a" * (MAX_TOKENIZE_CHARACTERS + 1), True), "2097153 characters"),
            (service.detokenize([1] * (MAX_DETOKENIZE_TOKENS + 1), True), "1048577 entries"),
            (service.detokenize([1, 257], True), "token id 257, at position 1"),
            (service.detokenize([-1], True), "token id -1"),
        ):
            with pytest.raises(InvalidRequestError, match=cause):
                await call


@pytest.mark.parametrize(("name", "served"), [(None, "tiny/target"), ("mine", "mine")])
@on_a_loop
async def test_the_model_may_be_served_under_another_name(name, served):
    async with scripted_service(ScriptedReplica(), ServiceOptions(model_name=name)) as service:
        assert service.model_name == served
