"""One pass of the target over committed tokens and drafts, and the one acceptance rule:
a draft is accepted if it is the token that the target picks there."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from truedraft_workers.batch import Feed
from truedraft_workers.plan import PositionTrace, Step
from truedraft_workers.runner import Runner
from truedraft_workers.search.tree import ANCHOR, Draft


@dataclass(frozen=True)
class Verdict:
    """What the target made of one step."""

    tokens: tuple[int, ...]
    """The accepted guesses and its own next token, if the step samples."""
    kept_rows: list[int]
    """The rows of the target's pass that are now committed, in position order."""
    trace: tuple[PositionTrace, ...]


@dataclass(frozen=True)
class _Placed:
    """Where a step's rows went. The last committed row is the anchor, and guesses follow it."""

    committed_rows: range
    anchor_output: int


def verify(target: Runner, steps: Sequence[Step], drafts: Sequence[Draft]) -> list[Verdict]:
    feed = Feed()
    placed = [_place(feed, step, draft) for step, draft in zip(steps, drafts, strict=True)]
    picked = [pick.token for pick in target.run(feed)]
    logits = target.logits() if any(step.trace and step.samples for step in steps) else None
    results = []
    for step, draft, place in zip(steps, drafts, placed, strict=True):
        path = _accepted_path(draft, picked, place.anchor_output)
        target.cache.keep(step.target.pages, step.end, [step.end + guess for guess in path])
        kept_rows = [*place.committed_rows, *(place.committed_rows.stop + guess for guess in path)]
        nodes = [ANCHOR, *path] if step.samples else []
        outputs = [place.anchor_output + 1 + node for node in nodes]
        trace = [_trace(logits[i]) for i in outputs] if step.trace and logits is not None else []
        tokens = tuple(picked[output] for output in outputs)
        results.append(Verdict(tokens, kept_rows, tuple(trace)))
    return results


def _place(feed: Feed, step: Step, draft: Draft) -> _Placed:
    start = step.target.length
    rows = feed.add_sequence(step.target.pages, start, step.tokens_from(start))
    placed = _Placed(rows, len(feed.output_rows))
    if step.samples:
        feed.add_output(rows[-1], step.sampling, step.end)
    for token, parent in zip(draft.tokens, draft.parents, strict=True):
        row = feed.add_child(rows.stop + parent, token)
        feed.add_output(row, step.sampling, feed.position[row] + 1)
    return placed


def _accepted_path(draft: Draft, picked: Sequence[int], anchor_output: int) -> list[int]:
    path, node = [], ANCHOR
    for guess, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
        if parent == node and token == picked[anchor_output + 1 + node]:
            path.append(guess)
            node = guess
    return path


def _trace(logits: NDArray[np.float32]) -> PositionTrace:
    first = int(logits.argmax())
    rest = logits.copy()
    rest[first] = -np.inf
    second = int(rest.argmax())
    digest = hashlib.sha256(logits.tobytes()).digest()[:16]
    return PositionTrace(digest, (first, second), (float(logits[first]), float(logits[second])))
