"""One step's guesses, as they grow during a round.

Guesses that a sequence goes on as it did where its ending last occurred.

Tokens are the characters of a string, whose search is fast.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from truedraft_workers.protocol.plan import LEAD_IN_TOKENS, Step
from truedraft_workers.sampling.grammar import Grammar, Guesses
from truedraft_workers.sampling.logits_processor import LogitsProcessor, ProcessedRow
from truedraft_workers.sampling.sampler import Pick

_LONGEST = 32
"""A longer match is no better a bet."""


class Match(NamedTuple):
    length: int
    sequel: int
    """Where the token that followed the earlier occurrence stands."""


NO_MATCH = Match(0, 0)


def find_match(text: str, before: Match = NO_MATCH, predicted: int = 0, expected: int = 0) -> Match:
    """An occurrence of the longest ending: in a prediction if possible, or else the latest.

    `before` is the match of all but the last token. The first `predicted` tokens are a prediction
    and its end mark, and if it had been right so far, the next token would stand at `expected`.
    """
    if before.length and text[before.sequel] == text[-1] and before.sequel + 2 != predicted:
        return Match(before.length + 1, before.sequel + 1)
    match, end = NO_MATCH, len(text) - 1
    while match.length < min(_LONGEST, end):
        length = match.length + 1
        start = text.rfind(text[-length:], 0, end)
        if start < 0:
            break
        end = start + length
        if end + 1 == predicted:
            # Nothing follows a prediction's end.
            end -= 1
            continue
        while length < min(_LONGEST, end) and text[end - length - 1] == text[-length - 1]:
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


ANCHOR = -1
"""As a parent: the sequence's last committed token."""


@dataclass(eq=False, slots=True)
class Node:
    token: int
    parent: "Node | None" = None
    guesses: Guesses = ()
    """The tokens on the way from the root, ending with its own."""
    children: "dict[int, Node]" = field(default_factory=dict)
    odds: float = 1.0
    """That it is accepted, if its parent is."""
    kind: int = 0
    choices: Sequence[Pick] | None = None
    """The drafter network's best next tokens, once it has been asked."""
    is_forced: bool = False
    """The grammar was found to allow only one token after it."""
    text: str = ""
    match: Match = NO_MATCH
    """Of `text`, the sequence up to here. Both are empty until lookup has been asked."""

    @property
    def depth(self) -> int:
        return len(self.guesses)

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node(token, self, (*self.guesses, token))
        return self.children[token]


@dataclass
class Draft:
    """The guesses to verify, parents before children."""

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
        """A block drafter's choices at each depth, which hold whatever comes before."""
        self.fed: list[Node] = []
        """The guesses that the drafter network has read, in the order of their cache slots."""
        self.lag = 0
        """Committed tokens that the network must read before it can be asked."""
        self.waits = False
        """The network is too far behind to be asked in this round."""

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
        token = ord(node.text[node.match.sequel])
        return token if self._allows(node, token) else None

    def predicts(self, node: Node) -> bool:
        """Whether `look_up` took its token from the request's prediction."""
        return node.match.sequel < self.step.predicted

    def forced(self, node: Node) -> int | None:
        """The one token that the grammar allows after a node, if so."""
        token = self._grammar.forced(node.guesses) if self._grammar else None
        node.is_forced = token is not None
        return token

    def allowed(self, node: Node, choices: Sequence[Pick]) -> Sequence[Pick]:
        return [choice for choice in choices if self._allows(node, choice.token)]

    def processed_row(self, output: int, guesses: Guesses, columns: int) -> ProcessedRow | None:
        """What makes a drafter's row follow the target's options, if there are any."""
        if not self.processor.applies(len(guesses)):
            return None
        allowed = self._grammar.mask_after(guesses) if self._grammar else None
        return self.processor.row(output, guesses, allowed, columns)

    def _allows(self, node: Node, token: int) -> bool:
        return self._grammar is None or self._grammar.allows(node.guesses, token)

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
