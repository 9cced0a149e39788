"""A tiny model through the Triton back end, with the real planner and coordinator."""

import functools

import pytest

from benchmarks import gpu_decode
from tests.gpu import model_work as work
from tests.gpu.checkpoints import TARGET
from tests.support.coordinator import make_request
from tests.support.decoding import random_prompt
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.utils.startup import SetupError

# The noise that they share makes a random drafter agree with its target now and then.
REQUESTS = [
    make_request("sampled", random_prompt(14, 0), 9, temperature=5.0, seed=1),
    make_request("greedy", random_prompt(3, 1), 3),
]


@functools.cache
def plain(device, target):
    return device(work.generate, target, REQUESTS, max_running_requests=1, checked=True)


def test_a_dflash_drafter_and_a_batch_change_no_byte(device, pair):
    target, drafter = pair
    drafted = device(work.generate, target, REQUESTS, draft=drafter, width=3, prefill_chunk=9)
    assert 0 < drafted.accepted < drafted.proposed
    assert drafted.answers == plain(device, target).answers


@pytest.mark.full
def test_a_prefix_comes_back_from_disk(device, pair, tmp_path):
    request = make_request("a", random_prompt(18, 0), 4, temperature=5.0, seed=1)
    options = {"draft": pair[1], "width": 3, "tp": 2, "cache_dir": tmp_path}
    cold, warm = (device(work.generate, pair[0], [request], **options) for _ in range(2))
    assert (cold.cached, warm.cached) == ([0], [16])
    assert (warm.answers, warm.accepted) == (cold.answers, cold.accepted)


def test_it_gives_the_cpu_s_tokens_in_a_class_of_its_own(device, pair):
    ours, cpu = plain(device, pair[0]), device(work.generate, pair[0], REQUESTS, device="cpu")
    assert ours.tokens == cpu.tokens
    info = ours.info
    assert (info.kernel_set, info.exact) == ("triton", True)
    assert info.numerics_class != cpu.info.numerics_class
    assert info.system_fingerprint.startswith(f"{info.numerics_class}-v{info.numerics_version}-")


def test_three_uneven_ranks_change_no_byte_and_compile_the_same_kernels(device, pair):
    expected = plain(device, pair[0])
    split = device(work.generate, pair[0], REQUESTS[1:], tp=3)
    assert split.answers == expected.answers[1:]
    assert {name for name, *_ in split.variants - expected.variants} <= {
        "select_rows",
        "spread_shards",
    }


@pytest.mark.parametrize("kv_dtype", ["int8", pytest.param("auto", marks=pytest.mark.full)])
def test_a_side_branch_and_what_is_kept_of_it_have_the_bytes_of_a_chain(device, pair, kv_dtype):
    branch, chain = device(work.logits_down_a_branch, pair[0], kv_dtype=kv_dtype)
    assert branch == chain


def test_a_greedy_answer_brings_back_no_logits(interpreter, pair):
    request = make_request("greedy", (1, 2), 2, trace=False)
    assert 0 < interpreter(work.generate, pair[0], [request]).fetched_bytes < 100


@pytest.mark.full
@pytest.mark.parametrize("draft", ["dflash", "self", "model", "lookup"])
@pytest.mark.parametrize("formats", [{"quantize": "int8"}, {"dtype": "float32"}], ids=str)
def test_options_give_the_same_bytes_with_any_drafter(device, pair, draft, formats):
    sampling = SamplingParams(
        5.0, 1, top_k=90, top_p=0.9, presence_penalty=0.5, logit_bias=((7, 30.0),)
    )
    request = make_request("processed", (7, 7, 7, 9, 7, 7), 8, sampling=sampling, logprobs=2)
    draft = {"dflash": pair[1], "model": pair[0]}.get(draft, draft)
    expected = device(work.generate, pair[0], [request], **formats)
    drafted = device(work.generate, pair[0], [request], draft=draft, width=3, **formats)
    assert drafted.answers == expected.answers and drafted.accepted > 0


@pytest.mark.full
def test_a_row_dependent_op_stops_the_start_unless_it_is_allowed(device, pair):
    with pytest.raises(SetupError, match=r"the GPU back end on .* changed with the rows beside it"):
        device(work.start_with_a_fault, pair[0])
    info = device(work.start_with_a_fault, pair[0], allow_inexact=True)
    assert not info.exact and info.system_fingerprint.startswith("inexact-")


def test_the_plan_holds_what_a_rank_allocates(interpreter, pair):
    options = {"draft": pair[1], "width": 3, "max_running_requests": 32}
    planned, allocated = interpreter(work.planned_and_allocated, pair[0], **options)
    assert allocated <= planned < 2 * allocated


@pytest.mark.full
def test_the_benchmark_times_a_step_against_its_bytes(interpreter, capsys):
    figures = interpreter(work.benchmark, TARGET, 16, 1, [8])
    assert figures.step_bytes == 2 * (257 * 64 + 3 * 40 * 64 + 96 * 64 + 3 * 64) + 16 * 64
    assert figures.prefills[8][1] == 2 * 8 * (3 * 40 * 64 + 96 * 64 + 8 * 32)
    assert not gpu_decode.report(figures)
    assert "times one row" in capsys.readouterr().out
