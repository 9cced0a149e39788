"""What every drafter does. Whatever it proposes, the output is the same; only speed changes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from truedraft_workers.plan import State, Step

ANCHOR = -1
"""As a parent: the sequence's last committed token."""


@dataclass
class Draft:
    """A tree of guesses, parents before children. A chain is the simple case."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)

    def add(self, parent: int, token: int, confidence: float) -> None:
        self.tokens.append(token)
        self.parents.append(parent)
        self.confidences.append(confidence)

    def extend(self, token: int, confidence: float) -> None:
        """Adds a child of the newest guess."""
        self.add(len(self.tokens) - 1, token, confidence)


@dataclass(frozen=True)
class Verdict:
    """What the target made of one step."""

    draft: Draft
    path: list[int]
    """The accepted guesses, as indices into the draft."""
    kept_rows: list[int]
    """The rows of the target's pass that are now committed, in position order."""


class Drafter(Protocol):
    """Every rank runs the same calls on its shard, and gets the same answers."""

    def propose(self, steps: Sequence[Step]) -> list[Draft]:
        """At most `step.width` guesses for each step."""

    def absorb(self, steps: Sequence[Step], verdicts: Sequence[Verdict]) -> list[int]:
        """Takes in what was committed. Returns each step's valid length in the drafter's pool."""


class NoDrafter:
    """Plain decoding is a round with no guesses."""

    def propose(self, steps: Sequence[Step]) -> list[Draft]:
        return [Draft() for _ in steps]

    def absorb(self, steps: Sequence[Step], verdicts: Sequence[Verdict]) -> list[int]:
        return [0] * len(steps)


def state_of(step: Step) -> State:
    if step.draft is None:
        raise ValueError("the plan gives the drafter no pages")
    return step.draft
