"""What a drafter adds to its decoder layers, in one convention whatever format it came in.

A tap is a hidden state of the target that a drafter reads. Taps are numbered as transformers does:
0 is the embedding, j is the output of layer j - 1, and the last one has passed the final norm.
`loader/shapes.py` has the tensors that go with each kind of drafter.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from truedraft_workers.config.sharding import Shapes, linear

LAST_STREAMS = -1
"""The tap for all residual streams after the last layer. Other taps give their mean, unnormed."""
LAST_OF_PAGES = -2
"""The last tap, but only for a pass's outputs and for the last row that it has in each page."""

NetworkKind = Literal["model", "dflash", "dflash2", "dspark", "eagle3", "mtp"]
KIND_NAMES: dict[NetworkKind, str] = {
    "model": "an ordinary model",
    "dflash": "a DFlash drafter",
    "dflash2": "a DFlash2 drafter",
    "dspark": "a DSpark drafter",
    "eagle3": "an EAGLE-3 drafter",
    "mtp": "an MTP head",
}


@dataclass(frozen=True)
class OwnVocabulary:
    """The matrices that a drafter brings with it. It shares the others with the target."""

    embedding: bool = False
    head: bool = False
    reduced_size: int | None = None
    """The head has only this many outputs, for `ShardReader.draft_ids`. Inputs stay target ids."""


@dataclass(frozen=True)
class BlockMask:
    """The attention mask of a draft block in one layer. By default, a row sees every key."""

    causal: bool = False
    """It sees no later row of the block."""
    reach: int | None = None
    """It sees this many positions before its own, and always the earlier rows of the block."""
    from_anchor: bool = False
    """`reach` counts back from the block's first row, for every row."""


@dataclass(frozen=True)
class Convolution:
    """DFlash2's convolutions along the block, before and after attention and the MLP."""

    kernel_size: int
    group_size: int


@dataclass(frozen=True)
class Selector:
    """DFlash2's second score for each row's best candidates, given the token before."""

    rank: int
    top_k: int


@dataclass(frozen=True)
class DFlashConfig:
    """DFlash, DFlash2 and DSpark, which draft a whole block in one pass."""

    block_size: int
    mask_token_id: int
    taps: tuple[int, ...]
    num_target_layers: int | None = None
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float | None = None
    masks: tuple[BlockMask, ...] = ()
    """One for each layer."""
    sample_from_anchor: bool = False
    """Row j predicts the position after its own, and row 0 counts. Otherwise it is dropped."""
    vocabulary: OwnVocabulary = OwnVocabulary()
    mask_embedding: bool = False
    """A vector of its own stands for the mask token's embedding, before the scale."""
    convolution: Convolution | None = None
    selector: Selector | None = None
    markov_rank: int = 0
    """If above zero, the token before adds a bias of this rank to a row's logits."""
    confidence_head: bool = False
    """It gives each row's logit of being accepted, from the row's normed state."""
    confidence_reads_markov: bool = False
    """That state is followed by the Markov embedding of the token before."""
    raw_confidence: bool = False
    """The confidence head has no bias, and reads the state before its norm."""
    unnormed_taps: bool = False
    """It was trained without the target's final norm, so it cannot use the last state."""
    spread_taps: int = 0
    """In place of `taps`, this many are spread over the target's layers, as z-lab spreads them."""

    @property
    def kind(self) -> NetworkKind:
        if self.markov_rank or self.confidence_head:
            return "dspark"
        return "dflash2" if self.convolution or self.selector else "dflash"

    @property
    def most_drafts(self) -> int:
        return self.block_size if self.sample_from_anchor else self.block_size - 1

    @property
    def tap_count(self) -> int:
        return len(self.taps) or self.spread_taps

    def embedding_scale(self, table_scale: float) -> float:
        """z-lab's drafters take their target's `table_scale` unasked, unlike speculators'."""
        is_raw = self.unnormed_taps or self.vocabulary.embedding
        stated = self.input_embedding_scale
        return stated if is_raw or stated != 1 else table_scale

    def taps_in(self, target_layers: int) -> tuple[int, ...]:
        return self.taps or evenly_spread_taps(target_layers, self.spread_taps)


def evenly_spread_taps(target_layers: int, count: int) -> tuple[int, ...]:
    if count == 1:
        return (target_layers // 2 + 1,)
    return tuple(round(1 + tap * (target_layers - 4) / (count - 1)) + 1 for tap in range(count))


@dataclass(frozen=True)
class Eagle3Config:
    """One layer, whose attention reads the normed embedding and then the normed state."""

    kind: ClassVar[NetworkKind] = "eagle3"

    target_hidden_size: int
    taps: tuple[int, ...] | None = None
    """None stands for the usual three, which depend on the target's depth."""
    vocabulary: OwnVocabulary = OwnVocabulary()
    norm_before_residual: bool = False
    """The residual is the state after `hidden_norm`, not before."""
    norm_before_fc: bool = False
    """`input_norm` goes over all the taps together."""
    fc_norm: bool = False
    """Tap j goes through `fc_norm.j`."""
    norm_output: bool = False
    """The state that is fed back has passed `norm`."""
    reach: int | None = None
    """A row sees this many positions before its own, or all."""

    @property
    def tap_count(self) -> int:
        return len(self.taps) if self.taps else 3

    def taps_in(self, target_layers: int) -> tuple[int, ...]:
        return self.taps or (2, target_layers // 2, target_layers - 3)


@dataclass(frozen=True)
class MtpConfig:
    """One of the target's own kind of layer, over `eh_proj` of the normed embedding and state.

    The embedding comes first. The state that is fed back has passed `norm`.
    """

    kind: ClassVar[NetworkKind] = "mtp"

    vocabulary: OwnVocabulary = OwnVocabulary()
    whole_streams: bool = False
    """States are all residual streams, unnormed. `h_proj` and `e_proj` stand for `eh_proj`."""
    joined_projections: bool = False
    """Those two are stored side by side as `eh_proj`, which then runs for each stream."""

    def taps_in(self, target_layers: int) -> tuple[int, ...]:
        return (LAST_STREAMS if self.whole_streams else target_layers,)


@dataclass(frozen=True)
class AssistantConfig:
    """Gemma 4's MTP drafter: a narrow model between two projections, on the target's KV cache.

    It reads the target's embedding beside the state. Its own embedding is only its LM head.
    """

    kind: ClassVar[NetworkKind] = "mtp"

    target_hidden_size: int
    vocabulary: OwnVocabulary = OwnVocabulary()

    def taps_in(self, target_layers: int) -> tuple[int, ...]:
        return (LAST_OF_PAGES,)

    def shapes(self, hidden: int) -> Shapes:
        before = linear("pre_projection", hidden, 2 * self.target_hidden_size)
        return before | linear("post_projection", self.target_hidden_size, hidden)


DrafterConfig = DFlashConfig | Eagle3Config | MtpConfig | AssistantConfig
