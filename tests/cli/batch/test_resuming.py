"""How `batch` continues, and what it never writes to."""

import fcntl
import json
import resource
import signal

import pytest

from tests.support.server import wait_until
from truedraft_cli.batch import server
from truedraft_cli.batch.results import Results
from truedraft_cli.interrupts import Interrupted

PROMPTS = [f"prompt {number}" for number in range(6)]


@pytest.fixture
def whole(job):
    """The lines of an undisturbed run, whose file is gone again."""
    assert job.run(PROMPTS).status == 0
    lines = job.target.read_bytes().splitlines(keepends=True)
    job.target.unlink()
    return lines


@pytest.fixture
def meddle(monkeypatch):
    """Puts `change(route, content, status, data)` between the command and its server."""
    send = server.Server._send

    def install(change):
        def changed(self, route, content):
            return change(route, content or b"", *send(self, route, content))

        monkeypatch.setattr(server.Server, "_send", changed if change else send)

    return install


def failure(status):
    return status, json.dumps({"error": {"message": "it broke", "param": None}}).encode()


def assert_finishes(job, whole, sent):
    ran = job.run()
    assert (ran.status, len(ran.sent)) == (0, sent)
    assert job.target.read_bytes() == b"".join(whole)
    assert sorted(job.target.parent.iterdir()) == [job.source, job.target]


@pytest.mark.parametrize("cut", [0, 1, 15, 200, -1])
@pytest.mark.parametrize("kept", [(), (4, 0, 2)])
def test_a_killed_run_continues_to_the_same_bytes(job, whole, kept, cut):
    job.target.write_bytes(b"".join(whole[index] for index in kept) + whole[1][:cut])
    assert_finishes(job, whole, sent=len(whole) - len(kept))


def test_zeros_from_a_loss_of_power_and_an_unfinished_sort_are_cleared(job, whole):
    job.target.write_bytes(
        whole[3] + whole[0][:50] + bytes(99) + whole[1][50:] + whole[2] + bytes(9)
    )
    job.target.with_name(".out.jsonl.truedraft-sorting").write_bytes(whole[0])
    assert_finishes(job, whole, sent=4)
    assert_finishes(job, whole, sent=0)


def test_sorting_keeps_a_link_and_the_files_mode(job, whole, tmp_path):
    job.target.write_bytes(whole[5])
    job.target.chmod(0o600)
    (tmp_path / "link").symlink_to(job.target)
    job.run(output=tmp_path / "link")
    assert job.target.read_bytes() == b"".join(whole) and job.target.stat().st_mode & 0o777 == 0o600


@pytest.mark.usefixtures("signal_handlers")
def test_ctrl_c_during_a_write_loses_no_result(job, whole, monkeypatch):
    def interrupt(number, frame):
        raise Interrupted(number)

    def add(*arguments):
        monkeypatch.setattr(Results, "add", original)
        signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    original = Results.add
    monkeypatch.setattr(Results, "add", add)
    signal.signal(signal.SIGINT, interrupt)
    with pytest.raises(Interrupted):
        job.run(None, "--concurrency", 1)
    assert job.target.read_bytes() == whole[0]
    assert_finishes(job, whole, sent=5)


def test_a_slow_line_holds_back_no_other(job, whole, meddle):
    def others_are_written():
        return job.target.read_bytes() == b"".join(whole[1:])

    def hold_the_first(route, content, *reply):
        if b"prompt 0" in content:
            wait_until(others_are_written)
        return reply

    meddle(hold_the_first)
    assert job.run(None, "--concurrency", 2).status == 0
    assert job.target.read_bytes() == b"".join(whole)


@pytest.mark.parametrize("status", [401, 404, 503])
def test_a_lost_server_stops_the_run_and_is_no_lines_error(job, whole, meddle, monkeypatch, status):
    monkeypatch.setattr(server, "PATIENCE_SECONDS", 0)
    meddle(lambda route, content, *reply: failure(status) if b"prompt 2" in content else reply)
    ran = job.run(None, "--concurrency", 1)
    assert ran.status == 1 and ran.errors[-1].endswith(f"answered {status}: it broke")
    assert job.target.read_bytes() == b"".join(whole[:2])
    meddle(None)
    assert_finishes(job, whole, sent=4)


def test_a_server_that_is_busy_or_comes_back_is_waited_for(job, whole, meddle):
    faults = [failure(429), (502, b"<html>"), failure(503)]
    meddle(lambda route, content, *reply: faults.pop() if faults and b"t 2" in content else reply)
    assert_finishes(job, whole, sent=9)


def test_a_failure_in_the_server_is_recorded_until_the_next_run(job, whole, meddle):
    meddle(lambda route, content, *reply: failure(500) if b"prompt 2" in content else reply)
    assert job.run().status == 1 and job.results()[2]["response"]["status_code"] == 500
    meddle(None)
    assert_finishes(job, whole, sent=1)


def test_a_full_disk_keeps_whole_lines(job, whole):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole[0] + whole[1]) + 99, limits[1]))
    try:
        ran = job.run(None, "--concurrency", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ran.errors[-1] == f"error: cannot write {job.target}: File too large"
    assert job.target.read_bytes() == b"".join(whole[:2])
    assert_finishes(job, whole, sent=4)


def test_corrected_and_added_lines_are_all_that_runs_again(job, whole):
    assert job.run([PROMPTS[0], b"{", {"prompt": "x" * 999}, PROMPTS[3]]).status == 1
    job.run(PROMPTS, output=job.source)  # This only writes the input.
    assert_finishes(job, whole, sent=4)


def test_a_bad_last_line_may_be_removed(job, whole):
    assert job.run([*PROMPTS, b'{"prompt": "cu']).status == 1
    job.run(PROMPTS, output=job.source)  # This only writes the input.
    assert_finishes(job, whole, sent=0)


def assert_refused(job, cause, *arguments):
    before = job.target.read_bytes()
    ran = job.run(*arguments)
    assert ran.status == 1 and cause in ran.errors[-1] and ran.sent == []
    assert job.target.read_bytes() == before


@pytest.mark.parametrize(
    ("lines", "flags", "cause"),
    [
        (["other", *PROMPTS[1:]], (), "input line 1, so the input or the options have changed"),
        (PROMPTS[:2], (), "an answer to request 3, and the input has only 2"),
        (PROMPTS, ("--temperature", 1), "the options have changed"),
        (PROMPTS, ("--seed", 1), "the options have changed"),
    ],
)
def test_another_input_or_other_options_are_refused(job, whole, lines, flags, cause):
    job.target.write_bytes(b"".join(whole[:3]) + whole[3][:40])
    assert_refused(job, cause, lines, *flags)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"fp-scripted", b"fp-other", "written with another model"),
        (b"[assistant]", b"[bot]", "written with another model"),
        (b'"max_model_len":512', b'"max_model_len":500', "--context-length 512"),
    ],
)
def test_another_model_is_refused(job, whole, meddle, old, new, cause):
    job.target.write_bytes(whole[0])
    meddle(lambda route, content, status, data: (status, data.replace(old, new)))
    assert_refused(job, cause)


def test_a_model_that_changes_during_the_run_stops_it(job, whole, meddle):
    def change(route, content, status, data):
        return status, data.replace(b"fp-scripted", b"fp-other") if b"prompt 1" in content else data

    meddle(change)
    assert "now has another model" in job.run(None, "--concurrency", 1).errors[-1]
    assert job.target.read_bytes() == whole[0]


def test_a_private_server_gets_the_context_length_of_the_first_run(
    job, whole, truedraft, monkeypatch
):
    job.target.write_bytes(whole[0])
    monkeypatch.setattr(
        "truedraft_cli.commands.batch.running_server",
        lambda options, *_: pytest.fail(repr(options)),
    )
    with pytest.raises(pytest.fail.Exception, match="context_length=512"):
        truedraft("batch", job.source, "--output", job.target, "--model", "M")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"notes", "line 1 is not a result"),
        ("notes\n".encode("utf-16"), "line 1 is not a result"),
        (b'{"id": "batch_req_6a", "response": null}\n', "line 1 is not a result"),
        (b'{"id": "batch_req_v2_1"}\n', "of a newer version"),
    ],
)
def test_somebody_elses_file_is_left_alone(job, text, cause):
    job.target.write_bytes(text)
    assert_refused(job, cause, PROMPTS)


def test_the_output_is_never_the_input_and_has_one_writer(job, whole):
    job.target.hardlink_to(job.source)
    assert_refused(job, "would overwrite the input")
    job.target.unlink()
    with job.target.open("w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert_refused(job, "another run is writing")
    for output in ("-", "/dev/null"):
        assert "must be a file" in job.run(output=output).errors[0]
