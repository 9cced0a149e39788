"""An answer as every transport receives it: in deltas, or whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from truedraft_cluster.protocol.engine import Update


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A call's first delta has its id and its whole name. The rest only add to its arguments."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Delta:
    """What one round added to one choice, or several rounds joined."""

    choice: int
    update: Update
    """Its text is all that the model wrote, markers included. It never has an error."""
    content: str
    """The text that is neither reasoning nor a tool call. For a raw prompt that is all of it."""
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()
    reasoning_tokens: int = 0
    """How many of the update's tokens were reasoning."""


def join_updates(updates: Sequence[Update]) -> Update:
    """Joins the text and the per-token lists of one choice. Other fields are the last update's."""
    lists: dict[str, Any] = {
        name: tuple(item for update in updates for item in getattr(update, name))
        for name in ("token_ids", "pieces", "trace", "logprobs", "prompt_logprobs")
    }
    return replace(updates[-1], text="".join(update.text for update in updates), **lists)


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """Joins all the deltas of one choice, so that a whole answer has the same type as its parts."""
    calls: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        for part in delta.tool_calls:
            calls.setdefault(part.index, []).append(part)
    return Delta(
        choice=deltas[0].choice,
        update=join_updates([delta.update for delta in deltas]),
        content="".join(delta.content for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=tuple(
            replace(parts[0], arguments="".join(part.arguments for part in parts))
            for parts in calls.values()
        ),
        reasoning_tokens=sum(delta.reasoning_tokens for delta in deltas),
    )
