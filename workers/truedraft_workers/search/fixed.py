"""A fixed width: one chain of first choices for each step."""

from collections.abc import Sequence

from truedraft_workers.plan import Outcome
from truedraft_workers.sampling import Pick
from truedraft_workers.search.base import Search
from truedraft_workers.search.tree import Draft, Node, Tree


class FixedSearch(Search):
    def next_pass(self) -> dict[Tree, list[Node]]:
        tips = {tree: _tip(tree) for tree in self.trees if not tree.waits}
        return {
            tree: [tip]
            for tree, tip in tips.items()
            if tip.choices is None and tip.depth < tree.step.width
        }

    def block_sizes(self, longest: int) -> dict[Tree, int]:
        return {tree: min(tree.step.width, longest) for tree in self.trees if tree.step.width}

    def offer(self, tree: Tree, node: Node, choices: Sequence[Pick]) -> None:
        node.choices = choices
        if choices:
            node.child(choices[0].token)

    def drafts(self) -> list[Draft]:
        for tree in self.trees:
            node = _tip(tree)
            while node.depth < tree.step.width:
                if node.depth < len(tree.block):
                    self.offer(tree, node, tree.block[node.depth])
                elif (token := tree.look_up(node)) is not None:
                    node.child(token)
                if not node.children:
                    break
                (node,) = node.children.values()
        return [tree.draft(lambda node: list(node.children.values())) for tree in self.trees]

    def outcomes(self, tree: Tree, tokens: Sequence[int]) -> tuple[Outcome, ...]:
        return ()


def _tip(tree: Tree) -> Node:
    node = tree.root
    while node.children:
        node = next(reversed(node.children.values()))
    return node
