import threading
from statistics import mean

import pytest

from tests.cli.bench.fakes import FakeClock, FakeEndpoint, sample
from truedraft_cli.bench.results import Section
from truedraft_cli.bench.runner import WARMUP_PROMPT, LoadGenerator, Request, plan_turns
from truedraft_cli.bench.summary import summarize
from truedraft_cli.flags.sampling import Settings
from truedraft_cli.prompts import Prompt

PROMPTS = [Prompt("p"), Prompt("q")]


def load_of(log, **chunk_tokens):
    clock = FakeClock()
    endpoints = {name: FakeEndpoint(name, clock, log, n) for name, n in chunk_tokens.items()}
    return LoadGenerator(endpoints, Settings(max_tokens=128), clock, clock.sleep)


def measure(load, repeats=1):
    section = Section("work", 1, None, (None, None))
    for number, requests in enumerate(plan_turns(section, PROMPTS, repeats, 0)):
        section.turns.append(load.take_turn(number, requests, 1))
    return section


def test_four_tokens_every_40_ms_are_10_ms_a_token_and_a_gap_of_40():
    fast = summarize(measure(load_of([], plain=1, fast=4)), ["plain", "fast"])["fast"]
    assert fast.token_seconds.median == pytest.approx(0.01)
    assert fast.chunk_gap_seconds.median == pytest.approx(0.04)
    assert fast.first_token_seconds.median == pytest.approx(0.5)
    assert fast.prefill_speed.median == pytest.approx(40)
    assert fast.decode_speed.median == pytest.approx(100)
    assert fast.speedup.median == pytest.approx(4)
    assert fast.throughput == pytest.approx(21 / 0.7)
    assert fast.throughput_ratio.median == pytest.approx(21 / 6)


def test_the_speed_up_is_explained_by_the_change_in_the_counters():
    rounds = summarize(measure(load_of([], plain=1, fast=4)), ["plain", "fast"])["fast"].rounds
    assert tuple(vars(rounds.phases).values()) == pytest.approx((0.01, 0.025, 0.004, 0.001))
    assert (rounds.count, rounds.tokens_per_round) == (10, 4)
    assert rounds.cost_steps == pytest.approx(39 / 40)
    assert (rounds.predicted_speedup, rounds.measured_speedup) == pytest.approx((4 * 40 / 39, 4))
    assert (rounds.accepted_of_rounds, rounds.accepted_of_proposed) == ((1, 1, 1), (1, 1, 1, 0))


def test_another_clients_rounds_leave_the_phases_out():
    load = load_of([], plain=1)
    endpoint, ask = load.endpoints["plain"], load.endpoints["plain"].ask
    endpoint.ask = lambda *arguments: [ask(*arguments), ask(*arguments)][0]
    rounds = summarize(measure(load), ["plain"])["plain"].rounds
    assert (rounds.tokens_per_round, rounds.phases, rounds.predicted_speedup) == (1, None, None)


def test_configurations_alternate_prompt_by_prompt_in_rotating_order():
    log = []
    measure(load_of(log, a=1, b=1, c=1), repeats=2)
    order = " ".join(name + prompt for name, prompt, _ in log)
    assert order == "ap bp cp bq cq aq cp ap bp aq bq cq"


def test_warm_ups_are_short_and_use_a_prompt_of_their_own():
    log = []
    load_of(log, a=1, b=1).warm_up(2)
    assert log == [(name, WARMUP_PROMPT.content, 16) for name in "abba"]


def test_above_concurrency_1_a_turn_is_a_whole_pass_with_enough_prompts():
    turns = plan_turns(Section("work", 5, None, ()), PROMPTS, 2, 0)
    assert [[request.prompt_index for request in turn] for turn in turns] == [[0, 1, 0, 1, 0]] * 2


@pytest.mark.parametrize(("concurrency", "in_flight"), [(3, 3), (None, 6)])
def test_just_as_many_requests_as_asked_are_in_flight(concurrency, in_flight):
    together, threads = threading.Barrier(in_flight), set()

    def ask(content, settings, elapsed):
        threads.add(threading.current_thread())
        together.wait(60)
        return sample(text=content)

    load = load_of([], a=1)
    load.endpoints["a"].ask = ask
    run = load.take_turn(0, [Request(n, Prompt(str(n))) for n in range(6)], concurrency)["a"]
    assert len(threads) == in_flight
    assert [(s.prompt_index, s.text) for s in run.samples] == [(n, str(n)) for n in range(6)]


def test_arrivals_are_poisson_and_seeded():
    def gaps(seed):
        (turn,) = plan_turns(Section("work", None, 4.0, ()), PROMPTS * 1000, 1, seed)
        return [turn[n].due_seconds - turn[n - 1].due_seconds for n in range(1, len(turn))]

    assert gaps(1) == gaps(1) != gaps(2)
    assert mean(gaps(1)) == pytest.approx(0.25, rel=0.1)
    assert mean(gap > 0.25 for gap in gaps(1)) == pytest.approx(0.368, abs=0.04)


def test_with_a_rate_the_wait_for_a_free_place_counts():
    requests = [Request(0, PROMPTS[0], due) for due in (0, 0.1, 10)]
    run = load_of([], a=1).take_turn(0, requests, 1)["a"]
    assert [each.chunk_seconds[0] for each in run.samples] == pytest.approx([0.5, 1.1, 0.5])
    assert run.seconds == pytest.approx(10.7)
