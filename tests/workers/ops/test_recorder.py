"""Recording and replaying ops, and what is refused before it reaches a kernel."""

import gc
import os
import weakref

import pytest
import torch

from tests.workers.ops.harness import (
    blank,
    holding,
    integers,
    make_ops,
    matmul,
    normal,
    packed,
    run,
    same_bytes,
    shard_of,
)
from tests.workers.ops.paged import layout_of, nan_pool
from truedraft_workers.layers.batch import Feed
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.operands import Count, Rows
from truedraft_workers.utils.startup import SetupError

WEIGHT = normal(40, 40, seed=0).bfloat16()
CORES_BEFORE_ANY_OP = os.sched_getaffinity(0)


def test_a_replay_reads_the_rows_and_their_count_afresh(ops):
    count, threaded = Count(20), make_ops(threads=3)
    x, hidden, out = (Rows.allocate(count, 40) for _ in range(3))
    with threaded.record() as program:
        threaded.matmul(x, packed(shard_of(WEIGHT)), hidden)
        threaded.matmul(hidden, packed(shard_of(WEIGHT)), out)

    for rows in (3, 20, 0, 1):
        count.set(rows)
        x.used().copy_(normal(rows, 40, seed=rows))
        program.run()
        assert same_bytes(out.used(), matmul(ops, matmul(ops, x.used(), WEIGHT), WEIGHT))


def test_python_steps_run_in_order_between_native_ones(ops):
    x = holding(torch.ones(1, 1))
    with ops.record() as program:
        ops.soft_cap(x, 2.0, None)
        program.call(lambda: x.used().add_(1))
        ops.soft_cap(x, 5.0, None)
    assert x.used().item() == 1

    program.run()

    assert x.used().item() == 15


def test_a_program_keeps_its_operands_and_threads_alive():
    ops, weight, out = make_ops(threads=2), torch.full((8,), 3.0), blank(2, 8)
    with ops.record() as program:
        ops.rms_norm(holding(torch.ones(2, 8)), weight, 0.0, out)
    held = weakref.ref(weight)
    del ops, weight
    gc.collect()

    assert held() is not None
    program.run()
    assert out.used().tolist() == [[3.0] * 8] * 2


def test_the_calling_thread_is_not_left_pinned(ops):
    matmul(ops, normal(1, 40, seed=0), WEIGHT)

    assert os.sched_getaffinity(0) == CORES_BEFORE_ANY_OP


def misfits():
    x, narrow, weight = blank(1, 40), blank(1, 32), packed(shard_of(WEIGHT))
    layout, cache, zero = layout_of(Feed()), nan_pool(1, 2, 16, torch.float32), integers([0])
    return [
        ("matmul", narrow, weight, x),
        ("matmul", x, weight, narrow),
        ("matmul", x, weight, x, "swiglu"),
        ("rms_norm", x, torch.ones(32), 1e-5, x),
        ("rms_norm", x, torch.ones(40), 1e-5, narrow),
        ("embed", zero, weight, range(40), 1.0, narrow),
        ("embed", zero, weight, range(65), 1.0, x),
        ("merge_owned", x, narrow),
        ("select_rows", x, None, narrow),
        ("rope_angles", zero, torch.ones(16), x),
        ("rope_and_cache", narrow, x, x, None, blank(1, 16), layout, cache),
        ("rope_and_cache", narrow, narrow, narrow, None, x, layout, cache),
        ("attention", x, layout, cache, range(2), 1, 1.0, x),
        ("pick", x, 0, torch.zeros(1), torch.zeros(1, dtype=torch.uint64), x),
        ("all_gather", x, [range(32)]),
        ("all_gather", x, [range(32), range(32, 40)]),
    ]


@pytest.mark.parametrize("call", misfits(), ids=lambda call: call[0])
def test_operands_that_do_not_fit_are_refused(ops, call):
    with pytest.raises(ValueError, match="do not fit each other"):
        run(ops, *call)


def test_more_rows_than_the_buffers_hold_are_refused():
    with pytest.raises(ValueError, match="5 rows do not fit in buffers of 4"):
        Count(4).set(5)


def test_an_unknown_kernel_set_is_refused_with_the_choices():
    with pytest.raises(SetupError, match=r"TRUEDRAFT_ISA=mmx .* has .*portable"):
        kernel_sets.choose("mmx")
