"""The start-up check fails closed, and a fixed width times only a few passes."""

import pytest

from tests.support.decoding import LIMITS, Job, decode, random_prompt
from tests.support.ranks import LocalRanks
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.cpu.ops import CpuOps
from truedraft_workers.ops.operands import Rows
from truedraft_workers.protocol.plan import pages_for
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.utils.startup import SetupError

SETS = kernel_sets.available()
JOBS = [Job(random_prompt(30, 0), 8)]

needs_a_second_set = pytest.mark.skipif(len(SETS) < 2, reason="this CPU has one kernel set")


@pytest.fixture(scope="module")
def target(tiny):
    return tiny(num_hidden_layers=2)


@pytest.fixture(scope="module")
def plain(target):
    with LocalRanks(target, None, LIMITS) as ranks:
        return decode(ranks, JOBS)


@pytest.fixture
def spoil(monkeypatch):
    """Makes an op's results a little too large, in passes of some sizes, on some ops."""

    def spoil_op(op, rows=lambda count: count > 1, where=lambda ops: ops.kernel_set == SETS[0]):
        sound = getattr(CpuOps, op)

        def record(ops, *operands, **options):
            sound(ops, *operands, **options)
            out = [operand for operand in operands if isinstance(operand, Rows)][-1]
            if where(ops):
                ops._program.call(lambda: rows(out.count.get()) and out.used().mul_(1 + 2**-12))

        monkeypatch.setattr(CpuOps, op, record)

    return spoil_op


@pytest.mark.parametrize("allow_inexact", [False, True])
@pytest.mark.parametrize("kernel_set", SETS)
def test_our_kernels_pass(target, kernel_set, allow_inexact):
    with LocalRanks(target, None, LIMITS, isa=kernel_set, allow_inexact=allow_inexact) as ranks:
        info = ranks.info
    assert (info.kernel_set, info.exact, info.warnings) == (kernel_set, True, ())


@needs_a_second_set
@pytest.mark.parametrize("op", ["matmul", "rms_norm", "attention"])
def test_a_row_dependent_op_is_replaced_with_a_warning(target, plain, spoil, op):
    spoil(op)
    with LocalRanks(target, None, LIMITS) as ranks:
        assert decode(ranks, JOBS, chunk=1) == decode(ranks, JOBS) == plain
    (warning,) = ranks.info.warnings
    assert f"the {SETS[0]} kernel set failed" in warning and "rows beside it" in warning
    assert (ranks.info.kernel_set, ranks.info.exact) == (SETS[1], True)


def test_only_allow_inexact_keeps_it_and_then_the_rank_says_so(target, plain, spoil):
    spoil("matmul")
    with LocalRanks(target, None, LIMITS, allow_inexact=True) as ranks:
        assert decode(ranks, JOBS, chunk=1) == plain != decode(ranks, JOBS)
    (warning,) = ranks.info.warnings
    assert "--allow-inexact keeps it" in warning
    assert (ranks.info.kernel_set, ranks.info.exact) == (SETS[0], False)
    assert ranks.info.system_fingerprint.startswith("inexact-")


@needs_a_second_set
@pytest.mark.parametrize("height", [2, 9, 13, 250])
def test_a_fault_at_one_tile_height_on_one_rank_moves_every_rank(target, plain, spoil, height):
    spoil(
        "matmul",
        rows=lambda count: count == height,
        where=lambda ops: ops.kernel_set == SETS[0] and ops.comm.index == 1,
    )
    with LocalRanks(target, None, LIMITS, 2) as ranks:
        assert decode(ranks, JOBS, chunk=height) == plain
    for rank in ranks.ranks:
        assert rank.info.kernel_set == SETS[1]
        assert "differed from the portable" in rank.info.warnings[0]


def test_a_rank_with_no_exact_kernels_does_not_start(target, spoil):
    spoil("matmul", where=lambda ops: True)
    with pytest.raises(SetupError, match="no kernel set keeps results exact"):
        LocalRanks(target, None, LIMITS)


def test_the_vendor_s_matmul_is_replaced_by_ours(target, plain):
    with LocalRanks(target, None, LIMITS, matmul="vendor") as ranks:
        assert decode(ranks, JOBS) == plain
    (warning,) = ranks.info.warnings
    assert warning.startswith("--matmul vendor failed")
    assert (ranks.info.matmul, ranks.info.exact, ranks.info.kernel_set) == ("exact", True, SETS[0])


def test_the_vendor_s_matmul_runs_when_it_is_allowed(target, plain):
    with LocalRanks(target, None, LIMITS, matmul="vendor", allow_inexact=True) as ranks:
        assert decode(ranks, JOBS) != plain
    assert (ranks.info.matmul, ranks.info.exact) == ("vendor", False)


def test_the_check_runs_under_the_smallest_limits(target, spoil):
    spoil("matmul")
    least = Limits(context_length=2, sequences=1, width=0, prefill_tokens=1, pages=1)
    with LocalRanks(target, None, least, allow_inexact=True) as ranks:
        assert not ranks.info.exact


@pytest.mark.parametrize(
    ("context_length", "width", "rows"),
    [
        (64, 0, (1, 12, 24)),
        (2, 1, (1, 2, 12, 24)),
        (64, 11, (1, 12, 24)),
        (64, 40, (1, 12, 24, 32)),
    ],
)
def test_a_fixed_width_times_a_few_passes_and_stays_fixed(tiny, context_length, width, rows):
    limits = Limits(context_length, 1, width, prefill_tokens=1, pages=pages_for(context_length))
    with LocalRanks(tiny(), None, limits) as ranks:
        costs = ranks.info.rough_costs
    assert ranks.info.costs is None
    assert costs.verify.rows == rows and min(costs.verify.seconds) > 0
