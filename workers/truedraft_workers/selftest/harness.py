"""The inputs of the self-test: random operands, batches, and a small model with random weights."""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from numpy.typing import NDArray

from truedraft_workers.config.checkpoint import Checkpoint, DecoderConfig, TensorInfo
from truedraft_workers.config.kv_cache import PAGE_TOKENS, KvDtype, KvFormat
from truedraft_workers.config.model import Dtype
from truedraft_workers.layers.batch import Batch, Feed
from truedraft_workers.layers.kv_cache import KV_DTYPES
from truedraft_workers.loader.reader import ShardReader
from truedraft_workers.loader.shapes import model_shapes
from truedraft_workers.loader.weight_files import total_bytes
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Count, Rows
from truedraft_workers.protocol.plan import NO_SLOT, CacheState, Recurrence
from truedraft_workers.protocol.rank_config import Limits

PAGES = 9
STATES = 5
MAX_POSITIONS = 2048

_SPARE_ROWS = 3
_MARGIN = 3
_TREE = (-1, 0, -1, 2, 3, 0, 4)
"""Each draft token's parent. All but the first two tokens are on side branches."""

# The layers of Llama-3.1-8B. A small vocabulary leaves nearly all the bytes to them.
_LLAMA = DecoderConfig("llama", 4096, 4096, 14336, 3, 32, 8, 128, 4096, 1e-5, 500000.0)
_TINY = DecoderConfig("llama", 64, 64, 64, 1, 2, 1, 32, 4096, 1e-5, 500000.0)
_NOISE_ELEMENTS = 1_000_003


class OpTester:
    """Gives a check the same operands on any back end, and collects all that its ops can change."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self._generator = torch.Generator().manual_seed(0)
        self._watched: list[torch.Tensor] = []

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator)

    def integers(self, low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self._generator, dtype=torch.int32)

    def count(self, rows: int) -> Count:
        count = Count(rows + _SPARE_ROWS)
        count.set(rows)
        return count

    def rows(self, count: Count, width: int, first: torch.Tensor | None = None) -> Rows:
        """Random rows, except for the `first` ones. They have margins, which no op may write."""
        buffer = self.normal(count.capacity, width + 2 * _MARGIN)
        if first is not None:
            buffer[: len(first), _MARGIN:-_MARGIN] = first
        return Rows(self.watch(self.ops.memory.place(buffer))[:, _MARGIN:-_MARGIN], count)

    def watch(self, tensor: torch.Tensor) -> torch.Tensor:
        self._watched.append(tensor)
        return tensor

    @contextmanager
    def run(self) -> Iterator[Ops]:
        with self.ops.record() as program:
            yield self.ops
        program.run()

    def results(self) -> list[NDArray[Any]]:
        memory = self.ops.memory
        return [memory.fetch(memory.array(tensor)) for tensor in self._watched]


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[OpTester], None]
    dtype: Dtype = "float32"
    kv_dtype: KvDtype = "auto"
    on_tiles: Literal["product", "attention"] | None = None
    """What it sums on bf16 tiles in class `amx`, whose bytes are then not the portable ones."""


def history() -> Batch:
    """A prefill that fills the pages that `sequences` then reads."""
    feed = Feed()
    feed.add_sequence((1, 2, 3, 4, 5), 0, [0] * 5 * PAGE_TOKENS)
    return _loaded(feed)


def sequences(edge: int = 128, first_slot: int = 0) -> Batch:
    """A tree whose branches cross the position `edge`, a new prompt, and a draft block."""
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
    _add_tree(feed, feed.resume(CacheState((0, 1), 9, recurrence=Recurrence(0, 0)), 9, [0, 0]))
    feed.resume(CacheState((2,), 0, recurrence=Recurrence(NO_SLOT, 1, 2, 2)), 0, [0] * 5)
    feed.resume(CacheState((3,), 4, recurrence=Recurrence(3, 4)), 4, [0])
    return _loaded(feed, STATES)


def nan_pool(tester: OpTester, shape: tuple[int, ...], size: int, form: KvFormat) -> torch.Tensor:
    """A cache with items of `size` bytes. It is all NaN, so that reading an empty slot shows."""
    nans = torch.full((PAGES, *shape, size), 255, dtype=torch.uint8)
    return tester.ops.memory.place(nans).view(KV_DTYPES[form])


def _add_tree(feed: Feed, committed: range) -> None:
    for parent in _TREE:
        feed.add_child(committed.stop + parent, 0)


def _loaded(feed: Feed, states: int = 0) -> Batch:
    batch = Batch(Limits(MAX_POSITIONS, 3, 0, len(feed.tokens), PAGES, states=states))
    batch.load(feed)
    return batch


def dummy_checkpoint(tiny: bool) -> Checkpoint:
    config = _TINY if tiny else _LLAMA
    shapes = model_shapes(config)
    tensors = {name: TensorInfo(Path(), "BF16", shape) for name, shape in shapes.items()}
    return Checkpoint("a dummy model", Path(), config, tensors, total_bytes(tensors))


class DummyReader(ShardReader):
    """Random weights that need no files. Each tensor repeats the same noise from its own offset."""

    _noise = torch.randn(_NOISE_ELEMENTS, generator=torch.Generator().manual_seed(0))

    def _read(self, tensor: str, rows: range) -> torch.Tensor:
        _, *rest = self.checkpoint.tensors[tensor].shape
        depth, noise = math.prod(rest), self._noise
        start = (zlib.crc32(tensor.encode()) + rows.start * depth) % len(noise)
        values = (noise / math.sqrt(depth) if rest else 1 + noise / 10).bfloat16()
        stop = start + len(rows) * depth
        return values.repeat(-(-stop // len(noise)))[start:stop].clone().view(len(rows), *rest)
