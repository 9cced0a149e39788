"""Whose guess a draft was. Tokens are letters."""

from truedraft_workers.protocol.draft_counts import DraftCounts, count_drafts
from truedraft_workers.protocol.plan import State, Step
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.sampling.sampler import Pick
from truedraft_workers.spec_decode.tree import Tree


def tree_after(history):
    end = len(history)
    return Tree(
        Step((0,), end, State((), end - 1), None, True, 8, SamplingParams(), False, history)
    )


def ask(tree, node, letters):
    tree.look_up(node)
    node.choices = [Pick(ord(letter), 0.3) for letter in letters]
    return [node.child(choice.token) for choice in node.choices]


def draft_counts(tree, output):
    return count_drafts(tree, tree.draft(lambda node: [*node.children.values()]), output.encode())


def test_a_guess_counts_for_the_cheapest_source_that_made_it():
    tree = tree_after("abcab")
    _, looked_up = ask(tree, tree.root, "xc")
    (forced,) = ask(tree, looked_up, "a")
    looked_up.is_forced = True
    ask(tree, forced, "y")
    proposed = ("network", "lookup", "grammar", "network")
    assert draft_counts(tree, "cayz") == DraftCounts(
        proposed, proposed[1:], (False, None, True, None)
    )
    assert draft_counts(tree, "xz") == DraftCounts(proposed, ("network",), (True, None))
    assert draft_counts(tree, "z") == DraftCounts(proposed, (), (False,))


def test_a_step_of_prefill_has_an_empty_tally():
    assert draft_counts(tree_after("abc"), "") == DraftCounts()
