"""Who made a step's guesses, for the metrics. It reads only what the search has worked out."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from truedraft_workers.spec_decode.tree import Draft, Node, Tree

Source = Literal["network", "lookup", "grammar"]


class DraftCounts(NamedTuple):
    proposed: tuple[Source, ...] = ()
    """Of each verified draft."""
    accepted: tuple[Source, ...] = ()
    """Of each accepted draft, in order."""
    first_choices: tuple[bool | None, ...] = ()
    """For each token, whether it was the network's first choice, or None if that was not asked."""


def count_drafts(tree: "Tree", draft: "Draft", tokens: Sequence[int]) -> DraftCounts:
    nodes: list[Node] = []
    proposed = []
    for token, index in zip(draft.tokens, draft.parents, strict=True):
        parent = nodes[index] if index >= 0 else tree.root
        nodes.append(parent.children[token])
        proposed.append(_source(parent, token))
    path = list(zip(tree.path(tokens), tokens, strict=True))
    return DraftCounts(
        tuple(proposed),
        tuple(_source(node, token) for node, token in path[:-1]),
        tuple(
            node.choices[0].token == token if node.choices and not node.is_forced else None
            for node, token in path
        ),
    )


def _source(parent: "Node", token: int) -> Source:
    """A guess that several made counts for the cheapest."""
    if parent.is_forced:
        return "grammar"
    if parent.match.length and ord(parent.text[parent.match.sequel]) == token:
        return "lookup"
    return "network"
