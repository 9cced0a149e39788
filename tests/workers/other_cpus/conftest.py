import platform
import subprocess
from pathlib import Path

import pytest

from truedraft_workers.ops import kernel_sets


@pytest.fixture(scope="session")
def tile_model(tmp_path_factory):
    """The library to preload."""
    if platform.machine() != "x86_64" or "avx2" not in kernel_sets.available():
        pytest.skip("the model of AMX needs an x86-64 CPU with AVX2")
    if kernel_sets.amx_obstacle() is None:
        pytest.skip("this CPU has AMX, so test_amx.py runs on the hardware")
    library = tmp_path_factory.mktemp("tile_model") / "tile_model.so"
    flags = ["-std=c++20", "-O3", "-ffp-contract=off", "-mavx2", "-mfma", "-shared", "-fPIC"]
    source = Path(__file__).with_name("tile_model.cpp")
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    return library
