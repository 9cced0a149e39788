"""One step's guesses, as they grow during a round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from truedraft_workers.plan import Step
from truedraft_workers.sampling import Pick
from truedraft_workers.search.lookup import NO_MATCH, Match, find_match

ANCHOR = -1
"""As a parent: the sequence's last committed token."""


@dataclass(eq=False, slots=True)
class Node:
    token: int
    parent: "Node | None" = None
    depth: int = 0
    children: "dict[int, Node]" = field(default_factory=dict)
    odds: float = 1.0
    """That it is accepted, if its parent is."""
    kind: int = 0
    choices: Sequence[Pick] | None = None
    """The drafter network's best next tokens, once it has been asked."""
    text: str = ""
    match: Match = NO_MATCH
    """Of `text`, the sequence up to here. Both are empty until lookup has been asked."""

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node(token, self, self.depth + 1)
        return self.children[token]


@dataclass
class Draft:
    """The guesses to verify, parents before children."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    depth: int = 0


class Tree:
    """Its root is the last committed token."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.root = Node(step.tokens[-1])
        self.block: Sequence[Sequence[Pick]] = ()
        """A block drafter's choices at each depth, which hold whatever comes before."""
        self.fed: list[Node] = []
        """The guesses that the drafter network has read, in the order of their cache slots."""
        self.lag = 0
        """Committed tokens that the network must read before it can be asked."""
        self.waits = False
        """The network is too far behind to be asked in this round."""

    def look_up(self, node: Node) -> int | None:
        """The token that lookup expects after a node, if the step uses lookup."""
        if self.step.history and not node.text:
            parent = node.parent
            node.text = parent.text + chr(node.token) if parent else self.step.history
            node.match = find_match(node.text, parent.match if parent else NO_MATCH)
        return ord(node.text[node.match.sequel]) if node.match.length else None

    def draft(self, children_of: Callable[[Node], Sequence[Node]]) -> Draft:
        """Depth first, so that the path of first children needs no moving if it is accepted."""
        draft = Draft()
        stack = [(child, ANCHOR) for child in reversed(children_of(self.root))]
        while stack:
            node, parent = stack.pop()
            stack += [(child, len(draft.tokens)) for child in reversed(children_of(node))]
            draft.tokens.append(node.token)
            draft.parents.append(parent)
            draft.depth = max(draft.depth, node.depth)
        return draft

    def path(self, tokens: Sequence[int]) -> list[Node]:
        """The nodes from which the target chose `tokens`: the root, and the accepted guesses."""
        nodes = [self.root] if tokens else []
        for token in tokens[:-1]:
            nodes.append(nodes[-1].children[token])
        return nodes
