"""The search that decides which draft tokens a round proposes, and its form for a fixed width.

A search selects the nodes to expand, and a drafter expands them. So any drafter works with any
search.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import starmap, zip_longest

from truedraft_workers.protocol.plan import Observation, Step
from truedraft_workers.sampling.grammar import Grammar
from truedraft_workers.sampling.sampler import Pick
from truedraft_workers.spec_decode.tree import Draft, Node, Tree

_TRUSTED_MATCH = 4
"""A prediction that has matched this many tokens goes before the drafter network."""


class Search(ABC):
    """Its decisions follow from the plan and the drafter's picks, so every rank makes the same."""

    follow_prefill = True
    """Whether the drafter should prefill prompts with the target, or catch up when it is needed."""

    def __init__(self, steps: Sequence[Step], grammars: Sequence[Grammar | None] = ()) -> None:
        self.trees = list(starmap(Tree, zip_longest(steps, grammars)))
        self.passes: list[tuple[int, float]] = []
        self.explored = False

    def worth_catching_up(self, step: Step, tokens: int) -> bool:
        """Whether enough of the answer is left to pay for the drafter's prefill of `tokens`."""
        return step.draftable > 0

    @contextmanager
    def timed_pass(self, rows: int) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.passes.append((rows, time.perf_counter() - started))

    @abstractmethod
    def next_pass(self, *, chains: bool = True) -> dict[Tree, list[Node]]:
        """The nodes for an autoregressive drafter's next pass, parents first. Empty means stop.

        With `chains`, a node may come in the same pass as its parent.
        """

    @abstractmethod
    def block_sizes(self, longest: int) -> dict[Tree, int]:
        """How many tokens a block drafter should propose for each tree."""

    @abstractmethod
    def next_rows(self, sizes: dict[Tree, int]) -> list[tuple[Tree, Node]]:
        """The next nodes for a block drafter whose rows depend on the token before, if any."""

    @abstractmethod
    def offer(self, tree: Tree, node: Node, choices: Sequence[Pick]) -> None:
        """Takes the drafter's best tokens after a node."""

    @abstractmethod
    def drafts(self) -> list[Draft]:
        """At most `step.width` draft tokens for each step."""

    def observations(self, tree: Tree, tokens: Sequence[int]) -> tuple[Observation, ...]:
        """What the cost model can learn from the target's tokens."""
        return ()


class FixedSearch(Search):
    """A fixed width: one chain of first choices for each step."""

    def next_pass(self, *, chains: bool = True) -> dict[Tree, list[Node]]:
        wanted = {}
        for tree in self.trees:
            chain = _chain(tree)
            while len(chain) <= tree.step.width and (token := _known(tree, chain[-1])) is not None:
                chain.append(chain[-1].child(token))
            if len(chain) <= tree.step.width and chain[-1].choices is None and not tree.waits:
                unexpanded = [node for node in chain if node.choices is None]
                wanted[tree] = unexpanded if chains else unexpanded[:1]
        return wanted

    def block_sizes(self, longest: int) -> dict[Tree, int]:
        return {tree: min(tree.step.width, longest) for tree in self.trees if tree.step.width}

    def next_rows(self, sizes: dict[Tree, int]) -> list[tuple[Tree, Node]]:
        wanted = self.next_pass()
        nodes = [(tree, node) for tree in sizes for node in wanted.get(tree, ())]
        return [(tree, node) for tree, node in nodes if node.depth < sizes[tree]]

    def offer(self, tree: Tree, node: Node, choices: Sequence[Pick]) -> None:
        node.choices = tree.allowed(node, choices)
        if node.choices and not node.children:
            node.child(node.choices[0].token)

    def drafts(self) -> list[Draft]:
        for tree in self.trees:
            chain = _chain(tree)
            node = chain[-1]
            for _ in range(tree.step.width - sum(len(link.children) for link in chain)):
                if (token := _known(tree, node)) is not None:
                    node.child(token)
                elif node.depth < len(tree.block):
                    self.offer(tree, node, tree.block[node.depth])
                elif (token := tree.look_up(node)) is not None:
                    node.child(token)
                if not node.children:
                    break
                (node,) = node.children.values()
        return [tree.draft(lambda node: list(node.children.values())) for tree in self.trees]


def _chain(tree: Tree) -> list[Node]:
    chain = [tree.root]
    while chain[-1].children:
        chain.append(next(reversed(chain[-1].children.values())))
    return chain


def _known(tree: Tree, node: Node) -> int | None:
    """The next draft token, if the grammar or a trusted prediction gives it without a network."""
    if (token := tree.forced(node)) is not None:
        return token
    if tree.step.predicted and (token := tree.look_up(node)) is not None:
        trusted = node.match.length >= _TRUSTED_MATCH and tree.predicts(node)
        return token if trusted else None
    return None
