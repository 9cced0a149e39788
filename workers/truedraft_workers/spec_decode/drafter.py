"""The interface of a drafter, and the helpers that the drafter networks share.

Whatever a drafter proposes, the output is the same. Only the speed changes.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from truedraft_workers.layers.batch import Feed
from truedraft_workers.protocol.plan import CacheState, Step
from truedraft_workers.sampling.logits_processor import WholeRows
from truedraft_workers.sampling.sampler import Pick
from truedraft_workers.spec_decode.search import Search
from truedraft_workers.spec_decode.tree import Node, Tree
from truedraft_workers.spec_decode.verify import Verification


class Drafter(Protocol):
    """Every rank runs the same calls on its shard, and gets the same answers."""

    def propose(self, search: Search) -> None:
        """Runs the network on the nodes that the search selects, and offers it the choices."""

    def absorb(self, trees: Sequence[Tree], verifications: Sequence[Verification]) -> list[int]:
        """Takes in what was committed. Returns each step's valid length in the drafter's pool."""

    def run_dummy_pass(self, rows: int) -> None:
        """Runs a pass of this many rows on the first pages, for the warm-up to time."""

    def pool_arrays(self) -> dict[str, list[Any]]:
        """All that a cache hit must bring along, by pool. A page is an array's first index."""


class NoNetwork:
    """Leaves the search to lookup. Without that too, a round is plain decoding."""

    def propose(self, search: Search) -> None:
        """There is no network to run."""

    def absorb(self, trees: Sequence[Tree], verifications: Sequence[Verification]) -> list[int]:
        return [0] * len(trees)

    def run_dummy_pass(self, rows: int) -> None:
        """There is no pass."""

    def pool_arrays(self) -> dict[str, list[Any]]:
        return {}


def state_of(step: Step) -> CacheState:
    if step.draft is None:
        raise ValueError("the plan gives the drafter no pages")
    return step.draft


def apply_logits_processors(
    whole_rows: WholeRows,
    choices: list[list[Pick]],
    places: Iterable[tuple[int, Tree, tuple[int, ...]]],
) -> None:
    """Samples these outputs of the last pass again, under the options that the target will use."""
    rows = [
        row
        for output, tree, drafts in places
        if choices[output] and (row := tree.processed_row(output, drafts, whole_rows.columns))
    ]
    for row, best in zip(rows, whole_rows.choices(rows), strict=True):
        choices[row.output] = best


def add_nodes(feed: Feed, tree: Tree, root_row: int, nodes: Sequence[Node]) -> dict[Node, int]:
    """Adds a row and an output for each node, after the rows that earlier passes have cached."""
    rows = {tree.root: root_row}
    for node in tree.fed:
        assert node.parent
        rows[node] = feed.add_child(rows[node.parent], node.token)
        feed.mark_cached(rows[node])
    for node in nodes:
        if node.parent:
            rows[node] = feed.add_child(rows[node.parent], node.token)
            tree.fed.append(node)
        sampling = tree.processor.first_sampling(node.depth)
        feed.add_output(rows[node], sampling, tree.step.end + node.depth)
    return rows


def expand_nodes(
    search: Search,
    feed: Feed,
    nodes: Sequence[tuple[Tree, Node]],
    run: Callable[[Feed], list[list[Pick]]],
    whole_rows: WholeRows,
) -> None:
    """Runs a pass whose outputs belong to `nodes`, and offers the search its choices."""
    with search.timed_pass(feed.computed_rows):
        choices = run(feed)
        if any(tree.processor.applies(0) for tree, _ in nodes):
            places = [(output, tree, node.drafts) for output, (tree, node) in enumerate(nodes)]
            apply_logits_processors(whole_rows, choices, places)
    for (tree, node), best in zip(nodes, choices, strict=True):
        search.offer(tree, node, best)
