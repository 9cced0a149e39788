"""A generation request as a client states it, whatever the transport.

Sequences may be a transport's own containers, so that nothing large is copied before its length
has been checked.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


class Message(Protocol):
    @property
    def role(self) -> str: ...

    @property
    def content(self) -> str: ...


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: Sequence[int]


Prompt = str | Chat | Tokens


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """Not yet validated. None asks for the default."""

    prompt: Prompt
    max_tokens: int | None = None
    temperature: float | None = None
    seed: int | None = None
    ignore_eos: bool = False
    trace: bool = False
