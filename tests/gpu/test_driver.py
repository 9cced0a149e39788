"""What the commands say about NVIDIA's driver, with stand-ins for it and for torch's CUDA build."""

import os
import subprocess

import pytest

from tests.support.server import run_truedraft

TORCH = """
from types import SimpleNamespace

version = SimpleNamespace(cuda="13.1", hip=None)
cuda = SimpleNamespace(is_available=lambda: False, device_count=lambda: 0)
"""
TOO_OLD = "driver is too old, since it supports CUDA 12.2 and this torch is built for CUDA 13.1"


@pytest.fixture
def with_driver(tmp_path):
    def run(number, *arguments):
        source = f"int cuDriverGetVersion(int *version) {{ *version = {number}; return 0; }}"
        compiler = ["cc", "-shared", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
        subprocess.run(compiler, input=source, text=True, check=True)
        (tmp_path / "torch.py").write_text(TORCH)
        paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        env = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": paths, "TRITON_INTERPRET": "0"}
        return run_truedraft(*arguments, env=env)

    return run


@pytest.mark.parametrize(
    ("number", "ending"),
    [
        (12020, f"{TOO_OLD}; upgrade the driver, or install a torch for CUDA 12"),
        pytest.param(13000, "torch finds none", marks=pytest.mark.full),
        pytest.param(0, "in a container ask for a GPU", marks=pytest.mark.full),
    ],
)
def test_a_server_blames_the_driver_only_if_it_is_the_cause(with_driver, number, ending):
    ports = "--grpc-port", 0, "--http-port", 0
    result = with_driver(number, "serve", "--model", "/no/such/model", "--device", "cuda", *ports)
    (line,) = result.stderr.splitlines()
    assert line.endswith(ending) and result.returncode == 1


def test_doctor_names_an_old_driver(with_driver):
    assert TOO_OLD in with_driver(12020, "doctor").stdout
