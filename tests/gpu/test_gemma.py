"""Gemma 4's shared caches, experts and assistant, through the Triton back end."""

import pytest

from tests.families.test_gemma import SHAPES, gemma_4, save_assistant  # noqa: F401
from tests.gpu import model_work as work
from tests.support.coordinator import make_request
from tests.support.decoding import random_prompt

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("shape", SHAPES)
def test_it_has_the_cpu_s_logits_and_drafts(device, gemma_4, tmp_path, shape):  # noqa: F811
    save_assistant(tmp_path, shape)
    request = make_request("sampled", random_prompt(35, 0), 4, temperature=12.0, seed=1)
    options = {"dtype": "float32", "draft_quantize": "none", "draft": str(tmp_path), "width": 2}
    ours, cpu = (
        device(work.generate, str(gemma_4(shape)[0]), [request], prefill_chunk=20, **options | each)
        for each in ({}, {"device": "cpu"})
    )
    assert (ours.tokens, ours.proposed) == (cpu.tokens, cpu.proposed)
    assert ours.accepted == cpu.accepted > 0
    for found, expected in zip(ours.traces[0], cpu.traces[0], strict=True):
        assert found.top_logits == pytest.approx(expected.top_logits, abs=1e-3)
