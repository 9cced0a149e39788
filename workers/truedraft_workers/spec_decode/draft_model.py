"""Drafts with a cheaper model that has the target's tokenizer, one tree level for each pass."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from truedraft_workers.config.kv_cache import DRAFT, DRAFT_RECURRENT
from truedraft_workers.executor.model_runner import ModelRunner
from truedraft_workers.layers.batch import Feed, dummy_feed
from truedraft_workers.protocol.plan import CATCH_UP_TOKENS, CacheState, Step
from truedraft_workers.spec_decode.draft_states import DraftStates
from truedraft_workers.spec_decode.drafter import add_nodes, expand_nodes, state_of
from truedraft_workers.spec_decode.search import Search
from truedraft_workers.spec_decode.tree import Node, Tree
from truedraft_workers.spec_decode.verify import Verification

_USUAL_LAG = 2
"""After a round whose drafts were all accepted, a draft model is this many tokens behind."""


class ModelDrafter:
    """Its KV cache falls behind while it is not drafting, and catches up when it is needed."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self._states = DraftStates(runner) if runner.model.stack.is_recurrent else None

    def propose(self, search: Search) -> None:
        feed, self._spare_rows = Feed(), CATCH_UP_TOKENS
        if self._states:
            self._states.start_round(search.trees)
        for tree in search.trees:
            step = tree.step
            tree.lag = step.end - self._state(step).length
            if step.decodes:
                tree.waits = tree.lag > _USUAL_LAG and not search.worth_catching_up(step, tree.lag)
            elif search.follow_prefill:
                self._follow_prefill(search, feed, tree)
        while (wanted := search.next_pass()) or feed.tokens:
            asked = [
                (tree, node) for tree in wanted for node in self._add_rows(feed, tree, wanted[tree])
            ]
            expand_nodes(search, feed, asked, self.runner.choices, self.runner.whole_rows)
            feed = Feed()

    def absorb(self, trees: Sequence[Tree], verifications: Sequence[Verification]) -> list[int]:
        lengths = []
        for tree, verified in zip(trees, verifications, strict=True):
            end, state, path = tree.step.end, self._state(tree.step), tree.path(verified.tokens)
            read = takewhile(tree.fed.__contains__, path[1:])
            slots = [end + tree.fed.index(node) for node in read]
            self.runner.cache.keep(state, end, slots)
            if self._states and state.recurrence and tree.step.decodes and not tree.lag:
                lengths.append(self._states.keep(tree, state.recurrence, path))
            else:
                lengths.append(end - tree.lag + len(slots))
        return lengths

    def run_dummy_pass(self, rows: int) -> None:
        self.runner.choices(dummy_feed(rows, vocab_size=self.runner.model.config.vocab_size))

    def pool_arrays(self) -> dict[str, list[Any]]:
        return {DRAFT: self.runner.cache.pages, DRAFT_RECURRENT: self.runner.cache.slots}

    def _state(self, step: Step) -> CacheState:
        return state_of(step)

    def _follow_prefill(self, search: Search, feed: Feed, tree: Tree) -> None:
        """Prefills along with the target, unless a cache hit has put that too far ahead."""
        step = tree.step
        behind = step.target.length - self._state(step).length
        if behind <= self._spare_rows and search.worth_catching_up(step, step.end):
            self._spare_rows -= max(0, behind)
            self._read_committed(feed, tree, tree.lag)

    def _add_rows(self, feed: Feed, tree: Tree, nodes: list[Node]) -> list[Node]:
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
        rows = add_nodes(feed, tree, root, nodes)
        if self._states:
            self._states.redirect(feed, tree, rows, nodes)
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

    def absorb(self, trees: Sequence[Tree], verifications: Sequence[Verification]) -> list[int]:
        return [0] * len(trees)

    def pool_arrays(self) -> dict[str, list[Any]]:
        return {}

    def _state(self, step: Step) -> CacheState:
        return step.target
