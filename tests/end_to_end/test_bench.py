"""`bench`, with real servers."""

import json

import psutil
import pytest

from tests.support.processes import is_gone
from tests.support.server import run_truedraft, started, wait_until


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "words.txt"
    path.write_text(f"first\n{'x' * 300}\nthird")
    return path


@pytest.mark.full
def test_own_servers_and_a_running_one_take_turns(server, target, drafter, prompts, tmp_path):
    saved = tmp_path / "run.json"
    result = run_truedraft(
        *("bench", "--model", target, "--draft", drafter, "--width", 3, "--context-length", 512),
        *("--server", f"running={server.grpc_address}"),
        *("--metrics", f"http://{server.http_address}"),
        *("--prompts", prompts, "--max-tokens", 24, "--ignore-eos", "--temperature", 0.7),
        *("--concurrency", "1,3", "--json", saved),
        env={"TRUEDRAFT_API_KEY": "for-another-server"},
    )
    assert result.returncode == 0, result.stderr
    document = json.loads(saved.read_text())
    infos = {each["name"]: each["info"] for each in document["configurations"]}
    assert list(infos) == ["plain", "speculative", "running"]
    assert (infos["plain"]["drafter_kind"], infos["speculative"]["width"]) == ("none", 3)
    assert document["command"].startswith("truedraft bench --model")
    assert [section["concurrency"] for section in document["sections"]] == [1, 3]
    for section in document["sections"]:
        runs = [run for turn in section["turns"] for run in turn.values()]
        assert {sample["cached_tokens"] for run in runs for sample in run["samples"]} == {0}
        plain, *drafted = section["summary"].values()
        assert (plain["rounds"]["count"], plain["rounds"]["tokens_per_round"]) == (3 * 23, 1)
        for summary in drafted:
            assert summary["equal"] == {"count": 3, "total": 3}
            assert summary["rounds"]["tokens_per_round"] > 1
            assert summary["rounds"]["phases"]["draft_seconds"] > 0
    assert "Unexplained" in result.stdout and "speculative, of proposed" in result.stdout


def test_a_server_that_cannot_start_is_one_line(prompts, tmp_path):
    result = run_truedraft("bench", "--model", tmp_path, "--draft", "none", "--prompts", prompts)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("error: plain: ") and "config.json" in line


@pytest.mark.full
@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_its_servers_end_with_it(target, prompts, tmp_path, ending):
    saved = tmp_path / "run.json"
    engine = ("--model", target, "--draft", "none", "--context-length", 512)
    with started("bench", *engine, "--prompts", prompts, "--repeats", 9999, "--json", saved) as run:
        assert any("turn 1 of" in line for line in run.stderr)
        family = psutil.Process(run.pid).children(recursive=True)
        getattr(run, ending)()
        run.communicate()
        assert family and wait_until(lambda: all(map(is_gone, family)))
    if ending == "terminate":
        assert run.returncode == 143 and json.loads(saved.read_text())["sections"][0]["turns"]
