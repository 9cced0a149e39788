"""The config of Qwen's sparse attention (QSA), with the same members as those in `attention.py`."""

from dataclasses import dataclass

from truedraft_workers.config.attention import AttentionConfig, IndexerConfig
from truedraft_workers.config.kv_cache import EntryStore, RowStore, Store
from truedraft_workers.config.sharding import Shapes, linear, norms, under


@dataclass(frozen=True, kw_only=True)
class SparseAttentionConfig(AttentionConfig):
    """A token attends to the groups of `ratio` tokens that an indexer chooses, and to its own.

    The indexer's key for a group is the mean of its tokens' keys.
    """

    indexer: IndexerConfig
    ratio: int
    split_qk: bool = False
    """`index_qk_proj` is stored as `q_proj` and `k_proj`."""
    dense: bool = False
    """Its indexer is stored and not used, so that a token attends to all before it."""

    @property
    def row_floats(self) -> int:
        return super().row_floats + self.indexer.row_floats

    def shapes(self, hidden: int) -> Shapes:
        heads, size = self.indexer.heads, self.indexer.head_dim
        own = linear("index_qk_proj", (heads + 1) * size, hidden)
        if self.split_qk:
            own = linear("q_proj", heads * size, hidden) | linear("k_proj", size, hidden)
        own |= norms(size, "q_layernorm", "k_layernorm")
        return super().shapes(hidden) | under("indexer", own)

    def stores(self, rank: int, ranks: int) -> dict[str, Store]:
        stores, size = super().stores(rank, ranks), self.indexer.head_dim
        if self.dense:
            return stores
        tokens = RowStore(2 * size, self.ratio - 1, exact=True)
        return stores | {"index tokens": tokens, "index": EntryStore(size, self.ratio)}
