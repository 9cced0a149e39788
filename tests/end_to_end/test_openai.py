"""The official `openai` package, against a real server."""

import asyncio
import json
from typing import Literal

import httpx2
import openai
import pydantic
import pytest

from tests.support.server import wait_until
from tests.support.web import GENERATE, HI, web_client

PRINTABLE = {str(token): -100 for token in (*range(32), *range(127, 257))}


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]
    sure: bool


@pytest.fixture
def web(server):
    with web_client(server.http_address) as web:
        yield web


@pytest.fixture
def chat(web):
    return web.openai.chat.completions


@pytest.fixture
def asked(target):
    return {"model": str(target), "messages": HI}


def test_the_model_is_listed_and_found_by_its_path(web, target):
    [model] = web.openai.models.list()

    assert model.id == str(target)
    assert web.openai.models.retrieve(model.id) == model


def test_a_chat_equals_the_same_request_over_grpc(chat, asked, client):
    options = {"max_tokens": 24, "temperature": 0.7, "seed": 3}

    answer = chat.create(**asked, **options)

    expected = client.generate(messages=HI, **options)
    assert answer.choices[0].message.content == expected.text
    assert answer.system_fingerprint == expected.system_fingerprint
    assert answer.usage.completion_tokens == len(expected.token_ids)
    details = answer.usage.completion_tokens_details
    assert details.accepted_prediction_tokens == expected.spec_num_correct_drafts > 0


def test_the_stream_helper_adds_up_to_the_plain_unary_answer(chat, asked):
    asked |= {"max_completion_tokens": 24, "temperature": 1, "seed": -4, "n": 3, "top_p": 0.9}
    asked |= {"logprobs": True, "top_logprobs": 2}

    with chat.stream(**asked, stream_options={"include_usage": True}) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot

    def essence(completion):
        choices = [(c.message.content, c.logprobs, c.finish_reason) for c in completion.choices]
        return choices, completion.usage.total_tokens

    assert essence(streamed) == essence(chat.create(**asked, extra_body={"width": 0}))
    assert len({choice.message.content for choice in streamed.choices}) == 3


def test_a_pydantic_model_is_parsed_unary_and_streamed(chat, asked):
    asked |= {"response_format": Verdict, "max_tokens": 200}

    parsed = chat.parse(**asked).choices[0].message.parsed
    with chat.stream(**asked) as stream:
        streamed = stream.get_final_completion().choices[0].message.parsed

    assert isinstance(parsed, Verdict) and streamed == parsed


def test_a_forced_tool_call_fits_its_schema_and_can_be_answered(chat, asked):
    forced = {"tools": [openai.pydantic_function_tool(Verdict)], "tool_choice": "required"}
    forced |= {"parallel_tool_calls": False, "max_tokens": 200, "seed": 1}

    [choice] = chat.parse(**asked, **forced).choices
    with chat.stream(**asked, **forced) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls

    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert call.function.parsed_arguments == Verdict(**json.loads(call.function.arguments))
    assert (streamed.id, streamed.function.arguments) == (call.id, call.function.arguments)
    result = {"role": "tool", "tool_call_id": call.id, "content": "noted"}
    asked["messages"] = [*HI, choice.message, result]
    assert chat.create(**asked, max_tokens=1).usage.completion_tokens == 1


def test_a_prediction_saves_rounds_and_changes_nothing(chat, asked):
    asked |= {"max_tokens": 60, "temperature": 2, "seed": 1, "logit_bias": PRINTABLE}
    unaided = chat.create(**asked)
    text = unaided.choices[0].message.content

    aided = chat.create(**asked, prediction={"type": "content", "content": text})

    before, after = (each.usage.completion_tokens_details for each in (unaided, aided))
    assert aided.choices == unaided.choices
    assert after.accepted_prediction_tokens > before.accepted_prediction_tokens


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_completions_stream_through_the_async_client(server, web, target):
    asked = {"model": str(target), "prompt": "Once", "echo": True, "logprobs": 1}

    async def stream():
        http = httpx2.AsyncClient(trust_env=False)
        url = f"http://{server.http_address}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="unused", http_client=http) as client:
            chunks = await client.completions.create(**asked, stream=True)
            return [chunk.choices[0] async for chunk in chunks]

    pieces, [whole] = asyncio.run(stream()), web.openai.completions.create(**asked).choices

    assert "".join(piece.text for piece in pieces) == whole.text
    logprobs = [value for piece in pieces for value in piece.logprobs.token_logprobs]
    assert logprobs == whole.logprobs.token_logprobs


def test_refusals_are_the_packages_own_errors(chat, asked):
    with pytest.raises(openai.NotFoundError) as missing:
        chat.create(**asked | {"model": "gpt-4o"})
    with pytest.raises(openai.BadRequestError) as bad:
        chat.create(**asked, top_p=2, stream=True)

    assert (missing.value.code, bad.value.param) == ("model_not_found", "top_p")


def test_closing_a_stream_cancels_its_request(server, chat, asked):
    def cancellations():
        return server.metric("truedraft_finished_requests_total", reason="cancelled")

    wait_until(lambda: server.metric("truedraft_running_requests") == 0)
    before = cancellations()
    with chat.create(**asked, stream=True, extra_body={"ignore_eos": True}) as stream:
        next(stream)
        wait_until(lambda: server.metric("truedraft_running_requests") == 1)

    wait_until(lambda: server.metric("truedraft_running_requests") == 0)
    # A tiny model can reach the end of its context while we wait, which frees the server too.
    assert cancellations() == before + 1


def test_sglangs_route_reports_speculation(web):
    params = {"max_new_tokens": 32, "ignore_eos": True}

    meta = web.answer(GENERATE, text="Once", sampling_params=params)["meta_info"]

    assert meta["finish_reason"] == {"type": "length", "length": 32}
    assert meta["spec_accept_length"] == 32 / meta["spec_verify_ct"] > 1
