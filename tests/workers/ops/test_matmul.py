import math
from fractions import Fraction

import pytest
import torch
from torch.nn.functional import silu

from tests.workers.ops.harness import (
    WEIGHT_FORMATS,
    assert_close,
    integers,
    make_ops,
    matmul,
    normal,
    same_bytes,
    swiglu,
)
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.cpu.ops import VendorOps

NUMERICS = [("auto", format) for format in WEIGHT_FORMATS] + [("float32", torch.bfloat16)]
# Rows, outputs and depth: around the edges of tiles, bands, panels, blocks and pieces.
SHAPES = [(1, 1, 1), (2, 32, 32), (5, 31, 33), (13, 33, 7), (3, 300, 1100), (250, 290, 530)]


def as_multiplied(x, dtype, format):
    """Activations are rounded only on their way to bf16 weights."""
    return (x.bfloat16() if (dtype, format) == ("auto", torch.bfloat16) else x).double()


@pytest.mark.parametrize(("rows", "outputs", "depth"), SHAPES)
@pytest.mark.parametrize(("dtype", "format"), NUMERICS, ids=str)
def test_every_epilogue_matches_float64(dtype, format, rows, outputs, depth):
    ops = make_ops(dtype=dtype)
    x, onto = normal(rows, depth, seed=0), normal(rows, outputs, seed=1)
    gate, up = (normal(2, outputs, depth, seed=2) / depth**0.5).to(format)
    gate_bias, up_bias = normal(2, outputs, seed=3)
    g, u = (as_multiplied(x, dtype, format) @ weight.double().T for weight in (gate, up))

    assert_close(matmul(ops, x, gate), g, 5e-6)
    assert_close(matmul(ops, x, gate, gate_bias), g + gate_bias, 5e-6)
    assert_close(matmul(ops, x, gate, gate_bias, onto=onto), g + gate_bias + onto, 5e-6)
    assert_close(swiglu(ops, x, gate, up), silu(g) * u, 5e-6)
    assert_close(
        swiglu(ops, x, gate, up, gate_bias, up_bias), silu(g + gate_bias) * (u + up_bias), 5e-6
    )


def fma_chain(x, weights, order):
    """Each step is exact, then rounded once to 24 bits, ties to even."""
    total = Fraction(0)
    for k in order:
        total += Fraction(x[k]) * Fraction(weights[k])
        step = Fraction(2) ** (math.frexp(total)[1] - 24)
        total = round(total / step) * step
    return float(total)


@pytest.mark.parametrize(("dtype", "format"), NUMERICS, ids=str)
def test_an_output_is_one_chain_of_fmas_with_the_odd_element_first(dtype, format):
    depth = 550
    x = normal(1, depth, seed=0) * (2 * normal(1, depth, seed=1)).exp()
    weight = normal(6, depth, seed=2).to(format)
    row = as_multiplied(x, dtype, format)[0].tolist()

    def chains(order):
        return [fma_chain(row, weights, order) for weights in weight.tolist()]

    odd_first = chains([k ^ 1 for k in range(depth)])
    assert odd_first != chains(range(depth)), "these inputs do not show the order"
    for kernel_set in kernel_sets.available():
        assert matmul(make_ops(kernel_set, dtype=dtype), x, weight)[0].tolist() == odd_first


@pytest.mark.parametrize("kernel_set", kernel_sets.available())
def test_activations_round_to_the_nearest_bf16_and_ties_to_even(kernel_set):
    steps = torch.tensor([0.49, 0.5, 0.51, 1.5, 2.5, 127.5])
    x = torch.stack([1 + steps / 128, -1 - steps / 128])
    identity = torch.eye(len(steps), dtype=torch.bfloat16)

    assert same_bytes(matmul(make_ops(kernel_set), x, identity), x.bfloat16().float())


@pytest.mark.parametrize("kernel_set", kernel_sets.available())
def test_every_fp16_weight_is_used_as_stored(kernel_set):
    weight = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)[:, None]

    product = matmul(make_ops(kernel_set), torch.ones(1, 1), weight)

    torch.testing.assert_close(product, weight.float().T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kernel_set", kernel_sets.available())
def test_every_thread_flushes_denormals_and_the_caller_gets_its_mode_back(kernel_set):
    x = torch.tensor([[2.0**-130, 0], [0, 2.0**-100], [0, 2.0**-90]])
    weight = torch.tensor([[2.0**100, 2.0**-30]]).repeat(96, 1).bfloat16()

    product = matmul(make_ops(kernel_set, threads=3), x, weight)

    assert product.tolist() == [[0.0] * 96, [0.0] * 96, [2.0**-120] * 96]
    assert math.ulp(0.0) * len(product) > 0


def test_swiglu_holds_its_precision_over_the_whole_range(ops):
    gates = torch.cat([torch.linspace(-80, 80, 997), torch.tensor([-1e4, -100, 0, 100, 1e30])])

    y = swiglu(ops, torch.ones(1, 1), gates[:, None], torch.ones(len(gates), 1))

    torch.testing.assert_close(y[0].double(), silu(gates.double()), rtol=4e-7, atol=1e-33)


def test_a_nan_stays_in_its_own_row(ops):
    x, weight = normal(5, 40, seed=0), normal(40, 40, seed=1).bfloat16()
    clean = matmul(ops, x, weight)
    x[2, 0] = math.nan

    product = matmul(ops, x, weight)

    assert product[2].isnan().all()
    assert same_bytes(product[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


def test_the_vendor_product_computes_the_same_function(ops):
    vendor = make_ops(kind=VendorOps, threads=torch.get_num_threads())
    x, onto = normal(5, 70, seed=0), normal(5, 45, seed=1)
    (gate, up), biases = normal(2, 45, 70, seed=2), normal(2, 45, seed=3)

    for compute in (
        lambda ops: matmul(ops, x, gate),
        lambda ops: matmul(ops, x, gate, biases[0], onto=onto),
        lambda ops: swiglu(ops, x, gate, up, *biases),
    ):
        assert_close(compute(vendor), compute(ops).double(), 5e-6)


@pytest.mark.parametrize("kernel_set", kernel_sets.available())
def test_rounding_keeps_a_nan_of_any_payload(kernel_set):
    x = integers([0x7FFFE000, -1, 0x7F800001]).view(torch.float32)[:, None]
    assert matmul(make_ops(kernel_set), x, torch.ones(1, 1).bfloat16()).isnan().all()
