"""Logits are not only repeatable but right: they match transformers'."""

import pytest
import torch

from tests.support.decoding import LIMITS, Job, random_prompt
from tests.support.grid import grid
from tests.support.logits import decode_logits, error_over_range, load_reference, reference_logits
from tests.support.ranks import LocalRanks
from tests.support.tiny import LLAMA_FAMILIES
from truedraft_workers.protocol.sampling_params import SamplingParams

# Past the first attention segment, and the context that llama3 scaling starts from.
JOB = Job(random_prompt(250, 0), 12, SamplingParams(1.0))

VARIANTS = {
    "bf16": {},
    "fp16": {"dtype": "float16"},
    "fp32": {"dtype": "float32"},
    "tied": {"tie_word_embeddings": True},
    "sharded": {"sharded": True},
    "no grouping": {"num_key_value_heads": 4},
    "ragged": {"hidden_size": 100, "intermediate_size": 70, "head_dim": 22},
    "large heads": {"head_dim": 128, "num_key_value_heads": 1},
}


def error_of(checkpoint, job=JOB, reference=None, **options):
    with LocalRanks(checkpoint, None, LIMITS, **options) as ranks:
        sequence, logits = decode_logits(ranks, job, chunk=100)
    model = load_reference((reference or checkpoint).folder)
    return error_over_range(logits, reference_logits(model, sequence, job.max_tokens))


@pytest.mark.parametrize("cell", grid({"family": LLAMA_FAMILIES, "variant": VARIANTS}, {}))
def test_float32_matches_transformers(tiny, cell):
    assert error_of(tiny(cell["family"], **VARIANTS[cell["variant"]]), dtype="float32") < 1e-4


@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.parametrize(
    ("family", "biases"),
    [("llama", "attention_bias"), ("llama", "mlp_bias"), ("qwen3", "attention_bias")],
)
def test_optional_biases_match_transformers(tiny, family, biases, tp):
    checkpoint = tiny(family, **{biases: True})
    assert any(name.endswith(".bias") for name in checkpoint.tensors)
    assert error_of(checkpoint, dtype="float32", tp=tp) < 1e-4


@pytest.mark.parametrize("length", [1, 1000])
def test_the_shortest_and_longest_contexts_match_transformers(tiny, length):
    assert error_of(tiny(), Job(random_prompt(length, 1), 24), dtype="float32") < 1e-4


def test_the_vendor_s_matmul_matches_transformers(tiny):
    options = {"dtype": "float32", "matmul": "vendor", "allow_inexact": True}
    assert error_of(tiny(mlp_bias=True), tp=2, **options) < 1e-4


def test_the_tolerance_is_tight_enough_to_show_a_slightly_wrong_norm(tiny):
    assert error_of(tiny(rms_norm_eps=1e-3), reference=tiny(), dtype="float32") > 1e-4


@pytest.mark.parametrize("family", LLAMA_FAMILIES)
def test_by_default_logits_are_as_close_as_transformers_own_bf16(tiny, family):
    checkpoint = tiny(family)
    with LocalRanks(checkpoint, None, LIMITS) as ranks:
        sequence, ours = decode_logits(ranks, JOB)
    fp32, bf16 = (
        reference_logits(load_reference(checkpoint.folder, dtype), sequence, JOB.max_tokens)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (ours - fp32).norm() <= (bf16 - fp32).norm()
