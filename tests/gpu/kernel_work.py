"""What the tests of kernels run in Triton's process."""

import importlib
import pkgutil
from dataclasses import dataclass, replace

import numpy as np
import torch

from tests.support.ranks import some_cores
from truedraft_workers.config.model import Router
from truedraft_workers.distributed.communicator import Nccl, SingleRank
from truedraft_workers.layers.batch import Batch, Feed
from truedraft_workers.ops.gpu import kernels
from truedraft_workers.ops.gpu.device import Gpu, measure_peaks, open_gpu
from truedraft_workers.ops.operands import Count, KvPages, Rows
from truedraft_workers.protocol.rank_config import Group, Limits
from truedraft_workers.quantization.formats import FORMATS
from truedraft_workers.quantization.packed import PackedMatrix
from truedraft_workers.selftest.harness import Check
from truedraft_workers.selftest.run import CHECKS, check_ops, run_on_gpu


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


_IN_OWN_ORDERS = (
    Check("matmul_by_group, each with its order of inputs", _groups, "auto"),
    Check("expert_matmul and mix_experts, each with its order of inputs", _experts, "auto"),
)
BY_NAME = {check.name: check for check in (*CHECKS, *_IN_OWN_ORDERS)}


def traced_gpu():
    gpu = open_gpu()
    gpu.traces = True
    return gpu


def gpu_ops(gpu, dtype="auto"):
    from truedraft_workers.ops.gpu.ops import GpuOps

    return GpuOps(gpu, some_cores(1), dtype, SingleRank())


def passes(name):
    ((_, passed),) = check_ops(traced_gpu(), [BY_NAME[name]])
    return passed


def passes_with_a_gain(gain):
    def scale(tester):
        with tester.run() as ops:
            on_gpu = ops.kernel_set == "triton"
            ops.soft_cap(tester.rows(tester.count(2), 9), gain if on_gpu else 1.0, None)

    return dict(check_ops(open_gpu(), [Check("scale", scale)]))["scale"]


def misuse(kind):
    """Each is something that the plain interpreter would let pass."""
    gpu, count = traced_gpu(), Count(20)
    ops = gpu_ops(gpu)
    x, rows = ops.allocate(count, 4), torch.arange(20, dtype=torch.int32)
    count.set(9)
    with ops.record() as program:
        if kind == "host rows":
            ops.select_rows(x, None, Rows.allocate(count, 4))
        elif kind == "numpy":
            x.tensor.numpy()
        elif kind == "host values":
            x.tensor[0] = torch.ones(4)
        elif kind == "outside":
            ops.select_rows(x, rows + 12, ops.allocate(count, 4))
        elif kind == "programs":
            ops.select_rows(x, rows.flip(0) % 9, x)
        elif kind == "threads":
            ops.select_columns(x, rows[:4].flip(0), x)
    program.run()


def copies_of_counts(counts):
    """How many rows each run of one program copies."""
    gpu, count = open_gpu(), Count(40)
    ops = gpu_ops(gpu)
    x, out = Rows(gpu.place(torch.ones(40, 1)), count), ops.allocate(count, 1)
    with ops.record() as program:
        ops.select_rows(x, None, out)
    copied = []
    for rows in counts:
        out.tensor.zero_()
        count.set(rows)
        program.run()
        copied.append(int(gpu.fetch(out.tensor).sum()))
    return copied, len(program._graphs)


def gathered_in_a_graph(rendezvous):
    """What a group of one receives when a graph with its gather is replayed."""
    gpu = open_gpu()
    group, (received, sent) = (
        Nccl(gpu.device, Group(1, "nccl", rendezvous), 0),
        gpu.zeros((2, 4), torch.float32),
    )
    group.gather(received, sent)
    replay = gpu.capture([lambda: group.gather(received, sent)])
    sent += 7
    replay()
    return gpu.fetch(received).tolist()


def sees_no_later_nan():
    """Whether each row of a run is finite, when the third has a value that is not."""
    gpu, batch, feed = open_gpu(), Batch(Limits(16, 1, 0, 4, 1)), Feed()
    feed.add_sequence([0], 0, [0] * 4)
    batch.load(feed)
    ops, inputs = gpu_ops(gpu), torch.ones(4, batch.rows.capacity, 16)
    inputs[2, 2, 5] = torch.inf
    q, k, v, angles = (Rows(gpu.place(each), batch.rows) for each in inputs)
    cache = KvPages(gpu.zeros((1, 1, 2, 256), torch.bfloat16), 16)
    with ops.record() as program:
        ops.rope_and_cache(q, k, v, None, angles, batch.layout, cache)
        ops.attention(q, batch.layout, cache, range(1), 1, 0.25, v)
    program.run()
    return np.isfinite(gpu.fetch(v.used())).all(1).tolist()


def attends_alike_far_into_memory():
    """Rows and pages more than 2^31 elements from their starts. The rest is never touched."""
    gpu, outputs = open_gpu(), []
    ops, inputs = gpu_ops(gpu), torch.randn(3, 50, generator=torch.Generator().manual_seed(0))
    for stride, page in ((64, 1), (2**30 + 64, 2**22 + 1)):
        batch, feed = Batch(Limits(16, 1, 0, 2, page + 1)), Feed()
        feed.add_sequence([page], 0, [0] * 3)
        batch.load(feed)
        buffer = gpu.zeros((2 * stride + 66,), torch.float32).as_strided((3, 50), (stride, 1))
        buffer.copy_(inputs)
        q, k, v, angles = (
            Rows(buffer, batch.rows).columns(range(50)[n:][:16]) for n in (0, 16, 32, 48)
        )
        cache = KvPages(gpu.zeros((page + 1, 1, 2, 256), torch.bfloat16), 16)
        with ops.record() as program:
            ops.rms_norm(v, torch.ones(16), 1e-6, v)
            ops.rope_and_cache(q, k, v, None, angles, batch.layout, cache)
            ops.attention(q, batch.layout, cache, range(1), 1, 0.25, v)
            ops.gate(v, k, v)
        program.run()
        outputs.append(gpu.fetch(v.tensor))
    return bool(np.isfinite(outputs[0]).all()) and outputs[0].tobytes() == outputs[1].tobytes()


def options_that_no_kernel_reads():
    from truedraft_workers.ops.gpu.kernels import sampling

    named = [id(each) for each in vars(sampling).values()]
    return [name for name, word in sampling.OPTION_WORDS.items() if id(word) not in named]


def peaks():
    return tuple(measure_peaks(open_gpu()))


TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


@dataclass(frozen=True)
class Compiled:
    name: str
    key: str
    shared_bytes: int
    source: str
    layouts: str
    assembly: str


class _Driver:
    def __init__(self, target):
        self._target = target

    def get_current_device(self):
        return self._target

    def get_current_stream(self, _):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget(*TARGETS[self._target])


class _Compiler(Gpu):
    """Takes each launch as far as the binary, just as a GPU of that kind would."""

    def __init__(self, target, wanted):
        import triton

        maker, capability, _ = TARGETS[target]
        super().__init__(torch.device("cpu"), target, capability if maker == "cuda" else None)
        triton.runtime.driver.set_active(_Driver(target))
        self._wanted = wanted
        self.compiled = []

    def activate(self):
        pass

    def capture(self, steps):
        return list

    def launch(self, kernel, grid, arguments, constants):
        if self._wanted(name := kernel.function.__name__):
            options = self.options(kernel) | constants
            binary = kernel.function.warmup(*arguments, grid=grid, **options)
            assembly = binary.asm["amdgcn" if "hsaco" in binary.asm else "ptx"]
            assert binary.kernel
            facts = binary.hash, binary.metadata.shared, binary.asm["ttir"], binary.asm["ttgir"]
            self.compiled.append(Compiled(name, *facts, assembly))
        return list


def kernel_names():
    from truedraft_workers.ops.gpu.kernels.common import Kernel

    names = (f"{kernels.__name__}.{each.name}" for each in pkgutil.iter_modules(kernels.__path__))
    members = (each for name in names for each in vars(importlib.import_module(name)).values())
    return sorted({each.function.__name__ for each in members if isinstance(each, Kernel)})


class _TwoRanks:
    index, size = 0, 2

    def gather(self, received, sent):
        pass


def compile_checks(target, names, only=None):
    """Every launch of these checks and of a gather, or the first of each kernel in `only`."""
    left = set(only or ())

    def wanted(name):
        return only is None or (name in left and not left.remove(name))

    gpu = _Compiler(target, wanted)
    for name in names:
        run_on_gpu(gpu, BY_NAME[name])
    ops, count = gpu_ops(gpu), Count(1)
    ops.comm = _TwoRanks()
    count.set(1)
    with ops.record() as program:
        ops.all_gather(ops.allocate(count, 3), [range(2), range(2, 3)])
    program.run()
    return gpu.compiled


def binaries_of_norms(places):
    """For each offset and stride of the rows."""
    gpu, count = _Compiler("sm_80", bool), Count(1)
    ops = gpu_ops(gpu)
    count.set(1)
    with ops.record() as program:
        for offset, stride in places:
            x = ops.allocate(count, stride).columns(range(offset, offset + 32))
            ops.rms_norm(x, torch.ones(32), 1e-6, x)
    program.run()
    return [each.key for each in gpu.compiled]
