"""SmolLM2-360M against transformers. Run with -s to see the errors."""

import pytest
import torch

from tests.support.decoding import Job
from tests.support.logits import decode_logits, error_over_range, load_reference, reference_logits
from tests.support.ranks import LocalRanks
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.loader.tokenizer import load_tokenizer
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams

LIMITS = Limits(context_length=64, sequences=1, width=0, prefill_tokens=64, pages=4)
PROMPTS = ("def fibonacci(n):", "The lighthouse keeper opened the door and")
TOKENS = 20


@pytest.fixture(scope="module")
def checkpoint():
    return open_checkpoint("HuggingFaceTB/SmolLM2-360M-Instruct")


def decode_prompts(checkpoint, **options):
    tokenizer = load_tokenizer(checkpoint.folder)
    jobs = [Job(tuple(tokenizer.encode(prompt)), TOKENS, SamplingParams(0.8)) for prompt in PROMPTS]
    with LocalRanks(checkpoint, None, LIMITS, threads=2, **options) as ranks:
        sequences, logits = zip(*(decode_logits(ranks, job) for job in jobs), strict=True)
    return sequences, torch.cat(logits)


def transformers_logits(checkpoint, sequences, dtype):
    model = load_reference(checkpoint.folder, dtype)
    return torch.cat([reference_logits(model, sequence, TOKENS) for sequence in sequences])


def errors(logits, expected):
    log_p, log_q = expected.double().log_softmax(1), logits.double().log_softmax(1)
    return {
        "largest": float((logits - expected).abs().max()),
        "rms": float((logits - expected).square().mean().sqrt()),
        "kl": float((log_p.exp() * (log_p - log_q)).sum(1).mean()),
    }


def test_by_default_logits_are_as_close_as_transformers_own_bf16(checkpoint):
    sequences, logits = decode_prompts(checkpoint)
    fp32 = transformers_logits(checkpoint, sequences, torch.float32)
    ours = errors(logits, fp32)
    theirs = errors(transformers_logits(checkpoint, sequences, torch.bfloat16), fp32)
    print(f"\nours: {ours}\ntransformers' bf16: {theirs}")
    assert all(ours[measure] <= theirs[measure] for measure in ours), (ours, theirs)


@pytest.mark.full
def test_float32_matches_transformers(checkpoint):
    sequences, logits = decode_prompts(checkpoint, dtype="float32")
    error = error_over_range(logits, transformers_logits(checkpoint, sequences, torch.float32))
    print(f"\nlargest error over the range: {error}")
    assert error < 1e-4
