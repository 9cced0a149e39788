"""The `amx` kernel set. Without the hardware, `test_amx_model.py` runs this file on a model."""

import ctypes
from functools import partial

import pytest
import torch

from tests.families.replicas import answers, replica
from tests.support.coordinator import make_request, run_requests
from tests.support.decoding import LIMITS, Job, decode, random_prompt
from tests.support.published import save_published
from tests.support.ranks import LocalRanks, some_cores
from tests.support.tiny import save_tiny
from tests.support.tiny_families import family_model
from tests.workers.ops import harness
from tests.workers.ops.harness import assert_close, make_ops, normal, same_bytes
from tests.workers.ops.test_tiling import LAYOUTS, product, random_matrix
from truedraft_workers.config.model import Router
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.kernel_sets import AMX, PORTABLE
from truedraft_workers.quantization.formats import FORMATS
from truedraft_workers.selftest.run import CHECKS, check_kernel_set

pytestmark = pytest.mark.skipif(
    kernel_sets.amx_obstacle() is not None, reason=str(kernel_sets.amx_obstacle())
)

# Every height of one tile and of two, then several tiles, shared staging and two bands.
ROW_COUNTS = (*range(35), 70, 250)
# The depth takes two pieces of bf16.
X = normal(250, 1100, seed=0) * normal(250, 1100, seed=1).exp()
GATE, UP = (normal(2, 45, 1100, seed=2) / 40).bfloat16()
BIASES = normal(2, 45, seed=3)
# One coding for each kind of scaling after the tiles, and the largest levels times subscales.
SAMPLE = ("q8_0", "q4_1", "q2_k", "q4_k", "q6_k", "iq4_xs")
IN_INTEGERS = [
    pytest.param(name, marks=() if name in SAMPLE else pytest.mark.full)
    for name in LAYOUTS
    if FORMATS[name].int8_activations
]


def add(ops, rows, quantize=None, weight=UP):
    return harness.matmul(ops, X[rows], weight, BIASES[0], onto=X[rows, :45], quantize=quantize)


def swiglu(ops, rows, quantize=None):
    return harness.swiglu(ops, X[rows], GATE, UP, *BIASES, quantize=quantize)


def test_a_product_matches_float64():
    expected = X.bfloat16().double() @ UP.double().T + BIASES[0] + X[:, :45]
    assert_close(add(make_ops(AMX), slice(None)), expected, 5e-6)


def test_bf16_goes_through_the_tiles():
    """Their order of summation shows."""
    assert not same_bytes(add(make_ops(AMX), [0]), add(make_ops(PORTABLE), [0]))


def test_a_sum_that_never_rounds_is_exact():
    x, weight = (X[:33] * 4).round().clamp(-99, 99), (UP * 400).round()
    assert torch.equal(harness.matmul(make_ops(AMX), x, weight), x @ weight.float().T)


@pytest.mark.parametrize("threads", [1, pytest.param(3, marks=pytest.mark.full)])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("op", [add, pytest.param(swiglu, marks=pytest.mark.full)])
def test_a_row_has_the_same_bytes_among_any_rows(op, quantize, threads):
    """Integer sums are exact, so quantized products also have the bytes of class `fma`."""
    multiply, ops = partial(op, quantize=quantize), make_ops(AMX, threads)
    expected = multiply(make_ops(PORTABLE if quantize else AMX, 2), slice(None))
    assert expected.isfinite().all()

    for count in ROW_COUNTS:
        rows = [(7 * count - row) % len(X) for row in range(count)]
        assert same_bytes(multiply(ops, rows), expected[rows]), f"with {count} rows"


@pytest.mark.parametrize("name", IN_INTEGERS)
@pytest.mark.parametrize("depth", [570, pytest.param(530, marks=pytest.mark.full)])
def test_every_coding_has_the_bytes_of_class_fma(name, depth):
    """The last group is short, with an even number of blocks and with an odd one."""
    matrix, x = random_matrix(name, 3, depth), X[:67, :depth].clone()
    x[1], x[2] = x[1].sign(), 1
    expected = product(make_ops(PORTABLE), x, matrix, 90)
    assert expected.isfinite().all()

    for threads, count in ((1, 31), (1, 32), (5, 40), (2, 67)):
        y = product(make_ops(AMX, threads), x[:count], matrix, 90)
        assert same_bytes(y, expected[:count]), f"with {count} rows"


@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
def test_experts_with_many_rows_and_with_few_have_the_bytes_of_class_fma(name):
    logits = normal(70, 4, seed=5) + torch.tensor([0, 9, -9, -2])
    x, matrix = harness.holding(X[:70, :320]), random_matrix(name, 4, 320)

    def placed(ops):
        with ops.record() as program:
            routes = ops.route(harness.holding(logits), Router(4, 2))
            ops.expert_matmul(x, matrix, routes, out := ops.allocate(routes.pairs, 32))
        program.run()
        return out.used()

    assert same_bytes(placed(make_ops(AMX, 2)), placed(make_ops(PORTABLE)))


@pytest.mark.parametrize("name", ["bf16", "q4_0", "q4_k"])
def test_rows_too_many_for_the_cache_have_the_bytes_of_a_few(name):
    ops, matrix, x = make_ops(AMX), random_matrix(name, 2, 2300), normal(7, 2300, seed=4)
    rows = torch.arange(131) % 7
    assert same_bytes(product(ops, x[rows], matrix, 60), product(ops, x, matrix, 60)[rows])


@pytest.mark.parametrize(
    ("name", "rows", "multiplications"),
    [("q4_k", 31, 0), ("q4_k", 32, 32), ("q6_k", 64, 64), ("q4_0", 32, 32)],
)
def test_codes_take_a_multiplication_for_16_rows_by_16_columns_by_32(name, rows, multiplications):
    count = getattr(ctypes.CDLL(None), "tile_multiplications", None)
    if count is None:
        pytest.skip("only the model counts instructions")
    before = count()
    product(make_ops(AMX), X[:rows, :256], random_matrix(name, 1, 256), 32)
    assert count() - before == multiplications


@pytest.mark.parametrize("everything", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_checks_of_doctor_pass(everything):
    checks = [check for check in CHECKS if everything or check.on_tiles]
    results = dict(check_kernel_set(AMX, some_cores(1), checks))
    assert results and [name for name in results if not results[name]] == []


@pytest.mark.parametrize(
    ("dtype", "form"),
    [("float32", torch.bfloat16), ("auto", torch.float16), ("auto", torch.float32)],
    ids=str,
)
def test_other_formats_keep_the_bytes_of_class_fma(dtype, form):
    ours, portable = (make_ops(name, dtype=dtype) for name in (AMX, PORTABLE))
    assert same_bytes(*(add(ops, slice(5), weight=UP.to(form)) for ops in (ours, portable)))


def test_a_nan_stays_in_its_own_row():
    ops, x = make_ops(AMX), X[:20].clone()
    clean = harness.matmul(ops, x, UP)
    x[17, 0] = torch.nan
    y = harness.matmul(ops, x, UP)
    assert y[17].isnan().all()
    assert same_bytes(y[torch.arange(20) != 17], clean[torch.arange(20) != 17])


def test_a_model_keeps_the_promise_within_its_own_class(tmp_path):
    target = open_checkpoint(str(save_tiny(tmp_path, num_hidden_layers=2, head_dim=32)))
    jobs = [Job(random_prompt(length, length), 12) for length in (3, 40)]
    with LocalRanks(target, None, LIMITS, isa=AMX) as ranks:
        plain = decode(ranks, jobs, chunk=1)
    assert (ranks.info.kernel_set, ranks.info.numerics_class, ranks.info.exact) == (AMX, AMX, True)
    assert ranks.info.system_fingerprint.startswith("amx-")
    with LocalRanks(target, target, LIMITS, 2, isa=AMX, threads=2, draft_quantize="int8") as ranks:
        assert decode(ranks, jobs, width=5) == plain
    with LocalRanks(target, None, LIMITS) as ranks:
        assert decode(ranks, jobs) != plain


def test_the_vendor_s_matmul_cannot_pass_for_the_tiles(tmp_path):
    target = open_checkpoint(str(save_tiny(tmp_path, num_hidden_layers=1)))
    with LocalRanks(target, None, LIMITS, isa=AMX, matmul="vendor") as ranks:
        assert (ranks.info.matmul, ranks.info.kernel_set) == ("exact", AMX)


@pytest.mark.full
@pytest.mark.parametrize(("family", "coded"), [("qwen3_moe", False), ("deepseek_v4", True)])
def test_experts_keep_the_promise(tmp_path, family, coded):
    folder = save_published(tmp_path, family, family_model(family), coded=coded)
    requests = [make_request(length, random_prompt(length, 0), 6) for length in (2, 37)]
    with replica(folder, isa=AMX, prefill_chunk=1) as coordinator:
        plain = [run_requests(coordinator, [request])[0] for request in requests]
    options = {"draft": "self", "draft_quantize": "int8", "width": 3, "tp": 2}
    with replica(folder, isa=AMX, **options) as coordinator:
        assert answers(run_requests(coordinator, requests)) == answers(plain)
