"""Kernel sets that this CPU may be unable to run give the same bytes as its portable one."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from truedraft_workers.ops import kernel_sets

pytestmark = pytest.mark.full

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "workers" / "csrc"
SOURCES = (
    HERE / "driver.cpp",
    CSRC / "runtime" / "barrier.cpp",
    CSRC / "runtime" / "thread_pool.cpp",
)


def require(*tools):
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")


def cmake_flags(name):
    """The flags that the extension itself is built with."""
    text = re.search(rf"set\({name} (.*)\)", (CSRC / "CMakeLists.txt").read_text())[1]
    return re.sub(r"\$\{(\w+)\}", lambda nested: " ".join(cmake_flags(nested[1])), text).split()


def build_driver(folder, compiler="g++", kernel_flags=(), link_flags=()):
    command = [compiler, "-std=c++20", *cmake_flags("EXACT_FLAGS"), "-I", CSRC]
    source, kernels = CSRC / "kernels" / "kernel_set.cpp", folder / "kernels.o"
    subprocess.run(
        [*command, *kernel_flags, "-DKERNEL_SET=under_test", "-c", source, "-o", kernels],
        check=True,
    )
    driver = folder / "driver"
    subprocess.run([*command, *link_flags, "-pthread", *SOURCES, kernels, "-o", driver], check=True)
    return driver


def hashes_from(*command, **environment):
    output = subprocess.check_output(command, env=os.environ | environment, text=True)
    return dict(line.split() for line in output.splitlines())


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    require("g++")
    hashes = hashes_from(build_driver(tmp_path_factory.mktemp("portable")))
    assert "pick" in hashes, "the driver did not reach its last op"
    return hashes


def test_avx512bf16_on_a_model_of_its_instruction(portable, tmp_path):
    if "avx512" not in kernel_sets.available():
        pytest.skip("the rest of the avx512bf16 kernel set needs a CPU with AVX-512")
    flags = [*cmake_flags("AVX512_FLAGS"), "-mavx512bf16", "-include", HERE / "dpbf16_model.h"]
    driver = build_driver(tmp_path, kernel_flags=flags)

    assert hashes_from(driver) == portable

    reordered = hashes_from(driver, DPBF16_EVEN_FIRST="1")
    changed = {name for name in portable if reordered[name] != portable[name]}
    assert changed == {name for name in portable if name.startswith("matmul/bf16/rounded/")}


def test_arm_under_an_emulator(portable, tmp_path):
    require("aarch64-linux-gnu-g++", "qemu-aarch64")
    driver = build_driver(tmp_path, "aarch64-linux-gnu-g++", link_flags=["-static"])

    assert hashes_from("qemu-aarch64", driver) == portable
