"""What the tests of quantized weights run in Triton's process."""

import torch

from tests.gpu.kernel_work import gpu_ops, traced_gpu
from tests.support.ggml import ggml_shard, random_blocks
from tests.workers.ops.harness import normal, packed, shard_of
from truedraft_workers.ops.gpu.device import open_gpu
from truedraft_workers.ops.gpu.weights import to_device
from truedraft_workers.ops.operands import Count, Rows
from truedraft_workers.quantization.formats import FORMATS
from truedraft_workers.quantization.packed import PackedMatrix
from truedraft_workers.selftest.harness import OpTester

OUTPUTS, DEPTH = 40, 512


def _shard(name):
    if not FORMATS[name].is_quantized:
        return shard_of(normal(OUTPUTS, DEPTH, seed=2).to(FORMATS[name].codec.dtype))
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


def distinct_results(name, epilogue, row_counts, depth):
    """How many different results one row of inputs gets, over all places in passes of each size."""
    gpu, form, count = open_gpu(), FORMATS[name], Count(max(row_counts))
    ops = gpu_ops(gpu)
    if form.is_quantized:
        panels = form.codec.example(192, depth, OpTester(ops)).contiguous()
    else:
        panels = packed(shard_of(normal(192, depth, seed=2).to(form.codec.dtype))).panels
    x = Rows(gpu.place(normal(1, depth, seed=1).expand(count.capacity, depth)), count)
    out, results = ops.allocate(count, 96 if epilogue == "swiglu" else 192), set()
    with ops.record() as program:
        ops.matmul(x, PackedMatrix(panels, None, depth, form), out, epilogue)
    for rows in row_counts:
        count.set(rows)
        out.tensor.fill_(1)
        program.run()
        results |= {row.tobytes() for row in gpu.fetch(out.used())}
    return len(results)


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
