"""GGML's types against the `gguf` package, and matrices and a model that mix them."""

import pytest
import torch

pytest.importorskip("gguf")

from tests.gpu import model_work
from tests.gpu import weight_work as work
from tests.gpu.weight_work import DEPTH, OUTPUTS
from tests.support.coordinator import make_request
from tests.support.ggml import GGML_FORMATS, ggml_type, random_blocks
from tests.support.grid import sampled
from tests.support.written_gguf import llama_tensors, write_llama
from tests.workers.ops.harness import assert_close, normal, same_bytes
from truedraft_workers.quantization.formats import FORMATS

# Rounding these to int8 changes nothing, since every block reaches the largest code.
X = (normal(2, DEPTH, seed=1) * 40).round().clamp(-127, 127)
X[:, ::32] = 127


@pytest.mark.parametrize("name", sampled(GGML_FORMATS, "iq2_xxs"))
def test_a_type_has_the_values_of_the_gguf_package(device, name):
    _, weight = random_blocks(name, OUTPUTS, DEPTH)
    assert torch.equal(device(work.embedded, name), weight)
    for dtype in ("float32", "auto"):
        product = device(work.product, [name], X, dtype, range(OUTPUTS))
        assert_close(product, X.double() @ weight.double().T, 1e-6)


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_row_has_the_same_bytes_in_any_batch(device, dtype):
    x = normal(19, DEPTH, seed=1)
    together, apart = (
        device(work.product, ["q2_k"], rows, dtype, range(9)) for rows in (x, x[13:])
    )
    assert same_bytes(together[13:], apart)


@pytest.mark.parametrize("epilogue", ["store", "add", "swiglu"])
@pytest.mark.parametrize("name", ["bf16", "f16", "f32", "fp8", "int8", "q4_k", "q6_k"])
def test_every_shape_of_tile_gives_a_row_the_same_bytes(gpu, name, epilogue):
    row_counts = 1, 16, 17, 64, 100, 200, 500, 1100
    assert gpu(work.distinct_results, name, epilogue, row_counts, 4352) == 1


@pytest.mark.full
def test_some_outputs_of_a_matrix_in_parts_are_those_of_each_part(device):
    names = "q4_k", "q6_k", "bf16"
    alone = torch.cat([device(work.product, [name], X, "auto", range(64)) for name in names], 1)
    for span in (range(32, 150), range(128, 168), range(64)):
        some = device(work.product, names, X, "auto", span)
        assert same_bytes(some, alone[:, span.start : span.stop])


def test_weights_take_the_memory_that_they_take_on_the_cpu(interpreter):
    names = "q3_k", "q5_0", "iq2_xxs"
    panels = sum(2 * FORMATS[name].panel_bytes(DEPTH) for name in names)
    assert interpreter(work.device_bytes, names) == panels + FORMATS["iq2_xxs"].codec.grid.nbytes


@pytest.fixture(scope="module")
def mixed_model(tmp_path_factory):
    """Its attention's input projections are in two parts, and so are its gate and up."""
    hidden, head, inner = 256, 64, 96
    matrices = {
        "token_embd": ("q5_k", len(llama_tensors()["token_embd.weight"]), hidden),
        "blk.0.attn_q": ("q4_k", hidden, hidden),
        "blk.0.attn_k": ("q4_k", 2 * head, hidden),
        "blk.0.attn_v": ("q6_k", 2 * head, hidden),
        "blk.0.attn_output": ("iq2_xxs", hidden, hidden),
        "blk.0.ffn_gate": ("q2_k", inner, hidden),
        "blk.0.ffn_up": ("iq4_xs", inner, hidden),
        "blk.0.ffn_down": ("q5_0", hidden, inner),
    }
    tensors = {name: torch.ones(hidden).numpy() for name in llama_tensors()}
    for seed, (name, (kind, *shape)) in enumerate(matrices.items()):
        rows, _ = random_blocks(kind, *shape, seed, peak=0.5)
        tensors[f"{name}.weight"] = rows.numpy(), ggml_type(kind)
    sizes = {
        "llama.embedding_length": hidden,
        "llama.feed_forward_length": inner,
        "llama.attention.head_count": hidden // head,
    }
    return str(write_llama(tmp_path_factory.mktemp("gguf") / "a.gguf", sizes, tensors=tensors))


REQUEST = make_request("sampled", (7, 8, 7, 8, 7), 4, temperature=5.0, seed=1)


@pytest.mark.full
def test_a_model_of_mixed_types_has_the_cpu_s_logits(device, mixed_model):
    ours, cpu = (
        device(model_work.generate, mixed_model, [REQUEST], dtype="float32", **options)
        for options in ({}, {"device": "cpu"})
    )
    assert ours.tokens == cpu.tokens
    for own, theirs in zip(ours.traces[0], cpu.traces[0], strict=True):
        assert own.top_logits == pytest.approx(theirs.top_logits, abs=1e-3)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_a_drafter_and_two_ranks_change_no_byte_of_it(device, mixed_model):
    plain = device(model_work.generate, mixed_model, [REQUEST], checked=True)
    options = {"draft": mixed_model, "width": 2, "tp": 2}
    drafted = device(model_work.generate, mixed_model, [REQUEST], **options)
    assert drafted.answers == plain.answers and drafted.accepted > 0


@pytest.mark.full
def test_the_plan_holds_what_a_rank_allocates_for_it(interpreter, mixed_model):
    planned, allocated = interpreter(model_work.planned_and_allocated, mixed_model)
    assert allocated <= planned
