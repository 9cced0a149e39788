"""Attention that sees only some of the keys that its layout allows."""

import math
from dataclasses import replace

import pytest
import torch

from tests.workers.ops.harness import CACHE_FORMATS, assert_close, make_ops, same_bytes
from tests.workers.ops.paged import Sequence, attend
from tests.workers.ops.test_attention import reference, tree
from truedraft_workers.config.attention import Window
from truedraft_workers.config.sharding import split

pytestmark = pytest.mark.parametrize("format", CACHE_FORMATS, ids=str)

# Windows start on both sides of the edges of a page and of a segment, and among displaced rows.
CAUSAL = [Sequence.random(0, 40), Sequence.random(530, 60), tree(12), tree(253), tree(555)]
BLOCKS = [Sequence.random(n, 9, causal=False) for n in (0, 250, 552)]
REACHES = (0, 1, 2, 17, 300, 2**40)


def seen_through(window, s):
    def seen_from(slot):
        seen = s.seen_from(slot)
        position = seen.index(slot)
        first = (s.cached if window.anchored else position) - window.behind
        return seen[max(first, 0) : None if window.ahead is None else position + window.ahead + 1]

    return seen_from


@pytest.mark.parametrize(
    "window",
    [
        *map(Window, REACHES),
        Window(5, 0),
        Window(300, 3),
        Window(7, 0, True),
        Window(0, None, True),
    ],
    ids=str,
)
def test_a_window_matches_float64(ops, window, format):
    sequences = CAUSAL + BLOCKS

    expected = torch.cat([reference(s, format, seen_through(window, s)) for s in sequences])

    assert_close(attend(ops, sequences, format, window=window), expected, 5e-6)


@pytest.mark.parametrize("behind", [1, 17, 300])
def test_a_row_has_the_bytes_of_a_lone_decode_step(ops, behind, format):
    window, sequences = Window(behind), [Sequence.random(550, 12), tree(267), tree(554)]

    together = attend(make_ops(threads=3), sequences, format, window=window)

    steps = []
    for s in sequences:
        for slot in range(s.cached, len(s.q)):
            seen = s.seen_from(slot)
            alone = Sequence(s.q[[slot] * len(seen)], s.k[seen], s.v[seen], len(seen) - 1)
            steps.append(attend(ops, [alone], format, window=window))
    assert same_bytes(together, torch.cat(steps))


@pytest.mark.parametrize("threads", [2, 3, 5])
def test_threads_and_ranks_give_the_same_bytes(ops, threads, format):
    sequences, window = [Sequence.random(1060, 20, heads=9, kv_heads=3)], Window(555)
    many = make_ops(threads=threads)

    shards = [attend(many, sequences, format, heads, window=window) for heads in split(9, threads)]

    assert same_bytes(torch.cat(shards, 1), attend(ops, sequences, format, window=window))


def test_a_window_that_hides_nothing_changes_no_byte(ops, format):
    sequences = CAUSAL + BLOCKS

    windowed = attend(ops, sequences, format, window=Window(600, 8))

    assert same_bytes(windowed, attend(ops, sequences, format))


@pytest.mark.parametrize("part", ["k", "v"])
@pytest.mark.parametrize(("s", "behind", "slot"), [(CAUSAL[1], 300, 258), (tree(252), 1, 255)])
def test_a_nan_reaches_exactly_the_rows_that_see_it(ops, s, behind, slot, part, format):
    poisoned, window = getattr(s, part).clone(), Window(behind)
    poisoned[slot] = math.nan
    seen_from = seen_through(window, s)
    sees = torch.tensor([slot in seen_from(row) for row in range(s.cached, len(s.q))])

    out = attend(ops, [replace(s, **{part: poisoned})], format, window=window)

    assert 0 < sees.sum() < len(sees)
    assert out[sees].isnan().all()
    assert same_bytes(out[~sees], attend(ops, [s], format, window=window)[~sees])


def test_pages_behind_the_window_are_never_read(ops, format):
    sequences, window = [Sequence.random(600, 30)], Window(600 - 19 * 16)

    without = attend(ops, sequences, format, window=window, lost=19)

    assert same_bytes(without, attend(ops, sequences, format, window=window))


@pytest.mark.parametrize("s", [Sequence.random(1, 20), tree(1), tree(300)])
def test_slots_before_the_cache_s_first_are_skipped(ops, s, format):
    expected = reference(s, format, lambda slot: s.seen_from(slot)[1:])
    k, v = s.k.clone(), s.v.clone()
    k[0] = v[0] = math.nan

    assert_close(attend(ops, [replace(s, k=k, v=v)], format, first_slot=1), expected, 5e-6)
