"""GGML's block types against the `gguf` package, and matrices that mix them."""

from dataclasses import replace
from functools import cache

import gguf
import pytest
import torch
from torch.nn.functional import silu

from tests.support.ggml import GGML_FORMATS, ggml_shard, ggml_type, random_blocks
from tests.workers.ops.harness import (
    assert_close,
    blank,
    contents,
    holding,
    integers,
    make_ops,
    normal,
    packed,
    run,
    same_bytes,
    shard_of,
)
from truedraft_workers.config.checkpoint import TensorInfo
from truedraft_workers.config.model import Router
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.operands import Rows
from truedraft_workers.quantization.codecs import QuantizedRows
from truedraft_workers.quantization.formats import FORMATS, size_in_memory
from truedraft_workers.quantization.packed import pack
from truedraft_workers.utils.arena import Arena
from truedraft_workers.utils.startup import SetupError

every_type = pytest.mark.parametrize("name", GGML_FORMATS)
OUTPUTS = 40


@cache
def matrix_of(name, depth=None, seed=0):
    """By default it takes several pieces, and ends within a group of blocks if its type can."""
    size = FORMATS[name].storage.block_size
    depth = depth or (9216 if size == 256 else 4800)
    rows, weight = random_blocks(name, OUTPUTS, depth, seed)
    return ggml_shard(name, rows, depth), weight, rows


def product(ops, x, weight, outputs=OUTPUTS, epilogue="store", *limit):
    out = blank(len(x), outputs)
    run(ops, "matmul", holding(x), weight, out, epilogue, *limit)
    return contents(out)


def whole_numbers(rows, depth):
    """Activations that int8 holds exactly, the first two rows at its limits."""
    x = (normal(rows, depth, seed=1) * 40).round().clamp(-127, 127)
    x[:, ::32], x[0], x[1] = 127, 127, -127
    return x


@every_type
def test_every_weight_has_the_value_that_the_gguf_package_gives(name):
    shard, weight, _ = matrix_of(name)
    storage = FORMATS[name].storage
    assert (storage.block_size, storage.block_bytes) == gguf.GGML_QUANT_SIZES[ggml_type(name)]
    assert torch.equal(shard.read(shard.outputs), weight)
    for kernel_set in kernel_sets.available():
        out, ids = blank(OUTPUTS, shard.depth), range(OUTPUTS)
        run(make_ops(kernel_set), "embed", integers(ids), packed(shard), ids, 1.0, out)
        assert torch.equal(contents(out), weight), kernel_set


@every_type
def test_a_product_is_right_and_has_the_same_bytes_on_any_kernel_set_and_in_any_batch(name):
    shard, weight, _ = matrix_of(name)
    matrix, x = packed(shard), whole_numbers(53, shard.depth)
    x[2:] *= normal(51, 1, seed=2)
    expected = product(make_ops(kernel_sets.PORTABLE, 2), x, matrix)
    assert_close(expected, x.double() @ weight.double().T, 1e-5)
    for kernel_set in kernel_sets.available()[:-1]:
        for threads, rows in ((1, 1), (1, 2), (3, 7), (2, 53)):
            y = product(make_ops(kernel_set, threads), x[-rows:], matrix)
            assert same_bytes(y, expected[-rows:]), (kernel_set, rows)


@pytest.mark.parametrize("name", [name for name in GGML_FORMATS if name != "ggml_nvfp4"])
def test_the_largest_codes_do_not_overflow(name):
    shard, _, rows = matrix_of(name, 256)
    codec = FORMATS[name].codec
    fields = codec.fields(QuantizedRows(rows))
    for code in range(1 << codec.coding.bits)[:: 255 if codec.coding.bits == 8 else 1]:
        full = replace(fields, codes=torch.full_like(fields.codes, code))
        matrix = replace(packed(shard), panels=codec.pack_fields(full).contiguous())
        x = whole_numbers(2, 256)
        expected = product(make_ops(dtype="float32"), x, matrix).double()
        for kernel_set in kernel_sets.available():
            assert_close(product(make_ops(kernel_set), x, matrix), expected, 1e-5)


@every_type
def test_with_float32_activations_the_bytes_are_those_of_the_dequantized_matrix(name):
    shard, weight, _ = matrix_of(name)
    ops, x = make_ops(threads=2, dtype="float32"), normal(15, shard.depth, seed=1)
    assert same_bytes(product(ops, x, packed(shard)), product(ops, x, packed(shard_of(weight))))


@every_type
def test_packed_weights_keep_their_size_and_the_plan_knows_it(name):
    shard, _, rows = matrix_of(name)
    size = packed(replace(shard, outputs=range(32))).panels.nbytes
    assert size == size_in_memory(TensorInfo(None, name.upper(), (32, shard.depth)))
    if name.startswith(("iq1", "iq2", "iq3")) and name != "iq2_xxs":
        assert 8 * size / (32 * shard.depth) <= (4.2 if name.startswith("iq3") else 3.32)
    else:
        assert size <= 1.07 * rows[:32].nbytes


def test_nvfp4_takes_its_tensors_scale():
    _, weight, rows = matrix_of("ggml_nvfp4")
    scaled = QuantizedRows(rows, torch.tensor([0.25]))
    assert torch.equal(FORMATS["ggml_nvfp4"].codec.dequantize(scaled), weight / 4)


def test_joined_matrices_keep_each_type_and_the_bytes_of_each_alone():
    shards = [matrix_of(name, 256, seed)[0] for seed, name in enumerate(("q4_k", "q4_k", "q6_k"))]
    shards.append(shard_of(normal(OUTPUTS, 256, seed=5).bfloat16(), normal(OUTPUTS, seed=6)))
    ops, x, joined = make_ops(threads=2), normal(3, 256, seed=1), packed(*shards)
    assert [part.format.name for part in joined.parts] == ["q4_k", "q6_k", "bf16"]
    y = product(ops, x, joined, joined.padded_outputs)
    for index, shard in enumerate(shards):
        assert same_bytes(y[:, 64 * index :][:, :OUTPUTS], product(ops, x, packed(shard)))
    for span in (range(64, 168), range(128, 232), range(64)):
        some = product(ops, x, joined.outputs(span), len(span))
        assert same_bytes(some, y[:, span.start : span.stop])


def test_a_gate_and_an_up_projection_may_differ_in_type():
    (gate, *_), (up, *_) = matrix_of("q3_k", 256), matrix_of("iq4_xs", 256)
    ops, x = make_ops(threads=2), normal(3, 256, seed=1) / 8
    gates, ups = (product(ops, x, packed(each)).double() for each in (gate, up))
    y = product(ops, x, packed(gate, up, alternate=True), OUTPUTS, "swiglu", 0.75)
    assert gates.max() > 0.75 < -ups.min()
    assert_close(y, silu(gates.clamp(max=0.75)) * ups.clamp(-0.75, 0.75), 1e-6)


def test_each_expert_may_take_its_inputs_in_its_own_order():
    ops, x, logits = make_ops(threads=2), normal(9, 256, seed=1), normal(9, 3, seed=2)
    orders = [normal(256, seed=seed).argsort() for seed in range(5)] + [None]
    plain = [matrix_of("q4_k" if seed % 2 else "q5_0", 256, seed)[0] for seed in range(6)]
    shards = [replace(each, input_order=order) for each, order in zip(plain, orders, strict=True)]
    weight, out = pack(shards, Arena(), alternate=True, groups=3), blank(9, OUTPUTS)
    with ops.record() as program:
        routes = ops.route(holding(logits), Router(3, chosen=1))
        placed = Rows.allocate(routes.pairs, OUTPUTS)
        ops.expert_matmul(holding(x), weight, routes, placed, "swiglu")
        ops.mix_experts(placed, routes, out, "store")
    program.run()
    alone = [
        product(ops, x if order is None else x[:, order], packed(shard)).double()
        for shard, order in zip(plain, orders, strict=True)
    ]
    by_expert = torch.stack([silu(alone[i]) * alone[i + 1] for i in (0, 2, 4)], dim=1)
    assert len(logits.argmax(1).unique()) == 3
    assert_close(contents(out), by_expert[range(9), logits.argmax(1)], 1e-6)


def test_experts_of_different_types_are_refused():
    shards = [matrix_of(name, 256)[0] for name in ("q4_k", "q6_k")]
    with pytest.raises(SetupError, match="both q4_k and q6_k"):
        pack(shards, Arena(), groups=2)


@pytest.mark.parametrize(
    ("name", "quantize", "kept"),
    [("q8_0", "int8", True), ("q4_k", "int4", True), ("q6_k", "int4", False)],
)
def test_quantize_converts_only_longer_codes(name, quantize, kept):
    shard, weight, _ = matrix_of(name, 256)
    expected = packed(shard) if kept else packed(shard_of(weight), quantize=quantize)
    assert same_bytes(packed(shard, quantize=quantize).panels, expected.panels)
