from dataclasses import dataclass
from typing import ClassVar

from truedraft_workers.parts.shapes import Shapes, linear, norms
from truedraft_workers.parts.stores import StateStore, Store
from truedraft_workers.sharding import heads_read_by, split

_STRIP_COLUMNS = 32


@dataclass(frozen=True)
class DeltaPart:
    """A gated-delta layer: a short convolution, then a matrix of state for each value head."""

    name: ClassVar = "linear_attn"

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def row_floats(self) -> int:
        return 3 * self.channels + 4 * self.value_heads * self.value_dim

    @property
    def held_floats(self) -> int:
        """Of each row, in each layer, until it is known which drafts are accepted."""
        return self.channels + 2 * self.value_heads

    def shapes(self, hidden: int) -> Shapes:
        values = self.value_heads * self.value_dim
        return {
            **linear("in_proj_qkv", self.channels, hidden),
            **linear("in_proj_z", values, hidden),
            **linear("in_proj_a", self.value_heads, hidden),
            **linear("in_proj_b", self.value_heads, hidden),
            "conv1d.weight": (self.channels, 1, self.taps),
            "A_log": (self.value_heads,),
            "dt_bias": (self.value_heads,),
            **norms(self.value_dim, "norm"),
            **linear("out_proj", hidden, values),
        }

    def stores(self, rank: int, ranks: int) -> dict[str, Store]:
        own = split(self.value_heads, ranks)[rank]
        keys = len(heads_read_by(own, self.group)) * self.key_dim
        columns = -(-self.value_dim // _STRIP_COLUMNS) * _STRIP_COLUMNS
        return {
            "history": StateStore((self.taps - 1) * (2 * keys + len(own) * self.value_dim)),
            "matrices": StateStore(len(own) * self.key_dim * columns),
        }
