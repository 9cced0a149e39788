"""The deltas of all the prompts in a call, as one sequence."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from itertools import accumulate

from truedraft_cluster.frontdoor.answers import Delta, ToolCallDelta, join_deltas
from truedraft_cluster.frontdoor.generation import Generation
from truedraft_cluster.frontdoor.memory import weigh_update
from truedraft_cluster.frontdoor.request import GenerationRequest
from truedraft_workers.plan import Logprob

# A logprob takes about as long to write as this many token ids.
_LOGPROB_SIZE = 8


@dataclass(frozen=True, slots=True)
class Part:
    prompt: int
    index: int
    """Of the choice, among all those of the call."""
    delta: Delta
    first: bool
    """The first part of every choice has the prompt's logprobs, if they were asked for."""
    overtaken: bool = False
    """Whether the choice's next part is already waiting."""

    @property
    def size(self) -> int:
        """Roughly how many values it takes to write."""
        update = self.delta.update
        scored = (logprobs for logprobs in (update.logprobs, update.prompt_logprobs) if logprobs)
        entries = sum(len(logprobs) * (1 + len(logprobs[0].top)) for logprobs in scored)
        return len(update.token_ids) + _LOGPROB_SIZE * entries


def runnable(request: GenerationRequest) -> GenerationRequest:
    """Scoring a prompt takes a run of one token, which `merged` then leaves out."""
    return replace(request, max_tokens=1) if request.max_tokens == 0 else request


@asynccontextmanager
async def merged(
    requests: Sequence[GenerationRequest],
    generations: Sequence[Generation],
    hold: Callable[[int], None],
) -> AsyncIterator[AsyncIterator[Part]]:
    """Yields the parts as they arrive. They end with the last choice, or with the first error.

    `hold` is told how many bytes begin to wait here, or cease to.
    """
    inbox: asyncio.Queue[Part | Exception] = asyncio.Queue()
    waiting: Counter[int] = Counter()
    starts = list(accumulate((request.n for request in requests), initial=0))

    async def forward(prompt: int) -> None:
        numbering = _Numbering(prompt, starts[prompt], requests[prompt])
        try:
            async for delta in generations[prompt].deltas:
                for part in numbering.push(delta):
                    waiting[part.index] += 1
                    hold(_weigh(part))
                    inbox.put_nowait(part)
        except Exception as error:
            inbox.put_nowait(error)

    async def read() -> AsyncIterator[Part]:
        unfinished = starts[-1]
        while unfinished:
            part = await inbox.get()
            if isinstance(part, Exception):
                raise part
            waiting[part.index] -= 1
            hold(-_weigh(part))
            unfinished -= part.delta.update.finish is not None
            yield replace(part, overtaken=True) if waiting[part.index] else part

    tasks = [asyncio.create_task(forward(prompt)) for prompt in range(len(generations))]
    try:
        yield read()
    finally:
        for task in tasks:
            task.cancel()
        while not inbox.empty():  # Or they would stay until the collector found them.
            inbox.get_nowait()


def _weigh(part: Part) -> int:
    update = part.delta.update
    shares_prompt = part.first and part.delta.choice
    return weigh_update(replace(update, prompt_logprobs=()) if shares_prompt else update)


class _Numbering:
    """Makes one prompt's deltas into parts."""

    def __init__(self, prompt: int, first_index: int, request: GenerationRequest) -> None:
        self._prompt = prompt
        self._first_index = first_index
        self._scores_only = request.max_tokens == 0
        self._prompt_logprobs: tuple[Logprob, ...] | None = (
            () if request.prompt_logprobs is None else None
        )
        self._held: list[Delta] = []
        self._started: set[int] = set()

    def push(self, delta: Delta) -> Iterator[Part]:
        if not (delta.update.token_ids or delta.update.text or delta.update.finish):
            return
        self._held.append(_without_output(delta) if self._scores_only else delta)
        if self._prompt_logprobs is None:
            if delta.choice != 0:  # Only choice 0 brings them, so the others wait for it.
                return
            self._prompt_logprobs = delta.update.prompt_logprobs
        held, self._held = self._held, []
        for each in held:
            first = each.choice not in self._started
            if first:
                self._started.add(each.choice)
                update = replace(each.update, prompt_logprobs=self._prompt_logprobs)
                each = replace(each, update=update)
            yield Part(self._prompt, self._first_index + each.choice, each, first)


def _without_output(delta: Delta) -> Delta:
    finish = delta.update.finish
    if finish is not None and finish.reason != "abort":
        finish = replace(finish, reason="length", completion_tokens=0, matched_stop=None)
    update = replace(delta.update, token_ids=(), text="", pieces=(), logprobs=(), finish=finish)
    return Delta(delta.choice, update, content="")


def whole_choices(parts: Sequence[Part]) -> list[Part]:
    """One part for each choice, in order, so that the code for streams writes unary answers too."""
    choices: dict[int, list[Part]] = {}
    for part in parts:
        choices.setdefault(part.index, []).append(part)
    return [
        replace(own[0], delta=_join([part.delta for part in own]), overtaken=False)
        for _, own in sorted(choices.items())
    ]


def _join(deltas: Sequence[Delta]) -> Delta:
    choice = join_deltas(deltas)
    update = replace(
        deltas[-1].update,
        token_ids=choice.token_ids,
        text=choice.text,
        pieces=tuple(piece for delta in deltas for piece in delta.update.pieces),
        logprobs=choice.logprobs,
        prompt_logprobs=choice.prompt_logprobs,
    )
    calls = tuple(
        ToolCallDelta(index, call.arguments, call.id, call.name)
        for index, call in enumerate(choice.tool_calls)
    )
    return Delta(
        choice.index, update, choice.content, choice.reasoning, calls, choice.reasoning_tokens
    )
