"""The recurrent state of a draft model, which a rejected draft must not change.

A sequence's own slot takes only the tokens before a tree's root. Drafts go on from it into a
scratch slot, which holds the state after one node. A pass that only extends that node computes just
its new rows. Any other computes its nodes' ancestors again.
"""

from collections.abc import Mapping, Sequence

from truedraft_workers.executor.model_runner import ModelRunner
from truedraft_workers.layers.batch import Feed
from truedraft_workers.protocol.plan import NO_SLOT, Recurrence
from truedraft_workers.spec_decode.tree import Node, Tree


class DraftStates:
    """The last slots of the runner's pool are the scratch slots, one for each sequence."""

    def __init__(self, runner: ModelRunner) -> None:
        self._first_scratch = runner.limits.states - runner.limits.sequences
        pools = (pool for layer in runner.cache.layers for pool in layer.states.values())
        self._pools = [runner.ops.memory.array(pool) for pool in pools]
        self.start_round(())

    def start_round(self, trees: Sequence[Tree]) -> None:
        self._scratch = {tree: slot for slot, tree in enumerate(trees, self._first_scratch)}
        self._held: dict[Tree, Node] = {}
        self._caught_up: set[Tree] = set()

    def redirect(
        self, feed: Feed, tree: Tree, rows: Mapping[Node, int], nodes: Sequence[Node]
    ) -> None:
        """Changes the slots of the feed's last sequence, whose rows ask about `nodes`."""
        committed, slots = feed.recurrences.pop()
        if len(committed) > 1:
            feed.recurrences.append((committed[:-1], slots))
            self._caught_up.add(tree)
            return
        paths = [_path_to(node) for node in nodes]
        if depth := self._depth_below_held(tree, paths):
            source = self._scratch[tree]
        else:
            source = slots.own if tree in self._caught_up else slots.source
        needed = {node for path in paths for node in path[depth:]}
        first = last = paths[0][depth]
        while len(below := needed.intersection(last.children.values())) == 1:
            (last,) = below
        self._held[tree] = last
        feed.unmark_cached({rows[node] for node in needed})
        chain = range(rows[first], rows[last] + 1)
        feed.recurrences.append((chain, Recurrence(source, self._scratch[tree])))

    def keep(self, tree: Tree, slots: Recurrence, accepted: Sequence[Node]) -> int:
        """Takes over the scratch slot if its node was accepted. Returns the state's length."""
        before_root, held = tree.step.end - 1, self._held.get(tree)
        if held is None or held not in accepted:
            return before_root
        length = tree.step.end + held.depth
        if slots.snapshot != NO_SLOT and before_root < slots.snapshot_length <= length:
            return before_root  # The next round takes the snapshot as it reads these tokens.
        for pool in self._pools:
            pool[slots.own] = pool[self._scratch[tree]]
        return length

    def _depth_below_held(self, tree: Tree, paths: Sequence[Sequence[Node]]) -> int:
        """The depth of a child of the held node through which all the paths go, or else 0."""
        if (held := self._held.get(tree)) is None:
            return 0
        depth = held.depth + 1
        child, *others = {path[depth] if depth < len(path) else None for path in paths}
        return depth if child and child.parent is held and not others else 0


def _path_to(node: Node) -> list[Node]:
    return [*_path_to(node.parent), node] if node.parent else [node]
