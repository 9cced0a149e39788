import json
import socket
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import pytest

from truedraft_cli.bench import runner, servers
from truedraft_cli.output import CommandError

MODEL = ("--model", "target")
DRAFTED = (*MODEL, "--draft", "drafter")


@pytest.fixture(autouse=True)
def starts(monkeypatch):
    """The name of every attempt to start a server. All of them fail."""
    attempts = []

    @contextmanager
    def refuse(name, flags):
        attempts.append(name)
        raise CommandError("no such model")
        yield

    monkeypatch.setattr(servers, "child_server", refuse)
    return attempts


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "run.json"


@pytest.fixture
def bench(truedraft, openai, prompts, saved):
    """Measures the mock under two names."""
    urls = ("--url", f"a={openai.url}", "--url", f"[b]={openai.url}/v1/")
    return lambda *more: truedraft("bench", *urls, "--prompts", prompts, "--json", saved, *more)


def test_without_a_file_it_brings_its_own_prompts(truedraft, openai, saved):
    assert truedraft("bench", "--url", openai.url, "--limit", 1, "--json", saved).status == 0
    sections = json.loads(saved.read_text())["sections"]
    assert [each["workload"] for each in sections] == ["code", "maths", "chat"]
    assert truedraft("bench", "--from", "-", stdin=saved.read_text()).status == 0


def options(text):
    return sorted(f" {text}".split(" --"))


def test_a_lines_options_reach_a_url_or_are_refused(truedraft, openai, tmp_path):
    path = tmp_path / "own.jsonl"
    command = ("bench", "--url", openai.url, "--prompts", path, "--warmups", 0)
    path.write_text(
        '{"prompt": "a b", "max_tokens": 2, "stop": "x", "schema": {"const": 1}}\n"c d"'
    )
    assert "own (own json_schema, max_tokens, stop)" in truedraft(*command).stdout
    own, other = (body for *_, body in openai.requests)
    assert (own["max_tokens"], own["stop"], other["max_tokens"]) == (2, "x", 128)
    assert own["response_format"]["json_schema"]["schema"] == {"const": 1}
    path.write_text('{"prompt": "a b", "top_k": 2}')
    assert 'line 1: "top_k" cannot be honoured' in truedraft(*command).errors[0]


def test_the_turns_before_a_failure_are_reported_without_json_too(truedraft, openai, tmp_path):
    path = tmp_path / "work.txt"
    path.write_text("a b\nrefuse")
    result = truedraft("bench", "--url", openai.url, "--prompts", path)
    assert result.status == 1 and "work, concurrency 1" in result.stdout


def test_variants_build_on_the_engine_and_plain_drops_the_drafter(truedraft, prompts, monkeypatch):
    planned = {}
    monkeypatch.setattr(runner.Benchmark, "run", lambda self, _: planned.update(vars(self)))
    truedraft(
        *("bench", *DRAFTED, "--draft-revision", "v2", "--width", 4, "--allow-inexact"),
        "--no-prefix-cache",
        *("--variant", "wide=--width=8", "--variant", "other=--draft 'my drafter'"),
        *("--variant", "two=--draft none --tp 2", "--prompts", prompts),
    )
    shared = "--model target --allow-inexact --no-prefix-cache"
    expected = {
        "plain": "--draft none",
        "speculative": "--draft drafter --draft-revision v2 --width 4",
        "wide": "--draft drafter --draft-revision v2 --width 8",
        "other": "--draft 'my drafter' --width 4",
        "two": "--draft none --tp 2",
    }
    assert [(each.name, options(each.source)) for each in planned["backends"]] == [
        (name, options(f"{shared} {flags}")) for name, flags in expected.items()
    ]


def test_a_run_is_saved_and_reported_again(truedraft, bench, prompts, saved, tmp_path):
    other, svg, png = tmp_path / "other.txt", tmp_path / "chart.svg", tmp_path / "chart.PNG"
    other.write_text("one two three")
    result = bench("--prompts", other, "--concurrency", "1,4", "--repeats", 2, "--chart", svg)
    assert result.status == 0 and "sums, concurrency 1, turn 6 of 6" in result.errors[5]

    document = json.loads(saved.read_text())
    assert document["format_version"] == 1 and document["cpu"] in result.stdout
    assert document["configurations"][0]["info"]["model"] == "echo"
    shapes = [(s["workload"], s["concurrency"], len(s["turns"])) for s in document["sections"]]
    assert shapes == [("sums", 1, 6), ("sums", 4, 2), ("other", 1, 2), ("other", 4, 2)]
    summary = document["sections"][0]["summary"]["[b]"]
    assert summary["equal"] == {"count": 6, "total": 6}
    assert summary["correct"] == {"count": 2, "total": 4}
    row = next(line for line in result.stdout.splitlines() if line.split()[:1] == ["[b]"])
    assert row.split()[-2:] == ["6/6", "2/4"]
    assert ElementTree.parse(svg).getroot().tag.endswith("svg")

    assert truedraft("bench", "--from", saved).stdout == result.stdout
    again = truedraft("bench", *("--from", saved) * 2, "--baseline", "[b]", "--chart", png)
    assert again.stdout.count("against [b]") == 8
    assert png.read_bytes().startswith(b"\x89PNG")


def test_a_report_of_an_earlier_release_still_opens(truedraft):
    result = truedraft("bench", "--from", Path(__file__).parent / "stored/format-1.json")
    rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert (result.status, result.errors) == (0, [])
    assert rows[0] == "AMD EPYC, 2 cores; greedy, raw, up to 5 tokens"
    assert any(row.startswith("peer 255.6 1.57") and row.endswith("1/1 0/1") for row in rows)
    assert any(row.startswith("ours 2.00 4.68 7.22") for row in rows)


def test_each_url_gets_its_own_model_body_and_key(bench, openai, saved, monkeypatch):
    monkeypatch.setenv("MOCK_KEY", "sesame==")
    result = bench(
        *("--limit", 1, "--warmups", 0, "--raw", "--ignore-eos", "--max-tokens", 9, "--seed", 3),
        *("--url-body", '{"stop": "a=b"}', "--url-body", 'a={"cache_prompt": false, "seed": null}'),
        *("--url-model", "a=big", "--api-key-env", "[b]=MOCK_KEY", "--temperature", 0.5),
    )
    shared = {
        "prompt": "it makes 1,200.",
        "max_tokens": 9,
        "temperature": 0.5,
        "top_p": 1,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert openai.requests == [
        ("/v1/completions", None, {**shared, "model": "big", "cache_prompt": False}),
        (
            "/v1/completions",
            "Bearer sesame==",
            {**shared, "model": "echo", "seed": 3, "stop": "a=b"},
        ),
    ]
    assert "sesame" not in saved.read_text() + result.stdout


@pytest.mark.parametrize(
    ("owner", "sent", "withheld"),
    [
        ("truedraft", {"top_k": -1, "top_p": 1, "repetition_penalty": 1}, {"repeat_penalty"}),
        ("vllm", {"top_k": -1, "top_p": 1, "repetition_penalty": 1}, {"cache_salt"}),
        ("llamacpp", {"top_k": 0, "min_p": 0, "repeat_penalty": 1}, {"cache_salt", "min_tokens"}),
        ("somebody", {}, {"top_k", "top_p", "repetition_penalty", "cache_salt"}),
    ],
)
def test_sampling_defaults_are_turned_off_in_words_that_an_engine_knows(
    bench, openai, owner, sent, withheld
):
    openai.owner = owner
    assert bench("--url-model", "a=another-name").status == 0
    for _, _, body in openai.requests:
        assert sent.items() <= body.items() and not withheld & body.keys()


def test_no_two_requests_to_our_http_routes_share_a_cache(bench, openai):
    openai.owner = "truedraft"
    bench("--repeats", 2, "--url-body", 'a={"top_p": 0.5}')
    bodies = [body for _, _, body in openai.requests]
    assert len({body["cache_salt"] for body in bodies}) == len(bodies) == 16
    assert {body["top_p"] for body in bodies} == {0.5, 1}


def test_a_server_that_uses_its_cache_is_pointed_out(bench, openai):
    assert not [line for line in bench().errors if line.startswith("warning")]
    openai.cached_tokens = 5
    assert bench().errors[-2].startswith("warning: a took 15 prompt tokens from its cache")


def test_a_named_model_needs_no_list_of_models(truedraft, openai, prompts):
    url = ("--url", f"{openai.url}/elsewhere", "--prompts", prompts)
    assert "404" in truedraft("bench", *url).errors[0]
    assert truedraft("bench", *url, "--url-model", "echo").status == 0


def test_our_own_key_goes_to_no_url(bench, openai, monkeypatch):
    monkeypatch.setenv("TRUEDRAFT_API_KEY", "sesame")
    bench()
    assert {authorization for _, authorization, _ in openai.requests} == {None}


def test_a_rate_lifts_the_limit_on_concurrency(bench, openai):
    assert "sums, 1000 requests/s: 3 requests each" in bench("--request-rate", 1000).stdout
    assert {path for path, _, _ in openai.requests} == {"/v1/chat/completions"}


@pytest.mark.parametrize(
    ("prompt", "cause"), [("refuse", "too long"), ("hang up", "closed connection")]
)
def test_a_failure_names_the_prompt_and_keeps_the_whole_turns(
    truedraft, bench, saved, tmp_path, prompt, cause
):
    other = tmp_path / "other.txt"
    other.write_text(f"one two\n{prompt}\nthree four")
    result = bench("--prompts", other)
    assert result.status == 1 and result.errors[-1].startswith(f"error: [b]: {other} line 2: ")
    assert cause in result.errors[-1]
    sections = json.loads(saved.read_text())["sections"]
    assert [(len(each["turns"]), each["complete"]) for each in sections] == [(3, True), (1, False)]
    assert "(unfinished)" in truedraft("bench", "--from", saved).stdout


def test_an_unusable_url_fails_before_a_model_loads_and_spares_old_results(
    bench, openai, starts, saved
):
    saved.write_text("earlier")
    openai.models.append("another")
    (line,) = bench(*MODEL).errors
    assert "lists 2 models" in line and starts == [] and saved.read_text() == "earlier"


def test_a_closed_port_is_one_line(truedraft, prompts):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        (line,) = truedraft("bench", "--url", url, "--prompts", prompts).errors
    assert f"no answer from {url}/v1/models" in line


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda document: document.clear(), "not a file that bench"),
        (lambda document: document.update(format_version=2), "has format 2"),
        (lambda document: document.pop("cpu"), "damaged at cpu"),
        (lambda document: document["sections"][0]["turns"][0].pop("a"), "the same runs"),
    ],
)
def test_a_damaged_file_is_one_line(truedraft, bench, saved, damage, cause):
    bench()
    document = json.loads(saved.read_text())
    damage(document)
    saved.write_text(json.dumps(document))
    (line,) = truedraft("bench", "--from", saved).errors
    assert cause in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "give --model, --server or --url"),
        (("--variant", "a=--width 2"), "--model is required"),
        ((*MODEL, "--draft", "none", "--width", 4), "--width needs a drafter"),
        ((*DRAFTED, "--variant", "--width=8"), "--variant must be like"),
        ((*DRAFTED, "--variant", "a=--raw"), "--variant a: No such option"),
        ((*DRAFTED, "--variant", "a=--width x"), "--variant a: --width must be"),
        ((*DRAFTED, "--variant", "a=--draft 'x"), "--variant a: No closing quotation"),
        ((*DRAFTED, "--variant", "plain=--tp 2"), "two configurations are named plain"),
        ((*DRAFTED, "--baseline", "fast"), "not one of plain, speculative"),
        ((*MODEL, "--metrics", "URL"), "--metrics needs a --server"),
        (("--server", "a=x", "--server", "b=y", "--metrics", "URL"), "--metrics needs NAME="),
        (("--url", "localhost"), "--url must be a URL"),
        (("--url", "USER_URL"), "without a user name"),
        (("--url", "URL", "--url-model", "b=m"), "needs a --url named b"),
        (("--url", "URL", "--url-body", "[1]"), "--url-body must be a JSON object"),
        (("--url", "URL", *("--url-body", "{}") * 2), "--url-body is given twice"),
        (("--url", "URL", "--api-key-env", "NOT_SET_ANYWHERE"), "variable that is set"),
        (("--url", "URL", "--api-key", "sesame"), "--api-key is for a running server"),
        ((*MODEL, "--concurrency", "1,0"), "--concurrency must be"),
        ((*MODEL, "--request-rate", 0), "--request-rate must be"),
        ((*MODEL, "--raw"), "line 3: --raw skips"),
        ((*MODEL, "--chart", "chart.gif"), ".svg or .png"),
        ((*MODEL, "--json", "missing/run.json"), "cannot write missing/run.json"),
        ((*MODEL, "--json", "PROMPTS"), "would be overwritten"),
        (("--from", "run.json"), "--prompts cannot go with --from"),
    ],
)
def test_bad_input_is_one_line_before_any_server_starts(
    truedraft, starts, openai, prompts, arguments, cause
):
    real = {"URL": openai.url, "USER_URL": openai.url.replace("//", "//me@"), "PROMPTS": prompts}
    result = truedraft("bench", "--prompts", prompts, *(real.get(a, a) for a in arguments))
    (line,) = result.errors
    assert line.startswith("error: ") and cause in line
    assert result.status != 0 and result.stdout == "" and starts == []
