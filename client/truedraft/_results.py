"""What calls return."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenTrace:
    """The raw fp32 logits from which one token was chosen."""

    token_id: int
    digest: str
    """A hash, in hex, of the bytes of all the position's logits."""
    top_ids: tuple[int, ...]
    """The two tokens with the highest logits, best first."""
    top_logits: tuple[float, ...]
    margin: float
    """The best logit minus the second."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """A whole answer."""

    request_id: str
    text: str
    token_ids: tuple[int, ...]
    """Ends with the end-of-sequence token, if there was one. `text` leaves it out."""
    prompt_token_ids: tuple[int, ...]
    finish_reason: FinishReason
    seed: int
    """The seed in use, whether given or drawn by the server."""
    cached_tokens: int
    ttft_seconds: float
    """From arrival at the server's scheduler to the first token."""
    decode_seconds: float
    """From the first token to the last."""
    spec_verify_ct: int
    """Verification passes. Every round after prefill is one, even without drafts."""
    spec_num_correct_drafts: int
    spec_num_proposed_drafts: int
    spec_accept_rate: float
    """Correct drafts over proposed drafts."""
    spec_accept_length: float
    """Generated tokens over verification passes."""
    spec_correct_drafts_histogram: tuple[int, ...]
    """Entry k counts the passes that accepted exactly k drafts."""
    system_fingerprint: str
    """Identifies the weights and the arithmetic."""
    exact: bool
    """False if the server runs a path whose results depend on batching or drafting."""
    logits_digest: str | None
    """A hash over the logits of every generated position. None unless the request was traced."""
    trace: tuple[TokenTrace, ...]
    """One entry for each token, if the request was traced."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Chunk:
    """What one round added to an answer."""

    choice_index: int
    text: str
    """Whole characters only, so it is empty while one is incomplete."""
    token_ids: tuple[int, ...]
    accepted_drafts: int
    """How many of the leading `token_ids` were accepted drafts."""
    accepted_text_length: int
    """How many of the leading characters of `text` those drafts completed."""
    seed: int
    """As in `Completion`, so that an answer that is cut short can be asked for again."""
    completion: Completion | None
    """The whole answer, on the last chunk only."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerInfo:
    """What a server runs."""

    version: str
    model: str
    drafter: str | None
    drafter_kind: str
    width: int
    """The most tokens drafted for a request in a round."""
    tp: int
    transport: str
    context_length: int
    vocab_size: int
    dtype: str
    kernel_set: str
    numerics_class: str
    numerics_version: int
    exact: bool
    matmul: str
    system_fingerprint: str
    rank_cores: tuple[tuple[int, ...], ...]
    """The CPU cores of each rank."""
    kv_cache_tokens: int
    max_running_requests: int
    max_queued_requests: int
    has_chat_template: bool
    quantization: str | None = None
    adaptive_width: bool = False
    """Whether `width` is only a ceiling, below which the server chooses in every round."""
