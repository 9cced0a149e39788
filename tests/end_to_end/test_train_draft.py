"""`train-draft` as a process, with Ray's workers and real kills."""

import csv
import json
import signal
from contextlib import suppress

import psutil
import pytest

from tests.support.nodes import TOKEN, free_address, running
from tests.support.processes import is_gone
from tests.support.server import run_truedraft, started, wait_until
from tests.support.trained import WIDTH, training_command
from truedraft_workers.loader.checkpoint import open_checkpoint


def command(out, workers):
    flags = ("--width", WIDTH, "--layers", 2, "--steps", 250, "--workers", workers)
    return training_command(out, *flags)


def saved_step(out):
    with suppress(FileNotFoundError):
        return json.loads((out / "train-draft/state.json").read_text())["saved_step"]


def check_resumes(out, workers):
    assert open_checkpoint(str(out)).kind == "dflash"
    step = saved_step(out)
    result = run_truedraft(*command(out, workers))
    assert result.returncode == 0, result.stderr
    assert f"Resuming at step {step}," in result.stderr
    assert "prompts answered" not in result.stderr
    *_, last = csv.DictReader((out / "learning_curve.csv").read_text().splitlines())
    assert last["step"] == "250"
    assert float(last["tokens_per_round"]) > 2


@pytest.mark.full
def test_a_killed_run_of_two_workers_leaves_no_process_and_resumes(tmp_path):
    with started(*command(tmp_path, 2)) as process:
        wait_until(lambda: saved_step(tmp_path) or process.poll() is not None)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        assert process.wait() == -signal.SIGKILL, process.stderr.read()
    assert len(children) > 2
    wait_until(lambda: all(map(is_gone, children)))
    check_resumes(tmp_path, 1)


@pytest.mark.full
def test_a_dead_worker_is_named_and_the_run_resumes(tmp_path):
    with started(*command(tmp_path, 2)) as process:
        wait_until(lambda: saved_step(tmp_path) or process.poll() is not None)
        children = psutil.Process(process.pid).children(recursive=True)
        next(each for each in children if each.name().startswith("ray::Worker")).kill()
        _, errors = process.communicate()
    assert process.returncode == 1
    assert "died" in errors.splitlines()[-1] and "Traceback" not in errors
    check_resumes(tmp_path, 2)


@pytest.mark.full
def test_ctrl_c_is_quiet_and_the_run_resumes(tmp_path):
    with started(*command(tmp_path, 1)) as process:
        wait_until(lambda: saved_step(tmp_path) or process.poll() is not None)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate()
    assert process.returncode == 128 + signal.SIGINT
    assert "Traceback" not in errors
    check_resumes(tmp_path, 1)


@pytest.mark.full
def test_two_hosts_train_together(tmp_path):
    address = free_address()
    with running("head", "--address", address), running("worker", "--ray-address", address):
        flags = ("--ray-address", address, "--hosts", 2)
        result = run_truedraft(*command(tmp_path, 1), *flags, env=TOKEN)
    assert result.returncode == 0, result.stderr
    assert "workers: 2" in result.stderr
    *_, last = csv.DictReader((tmp_path / "learning_curve.csv").read_text().splitlines())
    assert float(last["tokens_per_round"]) > 2
