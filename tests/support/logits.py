"""Whole rows of logits, from ranks and from transformers."""

import torch
from transformers import AutoModelForCausalLM

from tests.support.decoding import decode


def decode_logits(ranks, job, **options):
    """Decodes plainly. Returns the prompt with its output, and the logits of each output token."""
    rows = []

    def keep(steps, results):
        rows.append(ranks.each(lambda rank: torch.tensor(rank.target.logits()))[0])

    (output,) = decode(ranks, [job], after_round=keep, **options)
    return (*job.prompt, *output.tokens), torch.cat(rows)


def load_reference(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)


def reference_logits(model, sequence, outputs):
    """The logits from which the sequence's last `outputs` tokens would be chosen."""
    return model(torch.tensor([sequence[:-1]]), logits_to_keep=outputs).logits[0].float()


def error_over_range(logits, expected):
    """The largest error in any row, as a share of that row's range."""
    assert logits.shape == expected.shape
    return float(((logits - expected).abs().amax(1) / (expected.amax(1) - expected.amin(1))).max())
