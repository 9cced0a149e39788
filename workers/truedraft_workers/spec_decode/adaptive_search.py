"""`--width auto`: spends drafter passes and target rows where they should yield the most tokens.

A guess is worth the chance that it is accepted. Time is worth the tokens that it yields at the
going rate. Everything below is in those units.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from truedraft_workers.protocol.cost_model import (
    CLARITY,
    FIRST_CHOICE,
    CostModel,
    Curve,
    lookup_kind,
    network_kind,
    prediction_kind,
)
from truedraft_workers.protocol.plan import Outcome, Step
from truedraft_workers.sampling.grammar import Grammar
from truedraft_workers.sampling.sampler import Pick
from truedraft_workers.spec_decode.search import Search
from truedraft_workers.spec_decode.tree import Draft, Node, Tree

_LEAST_WORTH = 0.02
_GIVE_UP_LOSS = 0.5
"""The cost of rows rises unevenly, so the ranking goes on until it is this far below its best."""
_ROWS_AHEAD = 3
_MOST_SAVING = 0.5
"""Of an answer's time, what a good drafter saves."""
_SHARPNESS = 1.5
"""The target's argmax follows the drafter's favourite more often than its softmax says."""


class _Ranked(NamedTuple):
    worth: float
    tree: Tree
    node: Node


class _Question(NamedTuple):
    """Something to ask the drafter network."""

    gain: float
    rows: int
    tree: Tree
    node: Node


class AdaptiveSearch(Search):
    def __init__(
        self, steps: Sequence[Step], cost_model: CostModel, grammars: Sequence[Grammar | None] = ()
    ) -> None:
        super().__init__(steps, grammars)
        self.follow_prefill = cost_model.follow_prefill
        self._cost_model = cost_model
        self._odds = cost_model.odds
        self._rate = cost_model.tokens_per_second
        self._committed_rows = sum(step.end - step.target.length for step in steps)
        self._open = [tree for tree in self.trees if tree.step.width]
        self._asked = False

    def repays_reading(self, step: Step, tokens: int) -> bool:
        price = self._rate * self._draft_curve().at(tokens)
        return price < _MOST_SAVING * step.guessable or (self._cost_model.on_trial and step.decodes)

    def next_pass(self, *, runs: bool = True) -> dict[Tree, list[Node]]:
        ranking, row_price = self._rank()
        roots = [_Ranked(1 - self._attention_price(tree), tree, tree.root) for tree in self._open]
        room = {tree: tree.step.width - len(tree.fed) for tree in self._open}
        questions = []
        for worth, tree, node in roots + ranking:
            if node.choices is None and not tree.waits and room[tree] > 0:
                room[tree] -= node is not tree.root
                gain = self._gain(worth, row_price) * _left_by_lookup(node)
                questions.append(_Question(gain, 1, tree, node))
        wanted: dict[Tree, list[Node]] = {}
        for question in self._worth_asking(questions if runs else _first_steps(questions)):
            wanted.setdefault(question.tree, []).append(question.node)
        return wanted

    def block_sizes(self, longest: int) -> dict[Tree, int]:
        _, row_price = self._rank()
        questions = []
        for tree in self._open:
            size, price = min(tree.step.width, longest), row_price + self._attention_price(tree)
            chances = (self._odds[FIRST_CHOICE] ** depth for depth in range(size))
            gain = sum(max(0, self._gain(chance, price)) for chance in chances)
            questions.append(
                _Question(gain * _left_by_lookup(tree.root), size + 1, tree, tree.root)
            )
        questions.sort(key=lambda question: -question.gain)
        return {question.tree: question.rows - 1 for question in self._worth_asking(questions)}

    def next_rows(self, sizes: dict[Tree, int]) -> list[tuple[Tree, Node]]:
        """The block's pass is paid for, so any node that may lead to a row is worth asking."""
        ranking, row_price = self._rank()
        nodes = [(tree, tree.root) for tree in sizes]
        nodes += [(tree, node) for worth, tree, node in ranking if self._gain(worth, row_price) > 0]
        return [
            (tree, node)
            for tree, node in nodes
            if node.choices is None and node.depth < sizes.get(tree, 0)
        ]

    def offer(self, tree: Tree, node: Node, choices: Sequence[Pick]) -> None:
        node.choices = tree.allowed(node, choices)
        if tree.forced(node) is not None:
            return
        looked_up = tree.look_up(node)
        shares = _shares(node.choices)
        if looked_up is not None:
            shares.setdefault(looked_up, 0.0)
        for token, share in shares.items():
            self._guess(node, token, network_kind(share, node.match.length, token == looked_up))
        rivals, room = list(node.children.values()), 1.0
        if looked_up is not None and tree.predicts(node):
            predicted, kind = node.children[looked_up], prediction_kind(node.match.length)
            if self._odds[kind] > predicted.odds:
                self._guess(node, looked_up, kind)
                rivals.remove(predicted)
                room -= predicted.odds
        total = sum(child.odds for child in rivals)
        if total > room:
            for child in rivals:
                child.odds *= room / total

    def drafts(self) -> list[Draft]:
        places = {ranked.node: place for place, ranked in enumerate(self._rank()[0])}

        def chosen_children(node: Node) -> list[Node]:
            chosen = (child for child in node.children.values() if child in places)
            return sorted(chosen, key=places.__getitem__)

        return [tree.draft(chosen_children) for tree in self.trees]

    def outcomes(self, tree: Tree, tokens: Sequence[int]) -> tuple[Outcome, ...]:
        """The target's token settles every guess at its place, whether verified or not."""
        outcomes: list[Outcome] = []
        for node, token in zip(tree.path(tokens), tokens, strict=True):
            if node.is_forced:
                continue
            outcomes += [(child.kind, child.token == token) for child in node.children.values()]
            if node.choices:
                right = node.choices[0].token == token
                outcomes.append((FIRST_CHOICE, right))
                if right:
                    outcomes.append((CLARITY, node.children[token].odds))
        return tuple(outcomes)

    def _rank(self) -> tuple[list[_Ranked], float]:
        """The guesses that are worth a row, best first, and what another would have to be worth."""
        heap: list[tuple[float, int, float, Tree, Node]] = []
        pushed = 0

        def push_children(tree: Tree, node: Node, chance: float) -> None:
            nonlocal pushed
            for child in self._children(tree, node):
                worth = chance * child.odds - self._attention_price(tree)
                # The parent's row yields a final token just as well.
                if worth > _LEAST_WORTH and child.token not in tree.step.stop_ids:
                    pushed += 1
                    heapq.heappush(heap, (-worth, pushed, chance * child.odds, tree, child))

        for tree in self._open:
            push_children(tree, tree.root, 1.0)
        room = {tree: tree.step.width for tree in self._open}
        ranking: list[_Ranked] = []
        total = 0.0
        best, best_count = -self._rows_price(0), 0
        while heap:
            negated_worth, _, chance, tree, node = heapq.heappop(heap)
            if not room[tree]:
                continue
            room[tree] -= 1
            ranking.append(_Ranked(-negated_worth, tree, node))
            push_children(tree, node, chance)
            total -= negated_worth
            net = total - self._rows_price(len(ranking))
            if net > best:
                best, best_count = net, len(ranking)
            elif net < best - _GIVE_UP_LOSS:
                break
        del ranking[best_count:]
        more = self._rows_price(best_count + _ROWS_AHEAD) - self._rows_price(best_count)
        return ranking, min(more / _ROWS_AHEAD, ranking[-1].worth if ranking else 1.0)

    def _children(self, tree: Tree, node: Node) -> list[Node]:
        if (forced := tree.forced(node)) is not None:
            return [node.child(forced)]
        if node.choices is None:
            if node.depth < len(tree.block):
                self.offer(tree, node, tree.block[node.depth])
            elif not node.children and (token := tree.look_up(node)) is not None:
                kind_of = prediction_kind if tree.predicts(node) else lookup_kind
                self._guess(node, token, kind_of(node.match.length))
        return list(node.children.values())

    def _guess(self, parent: Node, token: int, kind: int) -> None:
        child = parent.child(token)
        child.kind, child.odds = kind, self._odds[kind]

    def _rows_price(self, guesses: int) -> float:
        return self._rate * self._cost_model.costs.verify.at(self._committed_rows + guesses)

    def _attention_price(self, tree: Tree) -> float:
        return self._rate * self._cost_model.costs.row_key_seconds * tree.step.end

    def _gain(self, worth: float, row_price: float) -> float:
        """From the network's choice below a node. It gets a row only if the network is sure."""
        return self._odds[FIRST_CHOICE] * (worth - row_price / max(self._odds[CLARITY], 0.01))

    def _worth_asking(self, questions: list[_Question]) -> list[_Question]:
        """The leading questions that gain most over their pass's price, or else a trial."""
        curve = self._draft_curve()
        total, rows, best, best_count = 0.0, 0, 0.0, 0
        for count, question in enumerate(questions, 1):
            total += question.gain
            rows += question.rows
            if (net := total - self._rate * curve.at(rows)) > best:
                best, best_count = net, count
        asked_before, self._asked = self._asked, True
        if best_count or asked_before or not self._cost_model.on_trial:
            return questions[:best_count]
        roots = [question for question in questions if question.node is question.tree.root]
        self.tried = bool(roots)
        return sorted(roots, key=lambda question: question.tree.lag)[:1]

    def _draft_curve(self) -> Curve:
        if self._cost_model.costs.draft is None:
            raise ValueError("the plan has no price for the drafter's passes")
        return self._cost_model.costs.draft


def _first_steps(questions: list[_Question]) -> list[_Question]:
    """The questions that wait for no other. Each gains the most a pass of any run that it opens."""
    best: dict[Node, _Question] = {}
    runs: dict[Node | None, tuple[Node, float]] = {}
    for question in questions:
        node = question.node
        first, gain = runs.get(node.parent, (node, 0.0))
        runs[node] = first, gain + question.gain
        mean = (gain + question.gain) / (1 + node.depth - first.depth)
        if node is first or mean > best[first].gain:
            best[first] = question._replace(gain=mean, node=first)
    return list(best.values())


def _left_by_lookup(node: Node) -> float:
    """The chance that the next token is not yet among the node's children."""
    return 1 - sum(child.odds for child in node.children.values())


def _shares(choices: Sequence[Pick]) -> dict[int, float]:
    """Confidences, sharpened. The tokens past the last choice count as if each were as likely."""
    if not choices:
        return {}
    weights = {token: confidence**_SHARPNESS for token, confidence in choices}
    rest = max(0.0, 1 - sum(choice.confidence for choice in choices))
    total = sum(weights.values()) + rest * choices[-1].confidence ** (_SHARPNESS - 1)
    return {token: weight / (total or 1) for token, weight in weights.items()}
