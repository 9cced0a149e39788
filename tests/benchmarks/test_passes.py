"""The work that a pass needs, and the passes that are timed against it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks import passes
from benchmarks.limits import Speeds, Timing, Work, needed_work
from benchmarks.random_formats import layouts, random_layers
from benchmarks.random_weights import save_random
from tests.support.tiny import save_tiny
from tests.support.tiny_families import settings_of
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.quantization.formats import FORMATS

SPEEDS = Speeds(bandwidth=10, peak=100, integer_peak=400)
# The tiny model has four layers. These are weights, and then bytes for a token.
KEYS_AND_VALUES, HEAD = 2 * 32 * 96, 257 * 96
LAYER = KEYS_AND_VALUES + 2 * 64 * 96 + 3 * 160 * 96
CACHED = 4 * 2 * 32 * 2


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return str(save_tiny(tmp_path_factory.mktemp("tiny")))


def test_the_limit_is_the_larger_of_reading_and_computing():
    assert Work(50, 100, 400).least_seconds(SPEEDS) == 5
    timing = Timing(8, Work(10, 100, 1200), SPEEDS)
    assert (timing.over_limit, timing.share_of_peak, timing.share_of_bandwidth) == (2, 0.5, 0.125)


def test_a_pass_needs_every_matrix_but_the_embedding_and_causal_attention(tiny):
    work = needed_work(open_checkpoint(tiny), rows=3, context=10)
    attention = 4 * 4 * 64 * (11 + 12 + 13)
    products = 2 * 3 * (4 * LAYER + HEAD)
    assert work == Work(2 * (4 * LAYER + HEAD) + 13 * CACHED, products + attention, 0)
    quantized = needed_work(open_checkpoint(tiny), rows=3, context=10, quantize="int4")
    size = 4 * LAYER * 18 / 32 + HEAD * 34 / 32 + 13 * CACHED
    assert quantized == Work(size, attention, products)


def test_a_prefill_needs_the_last_layer_for_one_row_but_for_keys_and_values(tiny):
    work = needed_work(open_checkpoint(tiny), rows=3, context=10, prefill=True)
    products = 2 * (3 * 3 * LAYER + LAYER + 2 * KEYS_AND_VALUES + HEAD)
    assert work.float_operations == products + 4 * 64 * (3 * (11 + 12 + 13) + 13)


def test_a_mixture_needs_only_the_experts_that_its_rows_chose(tmp_path):
    config = {"model_type": "qwen3_moe", **settings_of("qwen3_moe")}
    target = passes.load_target(save_random(tmp_path / "moe", config), tokens=64, rows=9)
    model, router = target.checkpoint, target.checkpoint.stack.layers[-1].mlp.router
    experts = sum(np.prod(t.shape) for name, t in model.tensors.items() if ".experts." in name)
    timings = target.time_passes(range(18), 0, (1, 9), 2, lambda: SPEEDS)
    idle = 1 - router.chosen / router.experts
    assert timings[1][0].work.bytes == pytest.approx(
        needed_work(model, 1).bytes - 2 * experts * idle
    )
    active = target.runner.model.count_active_experts()
    assert min(active) > router.chosen
    assert timings[9][1].work == needed_work(model, 9, context=9, active_experts=active)
    dense = replace(model, tensors={k: t for k, t in model.tensors.items() if ".experts." not in k})
    added = needed_work(model, 9).float_operations - needed_work(dense, 9).float_operations
    assert added == pytest.approx(2 * 9 * experts * (1 - idle))


def test_every_format_has_a_layout():
    assert {name for each in layouts() for name in each.name.split(", ")} > FORMATS.keys()


@pytest.mark.parametrize("layout", layouts(), ids=lambda layout: layout.name)
def test_random_layers_compute_ordinary_numbers(tiny, layout):
    target = passes.random_target(tiny, layout, 150_000, tokens=128, rows=9)
    timings = passes.time_varied_tokens(target, 100, (1, 9), 1, lambda: SPEEDS)
    logits = target.runner.logits()
    assert logits.shape == (9, 256) and 0.1 < logits.std() < 10
    assert timings[1][0].work.bytes > 150_000
    weight = target.runner.model.layers[0].mlp.down_proj.weight
    assert weight.format.name in layout.name
    assert (weight.input_order is not None) == layout.act_order
    assert len(random_layers(open_checkpoint(tiny), layout, 1).stack.layers) == 1


def test_a_filled_context_repeats_computed_pages(tiny):
    target = passes.random_target(tiny, layouts()[0], 1, tokens=200, rows=1)
    target.fill(range(64), 200)
    (pool,) = target.runner.cache.pools
    assert pool[:, 1:4].float().std() > 0.1
    assert torch.equal(pool[:, 1:13], torch.cat([pool[:, 1:4]] * 4, dim=1))


def test_a_prefill_in_chunks_ends_in_the_logits_of_its_last_token(tiny):
    target = passes.random_target(tiny, layouts()[0], 1, tokens=200, rows=1)
    target.prefill(0, range(150))
    chunked = target.runner.logits().copy()
    target.run(149, [149], outputs=1)
    assert np.array_equal(chunked, target.runner.logits())
