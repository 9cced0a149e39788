from decimal import Decimal

import pytest

from tests.cli.bench.fakes import sample, section_of
from truedraft_cli.bench.report import lay_out
from truedraft_cli.bench.results import Configuration, Results
from truedraft_cli.bench.summary import Share, last_number, summarize
from truedraft_cli.flags.sampling import Settings


def compare(base, other):
    return summarize(section_of(base=base, other=other), ["base", "other"])["other"]


def at_speeds(*speeds):
    return [sample((1, 2), 1 + speed) for speed in speeds]


def test_a_speed_up_is_the_median_of_ratios_and_not_the_ratio_of_medians():
    speedup = compare(at_speeds(10, 20, 30), at_speeds(50, 20, 90)).speedup
    assert (speedup.p25, speedup.median, speedup.p75) == (2, 3, 4)


def test_the_whole_first_chunk_is_left_out_of_the_speed():
    assert sample((1, 3), 25, first_chunk_tokens=5).decode_speed == 10


def test_an_answer_in_one_chunk_has_no_speed_and_no_ratio():
    summary = compare(at_speeds(10, 10), [sample((1,), 1), *at_speeds(30)])
    assert (summary.speedup.count, summary.speedup.median, summary.decode_speed.count) == (1, 3, 1)


@pytest.mark.parametrize(
    ("text", "ids", "equal"), [("a", (1,), 1), ("a", (2,), 0), ("a", None, 1), ("b", None, 0)]
)
def test_answers_are_compared_by_ids_where_both_have_them(text, ids, equal):
    summary = compare([sample(text="a", token_ids=(1,))], [sample(text=text, token_ids=ids)])
    assert summary.equal == Share(equal, 1)


def test_acceptance_by_position_comes_from_the_histograms():
    answers = [sample(accepted_histogram=each) for each in [(2, 2, 0, 1), (4, 1)]]
    rounds = compare(at_speeds(1, 1), answers).rounds
    assert (rounds.accepted_of_rounds, rounds.accepted_of_proposed) == ((0.4, 0.1, 0.1), None)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("She makes $70,000.", "70000"),
        ("3 + 4 = 7\n#### 18.00", "18"),
        ("it falls to -5", "-5"),
        ("a loss of -$1,250.5", "-1250.5"),
        ("so 16-3", "3"),
        ("1,2,3", "3"),
        ("about .5", "0.5"),
        ("it is...5", "5"),
        ("no idea", None),
    ],
)
def test_the_last_number(text, number):
    assert last_number(text) == (number and Decimal(number))


def test_the_chart_shows_the_medians_and_what_sets_files_apart():
    section = section_of(base=at_speeds(10, 20, 30), other=at_speeds(50, 20, 90))
    names = [Configuration(name, "", {}) for name in ("base", "other")]
    reports = [Results("", "", "", "CPU", 2, Settings(64, t), names, [section]) for t in (0, 0.8)]
    (greedy, sampled), caption = lay_out(reports)
    assert [bar.speed for bar in greedy.bars] == [20, 50] and "(3.00" in greedy.bars[1].label
    assert "greedy" in greedy.title and "temperature 0.8" in sampled.title
    assert caption == "CPU, 2 cores"


def test_a_url_that_splits_off_the_reasoning_equals_the_whole_text():
    whole = sample(text="<think>so</think>4", content="4", token_ids=(1, 2))
    section = section_of(grpc=[whole], same=[sample(text="4")], other=[sample(text="5")])
    summaries = summarize(section, ["grpc", "same", "other"])
    assert [summaries[name].equal.count for name in ("same", "other")] == [1, 0]
