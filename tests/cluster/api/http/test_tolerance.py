"""What clients add for their own use is ignored. What would change the answer never is."""

import logging
from dataclasses import replace

import pytest

from tests.support.web import CHAT, COMPLETIONS, GENERATE, HI

PROMPTS = {CHAT: {"messages": HI}, COMPLETIONS: {"prompt": "hi"}, GENERATE: {"text": "hi"}}
CACHE = {"cache_control": {"type": "ephemeral"}}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
TOOL = {"type": "function", "function": {"name": "f"}}
SCHEMA = {"type": "object", "properties": {"colour": {"type": "string"}}}


def arrival(web, path=CHAT, **body):
    seeded = {"sampling_params": {"sampling_seed": 1}} if path == GENERATE else {"seed": 1}
    web.answer(path, **PROMPTS[path] | seeded | body)
    return replace(web.replica.next_arrival(), id="")


@pytest.mark.parametrize(
    "extra",
    [
        {"store": True, "verbosity": "low", "cache_prompt": True, "keep_alive": "5m"},
        {"response_format": {"type": "text", "json_schema": SCHEMA, "schema": ""}},
        {"service_tier": "flex", "priority": 3, "prompt_cache_retention": "24h"},
        {"metadata": [1], "id_slot": 2, "session_id": "s", "user_id": 7, "n_ctx": 4096},
        {"reasoning_effort": "high"},
        {"reasoning": {"effort": "low", "max_tokens": 99}, "enable_thinking": True},
        {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        {"chat_template_kwargs": {"enable_thinking": True, "mood": "calm"}},
        {"stream_options": {"include_usage": True, "include_obfuscation": True, "x": 1}},
        {"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "dry_multiplier": 0, "top_a": 0},
        {"stop": [""], "logit_bias": [], "grammar": "", "n_predict": -1},
        {"options": {"num_ctx": 4096}, "extra_body": {}},
    ],
)
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_harmless_fields_are_as_if_absent(web, path, extra):
    assert arrival(web, path, **extra) == arrival(web, path)


def test_harmless_fields_are_as_if_absent_for_sglang(web):
    extra = {"priority": 2, "log_metrics": False, "custom_labels": {"a": "b"}, "trace_id": "t"}

    assert arrival(web, GENERATE, **extra) == arrival(web, GENERATE)


def test_unknown_names_are_counted_over_the_whole_body(web):
    first, second = ({f"{prefix}{index}": 1 for index in range(200)} for prefix in "xy")
    batch = {"text": ["a", "b"]}

    web.answer(GENERATE, **batch, sampling_params=[first, first])
    for error in (
        web.refusal(GENERATE, **batch, sampling_params=[first, second]),
        web.refusal(CHAT, messages=HI, options=first | {"options": second}),
    ):
        assert "256 unknown fields" in error["message"]


def test_harmless_fields_within_a_conversation_are_as_if_absent(parsing):
    clean = [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "", "tool_call_id": "c"},
        {"role": "assistant", "content": "No."},
        {"role": "user", "content": "ab"},
    ]
    parts = [{"type": "text", "text": "a", "id": "p", **CACHE}, {"type": "input_text", "text": "b"}]
    call = CALL | {"function": {"name": "f", "arguments": {"a": 1}}, "extra_content": {"x": 1}}
    sent = [
        clean[0] | {"tool_calls": [], "images": [], "timestamp": 1, **CACHE},
        clean[1] | {"content": None, "tool_calls": [call], "provider_specific_fields": {"a": 1}},
        clean[2] | {"content": None, "is_error": False},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"role": "user", "content": parts},
    ]

    served = arrival(parsing, messages=sent, tools=[TOOL | CACHE])

    assert served == arrival(parsing, messages=clean, tools=[TOOL])


def test_an_ignored_name_is_logged_once_and_without_its_value(web, caplog):
    with caplog.at_level(logging.INFO):
        for _ in range(2):
            web.chat(messages=[HI[0] | {"seen_once": "secret"}], **{"my PIN is 1234": 1})

    assert caplog.text.count("seen_once") == 1
    assert "secret" not in caplog.text and "1234" not in caplog.text


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"stop": ["", "\n"]}, {"stop": ["\n"]}),
        ({"max_tokens": 5.0}, {"max_tokens": 5}),
        ({"n_predict": 5}, {"max_tokens": 5}),
        ({"max_new_tokens": 5}, {"max_tokens": 5}),
        ({"max_completion_tokens": 5}, {"max_tokens": 5}),
        ({"repeat_penalty": 1.5}, {"repetition_penalty": 1.5}),
        ({"stop_sequences": ["a"]}, {"stop": ["a"]}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"guided_json": SCHEMA}),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, {"guided_json": SCHEMA}),
    ],
)
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_other_servers_spellings_are_honoured(web, path, theirs, ours):
    assert arrival(web, path, **theirs) == arrival(web, path, **ours) != arrival(web, path)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {"mirostat": 2}, "mirostat"),
        (CHAT, {"typical_p": 0.5}, "typical_p"),
        (CHAT, {"grammar": "root ::= 'a'"}, "grammar"),
        (CHAT, {"maxTokens": 5}, "maxTokens"),
        (CHAT, {"max_token": 5}, "max_token"),
        (CHAT, {"system": "Be brief."}, "system"),
        (CHAT, {"prompt": "hi"}, "prompt"),
        (CHAT, {"options": {"temperature": 0.5}}, "options.temperature"),
        (CHAT, {"extra_body": {"top_k": 5}}, "extra_body.top_k"),
        (CHAT, {"sampling_params": {"top_k": 5}}, "sampling_params.top_k"),
        (CHAT, {"messages": [HI[0] | {"images": ["AAAA"]}]}, "messages[0].images"),
        (CHAT, {"messages": [HI[0] | {"tool_calls": [CALL]}]}, "messages"),
        (CHAT, {"messages": [*HI, {"role": "assistant", "prefix": True}]}, "messages[1].prefix"),
        (
            CHAT,
            {"tools": [TOOL | {"function": {"name": "f", "input_schema": SCHEMA}}]},
            "tools[0].function.input_schema",
        ),
        (CHAT, {"tools": [TOOL | {"parameters": SCHEMA}]}, "tools[0].parameters"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
            "response_format.json_schema.type",
        ),
        (CHAT, {"structured_outputs": {"choices": ["a"]}}, "structured_outputs.choices"),
        (COMPLETIONS, {"tools": [TOOL]}, "tools"),
        (COMPLETIONS, {"messages": HI}, "messages"),
        (GENERATE, {"temperature": 0.5}, "temperature"),
        (GENERATE, {"sampling_params": {"typical_p": 0.5}}, "sampling_params.typical_p"),
        (GENERATE, {"sampling_params": {"max_tokens": 5}}, "sampling_params.max_tokens"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(web, path, body, param):
    assert web.refusal(path, **PROMPTS[path] | body)["param"] == param


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_each_user_has_a_cache_of_their_own(web, path):
    scopes = [{}, {"user": "a"}, {"user": "b"}, {"cache_salt": "a"}, {"safety_identifier": "c"}]
    scopes += [{"user": "a", "cache_salt": "b"}, {"user": "ab"}, {"user": "b", "cache_salt": "a"}]

    salts = [arrival(web, path, **scope).cache_salt for scope in scopes]

    assert len(set(salts)) == len(scopes)
    assert arrival(web, path, user="a").cache_salt == salts[1]
    assert arrival(web, GENERATE, user="a").cache_salt == salts[1]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_an_overflow_has_the_words_by_which_clients_know_it(web, path):
    error = web.refusal(path, **PROMPTS[path], max_tokens=2**17)

    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 131072 tokens")
