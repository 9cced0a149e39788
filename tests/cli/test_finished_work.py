"""What was finished when a command is cut short is still written."""

import signal
from contextlib import nullcontext

import pytest

from tests.cli.fakes import SERVER
from tests.cli.test_generate import objects, prompts_file
from tests.support.scripted import ScriptedReplica, answer, scripted_server
from tests.support.server import started, wait_until
from truedraft import OverloadedError
from truedraft_cli.commands import chat, parity
from truedraft_cli.interrupts import Interrupted

FINISHED, CONCURRENCY = 23, 8


@pytest.mark.parametrize(
    ("number", "as_json"), [(signal.SIGINT, True), (signal.SIGTERM, False), (signal.SIGHUP, True)]
)
def test_answers_behind_a_long_one_survive_a_signal(tmp_path, number, as_json):
    def script(request):
        return answer(request) if 0 < int(bytes(request.prompt_ids)) <= FINISHED else []

    path = prompts_file(tmp_path, *({"prompt": str(n), "id": f"q{n}"} for n in range(200)))
    trace = tmp_path / "trace.jsonl"
    flags = ["--prompts", path, "--raw", "--concurrency", CONCURRENCY, "--trace", trace]
    with (
        scripted_server(ScriptedReplica(script)) as served,
        started("generate", "--server", served.address, *flags, *["--json"] * as_json) as process,
    ):
        # By then every thread has had its last answer, and waits for one that never comes.
        for _ in range(FINISHED + CONCURRENCY):
            served.replica.next_arrival()
        process.send_signal(number)
        stdout, _ = process.communicate()

    assert process.returncode in (128 + signal.SIGINT, 128 + signal.SIGTERM)
    places = [(n + 1, f"q{n}") for n in range(1, FINISHED + 1)]
    if as_json:
        first, *others = objects(stdout)
        assert first == {"line": 1, "id": "q0", "error": "interrupted"}
        assert [(o["line"], o["id"], o["text"]) for o in others] == [(*p, "aé!") for p in places]
    else:
        assert stdout == "".join(f'==> line {n}, id "{name}" <==\naé!\n\n' for n, name in places)
    assert sorted({(each["line"], each["id"]) for each in objects(trace.read_text())}) == places


def test_answers_survive_a_failure_that_ends_the_command(truedraft, client, tmp_path, capsys):
    generate = client.generate

    def break_on_the_first(**request):
        if request["prompt"] == "a":
            wait_until(lambda: len(client.requests) == 2)
            raise MemoryError
        return generate(**request)

    client.generate = break_on_the_first
    path = prompts_file(tmp_path, *"abc")
    with pytest.raises(MemoryError):
        truedraft("generate", *SERVER, "--prompts", path, "--raw", "--concurrency", 2)
    assert capsys.readouterr().out.startswith("==> line 2 <==\nB\n\n")


def test_parity_shows_the_runs_that_it_finished(truedraft, client, monkeypatch, tmp_path, capsys):
    servers = iter([nullcontext(client)])

    def start(options):
        if (server := next(servers, None)) is None:
            raise Interrupted(signal.SIGINT)
        return server

    monkeypatch.setattr(parity, "private_client", start)
    path = prompts_file(tmp_path, {"prompt": "aa", "max_tokens": 2}, "bb", "cc")
    with pytest.raises(Interrupted):
        truedraft("parity", "--model", "m", "--prompts", path, "--concurrency", "4,8")
    stdout = capsys.readouterr().out
    assert stdout.count("8 of 8") == 2 and "are equal" not in stdout
    assert {request["max_tokens"] for request in client.requests} == {2, 32}


def test_a_chat_at_a_terminal_outlasts_a_refusal_and_a_stray_ctrl_c(truedraft, client, monkeypatch):
    typed = iter(["one", Interrupted(signal.SIGINT), "busy", "two", EOFError()])
    generate = client.generate

    def read(_):
        if isinstance(line := next(typed), BaseException):
            raise line
        return line

    def refuse_when_busy(**request):
        if client.contents(request)[-1] == "busy":
            raise OverloadedError("the queue is full")
        return generate(**request)

    client.generate = refuse_when_busy
    monkeypatch.setattr("builtins.input", read)
    monkeypatch.setattr(chat, "_at_a_terminal", lambda: True)
    assert truedraft("chat", *SERVER).errors[-1] == "error: the queue is full"
    assert client.contents(client.requests[-1]) == ["one", "ONE", "two"]
