"""Turns a chat's reasoning controls into its template's variables and a budget for the replica."""

from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from itertools import islice

from truedraft_cluster.protocol.engine import ReasoningBudget
from truedraft_cluster.protocol.errors import MAX_LOGGED_NAMES, log_ignored
from truedraft_cluster.protocol.limits import check_at_least
from truedraft_cluster.protocol.request import Chat
from truedraft_cluster.structured.reply_parser import ReplyShape
from truedraft_cluster.structured.syntax import (
    CHANNEL,
    COMMENTARY,
    FINAL,
    HARMONY_MESSAGES,
    MESSAGE_BODY,
    NEXT_SENDER,
    RECIPIENT,
    TO_USER,
    Messages,
)

_EFFORT = "reasoning_effort"
_SWITCHES = ("enable_thinking", "thinking")
"""The variables by which templates turn reasoning on and off."""
_BUDGETS = ("thinking_budget", "reasoning_budget")


def with_reasoning_controls(chat: Chat, template_variables: Set[str]) -> Chat:
    """What `template_kwargs` says goes before the chat's own effort. The lowest budget holds."""
    given = chat.template_kwargs
    effort = named if isinstance(named := given.get(_EFFORT), str) else chat.reasoning_effort
    switches = [value for name in _SWITCHES if isinstance(value := given.get(name), bool)]
    is_on = all(switches) if switches else None if effort is None else effort != "none"
    budgets = [value for name in _BUDGETS if type(value := given.get(name)) is int and value >= 0]
    if chat.reasoning_budget is not None:
        check_at_least("reasoning_budget", chat.reasoning_budget, 0)
        budgets.append(chat.reasoning_budget)
    if is_on is False and template_variables.isdisjoint(_SWITCHES):
        effort = effort or "none"
        budgets.append(0)
    offered = {_EFFORT: effort, **dict.fromkeys(_SWITCHES, is_on)}
    read = {
        n: value for n, value in offered.items() if n in template_variables and value is not None
    }
    return replace(
        chat, template_kwargs={**read, **given}, reasoning_budget=min(budgets, default=None)
    )


def reasoning_budget(
    tokens: int, shape: ReplyShape, encode: Callable[[str], Sequence[int]]
) -> ReasoningBudget:
    style, ids = shape.style, shape.marker_ids
    if isinstance(style, Messages):
        texts = [style.end + NEXT_SENDER + header for header in _answer_headers(shape)]
        reopening = [style.end]
    else:
        # After a bare marker in mid-sentence, models go on reasoning as if it were not there.
        texts = [f"\n{style.end}{style.gap}" if style.gap else style.end]
        reopening = [style.start] if style.needs_tokens else []
    closings = tuple(tuple(encode(text)) for text in texts)
    return ReasoningBudget(tokens, closings, frozenset(ids[m] for m in reopening if m in ids))


def _answer_headers(shape: ReplyShape) -> list[str]:
    """As much of the next message's header as keeps that message from being reasoning too."""
    tools = shape.calls.tools if shape.calls and shape.calls.syntax.addressed else ()
    if shape.style == HARMONY_MESSAGES:
        return [CHANNEL + FINAL + MESSAGE_BODY, *([CHANNEL + COMMENTARY] if tools else ())]
    return [f" {RECIPIENT}{name}{MESSAGE_BODY}" for name in (TO_USER, *(t.name for t in tools))]


def log_unread_options(chat: Chat, template_variables: Set[str], reasons: bool) -> None:
    """Logs the options that have no effect. A worker has no log in which to do so."""
    used = {*template_variables, *((*_SWITCHES, *_BUDGETS) if reasons else ())}
    if not template_variables.isdisjoint((_EFFORT, *_SWITCHES)):
        used.add(_EFFORT)
    unread = (name for name in chat.template_kwargs if name not in used)
    log_ignored(f"chat_template_kwargs.{name}" for name in islice(unread, MAX_LOGGED_NAMES))
    closes_reasoning = reasons and chat.reasoning_effort == "none"
    if chat.reasoning_effort and _EFFORT not in used and not closes_reasoning:
        log_ignored([_EFFORT])
