import json
import threading

import pytest

from tests.cli.fakes import CONTEXT_CHARACTERS, SERVER

DESIGNED_FIELDS = {
    *("text", "token_ids", "prompt_token_ids", "finish_reason", "seed", "cached_tokens"),
    *("ttft_seconds", "decode_seconds", "spec_verify_ct", "spec_num_correct_drafts"),
    *("spec_num_proposed_drafts", "spec_accept_rate", "spec_accept_length"),
    "spec_correct_drafts_histogram",
}


def objects(text):
    return [json.loads(line) for line in text.splitlines()]


def prompts_file(folder, *records):
    path = folder / "prompts.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_text_is_written_as_the_model_gave_it(truedraft, client):
    result = truedraft("generate", *SERVER, "[bold]a[/b]\t:x: 世界")
    assert (result.status, result.stdout, result.errors) == (0, "[BOLD]A[/B]\t:X: 世界\n", [])


def test_a_prompt_is_a_greedy_user_message_unless_options_say_otherwise(truedraft, client):
    truedraft("generate", *SERVER, "hi")
    options = ("--raw", "--max-tokens", 3, "--temperature", 0.5, "--seed", 9, "--ignore-eos")
    truedraft("generate", *SERVER, "hi", *options)
    default, chosen = client.requests
    assert default["messages"] == [{"role": "user", "content": "hi"}]
    assert (default["temperature"], default["seed"], default["ignore_eos"]) == (0, None, False)
    assert chosen == {
        "prompt": "hi",
        "max_tokens": 3,
        "temperature": 0.5,
        "seed": 9,
        "ignore_eos": True,
        "trace": False,
    }


@pytest.mark.parametrize("command", [("generate", "hi"), ("chat",)])
def test_only_the_options_that_are_given_are_sent(truedraft, client, command):
    truedraft(*command, *SERVER, stdin="hi")
    truedraft(
        *(*command, *SERVER, "--top-k", 0, "--top-p", 0.9, "--min-p", 0.1, "--min-tokens", 2),
        *("--presence-penalty", -1, "--frequency-penalty", 0, "--repetition-penalty", 1.2),
        *("--stop", "a,b", "--stop", "\n", "--regex", r"\d+"),
        *("--chat-template-kwargs", '{"enable_thinking": false}'),
        stdin="hi",
    )
    default, chosen = client.requests
    assert {key: chosen[key] for key in chosen.keys() - default.keys()} == {
        "top_k": 0,
        "top_p": 0.9,
        "min_p": 0.1,
        "min_tokens": 2,
        "presence_penalty": -1,
        "frequency_penalty": 0,
        "repetition_penalty": 1.2,
        "stop": ["a,b", "\n"],
        "regex": r"\d+",
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert "cache_salt" not in default


def test_a_schema_is_read_as_any_text_file_and_never_overwritten(truedraft, client, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text('{"const":\r\n"é"}', encoding="utf-8-sig")
    command = ("generate", *SERVER, "hi", "--json-schema", schema)
    assert "would overwrite the schema" in truedraft(*command, "--trace", schema).errors[0]
    truedraft(*command)
    assert json.loads(client.requests[0]["json_schema"]) == {"const": "é"}


def test_json_has_the_designed_fields_and_a_digest_when_traced(truedraft, client, tmp_path):
    (plain,) = objects(truedraft("generate", *SERVER, "hi", "--json").stdout)
    assert plain.keys() == DESIGNED_FIELDS
    trace = tmp_path / "trace.jsonl"
    (traced,) = objects(truedraft("generate", *SERVER, "hi", "--json", "--trace", trace).stdout)
    assert traced == plain | {"logits_digest": "digest of HI"}
    assert objects(trace.read_text())[1] == {
        "prompt_index": 0,
        "position": 1,
        "token_id": ord("I"),
        "top_ids": [ord("I"), 0],
        "top_logits": [3, 1],
        "margin": 2,
        "digest": "I",
    }


def test_answers_keep_input_order_when_they_finish_out_of_it(truedraft, client, tmp_path):
    generate, third_arrived = client.generate, threading.Event()

    def hold_the_first(**request):
        if request["prompt"] == "a":
            assert third_arrived.wait(60)
        if request["prompt"] == "c":
            third_arrived.set()
        return generate(**request)

    client.generate = hold_the_first
    path = prompts_file(tmp_path, *({"prompt": text} for text in "abc"))
    result = truedraft("generate", *SERVER, "--prompts", path, "--raw", "--concurrency", 2)
    assert result.stdout.split() == ["A", "B", "C"]


def test_a_bad_prompt_costs_the_others_nothing(truedraft, client, tmp_path):
    path = prompts_file(
        tmp_path,
        {"prompt": ""},
        {"prompt": "a"},
        {"prompt": "x" * (CONTEXT_CHARACTERS + 1)},
        {"messages": [{"role": "user", "content": "templated"}]},
        {"prompt": "b"},
    )
    result = truedraft("generate", *SERVER, "--prompts", path, "--raw", "--json")
    assert result.status == 1
    records = objects(result.stdout)
    assert [record.get("text") for record in records] == [None, "A", None, None, "B"]
    assert records[2] == {"line": 3, "error": "the prompt is too long"}
    assert result.errors == [
        f"error: {path} line 1: the prompt is empty",
        f"error: {path} line 3: the prompt is too long",
        f"error: {path} line 4: --raw skips the chat template, which messages and pictures need",
    ]


def test_a_trace_never_overwrites_the_prompts(truedraft, client, tmp_path):
    path = prompts_file(tmp_path, {"prompt": "a"})
    result = truedraft("generate", *SERVER, "--prompts", path, "--trace", path)
    assert result.status == 1 and objects(path.read_text()) == [{"prompt": "a"}]


def test_an_inexact_server_is_pointed_out(truedraft, client):
    client.exact = False
    result = truedraft("generate", *SERVER, "hi", "--json")
    assert json.loads(result.stdout)["exact"] is False
    assert "inexact" in result.errors[0]
