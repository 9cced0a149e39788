"""The config of a recurrent layer that first adds embeddings of hashed n-grams to the streams."""

from dataclasses import dataclass

from truedraft_workers.config.kv_cache import RowStore, StateStore, Store
from truedraft_workers.config.recurrent import GatedDeltaConfig
from truedraft_workers.config.sharding import Shapes, linear, norms, under

HASH_CONSTANTS = tuple(
    f"ple_embedding.{name}"
    for name in ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
)
TABLE = "ple_embedding.ngram_embedding"


@dataclass(frozen=True)
class NgramConfig:
    """Qwen4's per-layer embedding (PLE). A token looks up the n-grams that end at it, for n > 1."""

    longest: int
    heads: int
    """The lookups for each n, each with a range of the table's ids to itself."""
    head_dim: int
    ids: int
    parts: int
    """The table is stored as this many tensors."""
    end_token: int
    """No n-gram reaches past it."""
    taps: int
    """The kernel size of its convolution, whose taps are `longest` tokens apart."""
    streams: int
    hidden: int
    constants: tuple[tuple[int, ...], ...] = ()
    """The values of `HASH_CONSTANTS`, unless they are tensors."""

    @property
    def lookups(self) -> int:
        return (self.longest - 1) * self.heads

    @property
    def width(self) -> int:
        return self.lookups * self.head_dim

    @property
    def part_ids(self) -> int:
        """The last part may have fewer."""
        return -(-self.ids // self.parts)

    @property
    def span(self) -> int:
        """The tokens that the convolution covers."""
        return (self.taps - 1) * self.longest + 1

    def shapes(self) -> Shapes:
        channels = self.streams * self.hidden
        shapes = linear("key_proj", channels, self.width)
        shapes |= linear("value_proj", self.hidden, self.width)
        shapes |= norms(channels, "norm_key", "norm_query", "norm_conv")
        shapes["conv1d.weight"] = (channels, 1, self.taps)
        for part, first in enumerate(range(0, self.ids, self.part_ids)):
            ids = min(self.part_ids, self.ids - first)
            shapes |= linear(f"{TABLE}.shard_{part}", ids, self.head_dim)
        if not self.constants:
            sizes = (self.longest,), (self.lookups,), (self.lookups,)
            shapes |= dict(zip(HASH_CONSTANTS, sizes, strict=True))
        return shapes


@dataclass(frozen=True, kw_only=True)
class NgramDeltaConfig(GatedDeltaConfig):
    ngrams: NgramConfig

    @property
    def row_floats(self) -> int:
        ngrams = self.ngrams
        return super().row_floats + 4 * ngrams.width + (2 * ngrams.streams + 1) * ngrams.hidden

    @property
    def held_floats(self) -> int:
        return super().held_floats + self.ngrams.streams * self.ngrams.hidden

    def shapes(self, hidden: int) -> Shapes:
        return super().shapes(hidden) | under("ple", self.ngrams.shapes())

    def stores(self, rank: int, ranks: int) -> dict[str, Store]:
        ngrams = self.ngrams
        return super().stores(rank, ranks) | {
            "tokens": RowStore(1, ngrams.longest - 1, exact=True),
            "n-gram history": StateStore((ngrams.span - 1) * ngrams.streams * ngrams.hidden),
        }
