from dataclasses import dataclass
from typing import ClassVar, Literal

from truedraft_workers.parts.positions import NO_WINDOW, Rotary, Window
from truedraft_workers.parts.shapes import Shapes, linear, norms
from truedraft_workers.parts.stores import KvStore, Store
from truedraft_workers.sharding import heads_read_by, split


@dataclass(frozen=True)
class AttentionPart:
    """Grouped-query attention."""

    name: ClassVar = "self_attn"

    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary
    window: Window = NO_WINDOW
    qkv_bias: bool = False
    o_bias: bool = False
    qk_norm: Literal["none", "weighted", "bare"] = "none"
    query_scale: float = 1.0
    """After a bare norm."""
    gate: Literal["none", "in_q_proj", "gate_proj"] = "none"
    """What gives the sigmoid gate on the heads' outputs. In `q_proj` it follows each query."""

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def row_floats(self) -> int:
        return (3 * self.heads * (1 + (self.gate != "none")) + 2 * self.kv_heads) * self.head_dim

    def shapes(self, hidden: int) -> Shapes:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = {
            **linear("q_proj", queries * (1 + (self.gate == "in_q_proj")), hidden, self.qkv_bias),
            **linear("k_proj", keys, hidden, self.qkv_bias),
            **linear("v_proj", keys, hidden, self.qkv_bias),
            **linear("o_proj", hidden, queries, self.o_bias),
        }
        if self.qk_norm == "weighted":
            shapes |= norms(self.head_dim, "q_norm", "k_norm")
        if self.gate == "gate_proj":
            shapes |= linear("gate_proj", queries, hidden)
        return shapes

    def stores(self, rank: int, ranks: int) -> dict[str, Store]:
        own = heads_read_by(split(self.heads, ranks)[rank], self.group)
        return {"kv": KvStore(len(own), self.head_dim, self.window.behind)}
