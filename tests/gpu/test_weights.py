"""GGML's types against the `gguf` package, matrices in parts, and inputs in another order."""

import pytest
import torch

pytest.importorskip("gguf")

from tests.gpu import weight_work as work
from tests.gpu.weight_work import DEPTH, OUTPUTS
from tests.support.ggml import GGML_FORMATS, random_blocks
from tests.support.grid import sampled
from tests.workers.ops.harness import assert_close, normal, same_bytes
from truedraft_workers.quantization.formats import FORMATS

X = normal(2, DEPTH, seed=1)


@pytest.mark.parametrize("name", sampled(GGML_FORMATS, "iq2_xxs"))
def test_a_type_has_the_values_of_the_gguf_package(device, name):
    _, weight = random_blocks(name, OUTPUTS, DEPTH)
    assert torch.equal(device(work.embedded, name), weight)
    for dtype, within in (("float32", 1e-6), ("auto", 2e-2)):
        product = device(work.product, [name], X, dtype, range(OUTPUTS))
        assert_close(product, X.double() @ weight.double().T, within)


@pytest.mark.parametrize("dtype", sampled(["auto", "float32"], "auto"))
def test_a_row_has_the_same_bytes_in_any_batch(device, dtype):
    x = normal(19, DEPTH, seed=1)
    together, apart = (
        device(work.product, ["q2_k"], rows, dtype, range(9)) for rows in (x, x[13:])
    )
    assert same_bytes(together[13:], apart)


@pytest.mark.full
def test_some_outputs_of_a_matrix_in_parts_are_those_of_each_part(device):
    names = "q4_k", "q6_k", "bf16"
    alone = torch.cat([device(work.product, [name], X, "auto", range(64)) for name in names], 1)
    for span in (range(32, 150), range(128, 168), range(64)):
        some = device(work.product, names, X, "auto", span)
        assert same_bytes(some, alone[:, span.start : span.stop])


@pytest.mark.parametrize("kind", sampled(["groups", "experts"], "groups"))
def test_each_takes_its_inputs_in_its_own_order_as_on_the_cpu(device, kind):
    assert device(work.follows_the_orders_of, kind)


def test_weights_take_the_memory_that_they_take_on_the_cpu(interpreter):
    names = "q3_k", "q5_0", "iq2_xxs"
    panels = sum(2 * FORMATS[name].panel_bytes(DEPTH) for name in names)
    assert interpreter(work.device_bytes, names) == panels + FORMATS["iq2_xxs"].codec.grid.nbytes
