"""Quantized weights: their codes, and the ops that read them."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import pad

from tests.workers.ops.harness import (
    QUANTIZATIONS,
    WEIGHT_FORMATS,
    assert_close,
    embed,
    make_ops,
    matmul,
    normal,
    packed,
    same_bytes,
    shard_of,
    swiglu,
)
from truedraft_workers.ops import kernel_sets

pytestmark = pytest.mark.parametrize("quantize", QUANTIZATIONS)
every_kernel_set = pytest.mark.parametrize("kernel_set", kernel_sets.available())

# Rows, outputs and depth: around the edges of tiles, bands, panels, blocks and pieces.
SHAPES = [(1, 1, 1), (2, 32, 32), (5, 31, 33), (13, 33, 7), (3, 290, 1500), (250, 70, 930)]


def in_blocks(x):
    return pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))


def levels_and_scales(weight, quantize):
    """[outputs, blocks, 32] and [outputs, blocks], read as `formats.h` describes the layout."""
    panels = packed(shard_of(weight), quantize=quantize).panels
    panels = panels.unflatten(1, (-(-weight.shape[1] // 32), -1))
    scales = panels[..., :64].contiguous().view(torch.bfloat16).float()
    column, k = torch.arange(32)[:, None], torch.arange(32)
    if quantize == "int8":
        levels = panels[..., 64 + k // 4 * 128 + 4 * column + k % 4].long() - 128
    else:
        pairs = panels[..., 64 + k // 8 * 128 + 4 * column + k % 4].long()
        levels = (pairs >> k // 4 % 2 * 4 & 15) - 8
    return (x.transpose(1, 2).flatten(0, 1)[: len(weight)] for x in (levels, scales))


def dequantized(weight, quantize):
    levels, scales = levels_and_scales(weight, quantize)
    return (levels * scales[..., None]).flatten(1)[:, : weight.shape[1]]


def fma(a, b, c):
    """Rounding the float64 sum to odd makes the rounding to fp32 the only one that counts."""
    product, c = a.astype(np.float64) * b, c.astype(np.float64)
    total = product + c
    part = total - product
    lost = (product - (total - part)) + (c - part)
    to_odd = (lost != 0) & (total.view(np.int64) & 1 == 0)
    odd = np.nextafter(total, np.copysign(np.inf, lost))
    return np.where(to_odd, odd, total).astype(np.float32)


def exact_product(x, weight, quantize, order=list):
    """An integer sum for each block, times a scale of 22 bits, then one fused multiply-add."""
    levels, scales = (part.numpy() for part in levels_and_scales(weight, quantize))
    blocks = in_blocks(x).numpy()
    peaks = np.abs(blocks).max(2)
    inverses = np.float32(127) / np.where(peaks > 0, peaks, np.float32(np.inf))
    values = np.rint(blocks * inverses[..., None]).astype(np.int64)
    steps = peaks * (np.float32(1) / np.float32(127))
    steps = (steps.view(np.int32) & ~3).view(np.float32)
    total = np.zeros((len(x), len(weight)), np.float32)
    for block in order(range(blocks.shape[1])):
        dots = values[:, block] @ levels[:, block].T
        total = fma(dots.astype(np.float32) * steps[:, block, None], scales[:, block], total)
    return torch.from_numpy(total)


@every_kernel_set
@pytest.mark.parametrize(("rows", "outputs", "depth"), SHAPES)
def test_every_epilogue_equals_the_integer_reference(quantize, kernel_set, rows, outputs, depth):
    ops = make_ops(kernel_set)
    x = normal(rows, depth, seed=0) * normal(rows, depth, seed=4).exp()
    gate, up = (normal(2, outputs, depth, seed=2) / depth**0.5).bfloat16()
    onto, (gate_bias, up_bias) = normal(rows, outputs, seed=1), normal(2, outputs, seed=3)
    g, u = (exact_product(x, weight, quantize) for weight in (gate, up))
    if depth > 64:
        assert not same_bytes(g, exact_product(x, gate, quantize, reversed))

    assert same_bytes(matmul(ops, x, gate, quantize=quantize), g)
    added = matmul(ops, x, gate, gate_bias, onto=onto, quantize=quantize)
    assert same_bytes(added, g + gate_bias + onto)
    # The kernel's own SiLU is applied to the reference's sums, as biases of a product of zeros.
    gated = swiglu(ops, x, gate, up, gate_bias, up_bias, quantize=quantize)
    zeros = torch.zeros(rows * outputs, 1)
    sums = (g + gate_bias).flatten(), (u + up_bias).flatten()
    assert same_bytes(gated.view(1, -1), swiglu(ops, zeros[:1], zeros, zeros, *sums))


@every_kernel_set
def test_the_largest_products_do_not_saturate(quantize, kernel_set):
    k = torch.arange(64)
    signs = torch.stack([(-1.0) ** (k // run) for run in (64, 1, 2, 4, 16)] + [2.0 * (k < 1) - 1])
    signs = torch.cat([signs, -signs])
    levels, _ = levels_and_scales(signs, quantize)
    assert levels.abs().min() >= {"int8": 127, "int4": 7}[quantize]

    product = matmul(make_ops(kernel_set), signs, signs, quantize=quantize)

    assert same_bytes(product, exact_product(signs, signs, quantize))
    assert_close(product, (signs @ signs.T).double(), 0.02)


@every_kernel_set
def test_activations_round_to_the_nearest_integer_and_ties_to_even(quantize, kernel_set):
    x = torch.tensor([[127, 0.49, 0.5, 0.51, 1.5, 2.5, -0.5, -1.5, 126.5]])

    product = matmul(make_ops(kernel_set), x, torch.eye(9), quantize=quantize)

    assert (127 * product / product[0, 0]).round().tolist() == [[127, 0, 0, 1, 2, 2, 0, -2, 126]]


@every_kernel_set
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_spoils_its_own_outputs_and_no_others(quantize, kernel_set, bad):
    ops, x, weight = make_ops(kernel_set), normal(5, 70, seed=0), normal(40, 70, seed=1)
    # Even where the other factor is zero.
    x[0], weight[0] = 0, 0
    clean = matmul(ops, x, weight, quantize=quantize)
    x[2, 69] = x[3, 0] = weight[7, 33] = weight[39, 69] = bad

    product = matmul(ops, x, weight, quantize=quantize)

    spoiled = torch.zeros(5, 40, dtype=torch.bool)
    spoiled[[2, 3]] = spoiled[:, [7, 39]] = True
    assert torch.equal(product.isnan(), spoiled)
    assert same_bytes(product[~spoiled], clean[~spoiled])


@every_kernel_set
@pytest.mark.parametrize("small", [0.0, 1e-37, 1e-42])
def test_blocks_of_zeros_or_nearly_add_nothing(quantize, kernel_set, small):
    x, weight = normal(3, 96, seed=0), normal(33, 96, seed=1)
    x[:, :32] *= small
    weight[:, 64:] *= small

    product = matmul(make_ops(kernel_set), x, weight, quantize=quantize)

    assert same_bytes(product, exact_product(x[:, 32:64], weight[:, 32:64], quantize))


@pytest.mark.parametrize("size", [1e-12, 0.02, 1e12])
def test_codes_are_the_nearest_levels_and_lose_little(quantize, size):
    weight = size * normal(70, 320, seed=0)
    levels, scales = levels_and_scales(weight, quantize)
    lowest, highest, loss = {"int8": (-127, 127, 0.006), "int4": (-8, 7, 0.085)}[quantize]

    assert (levels.min(), levels.max()) == (lowest, highest)
    ideal = (in_blocks(weight).double() / scales[..., None]).clamp(lowest, highest)
    assert (levels - ideal).abs().max() < 0.5001
    error = dequantized(weight, quantize).double() - weight
    assert error.norm() < loss * weight.double().norm()
    worst = in_blocks(error).abs().amax(2) / in_blocks(weight).abs().amax(2)
    assert worst.max() < {"int8": 0.51 / 127, "int4": 0.25}[quantize]


def test_codes_depend_on_no_kernel_set_thread_count_or_source_format(quantize):
    weight = (normal(75, 200, seed=0) * normal(75, 200, seed=1).exp()).bfloat16().half().float()
    weight[3], weight[4, :32], weight[5, 40], weight[6, 199] = 0, 1, math.nan, -math.inf
    expected = packed(shard_of(weight), quantize=quantize, kernel_set=kernel_sets.PORTABLE).panels

    for kernel_set in kernel_sets.available():
        for threads, format in enumerate(WEIGHT_FORMATS, 1):
            shard = shard_of(weight.to(format))
            matrix = packed(shard, quantize=quantize, kernel_set=kernel_set, threads=threads)
            assert same_bytes(matrix.panels, expected), (kernel_set, format)


def test_codes_do_not_depend_on_how_outputs_are_divided(quantize):
    weight = normal(100, 70, seed=0).bfloat16()

    shards = [dequantized(part, quantize) for part in weight.split([7, 33, 1, 59])]

    assert same_bytes(torch.cat(shards), dequantized(weight, quantize))


@every_kernel_set
def test_embedding_decodes_own_ids_and_gives_zero_bits_for_others(quantize, kernel_set):
    table = normal(45, 70, seed=0)

    rows = embed(make_ops(kernel_set), [*range(99, 146), -1], table, 100, 2.0, quantize=quantize)

    assert torch.equal(rows[1:46], 2 * dequantized(table, quantize))
    assert same_bytes(rows[[0, 46, 47]], torch.zeros(3, 70))
