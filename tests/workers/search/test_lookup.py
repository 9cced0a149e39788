import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.decoding import as_text
from truedraft_workers.plan import Sampling, State, Step
from truedraft_workers.search.fixed import FixedSearch
from truedraft_workers.search.lookup import NO_MATCH, Match, find_match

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
            assert LONGEST <= match.length <= match.sequel < end
            assert text[:end].endswith(text[match.sequel - match.length : match.sequel])


@pytest.mark.parametrize(
    ("history", "guesses"),
    [("abcdefgab", "cdefg"), ("xaba", "babab"), ("abc", ""), ("a1a2a", "2a2a2")],
)
def test_a_fixed_width_follows_the_match_even_into_its_own_guesses(history, guesses):
    end = len(history)
    step = Step(
        (ord(history[-1]),), end, State((), end - 1), None, True, 5, Sampling(), False, history
    )
    (draft,) = FixedSearch([step]).drafts()
    assert as_text(draft.tokens) == guesses
    assert draft.parents == list(range(-1, len(guesses) - 1))
