"""Real models go through a loop of tool calls with OpenAI's and Anthropic's packages."""

import json
from contextlib import contextmanager
from functools import partial

import anthropic
import pytest

from tests.support.steered import recorded_server
from tests.support.web import web_client

pytestmark = pytest.mark.full

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}
SYSTEM = {"role": "system", "content": "Think very briefly."}
SMOLLM3, GRANITE = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"
OSLO = {"role": "user", "content": "What is the weather in Oslo?"}
RESULT = '{"celsius": 17}'


def turn(web, messages, **options):
    """The answer, which must be the same streamed and not."""
    chat = web.openai.chat.completions
    asked = {"model": web.openai.models.list().data[0].id, "messages": messages, **options}
    asked |= {"tools": [{"type": "function", "function": WEATHER}], "temperature": 0, "seed": 1}
    [whole] = chat.create(**asked).choices
    # The prediction only saves time.
    known = (whole.message.reasoning_content or "") + (whole.message.content or "")
    with chat.stream(**asked, prediction={"type": "content", "content": known}) as stream:
        [streamed] = stream.until_done().current_completion_snapshot.choices

    def essence(choice):
        message = choice.message
        calls = [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or []]
        reasoning = getattr(message, "reasoning_content", None)
        return choice.finish_reason, message.content or "", reasoning or "", calls

    assert essence(streamed) == essence(whole)
    return whole


def loop(web, messages, **options):
    """A call, the answer from its result, and a second call. Returns the first message."""

    def call_for(city, question):
        messages.append({"role": "user", "content": question})
        choice = turn(web, messages, max_tokens=200, **options)
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == {"city": city}
        result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
        messages.extend((choice.message, result))
        return choice.message

    first = call_for("Oslo", OSLO["content"])
    answer = turn(web, messages, max_tokens=200, **options).message
    assert "17" in answer.content and "think>" not in answer.content and not answer.tool_calls
    messages.append(answer)
    call_for("Rome", "What is the weather in Rome?")
    return first


def with_anthropics_runner(web, cities):
    @anthropic.beta_tool(description=WEATHER["description"], input_schema=CITY)
    def get_weather(city):
        cities.append(city)
        return RESULT

    runner = web.anthropic.beta.messages.tool_runner(
        model=SMOLLM3,
        system=SYSTEM["content"],
        messages=[OSLO],
        tools=[get_weather],
        thinking={"type": "disabled"},
        max_tokens=200,
        max_iterations=2,
        stream=True,
        extra_body={"temperature": 0},
    )
    return ["".join(stream.text_stream) for stream in runner][-1]


def with_responses(web, cities):
    ask = partial(
        web.openai.responses.stream,
        model=SMOLLM3,
        instructions=SYSTEM["content"],
        tools=[{"type": "function", **WEATHER}],
        reasoning={"effort": "none"},
        max_output_tokens=200,
        temperature=0,
    )
    with ask(input=[OSLO]) as stream:
        first = stream.get_final_response()
    [call] = first.output
    cities.append(json.loads(call.arguments)["city"])
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    with ask(input=[result], previous_response_id=first.id) as stream:
        return "".join(e.delta for e in stream if e.type == "response.output_text.delta")


@contextmanager
def serving(model):
    """Yields a client, and the turns that the engine has had."""
    options = {"quantize": "int8", "context_length": 1024, "kv_cache_tokens": 2048}
    with (
        recorded_server(model, draft="lookup", threads=2, **options) as served,
        web_client(served.server.http_address) as web,
    ):
        yield web, served.turns


def test_smollm3_reads_and_writes_the_same_tokens_in_every_api():
    """Thinking is off, because it would take minutes."""
    with serving(SMOLLM3) as (web, turns):
        assert not loop(web, [SYSTEM], reasoning_effort="none").reasoning_content
        # Each turn was asked twice.
        call, _, answer, *_ = turns
        for run in (with_anthropics_runner, with_responses):
            turns.clear()
            cities = []
            assert run(web, cities) == answer.text
            assert cities == ["Oslo"]
            for ours, chats in zip(turns, (call, answer), strict=True):
                assert (ours.prompt_ids, ours.token_ids) == (chats.prompt_ids, chats.token_ids)


def test_granite_makes_a_call_an_answer_and_another_call():
    with serving(GRANITE) as (web, _):
        assert not loop(web, [], reasoning_effort="none").reasoning_content
