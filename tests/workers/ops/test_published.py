"""FP8 and MXFP4 weights, and products with many experts."""

import math

import pytest
import torch

from tests.support.published import E2M1, fp8_codes, mxfp4_codes
from tests.workers.ops.harness import (
    assert_close,
    blank,
    contents,
    holding,
    make_ops,
    normal,
    run,
    same_bytes,
    shard_of,
)
from truedraft_workers.config.model import Router
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.operands import Rows
from truedraft_workers.quantization.codecs import QuantizedRows
from truedraft_workers.quantization.formats import FORMATS
from truedraft_workers.quantization.packed import MatrixShard, pack
from truedraft_workers.utils.arena import Arena


@pytest.fixture(params=kernel_sets.available())
def kernel_set(request):
    return request.param


def packed(name, rows, depth):
    outputs, quantized = range(len(rows.codes)), (FORMATS[name], lambda _: rows)
    return pack([MatrixShard(outputs, depth, torch.float32, None, None, quantized)], Arena())


def product(ops, x, weight, outputs):
    out = blank(len(x), outputs)
    run(ops, "matmul", holding(x), weight, out)
    return contents(out)


def test_every_fp8_code_has_its_value_and_nan_spoils_its_outputs(kernel_set):
    codes = torch.arange(256, dtype=torch.uint8).repeat_interleave(32).view(256, 32)
    finite = codes.masked_fill(codes & 0x7F == 0x7F, 0)
    x, ops, scales = torch.eye(32)[:1], make_ops(kernel_set), torch.ones(2, 1)
    values = product(ops, x, packed("fp8", QuantizedRows(finite, scales, (128, 128)), 32), 256)
    assert torch.equal(values[0], finite[:, 0].view(torch.float8_e4m3fn).float())
    spoilt = product(ops, x, packed("fp8", QuantizedRows(codes, scales, (128, 128)), 32), 256)
    assert spoilt[0, [0x7F, 0xFF]].isnan().all()


@pytest.mark.parametrize("first", [0, 40])
@pytest.mark.parametrize("rows", [1, 5, 19])
def test_fp8_gives_the_bytes_of_its_weights_in_fp32_wherever_a_shard_starts(
    kernel_set, first, rows
):
    weight, x, ops = normal(150, 2200, seed=0), normal(rows, 2200, seed=1), make_ops(kernel_set, 2)
    codes, scales = fp8_codes(weight, (64, 128))
    coded = packed(
        "fp8", QuantizedRows(codes.view(torch.uint8)[first:], scales, (64, 128), first), 2200
    )
    dense = pack([shard_of(weight[first:])], Arena())
    assert same_bytes(product(ops, x, coded, 150 - first), product(ops, x, dense, 150 - first))


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_mxfp4_is_exact_where_the_activations_are_whole_numbers(kernel_set, dtype):
    weight = normal(70, 4160, seed=0) * torch.arange(1, 71)[:, None]
    weight[0], weight[1] = 6, -6
    codes, scales = (each.view(torch.uint8) for each in mxfp4_codes(weight))
    assert len((codes & 15).unique()) >= len(E2M1) - 1
    x = (normal(7, 4160, seed=1) * 40).round().clamp(-127, 127)
    x[:, ::32], x[0] = 127, 127
    coded = packed("mxfp4", QuantizedRows(codes, scales), 4160)
    assert_close(
        product(make_ops(kernel_set, 2, dtype), x, coded, 70), x.double() @ weight.double().T, 1e-6
    )


def test_mxfp4_multiplies_as_it_dequantizes(kernel_set):
    weight, x = normal(40, 288, seed=1), normal(3, 288, seed=0)
    rows = QuantizedRows(*(each.view(torch.uint8) for each in mxfp4_codes(weight)))
    y = product(make_ops(kernel_set, dtype="float32"), x, packed("mxfp4", rows, 288), 40)
    assert torch.equal(FORMATS["mxfp4"].codec.dequantize(rows), weight)
    assert_close(y, x.double() @ weight.double().T, 1e-5)


def test_published_formats_keep_their_size():
    weight = normal(256, 256, seed=0)
    codes, scales = fp8_codes(weight, (128, 128))
    fp8 = packed("fp8", QuantizedRows(codes.view(torch.uint8), scales, (128, 128)), 256)
    both = [each.view(torch.uint8) for each in mxfp4_codes(weight)]
    assert fp8.panels.nbytes < 1.02 * codes.nbytes
    assert packed("mxfp4", QuantizedRows(*both), 256).panels.nbytes == sum(
        each.nbytes for each in both
    )


@pytest.mark.parametrize("threads", [1, 3])
def test_tied_experts_go_to_the_lower_index_and_idle_ones_do_not_count(kernel_set, threads):
    ops, x, logits = (
        make_ops(kernel_set, threads, "float32"),
        normal(300, 70, seed=0),
        torch.zeros(300, 6),
    )
    logits[::3, 4] = 1
    experts = normal(6, 45, 70, seed=1)
    experts[[2, 3, 5]] = math.nan
    weight, out = pack([shard_of(each) for each in experts], Arena()), blank(300, 45)
    with ops.record() as program:
        routes = ops.route(holding(logits), Router(6, chosen=2))
        placed = Rows.allocate(routes.pairs, 45)
        ops.expert_matmul(holding(x), weight, routes, placed)
        ops.mix_experts(placed, routes, out, "store")
    program.run()
    assert routes.starts.diff().tolist() == [300, 200, 0, 0, 100, 0]
    first, second, favoured = (x.double() @ experts[index].double().T for index in (0, 1, 4))
    expected = (first + second) / 2
    expected[::3] = ((first + math.e * favoured) / (1 + math.e))[::3]
    assert_close(contents(out), expected, 1e-5)
