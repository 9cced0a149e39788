"""Real models go through a loop of tool calls with the official `openai` package."""

import json

import pytest

from tests.support.inprocess import inprocess_server
from tests.support.web import web_client

pytestmark = pytest.mark.full

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}
SYSTEM = {"role": "system", "content": "Think very briefly."}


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
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
        messages.extend((choice.message, result))
        return choice.message

    first = call_for("Oslo", "What is the weather in Oslo?")
    answer = turn(web, messages, max_tokens=200, **options).message
    assert "17" in answer.content and "think>" not in answer.content and not answer.tool_calls
    messages.append(answer)
    call_for("Rome", "What is the weather in Rome?")
    return first


@pytest.fixture
def web(request):
    options = {"quantize": "int8", "context_length": 1024, "kv_cache_tokens": 2048}
    with (
        inprocess_server(request.param, draft="lookup", threads=2, **options) as served,
        web_client(served.server.http_address) as web,
    ):
        yield web


@pytest.mark.parametrize(
    ("web", "start"),
    [("HuggingFaceTB/SmolLM3-3B", [SYSTEM]), ("ibm-granite/granite-3.1-1b-a400m-instruct", [])],
    indirect=["web"],
    ids=["smollm3", "granite"],
)
def test_a_call_an_answer_and_another_call(web, start):
    """Thinking is off, because it would take minutes."""
    assert not loop(web, [*start], reasoning_effort="none").reasoning_content
