import math

import pytest
import torch
from torch.nn.functional import gelu, linear, silu

from tests.workers.ops.harness import (
    assert_close,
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
from truedraft_workers.ops.cpu.ops import CpuOps, VendorOps
from truedraft_workers.ops.operands import Rows
from truedraft_workers.quantization.formats import FORMATS
from truedraft_workers.quantization.packed import PackedMatrix, pack
from truedraft_workers.selftest.harness import OpTester
from truedraft_workers.utils.arena import Arena

ACTIVATIONS = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, approximate="tanh"),
    "signed_sqrt": lambda x: x.abs().clamp_min(1e-6).sqrt() * x.sign(),
}
GLUS = {
    "swiglu": lambda gate, up: silu(gate) * up,
    "geglu": lambda gate, up: gelu(gate, approximate="tanh") * up,
    "swiglu_oai": lambda gate, up: gate * torch.sigmoid(1.702 * gate) * (up + 1),
}
LIMIT = 2.5
INPUTS = torch.cat([torch.linspace(-12, 12, 4003), torch.tensor([-1e30, -200, 200, 1e30])])[None]


def activate(ops, x, activation):
    x = holding(x)
    run(ops, "activate", x, x, activation)
    return contents(x)


def joined(glu, gate, up):
    return GLUS[glu](gate.clamp(max=LIMIT), up.clamp(-LIMIT, LIMIT))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_matches_float64_with_the_same_bytes_on_every_kernel_set(activation):
    first, *others = (
        activate(make_ops(each), INPUTS, activation) for each in kernel_sets.available()
    )

    within = INPUTS.abs() < 1e30
    expected = ACTIVATIONS[activation](INPUTS.double())
    torch.testing.assert_close(first.double()[within], expected[within], rtol=3e-7, atol=3e-7)
    assert first.isfinite().all() and all(same_bytes(first, other) for other in others)
    assert activate(make_ops(), torch.tensor([[math.nan]]), activation).isnan().all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_gate_multiplies_by_its_activation(ops, activation):
    (x, gates), out = 3 * normal(2, 5, 37, seed=0), blank(5, 37)

    run(ops, "gate", holding(x), holding(gates), out, activation)

    assert same_bytes(contents(out), x * activate(ops, gates, activation))


def test_the_identity_adds_rows(ops):
    x, y = normal(2, 5, 37, seed=0)
    out = holding(y)

    run(ops, "activate", holding(x), out, "identity", "add")

    assert same_bytes(contents(out), x + y)


@pytest.mark.parametrize("kind", [CpuOps, VendorOps])
@pytest.mark.parametrize("glu", GLUS)
def test_a_glu_matches_float64(glu, kind):
    x, weights, out = normal(7, 588, seed=0), normal(2, 45, 588, seed=1) / 12, blank(7, 45)
    matrix = packed(*map(shard_of, weights), alternate=True)

    run(make_ops(kind=kind), "matmul", holding(x), matrix, out, glu, LIMIT)

    assert_close(contents(out), joined(glu, *(x.double() @ weights.double().mT)), 5e-6)


def test_gains_multiply_the_weights_of_their_experts(ops):
    logits, gains = holding(normal(4, 5, seed=0)), normal(5, seed=1)

    with ops.record() as program:
        plain, scaled = (ops.route(logits, Router(5, 2), gains=each) for each in (None, gains))
    program.run()

    assert same_bytes(scaled.weights[:8], plain.weights[:8] * gains[plain.experts[:8]])


def through_experts(ops, x, matrix, *ending):
    """Each pair's row, expert and output."""
    logits = holding(normal(len(x), 5, seed=3))
    with ops.record() as program:
        routes = ops.route(logits, Router(5, 2))
        out = Rows.allocate(routes.pairs, 45)
        ops.expert_matmul(holding(x), matrix, routes, out, *ending)
    program.run()
    experts = torch.arange(5).repeat_interleave(routes.starts.diff())
    return zip(routes.rows[: len(experts)], experts, out.used(), strict=True)


@pytest.mark.parametrize("glu", GLUS)
def test_experts_with_biases_match_float64(glu):
    x, weights = normal(9, 70, seed=0), normal(5, 2, 45, 70, seed=1) / 4
    biases = normal(5, 2, 45, seed=2)
    shards = [*map(shard_of, weights.flatten(0, 1), biases.flatten(0, 1))]
    matrix = pack(shards, Arena(), alternate=True, groups=5)

    for row, expert, out in through_experts(make_ops(threads=3), x, matrix, glu, LIMIT):
        halves = linear(x[row].double(), weights[expert].double().flatten(0, 1)).view(2, -1)
        assert_close(out, joined(glu, *(halves + biases[expert])), 5e-6)


@pytest.mark.parametrize("name", ["mxfp4", "q4_k", "fp8"])
def test_a_quantized_expert_with_a_bias_has_the_bytes_of_a_plain_product(ops, name):
    form, x = FORMATS[name], normal(9, 256, seed=0)
    panels = form.codec.example(5 * 128, 256, OpTester(ops)).contiguous()
    matrix = PackedMatrix(panels, normal(20, 32, seed=1), 256, form)

    for row, expert, out in through_experts(ops, x, matrix, "swiglu_oai", LIMIT):
        own, alone = matrix.outputs(range(128 * expert, 128 * (expert + 1))), blank(1, 45)
        run(ops, "matmul", holding(x[row][None]), own, alone, "swiglu_oai", LIMIT)
        assert same_bytes(out, contents(alone)[0])
