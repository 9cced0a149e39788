"""How attention takes positions into account: rotary embeddings and windows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class YarnScaling:
    """Only of the frequencies. Its attention factor is one."""

    factor: float
    beta_fast: float
    beta_slow: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class Rotary:
    size: int
    """The columns of a head that are rotated, which may be none."""
    theta: float
    scaling: Llama3Scaling | YarnScaling | None = None


NO_ROTARY = Rotary(0, 1.0)


@dataclass(frozen=True)
class Window:
    """Narrows what the layout lets a row see. None is no limit."""

    behind: int | None = None
    """Positions before the row's own: a `sliding_window` of W is W - 1."""
    ahead: int | None = None
    """Positions after it, which only the rows of a block can see."""
    anchored: bool = False
    """`behind` counts from the first row that its sequence has in the pass."""


NO_WINDOW = Window()
