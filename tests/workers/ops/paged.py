"""Runs attention on sequences whose pages are scattered through a pool of NaNs."""

import math
import random
from dataclasses import dataclass, fields, replace

import torch

from tests.workers.ops.harness import blank, contents, holding, integers, normal, run
from truedraft_workers.config.attention import NO_WINDOW
from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.layers.batch import Feed
from truedraft_workers.ops.operands import KvPages, Layout
from truedraft_workers.protocol.plan import pages_for


@dataclass(frozen=True)
class Sequence:
    """q, k and v are [slot, head, element]. The slots from `cached` on are the pass's rows."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    cached: int
    causal: bool = True
    parents: tuple[int, ...] = ()
    """The last slots are drafts, each below the slot given here."""

    @staticmethod
    def random(cached, rows, *, heads=4, kv_heads=2, head_dim=24, causal=True, parents=()):
        slots = cached + rows + len(parents)
        q, k, v = (
            normal(slots, count, head_dim, seed=3 * slots + part)
            for part, count in enumerate((heads, kv_heads, kv_heads))
        )
        return Sequence(2 * q, k, v, cached, causal, parents)

    @property
    def first_draft(self):
        return len(self.q) - len(self.parents)

    def seen_from(self, slot):
        if slot >= self.first_draft:
            return [*self.seen_from(self.parents[slot - self.first_draft]), slot]
        return list(range(slot + 1 if self.causal else self.first_draft))


def layout_of(feed):
    names = (field.name for field in fields(Layout) if field.name != "entries")
    return Layout(*(integers(getattr(feed, name)) for name in names))


def nan_pool(pages, kv_heads, head_dim, dtype):
    shape = (pages, kv_heads, 2, PAGE_TOKENS * -(-head_dim // 16) * 16)
    return KvPages(torch.full(shape, math.nan, dtype=dtype), head_dim)


def attend(
    ops,
    sequences,
    cache_format,
    heads=None,
    *,
    window=NO_WINDOW,
    first_slot=0,
    lost=0,
    cap=None,
    sinks=None,
    chosen=None,
):
    """The output of every row for the query heads `heads`, as a rank that holds them finds it.

    The first `lost` pages of the first sequence are at an address that cannot be read.
    """
    _, all_heads, head_dim = sequences[0].q.shape
    group = all_heads // sequences[0].k.shape[1]
    heads = heads or range(all_heads)
    kv_heads = range(heads[0] // group, heads[-1] // group + 1)
    free = list(range(sum(pages_for(len(s.q)) for s in sequences) + 3))
    random.Random(0).shuffle(free)
    cache = nan_pool(len(free), len(kv_heads), head_dim, cache_format)

    earlier, now = Feed(), Feed()
    for s in sequences:
        pages = [free.pop() for _ in range(pages_for(len(s.q)))]
        earlier.add_sequence(pages, 0, [0] * s.cached)
        rows = now.add_sequence(pages, s.cached, [0] * (s.first_draft - s.cached), causal=s.causal)
        for parent in s.parents:
            now.add_child(rows.start + parent - s.cached, 0)

    def joined(name, slots_of, span):
        parts = [getattr(s, name)[slots_of(s), span.start : span.stop] for s in sequences]
        return holding(torch.cat(parts).flatten(1))

    def store(feed, slots_of):
        k, v = joined("k", slots_of, kv_heads), joined("v", slots_of, kv_heads)
        no_rotation = torch.tensor([1.0, 0.0]).repeat_interleave(head_dim // 2)
        angles = holding(no_rotation.expand(len(feed.tokens), -1))
        run(ops, "rope_and_cache", k.columns(range(0)), k, v, None, angles, layout_of(feed), cache)

    store(earlier, lambda s: slice(s.cached))
    store(now, lambda s: slice(s.cached, None))
    q = joined("q", lambda s: slice(s.cached, None), heads)
    out = blank(len(now.tokens), q.width)
    now.pages[:lost] = [2**31 - 1] * lost
    cache = replace(cache, first_slot=first_slot)
    scoring = head_dim**-0.5, out, window, cap, None if sinks is None else sinks[heads]
    run(ops, "attention", q, layout_of(now), cache, heads, group, *scoring, chosen)
    return contents(out)
