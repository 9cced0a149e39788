"""Runs one op on plain tensors. Operands sit among NaNs, so a stray read or write shows."""

import math

import torch

from tests.support.ranks import some_cores
from truedraft_workers.distributed.communicator import SingleRank
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.cpu.ops import CpuOps
from truedraft_workers.ops.operands import PICK_WIDTH, Count, Layout, Rows
from truedraft_workers.quantization.packed import MatrixShard, Quantizer, pack
from truedraft_workers.utils.arena import Arena

WEIGHT_FORMATS = (torch.bfloat16, torch.float16, torch.float32)
CACHE_FORMATS = (torch.bfloat16, torch.float32)
QUANTIZATIONS = ("int8", "int4")
_MARGIN = 17
_ARENA = Arena()


def make_ops(kernel_set=None, threads=1, dtype="auto", comm=None, kind=CpuOps):
    return kind(some_cores(threads), kernel_sets.choose(kernel_set), dtype, comm or SingleRank())


def normal(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def integers(values):
    return torch.tensor(list(values), dtype=torch.int32)


def same_bytes(a, b):
    return a.shape == b.shape and a.numpy().tobytes() == b.numpy().tobytes()


def assert_close(actual, expected, within):
    """Compares with a float64 reference, to a fraction of its largest magnitude."""
    limit = within * expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=limit)


def blank(rows, width):
    count = Count(rows + 1)
    count.set(rows)
    whole = Rows(torch.full((rows + 1, width + 2 * _MARGIN), math.nan), count)
    return whole.columns(range(_MARGIN, _MARGIN + width))


def holding(values):
    x = blank(*values.shape)
    x.used().copy_(values)
    return x


def contents(x):
    whole = x.tensor._base
    for margin in (whole[:, :_MARGIN], whole[:, -_MARGIN:], whole[x.count.get() :]):
        assert margin.isnan().all(), "the op wrote outside its rows and columns"
    return x.used().clone()


def run(ops, op, *operands):
    with ops.record() as program:
        getattr(ops, op)(*operands)
    program.run()


def shard_of(weight, bias=None):
    outputs, depth = weight.shape
    return MatrixShard(
        range(outputs), depth, weight.dtype, lambda span: weight[span.start : span.stop], bias
    )


def packed(*shards, alternate=False, quantize=None, kernel_set=None, threads=1):
    quantizer = quantize and Quantizer(
        quantize, some_cores(threads).pins, kernel_sets.choose(kernel_set)
    )
    return pack(shards, _ARENA, alternate=alternate, quantizer=quantizer)


def matmul(ops, x, weight, bias=None, *, onto=None, quantize=None):
    out = blank(len(x), len(weight)) if onto is None else holding(onto)
    epilogue = "store" if onto is None else "add"
    run(ops, "matmul", holding(x), packed(shard_of(weight, bias), quantize=quantize), out, epilogue)
    return contents(out)


def swiglu(ops, x, gate, up, gate_bias=None, up_bias=None, *, quantize=None):
    out = blank(len(x), len(gate))
    weight = packed(
        shard_of(gate, gate_bias), shard_of(up, up_bias), alternate=True, quantize=quantize
    )
    run(ops, "matmul", holding(x), weight, out, "swiglu")
    return contents(out)


def rms_norm(ops, x, weight, eps):
    out = blank(*x.shape)
    run(ops, "rms_norm", holding(x), weight, eps, out)
    return contents(out)


def embed(ops, tokens, table, first_id=0, scale=1.0, *, quantize=None):
    out = blank(len(tokens), table.shape[1])
    ids = range(first_id, first_id + len(table))
    run(ops, "embed", integers(tokens), packed(shard_of(table), quantize=quantize), ids, scale, out)
    return contents(out)


def rope_angles(ops, positions, frequencies):
    out = blank(len(positions), 2 * len(frequencies))
    run(ops, "rope_angles", integers(positions), frequencies, out)
    return contents(out)


def soft_cap(ops, logits, multiplier, cap):
    x = holding(logits)
    run(ops, "soft_cap", x, multiplier, cap)
    return contents(x)


def select_columns(ops, x, indices):
    out = blank(len(x), len(indices))
    run(ops, "select_columns", holding(x), integers(indices), out)
    return contents(out)


def convolve(ops, x, base, dynamic, lengths, onto=None):
    """The rows are those of sequences of these lengths."""
    table = integers(sequence for sequence, rows in enumerate(lengths) for _ in range(rows))
    out = blank(*x.shape) if onto is None else holding(onto)
    epilogue = "store" if onto is None else "add"
    run(ops, "convolve", holding(x), base, holding(dynamic), Layout(*[table] * 6), out, epilogue)
    return contents(out)


def rescore(ops, logits, kept, a, b, table, *, quantize=None):
    out = holding(logits)
    run(
        ops, "rescore", *map(holding, (kept, a, b)), packed(shard_of(table), quantize=quantize), out
    )
    return contents(out)


def pick(ops, logits, temperature=0.0, keys=None, first_id=0):
    """A row of the result is the best score, its id and the mass, then the runners-up."""
    rows = len(logits)
    temperatures = torch.as_tensor(temperature).expand(rows).contiguous()
    noise_keys = torch.tensor([0] * rows if keys is None else keys, dtype=torch.uint64)
    out = blank(rows, PICK_WIDTH)
    run(ops, "pick", holding(logits), first_id, temperatures, noise_keys, out)
    return contents(out)[:, [1, 2, 0, *range(3, PICK_WIDTH)]]
