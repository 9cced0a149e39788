"""What the model sees of a request to the Responses API, with chat completions as the oracle."""

import json
from itertools import pairwise

import pytest

from tests.support.pictures import data_url, file_of, noise, save_processor
from tests.support.responses import RESPONSES, next_prompt, respond, response_events, said
from tests.support.scripted import ScriptedReplica, saying, scripted_server
from tests.support.web import web_client

MODEL = "tiny/target"
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
SUBTRACT = {"name": "subtract"}
FLAT = [{"type": "function", **tool} for tool in (ADD, SUBTRACT)]
NESTED = [{"type": "function", "function": tool} for tool in (ADD, SUBTRACT)]
CALL = '<tool_call>\n{"name": "add", "arguments": {"n": 7}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
SEARCH = {"type": "web_search", "external_web_access": False}


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def seen(web):
    arrival = web.replica.next_arrival()
    return arrival.prompt_ids, arrival.grammar, arrival.sampling, arrival.cache_salt


@pytest.mark.parametrize(
    ("ours", "chats"),
    [
        ({}, {}),
        ({"tool_choice": "none"},) * 2,
        ({"tool_choice": "required", "parallel_tool_calls": False},) * 2,
        ({"temperature": 0.7, "top_k": 3, "user": "ann", "chat_template_kwargs": {"mood": "a"}},)
        * 2,
        (
            {"tool_choice": {"type": "function", "name": "add"}},
            {"tool_choice": {"type": "function", "function": {"name": "add"}}},
        ),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": FLAT[1:]}},
            {"tool_choice": "required", "tools": NESTED[1:]},
        ),
        (
            {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        ),
        (
            {"text": {"format": {"type": "json_object"}, "verbosity": "low"}},
            {"response_format": {"type": "json_object"}},
        ),
    ],
)
def test_a_conversation_reaches_the_model_as_in_chat_completions(parsing, ours, chats):
    calls = [{"name": "add", "arguments": '{"n": 7}'}, {"name": "subtract", "arguments": "{}"}]
    items = [
        {"type": "message", "id": "m", **said("developer", parts("input_text", "Be ", "kind."))},
        said("user", "hi"),
        {"type": "reasoning", "summary": [], "content": parts("reasoning_text", "so.")},
        {"status": "completed", **said("assistant", parts("output_text", "Ok"))},
        *({"type": "function_call", "call_id": call["name"], **call} for call in calls),
        {"type": "function_call_output", "call_id": "add", "output": "8"},
        {"type": "function_call_output", "call_id": "subtract", "output": parts("input_text", "6")},
        said("assistant", "Done."),
        said("assistant", [{"type": "refusal", "refusal": "No more."}]),
        said("user", "Why?"),
    ]
    messages = [
        *(said("system", "Be brief."), said("developer", "Be kind."), said("user", "hi")),
        said("assistant", "Ok")
        | {
            "reasoning_content": "so.",
            "tool_calls": [{"id": c["name"], "function": c} for c in calls],
        },
        said("tool", "8") | {"tool_call_id": "add"},
        said("tool", "6") | {"tool_call_id": "subtract"},
        *(said("assistant", "Done."), said("assistant", "No more."), said("user", "Why?")),
    ]
    asked = {"input": items, "instructions": "Be brief.", "tools": FLAT, "seed": 1, **ours}

    tokens = respond(parsing, **asked)["usage"]["input_tokens"]
    parsing.chat(messages, **{"tools": NESTED, "seed": 1, **chats})

    assert seen(parsing) == seen(parsing)
    counted = parsing.answer(f"{RESPONSES}/input_tokens", **asked)
    assert counted == {"object": "response.input_tokens", "input_tokens": tokens}


def _with_only(*names):
    def trim(item):
        kept = ("type", *names) if item["type"] == "reasoning" else item
        return {name: item[name] for name in kept}

    return trim


@pytest.mark.parametrize(
    ("options", "echo"),
    [
        ({}, dict),
        ({}, None),
        ({}, lambda item: {"type": "item_reference", "id": item["id"]}),
        ({}, lambda item: {"id": item["id"]}),
        ({}, _with_only("id", "summary")),
        ({"store": False}, _with_only("encrypted_content")),
        ({"store": False, "reasoning": {"summary": "auto"}}, _with_only("summary")),
    ],
)
def test_an_answer_comes_back_as_chat_completions_would_have_it(parsing, options, echo):
    parsing.replica.script = saying(f"<think>só.</think>Ok{CALL} and {CALL}", 3)
    question = [said("user", "hi")]
    first = response_events(parsing, question, tools=FLAT, seed=1, **options)[-1]["response"]
    message = parsing.chat(question, tools=NESTED, seed=1)["choices"][0]["message"]
    assert seen(parsing) == seen(parsing)
    ids = [call["id"] for call in message["tool_calls"]]
    results = [{"type": "function_call_output", "call_id": id_, "output": "8"} for id_ in ids]

    if echo:
        respond(parsing, [*question, *map(echo, first["output"]), *results], tools=FLAT)
    else:
        respond(parsing, results, tools=FLAT, previous_response_id=first["id"])

    answers = [said("tool", "8") | {"tool_call_id": id_} for id_ in ids]
    parsing.chat([*question, message, *answers], tools=NESTED)
    assert next_prompt(parsing) == next_prompt(parsing)


@pytest.mark.parametrize("dump", [lambda item: item, lambda item: item.model_dump()])
def test_output_can_be_sent_back_as_the_openai_package_holds_it(parsing, dump):
    parsing.replica.script = saying(f"<think>so.</think>Ok{CALL}", 3)
    responses, tools = parsing.openai.responses, [FLAT[0] | {"strict": True}]
    with responses.stream(model=MODEL, input="hi", tools=tools) as stream:
        first = stream.get_final_response()
    parsing.replica.next_arrival()

    responses.create(model=MODEL, input=[said("user", "hi"), *map(dump, first.output)])
    responses.create(model=MODEL, previous_response_id=first.id)

    assert next_prompt(parsing) == next_prompt(parsing)


def test_another_servers_encrypted_reasoning_is_left_out(parsing):
    respond(parsing, [{"type": "reasoning", "encrypted_content": "gAAAAB-é"}, said("user", "hi")])
    respond(parsing, "hi")

    assert next_prompt(parsing) == next_prompt(parsing)


def test_custom_tools_and_namespaces_are_functions_to_the_model(parsing):
    lark = {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}
    patch = {"type": "custom", "name": "patch", "format": lark}
    files = {"type": "namespace", "name": "files", "description": "Edits.", "tools": [patch, *FLAT]}
    history = [
        {"type": "additional_tools", "role": "developer", "tools": FLAT[:1]},
        said("user", "hi"),
        {"type": "custom_tool_call", "namespace": "files", "name": "patch", "input": "x\n"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "Done."},
    ]

    body = respond(parsing, history, tools=[files, SEARCH])

    shown, end = json.JSONDecoder().raw_decode(prompt := next_prompt(parsing))
    custom, *others = [tool["function"] for tool in shown]
    assert [tool["name"] for tool in others] == ["files.add", "files.subtract", "add"]
    assert (
        custom["description"].startswith("files: Edits.") and 'start: "x"' in custom["description"]
    )
    assert custom["parameters"]["properties"] == {"input": {"type": "string"}}
    [call] = json.loads(prompt[end:].splitlines()[1])["tool_calls"]
    assert call["function"] == {"name": "files.patch", "arguments": {"input": "x\n"}}
    assert [tool["type"] for tool in body["tools"]] == ["namespace"]
    left_out, unenforced = body["warnings"]
    assert "web_search was left out" in left_out and "files.patch" in unenforced


def test_a_custom_tools_regex_is_enforced(parsing):
    digits = {"type": "grammar", "syntax": "regex", "definition": "zip[0-9]+"}

    body = respond(parsing, tools=[{"type": "custom", "name": "code", "format": digits}])

    assert "zip" in parsing.replica.next_arrival().grammar and "warnings" not in body


def test_a_tool_in_a_namespace_can_be_forced(parsing):
    tools = [{"type": "namespace", "name": name, "tools": FLAT[:1]} for name in ("ann", "bob")]
    choice = {"type": "function", "name": "add"}

    respond(parsing, tools=tools, tool_choice=choice | {"namespace": "bob"})

    grammar = parsing.replica.next_arrival().grammar
    assert "bob.add" in grammar and "ann.add" not in grammar
    refusal = parsing.refusal(RESPONSES, input="hi", tools=tools, tool_choice=choice)
    assert "several namespaces" in refusal["message"]


def test_pictures_reach_the_model_as_in_chat_completions(tmp_path):
    target, _ = save_processor(tmp_path, "qwen")
    url = data_url(file_of(noise(40, 24)))
    ours = [*parts("input_text", "See"), {"type": "input_image", "image_url": url, "detail": "low"}]
    chats = [
        *parts("text", "See"),
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
    ]
    result = {"type": "function_call_output", "call_id": "c", "output": ours}
    with (
        scripted_server(ScriptedReplica(context_length=2048), target=target) as served,
        web_client(served.server.http_address) as web,
    ):
        id_ = respond(web, [said("user", ours), result])["id"]
        web.chat([said("user", chats), said("tool", chats) | {"tool_call_id": "c"}])

        first, second = served.replica.next_arrival(), served.replica.next_arrival()
        assert (first.prompt_ids, first.images) == (second.prompt_ids, second.images)
        assert len(first.images) == 2
        for include, listed in (([], None), (["message.input_image.image_url"], url)):
            page = web.openai.responses.input_items.list(id_, include=include)
            assert page.data[1].content[1].image_url == listed


def test_truncation_drops_old_turns_in_steps_that_keep_the_prefix():
    items, prompts = (
        [said("developer", "Rules."), said("user", "Old task."), said("user", "Task.")],
        [],
    )
    with (
        scripted_server(ScriptedReplica(context_length=4096)) as served,
        web_client(served.server.http_address) as web,
    ):
        web.replica = served.replica
        for turn in range(24):
            call = {"type": "function_call", "call_id": f"c{turn}", "name": "add", "arguments": ""}
            items += [call, call | {"type": "function_call_output", "output": f"#{turn}#" * 50}]
            respond(web, items, truncation="auto")
            prompts.append(next_prompt(web))
            assert f"#{turn}#" in prompts[-1] and len(prompts[-1]) <= 3072
        huge = [*items, said("user", "a" * 4096)]
        for asked in ({"input": items}, {"input": huge, "truncation": "auto"}):
            assert web.refusal(RESPONSES, **asked)["code"] == "context_length_exceeded"

    assert "Old task." in prompts[5] and "Old task." not in prompts[-1]
    assert all("Rules." in prompt and "Task." in prompt for prompt in prompts)
    misses = [not b.startswith(a) for a, b in pairwise(prompts)]
    assert 0 < sum(misses) <= 3


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": 7}, "input"),
        ({"input": ["hi"]}, "input[0]"),
        ({"input": [{"content": "hi"}]}, "input[0].role"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [said("tool", "8")]}, "input[0].role"),
        ({"input": [said("assistant", "") | {"tool_calls": [{}]}]}, "input[0].tool_calls"),
        ({"input": [{"type": "compaction"}]}, "input[0].type"),
        ({"input": [{"type": "function_call"}]}, "input[0].name"),
        ({"input": [{"type": "function_call_output"}]}, "input[0].output"),
        ({"input": [said("user", [{"type": "input_file"}])]}, "input[0].content[0].type"),
        (
            {"input": [said("user", [{"type": "input_image", "file_id": "f"}])]},
            "input[0].content[0].file_id",
        ),
        ({"messages": [said("user", "hi")]}, "messages"),
        ({"previousResponseId": "resp_1"}, "previousResponseId"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"include_reasoning": False}, "include_reasoning"),
        ({"n": 2}, "n"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"metadata": {str(n): "" for n in range(17)}}, "metadata"),
        ({"text": {"format": {"type": "json_schema", "name": "n"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_object"}}, "regex": "a"}, "text.format"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 7}}}}, "text.format"),
        ({"tools": NESTED}, "tools[0].function"),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "namespace", "name": "n", "tools": FLAT * 100}] * 2}, "tools"),
        ({"tools": [SEARCH], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tools": [SEARCH], "tool_choice": "required"}, "tool_choice"),
        ({"tools": FLAT, "tool_choice": {"type": "custom", "name": "x"}}, "tool_choice"),
    ],
)
def test_a_refusal_names_its_field(parsing, body, param):
    assert parsing.refusal(RESPONSES, **{"input": "hi", **body})["param"] == param
    assert parsing.replica.arrivals.empty()


def test_a_prewarm_runs_the_prompt_and_has_no_output(web):
    request = {"model": "tiny/target", "input": "hi"}

    warmed = web.openai.responses.create(**request, prompt_cache_options={"prewarm": True})
    web.openai.responses.create(**request)

    assert (warmed.status, warmed.incomplete_details, warmed.output) == ("completed", None, [])
    assert warmed.usage.output_tokens == 0
    first, second = (web.replica.next_arrival() for _ in "12")
    assert (first.prompt_ids, first.max_tokens) == (second.prompt_ids, 1)
