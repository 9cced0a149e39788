"""A line's own options and id, and standard input."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.cli.fakes import SERVER
from tests.cli.test_generate import objects, prompts_file
from tests.support.scripted import scripted_server

SCHEMA = {"type": "object", "properties": {"b": {"type": "string"}, "a": {"const": 1}}}
SYSTEM, USER = {"role": "system", "content": "rules"}, {"role": "user", "content": "hi"}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]


@pytest.fixture
def generate(truedraft, client, tmp_path):
    def run(*records, flags=()):
        return truedraft("generate", *SERVER, "--prompts", prompts_file(tmp_path, *records), *flags)

    return run


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        *(
            ({name: 2}, {"max_tokens": 2})
            for name in ("max_tokens", "maxTokens", "Max-Tokens", "max_new_tokens", "n_predict")
        ),
        ({"max_completion_tokens": 2.0, "max_tokens": 2}, {"max_tokens": 2}),
        ({"temperature": 0.5, "seed": 7}, {"temperature": 0.5, "seed": 7}),
        ({"do_sample": False, "temperature": 0.5}, {"temperature": 0}),
        ({"stop_sequences": ["x"], "topP": 0.5}, {"stop": ["x"], "top_p": 0.5}),
        ({"sampling_params": {"max_new_tokens": 2}}, {"max_tokens": 2}),
        ({"options": {"num_predict": 2, "repeat_penalty": 2}}, {"repetition_penalty": 2}),
        ({"system": "rules"}, {"messages": [SYSTEM, USER]}),
        ({"system_prompt": "rules"}, {"messages": [SYSTEM, USER]}),
        ({"schema": SCHEMA}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            {"json_schema": SCHEMA},
        ),
        (
            {"response_format": {"json_schema": {"schema": SCHEMA, "strict": True}}},
            {"json_schema": SCHEMA, "strict": True},
        ),
        ({"structured_outputs": {"choice": ["a"]}}, {"choices": ["a"]}),
        ({"tools": TOOLS, "tool_choice": "required"}, {"tools": TOOLS, "tool_choice": "required"}),
        ({"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}),
        ({"raw": True}, {"prompt": "hi"}),
    ],
    ids=str,
)
def test_a_lines_options_override_the_flags_for_that_line(generate, client, written, sent):
    flags = ("--max-tokens", 9, "--temperature", 1, "--regex", "a")
    assert generate({"prompt": "hi", **written}, "next", flags=flags).errors == []
    own, other = client.requests
    assert {name: own.get(name) for name in sent} == sent
    assert ("regex" in own) == (not sent.keys() & {"json_schema", "json_object", "choices"})
    assert (other["max_tokens"], other["temperature"], other["regex"]) == (9, 1, "a")


def test_a_line_can_make_the_flags_schema_strict(generate, client, tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    generate({"prompt": "a", "strict": True}, "b", flags=["--json-schema", schema])
    assert [request.get("strict") for request in client.requests] == [True, None]


def test_a_line_of_an_openai_batch_is_read(generate, client):
    body = {"model": "shouter", "prompt": "hi", "max_tokens": 2, "stream": False}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    result = generate(line, flags=["--json"])
    assert (objects(result.stdout)[0]["custom_id"], result.errors) == ("a", [])
    assert (client.requests[0]["prompt"], client.requests[0]["max_tokens"]) == ("hi", 2)
    result = generate(line | {"body": body | {"model": "other"}})
    assert 'line 1: "model" is "other"' in result.errors[0] and len(client.requests) == 1


def test_data_and_options_that_ask_for_nothing_change_nothing(generate, client):
    data = {"answer": 4, "task_id": "t/0", "choices": ["a"], "options": {"A": "b"}, "level": 3}
    idle = {"n": 1, "max_tokens": None, "system": "", "schema": "CREATE TABLE t", "images": []}
    result = generate({"prompt": "hi", **data, **idle}, {"prompt": "hi", "level": 4}, "hi")
    assert (result.status, result.stdout) == (0, "HI\n\n" * 3)
    assert client.requests[0] == client.requests[2]
    (warning,) = result.errors
    assert warning.endswith('"choices", "options.A", "level", "schema"')


@pytest.mark.parametrize(
    "command",
    [
        "generate",
        *(pytest.param(c, marks=pytest.mark.full) for c in ("parity", "bench")),
        "train-draft",
    ],
)
@pytest.mark.parametrize(
    ("written", "name"),
    [
        ({"n": 2}, '"n"'),
        ({"num_beams": 4}, '"num_beams"'),
        ({"video": "cat.mp4"}, '"video"'),
        ({"temprature": 1}, '"temprature"'),
        ({"sampling_params": {"novel": 1}}, '"sampling_params.novel"'),
        ({"max_tokens": "2"}, "max_tokens must be an integer"),
        ({"max_tokens": 2, "max_new_tokens": 3}, '"max_tokens" twice'),
        ({"temperature": float("nan")}, '"temperature" is nan'),
        ({"do_sample": True}, '"do_sample"'),
        ({"response_format": {"type": "xml"}}, '"response_format"'),
        ({"regex": "a", "schema": SCHEMA}, "json_schema and regex"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name_before_a_start(
    truedraft, launches, tmp_path, command, written, name
):
    path = prompts_file(tmp_path, "fine", {"prompt": "hi", **written})
    out = ("--out", tmp_path / "out") * (command == "train-draft")
    (line,) = truedraft(command, "--model", "target", "--prompts", path, *out).errors
    assert line.startswith(f"error: {path} line 2: ") and name in line and launches == []


@pytest.mark.parametrize("name", ["max_tokens", "temperature", "repetition_penalty"])
def test_training_refuses_options_that_change_a_greedy_answer(truedraft, tmp_path, name):
    harmless = {"seed": 1, "temperature": 0, "top_k": 5, "top_p": 1, "min_p": 0.1}
    path = prompts_file(tmp_path, {"prompt": "a", **harmless}, {"prompt": "b", name: 2})
    result = truedraft("train-draft", "--model", "m", "--prompts", path, "--out", tmp_path / "out")
    assert f'{path} line 2: "{name}"' in result.errors[0]


def test_answers_come_back_with_their_lines_and_ids(generate):
    records = ({"prompt": "a", "id": 0}, {"prompt": "", "ID": "é\n"}, {"prompt": "c"})
    answers = objects(generate(*records, flags=["--json"]).stdout)
    assert [(each["line"], each.get("id")) for each in answers] == [(1, 0), (2, "é\n"), (3, None)]
    assert generate(*records).stdout == "==> line 1, id 0 <==\nA\n\n==> line 3 <==\nC\n\n"
    assert generate(records[0]).stdout == "==> line 1, id 0 <==\nA\n\n"


def test_a_servers_warnings_are_shown_once(generate, truedraft, client):
    answer = client.generate
    client.generate = lambda **request: replace(answer(**request), warnings=("not enforced",))
    result = generate("a", "b", flags=["--json"])
    assert [each["warnings"] for each in objects(result.stdout)] == [["not enforced"]] * 2
    (line,) = result.errors
    assert line.endswith("line 1: not enforced")
    assert truedraft("chat", *SERVER, stdin="a\nb").errors == ["warning: not enforced"]


def test_a_second_prompts_file_or_a_file_as_the_prompt_is_refused(truedraft, client, tmp_path):
    path = prompts_file(tmp_path, "a")
    for arguments in (("--prompts", path, "--prompts", path), (path,)):
        assert "--prompts" in truedraft("generate", *SERVER, *arguments).errors[0]
    assert client.requests == []


def test_a_dash_reads_standard_input(truedraft, client):
    assert truedraft("generate", *SERVER, "-", stdin="\ufeffé\r\n\r\nb\r\n").stdout == "É\n\nB\n"
    lines = '{"prompt": "a"}\n{"prompt": "b"}\n'
    assert truedraft("generate", *SERVER, "--prompts", "-", stdin=lines).stdout == "A\n\nB\n\n"
    assert "--prompts -" in truedraft("generate", *SERVER, "-", stdin=lines).errors[0]
    assert truedraft("generate", *SERVER, "-").errors == ["error: the prompt is empty"]


@pytest.mark.parametrize(
    ("script", "status", "stdout"),
    [
        ("echo text | {} Hi", 1, ""),
        ("printf 'a\\nb\\n' | while read p; do {} $p; done", 0, "aé!\n" * 2),
    ],
    ids=["piped to it", "a loop's"],
)
def test_input_beside_a_prompt_is_refused_unless_it_is_the_callers(script, status, stdout):
    with scripted_server() as served:
        command = [sys.executable, "-m", "truedraft_cli", "generate", "--server", served.address]
        line = script.format(shlex.join([*command, "--raw"]))
        ran = subprocess.run(["bash", "-c", line], capture_output=True, encoding="utf-8")
    assert (ran.returncode, ran.stdout) == (status, stdout)
    assert "standard input" in ran.stderr


def test_a_conversation_may_hold_tool_calls(generate, client):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "a", "name": "ann"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "b", "tool_call_id": "1"},
    ]
    assert generate({"messages": messages, "system": "rules"}).status == 0
    assert json.dumps(client.requests[0]["messages"]) == json.dumps([SYSTEM, *messages])
