"""The input of one forward pass. A row is a token, its position, its parent row and its KV slot.

A `Feed` collects the rows in lists. `Batch.load` copies them into the fixed buffers that a recorded
pass reads, much as inputs are copied before a CUDA graph is replayed.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.config.sharding import split
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Count, Layout, Rows, Slots
from truedraft_workers.protocol.image import Image
from truedraft_workers.protocol.plan import NO_SLOT, CacheState, Recurrence, pages_for
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams


@dataclass
class Feed:
    """The rows of one pass, added a sequence at a time. `Layout` describes the lists."""

    tokens: list[int] = field(default_factory=list)
    position: list[int] = field(default_factory=list)
    slot: list[int] = field(default_factory=list)
    parent: list[int] = field(default_factory=list)
    visible: list[int] = field(default_factory=list)
    table: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)
    recurrences: list[tuple[range, Recurrence]] = field(default_factory=list)
    output_rows: list[int] = field(default_factory=list)
    samplings: list[tuple[SamplingParams, int]] = field(default_factory=list)
    """For each output, the options and the position of the token to sample."""
    cached_rows: list[int] = field(default_factory=list)
    embeddings: list[tuple[range, Any]] = field(default_factory=list)
    """Rows whose input is given in place of their tokens', each as an array of `ops.memory`."""
    rope_shifts: dict[int, int] = field(default_factory=dict)
    images: dict[int, Image] = field(default_factory=dict)
    """Both are for M-RoPE, and have the sequence's `table` as their key."""
    _slots: int = 0

    @property
    def computed_rows(self) -> int:
        return len(self.tokens) - len(self.cached_rows)

    def add_sequence(
        self, pages: Sequence[int], start: int, tokens: Sequence[int], *, causal: bool = True
    ) -> range:
        """Adds tokens from position `start` on, and returns their rows.

        Unless they are causal, each sees all the others.
        """
        rows = range(len(self.tokens), len(self.tokens) + len(tokens))
        end = start + len(tokens)
        self._slots = len(pages) * PAGE_TOKENS
        self._require_slots(end)
        self.tokens += tokens
        self.position += range(start, end)
        self.slot += range(start, end)
        self.parent += range(rows.start - 1, rows.stop - 1)
        self.visible += range(start + 1, end + 1) if causal else [end] * len(tokens)
        self.table += [len(self.pages)] * len(tokens)
        self.pages += pages
        return rows

    def resume(self, state: CacheState, start: int, tokens: Sequence[int]) -> range:
        """Like `add_sequence`, for a model that may also have windows or recurrent state."""
        rows = self.add_sequence(state.pages, start, tokens)
        if window := state.window_pages[: len(state.pages)]:
            self._slots = len(window) * PAGE_TOKENS
            self._require_slots(start + len(tokens))
            self.window_pages += [0] * (self.table[-1] - len(self.window_pages))
            self.window_pages += window
        if state.recurrence:
            self.recurrences.append((rows, state.recurrence))
        if state.rope_shift:
            self.rope_shifts[self.table[-1]] = state.rope_shift
        return rows

    def add_image(self, rows: range, image: Image, embeddings: Any, *, bidirectional: bool) -> None:
        """Gives an image's embeddings to those of a sequence's `rows` that have its positions."""
        start = self.position[rows[0]]
        taken = rows[max(image.start - start, 0) : image.end - start]
        skipped = max(start - image.start, 0)
        self.embeddings.append((taken, embeddings[skipped : skipped + len(taken)]))
        self.images[self.table[rows[0]]] = image
        if bidirectional:
            if start + len(rows) < image.end:
                raise ValueError("a step ends inside an image whose tokens see each other")
            self.visible[taken.start : taken.stop] = [image.end] * len(taken)

    def add_child(self, parent: int, token: int) -> int:
        """Adds a draft below a row of the last sequence, in its next slot. Returns its row."""
        position, slot = self.position[parent] + 1, self.slot[-1] + 1
        self._require_slots(slot + 1)
        self.tokens.append(token)
        self.position.append(position)
        self.slot.append(slot)
        self.parent.append(parent)
        self.visible.append(position + 1 if slot == position else self.visible[parent])
        self.table.append(self.table[parent])
        return len(self.tokens) - 1

    def mark_cached(self, row: int) -> None:
        """Marks a row that an earlier pass computed, and that is here only as an ancestor."""
        self.cached_rows.append(row)

    def unmark_cached(self, rows: Container[int]) -> None:
        self.cached_rows = [row for row in self.cached_rows if row not in rows]

    def add_output(self, row: int, sampling: SamplingParams, position: int) -> int:
        """Asks for the token at `position` from a row's logits. Returns the output's index."""
        self.output_rows.append(row)
        self.samplings.append((sampling, position))
        return len(self.output_rows) - 1

    def _require_slots(self, slots: int) -> None:
        if slots > self._slots:
            raise ValueError(f"a page table of {self._slots} slots cannot hold {slots} rows")


class Batch:
    """The buffers that a recorded pass reads its rows from."""

    def __init__(self, limits: Limits, rope_axes: Sequence[int] = ()) -> None:
        self.rope_axes = rope_axes
        self._mrope = _Mrope(rope_axes, limits.rows) if rope_axes else None
        self.rows = Count(limits.rows)
        self.outputs = Count(limits.rows)
        self.limits = limits
        self.followers: list[Callable[[Feed], None]] = []
        """They are told of each feed that is loaded."""
        table_entries = limits.sequences * pages_for(limits.context_length)
        self._entries = Count(table_entries)
        by_row = _integers(7 * limits.rows).view(7, -1)
        self._by_row = by_row.numpy()
        self.tokens, position, slot, parent, visible, table, self._output_rows = by_row
        self.layout = Layout(
            position=position,
            slot=slot,
            parent=parent,
            visible=visible,
            table=table,
            pages=_integers(table_entries),
            window_pages=_integers(table_entries) if limits.window else None,
            entries=self._entries,
        )
        slots = _integers(3 * limits.rows).view(3, -1)
        self.slots, self._slots = Slots(*slots), slots.numpy()
        buffers = vars(self.layout) | {"tokens": self.tokens, "output_rows": self._output_rows}
        self._arrays = {
            name: each.numpy() for name, each in buffers.items() if isinstance(each, torch.Tensor)
        }

    def load(self, feed: Feed) -> None:
        _check_table(feed.pages, self.limits.pages)
        if window := self.limits.window:
            feed.window_pages = feed.window_pages or feed.pages
            _check_table(feed.window_pages, window.pages)
        self.rows.set(feed.computed_rows)
        self.outputs.set(len(feed.output_rows))
        self._entries.set(len(feed.pages))
        for name, array in self._arrays.items():
            values = getattr(feed, name)
            array[: len(values)] = values
        if self.limits.states:
            self._load_slots(feed)
        if feed.cached_rows:
            cached = np.zeros(len(feed.tokens), dtype=bool)
            cached[feed.cached_rows] = True
            self._move_last(cached)
        self._load_rope(feed)
        for follow in self.followers:
            follow(feed)

    def select_outputs(self, ops: Ops, x: Rows) -> Rows:
        selected = ops.scratch("outputs", self.outputs, x.width)
        ops.select_rows(x, self._output_rows, selected)
        return selected

    def rope_angles(self, ops: Ops, frequencies: torch.Tensor, out: Rows, back: int = 0) -> None:
        if self._mrope and len(frequencies):
            self._mrope.angles(ops, frequencies, out, back)
        else:
            ops.rope_angles(self.layout.position, frequencies, out, back)

    def _load_slots(self, feed: Feed) -> None:
        if len(feed.recurrences) != len(set(feed.table)):
            raise ValueError("a sequence has no slot for its recurrent state")
        self._slots[:, : len(feed.tokens)] = NO_SLOT
        source, keep, snapshot = self._slots
        for rows, slots in feed.recurrences:
            if max(slots.source, slots.own, slots.snapshot) >= self.limits.states:
                raise ValueError(f"a step points outside the pool of {self.limits.states} states")
            source[rows[0]], keep[rows[-1]] = slots.source, slots.own
            if (row := rows[0] + slots.snapshot_length - 1 - feed.position[rows[0]]) in rows:
                snapshot[row] = slots.snapshot

    def _load_rope(self, feed: Feed) -> None:
        if self._mrope:
            rows = self.rows.get()
            self._mrope.load(feed, self._arrays["position"][:rows], self._arrays["table"][:rows])

    def _move_last(self, moved: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Returns the new order. Ops compute no row past the count, but attention finds it."""
        order = moved.argsort(kind="stable")
        self._by_row[:-1, : len(order)] = self._by_row[:-1, order]
        if self.limits.states:
            self._slots[:, : len(order)] = self._slots[:, order]
        new_row = order.argsort()
        for name, count in (("parent", len(order)), ("output_rows", self.outputs.get())):
            self._arrays[name][:count] = new_row[self._arrays[name][:count]]
        return order


class _Mrope:
    """Each pair of rotated columns takes its position from one of three axes: time, row or column.

    They differ only within an image, so text alone gets the very angles of plain rope.
    """

    def __init__(self, axes: Sequence[int], rows: int) -> None:
        size = 2 * len(axes)
        columns = [axis * size + column for column, axis in enumerate((*axes, *axes))]
        self._columns = torch.tensor(columns, dtype=torch.int32)
        self._positions = _integers(3 * rows).view(3, -1)
        self._array = self._positions.numpy()

    def load(self, feed: Feed, position: NDArray[np.int32], table: NDArray[np.int32]) -> None:
        axes = self._array[:, : len(position)]
        axes[:] = position
        for own, image in feed.images.items():
            index = position - image.start
            inside = (table == own) & (index >= 0) & (index < image.tokens)
            axes[:, inside] = image.start
            axes[1:, inside] += np.divmod(index[inside], image.columns)
            axes[:, (table == own) & (index >= image.tokens)] += image.rope_shift
        for own, shift in feed.rope_shifts.items():
            axes[:, table == own] += shift

    def angles(self, ops: Ops, frequencies: torch.Tensor, out: Rows, back: int) -> None:
        by_axis = ops.scratch("angles by axis", out.count, 3 * out.width)
        for positions, place in zip(self._positions, split(by_axis.width, 3), strict=True):
            ops.rope_angles(positions, frequencies, by_axis.columns(place), back)
        ops.select_columns(by_axis, self._columns, out)


def dummy_feed(rows: int, context: int = 0, vocab_size: int = 1) -> Feed:
    """A dummy pass for timing, all on the first page. Varied tokens activate more experts."""
    feed = Feed()
    state = CacheState((0,) * pages_for(context + rows), context, recurrence=Recurrence(0, 0))
    for row in feed.resume(state, context, varied_tokens(rows, vocab_size)):
        feed.add_output(row, SamplingParams(), 0)
    return feed


def varied_tokens(count: int, vocab_size: int) -> list[int]:
    return [(index * 7919 + 101) % vocab_size for index in range(count)]


def _check_table(table: Sequence[int], pages: int) -> None:
    if table and not 0 <= min(table) <= max(table) < pages:
        raise ValueError(f"a page table points outside the pool of {pages} pages")


def _integers(count: int) -> torch.Tensor:
    return torch.zeros(count, dtype=torch.int32)
