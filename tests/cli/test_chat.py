import signal
from itertools import islice

import pytest

from tests.cli.fakes import CONTEXT_CHARACTERS, SERVER
from truedraft import PrefillProgress
from truedraft_cli.interrupts import Interrupted


def interrupt_first_answer(client, number):
    chunks = client.chunks

    def cut_short(request):
        client.chunks = chunks
        yield from islice(chunks(request), 2)
        raise Interrupted(number)

    client.chunks = cut_short


def test_each_turn_carries_the_conversation(truedraft, client):
    result = truedraft("chat", *SERVER, "--system", "rules", stdin="one\n\ntwo\n")
    assert (result.status, result.stdout) == (0, "ONE\nTWO\n")
    assert [tuple(message.values()) for message in client.requests[-1]["messages"]] == [
        ("system", "rules"),
        ("user", "one"),
        ("assistant", "ONE"),
        ("user", "two"),
    ]


def test_a_full_context_forgets_the_oldest_exchange_and_says_so(truedraft, client):
    turns = ["a" * 10, "b" * 10, "c" * 10]
    result = truedraft("chat", *SERVER, "--system", "rules", stdin="\n".join(turns))
    assert result.stdout.split() == [turn.upper() for turn in turns]
    assert client.contents(client.requests[-1]) == ["rules", "b" * 10, "B" * 10, "c" * 10]
    assert result.errors == ["warning: the context is full: forgot the oldest 2 messages"]


def test_a_message_too_long_by_itself_costs_no_history(truedraft, client):
    result = truedraft("chat", *SERVER, stdin=f"one\n{'x' * (CONTEXT_CHARACTERS + 1)}\ntwo\n")
    assert (result.status, result.errors) == (1, ["error: the prompt is too long"])
    assert client.contents(client.requests[-1]) == ["one", "ONE", "two"]


def test_ctrl_c_stops_the_answer_and_keeps_what_was_shown(truedraft, client):
    interrupt_first_answer(client, signal.SIGINT)
    result = truedraft("chat", *SERVER, stdin="first\nnext\n")
    assert (result.status, result.stdout) == (0, "FI\nNEXT\n")
    assert client.contents(client.requests[-1]) == ["first", "FI", "next"]


def test_sigterm_during_an_answer_ends_the_chat(truedraft, client):
    interrupt_first_answer(client, signal.SIGTERM)
    with pytest.raises(Interrupted):
        truedraft("chat", *SERVER, stdin="first\nnext\n")


def test_a_piped_file_loses_its_byte_order_mark_and_is_never_read_as_garbage(truedraft, client):
    assert truedraft("chat", *SERVER, stdin="\ufeffone\r\n").stdout == "ONE\n"
    result = truedraft("chat", *SERVER, stdin="one\n".encode("utf-16-le").decode())
    assert (result.stdout, result.errors) == ("", ["error: standard input line 1: not UTF-8 text"])


def test_a_model_without_a_chat_template_is_refused(truedraft, client):
    client.has_chat_template = False
    result = truedraft("chat", *SERVER, stdin="hello\n")
    assert result.status == 1 and "no chat template" in result.errors[0]


def test_commands_clear_the_history_and_leave_and_other_lines_are_text(truedraft, client):
    lines = "one\n/help\n /clear\n/no_think\n/bye\nunread\n"
    result = truedraft("chat", *SERVER, "--system", "rules", stdin=lines)
    assert (result.status, result.stdout) == (0, "ONE\n/NO_THINK\n")
    assert client.contents(client.requests[-1]) == ["rules", "/no_think"]
    assert [line.split()[0] for line in result.errors[:3]] == ["/clear", "/bye", "/help"]


def test_reasoning_flags_reach_the_request(truedraft, client):
    truedraft("chat", *SERVER, "--reasoning-effort", "low", "--reasoning-budget", 0, stdin="hi")
    assert client.requests[0].items() >= {"reasoning_effort": "low", "reasoning_budget": 0}.items()


@pytest.mark.parametrize("command", [("chat",), ("generate", "-"), ("generate", "-", "--json")])
@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_sees_a_long_prefill(truedraft, client, monkeypatch, command, is_terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    client.prefills = [PrefillProgress(done_tokens=512, total_tokens=4000, cached_tokens=0)]
    result = truedraft(*command, *SERVER, stdin="hi")
    assert ("512 of 4000 tokens" in result.stderr) == is_terminal
    assert "HI" in result.stdout and "4000" not in result.stdout
