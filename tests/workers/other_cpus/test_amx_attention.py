"""Attention on AMX tiles. Without the hardware, `test_amx_model.py` runs this file on a model."""

import math
from dataclasses import replace

import pytest
import torch

from tests.workers.ops import test_attention as vectors
from tests.workers.ops.harness import assert_close, make_ops, same_bytes
from tests.workers.ops.paged import Sequence, attend
from tests.workers.ops.test_attention import decoded, reference, seen_through, tree
from truedraft_workers.config.attention import NO_WINDOW, Window
from truedraft_workers.config.sharding import split
from truedraft_workers.ops import kernel_sets
from truedraft_workers.ops.kernel_sets import AMX
from truedraft_workers.ops.operands import ChosenGroups

pytestmark = pytest.mark.skipif(
    kernel_sets.amx_obstacle() is not None, reason=str(kernel_sets.amx_obstacle())
)

BF16 = torch.bfloat16
ROUNDING = 2**-7
"""Queries and weights are rounded to bf16."""
WINDOWS = [Window(0), Window(2), Window(17), Window(300), Window(300, 3), Window(7, 0, True)]


@pytest.fixture
def ops():
    return make_ops(AMX)


@pytest.mark.parametrize(
    "sequences",
    [
        vectors.CASES["decode at the edges"](),
        vectors.CASES["trees"](),
        vectors.CASES["mixed"](),
        [Sequence.random(230, 70, head_dim=128)],
        [Sequence.random(20, 2, heads=40, kv_heads=1, head_dim=90, parents=(20, 20))],
        [Sequence.random(250, 9, head_dim=256)],
    ],
    ids=["decode", "trees", "mixed", "prefill", "large group", "largest head"],
)
def test_attention_on_tiles_matches_float64(ops, sequences):
    out = attend(ops, sequences, BF16)

    assert_close(out, torch.cat([reference(s, BF16) for s in sequences]), ROUNDING)
    assert not same_bytes(out, attend(make_ops(), sequences, BF16))


@pytest.mark.parametrize("window", [Window(2**40), *WINDOWS], ids=str)
def test_every_key_that_a_row_sees_counts_once(ops, window):
    """Equal scores leave nothing to round, so one key among hundreds shows."""
    sequences = [replace(s, q=0 * s.q) for s in vectors.CAUSAL + vectors.BLOCKS]

    expected = torch.cat([reference(s, BF16, seen_through(window, s)) for s in sequences])

    assert_close(attend(ops, sequences, BF16, window=window), expected, 5e-6)


def test_a_cap_and_sinks_match_float64(ops):
    sequences, window, sinks = vectors.CAUSAL, Window(300), vectors.SINKS

    expected = [reference(s, BF16, seen_through(window, s), 1.5, sinks) for s in sequences]

    out = attend(ops, sequences, BF16, window=window, cap=1.5, sinks=sinks)
    assert_close(out, torch.cat(expected), ROUNDING)


@pytest.mark.parametrize("window", [NO_WINDOW, Window(1), Window(40)], ids=str)
@pytest.mark.parametrize(
    "s",
    [Sequence.random(250, 12), tree(12), tree(29), tree(253)],
    ids=["chunk", "tree", "tree across chunks", "tree across segments"],
)
def test_a_row_of_a_batch_has_the_bytes_of_a_lone_decode_step(ops, s, window):
    together = attend(make_ops(AMX, 3), [Sequence.random(520, 2), s], BF16, window=window)[2:]

    steps = [decoded(ops, s, slot, BF16, window=window) for slot in range(s.cached, len(s.q))]
    assert same_bytes(together, torch.cat(steps))


@pytest.mark.parametrize("window", [NO_WINDOW, Window(70)], ids=str)
def test_jobs_of_every_size_give_the_same_bytes(ops, window):
    s = Sequence.random(190, 130, heads=1, kv_heads=1, head_dim=96)
    sizes = [1, 2, 7, 15, 16, 17, 31, 32, 33, 65, 128, 129]
    whole = attend(make_ops(AMX, 3), [s], BF16, window=window)

    chunks = attend(ops, [replace(s, cached=len(s.q) - n) for n in sizes], BF16, window=window)

    assert same_bytes(chunks, torch.cat([whole[-n:] for n in sizes]))


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_and_ranks_give_the_same_bytes(ops, threads):
    sequences = [Sequence.random(1060, 2, heads=9, kv_heads=3, parents=(1060, 1062))]
    many = make_ops(AMX, threads)

    shards = [attend(many, sequences, BF16, heads) for heads in split(9, threads)]

    assert same_bytes(torch.cat(shards, 1), attend(ops, sequences, BF16))


@pytest.mark.parametrize(("part", "poison"), [("k", math.nan), ("v", math.nan), ("v", math.inf)])
@pytest.mark.parametrize(
    ("s", "slot", "behind"),
    [
        (Sequence.random(250, 12), 258, 999),
        (Sequence.random(250, 12), 215, 40),
        (tree(252), 253, 999),
        (tree(252), 255, 999),
    ],
    ids=["later in a chain", "behind a window", "in place in a tree", "displaced in a tree"],
)
def test_poison_reaches_exactly_the_rows_that_see_it(ops, s, slot, behind, part, poison):
    poisoned, window = getattr(s, part).clone(), Window(behind)
    poisoned[slot] = poison
    seen_from = seen_through(window, s)
    sees = torch.tensor([slot in seen_from(row) for row in range(s.cached, len(s.q))])

    out = attend(ops, [replace(s, **{part: poisoned})], BF16, window=window)

    assert 0 < sees.sum() < len(sees)
    assert not out[sees].isfinite().any()
    assert same_bytes(out[~sees], attend(ops, [s], BF16, window=window)[~sees])


def test_pages_behind_the_window_are_never_read(ops):
    sequences, window = [Sequence.random(600, 30)], Window(600 - 19 * 16)

    without = attend(ops, sequences, BF16, window=window, lost=19)

    assert same_bytes(without, attend(ops, sequences, BF16, window=window))


@pytest.mark.parametrize(
    ("format", "head_dim", "chosen"),
    [
        (torch.float32, 32, None),
        (BF16, 80, None),
        (BF16, 288, None),
        (BF16, 32, ChosenGroups(torch.tensor([[1, 4]] * 3, dtype=torch.int32), 4)),
    ],
)
def test_what_tiles_do_not_suit_keeps_the_bytes_of_class_fma(ops, format, head_dim, chosen):
    operands = [Sequence.random(40, 3, head_dim=head_dim)], format

    assert same_bytes(*(attend(each, *operands, chosen=chosen) for each in (ops, make_ops())))
