"""What a model or a drafter computes, to compare between its safetensors and its GGUF."""

import re

import torch

from tests.support import block_rows
from tests.support.decoding import LIMITS, Job, random_prompt
from tests.support.drafts import decode_questions
from tests.support.logits import decode_logits, error_over_range
from tests.support.ranks import LocalRanks
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.loader.gguf.header import read_header
from truedraft_workers.loader.gguf.model import translate
from truedraft_workers.loader.pairs import check_pair
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.utils.startup import SetupError

# The noise chooses most tokens, so a small difference in the logits changes none.
JOB = Job(random_prompt(40, 0), 6, SamplingParams(50.0, 0))
_DAMAGE = (None, 0, -1, 1, 3, 2**31 - 1, 2**63, 0.5, float("nan"), "text", True, [], [1, 0], ["a"])
_CONFIG_KEY = re.compile(
    r"(?<![\w.])(num_|n_|swa_|linear_|hidden_|head_dim|rope_theta|config\.json)"
)


def opened(path):
    return open_checkpoint(str(path))


def logits_of(checkpoint, tp=1, job=JOB, **spec):
    with LocalRanks(checkpoint, None, LIMITS, tp, **spec) as ranks:
        return decode_logits(ranks, job, chunk=37)[1]


def draft_logits_of(target, draft, tp=1, dtype="auto"):
    """The drafter's rows, with zeros for the tokens that it rules out."""
    check_pair(target, draft)
    if draft.dflash:
        _, rows = block_rows.drafted(target, draft, JOB, tp, width=3, spec={"dtype": dtype})
    else:
        with LocalRanks(target, draft, LIMITS, tp, dtype=dtype) as ranks:
            _, rows = decode_questions(ranks, [JOB], width=3, chunk=11)
    return torch.stack([row.logits for row in rows]).nan_to_num(nan=torch.nan, neginf=0)


def usual_error(found, expected):
    """Rounding can change a choice of experts or keys, so single rows may be further off."""
    rows = zip(found[:, None], expected[:, None], strict=True)
    return sorted(error_over_range(*pair) for pair in rows)[len(found) // 2]


def check_damage(file):
    """Each key takes each wrong value in turn. No error may name a key of `config.json`."""
    header = read_header(file)
    prefix = header.metadata["general.architecture"] + "."
    for key in (key for key in header.metadata if key.startswith(prefix)):
        for value in _DAMAGE:
            metadata = header.metadata | {key: value}
            try:
                translate({k: v for k, v in metadata.items() if v is not None}, header.tensors)
            except SetupError as error:
                assert not _CONFIG_KEY.search(str(error)), (key, value)
