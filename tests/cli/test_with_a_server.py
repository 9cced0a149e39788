"""The commands against a real front door and model, in this process."""

import json
import re
from contextlib import contextmanager

import pytest

from tests.support.inprocess import inprocess_server
from tests.support.tiny import edit_json, save_tiny
from tests.support.tls import make_tls
from truedraft import Client
from truedraft_cli import connection
from truedraft_cli.bench import servers
from truedraft_cluster.config import ListenOptions

LONG_PROMPT = "Long enough to fill some pages of the prefix cache. " * 2
KEY = "open-sesame"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("model"))
    edit_json(folder / "generation_config.json", repetition_penalty=5.0, top_k=2)
    return folder


@pytest.fixture(scope="module")
def running(model):
    with inprocess_server(model) as served:
        yield served


@pytest.fixture(scope="module")
def guarded(model, tmp_path_factory):
    tls, ca = make_tls(tmp_path_factory.mktemp("tls"))
    listen = ListenOptions(grpc_port=0, http_port=0, api_keys=(KEY,), tls=tls)
    with inprocess_server(model, listen=listen) as served:
        served.ca = ca
        yield served


@pytest.fixture
def private(running, monkeypatch):
    """Stands the running server in for each private one, and keeps the answers that it streams."""
    answers, stream = [], Client.stream

    @contextmanager
    def start(*options):
        yield running.server

    @contextmanager
    def record(self, **request):
        with stream(self, **request) as chunks:
            chunks = list(chunks)
        answers.append(chunks[-1].completion)
        yield chunks

    monkeypatch.setattr(connection, "running_server", start)
    monkeypatch.setattr(Client, "stream", record)
    return answers


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text(LONG_PROMPT)
    return path


def test_options_reach_the_model(truedraft, running, tmp_path):
    def answer(*options):
        command = ("generate", "--server", running.address, "Hi", "--max-tokens", 30, "--json")
        return json.loads(truedraft(*command, *options).stdout)

    schema = tmp_path / "schema.json"
    schema.write_text('{"enum": ["tea", "coffee"]}')
    assert json.loads(answer("--json-schema", schema)["text"]) in ("tea", "coffee")
    digits = answer("--regex", "[0-9]{9}x")["text"]
    assert re.fullmatch("[0-9]{9}x", digits)
    assert answer("--regex", "[0-9]{9}x", "--stop", "x")["text"] == digits[:-1]
    greedy = answer()["token_ids"]
    assert answer("--temperature", 50, "--top-k", 1)["token_ids"] == greedy
    assert answer("--repetition-penalty", 1)["token_ids"] != greedy


def test_a_key_and_an_authority_open_a_guarded_server(truedraft, guarded, monkeypatch):
    command = ("generate", "--server", guarded.address, "Hi", "--max-tokens", 2)
    command += ("--tls-ca", guarded.ca)
    (refusal,) = truedraft(*command, "--api-key", "wrong-guess").errors
    assert "API key" in refusal and "wrong-guess" not in refusal
    assert truedraft(*command, "--api-key", KEY).status == 0
    monkeypatch.setenv("TRUEDRAFT_API_KEY", KEY)
    assert truedraft(*command).status == 0


@pytest.mark.parametrize("key", ["another", "", "not a usable\nkey"])
def test_a_private_server_pays_no_heed_to_the_variable(truedraft, private, monkeypatch, key):
    monkeypatch.setenv("TRUEDRAFT_API_KEY", key)
    assert truedraft("generate", "--model", "any", "Hi", "--max-tokens", 2).status == 0


def test_generate_uses_the_prefix_cache_and_the_demo_does_not(truedraft, private):
    for command in ("generate", "generate", "demo"):
        assert truedraft(command, "--model", "any", LONG_PROMPT, "--max-tokens", 2).status == 0
    assert [answer.cached_tokens > 0 for answer in private[1:]] == [True, False, False]


def test_parity_computes_every_prompt_with_its_options(truedraft, private, prompts, monkeypatch):
    answers, generate = [], Client.generate

    def record(self, **request):
        answers.append(generate(self, **request))
        return answers[-1]

    monkeypatch.setattr(Client, "generate", record)
    result = truedraft("parity", "--model", "any", "--prompts", prompts, "--regex", "ab")
    assert result.status == 0
    assert {(answer.text, answer.cached_tokens) for answer in answers} == {("ab", 0)}


@pytest.mark.parametrize("raw", [False, True], ids=["chat", "raw"])
def test_bench_gives_both_protocols_the_same_uncached_work(
    truedraft, running, prompts, tmp_path, raw
):
    saved = tmp_path / "run.json"
    result = truedraft(
        *("bench", "--server", running.address, "--url", f"http://{running.server.http_address}"),
        *("--prompts", prompts, "--repeats", 2, "--json", saved, *["--raw"] * raw),
        *("--max-tokens", 12, "--ignore-eos", "--temperature", 3),
    )
    assert result.status == 0, result.errors
    text = LONG_PROMPT.rstrip()
    request = {"prompt": text} if raw else {"messages": [{"role": "user", "content": text}]}
    request |= {"max_tokens": 12, "ignore_eos": True, "temperature": 3, "seed": 0}
    neutral = running.client.generate(**request, top_k=0, repetition_penalty=1).text
    assert neutral != running.client.generate(**request).text
    turns = json.loads(saved.read_text())["sections"][0]["turns"]
    samples = [sample for turn in turns for run in turn.values() for sample in run["samples"]]
    seen = [(each["text"], each["tokens"], each["cached_tokens"]) for each in samples]
    assert seen == [(neutral, 12, 0)] * 4


def test_bench_reaches_a_guarded_server_and_saves_no_key(
    truedraft, guarded, prompts, tmp_path, monkeypatch
):
    saved = tmp_path / "run.json"
    arguments = ["bench", "--server", guarded.address, "--api-key", KEY, f"--api-key={KEY}"]
    arguments += ["--api_key", KEY, f"--api_key={KEY}"]
    arguments += ["--tls-ca", guarded.ca, "--metrics", f"https://{guarded.server.http_address}"]
    arguments += ["--prompts", prompts, "--max-tokens", 3, "--json", saved]
    monkeypatch.setattr("sys.argv", ["truedraft", *map(str, arguments)])
    result = truedraft(*arguments)
    assert result.status == 0, result.errors
    assert "--api-key KEY --api-key=KEY" in json.loads(saved.read_text())["command"]
    assert KEY not in saved.read_text() + result.stdout


def test_bench_never_retries(truedraft, running, prompts, monkeypatch):
    retries = []

    def connect(address, **settings):
        retries.append(settings.get("max_retries"))
        return Client(address, **settings)

    @contextmanager
    def start(name, flags):
        yield servers.Child(running.address, running.server.http_address, "")

    monkeypatch.setattr(connection, "Client", connect)
    monkeypatch.setattr(servers, "Client", connect)
    monkeypatch.setattr(servers, "child_server", start)
    engines = ("--model", "any", "--draft", "none", "--server", running.address)
    assert truedraft("bench", *engines, "--prompts", prompts, "--max-tokens", 2).status == 0
    assert retries == [0, 0]
