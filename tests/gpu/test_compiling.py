"""The kernels compile without a GPU, through the same launches that a GPU gets."""

import re

import pytest

from tests.gpu import kernel_work as work
from tests.support.grid import sampled

# GPUs of capability 8.6 and 8.9 run the code of sm_80, and have less than its 163 KiB.
SHARED_KIB = {"sm_80": 99, "sm_90": 227, "gfx942": 64}
USUAL = ["matmul, q4_k by int8", "matmul, bf16 by bf16", "attention, heads of 128, bf16"]
OPS = sorted({name.partition(",")[0] for name in work.BY_NAME})


def assert_sound(target, compiled):
    for each in compiled:
        assert each.shared_bytes <= SHARED_KIB[target] * 1024, each.name
        assert not re.search("tt.atomic|extern_elementwise", each.source), each.name
        assert not re.search('inline_asm(?! "griddepcontrol)', each.source), each.name
        assert "griddepcontrol" not in each.assembly or target == "sm_90", each.name
        # Triton can take the wrong threads for a reduction over axes that a reshape has joined.
        assert not re.search(r"^ *\}\) : \(tensor<[^>]*#linear", each.layouts, re.M), each.name
        assert not re.search(r"\btf32\b|_xf32\b", each.assembly), each.name


@pytest.mark.parametrize("target", sampled(work.TARGETS, "sm_80"))
def test_every_kernel_compiles(compiler, target):
    names = set(compiler(work.kernel_names))
    first_of_ops = [next(n for n in work.BY_NAME if n.partition(",")[0] == op) for op in OPS]
    compiled = compiler(work.compile_checks, target, USUAL + first_of_ops, names)
    assert {each.name for each in compiled} == names
    assert_sound(target, compiled)
    (product,) = (each.assembly for each in compiled if each.name == "dense_matmul")
    assert re.search("v_mfma" if target == "gfx942" else r"cp\.async.*mma[._]a?sync", product, re.S)


@pytest.mark.parametrize("target", sampled(work.TARGETS, "sm_80"))
def test_half_blocks_of_codes_are_multiplied_as_integers_by_the_matrix_units(compiler, target):
    (product,) = compiler(work.compile_checks, target, ["matmul, q2_k by int8"], ["matmul"])
    assert_sound(target, [product])
    integer_dot = r"v_mfma_i32\w+_i8" if target == "gfx942" else r"mma\.sync\S+\.s32\.s8\.s8"
    assert re.search(integer_dot, product.assembly)


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("target", work.TARGETS)
def test_every_variant_of_every_kernel_compiles(compiler, target):
    compiled = compiler(work.compile_checks, target, [*work.BY_NAME])
    assert sorted({each.name for each in compiled}) == compiler(work.kernel_names)
    assert_sound(target, compiled)


def test_the_code_does_not_depend_on_strides_or_offsets_which_change_with_tp(compiler):
    first, *others = compiler(work.binaries_of_norms, [(0, 32), (1, 48), (16, 49)])
    assert others == [first, first]
