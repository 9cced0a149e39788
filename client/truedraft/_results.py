"""The values that the clients' methods return."""

from dataclasses import dataclass, replace
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenLogprob:
    """How likely a token was, by the raw logits."""

    token_id: int
    logprob: float
    token_bytes: bytes
    """What the token stands for, which may be only a part of a UTF-8 character."""
    top: tuple["TokenLogprob", ...] = ()
    """The likeliest tokens at its position, best first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    """A call that the model made."""

    id: str
    name: str
    arguments: str
    """A JSON object, which may be incomplete if the answer was cut short."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCallDelta:
    """A call's first part has its id and its whole name. The rest only add to its arguments."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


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
    """All that the model wrote, reasoning and tool calls included."""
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
    content: str
    """The part of `text` that is neither reasoning nor a tool call."""
    reasoning: str = ""
    reasoning_tokens: int = 0
    tool_calls: tuple[ToolCall, ...] = ()
    matched_stop: str | int | None = None
    """The string or the token that stopped the answer."""
    logprobs: tuple[TokenLogprob, ...] = ()
    """One entry for each token, if the request asked."""
    prompt_logprobs: tuple[TokenLogprob, ...] = ()
    """The same for every prompt token but the first. Only choice 0 has them."""
    choice_index: int = 0
    other_choices: tuple["Completion", ...] = ()
    """The choices after this one, when `generate` was asked for several."""
    warnings: tuple[str, ...] = ()
    """The parts of the request's schemas that were not enforced."""

    @property
    def choices(self) -> tuple["Completion", ...]:
        """This choice and the others, each by itself."""
        return (replace(self, other_choices=()), *self.other_choices)

    def as_message(self) -> dict[str, Any]:
        """The assistant's turn in OpenAI's shape, to append to the next request's `messages`."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message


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
    """The whole choice, on its last chunk only."""
    content: str
    """What the chunk adds to `Completion.content`. It lags `text` while that could be a marker."""
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()
    prompt_logprobs: tuple[TokenLogprob, ...] = ()
    """All of them, with the first token of choice 0."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PrefillProgress:
    """How far the prefill of a stream's prompt has come."""

    done_tokens: int
    total_tokens: int
    cached_tokens: int
    """How many of `done_tokens` came from the prefix cache."""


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
    served_model_name: str
    """What clients call the model: `--served-model-name`, or else `model`."""
    max_width: int = 0
    """The most that a request may give as its `width`."""
    prefix_cache: bool = False
    tool_format: str = "none"
    reasoning_format: str = "none"
    replicas: int = 1
    """Copies of the model, each with `tp` ranks."""
    hosts: int = 1
    """The number of hosts on which the replicas' ranks were placed at the start."""
    takes_images: bool = False
    max_image_tokens: int = 0
    """A picture is scaled down to at most this many tokens."""
