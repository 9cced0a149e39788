"""The start of a reply that the client wrote, and that the model continues."""

from dataclasses import dataclass

from truedraft_cluster.protocol.request import Chat
from truedraft_cluster.structured.syntax import THINK_END, THINK_START


@dataclass(frozen=True, slots=True)
class Unfinished:
    """At most one of the two is set."""

    thought: str | None = None
    """What follows `THINK_START`, if the message opens its reasoning and leaves it open."""
    answer: str = ""
    """What follows any reasoning."""


def unfinished_message(chat: Chat) -> Unfinished | None:
    if not (chat.continue_final_message and chat.messages):
        return None
    final = chat.messages[-1]
    parts = [final.content] if isinstance(final.content, str) else final.content
    text = "".join(part for part in parts if isinstance(part, str)).lstrip()
    if not (final.role == "assistant" and text.startswith(THINK_START)):
        return Unfinished(answer=text)
    _, is_closed, answer = text.partition(THINK_END)
    if is_closed:
        return Unfinished(answer=answer.lstrip())
    return Unfinished(thought=text.removeprefix(THINK_START))
