"""Anthropic's Messages API, with chat completions and the `anthropic` package as the oracles."""

import base64
import json
import logging
import re
import uuid
from dataclasses import replace

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent

from tests.support.pictures import data_url, file_of, image_part, noise, save_processor
from tests.support.scripted import (
    ANY_PORTS,
    ScriptedReplica,
    saying,
    scripted_server,
    start_and_stall,
    stay_queued,
)
from tests.support.web import HI, MESSAGES, conforms, named_events_of, web_client
from truedraft_cluster.api.http import streams
from truedraft_cluster.api.http.body import read_fields
from truedraft_cluster.api.http.messages.routes import MessagesBody
from truedraft_cluster.protocol import limits
from truedraft_cluster.protocol.engine import Update

COUNT = f"{MESSAGES}/count_tokens"
ASK = {"model": "tiny/target", "max_tokens": 500, "messages": HI}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Looks.", "input_schema": SCHEMA}
FUNCTION = {"name": "weather", "description": "Looks.", "parameters": SCHEMA}
AS_CHAT = {"tools": [{"type": "function", "function": FUNCTION}]}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
BUSY = f"<think>Hm, é.</think>Wait.{CALL % 'Oslo'}\n{CALL % 'Köln'}"
CACHED = {"cache_control": {"type": "ephemeral"}}
PNG = file_of(noise(40, 24))
IMAGE = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(PNG).decode()}}


def text(said):
    return {"type": "text", "text": said}


def turn(role, *blocks):
    return {"role": role, "content": [text(b) if isinstance(b, str) else b for b in blocks]}


def use(id_, city):
    return {"type": "tool_use", "id": id_, "name": "weather", "input": {"city": city}}


def result(id_, content, **more):
    return {"type": "tool_result", "tool_use_id": id_, "content": content, **more}


def sent(web, **body):
    """What the replica gets for this body."""
    conforms(web.answer(MESSAGES, **ASK | body), Message)
    return web.replica.next_arrival()


def seen(request):
    """The messages that the template gets."""
    return [json.loads(line) for line in bytes(request.prompt_ids).splitlines()]


def error_of(response, status, kind):
    assert response.status_code == status, response.text
    error = conforms(response.json(), ErrorResponse)["error"]
    assert error["type"] == kind
    return error["message"]


def both_ways(web, **body):
    """The whole message, and the one that the package builds from the stream."""
    whole = web.anthropic.messages.create(**ASK | body)
    with web.anthropic.messages.stream(**ASK | body) as stream:
        return whole, stream.get_final_message()


def blocks_of(message):
    return [block.model_dump(exclude_none=True) for block in message.content]


def ending(script, **finish):
    def changed(request):
        *updates, last = script(request)
        return [*updates, replace(last, finish=replace(last.finish, **finish))]

    return changed


@pytest.mark.parametrize(
    ("choice", "as_chat"),
    [
        ({"type": "auto"}, {}),
        ({"type": "none"}, {"tool_choice": "none"}),
        (
            {"type": "any", "disable_parallel_tool_use": True},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"type": "tool", "name": "weather"},
            {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
        ),
    ],
)
def test_a_conversation_reaches_the_replica_as_it_does_from_chat_completions(
    parsing, choice, as_chat
):
    options = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "seed": 3, "max_tokens": 500}
    options |= {"stop_sequences": ["END"], "thinking": {"type": "enabled", "budget_tokens": 99}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "another server's"}
    messages = [
        turn("user", "Oslo ", text("or Köln?") | CACHED),
        turn("assistant", thought, "Wait.", use("a", "Oslo"), use("b", "Köln") | CACHED),
        turn("user", result("a", "Snow"), result("b", [text("Ra"), text("in")]), "And?"),
        {"role": "system", "content": "Hurry."},
    ]
    calls = [
        {"id": id_, "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for id_, city in (("a", "Oslo"), ("b", "Köln"))
    ]
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Oslo or Köln?"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "Snow", "tool_call_id": "a"},
        {"role": "tool", "content": "Rain", "tool_call_id": "b"},
        {"role": "user", "content": "And?"},
        {"role": "system", "content": "Hurry."},
    ]
    body = {"system": [text("Be "), text("brief.") | CACHED], "messages": messages}
    body |= {"tools": [TOOL | CACHED], "tool_choice": choice}

    ours = sent(parsing, **body, **options, metadata={"user_id": "ann"})
    parsing.chat(chat, **AS_CHAT, **as_chat, **options, user="ann")

    assert replace(parsing.replica.next_arrival(), id=ours.id) == ours
    counted = parsing.anthropic.beta.messages.count_tokens(model="tiny/target", **body)
    assert counted.input_tokens == len(ours.prompt_ids)


@pytest.mark.parametrize("tokens_per_round", [1, 30, 999])
@pytest.mark.parametrize("strict", [False, True])
def test_a_stream_adds_up_to_the_whole_message(parsing, tokens_per_round, strict):
    parsing.replica.script = saying(BUSY, tokens_per_round)
    body = {"tools": [TOOL | {"strict": strict}]}

    whole, streamed = both_ways(parsing, **body, extra_body={"seed": 1})
    events = named_events_of(parsing.post(MESSAGES, **ASK, **body, stream=True))

    thought, said, *calls = whole.content
    assert (thought.thinking, said.text) == ("Hm, é.", "Wait.") and thought.signature
    assert [call.input for call in calls] == [{"city": "Oslo"}, {"city": "Köln"}]
    assert whole.stop_reason == streamed.stop_reason == "tool_use"
    assert (blocks_of(streamed), streamed.usage) == (blocks_of(whole), whole.usage)
    assert whole.usage.output_tokens == len(BUSY.encode()) + 1
    assert whole.usage.output_tokens_details.thinking_tokens >= len("Hm, é.")
    conforms(events, list[RawMessageStreamEvent])
    block = "content_block_start (content_block_delta )+content_block_stop "
    order = f"message_start ({block}){{4}}message_delta message_stop"
    assert re.fullmatch(order, " ".join(event["type"] for event in events))


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_an_answer_comes_back_with_its_reasoning_even_if_that_was_not_shown(parsing, display):
    parsing.replica.script = saying("<think>Hm, é.</think>Yes.")

    answers = both_ways(parsing, thinking={"type": "adaptive", "display": display})

    parsing.replica.arrivals.queue.clear()
    for answer in answers:
        assert answer.content[0].thinking == ("" if display == "omitted" else "Hm, é.")
        for back in (answer.to_param(), answer.model_dump()):
            parsing.anthropic.messages.create(**ASK | {"messages": [*HI, back, *HI]})
            _, shown, _ = seen(parsing.replica.next_arrival())
            assert (shown["reasoning_content"], shown["content"]) == ("Hm, é.", "Yes.")


@pytest.mark.parametrize("stream", [False, True])
def test_the_packages_tool_runner_finishes_its_loop(parsing, stream, monkeypatch):
    monkeypatch.setattr(logging.getLogger("anthropic"), "propagate", False)  # It logs the failure.

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Looks."""
        if city == "Köln":
            raise ValueError("no such city")
        return f"Snow in {city}"

    scripts = iter([saying(BUSY), saying("Snow.")])
    parsing.replica.script = lambda request: next(scripts)(request)

    runner = parsing.anthropic.beta.messages.tool_runner(**ASK, tools=[weather], stream=stream)

    assert runner.until_done().content[0].text == "Snow."
    first, second = (bytes(parsing.replica.next_arrival().prompt_ids) for _ in "12")
    assert second.startswith(first)
    asked, good, bad = map(json.loads, second.removeprefix(first).splitlines())
    assert [good["tool_call_id"], bad["tool_call_id"]] == [c["id"] for c in asked["tool_calls"]]
    assert good["content"] == "Snow in Oslo"
    assert bad["content"].startswith("Error: ") and "no such city" in bad["content"]


def test_a_schema_constrains_the_answer_in_both_spellings(web):
    class Place(pydantic.BaseModel):
        city: str

    web.replica.script = saying('{"city": "Oslo"}')
    format_ = {"type": "json_schema", "schema": anthropic.transform_schema(Place)}

    parsed = web.anthropic.messages.parse(**ASK, output_format=Place)

    assert parsed.parsed_output == Place(city="Oslo")
    assert "city" in (grammar := web.replica.next_arrival().grammar)
    assert sent(web, output_format=format_).grammar == grammar


def test_blocks_that_templates_lack_become_text(parsing):
    source = {"type": "text", "media_type": "text/plain", "data": "Rain."}
    document = {"type": "document", "source": source, "title": "Log"}
    found = {"type": "search_result", "source": "s", "title": "t", "content": [*map(text, "ab")]}
    reference = {"type": "tool_reference", "tool_name": "weather"}
    messages = [
        turn("user", document, "Well?"),
        {"role": "system", "content": "Gone.", "clear_at": "next_user_message"},
        turn("assistant", {"type": "redacted_thinking", "data": "x"}, *(use(i, "") for i in "abc")),
        turn(
            "user",
            result("a", [found]),
            result("b", [reference]),
            result("c", "Error: no", is_error=True),
        ),
        {"role": "system", "content": "Still here.", "clear_at": "next_user_message"},
    ]

    assert [message["content"] for message in seen(sent(parsing, messages=messages))] == [
        "<document>\n<title>Log</title>\nRain.\n</document>\nWell?",
        "",
        "<document>\n<title>t</title>\n<source>s</source>\na\nb\n</document>\n",
        "The tool weather is available.\n",
        "Error: no",
        "Still here.",
    ]


def test_a_tools_examples_are_shown_and_a_search_for_tools_is_left_out(parsing):
    tool = TOOL | {"input_examples": [{"city": "Oslo"}], "defer_loading": True}
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}

    prompt = bytes(sent(parsing, tools=[search, tool]).prompt_ids).decode()

    [shown], _ = json.JSONDecoder().raw_decode(prompt)
    assert shown["function"]["description"] == 'Looks.\nExample input: {"city": "Oslo"}'


@pytest.mark.parametrize(
    ("thinking", "later", "expected"),
    [("adaptive", None, "low"), ("adaptive", "max", "max"), ("disabled", "max", "none")],
)
def test_the_latest_effort_counts_unless_thinking_is_off(thinking, later, expected):
    body = {"thinking": {"type": thinking}, "output_config": {"effort": "low"}}
    body["messages"] = [*HI, {"role": "system", "output_config": {"effort": later}}]

    call, _ = read_fields(body, MessagesBody, lambda fields: fields.to_call("model"))

    chat = call.requests[0].prompt
    assert (chat.reasoning_effort, len(chat.messages)) == (expected, 1)


def test_a_last_message_of_the_assistant_is_continued(web):
    plain = sent(web).prompt_ids

    assert sent(web, messages=[*HI, turn("assistant", "It is")]).prompt_ids == (*plain, *b"It is")
    assert sent(web, messages=[*HI, turn("assistant", "")]).prompt_ids == plain


def test_neighbouring_messages_of_the_assistant_are_one_turn(parsing):
    blocks = [{"type": "thinking", "thinking": "Hm."}, "Wa", use("a", "Oslo"), "it.", use("b", "")]
    results = turn("user", result("a", "Snow"), result("b", "Rain"))

    def prompt(*messages):
        return sent(parsing, messages=[*HI, *messages]).prompt_ids

    apart = [turn("assistant", block) for block in blocks]
    assert prompt(*apart, results) == prompt(turn("assistant", *blocks), results)
    assert prompt(apart[1], apart[3]) == prompt(turn("assistant", "Wait."))


@pytest.mark.parametrize("system", ["Help.", "You help."])
def test_the_billing_line_ends_with_its_block(web, system):
    line = text("x-anthropic-billing-header: cc_version=2.1; cch=1a2b3")

    ours = sent(web, system=[line, text(system)])

    assert ours.prompt_ids == sent(web, system=system).prompt_ids


def test_pictures_arrive_as_from_chat_completions(tmp_path):
    target, _ = save_processor(tmp_path, "qwen")
    with (
        scripted_server(ScriptedReplica(context_length=2048), target=target) as served,
        web_client(served.server.http_address) as web,
    ):
        web.replica = served.replica
        linked = {"type": "image", "source": {"type": "url", "url": data_url(PNG)}}
        ours = sent(web, messages=[turn("user", IMAGE, "Same?", linked)])
        part = image_part(data_url(PNG))
        web.chat([turn("user", part, "Same?", part)])
        theirs = web.replica.next_arrival()
        looked = [*HI, turn("assistant", use("a", "")), turn("user", result("a", [IMAGE]))]

        assert ours.prompt_ids == theirs.prompt_ids and len(ours.images) == 2
        assert len(sent(web, messages=looked).images) == 1


@pytest.mark.parametrize(
    ("finish", "max_tokens", "expected"),
    [
        ({}, 9, ("end_turn", None)),
        ({"matched_stop": "END"}, 9, ("stop_sequence", "END")),
        ({"matched_stop": "the checkpoint's"}, 9, ("end_turn", None)),
        ({"reason": "length"}, 9, ("max_tokens", None)),
        ({"reason": "length"}, 2**20, ("model_context_window_exceeded", None)),
        ({}, 0, ("max_tokens", None)),
    ],
)
def test_the_stop_reason(web, finish, max_tokens, expected):
    web.replica.script = ending(saying("a"), **finish)

    answers = both_ways(web, max_tokens=max_tokens, stop_sequences=["END"], timeout=60)

    for answer in answers:
        assert (answer.stop_reason, answer.stop_sequence) == expected
        assert blocks_of(answer) == ([text("a")] if max_tokens else [])
    arrival = web.replica.next_arrival()
    assert arrival.max_tokens == min(max_tokens or 1, 2**17 - len(arrival.prompt_ids))


def test_a_stop_sequence_that_spells_a_special_token_is_reported(web):
    web.replica.script = saying("a")

    answer = web.answer(MESSAGES, **ASK, stop_sequences=["<|end|>"])

    assert (answer["stop_reason"], answer["stop_sequence"]) == ("stop_sequence", "<|end|>")


def test_a_call_that_was_cut_short_is_not_offered_to_be_run(parsing):
    parsing.replica.script = ending(saying((CALL % "Oslo").partition("lo")[0]), matched_stop="lo")

    answers = both_ways(parsing, tools=[TOOL], tool_choice={"type": "any"}, stop_sequences=["lo"])

    for answer in answers:
        assert (answer.stop_reason, answer.content[0].input) == ("stop_sequence", {})


def test_a_queued_stream_starts_and_pings_and_its_usage_is_set_right_at_the_end(web, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.01)
    web.replica.script = stay_queued

    with web.anthropic.messages.stream(**ASK) as stream:
        assert next(stream).type == "message_start"
        request = web.replica.next_arrival()
        web.replica.emit(ending(saying("a"), cached_tokens=3)(request))
        usage = stream.get_final_message().usage
    with web.http.stream("POST", MESSAGES, json=ASK | {"stream": True}) as response:
        names = (line for line in response.iter_lines() if line.startswith("event: "))
        assert [next(names)[7:] for _ in "123"] == ["message_start", "ping", "ping"]

    assert (usage.cache_read_input_tokens, usage.input_tokens) == (3, len(request.prompt_ids) - 3)


def test_a_failure_in_mid_stream_is_an_error_event(web):
    web.replica.script = lambda r: [*start_and_stall(r), Update(r.id, error="it broke")]

    *_, last = named_events_of(web.post(MESSAGES, **ASK, stream=True))

    assert conforms(last, ErrorResponse)["error"]["type"] == "api_error"
    with pytest.raises(anthropic.APIStatusError, match="it broke"):
        list(web.anthropic.messages.create(**ASK, stream=True))


def test_the_sessions_of_one_installation_share_a_cache_and_users_do_not(web):
    def as_json(device):
        fields = {"device_id": device * 64, "account_uuid": "", "session_id": str(uuid.uuid4())}
        return json.dumps(fields, separators=(",", ":"))

    def salt(user):
        return sent(web, metadata={"user_id": user}).cache_salt

    for form in (as_json, lambda device: f"user_{device * 64}_account__session_{uuid.uuid4()}"):
        assert salt(form("a")) == salt(form("a")) != salt(form("b"))
    assert salt(f"app_session_{uuid.uuid4()}") != salt(f"app_session_{uuid.uuid4()}")


def test_what_agents_add_leaves_the_prompt_as_it_was(web):
    extras = {
        "model": "claude-haiku-4-5",
        "system": [text("x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;"), text("Help.")],
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "thinking": {"type": "adaptive"},
        "speed": "fast",
        "service_tier": "auto",
        "inference_geo": "us",
        "mcp_servers": [],
    }

    answer = web.anthropic.beta.messages.create(**ASK, betas=["any"], extra_body=extras | CACHED)

    assert answer.model == "tiny/target"
    assert web.replica.next_arrival().prompt_ids == sent(web, system="Help.").prompt_ids


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"messages": []}, "no messages"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role must be"),
        ({"messages": [{"role": "user"}]}, "messages[0].content is required"),
        ({"messages": [turn("user", {"type": "text"})]}, "messages[0].content[0].text is required"),
        ({"messages": [turn("user", {"type": []})]}, "messages[0].content[0].type must be"),
        ({"messages": [turn("user", use("a", ""))]}, "tool_use block, which needs the role"),
        ({"messages": [turn("user", result("a", [result("b", "")]))]}, "content[0].type must be"),
        (
            {"messages": [turn("user", {"type": "document", "source": IMAGE["source"]})]},
            "send a PDF as its text",
        ),
        ({"system": "a", "messages": [turn("user", IMAGE)]}, "messages[0] is refused"),
        ({"system": [IMAGE]}, "system[0].type must be 'text'"),
        ({"tools": [{"type": "web_search_20250305"}]}, "no built-in tools"),
        ({"tools": [FUNCTION]}, "tools[0].parameters is not supported"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool"}}, "tool_choice.name is required"),
        ({"thinking": {"type": "on"}}, "thinking.type must be"),
        ({"thread": {"type": "create"}}, "thread is not supported"),
        ({"chat_template": "x"}, "chat_template is not supported"),
        ({"add_generation_prompt": False}, "add_generation_prompt is not supported"),
        ({"continue_final_message": False}, "continue_final_message is not supported"),
        ({"max_tokens": -1}, "max_tokens must be at least 0"),
        ({"n": 2}, "n must be 1"),
        ({"temprature": 1}, "did you mean temperature?"),
    ],
)
def test_a_bad_request_is_refused_by_name(web, body, complaint):
    for route in (MESSAGES, COUNT):
        assert complaint in error_of(web.post(route, **ASK | body), 400, "invalid_request_error")


def test_a_prompt_over_the_context_is_counted_and_refused_in_the_words_that_agents_know(web):
    body = ASK | {"messages": [turn("user", "a" * 2**17)]}

    count = web.answer(COUNT, **body)["input_tokens"]
    message = error_of(web.post(MESSAGES, **body, stream=True), 400, "invalid_request_error")

    assert f"prompt is too long: {count} tokens > {2**17 - 1} maximum" in message


def test_the_model_is_listed_and_other_names_are_not_found(web):
    [model] = web.anthropic.models.list()

    assert model == web.anthropic.models.retrieve("tiny/target")
    conforms(model.to_dict(mode="json"), ModelInfo)
    assert (model.id, model.max_input_tokens) == ("tiny/target", 2**17)
    assert "tiny/target" in error_of(
        web.post(MESSAGES, **ASK | {"model": "x"}), 404, "not_found_error"
    )
    assert COUNT in error_of(web.post(f"/v1{MESSAGES}", **ASK), 404, "not_found_error")


def test_the_guard_refuses_in_anthropics_shape(web, monkeypatch):
    foreign = web.http.post(MESSAGES, json=ASK, headers={"Origin": "https://example.com"})
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 1)

    assert "foreign web page" in error_of(foreign, 403, "permission_error")
    large = web.post(MESSAGES, **ASK)
    assert (large.status_code, large.json()["error"]["type"]) == (413, "request_too_large")


def test_either_header_carries_the_key_and_names_the_same_tenant():
    with (
        scripted_server(listen=replace(ANY_PORTS, api_keys=("ann", "bob"))) as served,
        web_client(served.server.http_address) as web,
    ):

        def salt(**headers):
            web.anthropic.messages.create(**ASK, extra_headers=headers)
            return served.replica.next_arrival().cache_salt

        assert salt(**{"X-Api-Key": "ann"}) == salt(Authorization="Bearer ann")
        assert salt(**{"X-Api-Key": "bob"}) != salt(Authorization="Bearer ann")
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            salt()
        assert "is wrong" in error_of(refusal.value.response, 401, "authentication_error")
