"""Decodes on ranks with the least scheduling possible, so that their tests need no coordinator."""

import itertools
import random
from dataclasses import dataclass, field, replace

from truedraft_workers.protocol.plan import NO_SLOT, CacheState, Plan, Recurrence, Step, pages_for
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams

LIMITS = Limits(context_length=1024, sequences=6, width=16, prefill_tokens=1024, pages=160)


@dataclass(frozen=True)
class Job:
    prompt: tuple
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)


@dataclass
class Decoded:
    tokens: list = field(default_factory=list)
    trace: list = field(default_factory=list)
    passes: int = field(default=0, compare=False)
    proposed: int = field(default=0, compare=False)
    accepted: int = field(default=0, compare=False)
    branches: int = field(default=0, compare=False)


def random_prompt(length, seed, vocabulary=256):
    generator = random.Random(seed)
    return tuple(int(generator.random() * vocabulary) for _ in range(length))


def as_text(tokens):
    return "".join(map(chr, tokens))


def decode(ranks, jobs, *, width=0, chunk=None, after_round=None, cost_model=(None,), lookup=None):
    """Runs the jobs as one batch on scattered pages, and returns a `Decoded` for each.

    Rounds take their `cost_model` in turn. `lookup[job]` is tokens that lookup finds ahead of the
    prompt, because a random model seldom repeats itself.
    """
    cost_model = itertools.cycle(cost_model)
    chunk = chunk or ranks.limits.prefill_tokens // len(jobs)
    free = list(range(ranks.limits.pages))
    random.Random(width + chunk).shuffle(free)
    states = []
    for slot, job in enumerate(jobs):
        pages = [free.pop() for _ in range(pages_for(len(job.prompt) + job.max_tokens))]
        target = CacheState(tuple(pages), 0, recurrence=Recurrence(NO_SLOT, slot))
        states.append((target, replace(target, pages=tuple(reversed(pages)))))
    outputs = [Decoded() for _ in jobs]
    while live := [i for i, job in enumerate(jobs) if len(outputs[i].tokens) < job.max_tokens]:
        steps = [_next_step(jobs[i], outputs[i], *states[i], width, chunk) for i in live]
        for place, i in enumerate(live if lookup else ()):
            known = (*jobs[i].prompt, *outputs[i].tokens)[: steps[place].end]
            steps[place] = replace(steps[place], history=as_text((*lookup[jobs[i]], *known)))
        results = ranks.run(Plan(tuple(steps), next(cost_model))).steps
        for i, step, result in zip(live, steps, results, strict=True):
            output = outputs[i]
            output.passes += bool(output.tokens)
            output.tokens += result.tokens
            output.trace += result.trace
            output.proposed += result.proposed
            output.branches += result.branches
            output.accepted += max(len(result.tokens) - 1, 0)
            target = CacheState(
                step.target.pages, result.target_length, recurrence=Recurrence(i, i)
            )
            slots = Recurrence(i if result.draft_length else NO_SLOT, i)
            states[i] = target, CacheState(step.draft.pages, result.draft_length, recurrence=slots)
        if after_round:
            after_round(steps, results)
    return outputs


def decode_alone(ranks, jobs, **options):
    return [decode(ranks, [job], **options)[0] for job in jobs]


def _next_step(job, output, target, draft, width, chunk):
    known = (*job.prompt, *output.tokens)
    end = min(len(known), target.length + chunk)
    return Step(
        tokens=known[min(target.length, draft.length) : end],
        end=end,
        target=target,
        draft=draft,
        samples=end == len(known),
        width=min(width, job.max_tokens - len(output.tokens) - 1) if output.tokens else 0,
        sampling=job.sampling,
        trace=True,
    )
