"""The installed AMX kernels on `tile_model.cpp`, and what a server does without usable tiles."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import serve
from tests.support.tiny import save_tiny
from truedraft_workers.ops import kernel_sets

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
START_A_RANK = """
import dataclasses, json, sys
from tests.support.decoding import LIMITS
from tests.support.ranks import LocalRanks
from truedraft_workers.loader.checkpoint import open_checkpoint
with LocalRanks(open_checkpoint(sys.argv[1]), None, LIMITS, isa="amx") as ranks:
    print(json.dumps(dataclasses.asdict(ranks.info), default=str))
"""


@pytest.fixture(scope="module")
def on_the_model(tile_model):
    if "avx512vnni" not in Path("/proc/cpuinfo").read_text().replace("_", "").split():
        pytest.skip("the rest of the amx kernel set needs a CPU with AVX-512 VNNI")

    def run(*arguments, mode=""):
        environment = os.environ | {"LD_PRELOAD": str(tile_model), "TILE_MODEL": mode}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_kernels_pass_their_tests(on_the_model, request):
    whole = ["--full"] if request.config.getoption("--full") else []
    files = [path for path in sorted(HERE.glob("test_amx*.py")) if path != Path(__file__)]
    summary = on_the_model("-m", "pytest", "-q", *files, *whole).splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary


@pytest.mark.full
@pytest.mark.parametrize(
    ("mode", "reason"),
    [
        ("refuse", "Linux refused permission for its tiles (Operation not permitted)"),
        ("garble", "the amx kernel set failed the start-up check"),
        ("by_height", "the amx kernel set failed the start-up check"),
    ],
)
def test_a_rank_falls_back_on_class_fma_and_says_why(on_the_model, tmp_path, mode, reason):
    info = json.loads(on_the_model("-c", START_A_RANK, save_tiny(tmp_path), mode=mode))
    (warning,) = info["warnings"]
    assert reason in warning
    assert (info["kernel_set"], info["numerics_class"]) == (kernel_sets.available()[0], "fma")


@pytest.mark.full
@pytest.mark.usefixtures("on_the_model")
def test_a_server_says_that_the_tiles_have_not_run_on_hardware(tile_model, tmp_path):
    flags = ("--model", save_tiny(tmp_path), "--numerics", "amx", "--width", 3)
    with serve(*flags, env={"LD_PRELOAD": str(tile_model)}) as server, server.client() as client:
        answer = client.generate("Hello", max_tokens=4)
        assert client.info().numerics_class == "amx"
    assert answer.system_fingerprint.startswith("amx-")
    assert sum("only on a software model" in line for line in server.log) == 1
