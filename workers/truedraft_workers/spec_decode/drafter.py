"""What every drafter does. Whatever it proposes, the output is the same; only speed changes.

What drafters share that take their trees a level further with each pass.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from truedraft_workers.layers.batch import Feed
from truedraft_workers.protocol.plan import State, Step
from truedraft_workers.sampling.grammar import Guesses
from truedraft_workers.sampling.logits_processor import WholeRows
from truedraft_workers.sampling.sampler import Pick
from truedraft_workers.spec_decode.search import Search
from truedraft_workers.spec_decode.tree import Node, Tree
from truedraft_workers.spec_decode.verify import Verdict


class Drafter(Protocol):
    """Every rank runs the same calls on its shard, and gets the same answers."""

    def propose(self, search: Search) -> None:
        """Answers what the search asks."""

    def absorb(self, trees: Sequence[Tree], verdicts: Sequence[Verdict]) -> list[int]:
        """Takes in what was committed. Returns each step's valid length in the drafter's pool."""

    def time_passes(self, rows: int) -> None:
        """Runs a pass of this many rows on the first pages, so that it can be timed."""


class NoNetwork:
    """Leaves the search to lookup. Without that too, a round is plain decoding."""

    def propose(self, search: Search) -> None:
        """There is nothing to ask."""

    def absorb(self, trees: Sequence[Tree], verdicts: Sequence[Verdict]) -> list[int]:
        return [0] * len(trees)

    def time_passes(self, rows: int) -> None:
        """There is no pass."""


def state_of(step: Step) -> State:
    if step.draft is None:
        raise ValueError("the plan gives the drafter no pages")
    return step.draft


def reshape(
    whole: WholeRows, choices: list[list[Pick]], places: Iterable[tuple[int, Tree, Guesses]]
) -> None:
    """Picks again at these outputs of the last pass, under the options that the target will use."""
    rows = [
        row
        for output, tree, guesses in places
        if choices[output] and (row := tree.processed_row(output, guesses, whole.columns))
    ]
    for row, best in zip(rows, whole.choices(rows), strict=True):
        choices[row.output] = best


def add_questions(feed: Feed, tree: Tree, root_row: int, nodes: Sequence[Node]) -> None:
    """Adds an output for each node, and rows for guesses below those of earlier passes."""
    rows: dict[Node | None, int] = {tree.root: root_row}
    for node in tree.fed:
        rows[node] = feed.add_child(rows[node.parent], node.token)
        feed.mark_cached(rows[node])
    for node in nodes:
        if node is not tree.root:
            rows[node] = feed.add_child(rows[node.parent], node.token)
            tree.fed.append(node)
        sampling = tree.processor.first_sampling(node.depth)
        feed.add_output(rows[node], sampling, tree.step.end + node.depth)


def answer(
    search: Search,
    feed: Feed,
    asked: Sequence[tuple[Tree, Node]],
    run: Callable[[Feed], list[list[Pick]]],
    whole: WholeRows,
) -> None:
    """Runs a pass whose outputs are for the `asked` nodes, and offers the search its choices."""
    with search.timed_pass(feed.computed_rows):
        choices = run(feed)
        if any(tree.processor.applies(0) for tree, _ in asked):
            places = [(output, tree, node.guesses) for output, (tree, node) in enumerate(asked)]
            reshape(whole, choices, places)
    for (tree, node), best in zip(asked, choices, strict=True):
        search.offer(tree, node, best)
