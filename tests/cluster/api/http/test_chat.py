import json
import math
from dataclasses import replace

import pytest

from tests.support.scripted import FINISH, answer, saying
from tests.support.web import CHAT, HI, join_chat_chunks, without_nulls
from truedraft_cluster.protocol.engine import Update
from truedraft_workers.protocol.plan import Logprob

MODEL = "tiny/target"
PROMPT = "[user] hi\n[assistant] "
USAGE = {"include_usage": True}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"n": 7}}\n</tool_call>'


def next_prompt(web):
    return bytes(web.replica.next_arrival().prompt_ids).decode()


def test_an_answer_has_its_text_usage_and_provenance(web):
    body = web.chat(model=MODEL, seed=7)

    assert body.pop("id").startswith("chatcmpl-") and body.pop("created") > 0
    assert body == {
        "object": "chat.completion",
        "model": MODEL,
        "system_fingerprint": "fp-scripted",
        "exact": True,
        "seed": 7,
        "choices": [
            {
                "index": 0,
                "message": {"role": "assistant", "content": "aé!", "refusal": None},
                "logprobs": None,
                "finish_reason": "stop",
            }
        ],
        "usage": {
            "prompt_tokens": len(PROMPT),
            "completion_tokens": 5,
            "total_tokens": len(PROMPT) + 5,
            "prompt_tokens_details": {"cached_tokens": 0},
            "completion_tokens_details": {
                "reasoning_tokens": 0,
                "accepted_prediction_tokens": 3,
                "rejected_prediction_tokens": 5,
            },
        },
    }


def test_a_drawn_seed_is_reported(web):
    assert web.chat()["seed"] == web.replica.next_arrival().sampling.seed


def test_the_prompt_and_its_cached_tokens_count_once_for_all_choices(web):
    def script(request):
        cached = 16 if request.sampling.choice else 4
        *updates, last = answer(request)
        return [*updates, replace(last, finish=replace(FINISH, cached_tokens=cached))]

    web.replica.script = script
    usage = web.chat(n=3)["usage"]

    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(PROMPT), 15)
    assert usage["prompt_tokens_details"] == {"cached_tokens": 4}
    assert usage["completion_tokens_details"]["accepted_prediction_tokens"] == 9


def test_a_stream_opens_each_choice_with_its_role_and_ends_with_usage(web):
    *chunks, last = web.chat_chunks(n=2, stream_options=USAGE)

    opening = [chunk["choices"][0] for chunk in chunks[:2]]
    assert [(c["index"], c["delta"]["role"]) for c in opening] == [(i, "assistant") for i in (0, 1)]
    assert len({chunk["id"] for chunk in [*chunks, last]}) == 1
    assert all(chunk["usage"] is None for chunk in chunks)
    assert (last["choices"], last["usage"]) == ([], web.chat(n=2)["usage"])
    assert not any("usage" in chunk for chunk in web.chat_chunks())


def test_continuous_usage_counts_the_tokens_so_far(web):
    chunks = web.chat_chunks(stream_options=USAGE | {"continuous_usage_stats": True})

    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 1, 5, 5, 5]


def test_logprobs_have_bytes_even_for_parts_of_characters(web):
    content = web.chat(logprobs=True, top_logprobs=2)["choices"][0]["logprobs"]["content"]

    assert bytes(byte for entry in content for byte in entry["bytes"]) == "aé!<|end|>".encode()
    assert content[1]["token"] == "bytes:\\xc3"
    best = {"token": "a", "bytes": [97], "logprob": -0.5}
    second = {"token": "b", "bytes": [98], "logprob": -1.5}
    assert content[0] == best | {"top_logprobs": [best, second]}


def test_logprobs_that_are_not_finite_are_still_json(web):
    scored = (Logprob(97, -math.inf, ((98, math.nan),)),)
    web.replica.script = lambda r: [Update(r.id, (97,), "a", logprobs=scored, finish=FINISH)]

    [entry] = web.chat(logprobs=True, top_logprobs=1)["choices"][0]["logprobs"]["content"]

    assert entry["logprob"] == entry["top_logprobs"][0]["logprob"] == -9999


def test_token_ids_and_prompt_logprobs_come_on_request(web):
    asked = {"return_token_ids": True, "prompt_logprobs": 1}
    body, first = web.chat(**asked), web.chat_chunks(**asked)[0]

    assert body["choices"][0]["token_ids"] == [97, 0xC3, 0xA9, 33, 256]
    assert body["prompt_token_ids"] == first["prompt_token_ids"] == list(PROMPT.encode())
    assert body["prompt_logprobs"] == first["prompt_logprobs"]
    assert len(body["prompt_logprobs"]) == len(PROMPT)
    u = {"logprob": -0.5, "rank": 1, "decoded_token": "u"}
    assert body["prompt_logprobs"][:2] == [None, {"117": u}]


@pytest.mark.parametrize("tokens_per_round", [1, 7, 1000])
@pytest.mark.parametrize(
    "reply",
    ["", "a🎉\u2028世界", "<think>so.</think>Hi", CALL, f"<think>x</think>Ok{CALL}\n{CALL}"],
)
def test_chunks_joined_equal_the_unary_answer(parsing, reply, tokens_per_round):
    parsing.replica.script = saying(reply, tokens_per_round)
    asked = {"tools": TOOLS, "seed": 1, "n": 2, "logprobs": True, "return_token_ids": True}

    whole, chunks = parsing.chat(**asked), parsing.chat_chunks(**asked, stream_options=USAGE)

    assert without_nulls(join_chat_chunks(chunks)) == without_nulls(whole["choices"])
    assert chunks[-1]["usage"] == whole["usage"]


def test_reasoning_and_calls_are_split_from_the_content(parsing):
    parsing.replica.script = saying(f"<think>so.</think>{CALL}\n{CALL}", 5)

    body = parsing.chat(tools=TOOLS)

    [choice] = body["choices"]
    message, calls = choice["message"], choice["message"]["tool_calls"]
    assert (message["reasoning_content"], message["content"]) == ("so.", None)
    assert choice["finish_reason"] == "tool_calls"
    assert [call["function"] for call in calls] == [{"name": "add", "arguments": '{"n": 7}'}] * 2
    assert calls[0]["id"] != calls[1]["id"]
    assert 3 <= body["usage"]["completion_tokens_details"]["reasoning_tokens"] <= 18


@pytest.mark.parametrize("reason", ["length", "stop"])
def test_a_call_that_is_cut_short_is_not_reported_as_one_to_run(parsing, reason):
    cut = replace(FINISH, reason=reason)
    text = f"{CALL}\n{CALL[:-18]}"
    parsing.replica.script = lambda r: [replace(saying(text, 999)(r)[0], finish=cut)]

    asked = {"tools": TOOLS, "tool_choice": "required"}
    (choice,) = parsing.chat(**asked)["choices"]
    assert len(choice["message"]["tool_calls"]) == 2 and choice["finish_reason"] == reason
    assert parsing.events(CHAT, messages=HI, **asked)[-1]["choices"][0]["finish_reason"] == reason


@pytest.mark.parametrize("how", ["create", "dump", "parse", "stream"])
def test_an_answer_can_be_sent_back_as_the_openai_package_holds_it(parsing, how):
    parsing.replica.script = saying(f"<think>so.</think>{CALL}", 3)
    completions = parsing.openai.chat.completions
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    asked = {"model": MODEL, "messages": HI, "tools": strict}
    if how == "stream":
        with completions.stream(**asked) as stream:
            completion = stream.get_final_completion()
    else:
        completion = (completions.parse if how == "parse" else completions.create)(**asked)
    message = completion.choices[0].message
    call_id = message.tool_calls[0].id
    result = {"role": "tool", "tool_call_id": call_id, "content": [{"type": "text", "text": "8"}]}
    parsing.replica.next_arrival()

    echoed = message if how == "create" else message.model_dump()
    completions.create(model=MODEL, messages=[*HI, echoed, result])

    function = {"name": "add", "arguments": {"n": 7}}
    _, assistant, tool = map(json.loads, next_prompt(parsing).splitlines())
    assert (assistant["content"], assistant["reasoning_content"]) == ("", "so.")
    assert assistant["tool_calls"] == [{"id": call_id, "type": "function", "function": function}]
    assert tool == {"role": "tool", "content": "8", "tool_call_id": call_id}


def test_parts_names_and_template_arguments_reach_the_template(parsing):
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
    messages = [{"role": "developer", "content": parts, "name": "ann"}]

    parsing.chat(messages, chat_template_kwargs={"mood": "calm"})

    assert next_prompt(parsing) == 'calm{"role": "system", "content": "Be brief.", "name": "ann"}\n'


def test_each_tool_choice_has_its_own_grammar(parsing):
    tools = [*TOOLS, {"type": "function", "function": {"name": "subtract"}}]

    def grammar(**options):
        parsing.chat(tools=tools, **options)
        return parsing.replica.next_arrival().grammar

    assert grammar(tool_choice="auto") is grammar(tool_choice="none") is None
    required = grammar(tool_choice="required")
    assert "subtract" in required
    assert grammar(tool_choice="required", parallel_tool_calls=False) not in (None, required)
    named = grammar(tool_choice={"type": "function", "function": {"name": "add"}})
    assert "add" in named and "subtract" not in named


def test_a_failure_in_mid_stream_is_an_event_and_otherwise_a_500(web):
    web.replica.script = lambda r: [answer(r)[0], Update(r.id, error="the logits are not finite")]

    *chunks, last = web.events(CHAT, messages=HI)

    assert chunks[-1]["choices"][0]["delta"] == {"content": "a"}
    error = web.refusal(CHAT, 500, messages=HI)
    assert last == {"error": error}
    assert (error["message"], error["type"]) == ("the logits are not finite", "server_error")
    assert web.http.post(CHAT, json={"messages": HI}).headers["x-should-retry"] == "false"
