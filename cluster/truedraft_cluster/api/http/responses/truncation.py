"""Drops the oldest turns of a conversation until it fits the context."""

from collections.abc import Sequence
from dataclasses import replace

from truedraft_cluster.api.http.responses.items import ITEM_BYTES
from truedraft_cluster.frontend import executors
from truedraft_cluster.frontend.memory import Account
from truedraft_cluster.frontend.service import Service
from truedraft_cluster.protocol.limits import MAX_TOKENIZE_CHARACTERS
from truedraft_cluster.protocol.request import Chat, GenerationRequest, Message

_ANSWER_SHARE = 4
"""Up to one part in this many of the context is kept for the answer."""
_PICTURE_CHARACTERS = 1024
_MESSAGE_CHARACTERS = 16


async def truncated(
    service: Service, request: GenerationRequest, account: Account
) -> GenerationRequest:
    """If even the shortest form is too long, that is returned, to be refused like any other."""
    chat, context = request.prompt, service.replica_pool.info.context_length
    assert isinstance(chat, Chat)
    room = min(
        request.max_tokens or request.default_max_tokens or context, context // _ANSWER_SHARE
    )
    size = ITEM_BYTES * len(chat.messages)
    pinned, cuts = await executors.parse(size, lambda: _cuts(chat.messages, context // 2))

    def cut_at(cut: int) -> GenerationRequest:
        kept = [chat.messages[index] for index in pinned if index < cut]
        return replace(request, prompt=replace(chat, messages=[*kept, *chat.messages[cut:]]))

    # Most conversations fit, so the search starts with the whole.
    low, high, middle = 0, len(cuts) - 1, 0
    while low < high:
        if await service.count_tokens(cut_at(cuts[middle]), account) + room <= context:
            high = middle
        else:
            low = middle + 1
        middle = (low + high) // 2
    return cut_at(cuts[low])


def _cuts(messages: Sequence[Message], step: int) -> tuple[list[int], list[int]]:
    """The messages that are never dropped, and the indices at which the others may start.

    Cuts lie `step` characters apart, counted from the start. The next turns then mostly choose the
    same one, and find their prompt in the prefix cache.
    """
    task = max((i for i, message in enumerate(messages) if message.role == "user"), default=-1)
    pinned = [i for i, m in enumerate(messages) if m.role in ("system", "developer") or i == task]
    sizes = [_characters(message) for message in messages]
    cuts, last, since, left = [], 0, step, sum(sizes)
    for index, message in enumerate(messages):
        # Old turns go whole. Within the last one, a call goes with its results.
        if index == 0 or message.role == ("user" if index <= task else "assistant"):
            last = index
            if since >= step and left < MAX_TOKENIZE_CHARACTERS // 2:
                cuts.append(index)
                since = 0
        since, left = since + sizes[index], left - sizes[index]
    return pinned, cuts if cuts[-1:] == [last] else [*cuts, last]


def _characters(message: Message) -> int:
    parts = [message.content] if isinstance(message.content, str) else message.content
    texts = (*parts, message.reasoning or "", *(call.arguments for call in message.tool_calls))
    sizes = (len(text) if isinstance(text, str) else _PICTURE_CHARACTERS for text in texts)
    return _MESSAGE_CHARACTERS + sum(sizes)
