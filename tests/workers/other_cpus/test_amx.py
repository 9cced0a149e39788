"""The `amx` kernel set. Without the hardware, `test_amx_model.py` runs this file on a model."""

from functools import partial

import pytest
import torch

from tests.families.replicas import answers, replica
from tests.support.coordinator import make_request, run_requests
from tests.support.decoding import LIMITS, Job, decode, random_prompt
from tests.support.published import save_published
from tests.support.ranks import LocalRanks
from tests.support.tiny import save_tiny
from tests.support.tiny_families import family_model
from tests.workers.ops import harness
from tests.workers.ops.harness import assert_close, make_ops, normal, same_bytes
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.kernel_sets import AMX, PORTABLE

pytestmark = pytest.mark.skipif(
    kernel_sets.amx_obstacle() is not None, reason=str(kernel_sets.amx_obstacle())
)

# Every height of one tile and of two, then several tiles, shared staging and two bands.
ROW_COUNTS = (*range(35), 70, 250)
# The depth takes two pieces of bf16.
X = normal(250, 1100, seed=0) * normal(250, 1100, seed=1).exp()
GATE, UP = (normal(2, 45, 1100, seed=2) / 40).bfloat16()
BIASES = normal(2, 45, seed=3)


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
    product, ops = partial(op, quantize=quantize), make_ops(AMX, threads)
    expected = product(make_ops(PORTABLE if quantize else AMX, 2), slice(None))
    assert expected.isfinite().all()

    for count in ROW_COUNTS:
        rows = [(7 * count - row) % len(X) for row in range(count)]
        assert same_bytes(product(ops, rows), expected[rows]), f"with {count} rows"


@pytest.mark.parametrize(
    ("dtype", "form"),
    [("float32", torch.bfloat16), ("auto", torch.float16), ("auto", torch.float32)],
    ids=str,
)
def test_other_formats_keep_the_bytes_of_class_fma(dtype, form):
    product = partial(add, rows=slice(5), weight=UP.to(form))
    assert same_bytes(product(make_ops(AMX, dtype=dtype)), product(make_ops(PORTABLE, dtype=dtype)))


def test_a_nan_stays_in_its_own_row():
    ops, x = make_ops(AMX), X[:20].clone()
    clean = harness.matmul(ops, x, UP)
    x[17, 0] = torch.nan
    product = harness.matmul(ops, x, UP)
    assert product[17].isnan().all()
    assert same_bytes(product[torch.arange(20) != 17], clean[torch.arange(20) != 17])


def test_a_model_keeps_the_promise_within_its_own_class(tmp_path):
    target = open_checkpoint(str(save_tiny(tmp_path, num_hidden_layers=2)))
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
