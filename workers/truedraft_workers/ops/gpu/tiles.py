"""The tiles of a product in bf16, which grow with the rows of the pass. None changes a bit.

That was measured on Hopper, which has two kinds of matrix instructions. Ampere and Ada have one.
Other GPUs take one tile for every row count, since nobody has shown that their instructions agree.
"""

from bisect import bisect_left
from typing import NamedTuple

from truedraft_workers.ops.gpu.discovery import HOPPER


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    stages: int
    """How many steps are on their way into shared memory."""
    warps: int = 4


_MOST_ROWS = 16, 64, 128
_LARGE = Tile(128, 128, 64, 3, 8)
_ON_HOPPER = Tile(16, 32, 256, 5), Tile(64, 32, 128, 5), Tile(64, 64, 128, 4), _LARGE
_GATED_ON_HOPPER = Tile(16, 64, 128, 3), Tile(64, 64, 128, 3), _LARGE, _LARGE
# NVIDIA's GPUs have at least 99 KiB of shared memory, and AMD's 64.
_ON_AMPERE = Tile(16, 64, 128, 5), Tile(64, 64, 128, 3), _LARGE, _LARGE
_PLAIN = Tile(16, 64, 128, 2)


def tile_for(capability: int | None, rows: int, gated: bool) -> Tile:
    size = bisect_left(_MOST_ROWS, rows)
    if capability == HOPPER:
        return (_GATED_ON_HOPPER if gated else _ON_HOPPER)[size]
    return _ON_AMPERE[size] if capability in range(80, HOPPER) else _PLAIN
