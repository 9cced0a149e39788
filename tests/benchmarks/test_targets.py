"""The run that measures the targets: its client, its turns, its file and its tables."""

import argparse
import json
import struct
import sys
import threading
from dataclasses import replace
from itertools import count
from unittest import mock

import pytest
from tokenizers import Tokenizer, models

from benchmarks.limits import Speeds, Timing, Work
from benchmarks.peers import completions
from benchmarks.targets import __main__ as command
from benchmarks.targets import results, sections, slots
from benchmarks.targets.client import Endpoint, connect, gaps_beside
from benchmarks.targets.engines import take_turns
from benchmarks.targets.results import Gaps, Passes, Race, Results
from benchmarks.targets.tables import measures, render
from tests.support.tiny import save_tiny
from truedraft_workers.utils.startup import SetupError

SPEEDS = Speeds(20e9, 100e9, 400e9)


def timed(seconds, size=2e9, operations=0):
    return [Timing(seconds, Work(size, operations, 0), SPEEDS)]


def example():
    speeds = {"truedraft": [90, 60, 120], "llama": [45, 40, 50], "ik": [80, 50, 100]}
    targets = {"peak": 0.8, "best": 1.2, "llama": 2.5}
    rows = [
        Gaps("stall", "Stream", [0.5, 1.25, 0.75], 80, 1),
        Race("prefill", "Prefill", targets, speeds, {"openvino": "gone"}, timed(2, 0, 170e9)),
        Passes("moe", "Experts", {1: timed(0.2), 9: timed(0.12)}, 1.25, 0.8),
        Passes("formats", "fp8", {1: timed(0.2), 9: timed(0.14), 64: timed(0.8, 0, 50e9)}, 1.5),
    ]
    return Results("A CPU", 2, "avx2", "1.0", "command", ["noon"], rows)


def test_the_tables_give_each_figure_beside_its_target():
    text = render(example()).replace("\N{MULTIPLICATION SIGN}", "x")
    assert "one run of truedraft 1.0 on 2 cores of A CPU" in text
    assert {
        "| Prefill | 90.0 | 45.0 | 80.0 | failed | 85.0% (80.0%) | 1.20x (1.20x) | 2.00x, missed (2.50x) |",  # noqa: E501
        "- OpenVINO failed at Prefill: gone",
        "| Experts | 1 | 200.0 | 100.0 | 2.00x | 50.0%, missed (80.0%) |",
        "| Experts | 9 | 120.0 | 100.0 | 1.20x (1.25x) | 83.3% |",
        "| fp8 | 2.00x | 1.40x | 1.60x, missed |",
        "| Stream | 1.25, missed (1) | 0.75 | 80.0 |",
    } <= set(text.splitlines())


def test_a_target_is_not_met_for_want_of_a_peer():
    alone = Race("depth", "Deep", {"llama": 2}, {"truedraft": [30]}, {"llama": "gone"})
    assert measures(alone) == {}
    assert "| none (2.00" in render(replace(example(), rows=[alone]))


def test_saved_runs_are_joined_and_the_later_row_wins(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    results.save(example(), first)
    assert results.load([first]) == example()
    again = Gaps("stall", "Stream", [0.5], 70, 1)
    results.save(replace(example(), rows=[again]), second)
    joined = results.load([first, second])
    assert joined.rows == [again, *example().rows[1:]]
    assert "2 runs" in render(joined)
    results.save(replace(example(), cpu="Another"), second)
    with pytest.raises(SetupError, match="different machines"):
        results.load([first, second])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 2}', "format 2"),
        ('{"format_version": 1}', "no results"),
        ("[", "no"),
    ],
)
def test_another_file_is_refused(tmp_path, text, cause):
    (tmp_path / "file").write_text(text)
    with pytest.raises(SetupError, match=cause):
        results.load([tmp_path / "file"])


def test_engines_take_turns_in_rotation_and_one_that_fails_is_left_out():
    order = []

    def turn(name):
        def speed(index):
            order.append(name)
            if (name, index) == ("c", 1):
                raise SetupError("it died")
            return index

        return speed

    race = take_turns(Race("prefill", "Work", {}), {name: turn(name) for name in "abc"}, 3)
    assert "".join(order) == "abc" + "bca" + "ab"
    assert (race.speeds, race.failures) == ({"a": [0, 1, 2], "b": [0, 1, 2]}, {"c": "it died"})


def test_gaps_cover_all_of_the_work_beside_a_stream():
    stalled = threading.Event()

    def stream():
        yield from (0, 1, 8)
        stalled.set()
        yield from count(9)

    gaps, result = gaps_beside(stream(), lambda: stalled.wait() and 42)
    assert (gaps[:2], result) == ([1, 7], 42)
    with pytest.raises(SetupError, match="ended before"):
        gaps_beside(iter([0]), lambda: 42)


class FourTokens(completions.Server):
    def tokenize(self, prompt):
        return [0]

    def generate(self, request, prompt, send):
        tokenizer = Tokenizer(models.WordLevel({"a": 0}, "a"))
        answer = completions.Answer(tokenizer, request["max_tokens"], (), send)
        for _ in range(4):
            answer.add([0])
        return answer


def test_the_client_refuses_an_engine_that_does_other_work(monkeypatch):
    monkeypatch.setenv("PEERS_API_KEY", "key")
    with FourTokens(argparse.Namespace(host="127.0.0.1", port=0, context_length=9)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with connect(f"http://127.0.0.1:{server.server_port}", "key") as http:
            endpoint = Endpoint(http)
            assert len(list(endpoint.chunks([5, 6, 7], 3))) == 3
            with pytest.raises(SetupError, match=r"\(3, 0, 4\) .* not \(3, 0, 5\)"):
                endpoint.decode_speed([5, 6, 7], 4)
            with pytest.raises(SetupError, match=r"not \(3, 2, 1\)"):
                endpoint.prefill_speed([5, 6, 7], cached=2)
            with pytest.raises(SetupError, match=r"400.*only 9 tokens"):
                endpoint.throughput([[5], [5] * 9], 2)
        server.shutdown()


def slot_file(tokens, keys, values, transposed):
    """Of one layer, with two bytes for each of a cell's keys and values."""
    cells = len(tokens)
    return b"".join(
        [
            struct.pack(f"<4sII{cells}iII", b"qsgg", 4, cells, *tokens, 1, cells),
            *(struct.pack("<iIi", position, 1, 0) for position in range(cells)),
            struct.pack("<IIIIiQ", transposed, 1, 64, 64, 1, 2) + keys,
            (struct.pack("<iII", 1, 1, 2) if transposed else struct.pack("<iQ", 1, 2)) + values,
        ]
    )


@pytest.mark.parametrize(("transposed", "values"), [(0, b"wxyzyz"), (1, b"wxxyzz")])
def test_a_saved_slot_is_stretched_by_repeating_its_cells(tmp_path, transposed, values):
    saved, stretched = tmp_path / "saved", tmp_path / "stretched"
    saved.write_bytes(slot_file([7, 8], b"abcd", b"wxyz", transposed))
    slots.stretch(saved, stretched, [1, 2, 3], once=1)
    assert stretched.read_bytes() == slot_file([1, 2, 3], b"abcdcd", values, transposed)


def test_the_command_saves_what_it_prints_and_survives_a_failed_row(tmp_path, capsys):
    def run(*arguments):
        with mock.patch.object(sys, "argv", ["targets", *map(str, arguments)]):
            return command.main(), *capsys.readouterr()

    prompts, saved = tmp_path / "prompts.txt", tmp_path / "run.json"
    prompts.write_text("Why is the sea salty?\n")
    first = sections.layouts()[0]
    with (
        mock.patch.object(sections, "Probe", return_value=lambda: SPEEDS),
        mock.patch.object(sections, "layouts", return_value=[first, replace(first, name="bad")]),
        mock.patch.object(sections.Run, "_keep_only", side_effect=[None, SetupError("no room")]),
    ):
        options = "--sections", "formats", "--shrink", 4000, "--model", save_tiny(tmp_path / "tiny")
        status, tables, notes = run(tmp_path, "--prompts", prompts, "--json", saved, *options)
    assert status == 1 and "no room" in notes
    assert [row["work"] for row in json.loads(saved.read_text())["rows"]] == ["bf16"]
    assert "| bf16 | " in tables
    assert run("--from", saved)[:2] == (0, tables)
