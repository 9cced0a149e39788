"""An image of a prompt, ready for the vision tower."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class Image:
    """One input of the tower. A picture that its model cuts into tiles has one for each."""

    start: int
    """The first of the prompt's positions that its embeddings take, one row after another."""
    rows: int
    columns: int
    height: int
    width: int
    pixels: bytes = field(repr=False)
    """[height, width, 3], in RGB."""

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.tokens

    @property
    def rope_shift(self) -> int:
        """Under M-RoPE it counts as its longer side, which moves all later positions by this."""
        return max(self.rows, self.columns) - self.tokens

    @cached_property
    def digest(self) -> bytes:
        """Of its content, wherever it stands. Once computed, it is pickled with the image."""
        digest = hashlib.sha256(f"{self.height} {self.width} ".encode())
        digest.update(self.pixels)
        return digest.digest()
