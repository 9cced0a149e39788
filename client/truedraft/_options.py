"""The keywords of a request. None always asks for the default.

An option that has a field of the same name in the proto's `GenerationOptions` needs only its line
in `Options`: the field's type decides how it is checked and encoded.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Protocol, TypedDict

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class PydanticModel(Protocol):
    """As much of pydantic's `BaseModel` as the SDK uses."""

    @classmethod
    def model_json_schema(cls) -> dict[str, Any]: ...


class ChatOptions(TypedDict, total=False):
    """A conversation, in OpenAI's dict shapes."""

    messages: Iterable[Mapping[str, Any]] | None
    """Rendered by the model's chat template. The other keywords here need it.

    A list as `content` may have strings, OpenAI's parts, and pictures as bytes, `pathlib` paths or
    Pillow's images.
    """
    tools: Iterable[Mapping[str, Any] | type[PydanticModel]] | None
    """A pydantic class is a function with its name, its docstring, and its fields as arguments."""
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    """Variables for the chat template, such as `enable_thinking`."""
    reasoning_effort: ReasoningEffort | None
    """The level "none" turns reasoning off. A model that does not reason ignores this."""
    reasoning_budget: int | None
    """After this many tokens of reasoning, the server closes it and the answer follows."""
    continue_final_message: bool | None
    """Goes on with the last message, in place of opening a turn."""
    add_generation_prompt: bool | None
    """Whether the prompt ends by opening the assistant's turn, as it does by default."""


class Options(ChatOptions, total=False):
    """What `generate`, `stream` and `generate_batch` take. docs/options.md has the ranges."""

    token_ids: Iterable[int] | None
    """The prompt as tokens, used exactly as given."""
    max_tokens: int | None
    """By default the checkpoint's limit, or else the rest of the context."""
    min_tokens: int | None
    n: int | None
    """How many choices. They are in `Completion.choices`, or told apart by `Chunk.choice_index`."""
    temperature: float | None
    """0 is greedy. By default the checkpoint's."""
    seed: int | None
    """Fixes the sampling noise. By default the server draws one, and reports it."""
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    """By token id, which may be written in digits, as in JSON."""
    stop: str | Iterable[str] | None
    stop_token_ids: Iterable[int] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    logprobs: int | None
    """How many alternatives to report beside each token's logprob. 0 reports the token alone."""
    prompt_logprobs: int | None
    trace: bool | None
    """Reports each position's logits digest and top two logits."""
    json_schema: Mapping[str, Any] | str | type[PydanticModel] | None
    """This and the next three constrain the answer. Give at most one."""
    json_object: bool | None
    regex: str | None
    choices: Iterable[str] | None
    strict: bool | None
    """Refuses a `json_schema` that cannot be enforced in full, in place of giving `warnings`."""
    width: int | None
    """The most tokens to draft in a round. 0 turns speculation off."""
    prediction: str | None
    """Text that the answer is expected to hold, from which to draft."""
    cache_salt: str | None
    """Only requests with equal salts share cached prompts."""
    request_id: str | None
    """A name to give to `abort`."""
