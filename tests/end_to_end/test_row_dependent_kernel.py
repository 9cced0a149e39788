"""A matmul whose results depend on the row count is caught at the start, and by `parity`."""

import re

import pytest

from tests.support.server import run_truedraft, serve

# Python runs this in every process. It waits for the import, since only ranks may load torch.
SITE_CUSTOMIZE = """
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def product(x, weight):
    Path(__file__).with_name("called").touch()
    exact = (x.double() @ weight.double().T).float()
    return exact * (1 + len(x) / 4096)


class Patcher:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "truedraft_workers.ops.cpu.ops":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            module.product = product

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, Patcher)
"""


@pytest.fixture
def env(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
    yield {"PYTHONPATH": str(tmp_path)}
    assert (tmp_path / "called").exists()


@pytest.fixture
def engine(target, drafter):
    return ("--model", target, "--draft", drafter, "--width", 6, "--matmul", "vendor")


def test_the_start_up_check_replaces_it_and_parity_passes(engine, env):
    result = run_truedraft("parity", *engine, "--max-tokens", 8, env=env)
    assert result.returncode == 0, result.stderr
    assert re.search(r"^warning: .*vendor.*rows beside it", result.stderr, re.MULTILINE)


@pytest.mark.full
def test_when_it_is_allowed_everything_says_inexact(engine, env):
    with serve(*engine, "--allow-inexact", env=env) as server, server.client() as client:
        assert (client.info().exact, client.info().matmul) == (False, "vendor")
        assert server.metric("truedraft_inexact") == 1
        assert client.generate("Hi", max_tokens=2).exact is False
        assert list(client.stream("Hi", max_tokens=2))[-1].completion.exact is False
        assert any(line.startswith("warning: ") and "vendor" in line for line in server.log)


@pytest.mark.full
def test_when_it_is_allowed_parity_shows_the_first_difference(engine, env):
    grid = ("--max-tokens", 8, "--concurrency", 1)
    result = run_truedraft("parity", *engine, "--allow-inexact", *grid, env=env)
    assert result.returncode == 1 and "parity failed" in result.stderr.splitlines()[-1]
    where, *sides = result.stdout.splitlines()[-3:]
    assert re.fullmatch(r"First difference: built-in prompt 1, position \d", where)
    pattern = r"  (.+?), .*: token \d+, top logits (\S+) \(id \d+\) and (\S+) .*margin (\S+),.*"
    plain, drafted = (re.fullmatch(pattern, side).groups() for side in sides)
    assert (plain[0], drafted[0]) == ("plain", "width 6") and plain[1:] != drafted[1:]
