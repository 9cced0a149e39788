"""A cheaper model with the target's tokenizer. Each pass takes its trees one level further."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from truedraft_workers.executor.model_runner import ModelRunner
from truedraft_workers.layers.batch import Feed, rehearsal
from truedraft_workers.protocol.plan import CATCH_UP_TOKENS, State, Step
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.spec_decode.drafter import add_questions, answer, state_of
from truedraft_workers.spec_decode.search import Search
from truedraft_workers.spec_decode.tree import Node, Tree
from truedraft_workers.spec_decode.verify import Verdict

_USUAL_LAG = 2
"""After a round whose guesses were all right, a drafter is this many tokens behind."""


def with_room_to_catch_up(limits: Limits) -> Limits:
    extra = CATCH_UP_TOKENS + limits.sequences
    return replace(limits, prefill_tokens=limits.prefill_tokens + extra)


class ModelDrafter:
    """Its cache falls behind while it is not asked, and catches up when it is."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner

    def propose(self, search: Search) -> None:
        feed, self._spare_rows = Feed(), CATCH_UP_TOKENS
        for tree in search.trees:
            step = tree.step
            tree.lag = step.end - self._state(step).length
            if step.decodes:
                tree.waits = tree.lag > _USUAL_LAG and not search.repays_reading(step, tree.lag)
            elif search.follow_prefill:
                self._follow_prefill(search, feed, tree)
        while (wanted := search.next_pass()) or feed.tokens:
            asked = [
                (tree, node) for tree in wanted for node in self._ask(feed, tree, wanted[tree])
            ]
            answer(search, feed, asked, self.runner.choices, self.runner.whole)
            feed = Feed()

    def absorb(self, trees: Sequence[Tree], verdicts: Sequence[Verdict]) -> list[int]:
        lengths = []
        for tree, verdict in zip(trees, verdicts, strict=True):
            end = tree.step.end
            read = takewhile(tree.fed.__contains__, tree.path(verdict.tokens)[1:])
            slots = [end + tree.fed.index(node) for node in read]
            self.runner.cache.keep(self._state(tree.step), end, slots)
            lengths.append(end - tree.lag + len(slots))
        return lengths

    def time_passes(self, rows: int) -> None:
        self.runner.choices(rehearsal(rows, vocab_size=self.runner.model.config.vocab_size))

    def _state(self, step: Step) -> State:
        return state_of(step)

    def _follow_prefill(self, search: Search, feed: Feed, tree: Tree) -> None:
        """The prefix cache may have given the target a small head start."""
        step = tree.step
        behind = step.target.length - self._state(step).length
        if behind <= self._spare_rows and search.repays_reading(step, step.end):
            self._spare_rows -= max(0, behind)
            self._read_committed(feed, tree, tree.lag)

    def _ask(self, feed: Feed, tree: Tree, nodes: list[Node]) -> list[Node]:
        """Adds rows for the nodes, below those of earlier passes. Returns the nodes that fit."""
        step = tree.step
        if tree.lag:
            count = min(tree.lag, _USUAL_LAG + self._spare_rows)
            self._spare_rows -= max(0, count - _USUAL_LAG)
            root = self._read_committed(feed, tree, count)
            if tree.lag:
                tree.waits = True
                return []
        else:
            (root,) = feed.resume(self._state(step), step.end - 1, [tree.root.token])
            feed.mark_cached(root)
        add_questions(feed, tree, root, nodes)
        return nodes

    def _read_committed(self, feed: Feed, tree: Tree, count: int) -> int:
        """Adds the next tokens that the cache lacks, and returns the last one's row."""
        step, start = tree.step, tree.step.end - tree.lag
        tree.lag -= count
        tokens = step.tokens_from(start)[:count]
        return feed.resume(self._state(step), start, tokens)[-1]


class SelfDrafter(ModelDrafter):
    """A coarser copy of the target, which reads the target's own cache and so never lags.

    It writes only to slots that the target's pass writes afterwards, or that stay invalid.
    """

    def propose(self, search: Search) -> None:
        search.follow_prefill = False
        super().propose(search)

    def absorb(self, trees: Sequence[Tree], verdicts: Sequence[Verdict]) -> list[int]:
        return [0] * len(trees)

    def _state(self, step: Step) -> State:
        return step.target
