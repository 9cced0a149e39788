"""However a product is cut into bands, tasks, strips and tiles, a row has the same bytes."""

from dataclasses import replace

import pytest
import torch

from tests.workers.ops.harness import (
    blank,
    contents,
    holding,
    make_ops,
    normal,
    packed,
    run,
    same_bytes,
    shard_of,
)
from truedraft_workers.config.model import Router
from truedraft_workers.ops import kernel_sets
from truedraft_workers.quantization.coded import Fields
from truedraft_workers.quantization.formats import FORMATS
from truedraft_workers.quantization.packed import PackedMatrix

LAYOUTS = {each.native: each.name for each in reversed(FORMATS.values())}.values()
SAMPLE = ("bf16", "fp8", "fp8_channel", "q8_0", "q4_k", "q6_k")
GROUPED = [name for name in LAYOUTS if (coding := FORMATS[name].coding) and coding.sums_by_group]


def sampled(names):
    return [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.full) for name in names]


class Random:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator, dtype=torch.int32)


def random_matrix(name, panels, depth):
    form = FORMATS[name]
    if not form.is_quantized:
        weight = normal(32 * panels, depth, seed=0) / depth**0.5
        return packed(shard_of(weight.to(form.codec.dtype), normal(32 * panels, seed=1)))
    codes = form.codec.example(32 * panels, depth, Random()).contiguous()
    return PackedMatrix(codes, normal(panels, 32, seed=1), depth, form)


def product(ops, x, matrix, outputs, epilogue="store"):
    out = holding(x[:, :outputs].clone())
    run(ops, "matmul", holding(x), matrix, out, epilogue)
    return contents(out)


def one_by_one(x, *operands):
    ops = make_ops(kernel_sets.PORTABLE)
    return torch.cat([product(ops, row[None], *operands) for row in x])


@pytest.mark.parametrize("name", sampled(LAYOUTS))
@pytest.mark.parametrize(("panels", "epilogue"), [(19, "add"), (10, "swiglu")])
def test_a_row_has_the_same_bytes_in_a_pass_of_any_size(name, panels, epilogue):
    # Two bands are too large for the cache, and the depth ends within a block and a group.
    depth, outputs = 2300, 32 * panels // (2 if epilogue == "swiglu" else 1) - 5
    matrix, distinct = random_matrix(name, panels, depth), normal(7, depth, seed=2)
    # Magnitudes that are all alike overflow the 16-bit sums which the other rows can use.
    distinct[3, 500:] = distinct[3, 500:].sign().abs()
    expected = one_by_one(distinct, matrix, outputs, epilogue)
    assert expected.isfinite().all()

    for kernel_set in kernel_sets.available()[:-1]:
        for threads, counts in ((1, (*range(1, 21), 37)), (2, (9, 16, 70, 301)), (16, (1, 13, 90))):
            ops = make_ops(kernel_set, threads)
            for count in counts:
                rows = torch.arange(count) * 3 % 7
                y = product(ops, distinct[rows], matrix, outputs, epilogue)
                assert same_bytes(y, expected[rows]), (kernel_set, threads, count)


@pytest.mark.parametrize("name", sampled(GROUPED))
def test_dot_products_on_both_sides_of_16_bits_are_exact(name):
    form = FORMATS[name]
    coding, part = form.coding, 32 // form.coding.parts
    codes = (torch.arange(32)[:, None] % 2 * (2**coding.bits - 1)).expand(32, 256).to(torch.uint8)
    subscales = Random().integers(1, 16, 32, 256 // part * (1 + (coding.offset == "minimum")))
    ones, indices = torch.ones(32, 1), torch.zeros(32, 32, dtype=torch.uint8)
    fields = Fields(codes, ones, ones, subscales.to(torch.uint8), indices)
    if coding.offset != "minimum":
        fields = replace(fields, offsets=None)
    matrix = PackedMatrix(form.codec.pack_fields(fields).contiguous(), None, 256, form)
    edge = 32768 // (coding.zero or 2**coding.bits - 1)
    totals = [min(edge + offset, 127 * part) for offset in (-1, 0, 1, 300)]

    for total in [*totals, *(-each for each in totals)]:
        x = torch.zeros(1, 256)
        x[0, 0] = 127
        x[0, -part:] = (abs(total) + torch.arange(part)) // part * (1 if total > 0 else -1)
        expected = one_by_one(x, matrix, 32)
        for kernel_set in kernel_sets.available()[:-1]:
            for count in (2, 24):
                y = product(make_ops(kernel_set), x.repeat(count, 1), matrix, 32)
                assert same_bytes(y, expected.repeat(count, 1)), (kernel_set, total, count)


@pytest.mark.parametrize("name", SAMPLE)
@pytest.mark.parametrize(("rows", "threads"), [(1, 2), (9, 3), (300, 2)])
def test_experts_with_many_rows_few_or_none_equal_their_own_products(name, rows, threads):
    experts, panels, depth = 6, 5, 1100
    matrix, x = random_matrix(name, experts * panels, depth), normal(rows, depth, seed=2)
    logits = normal(rows, experts, seed=3) + torch.tensor([0, -99, 99, 0, -2, -99])
    ops = make_ops(threads=threads)
    with ops.record() as program:
        held = holding(x)
        routes = ops.route(
            replace(holding(logits), count=held.count), Router(experts, 2, "softmax")
        )
        out = replace(blank(routes.pairs.capacity, 32 * panels), count=routes.pairs)
        ops.expert_matmul(held, matrix, routes, out)
    program.run()

    starts = routes.starts.tolist()
    assert starts[3] - starts[2] == rows and starts[1] == starts[2]
    for expert in range(experts):
        if own := list(range(starts[expert], starts[expert + 1])):
            alone = matrix.outputs(range(32 * panels * expert, 32 * panels * (expert + 1)))
            expected = product(make_ops(), x[routes.rows[own].long()], alone, 32 * panels)
            assert same_bytes(out.tensor[own], expected), expert
