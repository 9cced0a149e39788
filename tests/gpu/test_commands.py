"""The commands, in a Python that cannot import Ray."""

import json
import os

import pytest
import torch

from tests.gpu.conftest import ON_GPUS
from tests.support.server import run_truedraft, serve

EQUAL = "All token ids and logit digests are equal"
INTERPRETED = {"TRITON_INTERPRET": "1"}


@pytest.fixture
def without_ray(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError('there is no Ray')")
    paths = filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture
def parity(pair, tmp_path, without_ray):
    (prompts := tmp_path / "prompts.txt").write_text("Hi\n")
    engine = "--model", pair[0], "--draft", pair[1], "--context-length", 272, "--raw"

    def run(*arguments, **variables):
        arguments = *engine, "--prompts", prompts, "--max-running-requests", 2, *arguments
        return run_truedraft("parity", "--in-process", *arguments, env=without_ray | variables)

    return run


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_one_line_before_any_download():
    result = run_truedraft("generate", "--model", "/no/such/model", "--device", "cuda", "Hello")
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: --device cuda needs a GPU, and torch finds none")
    assert (result.returncode, result.stdout) == (1, "")


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.full)])
def test_parity_holds_in_process_on_cpus(parity, tp):
    result = parity("--width", 3, "--tp", tp, "--max-tokens", 8, "--regex", "[a-f]+")
    assert result.returncode == 0 and EQUAL in result.stdout, result.stderr


@pytest.mark.full
def test_parity_in_process_refuses_the_options_of_a_cluster(parity):
    (line,) = parity("--step-timeout", 5).stderr.splitlines()
    assert line.startswith("error: --in-process") and "--step-timeout" in line


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_parity_holds_on_two_interpreters_that_gather_over_gloo(parity):
    few = "--max-tokens", 3, "--concurrency", 1, "--temperature", 0
    result = parity("--device", "cuda", "--width", 2, "--tp", 2, *few, **INTERPRETED)
    assert result.returncode == 0 and EQUAL in result.stdout, result.stderr


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_a_server_on_ray_says_that_the_interpreter_is_no_gpu(pair):
    pytest.importorskip("ray")
    engine = "--model", pair[0], "--draft", "none", "--device", "cuda", "--context-length", 272
    result = run_truedraft(
        "generate", *engine, "--raw", "--json", "--max-tokens", 2, "Hi", env=INTERPRETED
    )
    assert "warning: TRITON_INTERPRET is set, so no GPU is used" in result.stderr
    assert len(json.loads(result.stdout)["token_ids"]) == 2


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("tp", [1, 2])
def test_parity_holds_on_gpus(gpu, parity, tp):
    if gpu(torch.cuda.device_count) < tp:
        pytest.skip("NCCL needs two GPUs")
    result = parity("--device", "cuda", "--width", "3,auto", "--tp", tp, **ON_GPUS)
    assert result.returncode == 0 and EQUAL in result.stdout, result.stderr


@pytest.mark.timeout(1800)
def test_a_server_on_ray_answers_on_a_gpu(gpu, pair):
    pytest.importorskip("ray")
    engine = "--model", pair[0], "--draft", pair[1], "--context-length", 272, "--device", "cuda"
    with serve(*engine, env=ON_GPUS) as server, server.client() as client:
        answer = client.generate("Hi", max_tokens=8, ignore_eos=True)
    assert len(answer.token_ids) == 8 and not answer.system_fingerprint.startswith("fma-")
