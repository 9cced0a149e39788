"""Two passes for ops that read a layout: one that fills some pages, and one that reads them."""

import torch

from truedraft_workers.batch import Batch, Feed
from truedraft_workers.op_checks.bench import Bench
from truedraft_workers.parts.stores import KvFormat
from truedraft_workers.plan import NO_SLOT, PAGE_TOKENS, Recurrence, State
from truedraft_workers.spec import Limits

PAGES = 9
STATES = 5
LONGEST = 2048

_DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32, "int8": torch.int8}
_TREE = (-1, 0, -1, 2, 3, 0, 4)
"""Each draft's parent. All but the first two are displaced."""


def history() -> Batch:
    feed = Feed()
    feed.add_sequence((1, 2, 3, 4, 5), 0, [0] * 5 * PAGE_TOKENS)
    return _loaded(feed)


def sequences(edge: int = 128, first_slot: int = 0) -> Batch:
    """A tree whose branches cross the position `edge`, a new prompt, and a block."""
    feed = Feed()
    table = (*(1, 2, 3, 4) * (edge // 64 - 1), 1, 2, 3, 5, 6)
    rows = feed.add_sequence(table, edge - 4, [0, 0])
    _add_tree(feed, rows)
    feed.add_sequence((7,), first_slot, [0, 0])
    feed.add_sequence((1, 2, 8), 2 * PAGE_TOKENS, [0] * 3, causal=False)
    return _loaded(feed)


def recurrences() -> Batch:
    """A tree that replaces its state, a new prompt with a snapshot, and a start from another's."""
    feed = Feed()
    _add_tree(feed, feed.resume(State((0, 1), 9, recurrence=Recurrence(0, 0)), 9, [0, 0]))
    feed.resume(State((2,), 0, recurrence=Recurrence(NO_SLOT, 1, 2, 2)), 0, [0] * 5)
    feed.resume(State((3,), 4, recurrence=Recurrence(3, 4)), 4, [0])
    return _loaded(feed, STATES)


def spoilt_pool(bench: Bench, shape: tuple[int, ...], size: int, form: KvFormat) -> torch.Tensor:
    """With items of `size` bytes. It is all NaN, so reading what was never written shows."""
    spoilt = torch.full((PAGES, *shape, size), 255, dtype=torch.uint8)
    return bench.ops.memory.place(spoilt).view(_DTYPES[form])


def _add_tree(feed: Feed, committed: range) -> None:
    for parent in _TREE:
        feed.add_child(committed.stop + parent, 0)


def _loaded(feed: Feed, states: int = 0) -> Batch:
    batch = Batch(Limits(LONGEST, 3, 0, len(feed.tokens), PAGES, states=states))
    batch.load(feed)
    return batch
