"""One process's part of a run: answer, learn, evaluate and save, until the budget is spent."""

import json
import logging
import statistics
from collections.abc import Callable

from truedraft_cluster.runtime.signals import deferred_signals
from truedraft_cluster.training.folder import Folder, Point, State
from truedraft_cluster.training.options import TrainingOptions
from truedraft_cluster.training.planning import default_rate
from truedraft_cluster.training.supply import Supply
from truedraft_cluster.training.team import Team
from truedraft_workers.checkpoint.source import CONFIG_FILE
from truedraft_workers.errors import SetupError
from truedraft_workers.training.job import Job, stop_path
from truedraft_workers.training.layouts import config_of
from truedraft_workers.training.worker import Worker

WEIGHTS_FILE = "model.safetensors"

_WARM_UP_STEPS = 20
_COOLING_SHARE = 0.6
_POINTS = 12
_SAVE_SECONDS = 60
_LINE_SECONDS = 30
_CLOCK_SECONDS = 5
_WORK_FOR_A_CHORE = 30
"""Training gets this many times as long as the last evaluation or save, before the next."""

logger = logging.getLogger(__name__)


class Session:
    def __init__(
        self,
        options: TrainingOptions,
        job: Job,
        team: Team,
        supply: Supply,
        folder: Folder,
        state: State,
        clock: Callable[[], float],
        say: Callable[[str], None],
    ) -> None:
        """The clock has the seconds of the whole run, earlier processes included."""
        self._options, self._job, self._team, self._supply = options, job, team, supply
        self._folder, self._state, self._clock, self._say = folder, state, clock, say
        self._budget = 60 * options.minutes
        self._step = state.saved_step or 0
        self._losses: list[float] = []
        self._step_seconds = 0.0
        self._evaluated_at = self._saved_at = self._said_at = clock()

    def run(self) -> None:
        state = self._state
        while self._supply.is_due(self._clock()) and self._clock() < self._budget:
            self._answer()
        self._begin()
        while self._progress() < 1 or not self._step:
            if self._supply.is_due(self._clock()):
                self._answer()
            self._learn()
            self._do_chores()
        if not state.curve or state.curve[-1].step != self._step:
            self._evaluate()
        if self._step < min(_WARM_UP_STEPS, self._options.steps or _WARM_UP_STEPS):
            logger.warning(
                "--minutes %g left time for only %d of the %d warm-up steps, "
                "so the drafter has learnt next to nothing",
                self._options.minutes,
                self._step,
                _WARM_UP_STEPS,
            )
        self._folder.write_curve(state.curve)
        state.finished, state.saved_step, state.shards, state.unanswered = True, None, [], []
        self._commit()

    def _answer(self) -> None:
        state, started = self._state, self._clock()
        self._team(Worker.start_answering)
        with deferred_signals(hurry=stop_path(self._folder.work).touch):
            self._supply.answer()
            state.answering_seconds += self._clock() - started
            self._commit()
        if self._supply.is_over:
            self._team(Worker.stop_answering)
        if self._supply.is_over or self._clock() - self._said_at >= _LINE_SECONDS:
            self._report(f"{state.answers:,} prompts answered, in {state.answer_tokens:,} tokens")

    def _begin(self) -> None:
        state = self._state
        if not self._supply.is_enough:
            raise SetupError(
                "too few prompts got an answer of 2 tokens or more, to train on and to hold out"
                if self._supply.is_over
                else f"--minutes {self._options.minutes:g} ran out before the first answers"
            )
        if state.saved_step is not None:
            self._team(Worker.restore, self._folder.weights_path(state.saved_step))
        else:
            self._team(Worker.begin, self._supply.shards(held_out=False))
            if self._job.init and not state.curve:
                self._evaluate()
        self._evaluated_at = self._saved_at = self._clock()
        if state.training_from is None:
            if self._clock() >= self._budget:
                self._commit()
                raise SetupError(
                    f"--minutes {self._options.minutes:g} ran out before the first step; "
                    "the answers are kept, so repeat the command with more --minutes"
                )
            state.training_from = self._clock()

    def _progress(self) -> float:
        """From 0 at the first step to 1 at the last, which leaves time to evaluate and save."""
        state = self._state
        start = state.training_from or 0.0
        closing = self._step_seconds + 1.5 * (state.evaluation_seconds + state.save_seconds)
        span = self._budget - closing - start
        by_time = (self._clock() - start) / span if span > 0 else 1.0
        return max(by_time, self._step / self._options.steps if self._options.steps else 0.0)

    def _learn(self) -> None:
        started, number = self._clock(), self._step + 1
        share = min(1.0, number / _WARM_UP_STEPS, max(0.0, 1 - self._progress()) / _COOLING_SHARE)
        rate = share * (self._options.learning_rate or default_rate(self._job))
        loss, *_ = self._team(Worker.step, number, rate, self._supply.shards(held_out=False))
        self._step, self._step_seconds = number, self._clock() - started
        self._losses = [*self._losses[-49:], loss]

    def _do_chores(self) -> None:
        now, state, steps = self._clock(), self._state, self._options.steps
        if self._progress() >= 1:
            return
        gap = max(self._budget / _POINTS, _WORK_FOR_A_CHORE * state.evaluation_seconds)
        # An early point shows that all is well, and how long an evaluation takes.
        is_due = now - self._evaluated_at >= (gap if state.curve else gap / 4)
        if is_due or (steps and self._step % max(100, steps // _POINTS) == 0):
            self._evaluate()
            self._save()
        elif now - self._saved_at >= max(_SAVE_SECONDS, _WORK_FOR_A_CHORE * state.save_seconds):
            self._save()
        elif now - state.seconds >= _CLOCK_SECONDS:
            self._commit()
        if self._clock() - self._said_at >= _LINE_SECONDS:
            self._report(f"step {self._step:,}, loss {statistics.fmean(self._losses):.3f}")

    def _evaluate(self) -> None:
        """The folder gets the drafter if it is the best so far."""
        state, started = self._state, self._clock()
        shares = self._team(Worker.evaluate, self._supply.shards(held_out=True))
        tokens, rounds = map(sum, zip(*shares, strict=True))
        point = Point(
            minutes=round(self._clock() / 60, 2),
            step=self._step,
            answer_tokens=state.answer_tokens,
            loss=round(statistics.fmean(self._losses), 4) if self._losses else None,
            tokens_per_round=round(tokens / rounds, 4),
        )
        if state.best is None or point.tokens_per_round >= state.best.tokens_per_round:
            # A run's design never changes, so the config fits the old weights and the new.
            config = config_of(self._job.design, self._job.target)
            self._folder.write(self._folder.out / CONFIG_FILE, json.dumps(config, indent=2))
            self._team(Worker.publish, self._folder.out / WEIGHTS_FILE)
        state.curve.append(point)
        self._folder.write_curve(state.curve)
        self._evaluated_at = self._clock()
        state.evaluation_seconds = self._evaluated_at - started
        self._report(f"step {self._step:,}, {point.tokens_per_round:.2f} held-out tokens a round")

    def _save(self) -> None:
        started = self._clock()
        self._team(Worker.save, self._folder.weights_path(self._step))
        self._state.saved_step = self._step
        self._saved_at = self._clock()
        self._state.save_seconds = self._saved_at - started
        self._commit()

    def _commit(self) -> None:
        self._state.seconds = self._clock()
        self._folder.commit(self._state)

    def _report(self, news: str) -> None:
        self._said_at = self._clock()
        self._say(f"{self._said_at / 60:.1f} of {self._options.minutes:g} min: {news}")
