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


def without_vnni(instruction):
    """`vpdpbusd` or `vpdpwssd` in AVX2, with a scratch register saved below the red zone."""
    kind, x, codes, total = instruction.groups()
    scratch = next(name for n in range(4) if (name := f"%ymm{n}") not in instruction.groups())
    if kind == "wssd":
        return (
            f"vmovdqu {scratch}, -160(%rsp); vpmaddwd {x}, {codes}, {scratch}; "
            f"vpaddd {scratch}, {total}, {total}; vmovdqu -160(%rsp), {scratch}"
        )
    steps = [
        f"vpand {mask}(%rip), {codes}, {scratch}; vpmaddubsw {x}, {scratch}, {scratch}; "
        f"vpmaddwd ones(%rip), {scratch}, {scratch}"
        for mask in ("even", "odd")
    ]
    return (
        f"vmovdqu {scratch}, -160(%rsp); {steps[0]}; vmovdqu {scratch}, -192(%rsp); {steps[1]}; "
        f"vpaddd {scratch}, {total}, {total}; vpaddd -192(%rsp), {total}, {total}; "
        f"vmovdqu -160(%rsp), {scratch}"
    )


@pytest.mark.parametrize("flags", ["AVXVNNI_FLAGS", "AVX512BW_FLAGS"])
def test_other_integer_products(portable, portable_driver, tmp_path, flags):
    """Where the CPU lacks AVX-VNNI, its two instructions are replaced in the compiler's output."""
    needed = "avx512" if flags == "AVX512BW_FLAGS" else "avx2"
    if needed not in kernel_sets.available():
        pytest.skip(f"this needs a CPU with {needed}")
    assembly, driver = tmp_path / "integers.s", tmp_path / "driver"
    source = CSRC / "kernels" / "integer_set.cpp"
    compile_with(
        "g++", *cmake_flags(flags), "-DKERNEL_SET=with_integers", "-S", source, "-o", assembly
    )
    text = assembly.read_text()
    assert ("vpdpbusd" in text) == (flags == "AVXVNNI_FLAGS")
    if "avxvnni" not in kernel_sets.available():
        text = re.sub(r"\{vex\} vpdp(busd|wssd) (\S+), (\S+), (\S+)", without_vnni, text)
        words = {"even": 0x00FF, "odd": 0xFF00, "ones": 1}
        data = "".join(f"{name}: .fill 16, 2, {word}\n" for name, word in words.items())
        assembly.write_text(f"{text}.section .rodata\n{data}")
    kernels = portable_driver.with_name("kernels.o")
    compile_with("g++", "-DWITH_INTEGERS", "-pthread", *SOURCES, assembly, kernels, "-o", driver)

    assert hashes_from(driver) == portable


def test_amx_on_a_model_of_its_tiles_without_avx512(
    portable, portable_driver, tile_model, tmp_path
):
    sources = (CSRC / "kernels" / "amx_set.cpp", CSRC / "runtime" / "tile_permission.cpp")
    flags = [*cmake_flags("TILE_FLAGS"), "-DON_TILES"]
    kernels, driver = portable_driver.with_name("kernels.o"), tmp_path / "driver"
    compile_with("g++", *flags, "-pthread", *SOURCES, *sources, kernels, "-o", driver)

    hashes = hashes_from(driver, LD_PRELOAD=str(tile_model))

    # Tiles take no chosen groups, and no head that is padded to an odd multiple of 16.
    attention = re.compile(r"(attention|window|sinks)/by_\w+/bf16/22")
    on_tiles = in_bf16(portable) | set(filter(attention.fullmatch, portable))
    assert changed_from(portable, hashes) == on_tiles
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
