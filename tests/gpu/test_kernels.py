"""Each op against the CPU's, and the hazards of a GPU that the plain interpreter would hide."""

import pytest

from tests.gpu import kernel_work as work

# Every kernel, every format of caches, and every kind of code, scale and offset of weights.
SAMPLE = {
    *(name for name in work.BY_NAME if "," not in name or name.startswith("route")),
    *(f"matmul, {name}" for name in ("bf16", "bf16 by bf16", "f16", "fp8", "int4", "q2_k")),
    *(f"matmul, {name} by int8" for name in ("q5_1", "mxfp4", "ggml_nvfp4")),
    "matmul, mixed formats",
    "matmul with add and swiglu, bf16 by bf16",
    "geglu and experts with biases, bf16 by bf16",
    "geglu and experts with biases, int8",
    "matmul_by_group, fp8",
    "matmul_by_group, each with its order of inputs",
    "expert_matmul and mix_experts, int8",
    "embed, int4",
    "rescore, int8",
    "rope_and_cache and attention, int8",
    "attention, in a window",
    "attention, to chosen groups",
    "attention, with a cap and sinks",
    "convolve_history, without SiLU",
    "attention, of a prompt",
    "store_rows and latent_attention, bf16",
    "select_entries, int8",
}
assert work.BY_NAME.keys() >= SAMPLE
NAMES = [
    name if name in SAMPLE else pytest.param(name, marks=pytest.mark.full) for name in work.BY_NAME
]


@pytest.mark.parametrize("name", NAMES)
def test_an_op_agrees_with_the_cpu_s(device, name):
    assert device(work.passes, name)


@pytest.mark.parametrize(
    ("gain", "passes"), [(1 + 2e-6, True), (1 + 3e-5, False), (float("nan"), False)]
)
def test_a_check_fails_beyond_its_tolerance(device, gain, passes):
    assert device(work.passes_with_a_gain, gain) == passes


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("host rows", "out of select_rows is not on the GPU"),
        ("numpy", "cannot become an array"),
        ("host values", "mixes the host's memory"),
        ("outside", "goes outside its operands"),
        ("programs", "programs of select_rows race"),
        ("threads", "threads of select_columns race"),
    ],
)
def test_the_simulator_refuses_what_would_fail_on_a_gpu(interpreter, kind, cause):
    with pytest.raises(Exception, match=cause):
        interpreter(work.misuse, kind)


def test_a_graph_serves_every_row_count_up_to_its_bound(device):
    counts = [9, 16, 12, 0, 1, 33, 40, 1]
    assert device(work.copies_of_counts, counts) == (counts, 3)


def test_a_graph_can_hold_a_gather_over_nccl(gpu, tmp_path):
    assert gpu(work.gathered_in_a_graph, str(tmp_path / "group")) == [7] * 4


def test_a_value_that_is_not_finite_spoils_only_the_rows_that_see_it(device):
    assert device(work.sees_no_later_nan) == [True, True, False, False]


def test_offsets_do_not_overflow_32_bits(device):
    assert device(work.attends_alike_far_into_memory)


def test_the_logits_processor_knows_every_sampling_option(interpreter):
    assert interpreter(work.options_that_no_kernel_reads) == []


def test_the_probes_give_rates(device):
    bytes_per_second, flops = device(work.peaks)
    assert 1e7 < bytes_per_second < 1e14 and 1e6 < flops < 1e17
