"""Stop strings, stop tokens and `min_tokens`, wherever they fall in a block of drafts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.coordinator import Output, make_coordinator, make_request, run_requests
from tests.support.fake_ranks import FakeRanks, scripted_model
from tests.support.grid import examples
from truedraft_cluster.protocol.limits import MAX_STOP_CHARACTERS, MAX_STOPS
from truedraft_cluster.scheduler.detokenizer import StopStrings
from truedraft_workers.protocol.plan import NO_TOKEN
from truedraft_workers.protocol.rank_config import Limits

PROMPT = (1, 2, 3)
END = 256


def start(tokens, width):
    limits = Limits(context_length=128, sequences=4, width=width, prefill_tokens=32, pages=8)
    ranks = FakeRanks(limits, scripted_model(len(PROMPT), [*tokens, *[0] * 16]))
    return make_coordinator(ranks, limits, has_drafter=width > 0, eos=[END]), ranks


def answer_to(tokens, **fields):
    """The plain output, once it is known that no width changes it."""
    request = make_request("a", PROMPT, len(tokens), logprobs=2, **fields)
    plain, *others = (run_requests(start(tokens, width)[0], [request])[0] for width in range(8))
    assert [other.answer for other in others] == [plain.answer] * 7
    assert "".join(plain.joined("pieces")) == plain.text
    sizes = {len(plain.joined(name)) for name in ("token_ids", "pieces", "logprobs", "trace")}
    assert sizes == {plain.finish.completion_tokens}
    return plain


def ending_of(output):
    return output.text, len(output.token_ids), output.finish.reason, output.finish.matched_stop


@pytest.mark.parametrize(
    ("text", "stop", "ending"),
    [
        ("abcdefgh", ["cd"], ("ab", 4, "stop", "cd")),
        ("abcdefgh", ["a"], ("", 1, "stop", "a")),
        ("abcdefgh", ["gh"], ("abcdef", 8, "stop", "gh")),
        ("abcdefgh", ["bcdef", "de"], ("abc", 5, "stop", "de")),
        ("abcdefgh", ["de", "cde", "e"], ("ab", 5, "stop", "cde")),
        ("aaabaaac", ["aac"], ("aaaba", 8, "stop", "aac")),
        ("abcdefgh", ["bcx", "ghi"], ("abcdefgh", 8, "length", None)),
        ("a世界b", ["界"], ("a世", 7, "stop", "界")),
    ],
)
def test_the_first_string_to_end_cuts_text_ids_logprobs_and_usage(text, stop, ending):
    assert ending_of(answer_to(text.encode(), stop=tuple(stop))) == ending


def test_text_is_held_back_only_while_it_may_begin_a_string():
    pieces = answer_to(b"abcabx.ab", stop=("abd",)).joined("pieces")
    assert pieces == ("", "", "abc", "", "", "abx", ".", "", "ab")


def test_eos_releases_the_held_text():
    assert ending_of(answer_to([*b"xab", END, *b"c"], stop=("abc",))) == ("xab", 4, "stop", END)


@pytest.mark.parametrize("last", [[], [END]])
def test_the_detokenizer_s_last_text_can_complete_a_string(last):
    output = answer_to([*"ab世".encode()[:-1], *last], stop=("b\ufffd",))
    assert ending_of(output) == ("a", 4 + len(last), "stop", "b\ufffd")


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_stop_token_is_in_the_ids_and_not_in_the_text(ignore_eos):
    output = answer_to(b"abcdef", stop_token_ids=frozenset(b"de"), ignore_eos=ignore_eos)
    assert ending_of(output) == ("abc", 4, "stop", ord("d"))


def test_a_shown_special_token_is_spelled_out_unless_it_ends_the_output():
    tokens, shown = [*b"a", END, *b"b"], frozenset([END])
    assert answer_to(tokens, ignore_eos=True, shown_special_ids=shown).text == "a<|end|>b"
    assert answer_to(tokens, ignore_eos=True).text == "ab"
    assert answer_to(tokens, shown_special_ids=shown).text == "a"


@pytest.mark.parametrize(
    ("min_tokens", "ending"),
    [
        (2, ("a", 3, "stop", "bc")),
        (3, ("abcd", 6, "stop", "bc")),
        (6, ("abcdbce", 7, "length", None)),
    ],
)
def test_a_string_counts_only_if_it_ends_after_min_tokens(min_tokens, ending):
    assert ending_of(answer_to(b"abcdbce", stop=("bc",), min_tokens=min_tokens)) == ending


def test_an_abort_releases_the_held_text_with_the_totals():
    coordinator, _ = start(b"xyabcd", 2)
    coordinator.send([make_request("a", PROMPT, 6, stop=("abc",))])
    output = Output(coordinator.run_round() + coordinator.run_round())
    assert output.text == "xy"
    coordinator.send(cancelled=["a"])
    output.updates += coordinator.run_round()
    assert ending_of(output) == ("xyab", 4, "abort", None)
    assert output.finish.spec.num_correct_drafts == 2


def test_an_error_releases_the_held_text():
    coordinator, _ = start([*b"xab", NO_TOKEN], 4)
    (output,) = run_requests(coordinator, [make_request("a", PROMPT, 6, stop=("abc",))])
    assert (output.text, output.joined("pieces"), output.finish) == ("xab", ("x", "", ""), None)


def texts(least, most):
    return st.text("ab世", min_size=least, max_size=most)


@examples(300)
@given(stops=st.lists(texts(1, 5), max_size=4), chunks=st.lists(texts(0, 4), max_size=10))
def test_any_chunks_give_what_a_search_of_the_whole_text_gives(stops, chunks):
    whole = "".join(chunks)
    found = [
        (whole.find(stop) + len(stop), whole.find(stop), stop) for stop in stops if stop in whole
    ]
    _, cut, first = min(found, default=(0, len(whole), None))
    matcher, text = StopStrings(stops), ""
    for chunk in chunks:
        if matcher.matched is None:
            text += matcher.push(chunk, may_stop=True)
    assert (text + matcher.flush(), matcher.matched) == (whole[:cut], first)


def test_the_most_and_longest_strings_can_all_be_on_the_point_of_matching():
    run = "a" * (MAX_STOP_CHARACTERS - 1)
    matcher = StopStrings(run + chr(0x100 + index) for index in range(MAX_STOPS))
    released = [matcher.push(character, may_stop=True) for character in run + "aaa\u0105"]
    assert ("".join(released), matcher.matched) == ("aaa", run + "\u0105")
