"""Takes an image through the vision tower, a chunk of patches at a time.

The little arithmetic on the host is elementwise, in a fixed order and without library functions,
so that every machine rounds it alike.
"""

from collections.abc import Generator
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from truedraft_workers.config.images import ImageProcessing
from truedraft_workers.config.kv_cache import PAGE_TOKENS, KvStore
from truedraft_workers.config.model import kv_format
from truedraft_workers.config.vision import CHUNK_PATCHES, PositionTable, TowerConfig
from truedraft_workers.layers.batch import Batch, Feed
from truedraft_workers.layers.kv_cache import KV_DTYPES
from truedraft_workers.layers.vision import VisionTower
from truedraft_workers.ops.interface import Ops, Program
from truedraft_workers.ops.operands import Count, KvPages, Rows
from truedraft_workers.protocol.image import Image
from truedraft_workers.protocol.plan import TowerStep, pages_for
from truedraft_workers.protocol.rank_config import Limits

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]


class VisionRunner:
    def __init__(self, ops: Ops, tower: VisionTower, chunk_patches: int = CHUNK_PATCHES) -> None:
        """The size of a chunk changes no bit."""
        self._ops, self._tower = ops, tower
        merged = tower.config.projector.merge**2
        self._chunk = min(chunk_patches // merged, tower.processing.most_tokens) * merged
        self.embeddings: dict[bytes, Any] = {}
        """Of recent images, by key. The coordinator decides which stay."""
        self._unfinished: tuple[bytes, Generator[None, None, Any]] | None = None

    @cached_property
    def _passes(self) -> "_Passes":
        """Recorded for the first image, since a GPU's buffers take their memory at once."""
        return _Passes(self._ops, self._tower, self._chunk)

    def advance(self, step: TowerStep) -> bool:
        """Runs one layer. Returns whether that has put the image among `embeddings`."""
        for key in step.evicted:
            del self.embeddings[key]
        if step.image:
            self._unfinished = step.key, self.encoding(step.image)
        assert self._unfinished
        key, layers = self._unfinished
        try:
            next(layers)
        except StopIteration as finished:
            self.embeddings[key], self._unfinished = finished.value, None
        return self._unfinished is None

    def encoding(self, image: Image) -> Generator[None, None, Any]:
        """Returns a new array of `ops.memory`, [tokens, the text model's hidden size].

        It yields after each layer, and other passes may run then. All ranks must step it together.
        """
        tower, passes = self._tower, self._passes
        config = tower.config
        if not 0 < image.tokens <= tower.processing.most_tokens:
            raise ValueError(f"the vision tower has no room for {image.tokens} tokens")
        patches = _Patches.of(image, config)
        count = len(patches.rows)
        chunks = [slice(at, min(at + self._chunk, count)) for at in range(0, count, self._chunk)]
        states, queries = (self._array(count, each.shape[1]) for each in (passes.x, passes.q))
        for chunk in chunks:
            self._embed(image, patches, chunk)
            states[chunk] = passes.x[: _size(chunk)]

        everywhere = [_feed([count], chunk) for chunk in chunks]
        in_windows = [_feed(patches.windows, chunk) for chunk in chunks]
        places = np.stack([patches.rows, patches.columns])
        places = places[::-1] + 1 if config.columns_first else places
        for layer, (cache, attend) in zip(tower.layers, passes.layers, strict=True):
            feeds = list(zip(chunks, in_windows if layer.windowed else everywhere, strict=True))
            for chunk, feed in feeds:
                size = _size(chunk)
                passes.batch.load(feed)
                passes.x[:size], passes.places[:, :size] = states[chunk], places[:, chunk]
                cache.run()
                queries[chunk] = passes.q[:size]
            for chunk, feed in feeds:
                size = _size(chunk)
                passes.batch.load(feed)
                passes.x[:size], passes.q[:size] = states[chunk], queries[chunk]
                attend.run()
                states[chunk] = passes.x[:size]
            yield

        merged = config.projector.merge**2
        embeddings = self._array(image.tokens, config.projector.sizes[-1])
        for chunk in chunks:
            tokens = patches.tokens[chunk.start // merged : chunk.stop // merged]
            passes.tokens.set(len(tokens))
            passes.x[: _size(chunk)] = states[chunk]
            passes.project.run()
            embeddings[tokens.tolist()] = passes.projected[: len(tokens)]
        return embeddings

    def _embed(self, image: Image, patches: "_Patches", chunk: slice) -> None:
        tower, passes, size = self._tower, self._passes, _size(chunk)
        config, rows, columns = tower.config, patches.rows[chunk], patches.columns[chunk]
        passes.batch.rows.set(size)
        pixels = _pixels(image, patches.grid, config.patches.size)[rows, columns]
        passes.pixels[:size] = self._placed(_normalized(pixels, tower.processing))
        if config.positions and tower.position_embed is not None:
            table = tower.position_embed.numpy()
            positions = _interpolated(table, config.positions, patches.grid, rows, columns)
            passes.x[:size, tower.own.start : tower.own.stop] = self._placed(positions)
        passes.embed.run()

    def _array(self, rows: int, width: int) -> Any:
        return self._ops.memory.array(self._ops.allocate(Count(rows), width).tensor)

    def _placed(self, values: Floats) -> Any:
        memory = self._ops.memory
        return memory.array(memory.place(torch.from_numpy(values)))


class _Passes:
    """The recorded programs, and arrays of the buffers that they read and write."""

    def __init__(self, ops: Ops, tower: VisionTower, rows: int) -> None:
        config, merged = tower.config, tower.config.projector.merge**2
        pages = config.pages_for(tower.processing.most_tokens * merged)
        self.batch = batch = Batch(Limits(pages * PAGE_TOKENS, 1, 0, rows - 1, pages))
        self.tokens = Count(rows // merged)
        store = KvStore(len(tower.heads), config.attention.head_dim)
        shape = pages, store.heads, 2, PAGE_TOKENS * store.padded_head_dim
        # Whatever `--kv-dtype` says. All layers use the same pages in turn.
        dtype = KV_DTYPES[kv_format(ops.dtype, "auto")]
        cache = KvPages(ops.memory.zeros(shape, dtype), store.head_dim)
        places = torch.zeros(2, rows, dtype=torch.int32)
        widths = config.patches.inputs, config.hidden_size, store.heads * store.head_dim
        pixels, x, q = (ops.allocate(batch.rows, width) for width in widths)
        with ops.record() as self.embed:
            tower.embed(ops, pixels, x)
        self.layers: list[tuple[Program, Program]] = []
        for layer in tower.layers:
            with ops.record() as first:
                layer.cache(ops, x, tower.angles(ops, places, batch), batch, cache, q)
            with ops.record() as second:
                layer.forward(ops, x, q, batch, cache)
            self.layers.append((first, second))
        with ops.record() as self.project:
            out = tower.project(ops, Rows(x.tensor.view(self.tokens.capacity, -1), self.tokens))
        self.places = places.numpy()
        self.pixels, self.x, self.q, self.projected = (
            ops.memory.array(each.tensor) for each in (pixels, x, q, out)
        )


class _Patches(NamedTuple):
    """An image's patches in the order of the tower's rows: by window, and in that by token."""

    grid: tuple[int, int]
    rows: Indices
    columns: Indices
    tokens: Indices
    """Where each token in that order is among the image's."""
    windows: list[int]
    """How many patches each has."""

    @staticmethod
    def of(image: Image, config: TowerConfig) -> "_Patches":
        merge = config.projector.merge
        side = config.window // merge or image.tokens
        row, column = np.divmod(np.arange(image.tokens), image.columns)
        window = row // side * image.columns + column // side
        tokens = window.argsort(kind="stable")
        down, across = np.divmod(np.arange(merge**2), merge)
        return _Patches(
            (image.rows * merge, image.columns * merge),
            (row[tokens, None] * merge + down).ravel(),
            (column[tokens, None] * merge + across).ravel(),
            tokens,
            (np.unique(window, return_counts=True)[1] * merge**2).tolist(),
        )


def _size(chunk: slice) -> int:
    return int(chunk.stop - chunk.start)


def _feed(lengths: list[int], chunk: slice) -> Feed:
    """A chunk of the rows of some sequences, each of which sees the whole of its own."""
    feed, start, page = Feed(), 0, 0
    for length in lengths:
        pages = range(page, page + pages_for(length))
        if own := range(max(chunk.start, start), min(chunk.stop, start + length)):
            rows = feed.add_sequence(pages, own.start - start, [0] * len(own))
            feed.visible[rows.start :] = [length] * len(own)
        start, page = start + length, pages.stop
    return feed


def _pixels(image: Image, grid: tuple[int, int], size: int) -> NDArray[np.uint8]:
    """A view, as [row, column, channel, y, x]. What does not fill a patch is left out."""
    pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)
    whole = pixels[: grid[0] * size, : grid[1] * size]
    return whole.reshape(grid[0], size, grid[1], size, 3).transpose(0, 2, 4, 1, 3)


def _normalized(pixels: NDArray[np.uint8], processing: ImageProcessing) -> Floats:
    mean, std = (np.array(each, np.float32)[:, None] for each in (processing.mean, processing.std))
    table = ((np.arange(256) / 255).astype(np.float32) - mean) / std
    values: Floats = table[np.arange(3)[:, None, None], pixels]
    return values.reshape(len(pixels), -1)


def _interpolated(
    table: Floats, config: PositionTable, grid: tuple[int, int], rows: Indices, columns: Indices
) -> Floats:
    """The embeddings of some patches, from the table as resized to the grid."""
    if config.swapped:
        rows, columns = np.divmod(rows * grid[1] + columns, grid[0])
        grid = grid[1], grid[0]
    terms = (
        table[row * config.side + column] * (row_weight * column_weight)[:, None]
        for row, row_weight in _taps(config, rows, grid[0])
        for column, column_weight in _taps(config, columns, grid[1])
    )
    total: Floats = reduce(np.add, terms)
    return total


def _taps(config: PositionTable, indices: Indices, size: int) -> list[tuple[Indices, Floats]]:
    """The two cells of the table on one axis between which each index lies, with their weights."""
    side = config.side
    if config.align_corners:
        at = indices * (side - 1) / max(size - 1, 1)
    else:
        at = (indices + 0.5) * side / size - 0.5
    below = np.floor(at).astype(np.int64)
    taps = []
    for cell in (below, below + 1):
        weight = (1 - np.abs(at - cell)) * ((cell >= 0) & (cell < side))
        taps.append((cell.clip(0, side - 1), weight.astype(np.float32)))
    return taps
