"""Every row that a block drafter computes while it decodes, to compare with an oracle's."""

import math
from typing import NamedTuple

import torch

from tests.support.decoding import LIMITS, Job, decode, random_prompt
from tests.support.drafts import decode_trees
from tests.support.logits import error_over_range
from tests.support.ranks import LocalRanks
from truedraft_workers.protocol.sampling_params import SamplingParams

# The noise that they share makes a random drafter agree with its target now and then.
JOB = Job(random_prompt(21, 0), 26, SamplingParams(8.0, 0))
WIDTH = 4


class Row(NamedTuple):
    """One that the drafter computed, with what it chose there."""

    committed: tuple
    path: tuple
    drafts: int
    logits: torch.Tensor
    choices: list


def watch_rows(rank, seen):
    """Keeps the rank's columns of every row, and its choices, by the place that it is for."""
    drafter, index = rank.drafter, rank.target.ops.comm.index

    def keep(tree, path, logits, own, choices):
        seen[tree.step.end, path] = logits[own.start : own.stop].clone(), choices

    def propose(search):
        if finisher := getattr(drafter, "rows", None):
            next_rows, offer, asked = search.next_rows, search.offer, []

            def next_and_keep(sizes):
                asked[:] = next_rows(sizes)
                return list(asked)

            def offer_and_keep(tree, node, choices):
                logits = finisher.logits.tensor[asked.index((tree, node))]
                keep(tree, node.drafts, logits, finisher.shards[index], choices)
                offer(tree, node, choices)

            search.next_rows, search.offer = next_and_keep, offer_and_keep
        type(drafter).propose(drafter, search)
        (tree,) = search.trees
        for depth, choices in enumerate(tree.block):
            keep(
                tree, (0,) * depth, drafter.logits.tensor[depth], drafter.model.lm_head.own, choices
            )

    drafter.propose = propose


def drafted(target, draft, job=JOB, tp=1, width=WIDTH, spec=(), same_as=None, **options):
    """The rounds of a job, and every `Row` in them. `same_as` has its tokens and digests."""
    with LocalRanks(target, draft, LIMITS, tp, **dict(spec or {"dtype": "float32"})) as ranks:
        if same_as:
            assert decode(ranks, [job], width=width) == [same_as]
        shards = [{} for _ in ranks.ranks]
        for rank, seen in zip(ranks.ranks, shards, strict=True):
            watch_rows(rank, seen)
        rounds = decode_trees(ranks, [job], width=width, chunk=11, **options)
    by_end, rows = {round_.tree.step.end: round_ for round_ in rounds}, []
    for end, path in shards[0]:
        logits, choices = zip(*(seen[end, path] for seen in shards), strict=True)
        assert all(each == choices[0] for each in choices), "the ranks chose differently"
        drafts = min(by_end[end].tree.step.width, draft.most_drafts)
        rows.append(Row(by_end[end].committed, path, drafts, torch.cat(logits), choices[0]))
    return rounds, rows


def errors(oracle, rows):
    """A constant in a row changes no choice, and one oracle does not give it."""
    for row in rows:
        expected, _ = oracle.expected(*row[:3])
        kept = expected.isfinite()
        if not torch.equal(row.logits == -math.inf, ~kept):
            yield math.inf
        else:
            ours, theirs = row.logits[None, kept], expected[None, kept]
            yield error_over_range(ours - ours.mean(), theirs - theirs.mean())
