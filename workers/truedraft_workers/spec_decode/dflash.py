"""Drafts a whole block in one pass of a DFlash network.

Its KV cache holds only committed context. A block's keys and values land beyond the valid length,
where the next context overwrites them, so nothing is ever rolled back.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from truedraft_workers.config.kv_cache import DRAFT
from truedraft_workers.layers.batch import Batch, Feed, dummy_feed
from truedraft_workers.layers.kv_cache import KvCache
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Count, LogitsParams, LogitsTable, Rows
from truedraft_workers.protocol.plan import NO_TOKEN
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.sampling.logits_processor import ProcessedRow, WholeRows
from truedraft_workers.sampling.sampler import Pick, Sampler
from truedraft_workers.spec_decode.dflash_model import DFlash
from truedraft_workers.spec_decode.drafter import apply_logits_processors, state_of
from truedraft_workers.spec_decode.search import Search
from truedraft_workers.spec_decode.tree import Node, Tree
from truedraft_workers.spec_decode.verify import Verification

_ROWS_AT_ONCE = 32


class _RowInput(NamedTuple):
    output: int
    """The row's index among the outputs of the block's pass."""
    previous: int
    sampling: SamplingParams = SamplingParams()
    position: int = 0
    processed: ProcessedRow | None = None
    """The request's logits processors at this place, if it has any."""


class _BlockDrafter:
    def __init__(self, ops: Ops, model: DFlash, tapped: Rows, limits: Limits) -> None:
        """`tapped` is where the target's pass leaves the states that the model asks for."""
        self.model = model
        self.cache = KvCache(ops, model.stack, limits)
        self._batch = batch = Batch(limits)
        self._kept_rows = torch.zeros(limits.rows, dtype=torch.int32)
        with ops.record() as self._add_context:
            kept = ops.scratch("kept", batch.rows, tapped.width)
            ops.select_rows(tapped, self._kept_rows, kept)
            model.add_context(ops, kept, batch, self.cache)

    def absorb(self, trees: Sequence[Tree], verifications: Sequence[Verification]) -> list[int]:
        feed, kept_rows, lengths = Feed(), [], []
        for tree, verified in zip(trees, verifications, strict=True):
            step, state = tree.step, state_of(tree.step)
            if state.length != step.target.length:
                raise ValueError("a DFlash drafter's context must be as long as the target's")
            feed.add_sequence(state.pages, state.length, [NO_TOKEN] * len(verified.kept_rows))
            kept_rows += verified.kept_rows
            lengths.append(state.length + len(verified.kept_rows))
        self._batch.load(feed)
        self._kept_rows.numpy()[: len(kept_rows)] = kept_rows
        self._add_context.run()
        return lengths

    def pool_arrays(self) -> dict[str, list[Any]]:
        return {DRAFT: self.cache.pages}

    def _blocks(self, sizes: dict[Tree, int]) -> tuple[Feed, dict[Tree, list[int]]]:
        """The rows for blocks of these sizes, and each tree's outputs by depth."""
        feed, outputs = Feed(), {}
        for tree, size in sizes.items():
            masks = size - 1 if self.model.dflash.sample_from_anchor else size
            step, block = tree.step, [tree.root.token] + [self.model.mask_token] * masks
            rows = feed.add_sequence(state_of(step).pages, step.end - 1, block, causal=False)
            outputs[tree] = [
                feed.add_output(row, tree.processor.first_sampling(depth), step.end + depth)
                for depth, row in enumerate(rows[-size:])
            ]
        return feed, outputs


class DFlashDrafter(_BlockDrafter):
    """Plain DFlash, in which a row's choices do not depend on the token before it."""

    def __init__(self, ops: Ops, model: DFlash, tapped: Rows, limits: Limits) -> None:
        super().__init__(ops, model, tapped, limits)
        batch, head = self._batch, model.lm_head
        with ops.record() as program:
            logits, _ = model.forward(ops, batch, self.cache)
            self.logits = model.under_target_ids(ops, logits)
            self._sampler = Sampler(ops, program, self.logits, head.own)
        self._whole_rows = WholeRows(ops, self.logits, head.shards)

    def propose(self, search: Search) -> None:
        feed, outputs = self._blocks(search.block_sizes(self.model.dflash.most_drafts))
        if feed.tokens:
            with search.timed_pass(feed.computed_rows):
                choices = self._choices(feed)
                self._process_logits(outputs, choices)
            for tree, own in outputs.items():
                tree.block = [choices[output] for output in own]

    def _process_logits(self, outputs: dict[Tree, list[int]], choices: list[list[Pick]]) -> None:
        """Logits processors need the tokens before a row, so the first choices stand in."""
        processed = [tree for tree in outputs if tree.processor.applies(0)]
        chains: dict[Tree, tuple[int, ...]] = dict.fromkeys(processed, ())
        while chains:
            places = [(outputs[tree][len(chain)], tree, chain) for tree, chain in chains.items()]
            apply_logits_processors(self._whole_rows, choices, places)
            chains = {}
            for output, tree, chain in places:
                # A reduced vocabulary may lack the one token that a grammar allows.
                best = choices[output]
                token = best[0].token if best else tree.forced(Node(NO_TOKEN, drafts=chain))
                if token is not None and output != outputs[tree][-1]:
                    chains[tree] = (*chain, token)

    def run_dummy_pass(self, rows: int) -> None:
        self._choices(dummy_feed(rows))

    def _choices(self, feed: Feed) -> list[list[Pick]]:
        self._batch.load(feed)
        return self._sampler.run(feed.samplings)


class RowByRowDrafter(_BlockDrafter):
    """DSpark and DFlash2. After the pass, small heads finish a row for each node that needs it."""

    def __init__(self, ops: Ops, model: DFlash, tapped: Rows, limits: Limits) -> None:
        super().__init__(ops, model, tapped, limits)
        with ops.record() as self._fill_blocks:
            logits, states = model.forward(ops, self._batch, self.cache)
        self.rows = _RowFinisher(ops, model, logits, states)

    def propose(self, search: Search) -> None:
        sizes = search.block_sizes(self.model.dflash.most_drafts)
        feed, outputs = self._blocks(sizes)
        if not feed.tokens:
            return
        with search.timed_pass(feed.computed_rows):
            self._batch.load(feed)
            self._fill_blocks.run()
            while nodes := search.next_rows(sizes):
                inputs = [
                    self._row_input(tree, node, outputs[tree][node.depth]) for tree, node in nodes
                ]
                for (tree, node), best in zip(nodes, self.rows.choices(inputs), strict=True):
                    search.offer(tree, node, best)

    def run_dummy_pass(self, rows: int) -> None:
        self._batch.load(dummy_feed(rows))
        self._fill_blocks.run()
        for output in range(min(rows - 1, self.model.dflash.most_drafts)):
            self.rows.choices([_RowInput(output, 0)])

    def _row_input(self, tree: Tree, node: Node, output: int) -> _RowInput:
        sampling = tree.processor.first_sampling(node.depth)
        processed = tree.processed_row(output, node.drafts, self.rows.logits.width)
        return _RowInput(output, node.token, sampling, tree.step.end + node.depth, processed)


class _RowFinisher:
    """Finishes rows of the last block, each given the token before it. All ranks run it alike."""

    def __init__(self, ops: Ops, model: DFlash, logits: Rows, states: Rows) -> None:
        """`logits` and `states` are where the block's pass leaves its outputs."""
        self._count = count = Count(_ROWS_AT_ONCE)
        self._memory = ops.memory
        outputs, previous = torch.zeros(2, _ROWS_AT_ONCE, dtype=torch.int32)
        self._top_k = model.dflash.selector.top_k if model.dflash.selector else 0
        self._candidates = LogitsTable(_ROWS_AT_ONCE)
        with ops.record() as program:
            own = model.stored_head.own
            row, state = ops.allocate(count, logits.width), ops.allocate(count, states.width)
            ops.select_rows(logits.columns(own), outputs, row.columns(own))
            ops.select_rows(states, outputs, state)
            self.logits, self.shards, self._acceptance = model.finish_rows(
                ops, row, state, previous, self._candidates
            )
            self._sampler = Sampler(ops, program, self.logits, self.shards[ops.comm.index])
        self._whole_rows = WholeRows(ops, self.logits, self.shards)
        self._outputs, self._previous = outputs.numpy(), previous.numpy()

    def choices(self, inputs: Sequence[_RowInput]) -> list[list[Pick]]:
        choices = []
        for first in range(0, len(inputs), _ROWS_AT_ONCE):
            choices += self._finish_chunk(inputs[first : first + _ROWS_AT_ONCE])
        return choices

    def _finish_chunk(self, inputs: Sequence[_RowInput]) -> list[list[Pick]]:
        for index, row_input in enumerate(inputs):
            self._outputs[index], self._previous[index] = row_input.output, row_input.previous
            if self._top_k:
                self._limit_candidates(index, row_input.processed)
        self._count.set(len(inputs))
        choices = self._sampler.run([(each.sampling, each.position) for each in inputs])
        processed = [
            row_input.processed._replace(output=index)
            for index, row_input in enumerate(inputs)
            if row_input.processed and choices[index]
        ]
        for row, best in zip(processed, self._whole_rows.choices(processed), strict=True):
            choices[row.output] = best
        if self._acceptance is None:
            return choices
        logits = self._memory.fetch(self._memory.array(self._acceptance.used())).flatten().tolist()
        return [_with_confidence(*pair) for pair in zip(choices, logits, strict=True)]

    def _limit_candidates(self, index: int, processed: ProcessedRow | None) -> None:
        """Picks candidates after the logits processors, or a grammar might forbid them all."""
        params = processed.params if processed else LogitsParams()
        self._candidates[index] = params.with_only_top_k(self._top_k)


def _with_confidence(choices: list[Pick], logit: float) -> list[Pick]:
    """The first choice gets the head's confidence, and all other tokens share what is left."""
    if not choices or math.isnan(logit):
        return choices
    first, *others = choices
    accepted = (1 + math.tanh(logit / 2)) / 2
    rest = max(1 - first.confidence, sum(other.confidence for other in others)) or 1
    rescaled = [Pick(token, (1 - accepted) * confidence / rest) for token, confidence in others]
    return [Pick(first.token, accepted), *rescaled]
