"""Checks of the ops that keep or read a cache.

Each back end has its own cache layout, so writes are checked through what is read back.
"""

from collections.abc import Callable
from functools import partial

import torch

from truedraft_workers.config.attention import NO_WINDOW, Window
from truedraft_workers.config.kv_cache import PAGE_TOKENS, KvFormat, KvStore, row_bytes
from truedraft_workers.config.sharding import heads_read_by
from truedraft_workers.ops.operands import (
    ChosenGroups,
    DeltaInputs,
    Entries,
    HeadNorms,
    KvPages,
    NgramHashing,
    RowPages,
)
from truedraft_workers.selftest import harness
from truedraft_workers.selftest.harness import Check, OpTester


def _attention(
    tester: OpTester,
    size: int = 24,
    heads: range = range(2, 5),
    group: int = 3,
    edge: int = 128,
    window: Window = NO_WINDOW,
    first_slot: int = 0,
    of_prompt: bool = False,
    cap: float | None = None,
    has_sinks: bool = False,
    chosen_groups: int = 0,
) -> None:
    form, kv_heads = tester.ops.kv_format, len(heads_read_by(heads, group))
    half_bytes = PAGE_TOKENS * KvStore(kv_heads, size).vector_bytes(form)
    cache = KvPages(harness.nan_pool(tester, (kv_heads, 2), half_bytes, form), size, first_slot)
    # A norm's last bit could change how a key is rounded.
    norms = HeadNorms(tester.normal(size), tester.normal(size), 1e-6) if form == "f32" else None
    for batch, queries in (
        (harness.history(), 0),
        (harness.history() if of_prompt else harness.sequences(edge, first_slot), len(heads)),
    ):
        q, k, v = (tester.rows(batch.rows, each * size) for each in (queries, kv_heads, kv_heads))
        angles = tester.rows(batch.rows, 16)
        with tester.run() as ops:
            ops.rope_and_cache(q, k, v, norms, angles, batch.layout, cache)
    out = tester.rows(batch.rows, q.width)
    scale, sinks = 0.5 / size**0.5, 3 + tester.normal(len(heads)) if has_sinks else None
    chosen = None
    if chosen_groups:
        lists = tester.normal(batch.rows.capacity, edge // 4 - 1).argsort()[:, :chosen_groups]
        chosen = ChosenGroups(tester.ops.memory.place(lists.sort().values.to(torch.int32)), 4)
    with tester.run() as ops:
        ops.attention(q, batch.layout, cache, heads, group, scale, out, window, cap, sinks, chosen)


def _row_pages(
    tester: OpTester, width: int, every: int = 1, form: KvFormat | None = None
) -> RowPages:
    form = form or tester.ops.kv_format
    pool = harness.nan_pool(tester, (-(-PAGE_TOKENS // every),), row_bytes(width, form), form)
    return RowPages(pool, width, every)


def _fill(tester: OpTester, *caches: RowPages) -> None:
    for batch in (harness.history(), harness.sequences()):
        x = tester.rows(batch.rows, caches[0].width)
        with tester.run() as ops:
            for cache in caches:
                ops.store_rows(x, batch.layout, cache)


def _entries(tester: OpTester, width: int, every: int) -> Entries:
    entries = Entries(_row_pages(tester, width, every), _row_pages(tester, width))
    _fill(tester, entries.in_place, entries.displaced)
    return entries


def _latent_attention(
    tester: OpTester, size: int = 40, value_dim: int = 24, heads: int = 2, every: int = 32
) -> None:
    entries, recent = _entries(tester, size, every), _row_pages(tester, size)
    batch = harness.sequences()
    _fill(tester, recent)
    q, out = tester.rows(batch.rows, heads * size), tester.rows(batch.rows, heads * value_dim)
    with tester.run() as ops:
        ops.latent_attention(
            *(q, heads, batch.layout, size**-0.5, out),
            entries=entries,
            recent=recent,
            window=Window(33, 1, anchored=True),
            sinks=tester.normal(heads),
        )


def _select_entries(tester: OpTester, every: int = 4, chosen: int = 8) -> None:
    """The batch's repeated pages make ties. Attention shows which entries were chosen."""
    keys, entries = _entries(tester, 16, every), _entries(tester, 24, every)
    batch = harness.sequences()
    q, weights = tester.rows(batch.rows, 18 * 16), tester.rows(batch.rows, 18)
    with tester.run() as ops:
        selection = ops.select_entries(
            q, weights, batch.layout, keys, chosen, harness.MAX_POSITIONS
        )
        q, out = tester.rows(batch.rows, 24), tester.rows(batch.rows, 24)
        ops.latent_attention(q, 1, batch.layout, 0.2, out, entries=entries, selection=selection)
    tester.watch(selection[:9])


def _compress(tester: OpTester) -> None:
    batch = harness.sequences()
    for ratio, gates in ((4, 80), (32, 40)):
        _fill(tester, tokens := _row_pages(tester, 2 * gates, form="f32"))
        with tester.run() as ops:
            bias = tester.normal(ratio, gates)
            ops.compress(tokens, batch.layout, bias, tester.rows(batch.rows, 40))


def _hash_ngrams(tester: OpTester) -> None:
    recent, sizes = _row_pages(tester, 1, form="f32"), torch.tensor([97, 101, 103, 107, 109, 113])
    multipliers = torch.tensor([2**59 + 1, 3**37, 5**25, 7**21])
    hashing = NgramHashing(multipliers, sizes, sizes.cumsum(0) - sizes, 2, 50, 64)
    for batch in (harness.history(), harness.sequences()):
        tokens = tester.integers(0, 6, batch.rows.capacity)
        with tester.run() as ops:
            ids = ops.hash_ngrams(tokens, batch.rows, batch.layout, recent, hashing)
    tester.watch(ids[:, : batch.rows.get()])


def _convolve_history(tester: OpTester, silu: bool = True) -> None:
    batch, memory = harness.recurrences(), tester.ops.memory
    x, out = tester.rows(batch.rows, 260), tester.rows(batch.rows, 260)
    pool = tester.watch(memory.place(tester.normal(harness.STATES, 4 * 260)))
    with tester.run() as ops:
        ops.convolve_history(x, tester.normal(5, 260), batch.layout, batch.slots, pool, out, silu)


def _delta_rule(tester: OpTester, key_dim: int = 12, value_dim: int = 40) -> None:
    batch, heads, memory = harness.recurrences(), range(1, 3), tester.ops.memory
    keys = tester.normal(2, batch.rows.capacity, 2 * key_dim) / key_dim**0.5
    q, k = (tester.rows(batch.rows, 2 * key_dim, each) for each in keys)
    v, a, b, out = (tester.rows(batch.rows, 2 * each) for each in (value_dim, 1, 1, value_dim))
    floats = 2 * key_dim * -(-value_dim // 32) * 32
    pool = tester.watch(memory.place(tester.normal(harness.STATES, floats)))
    with tester.run() as ops:
        head = tester.normal(2) - 1, tester.normal(2), heads, 2
        ops.delta_rule(DeltaInputs(q, k, v, a, b), *head, batch.layout, batch.slots, pool, out)


def _in_every_format(
    name: str, run: Callable[[OpTester], None], *, tiled: bool = False
) -> list[Check]:
    return [
        Check(f"{name}, f32", run),
        Check(f"{name}, bf16", run, "auto", on_tiles="attention" if tiled else None),
        Check(f"{name}, int8", run, "auto", "int8"),
    ]


_ONE_HEAD = partial(_attention, heads=range(1), group=1)
_WINDOWED = partial(_ONE_HEAD, window=Window(40, 1, anchored=True), first_slot=1)

CHECKS = (
    *_in_every_format("rope_and_cache and attention", _attention, tiled=True),
    Check(
        "attention, of a prompt",
        partial(_attention, window=Window(70), of_prompt=True),
        "auto",
        on_tiles="attention",
    ),
    Check("attention, in a window", _WINDOWED),
    Check("attention, to chosen groups", partial(_attention, edge=320, chosen_groups=11)),
    Check("attention, with a cap and sinks", partial(_attention, size=72, cap=1.5, has_sinks=True)),
    Check("attention, in a sliding window", partial(_ONE_HEAD, edge=256, window=Window(125))),
    Check("attention, with more tiles than splits", partial(_ONE_HEAD, edge=1152)),
    Check("attention, with a large group", partial(_attention, heads=range(1, 19), group=20)),
    *(
        check
        for size in (128, 256, 512)
        for check in _in_every_format(
            f"attention, heads of {size}", partial(_ONE_HEAD, size=size), tiled=size <= 256
        )
    ),
    *_in_every_format("store_rows and latent_attention", _latent_attention),
    *_in_every_format(
        "latent_attention, wide",
        partial(_latent_attention, size=288, value_dim=144, heads=17, every=4),
    ),
    *_in_every_format("select_entries", _select_entries),
    Check("select_entries, of single tokens", partial(_select_entries, every=1, chosen=70)),
    Check("compress", _compress),
    Check("hash_ngrams", _hash_ngrams),
    Check("convolve_history", _convolve_history),
    Check("convolve_history, without SiLU", partial(_convolve_history, silu=False)),
    Check("delta_rule", _delta_rule),
    Check("delta_rule, heads of 128", partial(_delta_rule, key_dim=128, value_dim=128)),
)
