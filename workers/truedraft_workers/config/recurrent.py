"""The config of each kind of recurrent layer, with the same members as those in `attention.py`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from truedraft_workers.config.kv_cache import StateStore, Store
from truedraft_workers.config.sharding import (
    Shapes,
    heads_read_by,
    linear,
    norms,
    split,
    split_columns,
)

STRIP_COLUMNS = 32
"""The kernels store a head's recurrent state in strips of this many columns, padding the last."""


@dataclass(frozen=True)
class GatedDeltaConfig:
    """Gated DeltaNet: a short convolution, then a matrix of state for each value head."""

    name: ClassVar = "linear_attn"

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """The kernel size of the convolution."""
    gate: Literal["silu", "sigmoid"] = "silu"
    """The activation of the gate on the heads' outputs."""
    fused_qkvz: bool = False
    """`in_proj_qkvz` has the query, key, values and gates of one key head after another."""
    fused_ba: bool = False
    """`in_proj_ba` has the rows of `in_proj_b` and `in_proj_a` for one key head after another."""

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def row_floats(self) -> int:
        values = self.value_heads * self.value_dim
        fused = self.fused_qkvz * (self.channels + values) + self.fused_ba * 2 * self.value_heads
        return 3 * self.channels + 4 * values + fused

    @property
    def held_floats(self) -> int:
        """What each layer keeps of a token until it is known which draft tokens are accepted."""
        return self.channels + 2 * self.value_heads

    def shapes(self, hidden: int) -> Shapes:
        heads, values = self.value_heads, self.value_heads * self.value_dim
        qkv, shapes = self.channels, Shapes()
        outputs = {"qkvz": qkv + values} if self.fused_qkvz else {"qkv": qkv, "z": values}
        outputs |= {"ba": 2 * heads} if self.fused_ba else {"a": heads, "b": heads}
        for kind, size in outputs.items():
            shapes |= linear(f"in_proj_{kind}", size, hidden)
        return shapes | {
            "conv1d.weight": (self.channels, 1, self.taps),
            "A_log": (self.value_heads,),
            "dt_bias": (self.value_heads,),
            **norms(self.value_dim, "norm"),
            **linear("out_proj", hidden, values),
        }

    def stores(self, rank: int, ranks: int) -> dict[str, Store]:
        own = split(self.value_heads, ranks)[rank]
        keys = len(heads_read_by(own, self.group)) * self.key_dim
        columns = -(-self.value_dim // STRIP_COLUMNS) * STRIP_COLUMNS
        return {
            "history": StateStore((self.taps - 1) * (2 * keys + len(own) * self.value_dim)),
            "matrices": StateStore(len(own) * self.key_dim * columns),
        }


@dataclass(frozen=True)
class ShortConvConfig:
    """A convolution over each column, with a gate before it and another after it."""

    name: ClassVar = "conv"

    channels: int
    taps: int

    @property
    def row_floats(self) -> int:
        return 5 * self.channels

    @property
    def held_floats(self) -> int:
        return self.channels

    def shapes(self, hidden: int) -> Shapes:
        return {
            **linear("in_proj", 3 * self.channels, hidden),
            "conv.weight": (self.channels, 1, self.taps),
            **linear("out_proj", hidden, self.channels),
        }

    def stores(self, rank: int, ranks: int) -> dict[str, Store]:
        own = split_columns(self.channels, ranks)[rank]
        return {"history": StateStore((self.taps - 1) * len(own))}


RecurrentConfig = GatedDeltaConfig | ShortConvConfig
