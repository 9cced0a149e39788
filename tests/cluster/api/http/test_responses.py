"""What the Responses API writes: items, events, usage and failures."""

import json
from dataclasses import replace

import openai
import pydantic
import pytest

from tests.support.responses import RESPONSES, checked, respond, response_events
from tests.support.scripted import FINISH, answer, saying, start_and_stall, stay_queued
from tests.support.web import named_events_of
from truedraft_cluster.api.http import streams
from truedraft_cluster.protocol.engine import Update

MODEL = "tiny/target"
ADD = {"type": "function", "name": "add", "parameters": {"type": "object"}}
PATCH = {"type": "custom", "name": "patch"}
TOOLS = [ADD, {"type": "namespace", "name": "files", "description": "Edits.", "tools": [PATCH]}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"n": 7}}\n</tool_call>'
CUSTOM = '<tool_call>\n{"name": "files.patch", "arguments": {"input": "a\\n\\"é"}}\n</tool_call>'
LOGPROBS = ["message.output_text.logprobs"]


def kinds(events):
    names = [event["type"].removeprefix("response.") for event in events]
    return [name for name, before in zip(names, [None, *names], strict=False) if name != before]


def lasting(response):
    """Without what differs from run to run."""
    output = [item | {"id": None} for item in response["output"]]
    return response | dict.fromkeys(("id", "created_at", "completed_at")) | {"output": output}


def replay(events):
    """The output that the deltas add up to, which every `done` event must agree with."""
    texts, output = {}, {}
    for event in events:
        kind, index = event["type"], event.get("output_index")
        assert index not in output, "an item went on after its end"
        if kind == "response.output_item.added":
            assert index == len(texts)
            texts[index] = ""
        elif kind.endswith(".delta"):
            texts[index] += event["delta"]
        elif kind == "response.output_item.done":
            item = output[index] = event["item"]
            part = (item.get("content") or item.get("summary") or [item])[0]
            assert texts[index] == part.get("text", part.get("arguments", part.get("input")))
        elif kind.endswith(".done"):
            done = event.get("part", event)
            assert texts[index] == done.get("text", done.get("arguments", done.get("input")))
    return [output[index] for index in range(len(texts))]


def test_a_response_has_its_text_usage_and_provenance(web):
    cached = replace(FINISH, cached_tokens=16)
    web.replica.script = lambda r: [*answer(r)[:-1], replace(answer(r)[-1], finish=cached)]
    repeated = {"metadata": {"job": "7"}, "temperature": 0.5, "prompt_cache_key": "k"}

    body = respond(web, model=MODEL, seed=7, return_token_ids=True, **repeated)

    arrival = web.replica.next_arrival()
    assert body["id"].startswith("resp_") and body["status"] == "completed"
    assert repeated.items() <= body.items()
    assert (body["seed"], body["system_fingerprint"], body["exact"]) == (7, "fp-scripted", True)
    [message] = body["output"]
    assert [part["text"] for part in message["content"]] == ["aé!"]
    assert body["token_ids"] == [97, 0xC3, 0xA9, 33, 256]
    assert body["prompt_token_ids"] == list(arrival.prompt_ids)
    assert body["usage"] == {
        "input_tokens": len(arrival.prompt_ids),
        "input_tokens_details": {"cached_tokens": 16, "cache_write_tokens": 0},
        "output_tokens": 5,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": len(arrival.prompt_ids) + 5,
    }
    assert arrival.cache_salt == ""  # Codex has a new prompt_cache_key for each session.


def test_events_come_in_openais_order(parsing):
    parsing.replica.script = saying(f"<think>so.</think>Ok{CALL}{CUSTOM}")

    events = response_events(parsing, tools=TOOLS)

    def item(text, part=None):
        inner = [f"{text}.delta", f"{text}.done"]
        inner = [f"{part}.added", *inner, f"{part}.done"] if part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert kinds(events) == [
        *("created", "in_progress"),
        *item("reasoning_text", "content_part"),
        *item("output_text", "content_part"),
        *item("function_call_arguments"),
        *item("custom_tool_call_input"),
        "completed",
    ]
    response = events[-1]["response"]
    _, _, call, custom = response["output"]
    assert (call["name"], call["arguments"]) == ("add", '{"n": 7}')
    assert (custom["namespace"], custom["name"], custom["input"]) == ("files", "patch", 'a\n"é')
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] >= 3


@pytest.mark.parametrize("tokens_per_round", [1, 7, 1000])
@pytest.mark.parametrize(
    "options", [{}, {"include": LOGPROBS, "reasoning": {"summary": "auto"}, "store": False}]
)
def test_a_stream_adds_up_to_the_whole_response(parsing, options, tokens_per_round):
    asked = {"tools": TOOLS, "seed": 1, **options}
    for reply in ("", "a🎉\u2028世界", "<think>so.</think>", f"<think>x</think>Ok{CALL}\n{CUSTOM}"):
        parsing.replica.script = saying(reply, tokens_per_round)

        whole, events = respond(parsing, **asked), response_events(parsing, **asked)

        assert replay(events) == events[-1]["response"]["output"]
        assert lasting(events[-1]["response"]) == lasting(whole)
        assert whole["output"][-1]["type"] != "reasoning"


def test_reasoning_is_a_summary_for_a_client_that_asks_for_one(parsing):
    parsing.replica.script = saying("<think>so.</think>Hi")

    events = response_events(parsing, reasoning={"summary": "auto"})

    assert "reasoning_summary_text.delta" in kinds(events)
    assert "reasoning_text.delta" not in kinds(events)
    assert replay(events)[0]["summary"] == [{"type": "summary_text", "text": "so."}]


def test_logprobs_are_those_of_chat_completions(parsing):
    parsing.replica.script = saying(f"<think>x</think>é{CALL}", 3)
    asked = {"tools": [ADD], "include": LOGPROBS, "top_logprobs": 2}

    events = response_events(parsing, **asked)

    expected = parsing.chat(logprobs=True, top_logprobs=2)["choices"][0]["logprobs"]["content"]
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [entry for event in deltas for entry in event["logprobs"]] == expected
    assert replay(events)[1]["content"][0]["logprobs"] == expected


def test_the_openai_packages_helpers_parse_a_stream_and_a_whole_response(parsing):
    class Sum(pydantic.BaseModel):
        n: int

    asked = {"model": MODEL, "input": "hi"}
    parsing.replica.script = saying('<think>so.</think>{"n": 7}', 3)
    with parsing.openai.responses.stream(**asked, text_format=Sum) as stream:
        snapshots = [e.snapshot for e in stream if e.type == "response.output_text.delta"]
        assert (snapshots[-1], stream.get_final_response().output_parsed) == ('{"n": 7}', Sum(n=7))
    assert '"n"' in parsing.replica.next_arrival().grammar.replace("\\", "")

    parsing.replica.script = saying(CALL, 3)
    tools = [openai.pydantic_function_tool(Sum, name="add")]
    [call] = parsing.openai.responses.parse(**asked, tools=tools).output
    assert call.parsed_arguments == Sum(n=7)


@pytest.mark.parametrize("reason", ["length", "stop"])
def test_a_call_that_is_cut_short_is_incomplete(parsing, reason):
    cut = replace(FINISH, reason=reason)
    parsing.replica.script = lambda r: [replace(saying(CALL + CALL[:-18], 999)(r)[0], finish=cut)]

    last = response_events(parsing, tools=[ADD], tool_choice="required")[-1]

    response = last["response"]
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]
    if reason == "length":
        assert (last["type"], response["status"]) == ("response.incomplete", "incomplete")
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_max_output_tokens_is_cut_to_fit_the_context(web):
    for asked in (5, 10**6):
        respond(web, max_output_tokens=asked)
        arrival = web.replica.next_arrival()
        assert arrival.max_tokens == min(asked, 2**17 - len(arrival.prompt_ids))


@pytest.mark.parametrize(
    ("script", "keep_alive"),
    [(stay_queued, "response.in_progress"), (start_and_stall, "response.output_text.delta")],
)
def test_a_silent_stream_sends_events_until_it_is_aborted(web, monkeypatch, script, keep_alive):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.01)
    web.replica.script = script
    events = []

    with web.http.stream("POST", RESPONSES, json={"input": "hi", "stream": True}) as response:
        for line in response.iter_lines():
            if line.startswith("data: "):
                events.append(json.loads(line.removeprefix("data: ")))
                if [event["type"] for event in events].count(keep_alive) == 4:
                    web.answer("/abort_request", rid=events[0]["response"]["id"])

    assert checked(events)[-1]["type"] == "response.incomplete"
    assert replay(events) == events[-1]["response"]["output"]


def test_a_failure_in_mid_stream_is_two_events_and_otherwise_a_500(web):
    web.replica.script = lambda r: [answer(r)[0], Update(r.id, error="the logits are not finite")]

    *_, delta, error, failed = response_events(web)

    assert (delta["delta"], error["type"], failed["type"]) == ("a", "error", "response.failed")
    fault = {"code": "server_error", "message": "the logits are not finite"}
    assert failed["response"]["error"] == fault and fault.items() <= error.items()
    assert web.refusal(RESPONSES, 500, input="hi")["message"] == fault["message"]
    with (
        pytest.raises(openai.APIError, match="not finite"),
        web.openai.responses.stream(model=MODEL, input="hi") as stream,
    ):
        stream.until_done()


def test_an_overflow_has_its_code_where_each_client_looks(web):
    long = "a" * 2**17

    refusal = web.refusal(RESPONSES, input=long)
    events = named_events_of(web.post(RESPONSES, input=long, stream=True))

    assert (refusal["code"], refusal["param"]) == ("context_length_exceeded", "input")
    assert kinds(events) == ["created", "in_progress", "error", "failed"]
    assert checked(events[:3])[2]["error"] == refusal
    # The package's type lacks this code, which OpenAI sends and Codex looks for.
    assert events[3]["response"]["error"]["code"] == "context_length_exceeded"
