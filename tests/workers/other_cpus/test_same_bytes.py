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
ARM_COMPILER = "aarch64-linux-gnu-g++"
SOURCES = (
    HERE / "driver.cpp",
    CSRC / "runtime" / "barrier.cpp",
    CSRC / "runtime" / "thread_pool.cpp",
)


def require(*tools):
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed: see `make arm-tools`")


def cmake_flags(name):
    """The flags that the extension itself is built with."""
    text = re.search(rf"set\({name} (.*)\)", (CSRC / "CMakeLists.txt").read_text())[1]
    return re.sub(r"\$\{(\w+)\}", lambda nested: " ".join(cmake_flags(nested[1])), text).split()


def compile_with(compiler, *arguments):
    command = [compiler, "-std=c++20", *cmake_flags("EXACT_FLAGS"), "-I", CSRC, *arguments]
    subprocess.run(command, check=True)


def build_driver(folder, compiler="g++", kernel_flags=(), link_flags=()):
    kernels, driver = folder / "kernels.o", folder / "driver"
    source = CSRC / "kernels" / "kernel_set.cpp"
    compile_with(compiler, *kernel_flags, "-DKERNEL_SET=compiled", "-c", source, "-o", kernels)
    compile_with(compiler, *link_flags, "-pthread", *SOURCES, kernels, "-o", driver)
    return driver


def hashes_from(*command, **environment):
    output = subprocess.check_output(command, env=os.environ | environment, text=True)
    return dict(line.split() for line in output.splitlines())


@pytest.fixture(scope="module")
def portable_driver(tmp_path_factory):
    require("g++")
    return build_driver(tmp_path_factory.mktemp("portable"))


@pytest.fixture(scope="module")
def portable(portable_driver):
    hashes = hashes_from(portable_driver)
    assert "pick" in hashes, "the driver did not reach its last op"
    return hashes


def changed_from(portable, hashes):
    return {name for name in portable if hashes[name] != portable[name]}


def in_bf16(portable):
    return {name for name in portable if name.startswith("matmul/bf16/rounded/")}


def test_avx512bf16_on_a_model_of_its_instruction(portable, tmp_path):
    if "avx512" not in kernel_sets.available():
        pytest.skip("the rest of the avx512bf16 kernel set needs a CPU with AVX-512")
    flags = [*cmake_flags("AVX512_FLAGS"), "-mavx512bf16", "-include", HERE / "dpbf16_model.h"]
    driver = build_driver(tmp_path, kernel_flags=flags)

    assert hashes_from(driver) == portable

    reordered = hashes_from(driver, DPBF16_EVEN_FIRST="1")
    assert changed_from(portable, reordered) == in_bf16(portable)


def test_amx_on_a_model_of_its_tiles_without_avx512(
    portable, portable_driver, tile_model, tmp_path
):
    sources = (CSRC / "kernels" / "amx_set.cpp", CSRC / "runtime" / "tile_permission.cpp")
    flags = [*cmake_flags("TILE_FLAGS"), "-DON_TILES"]
    kernels, driver = portable_driver.with_name("kernels.o"), tmp_path / "driver"
    compile_with("g++", *flags, "-pthread", *SOURCES, *sources, kernels, "-o", driver)

    hashes = hashes_from(driver, LD_PRELOAD=str(tile_model))

    assert changed_from(portable, hashes) == in_bf16(portable)
    (_,) = {value for name, value in hashes.items() if "/last_row/" in name}


@pytest.mark.parametrize("kernel_set", ["portable", "neon"])
def test_arm_under_an_emulator(portable, tmp_path, kernel_set):
    require(ARM_COMPILER, "qemu-aarch64")
    flags = cmake_flags("NEON_FLAGS") if kernel_set == "neon" else ()
    for source in ("kernel_sets.cpp", "runtime/tile_permission.cpp"):
        compile_with(ARM_COMPILER, "-fsyntax-only", CSRC / source)
    driver = build_driver(tmp_path, ARM_COMPILER, flags, link_flags=["-static"])

    assert hashes_from("qemu-aarch64", "-cpu", "neoverse-n1", driver) == portable

    assembly = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", tmp_path / "kernels.o"])
    assert (b"sdot" in assembly) == (kernel_set == "neon")
