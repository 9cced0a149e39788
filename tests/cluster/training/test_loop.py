"""How a run spends its time and disk, on a clock that the test moves."""

import itertools
import os
import signal

import pytest

from tests.support.tiny import save_tiny
from truedraft_cluster.training.options import TrainingOptions
from truedraft_cluster.training.run import prepare, train
from truedraft_cluster.training.state import OutputDir
from truedraft_workers.loader.checkpoint import open_checkpoint
from truedraft_workers.training.generation import SampleGenerator
from truedraft_workers.training.worker import Worker
from truedraft_workers.utils.startup import SetupError


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("target"), num_hidden_layers=2, eos_token_id=None)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


class Killed(BaseException):
    pass


class Clock:
    """Each step takes a second, and each slice of answering ten."""

    def __init__(self, monkeypatch):
        self.now, self.kill_at, self.rates, self.stored = 0.0, None, [], []
        self.load_seconds = 0
        step, generate = Worker.step, Worker.generate

        def timed_step(worker, number, rate, shards):
            self.rates.append(rate)
            self.advance(1)
            return step(worker, number, rate, shards) if number < 3 else 1.0

        def timed_generate(worker, prompts, seconds, *others):
            result = generate(worker, prompts, 1e6, *others)
            self.stored.append(sum(f.stat().st_size for f in self.out.glob("*/answers-*")))
            self.advance(10)
            return result

        monkeypatch.setattr(Worker, "step", timed_step)
        monkeypatch.setattr(Worker, "generate", timed_generate)

    def advance(self, seconds):
        self.now += seconds
        if self.kill_at and self.now >= self.kill_at:
            raise Killed

    def train(self, target, out, count, **options):
        self.out = out
        options = TrainingOptions(
            str(target), out, max_tokens=4, threads=1, device="cpu", **options
        )
        job, prompts = prepare(options, [("", f"Question {n}") for n in range(count)])
        started_at = self.now
        self.advance(self.load_seconds)
        return train(options, job, prompts, lambda _: None, started_at, lambda: self.now)

    def train_until_killed(self, seconds, *arguments, **options):
        self.kill_at = seconds
        with pytest.raises(Killed):
            self.train(*arguments, **options)
        self.kill_at = None


def test_the_budget_counts_answering_and_earlier_processes(target, out, monkeypatch):
    clock = Clock(monkeypatch)
    clock.train_until_killed(70, target, out, 12, minutes=2)
    clock.train(target, out, 12, minutes=2)
    # The last few seconds before a kill are not on record.
    assert 119 <= clock.now <= 125
    assert 119 <= OutputDir(out).read().seconds <= 120
    assert clock.rates[-1] < max(clock.rates) / 10


def test_new_answers_replace_old_ones_within_the_disk_limit(target, out, monkeypatch):
    clock, limit = Clock(monkeypatch), 4 << 20
    monkeypatch.setattr("truedraft_cluster.training.dataset._MAX_HELD_OUT", 2)
    clock.train(target, out, 3000, minutes=10, disk_gib=limit / 2**30)
    state = OutputDir(out).read()
    sizes = [after - before for before, after in itertools.pairwise(clock.stored)]
    assert len(sizes) * max(sizes) > 2 * limit
    assert max(clock.stored) < 1.15 * limit
    assert state.answers < 3000
    assert state.answering_seconds == pytest.approx(0.3 * 600, abs=10)


def test_answering_takes_its_share_of_what_loading_has_left(target, out, monkeypatch):
    clock = Clock(monkeypatch)
    clock.load_seconds = 200
    clock.train(target, out, 3000, minutes=5)
    assert OutputDir(out).read().answering_seconds == 30
    assert len(clock.rates) >= 68


def test_a_run_without_time_to_train_keeps_its_answers(target, out, monkeypatch):
    clock = Clock(monkeypatch)
    clock.load_seconds = 45
    with pytest.raises(SetupError, match="--minutes 1 ran out before the first step"):
        clock.train(target, out, 12, minutes=1)
    assert not (out / "model.safetensors").exists()
    slices = len(clock.stored)
    clock.train(target, out, 12, minutes=3)
    assert len(clock.stored) == slices
    assert len(clock.rates) >= 68


@pytest.mark.parametrize(("minutes", "warns"), [(0.5, True), (0.8, False)])
def test_a_run_that_ends_in_its_warm_up_says_so(target, out, monkeypatch, caplog, minutes, warns):
    Clock(monkeypatch).train(target, out, 12, minutes=minutes)
    assert ("learnt next to nothing" in caplog.text) == warns


def test_every_evaluation_uses_the_same_samples(target, out, monkeypatch):
    clock, evaluated, evaluate = Clock(monkeypatch), [], Worker.evaluate

    def watched(worker, shards):
        evaluated.append(shards)
        return evaluate(worker, shards)

    monkeypatch.setattr(Worker, "evaluate", watched)
    monkeypatch.setattr("truedraft_cluster.training.dataset._HELD_OUT_EVERY", 64)
    clock.train(target, out, 3000, minutes=10, disk_gib=1 / 1024)
    curve = OutputDir(out).read().curve
    assert curve[0].answer_tokens < curve[-1].answer_tokens
    assert len(evaluated) > 2 and all(shards == evaluated[0] for shards in evaluated)


def test_a_run_keeps_its_shape_when_the_defaults_change(target, out, monkeypatch):
    clock = Clock(monkeypatch)
    clock.train_until_killed(30, target, out, 12, minutes=1)
    monkeypatch.setattr("truedraft_workers.training.drafter_config.DEFAULT_WIDTH", 3)
    clock.train(target, out, 12, minutes=1)
    assert open_checkpoint(str(out)).most_drafts == 8


def test_ctrl_c_keeps_the_answers_that_have_ended(target, out, monkeypatch):
    ended, run_pass = [], SampleGenerator._run_pass

    def interrupted(generator):
        if ended:
            os.kill(os.getpid(), signal.SIGINT)
        ended.extend(news := run_pass(generator))
        return news

    monkeypatch.setattr(SampleGenerator, "_run_pass", interrupted)
    with pytest.raises(KeyboardInterrupt):
        Clock(monkeypatch).train(target, out, 200, minutes=2)
    state = OutputDir(out).read()
    assert 0 < state.answers == len(ended) < 64
    assert sum(shard.answers for shard in state.shards) == len(ended)

    monkeypatch.setattr(SampleGenerator, "_run_pass", run_pass)
    options = TrainingOptions(str(target), out, max_tokens=4, threads=1, device="cpu", minutes=2)
    prompts = [("", f"Question {n}") for n in range(200)]
    clock = itertools.count().__next__
    train(options, *prepare(options, prompts), lambda _: None, 0, clock)
    assert OutputDir(out).read().answers == 200
