"""What `batch` makes of the lines of its input."""

import gzip
import json
from dataclasses import replace

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.support.web import CHAT, COMPLETIONS, HI, conforms, web_client
from truedraft_cli.batch import requests

RESPONSES = "/v1/responses"


def line(custom_id, url=CHAT, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def unnamed(sent):
    return [replace(each, id="") for each in sent]


def test_a_body_means_what_it_means_over_http(job, site):
    lines = [
        line("a", messages=HI, seed=1, n=2, max_completion_tokens=99, temperature=0.5),
        line("b", COMPLETIONS, prompt="once", random_seed=2, echo=True),
        line("c", RESPONSES, input="hi", seed=3),
        line("d", messages=HI, seed=4, maxTokens=5),
        line("e", messages=HI, seed=5, model="other"),
    ]
    ran = job.run(lines, "--concurrency", 1)
    assert ran.status == 1 and ran.errors[-1].endswith("all 5 results, 2 of them errors")
    site.replica.arrivals.queue.clear()
    with web_client(site.server.http_address) as web:
        direct = [web.post(each["url"], **each["body"]) for each in lines]
    assert unnamed(ran.sent) == unnamed(site.replica.arrivals.queue)
    results = job.results()
    assert [list(each) for each in results] == [["id", "custom_id", "response", "error"]] * 5
    assert [(each["custom_id"], each["error"]) for each in results] == [(c, None) for c in "abcde"]
    replies = [each["response"] for each in results]
    assert [each["status_code"] for each in replies] == [200, 200, 200, 400, 404]
    for reply, kind in zip(replies, (ChatCompletion, Completion, Response), strict=False):
        conforms(reply["body"], kind)
    for index, key in ((0, "choices"), (1, "choices"), (3, "error"), (4, "error")):
        assert replies[index]["body"][key] == direct[index].json()[key]


def test_two_runs_give_the_same_bytes_even_when_sampling_without_a_seed(job, tmp_path):
    lines = [
        *[{"prompt": "same", "task_id": "t", "temperature": 1}] * 2,
        line("a", messages=HI, temperature=1, stream=True, stream_options={"include_usage": True}),
        *[line("b", COMPLETIONS, prompt="hi", request_id="mine")] * 2,
        line("c", RESPONSES, input="hi"),
    ]
    first = job.run(lines)
    assert first.status == job.run(output=tmp_path / "again").status == 0
    assert job.target.read_bytes() == (tmp_path / "again").read_bytes()
    assert len({each.sampling.seed for each in first.sent}) == len(lines)
    seeded = job.run(None, "--seed", 7, output=tmp_path / "seeded")
    assert {each.sampling.seed for each in seeded.sent} == {7}


def test_a_prompts_file_asks_for_what_generate_would(job, truedraft, site):
    lines = [
        "plain",
        {
            "Prompt": "a",
            "id": 7,
            "task_id": "t",
            "system": "be brief",
            "ignore_eos": True,
            "maxTokens": 50,
            "top_k": 3,
        },
        {"prompt": "b", "raw": True, "stop": "x", "logit_bias": {"5": 2}, "regex": "[ -~]*"},
        {"messages": HI, "guided_choice": ["yes", "no"], "stop_token_ids": [3]},
        {"prompt": "c", "schema": {"type": "string"}, "strict": True, "temperature": 0.3},
        {"prompt": "d", "response_format": {"type": "json_object"}, "reasoning_budget": 4},
    ]
    flags = ("--seed", 1, "--max-tokens", 99, "--top-p", 0.5, "--concurrency", 1)
    ran = job.run(lines, *flags)
    assert ran.status == 0, ran.errors
    site.replica.arrivals.queue.clear()
    assert (
        truedraft("generate", "--server", site.address, "--prompts", job.source, *flags).status == 0
    )
    assert unnamed(ran.sent) == unnamed(site.replica.arrivals.queue)
    first, second, *_ = job.results()
    assert (first["custom_id"], second["custom_id"]) == ("request-1", 7)
    assert second["ids"] == {"id": 7, "task_id": "t"}


BAD_LINES = [
    (b'{"custom_id": "cut", "body": {"messages": ', "cut", "column 42: not valid JSON"),
    (b'{"prompt": "caf\xe9", "custom_id": "latin"}', "latin", "not UTF-8"),
    (b'{"prompt": "hi"},', None, "column 17: not valid JSON"),
    (b'"prompt": "hi"}', None, "column 9: not valid JSON"),
    (b'{"prompt": "h\0i"}', None, "U+0000"),
    (b'[{"role": "user", "content": "hi"}]', None, "one JSON object on each line"),
    (b"[" * 10**5, None, "one JSON object on each line"),
    (b'{"a": ' * 10**5, None, "nesting too deep"),
    (b'{"prompt": "hi", "id": NaN}', None, "not a finite number"),
    (5, None, "expected a string or an object"),
    ({"prompt": ""}, None, "the prompt is empty"),
    ({"prompt": "hi", "id": 1, "temperature": "hot"}, 1, "temperature"),
    ({"prompt": "hi", "id": 2, "image": "gone.png"}, 2, "gone.png"),
    ({"prompt": "hi", "id": 3, "raw": True}, 3, "needs --max-tokens"),
    (line("a", "/v1/embeddings", input="hi"), "a", '"url" must be'),
    (line("b", messages=HI) | {"method": "GET"}, "b", "must be POST"),
    (line("c") | {"body": "{}"}, "c", "must be an object"),
    (line("d", messages=HI) | {"temperature": 1}, "d", '"temperature" belongs in "body"'),
    (line("e", COMPLETIONS, prompt="x" * 1000), "e", "over the limit"),
]


def test_each_bad_line_gets_an_error_and_the_rest_go_on(job, monkeypatch):
    monkeypatch.setattr(requests, "MAX_BODY_BYTES", 1000)
    ran = job.run(["first", *(each[0] for each in BAD_LINES), "last"])
    first, *bad, last = job.results()
    assert (
        ran.status == 1
        and first["response"]["status_code"] == last["response"]["status_code"] == 200
    )
    for number, (result, (_, custom_id, cause)) in enumerate(zip(bad, BAD_LINES, strict=True), 2):
        assert result["response"] is None and result["custom_id"] == (
            custom_id or f"request-{number}"
        )
        message = result["error"]["message"]
        assert message.startswith(f"input line {number}") and cause in message


CLEAN = [line("a", messages=HI), line("b", COMPLETIONS, prompt="é\u2028")]
ROWS = [json.dumps(each, ensure_ascii=False) for each in CLEAN]


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{ROWS[0]}\r\n\r\n\ufeff{ROWS[1]}",
        f"{ROWS[0]}\r{ROWS[1]}\r",
        "".join(ROWS),
        json.dumps(CLEAN, indent=2),
        "\n".join(json.dumps(each, indent=2) for each in CLEAN),
        "\n".join(ROWS).replace(', "url"', ',\n "url"'),
        "\n".join(ROWS).replace("/v1/", "/").replace("POST", "post").replace('"body', '"Body'),
        "\n".join(json.dumps({key: each[key] for key in ("body", "custom_id")}) for each in CLEAN),
    ],
    ids=["windows", "cr", "joined", "array", "indented", "wrapped", "azure", "bare"],
)
def test_a_file_as_people_write_it_gives_the_same_results(job, tmp_path, text):
    job.run(CLEAN)
    job.source.write_bytes(text.encode())
    assert job.run(output=tmp_path / "other").status == 0
    assert (tmp_path / "other").read_bytes() == job.target.read_bytes()


def test_plain_text_comes_from_standard_input(job, truedraft, site):
    command = ("batch", "-", "-o", job.target, "--server", site.server.http_address)
    assert truedraft(*command, stdin="one  \n\n{two}\n").status == 0
    said = [each["response"]["body"]["choices"][0]["message"]["content"] for each in job.results()]
    assert "one\n" in said[0] and "{two}" in said[1] and len(said) == 2


@pytest.mark.parametrize(
    ("lines", "flags", "cause"),
    [
        ([], (), "the input is empty"),
        (['{"prompt": "hi"}'.encode("utf-16")], (), "input line 1: not UTF-8"),
        ([b'["hi",', b'"cut'], (), "input line 2, column 5: not valid JSON"),
        (CLEAN, ("--max-tokens", 5), "--max-tokens is for prompts"),
        ([line("a", messages=HI, model="gpt-4o")], (), "--served-model-name"),
        (CLEAN, ("--served-model-name", "x"), "cannot go with --server"),
        (CLEAN, ("--tls",), "write https://"),
    ],
)
def test_what_spoils_the_whole_run_is_one_line_and_no_file(job, lines, flags, cause):
    ran = job.run(lines, *flags)
    assert ran.status == 1 and cause in ran.errors[0] and len(ran.errors) == 1
    assert ran.sent == [] and list(job.target.parent.iterdir()) == [job.source]


def test_a_compressed_file_is_refused_though_some_of_its_bytes_pass_for_lines(job, truedraft, site):
    source = job.source.with_suffix(".gz")
    source.write_bytes(gzip.compress(b"one\ntwo\nthree\n", compresslevel=0, mtime=0))
    ran = truedraft("batch", source, "-o", job.target, "--server", site.server.http_address)
    assert ran.errors == ["error: input line 1: not UTF-8 text; save it as UTF-8"]
    assert not job.target.exists()


def test_the_grpc_port_is_named_as_the_mistake(job, site):
    [error] = job.run(CLEAN, "--server", site.address).errors
    assert "HTTP port" in error
