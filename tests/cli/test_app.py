import subprocess
import sys
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.cli.fakes import SERVER
from truedraft_cluster.config import ClusterOptions, EngineOptions

MODEL = ("--model", "target")
DRAFTED = (*MODEL, "--draft", "drafter")


pytestmark = pytest.mark.usefixtures("launches")


def test_every_engine_option_has_a_flag(truedraft, launches):
    wanted = EngineOptions(
        model="target",
        revision="v1",
        draft="drafter",
        draft_revision="v2",
        width=3,
        tp=2,
        dtype="float32",
        context_length=100,
        max_running_requests=5,
        prefill_chunk=7,
        kv_cache_tokens=640,
        threads=4,
        transport="gloo",
        matmul="vendor",
        allow_inexact=True,
        quantize="int8",
        draft_quantize="int4",
        lora="adapter",
        lora_revision="v3",
        mmproj="none",
        max_image_tokens=512,
        kv_cache_gib=1.5,
        memory_fraction=0.25,
        prefix_cache=False,
        cache_dir=Path("/cache"),
        cache_dir_gib=2.5,
        cpu_bind="0-3|4-7",
        device="cuda",
        kv_dtype="int8",
        numerics="fma",
        cluster=ClusterOptions("head:1", "here:2", 3, 40.0, 5.0),
    )
    arguments = ["--no-prefix-cache", "--ray-address", "head:1", "--ray-head", "here:2"]
    arguments += ["--hosts", 3, "--step-timeout", 40, "--heartbeat-timeout", 5]
    for field in fields(EngineOptions):
        # The last two have flags only on `serve`.
        if field.name in ("prefix_cache", "cluster", "draft_kind", "replicas"):
            continue
        flag, value = "--" + field.name.replace("_", "-"), getattr(wanted, field.name)
        assert value != field.default
        arguments += [flag] if value is True else [flag, value]
    truedraft("generate", "Hello", *arguments)
    assert [each.engine for each in launches] == [wanted]


@pytest.mark.parametrize(
    ("flags", "draft"),
    [((), "auto"), (("--draft", "none", "--width", "auto", "--device", "auto"), None)],
)
def test_defaults_are_the_engines_with_a_drafter_chosen_by_the_model(
    truedraft, launches, flags, draft
):
    truedraft("chat", *MODEL, *flags)
    assert [each.engine for each in launches] == [EngineOptions("target", draft=draft)]


def test_a_width_of_zero_is_not_taken_for_auto(truedraft, launches):
    truedraft("chat", *DRAFTED, "--width", 0)
    assert [each.engine for each in launches] == [EngineOptions("target", draft="drafter", width=0)]


def test_a_start_that_fails_is_one_line(truedraft):
    result = truedraft("generate", *MODEL, "Hello")
    assert (result.status, result.stdout, result.errors) == (1, "", ["error: no such model"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("swerve",), "No such command"),
        (("serve",), "--model is required"),
        (("serve", "--modle", "x"), "--model"),
        (("serve", *MODEL, "--grpc-port", 70000), "--grpc-port"),
        (("serve", *MODEL, "--replicas", 0), "--replicas"),
        (("serve", *MODEL, "--quantize", "int2"), "--quantize"),
        (("serve", *DRAFTED, "--draft-quantize", "int2"), "--draft-quantize"),
        (("serve", *MODEL, "--draft", ""), "--draft is empty"),
        (("serve", *DRAFTED, "--width", "wide"), "--width must be auto or a whole number"),
        *(
            (
                ("serve", *MODEL, "--tp", tp),
                f"--tp must be auto or a whole number from 1, not '{tp}'",
            )
            for tp in (0, -1, "two", 1.5, "")
        ),
        (("generate", "Hello"), "give --model"),
        (("generate", *SERVER, "--tp", 1, "Hello"), "--tp cannot go with --server"),
        (("generate", "--server", "http://localhost", "Hello"), "HOST:PORT"),
        (("generate", *MODEL), "either a PROMPT or --prompts"),
        (("generate", *MODEL, "Hello", "--prompts", "file"), "either a PROMPT or --prompts"),
        (("generate", *MODEL, ""), "the prompt is empty"),
        (("generate", *MODEL, "caf\udce9"), "not valid Unicode"),
        (("generate", *MODEL, "--prompts", "missing.txt"), "cannot read missing.txt"),
        (("generate", *MODEL, "Hello", "--trace", "missing/trace"), "cannot write missing/trace"),
        (("generate", *MODEL, "Hello", "--temperature", "nan"), "--temperature"),
        (("generate", *MODEL, "Hello", "--seed", -1), "--seed"),
        (("generate", *MODEL, "Hello", "--top-p", "nan"), "--top-p must be from 0 to 1, not nan"),
        (("generate", *MODEL, "Hello", "--top-k", -2), "--top-k"),
        (("generate", *MODEL, "Hello", "--stop", ""), "--stop is empty"),
        (("generate", *MODEL, "Hello", "--min-tokens", 3, "--max-tokens", 2), "is more than"),
        (("generate", *MODEL, "Hello", "--json-schema", "missing"), "cannot read missing"),
        (("generate", *MODEL, "Hello", "--json-schema", __file__), ".py is not valid JSON"),
        (("generate", *MODEL, "Hello", "--json-schema", "a", "--regex", "b"), "cannot go with"),
        (("generate", *MODEL, "Hi", "--raw", "--chat-template-kwargs", "{}"), "--raw skips"),
        (("generate", *MODEL, "Hello", "--tls"), "--tls is for a running server"),
        (("generate", *SERVER, "Hello", "--api-key", ""), "--api-key is empty"),
        (("generate", *SERVER, "Hello", "--tls-ca", "missing"), "missing: no such file"),
        (("generate", *SERVER, "Hello", "--tls-ca", __file__), "has no PEM certificate"),
        (("chat", *MODEL, "--chat-template-kwargs", "{a: 1}"), "-kwargs is not valid JSON"),
        (("chat", *MODEL, "--chat-template-kwargs", "[]"), "-kwargs must be a JSON object"),
        (("parity", *MODEL, "--repetition-penalty", 0), "--repetition-penalty must be from"),
        (("chat", *SERVER, *MODEL), "--model cannot go with --server"),
        (("parity", *DRAFTED, "--tp", "1,0"), "--tp must be"),
        (("parity", *DRAFTED, "--widths", "-1,4"), "--width must be"),
        (("parity", *MODEL, "--draft", "none", "--concurrency", "1"), "nothing to compare"),
        (("demo", "--draft", "none"), "name one with --draft"),
    ],
)
def test_bad_input_is_one_line_before_any_server_starts(truedraft, launches, arguments, cause):
    result = truedraft(*arguments)
    (line,) = result.errors
    assert line.startswith("error: ") and cause in line
    assert result.status != 0 and result.stdout == "" and launches == []


def test_version(truedraft):
    result = truedraft("--version")
    assert (result.status, result.stdout) == (0, f"truedraft {version('truedraft')}\n")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "truedraft_cli", "generate", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Usage" in result.stdout and "typer" in imported
    heavy = {"torch", "ray", "transformers", "huggingface_hub", "fastapi", "matplotlib", "httpx2"}
    assert not imported & heavy


@pytest.mark.parametrize("command", ["serve", "chat", "parity"])
def test_the_model_needs_no_flag(truedraft, launches, command):
    truedraft(command, "target")
    assert [each.engine.model for each in launches] == ["target"]


@pytest.mark.parametrize("command", [(), ("serve",), ("generate",), ("batch",), ("train-draft",)])
def test_help_shows_switches_bare_and_the_model_before_rarer_options(truedraft, command):
    shown = truedraft(*command, "--help").stdout
    assert "--help" in shown and "bool" not in shown
    if command:
        assert shown.index("ID_OR_PATH") < shown.index("More options") < shown.index("--revision")


def test_standard_input_serves_one_purpose(truedraft, client):
    for command in (("generate", "-"), ("chat",)):
        [error] = truedraft(*command, *SERVER, "--json-schema", "-", stdin="{}").errors
        assert "standard input is wanted twice" in error
    truedraft("generate", *SERVER, "Hi", "--json-schema", "-", stdin="{}")
    assert client.requests[-1]["json_schema"] == "{}"
