"""The rows of one pass. A row is a token, its position, its parent row and its cache slot."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from truedraft_workers.ops.cpu import CpuOps
from truedraft_workers.ops.operands import Count, Layout, Rows
from truedraft_workers.plan import PAGE_TOKENS, Sampling, pages_for
from truedraft_workers.sampling import noise_key
from truedraft_workers.spec import Limits


@dataclass
class Feed:
    """Collects rows, a sequence at a time, for `Batch.load`."""

    tokens: list[int] = field(default_factory=list)
    position: list[int] = field(default_factory=list)
    slot: list[int] = field(default_factory=list)
    parent: list[int] = field(default_factory=list)
    visible: list[int] = field(default_factory=list)
    table: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    output_rows: list[int] = field(default_factory=list)
    temperature: list[float] = field(default_factory=list)
    noise_key: list[int] = field(default_factory=list)
    _slots: int = 0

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

    def add_output(self, row: int, sampling: Sampling, position: int) -> int:
        """Asks for the token at `position` from a row's logits. Returns the output's index."""
        self.output_rows.append(row)
        self.temperature.append(sampling.temperature)
        self.noise_key.append(noise_key(sampling, position) if sampling.temperature else 0)
        return len(self.output_rows) - 1

    def _require_slots(self, slots: int) -> None:
        if slots > self._slots:
            raise ValueError(f"a page table of {self._slots} slots cannot hold {slots} rows")


class Batch:
    """The buffers that a recorded pass reads its rows from."""

    def __init__(self, limits: Limits) -> None:
        self.rows = Count(limits.rows)
        self.outputs = Count(limits.sampled_rows)
        self._pool_pages = limits.pages
        self.tokens = _integers(limits.rows)
        self.layout = Layout(
            *(_integers(limits.rows) for _ in range(5)),
            pages=_integers(limits.sequences * pages_for(limits.context_length)),
        )
        self._output_rows = _integers(limits.sampled_rows)
        self.temperature = torch.zeros(limits.sampled_rows, dtype=torch.float32)
        self.noise_key = torch.zeros(limits.sampled_rows, dtype=torch.uint64)
        buffers = vars(self.layout) | {
            "tokens": self.tokens,
            "output_rows": self._output_rows,
            "temperature": self.temperature,
            "noise_key": self.noise_key,
        }
        self._arrays = {name: buffer.numpy() for name, buffer in buffers.items()}

    def load(self, feed: Feed) -> None:
        if feed.pages and not 0 <= min(feed.pages) <= max(feed.pages) < self._pool_pages:
            raise ValueError(f"a page table points outside the pool of {self._pool_pages} pages")
        self.rows.set(len(feed.tokens))
        self.outputs.set(len(feed.output_rows))
        for name, array in self._arrays.items():
            values = getattr(feed, name)
            array[: len(values)] = values

    def select_outputs(self, ops: CpuOps, x: Rows) -> Rows:
        selected = ops.scratch("outputs", self.outputs, x.width)
        ops.select_rows(x, self._output_rows, selected)
        return selected


def _integers(count: int) -> torch.Tensor:
    return torch.zeros(count, dtype=torch.int32)
