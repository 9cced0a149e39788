"""What the tests of quantized weights run in Triton's process."""

from dataclasses import replace

import torch

from tests.gpu.kernel_work import gpu_ops, traced_gpu
from tests.support.ggml import ggml_shard, random_blocks
from tests.workers.ops.harness import normal, packed, shard_of
from truedraft_workers.config.model import Router
from truedraft_workers.ops.gpu.weights import to_device
from truedraft_workers.ops.operands import Count, Rows
from truedraft_workers.quantization.formats import FORMATS
from truedraft_workers.quantization.packed import PackedMatrix
from truedraft_workers.selftest.harness import Check
from truedraft_workers.selftest.run import check_ops

OUTPUTS, DEPTH = 40, 512


def _shard(name):
    if name == "bf16":
        return shard_of(normal(OUTPUTS, DEPTH, seed=2).bfloat16())
    return ggml_shard(name, random_blocks(name, OUTPUTS, DEPTH)[0], DEPTH)


def _holding(gpu, values):
    count = Count(len(values))
    count.set(len(values))
    return Rows(gpu.place(values), count)


def product(names, x, dtype, span):
    """With matrices of these types, joined. `span` is taken from them once they are on the GPU."""
    gpu = traced_gpu()
    ops, rows = gpu_ops(gpu, dtype), _holding(gpu, x)
    matrix, out = to_device(gpu, packed(*map(_shard, names))), ops.allocate(rows.count, len(span))
    with ops.record() as program:
        ops.matmul(rows, matrix.outputs(span), out)
    program.run()
    return torch.from_numpy(gpu.fetch(out.tensor))


def embedded(name):
    gpu, tokens = traced_gpu(), torch.arange(OUTPUTS, dtype=torch.int32)
    ops, out = gpu_ops(gpu), _holding(gpu, torch.zeros(OUTPUTS, DEPTH))
    with ops.record() as program:
        ops.embed(tokens, packed(_shard(name)), range(OUTPUTS), 1.0, out)
    program.run()
    return torch.from_numpy(gpu.fetch(out.tensor))


def device_bytes(names):
    gpu = traced_gpu()
    to_device(gpu, packed(*map(_shard, names)))
    return gpu.allocated_bytes


def _reordered(tester, name, groups, depth):
    """A panel and an order of inputs for each group."""
    panels = FORMATS[name].codec.example(32 * groups, depth, tester).contiguous()
    orders = tester.normal(groups, depth).argsort().to(torch.int32)
    return PackedMatrix(panels, None, depth, FORMATS[name], orders)


def _groups(tester):
    count, weight = tester.count(3), _reordered(tester, "q5_1", 3, 40)
    with tester.run() as ops:
        ops.matmul_by_group(tester.rows(count, 3 * 40), weight, 3, tester.rows(count, 3 * 20))


def _experts(tester, experts=67):
    """There are more than the staging kernel looks through at once, and most have no rows."""
    count, logits = tester.count(5), tester.normal(5, experts)
    logits[:2, -1], logits[2, 0] = 9, 9
    gate, up, down = (_reordered(tester, name, experts, 40) for name in ("q4_1", "q6_k", "q8_0"))
    with tester.run() as ops:
        routes = ops.route(tester.rows(count, experts, logits), Router(experts, 2))
        gated, inner, placed = (tester.rows(routes.pairs, width) for width in (20, 40, 20))
        ops.expert_matmul(tester.rows(count, 40), replace(gate, rest=up), routes, gated, "swiglu")
        ops.expert_matmul(inner, down, routes, placed)


def follows_the_orders_of(kind):
    check = Check(kind, {"groups": _groups, "experts": _experts}[kind], "auto")
    return dict(check_ops(traced_gpu(), [check]))[kind]
