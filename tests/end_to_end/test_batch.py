"""A long batch on a private server, killed again and again."""

import json
import signal

import psutil
import pytest

from tests.support.nodes import living
from tests.support.server import PATIENCE_SECONDS, started, wait_until

COUNT = 2000
# Keeping the requests would take nine times this.
MOST_GROWTH_BYTES = 8 * 2**20


def request(number):
    """Half are sampled without a seed, and all share a prefix. The server drops the padding."""
    messages = [{"role": "user", "content": f"The same opening for all, and then {number}"}]
    body = {"messages": messages, "max_tokens": 1 + number % 4, "temperature": number % 2}
    body["metadata"] = {"padding": "x" * 50_000}
    return {
        "custom_id": f"q{number}",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": body,
    }


def wait_for_results(process, path, count):
    def written():
        assert process.poll() is None, process.stderr.read()
        return path.exists() and path.read_bytes().count(b"\n") >= count

    wait_until(written)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_three_kills_change_no_byte_and_memory_stays_flat(target, drafter, tmp_path):
    source, calm, killed = (tmp_path / name for name in ("in.jsonl", "calm.jsonl", "killed.jsonl"))
    with source.open("w") as file:
        for number in range(COUNT):
            print("{broken" if number == 7 else json.dumps(request(number)), file=file)
    command = ("batch", source, "--model", target, "--context-length", 256)

    with started(*command, "--output", calm, "--concurrency", 16) as process:
        sizes = []
        for count in (COUNT // 5, COUNT - 100):
            wait_for_results(process, calm, count)
            sizes.append(psutil.Process(process.pid).memory_info().rss)
        assert process.wait(PATIENCE_SECONDS) == 1
    print("resident MiB:", *(round(size / 2**20, 1) for size in sizes))
    assert sizes[1] - sizes[0] < MOST_GROWTH_BYTES

    drafted = (*command, "--output", killed, "--draft", drafter)
    for count in (100, 700, 1500):
        with started(*drafted) as process:
            wait_for_results(process, killed, count)
            children = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            assert process.wait() == -signal.SIGKILL
            wait_until(lambda children=children: not living(children))
        assert count <= killed.read_bytes().count(b"\n") < COUNT
    with started(*drafted) as process:
        assert f"all {COUNT} results, 1 of them errors" in process.communicate()[1]

    assert killed.read_bytes() == calm.read_bytes()
    results = [json.loads(line) for line in calm.read_text().splitlines()]
    assert results.pop(7)["error"]["code"] == "invalid_line"
    assert [each["custom_id"] for each in results] == [f"q{n}" for n in range(COUNT) if n != 7]
    assert {each["response"]["status_code"] for each in results} == {200}
