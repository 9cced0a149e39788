"""Finds where later prompts will depart from a chat's, by rendering the chats that may follow it.

A recurrent state or a sliding window can be reused only where the cache was told to keep it.
"""

import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from truedraft_cluster.frontend.tokenizer import PromptEncoder
from truedraft_cluster.protocol.errors import InvalidRequestError
from truedraft_cluster.protocol.request import Chat, Message
from truedraft_workers.config.images import Layout

_QUESTION, _ANSWER = Message("user", "\u00a7"), Message("assistant", "\u00a7")
_GENERATION_PROMPT_TOKENS = 8
"""Enough for what templates write after the assistant's header, and may later leave out."""


def branch_points(
    prompts: PromptEncoder, chat: Chat, ids: tuple[int, ...], layouts: Sequence[Layout]
) -> tuple[int, ...]:
    """The tokens shared with a new conversation, the user's next message and the next result."""

    def shared(messages: Sequence[Message], layouts: Sequence[Layout]) -> int:
        with suppress(InvalidRequestError):
            other = replace(chat, messages=messages, continue_final_message=False)
            return sum(takewhile(bool, map(operator.eq, ids, prompts.encode(other, layouts).ids)))
        return 0

    system = takewhile(lambda message: message.role in ("system", "developer"), chat.messages)
    # Many templates drop the reasoning of a whole turn once the user speaks again.
    next_turn = shared([*chat.messages, _ANSWER, _QUESTION], layouts)
    next_result = max(next_turn, len(ids) - _GENERATION_PROMPT_TOKENS)
    return tuple(sorted({shared([*system, _QUESTION], ()), next_turn, next_result} - {0}))
