"""FP8 weights on AMX tiles. Without the hardware, `test_amx_model.py` runs this file on a model."""

import pytest
import torch

from tests.workers.ops.harness import assert_close, make_ops, normal, same_bytes
from tests.workers.ops.test_tiling import product, random_matrix
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.kernel_sets import AMX, PORTABLE
from truedraft_workers.quantization.codecs import QuantizedRows
from truedraft_workers.quantization.formats import FORMATS
from truedraft_workers.quantization.packed import PackedMatrix
from truedraft_workers.worker import warmup

pytestmark = pytest.mark.skipif(
    kernel_sets.amx_obstacle() is not None, reason=str(kernel_sets.amx_obstacle())
)

NAMES = ("fp8", "fp8_channel")
DEPTH = 600
X = normal(40, DEPTH, seed=0)
CODES = (normal(64, DEPTH, seed=1) * 50).to(torch.float8_e4m3fn)


def matrix_of(name, codes, scales, block, skipped=0):
    form, rows = FORMATS[name], QuantizedRows(codes.view(torch.uint8), scales, block, skipped)
    return PackedMatrix(form.codec.pack(rows).contiguous(), None, codes.shape[1], form)


@pytest.mark.parametrize(
    ("name", "block"),
    [("fp8", (32, 128)), ("fp8", (32, 32)), ("fp8", (32, 192)), ("fp8_channel", (1, DEPTH))],
)
def test_a_product_matches_float64(name, block):
    outputs, inputs = block
    scales = normal(len(CODES) // outputs, -(-DEPTH // inputs), seed=2).exp()
    each = scales.repeat_interleave(outputs, 0).repeat_interleave(inputs, 1)[:, :DEPTH]

    y = product(make_ops(AMX), X, matrix_of(name, CODES, scales, block), len(CODES))

    assert_close(y, X.bfloat16().double() @ (CODES.double() * each).T, 1e-6)


@pytest.mark.parametrize(("name", "block"), [("fp8", (32, 32)), ("fp8_channel", (1, 32))])
def test_every_code_is_exact(name, block):
    codes = torch.arange(1024).remainder(256).view(32, 32).to(torch.uint8)
    codes = codes.masked_fill(codes & 0x7F == 0x7F, 0).view(torch.float8_e4m3fn)
    matrix = matrix_of(name, codes, torch.ones(32 // block[0], 1), block)

    assert torch.equal(product(make_ops(AMX), torch.eye(32), matrix, 32), codes.float().T)


def test_a_column_has_the_same_bytes_beside_any_others():
    """Only the second row of scales changes within a group, and the shard's panel has both."""
    scales, ops = normal(2, 19, seed=2).exp(), make_ops(AMX)
    scales[0] = 0.3
    whole = product(ops, X, matrix_of("fp8", CODES, scales, (32, 32)), 64)

    shard = product(ops, X, matrix_of("fp8", CODES[10:42], scales, (32, 32), skipped=10), 32)

    assert same_bytes(shard, whole[:, 10:42].contiguous())


@pytest.mark.parametrize("name", NAMES)
def test_a_row_has_the_same_bytes_among_any_rows(name):
    matrix, x = random_matrix(name, 2, 2300), normal(7, 2300, seed=3)
    expected = product(make_ops(AMX), x, matrix, 60)

    for threads, count in ((1, 1), (1, 16), (1, 17), (3, 67), (1, 131)):
        rows = torch.arange(count) * 3 % 7
        assert same_bytes(product(make_ops(AMX, threads), x[rows], matrix, 60), expected[rows])


@pytest.mark.parametrize("name", NAMES)
def test_float32_keeps_the_bytes_of_class_fma(name):
    ours, portable = (make_ops(kernel_set, dtype="float32") for kernel_set in (AMX, PORTABLE))
    matrix = random_matrix(name, 2, DEPTH)

    assert same_bytes(product(ours, X, matrix, 60), product(portable, X, matrix, 60))


def test_the_start_up_check_accepts_the_tiles():
    assert warmup._matches_portable(make_ops(AMX), [random_matrix(name, 1, 300) for name in NAMES])
