"""An answer as every transport receives it: in deltas, or whole."""

from collections.abc import Sequence
from dataclasses import dataclass

from truedraft_cluster.protocol.engine import Finish, Update
from truedraft_cluster.protocol.request import ToolCall
from truedraft_workers.protocol.plan import Logprob, PositionTrace


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A call's first delta has its id and its whole name. The rest only add to its arguments."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Delta:
    """What one round added to one choice."""

    choice: int
    update: Update
    """Its text is all that the model wrote, markers included. It never has an error."""
    content: str
    """The text that is neither reasoning nor a tool call. For a raw prompt that is all of it."""
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()
    reasoning_tokens: int = 0
    """How many of the update's tokens were reasoning."""


@dataclass(frozen=True, slots=True)
class Choice:
    """A choice's deltas, joined."""

    index: int
    text: str
    token_ids: tuple[int, ...]
    content: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    reasoning_tokens: int
    logprobs: tuple[Logprob, ...]
    prompt_logprobs: tuple[Logprob, ...]
    """For every prompt token but the first. Only choice 0 has them."""
    trace: tuple[PositionTrace, ...]
    finish: Finish


def join_deltas(deltas: Sequence[Delta]) -> Choice:
    """All those of one choice, in order."""
    updates = [delta.update for delta in deltas]
    finish = updates[-1].finish
    assert finish is not None
    return Choice(
        index=deltas[0].choice,
        text="".join(update.text for update in updates),
        token_ids=tuple(token for update in updates for token in update.token_ids),
        content="".join(delta.content for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=_join_calls([part for delta in deltas for part in delta.tool_calls]),
        reasoning_tokens=sum(delta.reasoning_tokens for delta in deltas),
        logprobs=tuple(entry for update in updates for entry in update.logprobs),
        prompt_logprobs=tuple(entry for update in updates for entry in update.prompt_logprobs),
        trace=tuple(position for update in updates for position in update.trace),
        finish=finish,
    )


def _join_calls(parts: Sequence[ToolCallDelta]) -> tuple[ToolCall, ...]:
    calls: dict[int, list[ToolCallDelta]] = {}
    for part in parts:
        calls.setdefault(part.index, []).append(part)
    return tuple(
        ToolCall(call[0].id or "", call[0].name or "", "".join(part.arguments for part in call))
        for call in calls.values()
    )
