"""How a model's processor resizes and tiles a picture, and what it writes in the prompt for it.

Sizes are (height, width). Their arithmetic is in floats wherever that of transformers is, since a
size that rounds the other way is another prompt.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from truedraft_workers.utils.startup import SetupError

DEFAULT_MAX_IMAGE_TOKENS = 2048
"""Enough for a screenshot of 1920 by 1080 at 32 pixels a token, and for all of SmolVLM's tiles."""

Style = Literal["smolvlm", "gemma3", "qwen", "glimmer", "dots"]
Size = tuple[int, int]
Channels = tuple[float, float, float]


class Markup(NamedTuple):
    placeholder: str
    """What the chat template writes for a picture."""
    token: str
    """The token whose positions take an image's embeddings."""
    before: str = ""
    after: str = ""


_TILE_EDGE = "<fake_token_around_image>"
MARKUP: dict[Style, Markup] = {
    "smolvlm": Markup("<image>", "<image>", f"{_TILE_EDGE}<global-img>", _TILE_EDGE),
    "gemma3": Markup(
        "<start_of_image>", "<image_soft_token>", "\n\n<start_of_image>", "<end_of_image>\n\n"
    ),
    "qwen": Markup("<|image_pad|>", "<|image_pad|>"),
    "glimmer": Markup("<|patch|>", "<|patch|>", "<|image_start|>", "<|image_end|>"),
    "dots": Markup("<|imgpad|>", "<|imgpad|>"),
}


@dataclass(frozen=True)
class Layout:
    """The inputs of the tower that a picture becomes: any tiles, row by row, and then all of it."""

    resizes: tuple[Size, ...]
    """The picture is resized to each in turn, and tiles are cut from the last."""
    size: Size
    """Of each input, in pixels."""
    grid: Size
    """Of each input, in tokens."""
    tiles: Size = (0, 0)

    @property
    def images(self) -> int:
        return math.prod(self.tiles) + 1

    @property
    def tokens(self) -> int:
        return self.images * math.prod(self.grid)


@dataclass(frozen=True)
class ImageProcessing:
    """The tower reads (byte / 255 - mean) / std for each channel."""

    style: Style
    token_pixels: int
    """The side of the square of pixels that becomes one token."""
    mean: Channels
    std: Channels
    resample: int
    """The number of Pillow's filter."""
    side: int = 0
    """The side of every input, for a tower that takes one size."""
    longest_edge: int = 0
    """SmolVLM first scales a picture to this."""
    splits: bool = False
    min_pixels: int = 0
    max_pixels: int = 0
    max_tokens: int = DEFAULT_MAX_IMAGE_TOKENS
    """For a picture with all of its tiles. A larger one is scaled down."""

    @property
    def markup(self) -> Markup:
        return MARKUP[self.style]

    @property
    def most_tokens(self) -> int:
        """Of one input of the tower."""
        if self.side:
            return (self.side // self.token_pixels) ** 2
        return min(self.max_tokens, math.ceil(self.max_pixels / self.token_pixels**2))

    @property
    def fewest_tokens(self) -> int:
        return self.most_tokens if self.side else 1

    def limited(self, max_tokens: int) -> "ImageProcessing":
        """Applies `--max-image-tokens`."""
        if max_tokens < self.fewest_tokens:
            raise SetupError(
                f"--max-image-tokens {max_tokens} is too few: "
                f"this model needs {self.fewest_tokens} tokens for any picture"
            )
        return replace(self, max_tokens=max_tokens)

    def layout(self, height: int, width: int) -> Layout:
        if self.style == "smolvlm":
            return self._tiled(height, width)
        if self.side:
            size, across = (self.side, self.side), self.side // self.token_pixels
            return Layout((size,), size, (across, across))
        fit = self._nearest_shape if self.style == "glimmer" else self._nearest_area
        rows, columns = fit(height, width)
        # Rounding a thin picture up to one row or column can overshoot the limit.
        rows = min(rows, max(1, self.most_tokens // columns))
        columns = min(columns, self.most_tokens // rows)
        size = rows * self.token_pixels, columns * self.token_pixels
        return Layout((size,), size, (rows, columns))

    def text(self, layout: Layout) -> str:
        """What replaces the placeholder. It has the image token once for each input."""
        _, token, before, after = self.markup
        rows, columns = (range(1, count + 1) for count in layout.tiles)
        lines = [
            "".join(f"{_TILE_EDGE}<row_{row}_col_{column}>{token}" for column in columns) + "\n"
            for row in rows
        ]
        return "".join([*lines, "\n" if lines else "", before, token, after])

    def _nearest_area(self, height: int, width: int) -> Size:
        unit = self.token_pixels
        most = min(self.max_pixels, self.max_tokens * unit**2)
        least = min(self.min_pixels, most)
        rows, columns = round(height / unit), round(width / unit)
        if rows * columns * unit**2 > most:
            shrink = math.sqrt(height * width / most)
            rows, columns = (math.floor(side / shrink / unit) for side in (height, width))
        elif rows * columns * unit**2 < least:
            grow = math.sqrt(least / (height * width))
            rows, columns = (math.ceil(side * grow / unit) for side in (height, width))
        return max(rows, 1), max(columns, 1)

    def _nearest_shape(self, height: int, width: int) -> Size:
        most = self.most_tokens
        tall, wide = height / self.token_pixels, width / self.token_pixels
        if tall * wide > most:
            aspect = wide / tall
            tall = (most / aspect) ** 0.5
            wide = tall * aspect
        # Grids tie for a square picture, and transformers takes the first in the order of a set.
        grids = {
            (rows, columns)
            for rows in (math.floor(tall), math.ceil(tall))
            for columns in (math.floor(wide), math.ceil(wide))
        }
        return min(
            (grid for grid in grids if 0 < math.prod(grid) <= most),
            key=lambda grid: abs(grid[0] / grid[1] - height / width),
            default=(max(1, round(tall)), max(1, round(wide))),
        )

    def _tiled(self, height: int, width: int) -> Layout:
        side, tokens = self.side, self.side // self.token_pixels
        size, grid = (side, side), (tokens, tokens)
        longest = self.longest_edge
        while self.splits and longest > side:
            across = math.ceil(longest / side)
            scaled = _with_longest(height, width, longest, multiple=2)
            whole = _with_longest(*scaled, across * side)
            tiles = math.ceil(whole[0] / side), math.ceil(whole[1] / side)
            layout = Layout((scaled, (tiles[0] * side, tiles[1] * side)), size, grid, tiles)
            if layout.tokens <= self.max_tokens:
                return layout
            longest = (across - 1) * side
        return Layout((_with_longest(height, width, longest, multiple=2), size), size, grid)


def _with_longest(height: int, width: int, longest: int, multiple: int = 1) -> Size:
    """Keeps the shape, and rounds the shorter side up to a multiple."""
    aspect = width / height
    shorter = int(longest / aspect if width >= height else longest * aspect)
    shorter = max(1, shorter + -shorter % multiple)
    return (shorter, longest) if width >= height else (longest, shorter)
