"""How `parity` and `demo` compare answers and show the result."""

import pytest

from tests.cli.fakes import chunk, completion
from truedraft_cli.commands import demo, parity
from truedraft_cli.commands.parity import describe_position, first_difference
from truedraft_cli.flags.engine import EngineFlags
from truedraft_cli.output import CommandError
from truedraft_cli.prompts import Prompt
from truedraft_cluster.config import EngineOptions

PLAIN = EngineOptions("target")
DRAFTED = EngineOptions("target", draft="drafter", width=4, tp=2)


def run(engine, temperature, *answers):
    pairs = [(Prompt("p", f"line {n}"), answer) for n, answer in enumerate(answers, start=1)]
    return parity.Run(engine, 1, temperature, pairs)


@pytest.mark.parametrize(
    ("other", "position"),
    [
        (completion("abc"), None),
        (completion("abc", digests="aXc"), 1),
        (completion("abX", digests="abc"), 2),
        (completion("ab"), 2),
    ],
)
def test_tokens_logits_and_lengths_all_count(other, position):
    assert first_difference(completion("abc"), other) == position


def test_untraced_answers_are_never_called_equal():
    with pytest.raises(ValueError):
        first_difference(completion("a", traced=False), completion("a", traced=False))


def test_a_position_shows_each_sides_logits_or_its_end():
    assert describe_position(1, {"long": completion("ab"), "short": completion("a")}) == (
        "  long: token 98, top logits 3 (id 98) and 1 (id 0), margin 2, digest b\n"
        "  short: ended after 1 tokens\n"
    )


def test_parity_plans_the_reference_even_when_tp_1_is_not_asked_for():
    flags = EngineFlags(model="target", draft="drafter", matmul="vendor", allow_inexact=True)
    servers = parity.plan_servers(flags, ["1", "8"], [2])
    assert [(server.draft, server.width, server.tp) for server in servers] == [
        (None, None, 1),
        (None, None, 2),
        ("drafter", 1, 2),
        ("drafter", 8, 2),
    ]
    assert all(server.matmul == "vendor" and server.allow_inexact for server in servers)


def test_the_reference_keeps_the_targets_quantization_and_drops_the_drafters():
    flags = EngineFlags(model="target", draft="self", quantize="int8", draft_quantize="int4")
    plain, drafted = parity.plan_servers(flags, ["auto"], [1])
    assert plain == EngineOptions("target", quantize="int8")
    assert drafted == EngineOptions("target", draft="self", quantize="int8", draft_quantize="int4")


def test_parity_compares_within_a_temperature(capsys):
    greedy, sampled = completion("abc"), completion("xyz")
    runs = [
        run(engine, *pair) for engine in (PLAIN, DRAFTED) for pair in ((0, greedy), (1, sampled))
    ]
    parity.report(runs)
    assert capsys.readouterr().out.count("1 of 1") == 2


def test_parity_fails_on_equal_tokens_from_different_logits(capsys):
    same, other = completion("abc"), completion("abc", digests="abX")
    with pytest.raises(CommandError, match="parity failed"):
        parity.report([run(PLAIN, 0, same, same), run(DRAFTED, 0, same, other)])
    shown = capsys.readouterr().out
    assert "1 of 2" in shown and "First difference: line 2, position 2" in shown
    assert "width 4, TP 2, concurrency 1, temperature 0: token 99" in shown


def test_the_demo_fails_when_digests_differ(capsys):
    with pytest.raises(CommandError, match="position 1"):
        demo.report(completion("abc"), completion("abc", digests="aXc"))
    assert "equal" not in capsys.readouterr().out


def test_the_demo_marks_drafts_in_colour_only_on_a_terminal(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr("sys.stdout.isatty", lambda: False)
    assert demo.mark_drafts(chunk("[b]ld", accepted_text_length=3)) == "«[b]»ld"
    assert demo.mark_drafts(chunk("own")) == "own"
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert demo.mark_drafts(chunk("ab", accepted_text_length=1)) == "\x1b[32ma\x1b[0mb"
