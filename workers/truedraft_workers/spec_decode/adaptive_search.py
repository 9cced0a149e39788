"""The ranks' half of `--width auto`: spends passes and rows where they should yield most tokens.

Values and costs are both in tokens. A draft token's value is the probability that it is accepted,
and time costs the tokens that it would yield at the cost model's `tokens_per_second`.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from truedraft_workers.protocol.cost_model import (
    FIRST_CHOICE,
    FIRST_CHOICE_RATE,
    CostModel,
    Curve,
    lookup_bucket,
    network_bucket,
    prediction_bucket,
)
from truedraft_workers.protocol.plan import Observation, Step
from truedraft_workers.sampling.grammar import Grammar
from truedraft_workers.sampling.sampler import Pick
from truedraft_workers.spec_decode.search import Search
from truedraft_workers.spec_decode.tree import Draft, Node, Tree

_MIN_VALUE = 0.02
_GIVE_UP_LOSS = 0.5
"""The cost of rows rises unevenly, so the ranking goes on until it is this far below its best."""
_ROWS_AHEAD = 3
_SECOND_OPINION = 12
"""A pass also tells whether a guess deserves its row. That matters more as rows cost more."""
_MAX_SAVING = 0.5
"""The fraction of an answer's time that a good drafter saves."""
_SHARPNESS = 1.5
"""The target's argmax follows the drafter's favourite more often than its softmax says."""


class _Ranked(NamedTuple):
    value: float
    tree: Tree
    node: Node


class _Expansion(NamedTuple):
    """A node that the drafter network could run on, with the expected gain and its rows."""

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
        self._rates = cost_model.acceptance_rates
        self._throughput = cost_model.tokens_per_second
        self._committed_rows = sum(step.end - step.target.length for step in steps)
        self._open = [tree for tree in self.trees if tree.step.width]
        self._has_selected = False

    def worth_catching_up(self, step: Step, tokens: int) -> bool:
        cost = self._throughput * self._draft_curve().at(tokens)
        return cost < _MAX_SAVING * step.draftable or (self._cost_model.explore and step.decodes)

    def next_pass(self, *, chains: bool = True) -> dict[Tree, list[Node]]:
        ranking, row_cost = self._rank(self._spread_rows_cost)
        roots = [_Ranked(1 - self._attention_cost(tree), tree, tree.root) for tree in self._open]
        room = {tree: tree.step.width - len(tree.fed) for tree in self._open}
        expansions = []
        for value, tree, node in roots + ranking:
            if node.choices is None and not tree.waits and room[tree] > 0:
                room[tree] -= node is not tree.root
                gain = self._gain(value, row_cost) * _doubt(node, row_cost)
                expansions.append(_Expansion(gain, 1, tree, node))
        wanted: dict[Tree, list[Node]] = {}
        for expansion in self._worth_expanding(expansions if chains else _first_steps(expansions)):
            wanted.setdefault(expansion.tree, []).append(expansion.node)
        return wanted

    def block_sizes(self, longest: int) -> dict[Tree, int]:
        _, row_cost = self._rank(self._spread_rows_cost)
        expansions = []
        for tree in self._open:
            size, cost = min(tree.step.width, longest), row_cost + self._attention_cost(tree)
            chances = (self._rates[FIRST_CHOICE] ** depth for depth in range(size))
            gain = sum(max(0, self._gain(chance, cost)) for chance in chances)
            expansions.append(_Expansion(gain * _doubt(tree.root), size + 1, tree, tree.root))
        expansions.sort(key=lambda expansion: -expansion.gain)
        return {each.tree: each.rows - 1 for each in self._worth_expanding(expansions)}

    def next_rows(self, sizes: dict[Tree, int]) -> list[tuple[Tree, Node]]:
        """The block's pass is already paid for, so any node with a gain is expanded."""
        ranking, row_cost = self._rank(self._spread_rows_cost)
        nodes = [(tree, tree.root) for tree in sizes]
        nodes += [(tree, node) for value, tree, node in ranking if self._gain(value, row_cost) > 0]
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
        confidences = _sharpened(node.choices)
        if looked_up is not None:
            confidences.setdefault(looked_up, 0.0)
        for token, confidence in confidences.items():
            bucket = network_bucket(confidence, node.match.length, token == looked_up)
            self._add_draft(node, token, bucket)
        siblings, room = list(node.children.values()), 1.0
        if looked_up is not None and tree.predicts(node):
            predicted, bucket = node.children[looked_up], prediction_bucket(node.match.length)
            if self._rates[bucket] > predicted.acceptance_rate:
                self._add_draft(node, looked_up, bucket)
                siblings.remove(predicted)
                room -= predicted.acceptance_rate
        total = sum(child.acceptance_rate for child in siblings)
        if total > room:
            for child in siblings:
                child.acceptance_rate *= room / total

    def drafts(self) -> list[Draft]:
        ranking, _ = self._rank(self._rows_cost)
        places = {ranked.node: place for place, ranked in enumerate(ranking)}

        def chosen_children(node: Node) -> list[Node]:
            chosen = (child for child in node.children.values() if child in places)
            return sorted(chosen, key=places.__getitem__)

        return [tree.draft(chosen_children) for tree in self.trees]

    def observations(self, tree: Tree, tokens: Sequence[int]) -> tuple[Observation, ...]:
        """The target's token tests every draft at its place, whether verified or not."""
        observations: list[Observation] = []
        for node, token in zip(tree.path(tokens), tokens, strict=True):
            if node.is_forced:
                continue
            observations += [(each.bucket, each.token == token) for each in node.children.values()]
            if node.choices:
                right = node.choices[0].token == token
                observations.append((FIRST_CHOICE, right))
                if right:
                    observations.append((FIRST_CHOICE_RATE, node.children[token].acceptance_rate))
        return tuple(observations)

    def _rank(self, rows_cost: Callable[[int], float]) -> tuple[list[_Ranked], float]:
        """The drafts that are worth a row, best first, and the cost of one more row."""
        heap: list[tuple[float, int, float, Tree, Node]] = []
        pushed = 0

        def push_children(tree: Tree, node: Node, chance: float) -> None:
            nonlocal pushed
            for child in self._children(tree, node):
                reached = chance * child.acceptance_rate
                value = reached - self._attention_cost(tree)
                # A stop token needs no row, since its parent's row would sample it anyway.
                if value > _MIN_VALUE and child.token not in tree.step.stop_ids:
                    pushed += 1
                    heapq.heappush(heap, (-value, pushed, reached, tree, child))

        for tree in self._open:
            push_children(tree, tree.root, 1.0)
        room = {tree: tree.step.width for tree in self._open}
        ranking: list[_Ranked] = []
        total = 0.0
        best, best_count = -rows_cost(0), 0
        while heap:
            negated_value, _, chance, tree, node = heapq.heappop(heap)
            if not room[tree]:
                continue
            room[tree] -= 1
            ranking.append(_Ranked(-negated_value, tree, node))
            push_children(tree, node, chance)
            total -= negated_value
            net = total - rows_cost(len(ranking))
            if net > best:
                best, best_count = net, len(ranking)
            elif net < best - _GIVE_UP_LOSS:
                break
        del ranking[best_count:]
        more = rows_cost(best_count + _ROWS_AHEAD) - rows_cost(best_count)
        return ranking, min(more / _ROWS_AHEAD, ranking[-1].value if ranking else 1.0)

    def _children(self, tree: Tree, node: Node) -> list[Node]:
        if (forced := tree.forced(node)) is not None:
            return [node.child(forced)]
        if node.choices is None:
            if node.depth < len(tree.block):
                self.offer(tree, node, tree.block[node.depth])
            elif not node.children and (token := tree.look_up(node)) is not None:
                bucket_of = prediction_bucket if tree.predicts(node) else lookup_bucket
                self._add_draft(node, token, bucket_of(node.match.length))
        return list(node.children.values())

    def _add_draft(self, parent: Node, token: int, bucket: int) -> None:
        child = parent.child(token)
        child.bucket, child.acceptance_rate = bucket, self._rates[bucket]

    def _rows_cost(self, drafts: int) -> float:
        return self._throughput * self._cost_model.costs.verify.at(self._committed_rows + drafts)

    def _spread_rows_cost(self, drafts: int) -> float:
        """The cost by which trees grow, in which the rows of a usual chain all cost alike.

        Among experts the first rows are the dearest, and only the drafts below them repay them.
        """
        cost, usual = self._rows_cost(drafts), self._usual_drafts
        if drafts >= usual:
            return cost
        least = self._rows_cost(0)
        return min(cost, least + (self._rows_cost(usual) - least) * drafts / usual)

    @cached_property
    def _usual_drafts(self) -> int:
        """The rows that would pay best, if every tree got a chain of average first choices."""
        total, drafts, best, best_drafts = 0.0, 0, -self._rows_cost(0), 0
        for depth in range(1, max((tree.step.width for tree in self._open), default=0) + 1):
            if (chance := self._rates[FIRST_CHOICE] ** depth) < _MIN_VALUE:
                break
            drafts += len(self._open)
            total += chance * len(self._open)
            if (net := total - self._rows_cost(drafts)) > best:
                best, best_drafts = net, drafts
        return best_drafts

    def _attention_cost(self, tree: Tree) -> float:
        return self._throughput * self._cost_model.costs.row_key_seconds * tree.step.end

    def _gain(self, value: float, row_cost: float) -> float:
        """The expected gain of expanding a node, whose child gets a row only if it is likely."""
        return self._rates[FIRST_CHOICE] * (
            value - row_cost / max(self._rates[FIRST_CHOICE_RATE], 0.01)
        )

    def _worth_expanding(self, expansions: list[_Expansion]) -> list[_Expansion]:
        """The leading expansions that gain most over their pass's cost, or else one to explore."""
        curve = self._draft_curve()
        total, rows, best, best_count = 0.0, 0, 0.0, 0
        for count, expansion in enumerate(expansions, 1):
            total += expansion.gain
            rows += expansion.rows
            if (net := total - self._throughput * curve.at(rows)) > best:
                best, best_count = net, count
        selected_before, self._has_selected = self._has_selected, True
        if best_count or selected_before or not self._cost_model.explore:
            return expansions[:best_count]
        roots = [expansion for expansion in expansions if expansion.node is expansion.tree.root]
        self.explored = bool(roots)
        return sorted(roots, key=lambda expansion: expansion.tree.lag)[:1]

    def _draft_curve(self) -> Curve:
        if self._cost_model.costs.draft is None:
            raise ValueError("the plan has no cost for the drafter's passes")
        return self._cost_model.costs.draft


def _first_steps(expansions: list[_Expansion]) -> list[_Expansion]:
    """The expansions whose parents are expanded already, for a drafter that goes level by level.

    Each is valued at the best gain per pass of any chain of expansions that starts with it.
    """
    best: dict[Node, _Expansion] = {}
    chains: dict[Node | None, tuple[Node, float]] = {}
    for expansion in expansions:
        node = expansion.node
        first, gain = chains.get(node.parent, (node, 0.0))
        chains[node] = first, gain + expansion.gain
        mean = (gain + expansion.gain) / (1 + node.depth - first.depth)
        if node is first or mean > best[first].gain:
            best[first] = expansion._replace(gain=mean, node=first)
    return list(best.values())


def _doubt(node: Node, row_cost: float = 0.0) -> float:
    """The chance that the next token is not yet among the node's children, or more if rows cost."""
    covered = sum(child.acceptance_rate for child in node.children.values())
    return 1 - math.pow(covered, 1 + _SECOND_OPINION * max(0.0, row_cost))


def _sharpened(choices: Sequence[Pick]) -> dict[int, float]:
    """Sharpens confidences. Tokens past the last choice count as if each were as likely as it."""
    if not choices:
        return {}
    weights = {token: confidence**_SHARPNESS for token, confidence in choices}
    rest = max(0.0, 1 - sum(choice.confidence for choice in choices))
    total = sum(weights.values()) + rest * choices[-1].confidence ** (_SHARPNESS - 1)
    return {token: weight / (total or 1) for token, weight in weights.items()}
