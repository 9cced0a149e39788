"""One round on the wire: the plan that every rank receives, and the result that comes back.

Between rounds, ranks remember only their pages, each grammar's progress and recent images. The
coordinator owns the page tables and valid lengths, and sends them with every step.

What travels in every round has no `slots`, with which a frozen class is pickled by slow Python.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from truedraft_workers.config.kv_cache import PAGE_TOKENS
from truedraft_workers.protocol.cost_model import CostModel
from truedraft_workers.protocol.disk import DiskResult, DiskStep
from truedraft_workers.protocol.image import Image
from truedraft_workers.protocol.sampling_params import SamplingParams

CATCH_UP_TOKENS = 256
"""The most committed tokens that a drafter which has fallen behind reads in one round."""

NO_TOKEN = -1
"""Takes the place of a token that could not be sampled. `StepResult.error` says why."""

NO_SLOT = -1

MAX_TOP_LOGPROBS = 20

END_OF_PREDICTION = chr(0x10FFFF)
"""Ends the prediction in `Step.history`. No vocabulary has a token with this id."""

LEAD_IN_TOKENS = 32
"""This many of a prompt's last tokens precede a prediction, so that lookup can match its start."""

Observation = tuple[int, float]
"""A bucket of `cost_model.py`, and 1 if a draft token in it was right or 0 if it was not."""

Source = Literal["network", "lookup", "grammar"]
"""Where a draft token came from."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def image_cache_tokens(largest_image: int) -> int:
    """How many embeddings of recent images each rank keeps."""
    return max(4096, 2 * largest_image)


@dataclass(frozen=True)
class Recurrence:
    """The slots of recurrent state that a step uses."""

    source: int
    """The slot to start from, which holds the state at the valid length, or `NO_SLOT` at first."""
    own: int
    """The slot that gets the state after the last token that the step commits."""
    snapshot: int = NO_SLOT
    """Gets a copy of the state after `snapshot_length` tokens, if the step commits that many."""
    snapshot_length: int = 0


@dataclass(frozen=True)
class CacheState:
    """A sequence's part of one model's KV cache. Positions below `length` are valid."""

    pages: tuple[int, ...]
    """The page table, which vLLM calls a block table."""
    length: int
    window_pages: tuple[int, ...] = ()
    """The page table of sliding-window layers. Entries behind the window mean nothing."""
    recurrence: Recurrence | None = None
    rope_shift: int = 0
    """The sum of `Image.rope_shift` over the images that end by `length`."""


@dataclass(frozen=True, slots=True)
class Scoring:
    """The prompt tokens whose logprobs a step reports. It processes the position before each."""

    start: int
    tokens: tuple[int, ...]
    """The tokens from position `start` on. The last may be at `Step.end`."""
    top: int
    """How many top logprobs to report beside each."""


@dataclass(frozen=True)
class Step:
    """One sequence's work in a round: a chunk of prefill, or its newest token plus drafts.

    The target processes positions `target.length` to `end - 1`, then the drafts. Both page tables
    cover `end + width` positions.
    """

    tokens: tuple[int, ...]
    """Committed tokens up to position `end - 1`, from the shortest state's length onwards."""
    end: int
    target: CacheState
    draft: CacheState | None
    """None when the ranks hold no drafter."""
    samples: bool
    """Whether `end` is the end of the sequence, so that the step yields new tokens."""
    width: int
    """The most tokens to draft. Zero unless the step samples."""
    sampling: SamplingParams
    trace: bool = False
    history: str = ""
    """The text for prompt lookup, if it may draft: any prediction, then all committed tokens.

    Each token is one character, because Python searches strings quickly.
    """
    predicted: int = 0
    """How much of `history` is the lead-in, the prediction and `END_OF_PREDICTION`."""
    stop_ids: frozenset[int] = frozenset()
    """Tokens that end the sequence, past which there is nothing to draft."""
    draftable: int = 1 << 30
    """The most tokens that drafts could still supply, in this round and all later ones."""
    stops_from: int = 0
    """`stop_ids` cannot be chosen at earlier positions, unless a grammar allows nothing else."""
    forced: frozenset[int] = frozenset()
    """The token must be one of these, unless a grammar allows none. The step has no drafts."""
    pause_ids: frozenset[int] = frozenset()
    """No draft is accepted after one of these, since the coordinator may then force a token."""
    prompt_length: int = 0
    seen: bytes = b""
    """All committed tokens as native int32, if the step samples and `sampling.penalizes`."""
    grammar: str | None = None
    """The key of the sequence's grammar, which the ranks advance by every token they sample."""
    logprobs: int | None = None
    """How many top logprobs to report beside each token's own, or None for no logprobs."""
    scoring: Scoring | None = None
    image: Image | None = None
    """The image that takes some of the target's positions in this step, without its pixels."""
    image_key: bytes = b""
    """The key under which the ranks have its embeddings."""

    @property
    def decodes(self) -> bool:
        """Whether the step has only its newest token to process, and so may have drafts."""
        return self.samples and self.end - self.target.length == 1

    def tokens_from(self, position: int) -> tuple[int, ...]:
        return self.tokens[len(self.tokens) - (self.end - position) :]


@dataclass(frozen=True, slots=True)
class TowerStep:
    """One layer of the vision tower. Only an image's first has any of these fields."""

    image: Image | None = None
    """It replaces any unfinished one."""
    key: bytes = b""
    evicted: tuple[bytes, ...] = ()
    """The images whose embeddings make room for it."""


@dataclass(frozen=True)
class Plan:
    """All that the ranks need to run one round."""

    steps: tuple[Step, ...]
    """Empty if the plan only releases grammars, runs the tower or uses the disk."""
    cost_model: CostModel | None = None
    """Set for `--width auto`. Without it, every step drafts a chain of its whole width."""
    released_grammars: tuple[str, ...] = ()
    """Keys that no step will name again."""
    tower: TowerStep | None = None
    """It runs after the steps."""
    disk: DiskStep | None = None
    """It runs before the steps."""


@dataclass(frozen=True, slots=True)
class PositionTrace:
    """The raw fp32 logits from which one token was chosen."""

    digest: bytes
    top_ids: tuple[int, int]
    top_logits: tuple[float, float]


@dataclass(frozen=True, slots=True)
class Logprob:
    """One token's logprob under the raw logits. Every value is exactly an fp32 number."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens at its position with their logprobs, best first."""


class DraftCounts(NamedTuple):
    """Where a step's draft tokens came from, for the metrics."""

    proposed: tuple[Source, ...] = ()
    """The source of each verified draft."""
    accepted: tuple[Source, ...] = ()
    """The source of each accepted draft, in order."""
    first_choices: tuple[bool | None, ...] = ()
    """For each token, whether it was the drafter's first choice, or None if that did not run."""


@dataclass(frozen=True)
class StepResult:
    tokens: tuple[int, ...]
    """The accepted drafts, then the target's own next token. Empty unless the step samples."""
    proposed: int
    """How many drafts were verified."""
    target_length: int
    draft_length: int
    trace: tuple[PositionTrace, ...] = ()
    """One entry for each token, if the step asked."""
    branches: int = 0
    """How many of the proposed drafts lay off the longest path."""
    observations: tuple[Observation, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    """One entry for each token but `NO_TOKEN`, if the step asked."""
    prompt_logprobs: tuple[Logprob, ...] = ()
    """One entry for each token of `Step.scoring`, unless there is an error."""
    error: str | None = None
    """Why the sequence cannot go on. If there are any tokens, the last is `NO_TOKEN`."""
    grammar_seconds: float = field(default=0.0, compare=False)
    grammar_masks: int = 0
    """How many masks were computed in `grammar_seconds`, for tokens and for drafts."""
    draft_counts: DraftCounts = field(default_factory=DraftCounts, compare=False)


@dataclass(frozen=True)
class RoundResult:
    """Every rank computes the same `steps`, in the plan's order."""

    steps: tuple[StepResult, ...]
    draft_seconds: float
    verify_seconds: float
    draft_passes: tuple[tuple[int, float], ...] = ()
    """The rows and seconds of each pass of the drafter network."""
    explored: bool = False
    """Whether the drafter ran only because `CostModel.explore` was set."""
    tower_seconds: float = 0.0
    encoded: bool = False
    """Whether the tower finished its image."""
    active_experts: float = 0.0
    """The distinct experts that a layer of the target used, on average, under `--width auto`."""
    disk: DiskResult | None = None
