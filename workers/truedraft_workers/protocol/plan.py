"""One round on the wire: the plan that every rank receives, and what comes back.

Ranks remember nothing between rounds except the contents of their pages, and how far each grammar
has got. The coordinator owns the page tables and valid lengths, and sends them with every step.
"""

from dataclasses import dataclass, field

from truedraft_workers.protocol.cost_model import CostModel
from truedraft_workers.protocol.draft_counts import DraftCounts
from truedraft_workers.protocol.sampling_params import SamplingParams

PAGE_TOKENS = 16

CATCH_UP_TOKENS = 256
"""The most committed tokens that a drafter which has fallen behind reads in one round."""

NO_TOKEN = -1
"""Stands for the target's token where there is none to choose. `StepResult.error` says why."""

MAX_TOP_LOGPROBS = 20

END_OF_PREDICTION = chr(0x10FFFF)
"""In `Step.history`. No vocabulary has such a token."""

LEAD_IN_TOKENS = 32
"""The most tokens from a prompt's end that stand before a prediction, to mark its start."""

Outcome = tuple[int, float]
"""A kind of guess in `odds.py`, and 1 if one came true or 0 if not."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


NO_SLOT = -1


@dataclass(frozen=True, slots=True)
class Recurrence:
    """The slots of recurrent state that a step uses."""

    source: int
    """Holds the state after the valid length, or is `NO_SLOT` at the start."""
    own: int
    """Gets the state after the last token that the step commits."""
    snapshot: int = NO_SLOT
    """Gets a copy of the state after `snapshot_length` tokens, if the step commits that many."""
    snapshot_length: int = 0


@dataclass(frozen=True, slots=True)
class State:
    """A sequence's share of one model's pools. Positions below `length` hold committed tokens."""

    pages: tuple[int, ...]
    length: int
    window_pages: tuple[int, ...] = ()
    """The table for `Limits.window`. Entries that are out of reach mean nothing."""
    recurrence: Recurrence | None = None


@dataclass(frozen=True, slots=True)
class Scoring:
    """Prompt tokens to report the logprobs of. The step processes the position before each."""

    start: int
    tokens: tuple[int, ...]
    """From position `start` on. The last may be at `Step.end`."""
    top: int
    """Alternatives for each."""


@dataclass(frozen=True, slots=True)
class Step:
    """One sequence's work in a round: a chunk of prefill, or its newest token plus drafts.

    The target processes positions `target.length` to `end - 1`, then the drafts. Both page tables
    cover `end + width` positions.
    """

    tokens: tuple[int, ...]
    """Committed tokens up to position `end - 1`, from the shortest state's length onwards."""
    end: int
    target: State
    draft: State | None
    """None when the ranks hold no drafter."""
    samples: bool
    """Whether `end` is the end of the sequence, so that the step yields new tokens."""
    width: int
    """The most tokens to draft. Zero unless the step samples."""
    sampling: SamplingParams
    trace: bool = False
    history: str = ""
    """If lookup may draft: any prediction, then all committed tokens, a character each."""
    predicted: int = 0
    """How much of `history` is the lead-in, the prediction and `END_OF_PREDICTION`."""
    stop_ids: frozenset[int] = frozenset()
    """Tokens that end the sequence, past which there is nothing to guess."""
    guessable: int = 1 << 30
    """The most tokens that drafts could still supply, in this round and all later ones."""
    stops_from: int = 0
    """`stop_ids` cannot be chosen at earlier positions, unless a grammar allows nothing else."""
    prompt_length: int = 0
    seen: bytes = b""
    """All committed tokens as native int32, if the step samples and `sampling.penalizes`."""
    grammar: str | None = None
    """The key under which the ranks prepared it. It takes in every token that they choose."""
    logprobs: int | None = None
    """Alternatives to report beside each token's logprob, or None for no logprobs."""
    scoring: Scoring | None = None

    @property
    def decodes(self) -> bool:
        """Whether it has only its newest token to process, and so may have drafts."""
        return self.samples and self.end - self.target.length == 1

    def tokens_from(self, position: int) -> tuple[int, ...]:
        return self.tokens[len(self.tokens) - (self.end - position) :]


@dataclass(frozen=True, slots=True)
class Plan:
    steps: tuple[Step, ...]
    """Empty if the plan only releases grammars."""
    cost_model: CostModel | None = None
    """Without prices, every step drafts a chain of its whole width."""
    released_grammars: tuple[str, ...] = ()
    """Keys that no step will name again."""


@dataclass(frozen=True, slots=True)
class PositionTrace:
    """The raw fp32 logits from which one token was chosen."""

    digest: bytes
    top_ids: tuple[int, int]
    top_logits: tuple[float, float]


@dataclass(frozen=True, slots=True)
class Logprob:
    """Of one token, from the raw logits. Every value is exactly an fp32 number."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens at its position with their logprobs, best first."""


@dataclass(frozen=True, slots=True)
class StepResult:
    tokens: tuple[int, ...]
    """The accepted drafts, then the target's own next token. Empty unless the step samples."""
    proposed: int
    """Drafts that were verified."""
    target_length: int
    draft_length: int
    trace: tuple[PositionTrace, ...] = ()
    """One entry for each token, if the step asked."""
    branches: int = 0
    """How many of the proposed drafts lay off the longest path."""
    outcomes: tuple[Outcome, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    """One entry for each token but `NO_TOKEN`, if the step asked."""
    prompt_logprobs: tuple[Logprob, ...] = ()
    """One entry for each token of `Step.scoring`, unless there is an error."""
    error: str | None = None
    """Why the sequence cannot go on. If there are any tokens, the last is `NO_TOKEN`."""
    grammar_seconds: float = field(default=0.0, compare=False)
    grammar_masks: int = 0
    """How many were computed in `grammar_seconds`, for tokens and for guesses."""
    draft_counts: DraftCounts = field(default_factory=DraftCounts, compare=False)


@dataclass(frozen=True, slots=True)
class RoundResult:
    """Every rank computes the same `steps`, in the plan's order."""

    steps: tuple[StepResult, ...]
    draft_seconds: float
    verify_seconds: float
    draft_passes: tuple[tuple[int, float], ...] = ()
    """The rows and seconds of each pass of the drafter network."""
    tried: bool = False
    """Whether the drafter ran only because `CostModel.on_trial` was set."""
