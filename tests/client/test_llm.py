"""`LLM`'s keywords and its child process, with a stand-in for the server's command."""

import logging
import os
from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import numpy as np
import psutil
import pytest
import typer

import truedraft
from tests.support.server import run_truedraft, wait_until
from truedraft import _private_server
from truedraft._engine_options import as_flags
from truedraft_cli.app import app
from truedraft_cli.flags.engine import EngineFlags
from truedraft_cli.flags.groups import flag_name


def test_every_engine_flag_is_a_keyword_and_every_keyword_a_flag():
    keywords = truedraft.EngineOptions.__annotations__
    missing = {field.name for field in fields(EngineFlags)} - {"given", "model", *keywords}
    assert not missing, f"Add {missing} to EngineOptions in client/truedraft/_engine_options.py."

    command = typer.main.get_command(app).commands[_private_server.COMMAND]
    flags = {name for flag in command.params for name in flag.opts}
    types = get_type_hints(EngineFlags)
    for name, annotation in keywords.items():
        assert flag_name(name) in flags
        first = get_args(annotation)[0]
        if first is bool or get_origin(first) is Literal:
            assert annotation == types[name] | None, name


def test_keywords_become_flags_of_one_word():
    options = {
        "draft": "--tp",
        "tp": np.int64(2),
        "width": "auto",
        "kv_cache_gib": 1,
        "lora": None,
        "no_prefix_cache": True,
        "allow_inexact": False,
        "allowed_media_domains": ("a", "b"),
    }
    assert as_flags(Path("my model"), options) == [
        *("--model=my model", "--draft=--tp", "--tp=2", "--width=auto", "--kv-cache-gib=1"),
        *("--no-prefix-cache", "--allowed-media-domains=a", "--allowed-media-domains=b"),
    ]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"quantization": "int8"}, TypeError, "'quantization': did you mean 'quantize'"),
        ({"max_model_len": 9}, TypeError, "did you mean 'context_length'"),
        ({"temperature": None}, TypeError, "'temperature': truedraft.EngineOptions lists"),
        ({"model": None}, ValueError, "model must be a string or a path, not None"),
        ({"model": "a\0"}, ValueError, "model must not have a NUL"),
        ({"tp": "2"}, ValueError, "tp must be an integer or 'auto', not '2'"),
        ({"threads": True}, ValueError, "threads must be an integer, not True"),
        ({"quantize": "fp8"}, ValueError, "quantize must be 'int8' or 'int4', not 'fp8'"),
        ({"no_prefix_cache": "no"}, ValueError, "must be True or False"),
        ({"progress": "no"}, ValueError, "progress must be True or False"),
    ],
)
def test_a_wrong_keyword_is_refused_before_anything_starts(options, error, cause, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    with pytest.raises(error, match=cause):
        truedraft.LLM(**{"model": "any", **options})


def test_the_sdk_alone_says_what_to_install(monkeypatch):
    monkeypatch.setattr(_private_server, "_PACKAGE", "not_installed")
    with pytest.raises(truedraft.StartError, match=r"only its SDK .* `pip install \.`"):
        truedraft.LLM("any")


def test_a_refused_flag_is_the_cause_of_a_failed_start():
    with pytest.raises(truedraft.StartError, match=r"^Invalid value for '--threads': .* 1$"):
        truedraft.LLM("any", threads=0)


def test_the_childs_command_does_not_serve_without_a_key():
    ran = run_truedraft(_private_server.COMMAND, "--model=any", env={"TRUEDRAFT_API_KEY": ""})
    assert ran.returncode == 1 and "only bench and truedraft.LLM" in ran.stderr


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Takes the child's code. The child leaves its process id in the file that is returned."""

    def write(code):
        start = f"import os, sys\nopen({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid()))\n"
        (tmp_path / "stand_in.py").write_text(start + code)
        monkeypatch.syspath_prepend(tmp_path)
        return tmp_path / "pid"

    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(_private_server, "_PACKAGE", "stand_in")
    return write


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise ImportError('no torch')", "exited with 1 before it was ready: ImportError: no t"),
        ("os.kill(os.getpid(), 9)", "was killed by signal 9 before it was ready$"),
    ],
)
def test_a_crash_is_the_cause_of_a_failed_start(stand_in, code, cause):
    stand_in(code)
    with pytest.raises(truedraft.StartError, match=cause):
        truedraft.LLM("any")


@pytest.fixture
def child(stand_in, served):
    """A child that leads to the scripted server, after a line that it leaves unfinished."""
    ready = _private_server.ready_line(served.address, served.server.http_address)
    pid = stand_in(f"print('50%', {ready!r}, flush=True); sys.stdin.read()")
    return lambda: int(pid.read_text())


def test_a_list_of_prompts_gives_a_list_of_results(child):
    with truedraft.LLM("any") as llm:
        assert llm.generate("hi").text == llm.generate(token_ids=[1]).text == "aé!"
        good, bad = llm.generate(np.array(["hi", ""]))
        assert good.text == "aé!" and isinstance(bad, truedraft.InvalidRequestError)
    assert not psutil.pid_exists(child())
    with pytest.raises(truedraft.RequestCancelledError):
        llm.generate("hi")


def test_a_dropped_llm_stops_its_server_once_its_streams_are_gone(child):
    stream = truedraft.LLM("any").stream("hi")
    assert "".join(chunk.text for chunk in stream) == "aé!" and psutil.pid_exists(child())
    del stream
    assert not psutil.pid_exists(child())


def test_a_server_that_dies_is_logged(child, caplog):
    with truedraft.LLM("any"):
        os.kill(child(), 9)
        logged = ("truedraft", logging.ERROR, "the server was killed by signal 9")
        wait_until(lambda: logged in caplog.record_tuples)
