"""`generate`, `chat`, `demo` and `parity`, as a user runs them."""

import json
import re
import signal
import socket

import pytest

from tests.support.server import run_truedraft, started, wait_until


def user(text):
    return {"role": "user", "content": text}


def printed(text):
    """What a pipe in text mode makes of a random model's carriage returns."""
    return re.sub(r"\r\n?", "\n", text)


@pytest.mark.full
def test_generate_with_a_private_server_equals_a_running_one(client, target, tmp_path):
    contents = ["first", "x" * 300, "third"]
    prompts, trace = tmp_path / "prompts.txt", tmp_path / "trace.jsonl"
    prompts.write_text("\n".join(contents))
    result = run_truedraft(
        *("generate", "--model", target, "--context-length", 128, "--prompts", prompts),
        *("--draft", "none"),
        *("--max-tokens", 12, "--temperature", 0.7, "--seed", 11, "--ignore-eos"),
        *("--concurrency", 3, "--json", "--trace", trace),
    )
    first, refused, third = map(json.loads, result.stdout.splitlines())
    assert result.returncode == 1 and "too long" in refused["error"]
    loading, error = result.stderr.splitlines()
    assert loading.startswith("Loading") and error.startswith(f"error: {prompts} line 2: ")

    positions = [json.loads(line) for line in trace.read_text().splitlines()]
    settings = {"max_tokens": 12, "temperature": 0.7, "seed": 11, "ignore_eos": True, "trace": True}
    for index, record in ((0, first), (2, third)):
        expected = client.generate(messages=[user(contents[index])], **settings)
        assert (record["text"], record["logits_digest"]) == (expected.text, expected.logits_digest)
        assert record["spec_num_proposed_drafts"] == 0
        assert [(p["token_id"], p["margin"]) for p in positions if p["prompt_index"] == index] == [
            (entry.token_id, entry.margin) for entry in expected.trace
        ]


def test_generate_streams_just_the_text(server, client):
    result = run_truedraft(
        "generate", "--server", server.grpc_address, "--raw", "--max-tokens", 20, "Hello"
    )
    expected = client.generate("Hello", max_tokens=20).text + "\n"
    assert (result.returncode, result.stdout, result.stderr) == (0, printed(expected), "")


def test_a_reader_that_leaves_ends_generate_quietly(server):
    with started("generate", "--server", server.grpc_address, "--ignore-eos", "Hi") as process:
        assert process.stdout.read(1)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 128 + signal.SIGPIPE)


def test_ctrl_c_cancels_every_prompt_in_flight(server, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("one\ntwo\nthree\n")
    batch = ("--prompts", prompts, "--concurrency", 2, "--ignore-eos")
    with started("generate", "--server", server.grpc_address, *batch) as process:
        wait_until(lambda: server.metric("truedraft_running_requests") == 2)
        process.send_signal(signal.SIGINT)
        assert (process.communicate(), process.returncode) == (("", ""), 130)
    wait_until(lambda: server.metric("truedraft_running_requests") == 0)


@pytest.mark.parametrize("command", [("generate", "Hello"), ("chat",)])
def test_an_unreachable_server_is_one_line(command):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        result = run_truedraft(*command, "--server", address)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "") and address in line


def test_tls_to_a_server_without_it_is_one_line(server):
    result = run_truedraft("generate", "--server", server.grpc_address, "--tls", "Hello")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "handshake failed" in line


def test_chat_keeps_its_history_past_a_message_that_is_too_long(server, client):
    result = run_truedraft(
        *("chat", "--server", server.grpc_address, "--max-tokens", 10),
        stdin=f"one\n{'x' * 2**16}\ntwo\n",
    )
    first = client.generate(messages=[user("one")], max_tokens=10).text
    history = [user("one"), {"role": "assistant", "content": first}, user("two")]
    second = client.generate(messages=history, max_tokens=10).text
    assert (result.returncode, result.stdout) == (1, printed(f"{first}\n{second}\n"))
    assert result.stderr.count("error: the prompt is too long") == 1


@pytest.mark.full
def test_the_demo_marks_drafts_and_finds_equal_digests(client, target, drafter):
    engine = ("--model", target, "--draft", drafter, "--width", 6)
    result = run_truedraft("demo", *engine, "--max-tokens", 40, "Hi")
    assert result.returncode == 0, result.stderr
    expected = client.generate(messages=[user("Hi")], max_tokens=40, trace=True)
    marked, plain = result.stdout.split("«like this»:\n\n")[1].split("\nWithout a drafter:\n\n")
    assert "«" in marked and re.sub("[«»]", "", marked) == printed(expected.text + "\n")
    assert plain.startswith(printed(expected.text)) and plain.count("tokens/s") == 2
    assert plain.count(expected.logits_digest) == 2 and "The digests are equal" in plain
    assert f"Kernel set: {client.info().kernel_set}\n" in result.stdout


@pytest.mark.full
def test_parity_passes_over_widths_ranks_and_concurrency(target, drafter):
    grid = ("--width", "1,6", "--tp", "2", "--concurrency", "5")
    result = run_truedraft("parity", "--model", target, "--draft", drafter, *grid)
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines() if line.rstrip().endswith("5 of 5")]
    assert [row[:4] for row in rows] == [
        [width, tp, "5", temperature]
        for width, tp in (("plain", "1"), ("plain", "2"), ("1", "2"), ("6", "2"))
        for temperature in ("0", "0.8")
    ]
    assert all((float(row[4]) > 1) == (row[0] != "plain") for row in rows)
