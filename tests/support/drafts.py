"""Records what a checkpoint's drafter proposes, round by round."""

from collections import Counter
from dataclasses import dataclass

import torch

from tests.support.decoding import decode
from truedraft_workers.spec_decode.tree import Draft, Tree


@dataclass(frozen=True)
class Round:
    committed: tuple
    """The sequence before the round, ending with the anchor."""
    draft: Draft
    confidences: list
    accepted: int
    logits: torch.Tensor
    """Of the drafter's last pass: a DFlash block's rows, or a model's last draft."""


def decode_rounds(ranks, job, **options):
    """Decodes one job. Returns its `Decoded`, and a `Round` for each round with drafts."""
    proposals, rounds, committed = {}, [], list(job.prompt)

    def watch(rank):
        propose = rank.drafter.propose

        def propose_and_keep(search):
            propose(search)
            (draft,), (tree,) = search.drafts(), search.trees
            picks = [node.choices[0] for node in tree.path([*draft.tokens, 0])[:-1]]
            logits = _own_draft_logits(rank, draft) if draft.tokens else None
            proposals[rank] = draft, [pick.confidence for pick in picks], logits

        rank.drafter.propose = propose_and_keep

    def keep(steps, results):
        drafts, confidences, shards = zip(*(proposals[rank] for rank in ranks.ranks), strict=True)
        assert all(draft == drafts[0] for draft in drafts), "the ranks drafted differently"
        tokens = results[0].tokens
        if drafts[0].tokens:
            rounds.append(
                Round(
                    tuple(committed),
                    drafts[0],
                    confidences[0],
                    len(tokens) - 1,
                    torch.cat(shards, 1),
                )
            )
        committed.extend(tokens)

    ranks.each(watch)
    try:
        (output,) = decode(ranks, [job], after_round=keep, **options)
    finally:
        ranks.each(lambda rank: delattr(rank.drafter, "propose"))
    return output, rounds


@dataclass(frozen=True)
class Searched:
    committed: tuple
    tree: Tree
    tokens: tuple
    """What the target made of the tree."""


def decode_trees(ranks, jobs, **options):
    """Decodes jobs whose seeds count from 0. Returns a `Searched` for each step with a width."""
    rank, trees, results = ranks.ranks[0], [], []
    propose = rank.drafter.propose

    def propose_and_keep(search):
        propose(search)
        trees.extend(search.trees)

    rank.drafter.propose = propose_and_keep
    try:
        outputs = decode(ranks, jobs, after_round=lambda _, new: results.extend(new), **options)
    finally:
        del rank.drafter.propose
    sequences = [(*job.prompt, *output.tokens) for job, output in zip(jobs, outputs, strict=True)]
    return [
        Searched(sequences[tree.step.sampling.seed][: tree.step.end], tree, result.tokens)
        for tree, result in zip(trees, results, strict=True)
        if tree.step.width
    ]


@dataclass(frozen=True)
class Asked:
    """A node that an MTP or EAGLE-3 drafter was asked about."""

    committed: tuple
    path: tuple
    choices: list
    logits: torch.Tensor


def decode_questions(ranks, jobs, **options):
    """Like `decode_trees`, and also returns an `Asked` for every output of every drafter pass."""
    shards = {rank: {} for rank in ranks.ranks}

    def watch(rank):
        drafter, own = rank.drafter, rank.drafter.network.lm_head.own

        def propose_and_keep(search):
            offer, outputs = search.offer, Counter()

            def offer_and_keep(tree, node, choices):
                row = drafter.logits.tensor[outputs[len(search.passes)]]
                outputs[len(search.passes)] += 1
                place = tree.step.sampling.seed, tree.step.end, node.drafts
                shards[rank][place] = row[own.start : own.stop].clone()
                offer(tree, node, choices)

            search.offer = offer_and_keep
            type(drafter).propose(drafter, search)

        drafter.propose = propose_and_keep

    ranks.each(watch)
    try:
        rounds = decode_trees(ranks, jobs, **options)
    finally:
        ranks.each(lambda rank: vars(rank.drafter).pop("propose", None))
    asked = []
    for round_ in rounds:
        step = round_.tree.step
        for node, path in nodes_below(round_.tree.root):
            if node.choices is not None:
                parts = [each[step.sampling.seed, step.end, path] for each in shards.values()]
                asked.append(Asked(round_.committed, path, node.choices, torch.cat(parts)))
    return rounds, asked


def nodes_below(node, path=()):
    """Yields a node and its descendants, each with the drafts that lead to it."""
    yield node, path
    for token, child in node.children.items():
        yield from nodes_below(child, (*path, token))


def assert_choices_match(choices, logits):
    """Greedy choices are the likeliest tokens. Two that all but tie may come in either order."""
    tokens, confidences = zip(*choices, strict=True)
    shares = logits.softmax(0)
    assert len(set(tokens)) == 4
    for expected in (shares[list(tokens)], shares.topk(4).values):
        torch.testing.assert_close(torch.tensor(confidences), expected, rtol=1e-3, atol=0)


def _own_draft_logits(rank, draft):
    """A rank's columns, just after `propose`. No other test code looks inside a drafter."""
    if runner := getattr(rank.drafter, "runner", None):
        logits, own = torch.from_numpy(runner.logits()), runner.model.lm_head.own
    else:
        logits, own = rank.drafter.logits.tensor[: len(draft.tokens)], rank.target.model.lm_head.own
    return logits[:, own.start : own.stop].clone()
