"""Prompt lookup, and the source that a draft counts for. Tokens are letters."""

from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.coordinator import make_request
from tests.support.decoding import as_text
from truedraft_cluster.scheduler.sequence import prediction_text
from truedraft_workers.protocol.plan import CacheState, DraftCounts, Step
from truedraft_workers.protocol.sampling_params import SamplingParams
from truedraft_workers.sampling.sampler import Pick
from truedraft_workers.spec_decode.search import FixedSearch
from truedraft_workers.spec_decode.tree import NO_MATCH, Match, Tree, find_match

LONGEST = 32
# Repeated phrases make long matches. The ids include zero, a surrogate and a large one.
_PHRASES = st.lists(st.sampled_from([0, 1, 0xD800, 200_000]), min_size=1, max_size=9)
TEXTS = st.lists(st.tuples(_PHRASES, st.integers(1, 7)), min_size=1, max_size=5).map(
    lambda parts: "".join(as_text(phrase) * times for phrase, times in parts)
)


def by_brute_force(text, longest):
    matches = [
        Match(length, sequel)
        for sequel in range(1, len(text))
        for length in range(1, min(sequel, longest) + 1)
        if text[sequel - length : sequel] == text[-length:]
    ]
    return max(matches, default=NO_MATCH)


@settings(max_examples=200)
@given(TEXTS)
@example("a")
@example("a" * 40)
@example("abcXbcYabc")
def test_a_match_is_the_latest_occurrence_of_the_longest_ending(text):
    assert find_match(text) == by_brute_force(text, LONGEST)


@given(TEXTS)
def test_a_match_carried_from_token_to_token_is_as_good(text):
    match = NO_MATCH
    for end in range(1, min(len(text), 80) + 1):
        match, expected = find_match(text[:end], match), by_brute_force(text[:end], LONGEST)
        if expected.length < LONGEST:
            assert match == expected
        else:
            assert LONGEST <= match.length <= match.next_at < end
            assert text[:end].endswith(text[match.next_at - match.length : match.next_at])


@pytest.mark.parametrize(
    ("history", "drafts"),
    [("abcdefgab", "cdefg"), ("xaba", "babab"), ("abc", ""), ("a1a2a", "2a2a2")],
)
def test_a_fixed_width_follows_the_match_even_into_its_own_drafts(history, drafts):
    end = len(history)
    step = Step(
        (ord(history[-1]),),
        end,
        CacheState((), end - 1),
        None,
        True,
        5,
        SamplingParams(),
        False,
        history,
    )
    (draft,) = FixedSearch([step]).drafts()
    assert as_text(draft.tokens) == drafts
    assert draft.parents == list(range(-1, len(drafts) - 1))


def drafts_with(prediction, prompt, answer, width=6):
    """A chain from the history that the coordinator would send."""
    request = make_request(0, map(ord, prompt), 200, prediction=tuple(map(ord, prediction)))
    predicted, tokens = prediction_text(request), tuple(map(ord, prompt + answer))
    end = len(tokens)
    step = Step(tokens[-1:], end, CacheState((), end - 1), None, True, width, SamplingParams())
    history = predicted + as_text(tokens)
    step = replace(step, history=history, predicted=len(predicted), prompt_length=len(prompt))
    (draft,) = FixedSearch([step]).drafts()
    return as_text(draft.tokens)


@settings(max_examples=60)
@given(TEXTS, TEXTS)
@example("?", "ab" * 40)
@example("?" * 40, "a" * 40 + "b" + "a" * 40 + "c")
def test_an_exact_prediction_is_always_followed(prompt, prediction):
    for count in range(1, min(len(prediction), 90)):
        rest = prediction[count : count + 6]
        assert drafts_with(prediction, prompt, prediction[:count]).startswith(rest)


@pytest.mark.parametrize(
    ("prediction", "answer", "drafts"),
    [
        ("xy1xy2xy3xy4", "!!!xy", "2xy3xy"),
        ("xy1xy2345678", "!!!!!!!!xy", "234567"),
        ("123abc", "abc456789abc", "456789"),
        ("0123ab", "ab4567-0123a", "b4567-"),
    ],
    ids=["next after", "last before", "at its end", "across its end"],
)
def test_a_prediction_is_taken_up_near_where_the_answer_stands(prediction, answer, drafts):
    assert drafts_with(prediction, "?", answer) == drafts


def tree_after(history):
    end = len(history)
    return Tree(
        Step((0,), end, CacheState((), end - 1), None, True, 8, SamplingParams(), False, history)
    )


def ask(tree, node, letters):
    tree.look_up(node)
    node.choices = [Pick(ord(letter), 0.3) for letter in letters]
    return [node.child(choice.token) for choice in node.choices]


def draft_counts(tree, output):
    return tree.count_drafts(tree.draft(lambda node: [*node.children.values()]), output.encode())


def test_a_draft_counts_for_the_cheapest_source_that_made_it():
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


def test_a_step_of_prefill_has_an_empty_count():
    assert draft_counts(tree_after("abc"), "") == DraftCounts()
