"""Drafts a whole block in one pass of a DFlash network.

Its cache holds only committed context. A block's keys and values land beyond the valid length,
where the next context overwrites them, so nothing is ever rolled back.

Finishes rows of the last block for DSpark and DFlash2, each given the token before it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from truedraft_workers.layers.batch import Batch, Feed, rehearsal
from truedraft_workers.layers.kv_cache import KvCache
from truedraft_workers.ops.interface import Ops
from truedraft_workers.ops.operands import Count, LogitsParams, LogitsTable, Rows
from truedraft_workers.protocol.plan import NO_TOKEN
from truedraft_workers.protocol.rank_config import Limits
from truedraft_workers.sampling.grammar import Guesses
from truedraft_workers.sampling.logits_processor import ProcessedRow, WholeRows
from truedraft_workers.sampling.sampler import Pick, Sampler, noise_key
from truedraft_workers.spec_decode.dflash_model import DFlash
from truedraft_workers.spec_decode.drafter import Drafter, reshape, state_of
from truedraft_workers.spec_decode.search import Search
from truedraft_workers.spec_decode.tree import Node, Tree
from truedraft_workers.spec_decode.verify import Verdict

_ROWS_AT_ONCE = 32


class Question(NamedTuple):
    output: int
    """Of the block's pass."""
    previous: int
    temperature: float = 0.0
    noise_key: int = 0
    shaped: ProcessedRow | None = None
    """The request's options at this place, if it has any."""


class RowFinisher:
    """All ranks must ask the same questions."""

    def __init__(self, ops: Ops, model: DFlash, logits: Rows, states: Rows) -> None:
        """`logits` and `states` are where the block's pass leaves its outputs."""
        self._count = count = Count(_ROWS_AT_ONCE)
        self._memory = ops.memory
        outputs, previous = torch.zeros(2, _ROWS_AT_ONCE, dtype=torch.int32)
        temperature = torch.zeros(_ROWS_AT_ONCE, dtype=torch.float32)
        noise_key = torch.zeros(_ROWS_AT_ONCE, dtype=torch.uint64)
        self._top_k = model.dflash.selector.top_k if model.dflash.selector else 0
        self._candidates = LogitsTable(_ROWS_AT_ONCE)
        with ops.record() as self._finish:
            own = model.stored_head.own
            row, state = ops.allocate(count, logits.width), ops.allocate(count, states.width)
            ops.select_rows(logits.columns(own), outputs, row.columns(own))
            ops.select_rows(states, outputs, state)
            self.logits, self.shards, self._acceptance = model.finish_rows(
                ops, row, state, previous, self._candidates
            )
            own = self.shards[ops.comm.index]
            self._sampler = Sampler(ops, self.logits, own, temperature, noise_key)
        self._whole = WholeRows(ops, self.logits, self.shards)
        self._outputs, self._previous = outputs.numpy(), previous.numpy()
        self._temperature, self._noise_key = temperature.numpy(), noise_key.numpy()

    def choices(self, questions: Sequence[Question]) -> list[list[Pick]]:
        choices = []
        for first in range(0, len(questions), _ROWS_AT_ONCE):
            choices += self._answer(questions[first : first + _ROWS_AT_ONCE])
        return choices

    def _answer(self, questions: Sequence[Question]) -> list[list[Pick]]:
        for index, question in enumerate(questions):
            self._outputs[index], self._previous[index] = question.output, question.previous
            self._temperature[index] = question.temperature
            self._noise_key[index] = question.noise_key
            if self._top_k:
                self._limit_candidates(index, question.shaped)
        self._count.set(len(questions))
        self._finish.run()
        choices = self._sampler.choices()
        shaped = [
            question.shaped._replace(output=index)
            for index, question in enumerate(questions)
            if question.shaped and choices[index]
        ]
        for row, best in zip(shaped, self._whole.choices(shaped), strict=True):
            choices[row.output] = best
        if self._acceptance is None:
            return choices
        logits = self._memory.fetch(self._memory.array(self._acceptance.used())).flatten().tolist()
        return [_with_odds(*pair) for pair in zip(choices, logits, strict=True)]

    def _limit_candidates(self, index: int, shaped: ProcessedRow | None) -> None:
        """They are the best under the request's options, or a grammar might forbid them all."""
        params = shaped.params if shaped else LogitsParams()
        self._candidates[index] = params.with_only_top_k(self._top_k)


def _with_odds(choices: list[Pick], logit: float) -> list[Pick]:
    """The first choice gets the head's confidence, and all other tokens share what is left."""
    if not choices or math.isnan(logit):
        return choices
    first, *others = choices
    accepted = (1 + math.tanh(logit / 2)) / 2
    rest = max(1 - first.confidence, sum(other.confidence for other in others)) or 1
    shares = [Pick(token, (1 - accepted) * confidence / rest) for token, confidence in others]
    return [Pick(first.token, accepted), *shares]


def block_drafter(ops: Ops, model: DFlash, tapped: Rows, limits: Limits) -> Drafter:
    """`tapped` is where the target's pass leaves the states that the model asks for."""
    kind = RowByRowDrafter if model.has_row_heads else DFlashDrafter
    return kind(ops, model, tapped, limits)


class _BlockDrafter:
    def __init__(self, ops: Ops, model: DFlash, tapped: Rows, limits: Limits) -> None:
        self.model = model
        self.cache = KvCache(ops, model.stack, limits)
        self._batch = batch = Batch(limits)
        self._kept_rows = torch.zeros(limits.rows, dtype=torch.int32)
        with ops.record() as self._add_context:
            kept = ops.scratch("kept", batch.rows, tapped.width)
            ops.select_rows(tapped, self._kept_rows, kept)
            model.add_context(ops, kept, batch, self.cache)

    def absorb(self, trees: Sequence[Tree], verdicts: Sequence[Verdict]) -> list[int]:
        feed, kept_rows, lengths = Feed(), [], []
        for tree, verdict in zip(trees, verdicts, strict=True):
            step, state = tree.step, state_of(tree.step)
            if state.length != step.target.length:
                raise ValueError("a DFlash drafter's context must be as long as the target's")
            feed.add_sequence(state.pages, state.length, [NO_TOKEN] * len(verdict.kept_rows))
            kept_rows += verdict.kept_rows
            lengths.append(state.length + len(verdict.kept_rows))
        self._batch.load(feed)
        self._kept_rows.numpy()[: len(kept_rows)] = kept_rows
        self._add_context.run()
        return lengths

    def _blocks(self, sizes: dict[Tree, int]) -> tuple[Feed, dict[Tree, list[int]]]:
        """The rows that give so many guesses, and each tree's outputs by depth."""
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
    """A row's choices hold whatever comes before it."""

    def __init__(self, ops: Ops, model: DFlash, tapped: Rows, limits: Limits) -> None:
        super().__init__(ops, model, tapped, limits)
        batch, head = self._batch, model.lm_head
        with ops.record() as self._fill_blocks:
            logits, _ = model.forward(ops, batch, self.cache)
            self.logits = model.under_target_ids(ops, logits)
            self._sampler = Sampler(ops, self.logits, head.own, batch.temperature, batch.noise_key)
        self._whole = WholeRows(ops, self.logits, head.shards)

    def propose(self, search: Search) -> None:
        feed, outputs = self._blocks(search.block_sizes(self.model.dflash.most_drafts))
        if feed.tokens:
            with search.timed_pass(feed.computed_rows):
                choices = self._choices(feed)
                self._follow_options(outputs, choices)
            for tree, own in outputs.items():
                tree.block = [choices[output] for output in own]

    def _follow_options(self, outputs: dict[Tree, list[int]], choices: list[list[Pick]]) -> None:
        """A row's options depend on the tokens before it, for which the first choices stand."""
        chains: dict[Tree, Guesses] = {tree: () for tree in outputs if tree.processor.applies(0)}
        while chains:
            places = [(outputs[tree][len(chain)], tree, chain) for tree, chain in chains.items()]
            reshape(self._whole, choices, places)
            chains = {}
            for output, tree, chain in places:
                # A reduced vocabulary may lack the one token that a grammar allows.
                best = choices[output]
                token = best[0].token if best else tree.forced(Node(NO_TOKEN, guesses=chain))
                if token is not None and output != outputs[tree][-1]:
                    chains[tree] = (*chain, token)

    def time_passes(self, rows: int) -> None:
        self._choices(rehearsal(rows))

    def _choices(self, feed: Feed) -> list[list[Pick]]:
        self._batch.load(feed)
        self._fill_blocks.run()
        return self._sampler.choices()


class RowByRowDrafter(_BlockDrafter):
    """DSpark and DFlash2. After the pass, small heads finish a row for each node that needs it."""

    def __init__(self, ops: Ops, model: DFlash, tapped: Rows, limits: Limits) -> None:
        super().__init__(ops, model, tapped, limits)
        with ops.record() as self._fill_blocks:
            logits, states = model.forward(ops, self._batch, self.cache)
        self.rows = RowFinisher(ops, model, logits, states)

    def propose(self, search: Search) -> None:
        sizes = search.block_sizes(self.model.dflash.most_drafts)
        feed, outputs = self._blocks(sizes)
        if not feed.tokens:
            return
        with search.timed_pass(feed.computed_rows):
            self._batch.load(feed)
            self._fill_blocks.run()
            while asked := search.next_rows(sizes):
                questions = [
                    self._question(tree, node, outputs[tree][node.depth]) for tree, node in asked
                ]
                for (tree, node), best in zip(asked, self.rows.choices(questions), strict=True):
                    search.offer(tree, node, best)

    def time_passes(self, rows: int) -> None:
        self._batch.load(rehearsal(rows))
        self._fill_blocks.run()
        for output in range(min(rows - 1, self.model.dflash.most_drafts)):
            self.rows.choices([Question(output, 0)])

    def _question(self, tree: Tree, node: Node, output: int) -> Question:
        sampling = tree.processor.first_sampling(node.depth)
        key = noise_key(sampling, tree.step.end + node.depth) if sampling.temperature else 0
        shaped = tree.processed_row(output, node.guesses, self.rows.logits.width)
        return Question(output, node.token, sampling.temperature, key, shaped)
