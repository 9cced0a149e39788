"""One step's tree of draft tokens, as it grows during a round. A chain is the simple case.

A node's children can come from a drafter network, from a grammar that allows only one token, or
from prompt lookup, which proposes what followed an earlier occurrence of the sequence's ending.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from truedraft_workers.protocol.plan import LEAD_IN_TOKENS, DraftCounts, Source, Step
from truedraft_workers.sampling.grammar import Grammar
from truedraft_workers.sampling.logits_processor import LogitsProcessor, ProcessedRow
from truedraft_workers.sampling.sampler import Pick

ANCHOR = -1
"""The parent of a draft token that directly follows the sequence's last committed token."""

_LONGEST_MATCH = 32
"""Lookup searches for no longer match than this, since it would predict no better."""


class Match(NamedTuple):
    """An earlier occurrence of a text's ending. Each token is one character of the text."""

    length: int
    next_at: int
    """The index of the token that followed the occurrence."""


NO_MATCH = Match(0, 0)


@dataclass(eq=False, slots=True)
class Node:
    token: int
    parent: "Node | None" = None
    drafts: tuple[int, ...] = ()
    """The draft tokens on the path from the root, ending with this node's own."""
    children: "dict[int, Node]" = field(default_factory=dict)
    acceptance_rate: float = 1.0
    """The estimated probability that it is accepted, if its parent is."""
    bucket: int = 0
    choices: Sequence[Pick] | None = None
    """The drafter network's best next tokens, once it has run on this node."""
    is_forced: bool = False
    """Whether the grammar was found to allow only one token after it."""
    text: str = ""
    match: Match = NO_MATCH
    """Lookup's match in `text`, the sequence up to here. Both are empty until lookup has run."""

    @property
    def depth(self) -> int:
        return len(self.drafts)

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node(token, self, (*self.drafts, token))
        return self.children[token]

    def source_of(self, token: int) -> Source:
        """A child that several sources proposed counts for the cheapest of them."""
        if self.is_forced:
            return "grammar"
        if self.match.length and ord(self.text[self.match.next_at]) == token:
            return "lookup"
        return "network"


@dataclass
class Draft:
    """The draft tokens to verify, with the index of each one's parent, which comes before it."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    depth: int = 0


class Tree:
    """Its root is the last committed token."""

    def __init__(self, step: Step, grammar: Grammar | None = None) -> None:
        self.step = step
        self.processor = LogitsProcessor(step)
        self._grammar = grammar
        self.root = Node(step.tokens[-1])
        self.block: Sequence[Sequence[Pick]] = ()
        """A block drafter's choices at each depth, which do not depend on the parent."""
        self.fed: list[Node] = []
        """The nodes that the drafter network has processed, in the order of their KV slots."""
        self.lag = 0
        """How many committed tokens the network must catch up on before it can draft."""
        self.waits = False
        """Whether the network is too far behind to draft in this round."""

    def look_up(self, node: Node) -> int | None:
        """The token that lookup expects after a node, if the step uses lookup."""
        step = self.step
        if step.history and not node.text:
            if parent := node.parent:
                self.look_up(parent)
            node.text = parent.text + chr(node.token) if parent else step.history
            before = parent.match if parent else NO_MATCH
            expected = step.end + node.depth - max(0, step.prompt_length - LEAD_IN_TOKENS)
            node.match = find_match(node.text, before, step.predicted, expected)
        if not node.match.length:
            return None
        token = ord(node.text[node.match.next_at])
        return token if self._allows(node, token) else None

    def predicts(self, node: Node) -> bool:
        """Whether `look_up` took its token from the request's prediction."""
        return node.match.next_at < self.step.predicted

    def forced(self, node: Node) -> int | None:
        """The one token that the grammar allows after a node, if so."""
        token = self._grammar.forced(node.drafts) if self._grammar else None
        node.is_forced = token is not None
        return token

    def allowed(self, node: Node, choices: Sequence[Pick]) -> Sequence[Pick]:
        return [choice for choice in choices if self._allows(node, choice.token)]

    def processed_row(
        self, output: int, drafts: tuple[int, ...], columns: int
    ) -> ProcessedRow | None:
        """The request's logits processors for a drafter's row after `drafts`, if it has any."""
        if not self.processor.applies(len(drafts)):
            return None
        allowed = self._grammar.mask_after(drafts) if self._grammar else None
        return self.processor.row(output, drafts, allowed, columns)

    def draft(self, children_of: Callable[[Node], Sequence[Node]]) -> Draft:
        """Flattens depth first, so an accepted path of first children needs no KV slots moved."""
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
        """The nodes from which the target sampled `tokens`: the root and the accepted drafts."""
        nodes = [self.root] if tokens else []
        for token in tokens[:-1]:
            nodes.append(nodes[-1].children[token])
        return nodes

    def count_drafts(self, draft: Draft, tokens: Sequence[int]) -> DraftCounts:
        """Attributes the verified and accepted drafts to their sources, for the metrics."""
        nodes: list[Node] = []
        proposed = []
        for token, index in zip(draft.tokens, draft.parents, strict=True):
            parent = self.root if index == ANCHOR else nodes[index]
            nodes.append(parent.children[token])
            proposed.append(parent.source_of(token))
        path = list(zip(self.path(tokens), tokens, strict=True))
        return DraftCounts(
            tuple(proposed),
            tuple(node.source_of(token) for node, token in path[:-1]),
            tuple(
                node.choices[0].token == token if node.choices and not node.is_forced else None
                for node, token in path
            ),
        )

    def _allows(self, node: Node, token: int) -> bool:
        return self._grammar is None or self._grammar.allows(node.drafts, token)


def find_match(text: str, before: Match = NO_MATCH, predicted: int = 0, expected: int = 0) -> Match:
    """Finds the longest ending that occurred before: in a prediction, or else the latest time.

    `before` is the match of all but the last token. The first `predicted` tokens are a prediction
    and its end mark, and if it had been right so far, the next token would stand at `expected`.
    """
    if before.length and text[before.next_at] == text[-1] and before.next_at + 2 != predicted:
        return Match(before.length + 1, before.next_at + 1)
    match, end = NO_MATCH, len(text) - 1
    while match.length < min(_LONGEST_MATCH, end):
        length = match.length + 1
        start = text.rfind(text[-length:], 0, end)
        if start < 0:
            break
        end = start + length
        if end + 1 == predicted:
            # Nothing follows a prediction's end.
            end -= 1
            continue
        while length < min(_LONGEST_MATCH, end) and text[end - length - 1] == text[-length - 1]:
            length += 1
        match = Match(length, end)
    if match.length and predicted:
        return _in_prediction(text, min(match.length, expected), predicted, expected) or match
    return match


def _in_prediction(text: str, length: int, predicted: int, expected: int) -> Match | None:
    """The first occurrence from the expected place on, or else the last before it."""
    ending, end = text[-length:], predicted - 2
    start = text.find(ending, expected - length, end)
    if start < 0:
        start = text.rfind(ending, 0, end)
    return Match(length, start + length) if start >= 0 else None
