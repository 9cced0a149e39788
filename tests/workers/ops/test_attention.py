import math
import random
from dataclasses import replace

import pytest
import torch

from tests.workers.ops.harness import CACHE_FORMATS, assert_close, make_ops, same_bytes
from tests.workers.ops.paged import Sequence, attend
from truedraft_workers._native import MAX_HEAD_DIM
from truedraft_workers.config.attention import Window
from truedraft_workers.config.sharding import split
from truedraft_workers.ops.operands import ChosenGroups

pytestmark = pytest.mark.parametrize("format", CACHE_FORMATS, ids=str)


def tree(root):
    """A branch in place, then two displaced ones whose slots interleave."""
    parents = (0, 1, 0, 0, 3, 4, 2, 5, 8, 6)
    return Sequence.random(root, 1, parents=tuple(root + parent for parent in parents))


# A page holds 16 keys, a block 64 keys by 64 elements, a segment 256 keys, and a job 128 queries.
CASES = {
    "first token": lambda: [Sequence.random(0, 1)],
    "prefill": lambda: [Sequence.random(0, 70)],
    "decode at the edges": lambda: [Sequence.random(n, 1) for n in (15, 16, 255, 256, 800)],
    "chunk across segments": lambda: [Sequence.random(500, 30)],
    "one query head a KV head": lambda: [Sequence.random(20, 7, heads=3, kv_heads=3)],
    "one KV head": lambda: [Sequence.random(250, 15, heads=7, kv_heads=1)],
    "smallest head": lambda: [Sequence.random(20, 5, head_dim=2)],
    "head of 80": lambda: [Sequence.random(20, 5, head_dim=80)],
    "head of two blocks and a bit": lambda: [Sequence.random(300, 7, head_dim=130)],
    "patches of a picture": lambda: [Sequence.random(0, 300, head_dim=72, causal=False)],
    "largest head": lambda: [Sequence.random(250, 50, head_dim=MAX_HEAD_DIM)],
    "all-visible blocks": lambda: [Sequence.random(n, 9, causal=False) for n in (0, 30, 250)],
    "trees": lambda: [tree(root) for root in (0, 12, 252, 255, 256, 600)],
    "mixed": lambda: [Sequence.random(3, 9), tree(40), Sequence.random(270, 4, causal=False)],
}


def reference(s, format, seen_from=None, cap=None, sinks=None):
    seen_from = seen_from or s.seen_from
    group = s.q.shape[1] // s.k.shape[1]
    k, v = (x.to(format).double().repeat_interleave(group, 1) for x in (s.k, s.v))
    scores = torch.einsum("qhe,khe->qhk", s.q[s.cached :].double(), k) / s.q.shape[2] ** 0.5
    mask = torch.full_like(scores, -math.inf)
    for row in range(len(scores)):
        mask[row, :, seen_from(s.cached + row)] = 0
    scores = (cap * (scores / cap).tanh() if cap else scores) + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], 2)
    return torch.einsum("qhk,khe->qhe", scores.softmax(2)[..., : len(v)], v).flatten(1)


def decoded(ops, s, slot, format, **options):
    """The slot's output if the keys that it sees had been a plain sequence."""
    seen = s.seen_from(slot)
    alone = Sequence(s.q[[slot] * len(seen)], s.k[seen], s.v[seen], len(seen) - 1)
    return attend(ops, [alone], format, **options)


@pytest.mark.parametrize("case", CASES)
def test_attention_matches_float64(ops, case, format):
    sequences = CASES[case]()

    expected = torch.cat([reference(s, format) for s in sequences])

    assert_close(attend(ops, sequences, format), expected, 5e-6)


def test_scores_far_beyond_the_range_of_exp_do_not_overflow(ops, format):
    s = Sequence.random(600, 4)
    s = replace(s, q=100 * s.q)

    assert_close(attend(ops, [s], format), reference(s, format), 1e-4)


@pytest.mark.parametrize(
    "s",
    [Sequence.random(250, 12), Sequence.random(250, 9, causal=False), tree(12), tree(253)],
    ids=["chunk", "block", "tree", "tree across segments"],
)
def test_a_row_of_a_batch_has_the_bytes_of_a_lone_decode_step(ops, s, format):
    neighbour = Sequence.random(520, 2)

    together = attend(make_ops(threads=3), [neighbour, s], format)[2:]

    steps = [decoded(ops, s, slot, format) for slot in range(s.cached, len(s.q))]
    assert same_bytes(together, torch.cat(steps))


@pytest.mark.parametrize("window", [Window(2**40), Window(270)], ids=["whole", "window"])
def test_tiles_and_jobs_of_every_size_give_the_same_bytes(ops, window, format):
    s = Sequence.random(445, 130, heads=1, kv_heads=1, head_dim=80)
    whole = attend(make_ops(threads=3), [s], format, window=window)
    sizes = [*range(1, 15), 64, 65, 128, 129]

    chunks = attend(ops, [replace(s, cached=len(s.q) - n) for n in sizes], format, window=window)

    assert_close(whole, reference(s, format, seen_through(window, s)), 5e-6)
    assert same_bytes(chunks, torch.cat([whole[-n:] for n in sizes]))


def test_threads_that_share_long_jobs_give_the_same_bytes(ops, format):
    sequences = [Sequence.random(2100, 9), Sequence.random(40, 1)]

    assert same_bytes(
        attend(make_ops(threads=3), sequences, format), attend(ops, sequences, format)
    )


def test_a_rank_may_have_fewer_queries_than_its_group_has_jobs(ops, format):
    s = Sequence.random(300, 1, heads=200, kv_heads=1)

    shard = attend(make_ops(threads=3), [s], format, range(199, 200))

    assert same_bytes(shard, attend(ops, [s], format)[:, -shard.shape[1] :])


def test_the_weights_of_two_keys_are_accurate_at_every_gap(ops, format):
    """The output is the second key's share, whose score is `gap` below the first's."""
    gaps, second = torch.linspace(0, 4, 1000), torch.zeros(2, 1, 4)
    second[1] = 1
    q = torch.zeros(2, len(gaps), 4)
    q[1, :, 0] = -2 * gaps

    shares = attend(ops, [Sequence(q, second, second, 1)], format)[0, ::4]

    torch.testing.assert_close(shares.double(), (-gaps.double()).sigmoid(), rtol=6e-7, atol=0)


@pytest.mark.parametrize("part", ["k", "v"])
@pytest.mark.parametrize(
    ("s", "slot"),
    [(Sequence.random(250, 12), 258), (tree(252), 253), (tree(252), 255)],
    ids=["later in a chain", "in place in a tree", "displaced in a tree"],
)
def test_a_nan_reaches_exactly_the_rows_that_see_it(ops, s, slot, part, format):
    poisoned = getattr(s, part).clone()
    poisoned[slot] = math.nan
    sees = torch.tensor([slot in s.seen_from(row) for row in range(s.cached, len(s.q))])

    out = attend(ops, [replace(s, **{part: poisoned})], format)

    assert out[sees].isnan().all()
    assert same_bytes(out[~sees], attend(ops, [s], format)[~sees])


@pytest.mark.parametrize("ranks", [2, 4, 9])
def test_ranks_that_cut_through_a_group_of_heads_give_the_same_bytes(ops, ranks, format):
    sequences = [Sequence.random(240, 40, heads=9, kv_heads=3)]

    shards = [attend(ops, sequences, format, heads) for heads in split(9, ranks)]

    assert same_bytes(torch.cat(shards, 1), attend(ops, sequences, format))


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
def test_a_windowed_row_has_the_bytes_of_a_lone_decode_step(ops, behind, format):
    window, sequences = Window(behind), [Sequence.random(550, 12), tree(267), tree(554)]

    together = attend(make_ops(threads=3), sequences, format, window=window)

    slots = [(s, slot) for s in sequences for slot in range(s.cached, len(s.q))]
    steps = [decoded(ops, s, slot, format, window=window) for s, slot in slots]
    assert same_bytes(together, torch.cat(steps))


@pytest.mark.parametrize("threads", [2, 3, 5])
def test_threads_and_ranks_give_the_same_bytes(ops, threads, format):
    sequences, window = [Sequence.random(1060, 20, heads=9, kv_heads=3)], Window(555)
    many = make_ops(threads=threads)

    shards = [attend(many, sequences, format, heads, window=window) for heads in split(9, threads)]

    assert same_bytes(torch.cat(shards, 1), attend(ops, sequences, format, window=window))


SINKS = torch.tensor([-200.0, 1.0, 6.0, 200.0])


@pytest.mark.parametrize(("cap", "sinks"), [(1.5, None), (None, SINKS), (50.0, SINKS)])
def test_a_cap_and_sinks_match_float64(ops, cap, sinks, format):
    sequences, window = CAUSAL + BLOCKS, Window(300)

    expected = [reference(s, format, seen_through(window, s), cap, sinks) for s in sequences]

    actual = attend(ops, sequences, format, window=window, cap=cap, sinks=sinks)
    assert_close(actual, torch.cat(expected), 1e-5)


def test_with_a_cap_and_sinks_a_rank_s_row_has_the_bytes_of_a_lone_decode_step(ops, format):
    s, options, many = tree(554), {"cap": 3.0, "sinks": SINKS}, make_ops(threads=3)

    shards = [attend(many, [s], format, heads, **options) for heads in split(4, 3)]

    steps = [decoded(ops, s, slot, format, **options) for slot in range(s.cached, len(s.q))]
    assert same_bytes(torch.cat(shards, 1), torch.cat(steps))


def choices(s, tokens, size):
    """Each row's random groups, and the slots that it then sees."""
    lists, seen = torch.full((len(s.q), size), -1, dtype=torch.int32), {}
    for slot in range(s.cached, len(s.q)):
        seen[slot] = s.seen_from(slot)
        if (whole := len(seen[slot]) // tokens) > size:
            groups = sorted(random.Random(slot).sample(range(whole), size))
            lists[slot] = torch.tensor(groups)
            kept = {*groups, whole}
            seen[slot] = [each for at, each in enumerate(seen[slot]) if at // tokens in kept]
    return lists, seen


@pytest.mark.parametrize(("tokens", "size"), [(4, 1), (4, 7), (1, 40), (32, 3)])
@pytest.mark.parametrize("s", [CAUSAL[0], Sequence.random(1020, 9), tree(253), tree(766)])
def test_chosen_groups_match_float64_and_a_lone_decode_step(ops, s, tokens, size, format):
    lists, seen = choices(s, tokens, size)

    out = attend(make_ops(threads=3), [s], format, chosen=ChosenGroups(lists[s.cached :], tokens))

    assert_close(out, reference(s, format, seen.get), 5e-6)
    steps = [decoded(ops, s, at, format, chosen=ChosenGroups(lists[at:], tokens)) for at in seen]
    assert same_bytes(out, torch.cat(steps))


def test_a_window_that_hides_nothing_changes_no_byte(ops, format):
    sequences = CAUSAL + BLOCKS

    windowed = attend(ops, sequences, format, window=Window(600, 8))

    assert same_bytes(windowed, attend(ops, sequences, format))


@pytest.mark.parametrize("part", ["k", "v"])
@pytest.mark.parametrize(("s", "behind", "slot"), [(CAUSAL[1], 300, 258), (tree(252), 1, 255)])
def test_a_nan_reaches_exactly_the_rows_whose_window_has_it(ops, s, behind, slot, part, format):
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
