"""A generation request as a client states it, whatever the transport.

A transport checks types. `InputProcessor` checks ranges, sizes and combinations, and makes an
`EngineRequest` for each choice. Sequences and mappings may be a transport's own containers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True, slots=True)
class Picture:
    source: bytes | str = field(repr=False)
    """The bytes of its file, or else a data URL, base64 or an http URL."""
    detail: str = "auto"
    """As in OpenAI's API. Only "low" has an effect."""


Content = str | Sequence[str | Picture]


def join_parts(parts: Sequence[str | Picture]) -> Content:
    """A message keeps its parts only if it has a picture."""
    texts = [part for part in parts if isinstance(part, str)]
    return "".join(texts) if len(texts) == len(parts) else parts


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: Content
    name: str | None = None
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    """The call that a `tool` message answers."""


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None = None
    parameters: str | None = None
    """A JSON schema, as JSON."""
    strict: bool = False
    """Whether calls must fit `parameters` even when the model is free not to call."""


@dataclass(frozen=True, slots=True)
class NamedTool:
    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    template_kwargs: Mapping[str, object] = field(default_factory=dict)
    """JSON values that the chat template can read, such as `enable_thinking`."""
    reasoning_effort: str | None = None
    """The level "none" turns reasoning off. A model that does not reason ignores this."""
    reasoning_budget: int | None = None
    """After this many tokens of reasoning, the server closes it and the answer follows."""
    add_generation_prompt: bool = True
    """Whether the prompt ends by opening the assistant's turn."""
    continue_final_message: bool = False
    """Whether the reply goes on with the last message. No new turn is opened then."""
    constrained: bool = False
    """Whether its request has a constraint. The server sets it."""


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: Sequence[int]


@dataclass(frozen=True, slots=True)
class TextAndPictures:
    text: str
    """Raw, with the model's placeholder for each picture."""
    pictures: Sequence[Picture]


Prompt = str | Chat | Tokens | TextAndPictures


@dataclass(frozen=True, slots=True)
class JsonSchema:
    schema: str
    """As JSON."""
    strict: bool = False
    """Whether a keyword that cannot be enforced is refused, and not left out with a warning."""


@dataclass(frozen=True, slots=True)
class JsonObject:
    """Any JSON object."""


@dataclass(frozen=True, slots=True)
class Regex:
    pattern: str


@dataclass(frozen=True, slots=True)
class OneOf:
    choices: Sequence[str]


Constraint = JsonSchema | JsonObject | Regex | OneOf


@dataclass(frozen=True, slots=True)
class Progress:
    """What a client has of an unfinished choice."""

    index: int
    token_ids: Sequence[int]
    digests: Sequence[str]
    """In hex."""


@dataclass(frozen=True, slots=True)
class Resume:
    """What the header of a stream said, and how far the stream had got."""

    prompt_ids: Sequence[int]
    fingerprint: str
    key: str
    choices: Sequence[Progress]


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """Not yet validated. None asks for the default, which the checkpoint may give."""

    prompt: Prompt
    max_tokens: int | None = None
    sampling: Mapping[str, float] = field(default_factory=dict)
    """Those of `SAMPLING_OPTIONS` that the client gave, by name."""
    seed: int | None = None
    ignore_eos: bool = False
    trace: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int | None = None
    n: int = 1
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    skip_special_tokens: bool = True
    logprobs: int | None = None
    """Alternatives to report beside each token's logprob, or None for no logprobs."""
    prompt_logprobs: int | None = None
    constraint: Constraint | None = None
    width: int | None = None
    """Zero turns speculation off."""
    prediction: str | None = None
    cache_salt: str = ""
    user: str = ""
    """Whom the client is asking for. Like the salt, it has a prefix cache of its own."""
    tenant: str = ""
    """Stands for the API key that came with the request. The server sets it, never a client."""
    request_id: str | None = None
    """A name by which the client can abort it. By default the server makes one."""
    default_max_tokens: int | None = None
    """A protocol's own default for `max_tokens`, which unlike that is cut to fit the context."""
    resume: Resume | None = None
    """With it, `n` counts only its choices, and `seed` and `max_tokens` are the stream's."""
    progress: bool = False
    """Whether deltas that have only `Update.prefill` may come before the first token."""
