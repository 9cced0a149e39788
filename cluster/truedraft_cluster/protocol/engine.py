"""What the front door and a replica say to each other."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Literal, Protocol

from truedraft_workers.config.drafter import NetworkKind
from truedraft_workers.protocol.image import Image
from truedraft_workers.protocol.plan import Logprob, PositionTrace
from truedraft_workers.protocol.rank_config import RankInfo
from truedraft_workers.protocol.sampling_params import SamplingParams

DrafterKind = Literal["none", "lookup", "self"] | NetworkKind
FinishReason = Literal["stop", "length", "abort"]
ReasoningSection = Literal["none", "possible", "open"]
"""Where the prompt leaves off. If reasoning is possible, the model may open it."""
Reasoning = ReasoningSection | Literal["messages"]
"""With "messages", the reply is a series of addressed messages, as Muse's and gpt-oss's are."""


@dataclass(frozen=True, slots=True)
class ReasoningSyntax:
    """How to tell one reply's reasoning from its answer."""

    start: Reasoning
    constrained: bool
    spelled_markers: tuple[str, ...]
    """Markers that count however they were tokenized."""
    marker_tokens: Mapping[int, str]
    """Markers that count only as these tokens."""
    format: str = "think"
    """The name of the reasoning format."""
    continues: bool = False
    """Whether the reply goes on from text of the client's: open reasoning, or else an answer."""


@dataclass(frozen=True, slots=True)
class ReasoningBudget:
    tokens: int
    closings: tuple[tuple[int, ...], ...]
    """The ways to end the reasoning and go on to the answer. The model chooses among them."""
    reopening_ids: frozenset[int]
    """Tokens after which more reasoning may come, once the answer has begun."""


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One choice of a validated request, with every default filled in."""

    id: str
    prompt_ids: tuple[int, ...]
    max_tokens: int
    """At least 1, and the prompt plus this fits the context."""
    sampling: SamplingParams
    ignore_eos: bool = False
    trace: bool = False
    min_tokens: int = 0
    """Neither a token nor a string ends the output before it has more tokens than this."""
    stop: tuple[str, ...] = ()
    """None is empty. The text ends before the first to appear, and the ids with its last token."""
    reasoning: ReasoningSyntax | None = None
    """How the reply marks the reasoning, in which no `stop` string is sought."""
    budget: ReasoningBudget | None = None
    continues_prompt: bool = False
    """Whether the text goes on from the prompt's, as a raw completion's does."""
    stop_token_ids: frozenset[int] = frozenset()
    """They end the output as EOS does, whatever `ignore_eos` says."""
    shown_special_ids: frozenset[int] = frozenset()
    """Special tokens that the text spells out. It leaves out the others."""
    logprobs: int | None = None
    """Alternatives to report beside each token's logprob, or None for no logprobs."""
    prompt_logprobs: int | None = None
    """The same, for every prompt token but the first."""
    grammar: str | None = None
    """In a form that llguidance takes, and known to compile."""
    width: int | None = None
    """At most `ReplicaInfo.widest`. Zero is plain decoding, and None is the replica's width."""
    prediction: tuple[int, ...] = ()
    """What the output is expected to hold, for lookup to draft from."""
    cache_salt: str = ""
    """Only requests with equal salts share cached state."""
    emitted: tuple[int, ...] = ()
    """Output from an earlier run of this request, to go on after. `max_tokens` counts it."""
    emitted_digests: tuple[bytes, ...] = ()
    """The digest of the logits behind each emitted token, if the request is traced."""
    images: tuple[Image, ...] = ()
    """In the order of their positions, at which `prompt_ids` has the model's image token."""
    progress: bool = False
    """Whether rounds that prefill it and give no token yet send a `PrefillProgress`."""
    branch_points: tuple[int, ...] = ()
    """Lengths of the prompt's prefixes after which later prompts are likely to differ.

    Windows and recurrent states are kept there. A wrong one costs only a cache hit.
    """


@dataclass(frozen=True, slots=True)
class PrefillProgress:
    """How far a prompt has come, in tokens. A resumed request's emitted tokens count as prompt."""

    done: int
    cached: int
    """How many of those that are done came from the prefix cache."""
    total: int


@dataclass(frozen=True, slots=True)
class SpecStats:
    """A request's speculation. Every round after prefill is a pass, even one of width zero."""

    verify_ct: int
    num_correct_drafts: int
    num_proposed_drafts: int
    accept_rate: float
    accept_length: float
    correct_drafts_histogram: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    completion_tokens: int
    spec: SpecStats
    ttft_seconds: float
    """From arrival at the coordinator to the first token."""
    decode_seconds: float
    """From the first token to the last."""
    logits_digest: str | None
    """A hash over the digests of every emitted position, if the request was traced."""
    cached_tokens: int = 0
    """Prompt tokens whose state an earlier request left."""
    matched_stop: str | int | None = None
    """The string or token that ended the output, if the reason is `stop`."""


@dataclass(frozen=True, slots=True)
class Update:
    """What one round added to a request. An EOS token is in `token_ids` and not in `text`."""

    request_id: str
    token_ids: tuple[int, ...] = ()
    text: str = ""
    accepted_drafts: int = 0
    """How many of the leading `token_ids` were drafts."""
    accepted_text_length: int = 0
    """How many of the leading characters of `text` those drafts completed."""
    trace: tuple[PositionTrace, ...] = ()
    pieces: tuple[str, ...] = ()
    """The text that each token released, which does not depend on how tokens fell into rounds.

    Joined, they are `text`, except that an abort or an error may release more after them.
    """
    logprobs: tuple[Logprob, ...] = ()
    """One entry for each token, if the request asked."""
    prompt_logprobs: tuple[Logprob, ...] = ()
    """All of them, in the update that has the first token."""
    cached_tokens: int = 0
    """As in `Finish`, for a transport that reports it in every chunk."""
    finish: Finish | None = None
    error: str | None = None
    """Why this request alone failed. An update with `finish` or `error` is the last."""
    replayed: bool = False
    """It holds only `EngineRequest.emitted` with its text and pieces, and comes first."""
    first_choice_right: bool | None = None
    """Whether the first token was the drafter network's first choice, if that was asked."""
    prefill: PrefillProgress | None = None
    """An update that has it has nothing else, and comes before the first new token."""

    def __reduce__(self) -> tuple[type["Update"], tuple[object, ...]]:
        """Every round sends one for each stream, and the default for frozen slots is slow."""
        return Update, _fields_of_update(self)


_fields_of_update = attrgetter(*(each.name for each in fields(Update)))


@dataclass(frozen=True)
class ReplicaInfo:
    drafter_kind: DrafterKind
    width: int
    tp: int
    transport: Literal["none", "shm", "gloo", "shm+gloo", "nccl"]
    context_length: int
    kv_cache_tokens: int
    max_running_requests: int
    rank_cores: tuple[tuple[int, ...], ...]
    rank: RankInfo
    """The first rank's report."""
    widest: int = 0
    """The most that a request may choose as its width."""
    prefix_cache: bool = True
    rank_hosts: tuple[str, ...] = ()
    """The address of each rank's host."""


class ReplicaLostError(Exception):
    """A rank or the coordinator died, froze or was cut off, so the replica can serve no more."""


class Replica(Protocol):
    """A coordinator with its ranks, seen from the front door. Calls raise `ReplicaLostError`."""

    @property
    def info(self) -> ReplicaInfo: ...

    async def send(self, arrivals: Sequence[EngineRequest], cancelled: Sequence[str]) -> None:
        """Adds the arrivals, then cancels. Unknown and finished ids are passed over.

        A cancelled request gets a last update, whose reason is `abort`.
        """

    async def receive(self) -> list[Update]:
        """Waits for the updates of the next round, or of all rounds since the last call.

        It raises within a deadline of any loss, also of an idle replica.
        """

    async def metrics(self) -> bytes:
        """The replica's metrics in Prometheus's text format."""


Rebuild = Callable[[int], Awaitable[Replica]]
"""Ends what is left of the replica with that index, and starts one with the same limits.

It never blocks the loop, and may be cancelled or called again. Raises `SetupError`.
"""
