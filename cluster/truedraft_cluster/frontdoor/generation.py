"""A request in flight, as a transport reads it."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from truedraft_cluster.frontdoor.answers import Choice, Delta, join_deltas
from truedraft_cluster.frontdoor.dispatcher import Ticket
from truedraft_cluster.frontdoor.resolver import Resolved
from truedraft_cluster.frontdoor.resuming import out_of_context
from truedraft_workers.spec import RankInfo

_LONG_REPLAY_TOKENS = 1024
"""Parsing more than this at once would hold up the event loop."""


@dataclass(frozen=True, slots=True)
class Generation:
    id: str
    """The client's `request_id`, or else one that the server made. Either can abort it."""
    seed: int
    prompt_ids: tuple[int, ...]
    """Empty if the request was aborted before it had been tokenized."""
    rank: RankInfo
    """Says whose arithmetic gives the answer."""
    parsed: bool
    """Whether reasoning or tool calls are being split out of the text."""
    deltas: AsyncIterator[Delta]
    """Of all choices. It ends when all have finished, or raises a `RequestError`.

    A resumed choice starts with a replayed update, which its client has had already.
    """
    max_tokens: int = 0
    resume_key: str = ""
    """Empty if the answer cannot be resumed."""
    warnings: tuple[str, ...] = ()
    """What the request asked for and the answer is not held to."""

    async def choices(self) -> list[Choice]:
        """Waits for the whole answer, instead of iterating over `deltas`."""
        unfinished: dict[int, list[Delta]] = {}
        choices = []
        async for delta in self.deltas:
            unfinished.setdefault(delta.choice, []).append(delta)
            if delta.update.finish:
                choices.append(join_deltas(unfinished.pop(delta.choice)))
        return sorted(choices, key=lambda choice: choice.index)


def follow(ticket: Ticket, seed: int, resolved: Resolved | None, rank: RankInfo) -> Generation:
    """A request that was aborted early is not `resolved`."""
    if resolved is None:
        endings = (Delta(place, update, "") async for place, update in ticket.updates())
        return Generation(ticket.name, seed, (), rank, False, endings)
    first, deltas = resolved.choices[0], _deltas(ticket, seed, resolved)
    key = resolved.resume_key if rank.exact else ""
    return Generation(
        id=ticket.name,
        seed=seed,
        prompt_ids=first.prompt_ids,
        rank=rank,
        parsed=resolved.shape.parsed,
        deltas=deltas,
        max_tokens=resolved.max_tokens,
        resume_key=key,
        warnings=resolved.warnings,
    )


async def _deltas(ticket: Ticket, seed: int, resolved: Resolved) -> AsyncIterator[Delta]:
    # From the seed, so that the ids of tool calls repeat with a request, as all else does.
    parser = resolved.shape.parser(str(seed), resolved.skip_special_tokens)
    async for place, update in ticket.updates():
        request = resolved.choices[place]
        index, finish = request.sampling.choice, update.finish
        # Even a stop there may be one that the limit's flush of held text brought about.
        if finish and finish.completion_tokens == request.max_tokens < resolved.max_tokens:
            raise out_of_context(len(request.prompt_ids) + request.max_tokens)
        if len(update.token_ids) > _LONG_REPLAY_TOKENS:
            yield await asyncio.to_thread(parser.feed, index, update)
        else:
            yield parser.feed(index, update)
