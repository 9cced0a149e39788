"""Each vision tower against transformers, and its bits however the work is divided."""

import functools

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.support.decoding import LIMITS, Job
from tests.support.grid import sampled
from tests.support.logits import decode_logits, error_over_range
from tests.support.ranks import LocalRanks
from tests.support.tiny_families import oracle_logits
from tests.support.tiny_vision import (
    IMAGE_ID,
    VISION_FAMILIES,
    as_bytes,
    drawn_tile,
    encode,
    oracle_embeddings,
    random_image,
    save_tiny_vision,
    shared_vision_model,
)
from truedraft_workers.loader.checkpoint import open_checkpoint, parse_config
from truedraft_workers.models.hf_config import Fields
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.operands import Rows
from truedraft_workers.utils.startup import SetupError

FAMILIES = sampled(VISION_FAMILIES, *set(VISION_FAMILIES) - {"smolvlm", "qwen3_5_moe"})


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    @functools.cache
    def open_family(family):
        checkpoint = open_checkpoint(str(save_tiny_vision(tmp_path_factory.mktemp(family), family)))
        assert checkpoint.vision, checkpoint.why_no_vision
        return checkpoint

    return open_family


def images_for(family):
    """Wide, tall, the largest, one row and one token, each after one that leaves other keys."""
    grids = [(3, 5), (7, 2), (8, 8), (1, 63), (1, 1)]
    return [random_image(family, *grid, seed=seed) for seed, grid in enumerate(grids)]


@pytest.mark.parametrize("family", FAMILIES)
def test_it_computes_what_transformers_does(opened, family):
    checkpoint, images = opened(family), images_for(family)
    assert checkpoint.vision.token_id == IMAGE_ID
    for image, ours in zip(images, encode(checkpoint, images, dtype="float32"), strict=True):
        theirs = oracle_embeddings(shared_vision_model(family), image)
        torch.testing.assert_close(torch.from_numpy(ours), theirs, rtol=0, atol=5e-5)
        assert theirs.std() > 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_no_bit_depends_on_ranks_threads_chunks_kernels_or_the_cache(opened, family):
    checkpoint, images = opened(family), images_for(family)
    plain = as_bytes(encode(checkpoint, images))
    variants = [{"tp": 2, "chunk": 45}, {"tp": 4}, {"threads": 3, "kv_dtype": "int8"}]
    variants += [{"isa": name} for name in kernel_sets.candidates(None)[1:]]
    for options in variants:
        assert as_bytes(encode(checkpoint, images, **options)) == plain, options
    assert as_bytes(encode(checkpoint, images[::-1])) == plain[::-1]


@pytest.mark.parametrize("family", FAMILIES)
def test_both_spellings_of_the_tensors_load(opened, family, tmp_path):
    other = open_checkpoint(str(save_tiny_vision(tmp_path, family, save_original_format=False)))
    images = [random_image(family)]
    assert as_bytes(encode(other, images)) == as_bytes(encode(opened(family), images))


def test_smolvlm_s_text_model_is_a_llama(opened):
    with LocalRanks(opened("idefics3"), None, LIMITS, dtype="float32") as ranks:
        sequence, logits = decode_logits(ranks, Job((5, 200, 17, 90), 3))
    theirs = oracle_logits(shared_vision_model("idefics3"), sequence[:-1])[-3:]
    assert error_over_range(logits, theirs) < 1e-4
    config = {"model_type": "smolvlm", "text_config": {"model_type": "mistral"}}
    with pytest.raises(SetupError, match="a mistral text model"):
        parse_config(Fields("config.json", config))


def test_the_axes_of_m_rope_are_those_of_transformers(opened):
    rope = shared_vision_model("qwen3_5").model.language_model.rotary_emb
    axes = opened("qwen3_5").vision.rope_axes
    by_axis = torch.arange(3.0)[:, None, None, None].repeat(1, 1, 1, len(rope.inv_freq))
    assert list(axes * 2) == rope.recomposition_frequencies(by_axis).flatten().tolist()
    assert opened("idefics3").vision.rope_axes == ()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_planned_memory_holds_the_buffers(opened, family, monkeypatch):
    taken, allocate = [], Rows.allocate

    def counted(count, width):
        taken.append(4 * count.capacity * width)
        return allocate(count, width)

    monkeypatch.setattr(Rows, "allocate", counted)
    encode(opened(family), [random_image(family, 8, 8)])
    assert sum(taken) < opened(family).vision.buffer_bytes(1) < 4 * sum(taken)


def test_an_image_that_is_too_large_is_refused_before_any_kernel_runs(opened):
    with pytest.raises(ValueError, match="no room for 72 tokens"):
        encode(opened("qwen3_5"), [random_image("qwen3_5", 8, 9)])


@pytest.mark.full
def test_a_tile_of_the_real_smolvlm():
    name, image = "HuggingFaceTB/SmolVLM-256M-Instruct", drawn_tile()
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    theirs = oracle_embeddings(model, image, mean=[0.5] * 3, std=[0.5] * 3).numpy()
    checkpoint = open_checkpoint(name)
    (exact,), (rounded,) = (encode(checkpoint, [image], dtype=each) for each in ("float32", "auto"))
    errors = [np.linalg.norm(each - theirs) / np.linalg.norm(theirs) for each in (exact, rounded)]
    assert errors[0] < 1e-4 and errors[1] < 3e-2
    assert as_bytes(encode(checkpoint, [image], tp=2, chunk=400)) == as_bytes([rounded])
