"""What a block drafter takes from its target is the same in training and in serving."""

from types import SimpleNamespace

import pytest
import torch

from tests.families.ggufs import opened
from tests.support import block_rows, tiny_blocks
from tests.support.decoding import Job, random_prompt
from tests.support.grid import sampled
from tests.support.ranks import some_cores
from tests.support.tiny_families import shared_model
from truedraft_workers.loader.tokenizer import load_tokenizer
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.training import job as training
from truedraft_workers.training.data import collate, sample_statistics
from truedraft_workers.training.drafter_config import drafter_config_from, new_drafter_config
from truedraft_workers.training.generation import SampleGenerator
from truedraft_workers.training.model import load_weights
from truedraft_workers.training.trainer import Trainer
from truedraft_workers.training.worker import Worker
from truedraft_workers.utils.startup import SetupError

LIMITS = Limits(64, 4, 0, 16, 16, states=4)
ALONE = training.WorkerContext()


class Gemma:
    """As z-lab trains on it: the embedding module with its scale, and capped logits."""

    def __init__(self, model):
        self._model, self.model = model, model.model

    def lm_head(self, x):
        return 30 * torch.tanh(self._model.lm_head(x) / 30)

    def __call__(self, tokens, **options):
        return self._model(tokens, use_cache=False, **options)


@pytest.fixture(scope="module")
def pair(published, tmp_path_factory):
    oracle = tiny_blocks.ZLab(Gemma(shared_model("gemma2")))
    draft = oracle.checkpoint(tmp_path_factory.mktemp("draft"))
    return SimpleNamespace(
        target=opened(published("gemma2")), draft=draft, expected=oracle.expected
    )


def test_dflash_takes_gemma_s_scale_of_the_embedding(pair):
    job = Job(random_prompt(29, 0), 7, SamplingParams(1.5, 0))
    _, rows = block_rows.drafted(pair.target, pair.draft, job, 1)
    assert max(block_rows.errors(pair, rows)) < 1e-4


@torch.no_grad()
def test_training_computes_the_same_logits(pair, tmp_path):
    target, drafter = pair.target, drafter_config_from(pair.target, pair.draft, None)
    generator = SampleGenerator(target, drafter.dflash.taps, LIMITS, some_cores(1), None)
    generator.add_prompts([training.Prompt(0, tuple(random_prompt(9, 0)), 16)])
    generator.generate(lambda: True, 1 << 30)
    (sample,) = generator.generate(lambda: False, 1 << 30).values()
    job = training.Job(target, pair.draft, drafter, 0, LIMITS, some_cores(1))
    model, table = Trainer(job, ALONE, tmp_path).model, shared_model("gemma2").lm_head.weight
    load_weights(model, sample_statistics([sample], len(table))[1], pair.draft)
    anchor = sample.anchors[0]
    batch = collate([(sample, [anchor])], model.dflash, 3, torch.device("cpu"))
    found = model.logits(model(batch, table), batch.previous, table)[0, 0]
    expected, _ = pair.expected(tuple(sample.tokens[: anchor + 1].tolist()), (), 3)
    assert (found - expected).norm() / expected.norm() < 0.03


def test_a_layout_that_would_lose_the_scale_is_refused(pair):
    with pytest.raises(SetupError, match=r"scales the embedding by 9\.8"):
        drafter_config_from(pair.target, pair.draft, "dspark")


@pytest.mark.parametrize("family", sampled(("qwen4_exp", "gemma4", "gpt_oss", "lfm3"), "qwen4_exp"))
def test_a_new_drafter_takes_a_step(published, tmp_path, family):
    target = opened(published(family))
    drafter = new_drafter_config(target, load_tokenizer(target.folder), False, width=4, layers=1)
    worker = Worker(training.Job(target, None, drafter, 0, LIMITS, some_cores(1)), ALONE, tmp_path)
    worker.load_target()
    worker.generate([[training.Prompt(0, (1, 2), 40)]], 0, 1 << 30, False, 0)
    shards = worker.generate([[]], 600, 1 << 30, False, 0).shards
    worker.initialize(shards)
    assert 0 < worker.step(1, 0.01, shards) < 100
    worker.close()
