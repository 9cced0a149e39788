"""Every family in AWQ, GPTQ, compressed-tensors and FP8."""

import pytest
import torch

from tests.support.decoding import LIMITS, Job, random_prompt
from tests.support.grid import sampled
from tests.support.logits import decode_logits, error_over_range
from tests.support.quantized import KINDS, save_quantized
from tests.support.ranks import LocalRanks
from tests.support.tiny_families import CACHE_FAMILIES
from truedraft_workers.loader.checkpoint import open_checkpoint

CASES = [
    f"{family}, {kind}"
    for family in CACHE_FAMILIES
    for kind in ("awq 32", "gptq act-order", "w4a16 asymmetric", "fp8")
]
# Its fused matrices are cut by output.
CASES += ["phi3, awq 32", "phi3, gptq act-order"]


def logits_of(folder, tp=1, **spec):
    with LocalRanks(open_checkpoint(str(folder)), None, LIMITS, tp, **spec) as ranks:
        return decode_logits(ranks, Job(random_prompt(40, 0), 2))[1]


@pytest.mark.parametrize("case", sampled(CASES, "dots3_note, gptq act-order"))
def test_logits_are_those_of_the_weights_in_floats_at_any_tp(published, tmp_path, case):
    family, kind = case.split(", ")
    folder, floats = save_quantized(published(family), tmp_path, kind)
    exact = logits_of(floats, dtype="float32")
    assert error_over_range(logits_of(folder, dtype="float32"), exact) < 2e-5
    assert torch.equal(logits_of(folder), logits_of(folder, tp=3))


MIXED = {
    "deepseek_v4": KINDS["fp8"][0] | {"moe_quant_algo": "NVFP4"},
    "qwen3_next": {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {
            "model.layers.0.linear_attn.out_proj": {"quant_algo": "FP8"},
            "model.layers.0.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
        },
    },
}


@pytest.mark.parametrize("family", sampled(MIXED))
def test_nvfp4_experts_beside_fp8(published, tmp_path, family):
    kind, experts = (MIXED[family], KINDS["fp8"][1]), {".experts.": KINDS["modelopt nvfp4"][1]}
    folder, floats = save_quantized(published(family), tmp_path, kind, others=experts)
    dtypes = {each.dtype for each in open_checkpoint(str(folder)).tensors.values()}
    assert {"NVFP4", "F8_CHANNEL"} <= dtypes
    exact = logits_of(floats, dtype="float32")
    assert error_over_range(logits_of(folder, dtype="float32"), exact) < 2e-5
